"""Estimates a job's calls and cost before it runs."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from msgspec import Struct

from fabula.agents.measures import Measure
from fabula.agents.models.choice import Endpoint, ModelChoice
from fabula.agents.models.prices import compute_cost
from fabula.agents.models.usage import TokenUsage
from fabula.agents.program.messages import PROGRAM, ToolDecorated
from fabula.agents.registry import get_kind
from fabula.agents.roles import SUBSTITUTE, collect_model_ids, get_model
from fabula.agents.tools.declaration import Declaration
from fabula.agents.tools.policy import ToolInfo
from fabula.agents.tools.records import KIND, get_tool_name
from fabula.agents.user_code import is_code_reference
from fabula.bus.log.events import Start, ToolPolicy
from fabula.bus.log.summary import Usage
from fabula.bus.tool_guard import ALL_TOOLS
from fabula.engine.config import Config
from fabula.engine.fork_plan import ForkPlan
from fabula.engine.usage import sum_uncached_usage

# Each role's calls per episode and per turn.
_CALLS_BY_ROLE = {
    "architect": (7, 0),
    "narrator": (0, 1),
    "user": (0, 1),
    "memory": (1, 1),
    "pacing": (0, 1),
    "planning": (1, 1),
    "artifact": (0, 1 / 3),
    "oracle": (1, 0),
    "judge": (1, 0),
}
_TOKENS_IN, _TOKENS_OUT, _JUDGE_TOKENS_PER_TURN = 2_500, 400, 600


class Forecast(Struct, frozen=True):
    """An approximate upper bound on a job's usage. Call reuse and early stopping reduce it.

    `calls` is None while no run shows how many calls the user's code makes, and `cost_usd` also if a price is unknown.
    `tool_calls` counts the tool calls that really execute, and `side_effect_tools` names the external tools that are
    allowed to. A program's roles are known only once it has run, and an ablation adds `runs_per_role` for each.
    """

    runs: int
    calls: int | None = None
    cost_usd: float | None = None
    is_free: bool = False
    tool_calls: int = 0
    side_effect_tools: tuple[str, ...] = ()
    runs_per_role: int = 0


class CallEstimate(NamedTuple):
    """The calls to `model`, and the tokens per call. If `model` is None, user code makes them at an unknown price."""

    model: ModelChoice | None
    calls: float
    tokens_in: int
    tokens_out: int


def estimate_story_calls(start: Start, turns: int) -> Iterator[CallEstimate]:
    for role, spec in start.roles.items():
        if (model := get_model(spec)) or is_code_reference(spec.actor):
            episode_calls, turn_calls = _CALLS_BY_ROLE[role]
            tokens_in = turns * _JUDGE_TOKENS_PER_TURN if role == "judge" else _TOKENS_IN
            yield CallEstimate(model, episode_calls + turn_calls * turns, tokens_in, _TOKENS_OUT)


def forecast_from_estimates(
    runs: int, estimates: Iterable[CallEstimate], config: Config, max_calls: int | None
) -> Forecast:
    """Return the forecast of a job that has no earlier run to extrapolate from."""
    calls, costs, is_free = 0.0, list[float | None](), True
    for model, count, tokens_in, tokens_out in estimates:
        endpoint = config.get_logged_endpoint(model) if model else None
        calls, is_free = calls + count, is_free and bool(endpoint and endpoint.is_self_hosted)
        call_cost = compute_cost(endpoint, TokenUsage(tokens_in, tokens_out)) if endpoint else None
        costs.append(None if call_cost is None else count * call_cost)
    share = min(1, (max_calls or calls) / calls) if calls else 0
    cost_usd = None if None in costs else share * sum(filter(None, costs))
    return Forecast(runs, round(share * calls), cost_usd, is_free)


def forecast_fork(plan: ForkPlan, runs: int, max_calls: int | None) -> Forecast:
    """Return the forecast of `runs` runs of `plan`, extrapolated from the parent's usage."""
    parent, calls = plan.parent.history, min(runs * estimate_calls_per_run(plan), max_calls or math.inf)
    usage, models = sum_uncached_usage(parent.events), collect_model_ids(plan.final_starts)
    tool_calls, side_effect_tools = _forecast_tools(plan)
    is_free = usage.cost_usd == usage.unpriced_calls == 0 and all(Endpoint(model).is_self_hosted for model in models)
    is_program = parent.start.cast == PROGRAM  # it selects its own models, and may select others after a change
    is_free = is_free and not is_program
    has_same_models = models <= collect_model_ids([parent.start, parent.get_start()])
    if usage.calls and not usage.unpriced_calls and has_same_models:
        parent_cost: float | None = usage.cost_usd
    else:
        parent_cost = _compute_max_cost(usage, plan.final_starts, plan.treatment.config)
        if is_program and parent_cost is not None:  # its other roles keep their models
            parent_cost = None if usage.unpriced_calls else max(parent_cost, usage.cost_usd)
    cost_usd = 0.0 if is_free else None if parent_cost is None else calls * parent_cost / usage.calls
    is_free = is_free and not (tool_calls or side_effect_tools)
    return Forecast(runs, int(calls), cost_usd, is_free, runs * tool_calls, side_effect_tools)


def forecast_from_usage(runs: int, usages: Sequence[Usage], factor: float) -> Forecast:
    """Return the forecast of `runs` runs that use `factor` times as much as all of `usages`."""
    is_priced = not any(usage.unpriced_calls for usage in usages)
    cost_usd = factor * sum(usage.cost_usd for usage in usages) if is_priced else None
    return Forecast(runs, round(factor * sum(usage.calls for usage in usages)), cost_usd)


def forecast_measure(measure: Measure, runs: int, config: Config) -> Forecast:
    """Return the calls that judging `runs` runs adds to a job."""
    estimates = [CallEstimate(measure.model, runs * measure.calls_per_run, _TOKENS_IN, _TOKENS_OUT)]
    return forecast_from_estimates(0, estimates if measure.calls_per_run else [], config, None)


def forecast_stories(starts: Sequence[Start], repeats: int, config: Config) -> Forecast:
    estimates = (item for start in starts for item in estimate_story_calls(start, start.settings["turns"]))
    repeated = (estimate._replace(calls=estimate.calls * repeats) for estimate in estimates)
    return forecast_from_estimates(repeats * len(starts), repeated, config, None)


def sum_forecasts(forecasts: Sequence[Forecast], max_calls: int | None) -> Forecast:
    """Return the forecast of a job with several parts, which `max_calls` may end early."""
    counts, costs = [forecast.calls for forecast in forecasts], [forecast.cost_usd for forecast in forecasts]
    calls = sum(filter(None, counts))
    share = min(1, (max_calls or math.inf) / max(calls, 1))
    return Forecast(
        runs=sum(forecast.runs for forecast in forecasts),
        calls=None if None in counts else round(share * calls),
        cost_usd=None if None in costs else share * sum(filter(None, costs)),
        is_free=all(forecast.is_free for forecast in forecasts),
        tool_calls=sum(forecast.tool_calls for forecast in forecasts),
        side_effect_tools=tuple(sorted({name for forecast in forecasts for name in forecast.side_effect_tools})),
        runs_per_role=sum(forecast.runs_per_role for forecast in forecasts),
    )


def estimate_calls_per_run(plan: ForkPlan) -> int:
    """Return the parent's calls after the cut, plus one turn's calls for each turn that the parent did not reach."""
    parent, start = plan.parent.history, plan.treatment.final_start
    inherited_events = plan.build_history(plan.control.records).events
    calls = sum_uncached_usage(parent.events).calls - sum_uncached_usage(inherited_events).calls
    per_turn = sum_uncached_usage(event for event in parent.events if event.turn == max(parent.last_turn - 1, 0)).calls
    turns = start.settings.get("turns", parent.last_turn) if get_kind(start.cast).runs_all_turns else parent.last_turn
    if "user" in start.roles and start.roles["user"].actor == SUBSTITUTE:
        calls += turns - plan.cut.turn + 1
    return int(calls + per_turn * max(turns - parent.last_turn, 0))


def _forecast_tools(plan: ForkPlan) -> tuple[int, tuple[str, ...]]:
    """Return the number of the parent's tool calls that one run executes, and the allowed external tools.

    Before the cut, only stateful calls execute, to rebuild their state, and a program's undecorated tools. After it,
    all do except those of external tools that are not allowed.
    """
    fork = plan.build_history(plan.control.records)
    policy, inherited_ids = fork.tool_policy or ToolPolicy(), {event.id for event in fork.events}
    owner, call_count = get_kind(fork.start.cast).member_owner, 0
    external_names = set(policy.allowed) - {ALL_TOOLS}
    decorated = {event.body.name for event in plan.parent.history.messages if isinstance(event.body, ToolDecorated)}
    for event in plan.parent.history.calls.values():
        if not (name := get_tool_name(event)):
            continue
        logged_kind = event.body.outcome.more.get(KIND)
        tool = ToolInfo(name, Declaration(logged_kind) if logged_kind else None)
        kind = tool.get_kind(policy)
        if kind in ("pure", "stateful"):
            external_names.discard(name)
        elif tool.is_allowed(policy):
            external_names.add(name)
        if event.id in inherited_ids:
            call_count += (kind == "stateful" and event.role == owner) or (owner == PROGRAM and name not in decorated)
        else:
            call_count += kind != "external" or tool.is_allowed(policy)
    return call_count, tuple(sorted(external_names))


def _compute_max_cost(usage: Usage, starts: list[Start], config: Config) -> float | None:
    """Return the cost of `usage` with the most expensive model in `starts`, or None if it is unknown."""
    if not (usage.calls and usage.input_tokens):
        return None
    # The mean call is priced, because some prices rise with the length of one request.
    mean_call = TokenUsage(usage.input_tokens // usage.calls, usage.output_tokens // usage.calls)
    choices = filter(None, (get_model(spec) for start in starts for spec in start.roles.values()))
    costs = [compute_cost(config.get_endpoint(choice), mean_call) for choice in choices]
    return usage.calls * max(cost or 0 for cost in costs) if costs and None not in costs else None
