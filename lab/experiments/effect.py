"""Estimates the effect of interventions on recorded episodes, from paired forks."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Literal

from msgspec.structs import replace

from fabula.agents.kind import RoleChoices, StartRequest, validate_seed
from fabula.agents.measures import Measure, Utility
from fabula.agents.registry import get_kind
from fabula.agents.roles import collect_model_ids
from fabula.agents.tools.policy import ToolKinds, parse_declarations
from fabula.agents.user_code import find_user_code, is_code_reference
from fabula.agents.validation import check_counts
from fabula.bus.concurrency import gather_or_cancel
from fabula.bus.errors import BadInput
from fabula.bus.log.events import ToolPolicy
from fabula.bus.storage.export_file import ExportedLog
from fabula.engine import defaults
from fabula.engine.batch_runner import BatchRunner
from fabula.engine.config import ConfigSource, load_config
from fabula.engine.episode_filter import EpisodeSelection, select_episodes
from fabula.engine.forecast import forecast_fork, forecast_measure, sum_forecasts
from fabula.engine.fork_plan import ForkPlan, ForkRequest, plan_fork
from fabula.engine.intervention_parser import InterventionSource, collect_interventions, parse_interventions
from fabula.engine.measure_resolver import resolve_measure
from fabula.engine.role_resolver import AllowedCode, RoleResolver, load_fork_code
from fabula.engine.runtime import open_runtime
from fabula.lab.experiments.parents import check_parents, load_parents
from fabula.lab.experiments.report import check_report_path, write_report
from fabula.lab.experiments.results import Effect as Effect, Estimate
from fabula.lab.experiments.sampling import (
    MAX_PAIRS,
    PairedTask,
    SamplingPlan,
    has_stand_in,
    run_pairs,
    shuffle_indexes,
)
from fabula.lab.experiments.scenarios import Scenario, build_scenarios
from fabula.lab.experiments.scheduling import OnForecast
from fabula.lab.experiments.task_pairs import TaskPairs
from fabula.lab.experiments.tasks import TaskSource, load_tasks
from fabula.replay.effect import Arm, Pair, derive_sample_number
from fabula.replay.interventions import Intervention, Use

_ARM_NAMES = ("control", "treated")


async def effect(
    episode: EpisodeSelection,
    do: InterventionSource = (),
    *,
    at: int | str | None = None,
    say: str | None = None,
    use: RoleChoices | None = None,
    model: str | None = None,
    on: str | Utility | None = None,
    tasks: TaskSource | None = None,
    pairs: int | None = None,
    max_calls: int | None = None,
    stop_early: bool = True,
    at_once: int = defaults.EFFECT_CONCURRENCY,
    seed: int = 0,
    user: Literal["stand_in", "recorded"] = "stand_in",
    dry_run: bool = False,
    html: str | Path | None = None,
    tools: ToolKinds | None = None,
    allow_side_effects: Iterable[str] = (),
    control: RoleChoices | None = None,
    allow: AllowedCode = (),
    config: ConfigSource = None,
    on_forecast: OnForecast | None = None,
    on_progress: Callable[[Estimate], None] | None = None,
) -> Effect:
    """Estimate how much interventions change the measure `on` in `episode`, given its history before the cut `at`.

    `episode` may be a list or a `Filter`, which gives one pooled effect. With `tasks`, as in `compare`, the cast of one
    episode runs those instead. `do`, `say`, `use` and `model` give the interventions, and `user`, `allow` and `config`
    apply, as in `fork`.

    Run up to `pairs` pairs of a treated and a control fork, `at_once` pairs at a time: by default 24, rounded up to the
    same number for each episode or task. `seed` selects the samples. With `stop_early`, stop once the 95% interval
    excludes zero; the interval remains valid.

    `tools` and `allow_side_effects` also apply as in `fork`. The control arm must be the recorded program: if the code
    in `allow` has been edited since, `control` maps its role to the old code.

    `max_calls` limits model calls. `dry_run` only computes the forecast, which `on_forecast` receives before any call.
    `on_progress` receives each intermediate estimate. `html` is the path of a report to write.

    Return the estimate and its cost. Raise BadInput if an argument is invalid, or the interventions change nothing.
    """
    check_counts(MAX_PAIRS, pairs=pairs, at_once=at_once)
    check_counts(max_calls=max_calls)
    check_report_path(html)
    settings, declared, changes = (
        load_config(config),
        parse_declarations(tools, allow_side_effects),
        parse_interventions(do),
    )
    if not (changes or use or model or say is not None):
        raise BadInput("there is no intervention to measure; give `say=`, `use=`, `do=` or another")
    allow = list(allow) if isinstance(allow, Iterator) else allow

    def plan_effect(log: ExportedLog) -> ForkPlan:
        cut = at if tasks is None else 0
        interventions = collect_interventions(log.history, changes, say, use, model, cut)
        request = ForkRequest(interventions, cut, user, is_measured=True, declared=declared)
        return _check_change(plan_fork(log, request, settings, load_fork_code(log.history, allow, control)))

    async with open_runtime() as runtime:
        logs = await load_parents(runtime, await select_episodes(runtime, episode))
        if tasks is not None and (len(logs) > 1 or at not in (None, 0, "0") or say is not None):
            raise BadInput("`tasks=` runs the cast of one episode from its start, so give one, and no `at=` or `say=`")
        measure = resolve_measure(on, get_kind(logs[0].history.start.cast), settings)
        plans, skipped = _plan_each(logs, plan_effect)
        resolver = RoleResolver(settings)
        resolver.user_code |= plans[0].control.user_code
        runner = BatchRunner(runtime, settings, resolver.user_code, max_calls)
        inherited_kinds = (plans[0].parent.history.tool_policy or ToolPolicy()).kinds
        task_pairs = TaskPairs(
            runner,
            measure,
            replace(declared, kinds=inherited_kinds | declared.kinds),
            _list_changes(plans[0], changes, use, model),
            _ARM_NAMES,
        )
        if tasks is None:
            plans, repeats = _select_sample(plans, pairs, seed)
            await check_parents(runner, plans, measure)
            sampling_plan = _plan_sampling(runner, plans, measure, repeats, seed)
        else:
            await check_parents(runner, plans, None)
            scenarios, repeats = _select_sample(_build_scenarios(plans[0], resolver, tasks, seed), pairs, seed)
            sampling_plan = await task_pairs.build_plan(
                resolver, scenarios, [item.start for item in scenarios], repeats
            )
        fields = await run_pairs(
            runner,
            sampling_plan,
            measure,
            concurrency=at_once,
            stop_early=stop_early,
            seed=seed,
            dry_run=dry_run,
            on_forecast=on_forecast,
            on_estimate=on_progress,
        )
        task_pairs.check_interventions_applied()
        result = Effect(
            **fields,
            episode=plans[0].parent.episode,
            at=plans[0].cut.turn,
            interventions=[record.description for record in plans[0].interventions],
            skipped=skipped,
            stand_in=has_stand_in(collect_model_ids(item for plan in plans for item in plan.final_starts), measure),
        )
        if html and not dry_run:
            await write_report(result, html)
    return result


def _check_change(plan: ForkPlan) -> ForkPlan:
    if plan.changes_nothing:
        events = reversed(plan.parent.history.events)
        parent = next((event.body.parent for event in events if event.type == "forked"), None)
        fix = f"it is a fork, so did you mean its parent, {parent}?" if parent else "change something else"
        raise BadInput(f"the interventions change nothing in episode {plan.parent.episode}; {fix}")
    return plan


def _plan_each(
    logs: Sequence[ExportedLog], plan_effect: Callable[[ExportedLog], ForkPlan]
) -> tuple[list[ForkPlan], dict[str, str]]:
    """Return the plans, and the reason for each episode to which the interventions do not apply."""
    plans, errors = [], {}
    for log in logs:
        try:
            plans.append(plan_effect(log))
        except BadInput as error:
            errors[log.episode] = error
    if not plans:
        raise errors[logs[0].episode]
    return plans, {episode: str(error) for episode, error in errors.items()}


def _select_sample[T](items: Sequence[T], pairs: int | None, seed: int) -> tuple[list[T], int]:
    """Return `items`, or a random sample if there are more than `pairs`, and the number of pairs for each."""
    if pairs is None:
        return list(items), math.ceil(defaults.EFFECT_PAIRS / len(items))
    return [items[index] for index in sorted(shuffle_indexes(len(items), seed)[:pairs])], max(pairs // len(items), 1)


def _plan_sampling(
    runner: BatchRunner, plans: Sequence[ForkPlan], measure: Measure, repeats: int, seed: int
) -> SamplingPlan:
    async def run_arm(plan: ForkPlan, repeat: int, arm: str) -> Arm:
        records = (plan.control if arm == _ARM_NAMES[0] else plan.treatment).records
        run = await runner.run_fork(plan, records, derive_sample_number(plan.parent.history, repeat, seed), arm=arm)
        return await runner.evaluate(run, measure)

    async def run_pair(plan: ForkPlan, repeat: int) -> Pair:
        return Pair(*await gather_or_cancel(*(run_arm(plan, repeat, arm) for arm in _ARM_NAMES)))

    pair_count, forecasts = repeats * len(plans), [forecast_fork(plan, 2 * repeats, None) for plan in plans]
    forecast = sum_forecasts([*forecasts, forecast_measure(measure, 2 * pair_count, runner.config)], None)
    if runner.max_calls and runner.max_calls < (calls_per_pair := (forecast.calls or 0) // pair_count):
        raise BadInput(f"`max_calls=`: one pair takes about {calls_per_pair} calls; give at least that")
    return SamplingPlan([PairedTask(plan.parent.episode, partial(run_pair, plan)) for plan in plans], repeats, forecast)


def _list_changes(
    plan: ForkPlan, changes: Sequence[Intervention], use: RoleChoices | None, model: str | None
) -> list[Intervention]:
    """A program's roles stay as the user named them, since their full names may differ from task to task."""
    model_changes = collect_interventions(plan.parent.history, (), None, None, model, 0)
    return [*model_changes, *(Use(role, actor) for role, actor in (use or {}).items()), *changes]


def _build_scenarios(plan: ForkPlan, resolver: RoleResolver, tasks: TaskSource, seed: int) -> list[Scenario]:
    """Return each of `tasks` with the cast that the control arm of `plan` has."""
    start = plan.parent.history.get_start(0)
    if start.settings.get("person_plays"):
        raise BadInput(f"a person played episode {plan.parent.episode}, so it cannot run `tasks=`; use `compare`")
    specs = ((role, spec) for role, spec in start.roles.items() if is_code_reference(spec.actor) and not spec.owner)
    use = {role: find_user_code(resolver.user_code, spec.actor) for role, spec in specs}
    request = StartRequest(None, validate_seed(seed * MAX_PAIRS), use)
    scenarios = build_scenarios(get_kind(start.cast), resolver, request, load_tasks(tasks))
    return [item._replace(start=replace(item.start, roles=start.roles, settings=start.settings)) for item in scenarios]
