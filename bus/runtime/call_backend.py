"""Sends and records an episode's calls, so that a tree of forks pays for each call key once."""

import asyncio
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping
from functools import cached_property
from typing import Any, Literal

from msgspec import UNSET
from msgspec.structs import replace

from fabula.bus.errors import BadInput, Halt
from fabula.bus.log.event_ids import EventFactory
from fabula.bus.log.events import Applied, Body, Call, CallStarted, Event, Failure, Message, Outcome, Start
from fabula.bus.log.history import History
from fabula.bus.log.redaction import Redactor
from fabula.bus.log.requests import ChainIndex
from fabula.bus.runtime.budget import DAY, BudgetTracker
from fabula.bus.runtime.context import (
    TOOL_PREFIX,
    CallInterrupted,
    Draft,
    Gate,
    PendingCall,
    Send,
    ToolMode,
    UsageEstimator,
)
from fabula.bus.runtime.scheduler import Act
from fabula.bus.runtime.timeouts import enforce_timeout
from fabula.bus.storage.connection import Command, build_script_call
from fabula.bus.storage.journal import Journal
from fabula.bus.storage.store import Store
from fabula.bus.storage.streams import RECORD_CODEC
lazy from fabula.bus.diagnostics import log

type _CallSource = Literal["sent", "reused", "forced"]

_MIN_POLL_INTERVAL_S, _MAX_POLL_INTERVAL_S = 0.002, 0.1
CANCELLED = Outcome("cancelled", requests=1)
_LOST = Outcome("cancelled", detail="its process died before the outcome was logged", is_lost=True)
IS_FORCED, IS_INTERRUPTED = "is_forced", "is_interrupted"  # keys in `Outcome.more`
_INTERRUPTED = Outcome(
    "error", detail="the call was interrupted, and may or may not have taken effect", more={IS_INTERRUPTED: True}
)

# The states of a reservation, which tell the process that takes it over what to count. append.lua matches "making".
# A reservation starts as sent, so only a call that waits longer than `_QUEUED_AFTER_S` needs further writes.
_QUEUED, _SENT, _SENT_AND_COUNTED = "making", "making:sent", "making:drawn"  # counted: in the daily counter
_QUEUED_AFTER_S = 0.05


def _get_partial_outcome(cancellation: BaseException | None) -> Outcome:
    return cancellation.outcome if isinstance(cancellation, CallInterrupted) else CANCELLED


class SendingBackend(ABC):
    """The steps of a call that has no recorded outcome. The log may be in this process or in another worker."""

    start: Start
    tool_mode: ToolMode = "live"
    is_live: bool  # a person is waiting, so its calls have priority

    @cached_property
    def _redactor(self) -> Redactor:
        return Redactor()

    @abstractmethod
    async def reserve_call(self, act: Act, call: PendingCall) -> Outcome | None:
        """Return None once this episode may send `call`, or the outcome that another episode in its tree records.

        An outcome with `is_lost` stands for a dead process's request. The caller must finish it and reserve again.
        """

    @abstractmethod
    async def authorize_call(self, act: Act, call: PendingCall, estimate: UsageEstimator | None = None) -> None:
        """Return once the request may be sent. Raise Halt if it may not."""

    @abstractmethod
    def finish_call(self, act: Act, call: PendingCall, outcome: Outcome | None, latency_s: float) -> None:
        """Record the `outcome` of a reserved call, or release the reservation if it is None."""

    async def perform_call(
        self, act: Act, call: PendingCall, send: Send, gate: Gate, estimate: UsageEstimator | None
    ) -> Outcome:
        timeout_s = (self.start.roles.get(call.member) or self.start.roles[act.role]).supervision.timeout_s
        outcome, started_at = None, time.perf_counter()
        try:
            while call.is_shared and (existing := await self.reserve_call(act, call)):
                if not existing.is_lost:
                    return existing
                lost = replace(estimate(), detail=existing.detail, is_lost=True) if estimate else existing
                self.finish_call(act, call, lost, 0)
            async with gate(self.is_live):
                await self.authorize_call(act, call, estimate)
                started_at = time.perf_counter()
                try:
                    with enforce_timeout(timeout_s):
                        outcome = self._redactor.redact_outcome(await send(call.key))
                except asyncio.CancelledError as cancellation:
                    outcome = _get_partial_outcome(cancellation)
                    raise
                except TimeoutError as timeout:
                    partial = outcome or _get_partial_outcome(timeout.__cause__)
                    outcome = replace(partial, status="timeout", detail=f"no answer in {timeout_s:g} s")
                return outcome
        finally:
            self.finish_call(act, call, outcome, time.perf_counter() - started_at)


class LiveBackend(SendingBackend):
    """The `CallBackend` of a running episode. It is replaced when the cast changes."""

    def __init__(self, store: Store, journal: Journal, start: Start, history: History, budget: BudgetTracker) -> None:
        self.start, self.interventions, self.is_live = start, history.interventions, False
        self.stops, self.restarts = history.stops, history.restarts
        self.event_factory = EventFactory(history.events)
        self.journal, self.history = journal, history
        self.on_message: Callable[[Act, Message, Event[Any] | None], Event[Any]] | None = None
        self.on_draft: Callable[[Draft], None] | None = None
        self.drain_halt: Halt | None = None  # if set, it is raised instead of sending any further call
        self._store, self._budget = store, budget
        self._outcomes = {key: event.body.outcome for key, event in history.calls.items()}
        self._ancestor_outcomes = history.ancestor_outcomes
        self._kept_calls, self._started_keys = history.kept_calls, set(history.started_keys)
        self._in_flight: set[str] = set()  # the keys of requests; a tool call is not one
        self._sent_state = _SENT_AND_COUNTED if budget.has_daily_limit else _SENT
        self._queue_timers: dict[str, asyncio.TimerHandle] = {}
        self._queued_keys: set[str] = set()
        self._lost_states: dict[str, str] = {}  # of the reservations that were taken over, by key

    def log_record(self, act: Act, record: Body) -> None:
        is_in_last_turn = act.actor.spans_turns and isinstance(record, Failure)  # so that no fork inherits it
        cause = replace(act.event, turn=self.journal.summary.turn) if is_in_last_turn else act.event
        self.journal.append([self.event_factory.create_record(record, act.instance.role, cause)])

    def send_message(self, act: Act, message: Message, cause: Event[Any] | None) -> Event[Any]:
        assert self.on_message, "the episode is closed"
        return self.on_message(act, message, cause)

    async def read_paragraphs(self, digests: Collection[str]) -> Mapping[str, str]:
        return await self._store.read_paragraphs(self.journal.episode, digests)

    async def wait_until_durable(self) -> None:
        await self.journal.wait_until_durable()

    @cached_property
    def _chain_index(self) -> ChainIndex:
        return ChainIndex(self.history.events)

    def publish_draft(self, draft: Draft) -> None:
        self.journal.publish(draft)
        if self.on_draft:
            self.on_draft(draft)

    async def find_outcome(self, act: Act, call: PendingCall) -> Outcome | None:
        if outcome := self._outcomes.get(call.key):
            return outcome
        if kept := self._kept_calls.get(call.get_position(act)):
            return kept.body.outcome
        if call.reuse == "once" and call.key in self._started_keys:
            return self._log_call(act, call, _INTERRUPTED, "sent")
        if call.override and (text := call.override[1].text) is not None:
            return self._log_call(act, call, Outcome("ok", text, more={IS_FORCED: True}), "forced")
        outcome = self._ancestor_outcomes.get(call.key) if call.reuse == "tree" else None
        # A fork repeats its parent on any server. A sample may compare two servers, so the index of calls decides.
        if outcome and not (self.journal.summary.is_sample and call.scope and outcome.is_shareable):
            return self._log_call(act, call, outcome, "reused")
        return None

    async def reserve_call(self, act: Act, call: PendingCall) -> Outcome | None:
        self.journal.flush()  # so that it shares a round trip with the claim
        key, run = call.key, self._store.appender.run
        own_entry, stale_entry, interval_s = self._format_entry(self._sent_state), "", _MIN_POLL_INTERVAL_S
        while (entry := (await run(self._build_swap(call, stale_entry, own_entry))).decode()) != own_entry:
            if entry in ("", self._format_entry(_QUEUED)):
                stale_entry = entry
                continue
            state, episode, detail = entry.split(" ", 2)
            if state == "logged":
                if outcome := await self._read_outcome(episode, int(detail), key):
                    return self._log_call(act, call, outcome, "reused")
                stale_entry = entry
            elif (head := await self._store.read_head(episode)) and head.holder == detail:
                await asyncio.sleep(interval_s)
                interval_s = min(2 * interval_s, _MAX_POLL_INTERVAL_S)
            else:
                stale_entry = entry
        if (state := stale_entry.partition(" ")[0]) in (_SENT, _SENT_AND_COUNTED):
            self._lost_states[key] = state
            return _LOST
        self._queue_timers[key] = asyncio.get_running_loop().call_later(_QUEUED_AFTER_S, self._mark_queued, call)
        return None

    async def authorize_call(self, act: Act, call: PendingCall, estimate: UsageEstimator | None = None) -> None:
        self._cancel_queue_timer(call.key)
        if call.reuse != "once":  # that waits below
            await self.journal.wait_until_durable()
        if self.drain_halt:
            raise self.drain_halt
        self._budget.check(self.journal.summary.usage, len(self._in_flight))
        if not call.request.target.startswith(TOOL_PREFIX):
            self._in_flight.add(call.key)
        await self._budget.reserve_call()
        if call.reuse == "once":
            self._started_keys.add(call.key)
            self.log_record(act, CallStarted(call.key, call.purpose))
            await self.journal.wait_until_durable()
        if call.key in self._queued_keys:
            entries = map(self._format_entry, (_QUEUED, self._sent_state))
            await self._store.appender.run(self._build_swap(call, *entries))

    def finish_call(self, act: Act, call: PendingCall, outcome: Outcome | None, latency_s: float) -> None:
        self._in_flight.discard(call.key)
        self._cancel_queue_timer(call.key)
        lost_state = self._lost_states.pop(call.key, None)
        if outcome and not self.journal.failure:  # otherwise the process that takes the key over counts it
            self._log_call(act, call, outcome, "sent", latency_s)
            if outcome.is_lost:
                self._budget.add_spending(DAY, outcome, was_reserved=lost_state == _SENT_AND_COUNTED)
            else:
                self._budget.record_outcome(outcome, call.request.target)
        if not call.is_shared:
            return
        will_resend = outcome and outcome.is_resent
        if will_resend or not (outcome or call.key in self._outcomes):
            self._mark_queued(call)  # a claim that was cancelled may reach Redis after the release below
        self._queued_keys.discard(call.key)
        if not will_resend and (call.key not in self._outcomes or not self._outcomes[call.key].is_shareable):
            self.journal.add_operation("call", call.index_key, "")  # release it to the other episodes in the tree

    def _format_entry(self, state: str) -> str:
        return f"{state} {self.journal.episode} {self.journal.token}"

    def _build_swap(self, call: PendingCall, expected: str, entry: str) -> Command:
        return build_script_call("claim_call", [self.journal.keys.calls], call.index_key, entry, expected)

    def _mark_queued(self, call: PendingCall) -> None:
        self._queued_keys.add(call.key)
        self._store.appender.send_nowait(self._build_swap(call, *map(self._format_entry, (self._sent_state, _QUEUED))))

    def _cancel_queue_timer(self, key: str) -> None:
        if timer := self._queue_timers.pop(key, None):
            timer.cancel()

    def _log_call(
        self, act: Act, call: PendingCall, outcome: Outcome, source: _CallSource, latency_s: float = 0
    ) -> Outcome:
        request, version = call.request, act.instance.actor.request_version
        if act.actor.spans_turns and not request.target.startswith(TOOL_PREFIX):
            digests, heads, paragraphs = self._chain_index.split_request(request, act.event.turn)
        else:
            (digests, paragraphs), heads = request.split_paragraphs(), {}
        request_fields = (call.key, call.purpose, call.attempt, request.target, request.options, digests)
        optional_fields = (version if version > 1 else UNSET, call.member or UNSET, call.occurrence or UNSET)
        record = Call(*request_fields, outcome, round(latency_s, 4), source, *optional_fields, heads or UNSET)
        bodies = [record, Applied(call.override[0])] if call.override else [record]
        events = [self.event_factory.create_record(body, act.role, act.event) for body in bodies]
        self.journal.append(events, paragraphs)
        log.debug("call", episode=self.journal.episode, role=act.role, status=outcome.status, source=source)
        if outcome.is_answer:
            self._outcomes[call.key] = outcome
            if call.is_shared and outcome.is_shareable:
                self.journal.add_operation("call", call.index_key, f"logged {self.journal.episode}")
        return outcome

    async def _read_outcome(self, episode: str, commit_end: int, key: str) -> Outcome | None:
        try:
            lines = await self._store.read_lines(episode, commit_end - 1, count=1)
        except BadInput:  # the other episode's log is damaged or unavailable, so the call is sent again
            return None
        for line in lines:
            if key.encode() in line:
                body = RECORD_CODEC.decode(line).body
                if isinstance(body, Call) and body.key == key and body.outcome.is_answer:
                    return body.outcome
        return None
