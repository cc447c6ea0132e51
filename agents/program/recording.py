"""Matches a program's requests with the turns that its log already has, by content and occurrence."""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from itertools import pairwise
from typing import Any

from fabula.agents.program.messages import PROGRAM, ProgramExited, Requested, Responded
from fabula.agents.program.outcomes import is_failure
from fabula.agents.program.requests import SINCE, ProgramRequest, read_original_texts
from fabula.agents.program.volatile import IdMap, TimeWindow
from fabula.bus.errors import Mismatch
from fabula.bus.log.events import Call, Event
from fabula.bus.log.requests import SEPARATOR, collect_call_digests
from fabula.bus.runtime.context import TOOL_PREFIX
from fabula.bus.runtime.span import Span
from fabula.replay.text_diff import describe_difference

DIGEST, PATTERN = "digest", "pattern"  # the keys in `Outcome.more` of the digests of its request
LATENCY = "latency_s"  # the key of its duration, if it overlapped another call
ARRIVAL_TIMEOUT_S = 3  # how much later than in the log a concurrent call may arrive
_ORDER_TIMEOUT_S, _MIN_ORDER_GAP_S, _MAX_ORDER_GAP_S = 0.25, 0.005, 0.05


class Turn:
    """One call of the program. If it has an `answer`, this run must repeat the `attempts` of its last logged run."""

    def __init__(self, opener: Event[Requested]) -> None:
        self.opener, self.attempts = opener, list[Event[Call]]()
        self.attempt_count = self.served_count = 0
        self.answer: Event[Call] | None = None
        self.responded: Event[Responded] | None = None
        self.delay_s = 0.0  # in the log, since the previous event
        self.previous: Turn | None = None  # that with the previous answer in the log
        self.is_optional = self.has_overlapped = False
        self.arrived, self.served = asyncio.Event(), asyncio.Event()

    @property
    def has_unserved_attempt(self) -> bool:
        return self.answer is not None and self.served_count < len(self.attempts)

    @property
    def ended_at(self) -> float:
        """A reused answer is logged at once, and may be given to the program later."""
        return (self.responded or self.attempts[-1]).at

    def take_attempt(self) -> Event[Call]:
        self.served_count += 1
        event = self.attempts[self.served_count - 1]
        self.attempt_count = event.body.attempt
        return event


class Recording:
    """The turns of the log when the run began. `since` is the earliest time that the program can have seen."""

    def __init__(self, span: Span, ids: IdMap, since: float) -> None:
        history = span.history
        self.turns: dict[int, Turn] = {}
        self.is_replay = span.context.tool_mode != "live"
        self.exit: Event[ProgramExited] | None = None  # unless the episode has been resumed since
        self.has_live_calls = self.is_concurrent = False
        self._span, self._ids, self._since = span, ids, since
        self._paragraphs: Mapping[str, str] | None = None
        self._has_progress = asyncio.Event()
        self._read_turns()
        self._open_turns = dict(self.turns)
        self._turns_by_digest: dict[str, list[Turn]] = defaultdict(list)
        for turn in reversed(self.turns.values()):
            self._turns_by_digest[turn.opener.body.digest].append(turn)
        outcomes = history.ancestor_outcomes.values()
        self._ancestor_digests = {outcome.more.get(name) for outcome in outcomes for name in (DIGEST, PATTERN)}

    def _read_turns(self) -> None:
        history, answered = self._span.history, list[Turn]()
        for previous, event in pairwise(history.events):
            match event.body if event.role == PROGRAM else None:  # the epilogue has calls too
                case Requested():
                    turn = self.turns[event.turn] = Turn(event)
                    turn.delay_s, self.exit = event.at - previous.at, None
                case ProgramExited():
                    self.exit = event
                case Responded():
                    (turn := self.turns[event.turn]).responded = event
                    self.is_concurrent |= event.turn != next(reversed(self.turns))
                    answered += [turn] if turn.attempts else []
                case Call(target=target, outcome=outcome) if event.turn and not target.startswith(TOOL_PREFIX):
                    turn, self.exit = self.turns[event.turn], None
                    self.is_concurrent |= event.turn != next(reversed(self.turns))
                    if outcome.is_answer:
                        is_retry = turn.attempts and event.body.attempt > turn.attempts[-1].body.attempt
                        turn.attempts = [*turn.attempts, event] if is_retry else [event]
                        turn.answer = event
                        answered.append(turn)
        # The failures after the last success may have stopped the program, so a resumed run sends those calls again.
        cut_turn = history.events[history.fork_index].body.cut.turn if history.fork_index else 0
        order = list(reversed(dict.fromkeys(reversed(answered))))
        while order and not self.is_replay and is_failure(order[-1].attempts[-1].body.outcome):
            if order[-1].opener.turn < cut_turn:
                break
            order.pop().answer = None
        for earlier, later in pairwise(order):
            later.previous = earlier

    async def load_paragraphs(self) -> Mapping[str, str]:
        if self._paragraphs is None:
            self._paragraphs = await self._span.read_paragraphs(collect_call_digests(self._span.history.events))
        return self._paragraphs

    async def find_turn(self, request: ProgramRequest, digest: str, pattern: str) -> Turn | None:
        """Return the logged turn of `request`, or None if it is new. Raise Mismatch if it cannot be.

        A new request while logged ones are missing is either a concurrent one, or a sign that the program has changed.
        It waits for the others, so that a changed program sends nothing.
        """
        if not (self._open_turns or self.is_replay):
            return None
        if turn := self._find_identical(digest):
            return self._take(turn)
        if not self.is_replay and digest in self._ancestor_digests:
            return None
        await self.load_paragraphs()
        if turn := self._find_equivalent(request, pattern):
            return self._take(turn)
        if self.is_replay and self.exit:
            raise self.build_mismatch(request) if self.find_missing() else self._build_extra_error()
        if self.is_replay or not (self.has_live_calls or pattern in self._ancestor_digests):
            await self.wait_for_logged_calls(lambda: self.build_mismatch(request))
        return None

    async def wait_for_logged_calls(
        self, build_error: Callable[[], Mismatch], has_others: Callable[[], bool] = bool
    ) -> None:
        """Wait until no turn is missing and `has_others()` is False. Raise `build_error()` if nothing arrives."""
        while (missing := self.find_missing()) or has_others():
            self._has_progress.clear()
            try:
                await asyncio.wait_for(
                    self._has_progress.wait(), ARRIVAL_TIMEOUT_S + 2 * (missing.delay_s if missing else 0)
                )
            except TimeoutError:
                raise build_error() from None

    def is_unlike_ancestors(self, digest: str, pattern: str) -> bool:
        """Return True if the ancestors have answered requests, and none like this one."""
        return bool(self._ancestor_digests - {None}) and self._ancestor_digests.isdisjoint((digest, pattern))

    def report_progress(self) -> None:
        self._has_progress.set()

    def find_missing(self) -> Turn | None:
        """Return the first turn that the program must still request."""
        return next(self._iterate_missing(), None)

    def mark_optional(self, turn_numbers: range) -> None:
        """The program will not request these turns if they are those of a tool that does not run."""
        for number, turn in self._open_turns.items():
            turn.is_optional |= number in turn_numbers
        self._has_progress.set()

    async def wait_for_order(self, turn: Turn) -> None:
        """Wait until the answer of `turn` is due. A program may depend on the order in which concurrent calls end."""
        previous, latency_s = turn.previous, turn.attempts[-1].body.outcome.more.get(LATENCY)
        if latency_s and not self.is_replay and turn.responded is None:
            await asyncio.sleep(latency_s)  # it ended after the cut, so it competes with calls that this run sends
        if not previous or previous.is_optional or not self.is_concurrent:
            return
        with suppress(TimeoutError):
            if not previous.arrived.is_set():
                await asyncio.wait_for(previous.arrived.wait(), turn.ended_at - turn.opener.at + _ORDER_TIMEOUT_S)
            await previous.served.wait()
            if (previous_end := previous.ended_at) >= turn.opener.at:  # let the program handle that answer first
                await asyncio.sleep(min(turn.ended_at - previous_end + _MIN_ORDER_GAP_S, _MAX_ORDER_GAP_S))

    def get_windows(self, event: Event[Any]) -> tuple[TimeWindow, TimeWindow]:
        """Return the times that the program could see until the logged `event`, and those that it can see now."""
        turns = (self.turns.get(number) for number in range(max(event.turn, 1), len(self.turns) + 1))
        calls = (turn.attempts[-1] for turn in turns if turn and turn.attempts)
        since = next((call.body.options[SINCE] for call in calls), self._span.history.events[0].at)
        return TimeWindow(since, event.at), TimeWindow.until_now(self._since)

    def build_mismatch(self, request: ProgramRequest) -> Mismatch:
        """Compare `request` with the most similar of the calls that the program should be making."""
        first, *others = self._iterate_missing()
        candidates = [
            first,
            *(turn for turn in others if turn.opener.at <= first.attempts[-1].at and self.is_concurrent),
        ]
        paragraphs = set(request.paragraphs)
        call = max(
            (turn.attempts[-1] for turn in candidates),
            key=lambda call: len(
                paragraphs.intersection(SEPARATOR.join(self._read_texts(call).values()).split(SEPARATOR))
            ),
        )
        windows = self.get_windows(call)
        summary, diff = describe_difference(
            self._read_texts(call), request.texts, lambda old, new: self._ids.align(old, new, windows) is not None
        )
        logged_messages = self._read_texts(call).get("messages", "").split(SEPARATOR)
        pairs = zip(logged_messages, request.messages, strict=False)
        changed = next((new for old, new in pairs if self._ids.align(old, new, windows) is None), "")
        if changed and request.protocol.list_tool_results(request.protocol.join_request({"messages": changed}, "")):
            summary += '; if that tool returns live data, give it @fabula.tool("pure"), and record again'
        return Mismatch(f"the request of call {call.turn} differs: {summary}", call.id, diff)

    def _build_extra_error(self) -> Mismatch:
        assert self.exit
        return Mismatch("the program now makes a call that is not in the log", self.exit.id)

    def _iterate_missing(self) -> Iterator[Turn]:
        return (turn for turn in self._open_turns.values() if turn.answer and not turn.is_optional)

    def _find_identical(self, digest: str) -> Turn | None:
        turns = self._turns_by_digest.get(digest, [])
        while turns and turns[-1].arrived.is_set():
            turns.pop()
        return turns[-1] if turns else None

    def _find_equivalent(self, request: ProgramRequest, pattern: str) -> Turn | None:
        """The log has no text of a call that did not end, so only its pattern is compared."""
        turns = sorted(self._open_turns.values(), key=lambda turn: turn.opener.body.pattern != pattern)
        for turn in turns:
            if self._align(turn.attempts[-1], request) if turn.attempts else turn.opener.body.pattern == pattern:
                return turn
        return None

    def _align(self, call: Event[Call], request: ProgramRequest) -> bool:
        logged, windows, added = self._read_texts(call), self.get_windows(call), dict[str, str]()
        for name in logged.keys() | request.texts.keys():
            old, new = (texts.get(name, "").split(SEPARATOR) for texts in (logged, request.texts))
            if len(old) != len(new):
                return False
            for pair in zip(old, new, strict=True):
                ids = self._ids.align(*pair, windows)
                if ids is None or any(added.setdefault(key, value) != value for key, value in ids.items()):
                    return False
        self._ids.current_ids |= added
        return True

    def _read_texts(self, call: Event[Call]) -> dict[str, str]:
        return read_original_texts(call.body, self._paragraphs or {})

    def _take(self, turn: Turn) -> Turn:
        del self._open_turns[turn.opener.turn]
        turn.arrived.set()
        self._has_progress.set()
        return turn
