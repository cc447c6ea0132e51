"""The Critic actor, which attributes a bad outcome to its causes by replaying the log. It runs in the epilogue."""

import math
from collections.abc import Awaitable, Callable, Generator, Sequence
from typing import Any, NamedTuple

import msgspec
from msgspec import Struct, field

from fabula.bus.concurrency import gather_or_cancel
from fabula.bus.log.events import Message, Outcome
from fabula.bus.log.requests import Request
from fabula.bus.runtime.actor import Actor
from fabula.bus.runtime.context import Context
from fabula.policies.credit.finding import Culprit, Finding
from fabula.policies.credit.probes import Probe, Step, StepComparison
lazy from fabula.policies.credit import cause_search, conclusions, replay_order, step_conclusions
lazy from fabula.policies.credit.replay_order import ReplayObservation
lazy from fabula.policies.life import critic_model

_NON_AGENT_ROLES = ("user", "intervention")


class Case(Message, frozen=True, tag="case"):
    """A request to attribute an outcome to `factors` (name to intervention description) or `acts` (in logical order).

    For a team or a program, `acts` are the suspects of `steps`. `span` is the width of the measure's range, if known.
    `features` come from a life episode's record. Cases with the same `method` reuse each other's replays.
    """

    method: str
    budget: int
    factors: dict[str, str] = field(default_factory=dict)
    acts: tuple[Culprit, ...] = ()
    features: dict[str, float] | None = None
    steps: tuple[Step, ...] = ()
    span: float | None = None


class Replay(Struct, frozen=True):
    """The result of one fork: either `factors` were applied, or the acts from index `place` on were rerun.

    For a team or a program, `gain` is the improvement on the episode, and `comparison` tells which steps differ.
    """

    episode: str
    utility: float | None
    failure: str = ""
    ending: str | None = None
    factors: tuple[str, ...] | None = None
    place: int | None = None
    probe: Probe | None = None
    gain: float | None = None
    comparison: StepComparison | None = None
    is_over_budget: bool = False


class Concluded(Message, frozen=True, tag="concluded"):
    finding: Finding
    replays: tuple[Replay, ...]


class ReplayRunners(NamedTuple):
    """Functions that run one fork. The last argument is the replay's index, which determines a fresh sample number."""

    run_with_factors: Callable[[tuple[str, ...], int], Awaitable[Replay]] | None = None
    rerun_from_act: Callable[[int, int], Awaitable[Replay]] | None = None
    run_probe: Callable[[Probe, int], Awaitable[Replay]] | None = None


class Critic(Actor[None]):
    """Receives only the `Case` and each replay's result, never hidden state."""

    acts_on = (Case,)
    sends = (Concluded,)

    def __init__(self, runners: ReplayRunners, critic_weights: Any = None) -> None:
        self._runners, self._weights = runners, critic_weights

    async def act(self, state: None, message: Message, context: Context) -> Sequence[Message]:
        assert isinstance(message, Case)
        finding, replays = await self._attribute(message, context)
        utilities = {replay.utility for replay in replays} - {None}
        span = message.span or (1 if utilities == {0, 1} else math.inf)
        return [Concluded(conclusions.clip_intervals(finding, span), replays)]

    async def _attribute(self, case: Case, context: Context) -> tuple[Finding, tuple[Replay, ...]]:
        if probe_runner := self._runners.run_probe:
            return await _search_steps(case, probe_runner, context)
        if runner := self._runners.rerun_from_act:
            search = replay_order.bisect_acts(len(case.acts), case.budget)
            bisection, replays = await _run_replays(search, runner, case.method, context)
            return conclusions.attribute_to_acts(bisection, case.acts, _NON_AGENT_ROLES), replays
        weights = self._weights or critic_model.load_default_model()
        if not (factor_runner := self._runners.run_with_factors):
            return critic_model.predict_finding(case.features or {}, None, weights), ()
        min_effect = None if case.features is None else critic_model.MATERIAL_EFFECT
        estimator = replay_order.estimate_shapley(list(case.factors), case.budget, min_effect)
        shapley, replays = await _run_replays(estimator, factor_runner, case.method, context)
        if case.features is None:
            return conclusions.attribute_to_factors(shapley), replays
        return critic_model.predict_finding(case.features, shapley, weights), replays


async def _search_steps(
    case: Case, runner: Callable[[Probe, int], Awaitable[Replay]], context: Context
) -> tuple[Finding, tuple[Replay, ...]]:
    search, replays, result = cause_search.search_causes(case.steps, case.budget), list[Replay](), None
    while True:
        try:
            probe = search.send(result) if result else next(search)
        except StopIteration as stop:
            return step_conclusions.attribute_to_steps(stop.value, case.acts), tuple(replays)
        replays.append(replay := await _run_replay(runner, probe, len(replays), case.method, context))
        comparison = replay.comparison or StepComparison()
        result = cause_search.ProbeResult(probe, replay.gain, comparison, replay.is_over_budget)


async def _run_replays[S, T](
    planner: Generator[list[S], Any, T], runner: Callable[[S, int], Awaitable[Replay]], method: str, context: Context
) -> tuple[T, tuple[Replay, ...]]:
    """Run each batch of replays that `planner` yields. Return its result and all the replays."""
    replays, observations = list[Replay](), None
    while True:
        try:
            specs = planner.send(observations)
        except StopIteration as stop:
            return stop.value, tuple(replays)
        jobs = (_run_replay(runner, spec, index, method, context) for index, spec in enumerate(specs, len(replays)))
        replays += (batch := await gather_or_cancel(*jobs))
        observations = [ReplayObservation(replay.utility, replay.ending) for replay in batch]


async def _run_replay[S](
    runner: Callable[[S, int], Awaitable[Replay]], spec: S, index: int, method: str, context: Context
) -> Replay:
    """Run one replay as a recorded call."""

    async def send(_key: str) -> Outcome:
        replay = await runner(spec, index)
        return Outcome(
            "error" if replay.utility is None else "ok", msgspec.json.encode(replay).decode(), replay.failure
        )

    request = Request("fork", options={"method": method, "of": spec, "number": index})
    return msgspec.json.decode((await context.call("replay", request, send, reuse="tree")).text, type=Replay)
