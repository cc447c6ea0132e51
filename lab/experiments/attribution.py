"""Attributes an episode's outcome to factors or to one act, using the Critic."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Literal

from msgspec.structs import replace

from fabula.agents.critic import Case, ReplayRunners
from fabula.agents.kind import RoleChoices
from fabula.agents.measures import Utility
from fabula.agents.registry import get_kind
from fabula.agents.tools.policy import ToolKinds, parse_declarations
from fabula.agents.user_code import is_code_reference
from fabula.agents.validation import check_counts, reraise_as_bad_input
from fabula.bus.errors import BadInput
from fabula.bus.log.history import History
from fabula.engine import defaults
from fabula.engine.config import ConfigSource, load_config
from fabula.engine.episode_filter import EpisodeSelection
from fabula.engine.forecast import Forecast, forecast_fork, forecast_measure, sum_forecasts
from fabula.engine.intervention_parser import InterventionSource, collect_interventions
from fabula.engine.logs import LogSource
from fabula.engine.role_resolver import AllowedCode, load_fork_code
from fabula.engine.runtime import open_runtime
from fabula.engine.transfer import load_parent
from fabula.lab.experiments.attribution_runner import Attribution, AttributionRunner
from fabula.lab.experiments.fix_search import FixOptions, FixSearch
from fabula.lab.experiments.fix_trials import FixTrials, ForkOptions, OnFixProgress
from fabula.replay.interventions import Intervention, Use
from fabula.scenarios import documents

MAX_BUDGET, MAX_FACTORS = 2_000, 8


async def attribute(
    episode: LogSource,
    *,
    factors: Mapping[str, InterventionSource] | str | Path | None = None,
    use: RoleChoices | None = None,
    on: str | Utility | None = None,
    budget: int = defaults.ATTRIBUTION_BUDGET,
    max_calls: int | None = None,
    seed: int = 0,
    user: Literal["stand_in", "recorded"] = "stand_in",
    tools: ToolKinds | None = None,
    allow_side_effects: Iterable[str] = (),
    fix: bool = False,
    fix_model: str | None = None,
    fix_out: str | Path | None = None,
    fix_candidates: int = defaults.FIX_CANDIDATES,
    fix_pairs: int = defaults.EFFECT_PAIRS,
    passing: EpisodeSelection | None = None,
    force: bool = False,
    control: RoleChoices | None = None,
    allow: AllowedCode = (),
    config: ConfigSource = None,
    on_forecast: Callable[[Forecast], None] | None = None,
    on_progress: OnFixProgress | None = None,
) -> Attribution:
    """Find the causes of the outcome of `episode` with at most `budget` forks, and append the finding to its log.

    `factors` maps names to interventions, or is a file of them. A life episode has six built-in factors. Without
    factors, search for the faulty act, with the actors in `use` replacing the originals in the replays. In a team,
    the culprit is one agent, selector or orchestrator, and in a program one model call or tool result of one role.

    `on` is the measure, `seed` selects the samples, `allow` lists the user code that the forks may import, and `config`
    is the configuration. `max_calls` limits model calls, and `on_forecast` is called before the first. `user`,
    `tools`, `allow_side_effects` and `control` apply as in `effect`.

    With `fix`, `fix_model` then proposes `fix_candidates` fixes. The best after screening is confirmed on up to
    `fix_pairs` fresh pairs, and checked on the episodes in `passing`: by default, recent ones of the same code. A
    confirmed fix is written to the interventions file `fix_out`, which `force` replaces. `on_progress` receives each
    stage's name, and its completed and total counts.

    Return the finding with its forks. Raise BadInput if an argument is invalid, the episode has no outcome, or a
    replay could mishandle a tool.
    """
    check_counts(MAX_BUDGET, budget=budget)
    check_counts(max_calls=max_calls)
    settings, fix_options = (
        load_config(config),
        FixOptions(fix_model, fix_candidates, fix_pairs, passing, fix_out, force),
    )
    if not fix and (name := fix_options.find_given_parameter()):
        raise BadInput(f"`{name}=` applies only with `fix=True`")
    if factors is not None and use:
        raise BadInput("`factors=` and `use=` are mutually exclusive; give one")
    # The search reads these several times.
    allow, allow_side_effects = (
        list(item) if isinstance(item, Iterator) else item for item in (allow, allow_side_effects)
    )
    async with open_runtime() as runtime:
        log = await load_parent(runtime, episode)
        user_code, declared = load_fork_code(log.history, allow, control), parse_declarations(tools, allow_side_effects)
        fork_options = ForkOptions(on, user, tools, allow_side_effects, control, allow, settings)
        trials = FixTrials(runtime, log, fork_options, seed, max_calls, on_progress)
        search = FixSearch(trials, fix_options) if fix else None

        async def prepare_case(call_limit: int | None) -> tuple[AttributionRunner, Case, ReplayRunners]:
            runner = AttributionRunner(
                runtime, log, settings, user_code, on, seed=seed, max_calls=call_limit, user=user, declared=declared
            )
            if factors is not None:
                case, replay_runners = runner.build_factor_case(_parse_factors(factors, log.history), budget)
            elif get_kind(log.history.start.cast).has_builtin_factors and not use:
                case, replay_runners = runner.build_life_case(budget)
            else:
                case, replay_runners = runner.build_act_case(use or {}, budget, has_control=bool(control))
            await runner.check_replays()
            return runner, case, replay_runners

        runner, case, replay_runners = await prepare_case(max_calls)
        forecasts = await search.prepare() if search else []
        if plan := runner.widest_plan:
            forecasts += [forecast_fork(plan, budget, None), forecast_measure(trials.measure, budget, settings)]
        if on_forecast and forecasts:
            on_forecast(sum_forecasts(forecasts, max_calls))
        if not search:
            return await runner.run_case(case, replay_runners)
        await search.measure_failure()
        if trials.remaining_calls != max_calls:  # a judge has used part of the budget
            runner, case, replay_runners = await prepare_case(trials.remaining_calls)
        trials.report_progress("Finding the cause", 0, budget)
        attribution = await runner.run_case(case, replay_runners)
        result = await search.find_fix(attribution)
        return replace(attribution, fix=result, model_calls=attribution.model_calls + result.model_calls)


def _parse_factors(
    source: Mapping[str, InterventionSource] | str | Path, history: History
) -> dict[str, list[Intervention]]:
    with reraise_as_bad_input():
        is_file = isinstance(source, str | Path)
        document = documents.read_document(Path(source)) if isinstance(source, str | Path) else source
    if not isinstance(document, Mapping) or not 1 <= len(document) <= MAX_FACTORS:
        raise BadInput(f"`factors=`: give 1 to {MAX_FACTORS} names, each with a list of interventions")
    factors = {}
    for name, value in document.items():
        items: Any = value if isinstance(value, list | tuple) else [value]
        if not items or (is_file and not all(isinstance(item, dict) for item in items)):
            raise BadInput(f"`factors=`: {name}: list its interventions, each with `do`")
        factors[str(name)] = collect_interventions(history, items, None, None, None)
        if is_file and any(isinstance(item, Use) and is_code_reference(item.actor) for item in factors[str(name)]):
            raise BadInput(f"{source}: {name}: a file cannot cause an import; give the factors from Python")
    return factors
