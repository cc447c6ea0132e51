"""Compares two versions of a program, team, cast or story over many tasks."""

import logging
import math
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from fabula.agents.kind import STORY, EpisodeKind, RoleChoices, StartRequest, validate_seed
from fabula.agents.measures import Utility
from fabula.agents.program.messages import PROGRAM
from fabula.agents.roles import collect_model_ids
from fabula.agents.tools.policy import ToolKinds, parse_declarations
from fabula.agents.validation import check_counts
from fabula.bus.errors import BadInput
from fabula.bus.log.changes import Reconfigure
from fabula.engine import defaults
from fabula.engine.batch_runner import BatchRunner, OnProgress
from fabula.engine.config import ConfigSource, load_config
from fabula.engine.episode_filter import EpisodeSelection, select_episodes
from fabula.engine.measure_resolver import resolve_measure
from fabula.engine.role_resolver import RoleResolver
from fabula.engine.runtime import open_runtime
from fabula.lab.experiments.report import check_report_path, write_report
from fabula.lab.experiments.results import Comparison
from fabula.lab.experiments.sampling import MAX_PAIRS, has_stand_in, run_pairs
from fabula.lab.experiments.scenarios import Scenario, build_scenarios
from fabula.lab.experiments.scheduling import OnForecast
from fabula.lab.experiments.task_pairs import TaskPairs
from fabula.lab.experiments.tasks import Task, TaskSource, load_episode_tasks, load_tasks
from fabula.lab.experiments.versions import Version, VersionSource, list_roles, parse_version, select_kind
from fabula.replay.interventions import Intervention, Use
from fabula.scenarios.persona import ORIGINAL_PERSONAS


async def compare(
    baseline: VersionSource,
    candidate: VersionSource,
    *,
    tasks: TaskSource | None = None,
    episodes: EpisodeSelection | None = None,
    on: str | Utility | None = None,
    repeats: int | None = None,
    kind: str | None = None,
    model: str | None = None,
    use: RoleChoices | None = None,
    turns: int | None = None,
    seed: int = 0,
    max_calls: int | None = None,
    stop_early: bool = False,
    at_once: int = defaults.EFFECT_CONCURRENCY,
    dry_run: bool = False,
    html: str | Path | None = None,
    tools: ToolKinds | None = None,
    allow_side_effects: Iterable[str] = (),
    config: ConfigSource = None,
    on_forecast: OnForecast | None = None,
    on_progress: OnProgress | None = None,
) -> Comparison:
    """Run `baseline` and `candidate` on each task, and estimate the change in the measure `on`.

    A version is a program as in `record`, a team as in `run_team`, or a cast as in `run_cast`. It can also be a model,
    interventions, or a mapping with any of `program`, `team`, `cast`, `model`, `use`, `do` and settings. A version with
    no code is a story, but a candidate with no code has that of the baseline. `kind` is "program", "team", "cast" or
    "story", and is needed only if it is inferred wrongly. `model`, `use` and `turns` apply to both versions.

    `tasks` is a list or the path of a file, and for a story defaults to eight built-in personas. `episodes` instead
    takes the tasks of recorded episodes. Each task runs `repeats` times, by default enough for 24 pairs, `at_once`
    pairs at a time. With `stop_early`, stop once the interval excludes zero, which may leave out tasks that got worse.
    The same `seed` reuses the recorded calls of an earlier comparison.

    `tools` and `allow_side_effects` apply to every run, as in `fork`. `max_calls` limits model calls. `dry_run` only
    computes the forecast, which `on_forecast` receives before any call, and again after the first pair if it had no
    number of calls. `on_progress` receives the completed and total counts of runs. `html` is the path of a report to
    write.

    Return the effect, candidate minus baseline, with its 95% interval and the tasks that got worse. Raise BadInput if
    an argument is invalid, or a run could mishandle a tool.
    """
    check_counts(MAX_PAIRS, repeats=repeats, at_once=at_once)
    check_counts(max_calls=max_calls)
    check_report_path(html)
    first = parse_version(baseline, "baseline")
    versions = [first, parse_version(candidate, "candidate").inherit_from(first)]
    descriptions, episode_kind = [version.describe() for version in versions], select_kind(versions, kind)
    versions = [item._replace(model=item.model or model, use={**(use or {}), **item.use}) for item in versions]
    if versions[0] == versions[1]:
        logging.getLogger("fabula").warning("The baseline and the candidate are the same, so they share every call.")
    if turns is not None and "turns" not in episode_kind.option_names:
        raise BadInput("`turns=` applies only to a story or a team; remove it")
    settings, declared = load_config(config), parse_declarations(tools, allow_side_effects)
    measure, resolver = resolve_measure(on, episode_kind, settings, model), RoleResolver(settings)
    async with open_runtime() as runtime:
        if episodes is None:
            task_list = _load_tasks(tasks, episode_kind)
        elif tasks is None:
            task_list = await load_episode_tasks(await select_episodes(runtime, episodes), episode_kind)
        else:
            raise BadInput("`tasks=` and `episodes=` are mutually exclusive; give one")
        repeats = repeats or math.ceil(defaults.EFFECT_PAIRS / len(task_list))
        validate_seed(validate_seed(seed) * MAX_PAIRS + repeats)
        request = StartRequest(None, seed * MAX_PAIRS, options={} if turns is None else {"turns": turns})
        scenarios, candidates = (
            _build_scenarios(episode_kind, resolver, item, request, task_list) for item in versions
        )
        if changes := _list_interventions(versions[0], episode_kind):
            scenarios = [_apply_to_baseline(scenario, resolver, changes) for scenario in scenarios]
        runner = BatchRunner(runtime, settings, resolver.user_code, max_calls, on_progress=on_progress)
        changes = _list_interventions(versions[1], episode_kind)
        pairs = TaskPairs(runner, measure, declared, changes, ("baseline", "candidate"))
        plan = await pairs.build_plan(resolver, scenarios, [scenario.start for scenario in candidates], repeats)
        fields = await run_pairs(
            runner,
            plan,
            measure,
            concurrency=at_once,
            stop_early=stop_early,
            seed=seed,
            dry_run=dry_run,
            on_forecast=on_forecast,
        )
        pairs.check_interventions_applied()
        stand_in = has_stand_in(collect_model_ids(pairs.starts), measure)
        result = Comparison(**fields, baseline=descriptions[0], candidate=descriptions[1], stand_in=stand_in)
        if html and not dry_run:
            await write_report(result, html)
    return result


def _load_tasks(source: TaskSource | None, kind: EpisodeKind) -> dict[str, Task]:
    if source is None and kind.name != STORY:
        raise BadInput("there is no task to run; give `tasks=` or `episodes=`")
    return load_tasks(ORIGINAL_PERSONAS if source is None else source)


def _build_scenarios(
    kind: EpisodeKind, resolver: RoleResolver, version: Version, request: StartRequest, tasks: Mapping[str, Task]
) -> list[Scenario]:
    own_resolver = RoleResolver(resolver.config, version.model)
    own_resolver.user_code = resolver.user_code
    options = {"model": version.model} if version.model and "model" in kind.option_names else {}
    request = request._replace(use=list_roles(version, kind), options={**request.options, **options})
    return build_scenarios(kind, own_resolver, request, tasks)


def _list_interventions(version: Version, kind: EpisodeKind) -> list[Intervention]:
    """Return the part of `version` that a `StartRequest` cannot express."""
    choices = {**({PROGRAM: version.model} if version.model else {}), **version.use} if kind.runs_program else {}
    return [*(Use(role, choice) for role, choice in choices.items()), *version.interventions]


def _apply_to_baseline(scenario: Scenario, resolver: RoleResolver, changes: Sequence[Intervention]) -> Scenario:
    hint = "the baseline has no run yet, so it takes only models, code, settings and additions to prompts"
    if scenario.start.cast == PROGRAM and any(getattr(item, "role", PROGRAM) != PROGRAM for item in changes):
        raise BadInput(f"{hint}, for the role program as a whole; give the other changes to the candidate")
    treatment = scenario.plan_changes(resolver, changes).treatment
    if any(record.turn or not isinstance(record.change, Reconfigure) for record in treatment.records):
        raise BadInput(f"{hint}, from turn 0; give the other changes to the candidate")
    resolver.user_code |= treatment.user_code
    return scenario._replace(start=treatment.final_start)
