"""Runs the real actors against a log's recorded calls, and finds the first event that differs."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Mapping
from contextlib import nullcontext
from itertools import pairwise, zip_longest
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from fabula.bus.errors import ActFailed, BadInput, Halt, Mismatch
from fabula.bus.log.event_ids import get_output_position
from fabula.bus.log.events import (
    Body,
    Call,
    Event,
    Fallback,
    Forked,
    Handled,
    Message,
    Outcome,
    Recast,
    Start,
    ToolPolicy,
    get_type_name,
)
from fabula.bus.log.history import ActKey, History
from fabula.bus.log.requests import Request
from fabula.bus.log.summary import Summary
from fabula.bus.runtime.cast import Cast
from fabula.bus.runtime.context import NESTED_SEPARATOR, Draft, Gate, PendingCall, Send, ToolMode, UsageEstimator
from fabula.bus.runtime.restoration import walk_acts
from fabula.bus.runtime.scheduler import Act, Scheduler
from fabula.bus.runtime.supervisor import describe_exception, run_fallback, supervise
from fabula.bus.tool_guard import ToolGuard, current_guard
from fabula.replay.difference import describe_first_difference
from fabula.replay.network_guard import NetworkAccessError, block_network
from fabula.replay.text_diff import describe_difference

UNRECORDED_RESULT = "the result of the external function"


class Divergence(Struct, frozen=True):
    """`diff` is a unified diff from the logged request, tool result or program output to the current one."""

    event: str
    turn: int
    role: str
    reason: str
    diff: str = ""

    def describe(self) -> str:
        return f"replay diverges at event {self.event}: {self.reason}\n{self.diff}".rstrip()


class _Diverged(Halt):
    def __init__(self, event: Event[Any], reason: str, diff: str = "") -> None:
        super().__init__(reason)
        self.divergence = Divergence(event.id, event.turn, event.role, reason, diff)


def _get_diff(halt: Halt) -> str:
    return getattr(halt, "diff", "")


async def replay_log(
    history: History,
    paragraphs: Mapping[str, str],
    make_cast: Callable[[Start], Cast],
    tool_mode: ToolMode = "replay",
    *,
    includes_inherited: bool = False,
    is_one_act: bool = False,
) -> tuple[Divergence | None, int]:
    """Return the first divergence, and the number of calls served by id because of an earlier `request_version`.

    There is no divergence if every act that the episode ran itself still produces the same requests and messages. With
    `includes_inherited`, so must the acts that a fork inherits, except those whose code `make_cast` does not have.
    `is_one_act` means that the cast has an actor with `spans_turns`.
    """
    events, served_by_id = history.events, set[str]()
    first_index = 0 if includes_inherited else history.fork_index
    recasts = [
        index for index in range(first_index + 1, len(events)) if isinstance(events[index].body, Recast | Forked)
    ]
    for start_index, end_index in pairwise([first_index, *([] if is_one_act else recasts), len(events)]):
        prefix = History(events[:end_index])
        try:
            cast = make_cast(prefix.get_start())
        except BadInput:
            if start_index >= history.fork_index:
                raise
            continue
        backend = _ReplayBackend(cast, prefix.decode_with(cast.codec), start_index, paragraphs, served_by_id, tool_mode)
        try:
            await backend.replay_acts()
        except _Diverged as diverged:
            return replace(diverged.divergence, reason=str(diverged) + backend.describe_guesses()), len(served_by_id)
        finally:
            await cast.close()
    return None, len(served_by_id)


class _ReplayBackend:
    """A call backend that answers from the log and sends nothing. It replays the acts logged from `start_index` on."""

    def __init__(
        self,
        cast: Cast,
        history: History,
        start_index: int,
        paragraphs: Mapping[str, str],
        served_by_id: set[str],
        tool_mode: ToolMode,
    ) -> None:
        self.tool_mode, self.guard = tool_mode, ToolGuard(cast.start.tools or ToolPolicy(), is_repeating=True)
        self.start, self.interventions, self.stops = cast.start, history.interventions, history.stops.copy()
        self.restarts: Counter[str] = Counter()
        self._cast, self.history, self._paragraphs = cast, history, paragraphs
        self._own_ids = {event.id for event in history.events[start_index:]}
        self._used_keys: set[str] = set()
        self._served_by_id = served_by_id
        self._calls_by_act: dict[ActKey, list[Event[Call]]] = defaultdict(list)
        for event in history.calls.values():
            self._calls_by_act[event.role, event.cause or ""].append(event)

    def describe_guesses(self) -> str:
        if not (names := self.guard.guessed_names):
            return ""
        return (
            f"; {UNRECORDED_RESULT} {names[0]} is not recorded, so its stub answered. Give it to the agent as a tool, "
            "or call it with `fabula.call_tool`, and record the episode again"
        )

    async def replay_acts(self) -> None:
        scheduler = Scheduler(self._cast)
        if self._cast.spans_turns:
            await self._replay_span(*scheduler.deliver(self.history.messages[0]))
            return
        unmatched = {key: events for key, events in self.history.results.items() if events[0].id in self._own_ids}
        for act in walk_acts(self.history, scheduler):
            if act.key in unmatched:
                for skipped in filter(act.waits_for, scheduler.unfinished):
                    raise self._build_missing_error(skipped)
                await self._replay_act(act, unmatched.pop(act.key))
        for events in unmatched.values():
            raise _Diverged(events[0], f"nothing in the log makes {events[0].role} send this")
        if scheduler.unfinished and Summary.from_events(self.history.events).status == "completed":
            raise self._build_missing_error(scheduler.unfinished[0])

    async def find_outcome(self, act: Act, call: PendingCall) -> Outcome:
        event = self.history.calls.get(call.key)
        if event is None and (kept := self.history.kept_calls.get(call.get_position(act))):
            return kept.body.outcome
        if event is None and (event := self._find_earlier_call(act, call)):
            self._used_keys.add(event.body.key)
            self._served_by_id.add(event.id)
            return event.body.outcome
        if event is None:
            candidates = [unused for unused in self._list_unused_calls(act) if unused.body.purpose == call.purpose]
            if not candidates:
                reason = f"{act.role} now makes a call ({call.purpose}) that is not in the log"
                raise _Diverged(self.history.results[act.key][0], reason)
            event = candidates[0]
        logged = Request.from_call(event.body, self._paragraphs)
        if (difference := describe_first_difference(logged, call.request)) or event.body.key != call.key:
            _, diff = describe_difference(logged.texts, call.request.texts)
            raise _Diverged(event, f"the request differs: {difference or 'its key does not fit the seed'}", diff)
        self._used_keys.add(call.key)
        return event.body.outcome

    async def perform_call(
        self, act: Act, call: PendingCall, send: Send, gate: Gate, estimate: UsageEstimator | None
    ) -> Outcome:
        raise AssertionError("`find_outcome` returns an outcome or raises")

    async def read_paragraphs(self, digests: Collection[str]) -> Mapping[str, str]:
        return self._paragraphs

    async def wait_until_durable(self) -> None:
        """Do nothing: a replay logs nothing."""

    def log_record(self, act: Act, record: Body) -> None:
        """Do nothing: the failures are in the log already."""

    def publish_draft(self, draft: Draft) -> None:
        """Do nothing: a replay has no subscribers."""

    async def _replay_span(self, act: Act) -> None:
        """The act compares its own calls with the log, because their order may differ."""
        try:
            await supervise(self, self._cast.codec, act)
        except Mismatch as mismatch:
            event = next((event for event in self.history.events if event.id == mismatch.event_id), act.event)
            raise _Diverged(replace(event, role=act.role), str(mismatch), mismatch.diff) from None
        except BadInput:
            raise
        except Halt as halt:
            raise _Diverged(replace(self.history.messages[-1], role=act.role), str(halt), _get_diff(halt)) from None

    def _list_unused_calls(self, act: Act) -> list[Event[Call]]:
        """Return the act's own calls that replay has not requested.

        Nested calls do not count, because the outer call is served whole. Nor do the older calls of an act that was
        resumed after an upgrade, which sent its requests again.
        """
        prefixes = tuple(event.body.purpose + NESTED_SEPARATOR for event in self._calls_by_act[act.key])
        own_calls = (event for event in self._calls_by_act[act.key] if event.id in self._own_ids)
        calls = [event for event in own_calls if not event.body.purpose.startswith(prefixes)]
        current_calls = [event for event in calls if not event.body.predates(act.instance.actor.request_version)]
        return [event for event in current_calls or calls if event.body.key not in self._used_keys]

    def _find_earlier_call(self, act: Act, call: PendingCall) -> Event[Call] | None:
        """Return the act's next call with this purpose, attempt and model, if an earlier version made it."""
        identity, version = (call.purpose, call.attempt, call.request.target), act.instance.actor.request_version
        for event in self._calls_by_act[act.key]:
            is_same_call = (event.body.purpose, event.body.attempt, event.body.target) == identity
            if is_same_call and event.body.key not in self._used_keys and event.body.predates(version):
                return event
        return None

    def _build_missing_error(self, act: Act) -> _Diverged:
        """Return the error for an act that has no result, although the log continues past it."""
        event = next(iter(self._list_unused_calls(act)), act.event)
        return _Diverged(event, f"the log lacks what {act.role} did after this")

    async def _replay_act(self, act: Act, logged: list[Event[Any]]) -> None:
        role, first_body = act.role, logged[0].body
        if isinstance(first_body, Handled) and first_body.cancelled:
            return
        is_user_actor = not type(act.instance.actor).__module__.startswith("fabula.")
        try:
            with current_guard.set(self.guard), block_network() if is_user_actor else nullcontext():
                messages = await self._run_act(act, logged[0])
        except NetworkAccessError as address:
            reason = f"{role} makes an unrecorded network call to {address}, which replay blocked"
            raise _Diverged(logged[0], f"{reason}; record it with `fabula.call_tool(context, function, ...)`") from None
        except ActFailed as failure:
            raise _Diverged(logged[0], f"now {failure}") from None
        except _Diverged:
            raise
        except Halt as halt:
            raise _Diverged(logged[0], str(halt), _get_diff(halt)) from None
        except Exception as crash:
            raise _Diverged(logged[0], f"{role} now raises {describe_exception(crash)}") from None
        turn, step = get_output_position(messages, act.event)
        messages, _ = self.interventions.rewrite_messages(messages, role, turn, step)
        for expected, actual in zip_longest([event for event in logged if event.is_message], messages):
            if expected is None:
                raise _Diverged(logged[-1], f"{role} now also sends a {get_type_name(type(actual))}")
            if actual is None:
                raise _Diverged(expected, f"{role} no longer sends this")
            positions = {"turn": expected.turn, "step": expected.step}, {"turn": turn, "step": step}
            if difference := describe_first_difference(expected.body, actual) or describe_first_difference(*positions):
                raise _Diverged(expected, difference)

    async def _run_act(self, act: Act, first_logged: Event[Any]) -> list[Message]:
        role, first_body = act.role, first_logged.body
        if isinstance(first_body, Fallback) and first_body.crashed:
            # A crash or a hang is an outcome like a timeout: it is read from the log, not reproduced.
            return run_fallback(self._cast.codec, act) or []
        had_stopped = self.stops[act.key]
        messages, fallback = await supervise(self, self._cast.codec, act)
        if bool(fallback) != isinstance(first_body, Fallback):
            reason = f"now falls back: {fallback.error}" if fallback else "no longer falls back"
            raise _Diverged(first_logged, f"{role} {reason}")
        if (unused := self._list_unused_calls(act)) and not had_stopped:
            raise _Diverged(unused[0], f"{role} no longer makes this call")
        return messages
