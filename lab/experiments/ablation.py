"""Measures each role's contribution by running the same stories, tasks or episodes with and without it."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from fabula.agents.command import Command
from fabula.agents.kind import STORY, TEAM, RoleChoices, StartRequest, validate_seed
from fabula.agents.measures import Utility
from fabula.agents.program.messages import PROGRAM
from fabula.agents.registry import get_kind
from fabula.agents.roles import collect_model_ids
from fabula.agents.tools.policy import ToolKinds, parse_declarations
from fabula.agents.user_code import UserCode
from fabula.agents.validation import check_counts, ensure_list
from fabula.bus.errors import BadInput
from fabula.engine import defaults
from fabula.engine.batch_runner import BatchRunner, OnProgress
from fabula.engine.config import ConfigSource, load_config
from fabula.engine.episode_filter import EpisodeSelection, select_episodes
from fabula.engine.fork_plan import ForkRequest, plan_fork
from fabula.engine.measure_resolver import resolve_measure
from fabula.engine.role_resolver import AllowedCode, RoleResolver, load_fork_code
from fabula.engine.runtime import open_runtime
from fabula.lab.experiments.ablation_plan import FULL_CAST, AblationPlanner
from fabula.lab.experiments.ablation_runner import AblationRunner, ScenarioRuns
from fabula.lab.experiments.ablation_variants import Swaps, parse_variants
from fabula.lab.experiments.parents import load_parents
from fabula.lab.experiments.report import check_report_path, write_report
from fabula.lab.experiments.results import Ablation as Ablation
from fabula.lab.experiments.sampling import has_stand_in
from fabula.lab.experiments.scenarios import build_scenarios
from fabula.lab.experiments.scheduling import JobScheduler, OnForecast, needs_pilot
from fabula.lab.experiments.tasks import TaskSource, load_tasks
from fabula.replay.effect import count_failures
from fabula.scenarios.persona import ORIGINAL_PERSONAS, Persona

MAX_REPEATS = 10_000


async def ablate(
    scenarios: Sequence[str | Path | Persona] = (),
    *,
    team: str | UserCode | None = None,
    program: Callable[..., Any] | Command | Sequence[str] | None = None,
    tasks: TaskSource = (),
    episodes: EpisodeSelection = (),
    off: Iterable[str] | None = None,
    swap: Swaps = (),
    on: str | Utility | None = None,
    model: str | None = None,
    use: RoleChoices | None = None,
    turns: int | None = None,
    repeats: int = defaults.ABLATION_REPEATS,
    seed: int = 0,
    max_calls: int | None = None,
    at_once: int = defaults.ABLATION_CONCURRENCY,
    dry_run: bool = False,
    html: str | Path | None = None,
    tools: ToolKinds | None = None,
    allow_side_effects: Iterable[str] = (),
    control: RoleChoices | None = None,
    allow: AllowedCode = (),
    config: ConfigSource = None,
    on_forecast: OnForecast | None = None,
    on_progress: OnProgress | None = None,
) -> Ablation:
    """Run each scenario with the full cast, then fork it at turn 0 with one role off or swapped.

    `scenarios` are personas, and default to eight built-in ones. With `team`, an AgentChat team as in `run_team`, the
    scenarios are `tasks`: a list, or the path of a file. Each runs `repeats` times from `seed`, for up to `turns`
    turns, with the cast that `model`, `use` and `config` select. Each role in `off` and each item of `swap` is one
    variant. With neither, Memory, Pacing, Planning and Artifact, or the team's agents, are each switched off.

    With `program`, a function or command as in `record`, the scenarios are `tasks` too. By default, each of its roles
    that makes a chat request is switched off. The scenarios can also be recorded `episodes` of one kind, as a list or a
    `Filter`, each of which runs again from its start. For those, `allow` and `control` apply as in `effect`.

    The measure `on` defaults to story_q. Other code requires one, which finds the task in `trial.task`.
    Every run is a sample, so `tools` and `allow_side_effects` apply to the full cast too, as in `fork`.

    `at_once` limits concurrent scenarios. The other parameters are those of `compare`.

    Return each variant's paired effect. Raise BadInput if an argument is invalid, or a run could mishandle a tool.
    """
    check_counts(MAX_REPEATS, repeats=repeats, at_once=at_once)
    check_counts(max_calls=max_calls)
    validate_seed(validate_seed(seed) + repeats - 1)
    check_report_path(html)
    has_tasks = not isinstance(tasks, list | tuple) or bool(tasks)
    _check_sources(team, program, scenarios=scenarios, tasks=has_tasks, episodes=episodes)
    if not episodes and (control or (allow and program is None)):
        raise BadInput(f"`{'control' if control else 'allow'}=` applies only to recorded episodes; remove it")
    options = {name: value for name, value in {"turns": turns, "model": model}.items() if value is not None}
    if (episodes or program) and (name := next(iter([*options, *["use"] * bool(use)]), None)):
        raise BadInput(f"`{name}=` does not apply to a program or an episode, which has its own cast; give `swap=`")
    if isinstance(program, Sequence) and not isinstance(program, str):
        program = Command(program)
    settings, declared, code = load_config(config), parse_declarations(tools, allow_side_effects), program or team
    allow = [*ensure_list(allow), *([] if code is None else [code])]
    resolver = RoleResolver(settings, model)
    async with open_runtime() as runtime:
        logs = await load_parents(runtime, await select_episodes(runtime, episodes)) if episodes else []
        kind = get_kind(logs[0].history.start.cast if logs else PROGRAM if program else TEAM if team else STORY)
        measure = resolve_measure(on, kind, settings, model)
        runner = BatchRunner(runtime, settings, resolver.user_code, max_calls, on_progress=on_progress)
        planner = AblationPlanner(runner, resolver, measure, declared, repeats)
        if logs:
            fork_request = ForkRequest((), 0, is_measured=True, declared=declared)
            forks = [
                plan_fork(log, fork_request, settings, load_fork_code(log.history, allow, control)) for log in logs
            ]
            resolver.user_code |= {name: item for fork in forks for name, item in fork.control.user_code.items()}
            variants = await parse_variants(kind, resolver, logs[0].history.get_start(0), off, swap)
            plan = await planner.plan_episodes(forks, variants, seed)
        else:
            roles = dict(use or {}) | ({kind.member_owner: code} if kind.member_owner else {})
            request = StartRequest(
                None, seed, roles, {name: options[name] for name in options.keys() & kind.option_names}
            )
            sources = load_tasks(tasks) if code else load_tasks(ensure_list(scenarios) or ORIGINAL_PERSONAS, "scenario")
            new_scenarios = build_scenarios(kind, resolver, request, sources)
            variants = await parse_variants(kind, resolver, new_scenarios[0].start, off, swap)
            plan = await planner.plan_scenarios(new_scenarios, variants)
        ablation_runner = AblationRunner(runner, plan, measure, declared)
        jobs = ablation_runner.list_jobs(repeats, seed)
        scheduler = JobScheduler(
            runner,
            ScenarioRuns.list_arms,
            plan.forecast,
            job_count=len(jobs),
            concurrency=at_once,
            has_pilot=not logs and needs_pilot(plan.forecast, measure),
            on_forecast=on_forecast,
        )
        await scheduler.run_jobs([] if dry_run else jobs)
        await ablation_runner.complete_results(scheduler.results, at_once)
        results = sorted(scheduler.results, key=lambda result: result.control.scenario)
        full_cast_arms = [result.control.arm for result in results]
        full_cast_utilities = [arm.utility for arm in full_cast_arms if arm.utility is not None]
        table = Ablation(
            experiment=runner.experiment,
            on=measure.name,
            lower_is_better=measure.scale.lower_is_better,
            measure_range=measure.scale.limits,
            full_cast_mean=fmean(full_cast_utilities) if full_cast_utilities else None,
            rows=ablation_runner.build_rows(results),
            episodes=[arm.episode for arm in full_cast_arms if arm.episode],
            forecast=scheduler.forecast,
            model_calls=runner.model_calls,
            stand_in=has_stand_in(collect_model_ids(plan.starts), measure),
            stopped=scheduler.stop_reason or "pairs",
            full_cast_failures=count_failures([(FULL_CAST, arm) for arm in full_cast_arms]),
        )
        if html and not dry_run:
            await write_report(table, html)
    return table


def _check_sources(team: object, program: object, *, scenarios: object, tasks: object, episodes: object) -> None:
    """Raise BadInput unless the arguments of `ablate` give one kind of scenario, with the code that runs it."""
    if program is None and not episodes:
        if scenarios if team is not None else tasks:
            raise BadInput("`team=` and `tasks=` go together, and with no persona")
    elif scenarios or (team is not None and program is not None):
        raise BadInput("a program or `episodes=` goes with no persona, and a program with no `team=`")
    elif bool(tasks) == bool(episodes):
        raise BadInput("give either `tasks=` or `episodes=`")
