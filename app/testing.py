"""Functions for testing custom actors, teams and recorded programs."""

import math
import os
import warnings
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import wraps
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from fabula.agents.cast import Resources, build_cast
from fabula.agents.command import Command
from fabula.agents.kind import CUSTOM
from fabula.agents.measures import Utility
from fabula.agents.models.choice import OFFLINE
from fabula.agents.settings import StorySettings
from fabula.agents.user_code import resolve_user_code
from fabula.api.inspection import verify
from fabula.bus.display import sanitize_text
from fabula.bus.errors import BadInput, Halt
from fabula.bus.log.event_ids import EventFactory
from fabula.bus.log.events import BUS, Body, Message, Outcome, RoleSpec, Start, Supervision
from fabula.bus.log.intervention_schedule import InterventionSchedule
from fabula.bus.log.requests import Request
from fabula.bus.runtime.actor import Actor
from fabula.bus.runtime.context import Draft, Gate, PendingCall, Send, ToolMode, UsageEstimator
from fabula.bus.runtime.scheduler import Act, ActorInstance
from fabula.bus.runtime.supervisor import supervise
from fabula.engine.background import run_blocking
from fabula.engine.config import load_config
from fabula.engine.diff_result import Diff
from fabula.engine.logs import LogSource
from fabula.engine.runtime import open_runtime
from fabula.lab.regression.kept_episodes import KeptEpisodes
from fabula.lab.regression.stores import is_store_kept, use_temporary_store, use_test_store
lazy import fabula.aio as aio
lazy from fabula.engine.measure_resolver import resolve_user_measure
lazy from fabula.lab.experiments.results import Comparison
lazy from fabula.lab.regression.non_inferiority import describe_comparison, find_failure, is_near_margin

_ROLE = "tested"
_STAND_IN_HINT = "Set a model, or give `allow_stand_in=True`."
_KEEP_HINT = "\nTo keep the runs for `fabula diff`, run pytest with --fabula-keep."


class ActResult(NamedTuple):
    """The messages that the actor sent, its resulting state, and the requests that it made."""

    sent: list[Message]
    state: Any
    requests: list[Request]


class _ScriptedBackend:
    """A call backend that returns scripted answers, without Redis or a model."""

    tool_mode: ToolMode = "replay"

    def __init__(self, start: Start, answers: Iterable[str | Mapping[str, Any]]) -> None:
        self.start, self.interventions = start, InterventionSchedule(())
        self.stops: Counter[tuple[str, str]] = Counter()
        self.restarts: Counter[str] = Counter()
        self.requests: list[Request] = []
        self._answers = iter(answers)

    async def find_outcome(self, act: Act, call: PendingCall) -> Outcome | None:
        if call.request.target == "clock":
            return None
        self.requests.append(call.request)
        if (answer := next(self._answers, None)) is None:
            raise Halt(f"the actor makes call {len(self.requests)} ({call.purpose}), and `answers` is exhausted")
        return Outcome("ok", answer if isinstance(answer, str) else msgspec.json.encode(answer).decode())

    async def perform_call(
        self, act: Act, call: PendingCall, send: Send, gate: Gate, estimate: UsageEstimator | None
    ) -> Outcome:
        return await send(call.key)

    def log_record(self, act: Act, record: Body) -> None:
        """Discard `record`. Failures are raised instead of logged."""

    def publish_draft(self, draft: Draft) -> None:
        """Discard `draft`."""


def act(
    actor: Actor[Any] | type[Actor[Any]],
    *messages: Message,
    answers: Iterable[str | Mapping[str, Any]] = (),
    turn: int = 1,
    seed: int = 0,
    settings: StorySettings | None = None,
) -> ActResult:
    """Have `actor` remember `messages` and act on the last, with the runtime's checks, and return the result.

    Calls receive `answers` in order, each as text or as a mapping of fields. `turn`, `seed` and `settings` set the
    context. Raise FabulaError if the act fails, since there is no fallback, and AssertionError if the actor does not
    subscribe to a message.
    """
    name, code = resolve_user_code(actor)
    spec = RoleSpec(name, supervision=Supervision(restarts=0, backoff_s=0))
    start = Start(cast=CUSTOM, seed=seed, roles={_ROLE: spec}, settings=msgspec.to_builtins(settings or {}))
    cast = build_cast(start, Resources({name: code}))
    backend, event_factory = _ScriptedBackend(start, answers), EventFactory()
    built_actor = cast.actors[_ROLE]
    if not messages or type(messages[-1]) not in built_actor.acts_on:
        raise AssertionError(f"the last message must be one that {name} acts on")
    instance = ActorInstance(_ROLE, built_actor, cast.routes.reach[_ROLE], since=0)
    for message in messages:
        if type(message) not in (*built_actor.hears, *built_actor.acts_on, *built_actor.sends):
            raise AssertionError(f"{name} does not subscribe to {type(message).__name__}; add it to `hears`")
        instance.state = built_actor.remember(instance.state, message)
    event = event_factory.create_event(messages[-1], BUS, turn)
    sent, _ = run_blocking(lambda: supervise(backend, cast.codec, Act(instance, event, event.rank)))
    instance.remember_sent([event_factory.create_event(message, _ROLE, turn) for message in sent])
    return ActResult(sent, instance.state, backend.requests)


@contextmanager
def temporary_home() -> Iterator[None]:
    """Use a temporary Redis server, an empty configuration and the `offline` model inside the block."""
    with use_temporary_store() as home:
        os.environ.pop("FABULA_MODEL", None)
        (config := home / "fabula.toml").touch()
        os.environ["FABULA_CONFIG"] = str(config)
        yield


def assert_replays(episode: LogSource, *allow: Any, tools: Mapping[str, str] | None = None) -> None:
    """Raise AssertionError if the replay of `episode` diverges. `allow` lists the user code that it uses.

    A replay diverges if an actor depends on anything other than its messages and its context. Pure and stateful
    tools run, and must return their recorded results. Raise BadInput if a tool's kind is not declared, here in `tools`
    or elsewhere. For a recorded program, `allow` is its function, or its command as a list or a `Command`.
    """
    allow = tuple(Command(code) if isinstance(code, list) else code for code in allow)
    if divergence := run_blocking(lambda: verify(episode, allow=allow, check_tools=True, tools=tools)).divergence:
        raise AssertionError(sanitize_text(divergence.describe()))


class EpisodeReplayer:
    """The value of the fixture `fabula_replay`. `aio` has the async methods, and `KeptEpisodes` describes them."""

    def __init__(self, path: Path, on_record: Callable[[Path], None] | None = None) -> None:
        self.aio = KeptEpisodes(path, on_record)
        self.run_program = _make_blocking(self.aio.run_program)
        self.run_team = _make_blocking(self.aio.run_team)
        self.run_cast = _make_blocking(self.aio.run_cast)


def _make_blocking[**P, T](function: Callable[P, Awaitable[T]]) -> Callable[P, T]:
    @wraps(function)
    def call_function(*arguments: P.args, **keywords: P.kwargs) -> T:
        __tracebackhide__ = True
        try:
            return run_blocking(lambda: function(*arguments, **keywords))
        except (AssertionError, BadInput) as error:  # its message is complete, and the frames would bury it
            raise error.with_traceback(None) from None

    return call_function


def assert_no_worse(
    baseline: Any, candidate: Any, *, on: str | Utility, margin: float, allow_stand_in: bool = False, **options: Any
) -> Comparison:
    """Run `fabula.compare` with `options`, such as `tasks`, in a temporary store, and return its result.

    Raise AssertionError unless the whole 95% interval shows that `candidate` is worse than `baseline` by at most
    `margin`, in the units of the measure `on`. So too little evidence fails. So does a result of the `offline` model,
    unless `allow_stand_in`. Warn if the result is so near the margin that a rerun could fail.
    """
    __tracebackhide__ = True
    if not (isinstance(margin, int | float) and 0 <= margin < math.inf):
        raise BadInput(f"`margin=` is {margin!r}; give the largest acceptable loss in the measure, such as 0.1")
    if options.pop("stop_early", False):
        raise BadInput("`stop_early=` does not apply, since an early stop compares with zero and not with the margin")
    measure = resolve_user_measure(on, load_config(options.get("config")), options.get("model"))
    if measure and measure.model_id == OFFLINE and not allow_stand_in:
        raise AssertionError(f"The judge is the offline stand-in, so its verdicts are random. {_STAND_IN_HINT}")
    with use_test_store():
        result, diff = _make_blocking(_compare_with_diff)(baseline, candidate, on=on, stop_early=False, **options)
    failure = f"The offline stand-in took part. {_STAND_IN_HINT}" if result.stand_in and not allow_stand_in else None
    if failure := failure or find_failure(result, margin):
        hint = (
            f"\n`fabula ls --where tag.experiment={result.experiment}` lists the runs."
            if is_store_kept()
            else _KEEP_HINT
        )
        raise AssertionError(sanitize_text("\n".join([failure, *describe_comparison(result, diff), hint])))
    if is_near_margin(result, margin):
        summary = sanitize_text(next(describe_comparison(result, None)))
        warnings.warn(f"A rerun could miss the margin of {margin:g} by chance; add tasks. {summary}", stacklevel=2)
    return result


async def _compare_with_diff(baseline: Any, candidate: Any, **options: Any) -> tuple[Comparison, Diff | None]:
    """Return the comparison, and the diff of its worst regression."""
    async with open_runtime():
        result = await aio.compare(baseline, candidate, **options)
        episodes = [
            episode for task in result.regressions[:1] for episode in (task.baseline_episode, task.candidate_episode)
        ]
        return result, await aio.diff(episodes[0], episodes[1]) if episodes and all(episodes) else None
