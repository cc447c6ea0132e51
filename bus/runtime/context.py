"""An act's only interface to the outside: recorded calls, time, randomness and drafts."""

import asyncio
import random
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from contextlib import AbstractAsyncContextManager, contextmanager, nullcontext
from typing import Any, Literal, Protocol

import msgspec
import tenacity
from msgspec.structs import replace

from fabula.bus.errors import Blocked, Halt
from fabula.bus.log.changes import Override
from fabula.bus.log.events import (
    TOOL_PREFIX as TOOL_PREFIX,
    Body,
    Event,
    Failure,
    Message,
    Outcome,
    Start,
    Supervision,
    ToolPolicy,
)
from fabula.bus.log.history import CallPosition
from fabula.bus.log.intervention_schedule import InterventionSchedule
from fabula.bus.log.requests import Request, compute_key
from fabula.bus.runtime.timeouts import TimeoutClock
lazy from fabula.bus.code.versions import compute_code_version

MAX_WAIT_S = 120
THROTTLED_RESENDS = 6
NESTED_SEPARATOR = "/"  # a call that is made while another is being sent has the purpose OUTER/INNER
Gate = Callable[[bool], AbstractAsyncContextManager[Any]]  # its argument is whether a person is waiting
Send = Callable[[str], Awaitable[Outcome]]
UsageEstimator = Callable[[], Outcome]  # the outcome of the call if it is cancelled before any response
# Which outcomes may answer a call, besides the episode's own:
#   tree: its ancestors', and those of other forks with the same `scope`;
#   scope: those in its tree of forks with the same `scope`;
#   never: none;
#   once: none, and it is not sent again if an earlier run was interrupted during it.
Reuse = Literal["tree", "scope", "never", "once"]
# What a tool call that is recorded does:
#   live: a stateful tool runs again, and a different result is a warning;
#   rebuild: the same, but a different result is an error;
#   replay: nothing runs;
#   check: pure and stateful tools run, and a different result is an error;
#   control: like `check`, but only the results of tools whose code has changed are compared.
ToolMode = Literal["live", "rebuild", "replay", "check", "control"]


class Draft(msgspec.Struct, frozen=True):
    """An update to the provisional text of the act on `cause`: keep `offset` characters, then append `text`."""

    role: str
    turn: int
    cause: str
    offset: int
    text: str


class CallInterrupted(asyncio.CancelledError):
    """A call was cancelled or timed out after its request was sent. `outcome` holds its usage so far."""

    def __init__(self, outcome: Outcome) -> None:
        super().__init__()
        self.outcome = outcome


class CallFailed(Exception):
    """A call's `outcome` is unusable."""

    def __init__(self, reason: str, outcome: Outcome) -> None:
        super().__init__(reason)
        self.outcome = outcome


class PendingCall(msgspec.Struct, frozen=True):
    """A call that an act has requested."""

    key: str
    purpose: str
    attempt: int
    request: Request
    override: tuple[str, Override] | None  # with the id of its intervention
    scope: str = ""
    reuse: Reuse = "tree"
    member: str = ""
    occurrence: int = 0

    @property
    def is_shared(self) -> bool:
        return self.reuse in ("tree", "scope")

    def get_position(self, act: CurrentAct) -> CallPosition:
        return act.role, act.event.turn, self.purpose, self.occurrence, self.attempt

    @property
    def index_key(self) -> str:
        """Its key in the tree's index of calls."""
        return self.key + self.scope


class CurrentAct(Protocol):
    """The part of the scheduler's `Act` that a context reads."""

    event: Event[Message]

    @property
    def role(self) -> str: ...

    @property
    def actor(self) -> object: ...


class CallBackend[A](Protocol):
    """Answers and records the calls of acts of type `A`: in a running episode, or from a log during replay."""

    start: Start
    tool_mode: ToolMode
    interventions: InterventionSchedule
    stops: Counter[tuple[str, str]]
    restarts: Counter[str]

    async def find_outcome(self, act: A, call: PendingCall) -> Outcome | None:
        """Return the recorded outcome of `call`, if there is one."""

    async def perform_call(
        self, act: A, call: PendingCall, send: Send, gate: Gate, estimate: UsageEstimator | None
    ) -> Outcome:
        """Send `call` and record its outcome."""

    def log_record(self, act: A, record: Body) -> None: ...

    def publish_draft(self, draft: Draft) -> None: ...


class Context:
    """The argument of `Actor.act` that provides recorded calls, time and randomness. It is valid for that act only."""

    halt: Halt | None = None  # kept so that it takes effect even if the actor catches it
    _pause_count, _draft_text, _last_was_live = 0, "", False

    def __init__(
        self, backend: CallBackend[Any], act: CurrentAct, supervision: Supervision, clock: TimeoutClock
    ) -> None:
        self._backend, self._act, self._supervision = backend, act, supervision
        self._clock: TimeoutClock | None = clock
        self._key_counts: dict[str, int] = {}
        clock.start(supervision.timeout_s)

    @property
    def role(self) -> str:
        return self._act.role

    @property
    def turn(self) -> int:
        return self._act.event.turn

    @property
    def seed(self) -> int:
        return self._backend.start.seed

    @property
    def tool_policy(self) -> ToolPolicy:
        return self._backend.start.tools or ToolPolicy()

    @property
    def tool_mode(self) -> ToolMode:
        return self._backend.tool_mode

    def compute_code_version(self, code: object) -> str:
        """Return the version of `code`, a function that this act's actor uses."""
        actor = self._act.actor
        has_own_data = getattr(actor, "__dict__", {}).keys() - {"model", "settings"}  # those two come from the log
        return compute_code_version(code, actor if has_own_data else type(actor))

    def warn(self, text: str) -> None:
        """Log a failure after which the act continues. The episode's result lists it in `warnings`."""
        self._backend.log_record(self._act, Failure(text, "continue"))

    def close(self) -> None:
        """Stop the act's timeout. The runtime calls this when the act ends."""
        if self._clock:
            self._clock.stop()
        self._clock = None

    def random(self, purpose: str = "", *, any_turn: bool = False) -> random.Random:
        """Return a generator seeded by the episode, role, turn and `purpose`. With `any_turn`, the turn is ignored."""
        if any_turn:
            return random.Random(compute_key(self.seed, self._backend.start.sample, self.role, purpose))
        return random.Random(self._compute_key(purpose, 0, None))

    async def now(self) -> float:
        """Return the Unix time, which is recorded so that a replay gets the same value."""

        async def read_clock(_key: str) -> Outcome:
            return Outcome("ok", repr(time.time()))

        return float((await self.call(f"now at {self._act.event.id}", Request("clock"), read_clock, reuse="tree")).text)

    def draft(self, text: str) -> None:
        """Publish `text`, the act's output so far, to any subscribers. It is not logged."""
        offset = len(self._draft_text) if text.startswith(self._draft_text) else 0
        if text != self._draft_text:
            self._backend.publish_draft(Draft(self.role, self.turn, self._act.event.id, offset, text[offset:]))
            self._draft_text = text

    async def call(
        self,
        purpose: str,
        request: Request,
        send: Send,
        *,
        attempt: int = 1,
        gate: Gate | None = None,
        scope: str = "",
        estimate: UsageEstimator | None = None,
        reuse: Reuse | None = None,
        member: str = "",
        occurrence: int = 0,
    ) -> Outcome:
        """Return the recorded outcome of `request`, or else await `send(key)` and record its result.

        `purpose` and `attempt` identify the call within the act. `reuse` and `scope` select the other episodes whose
        outcomes may answer it: by default, those in its tree of forks with the same version of the actor and of `send`.
        `estimate` returns the usage to log if the process dies with the call in flight; without it, that counts as no
        request. An actor that runs several agents names the calling `member`, and numbers the calls of one purpose in
        `occurrence`, so that a fork can cut between them.

        The role's timeout starts once `gate` is entered, so queueing time does not count. A request that is throttled,
        or whose outcome has `needs_resend`, is resent a few times without using a retry. Raises Halt if the episode
        must stop, such as when its budget is exhausted.
        """
        key = self._compute_key(purpose, attempt, request)
        override = self._backend.interventions.find_override(self.role, self.turn, purpose, occurrence)
        if override and (request.texts or override[1].purpose):
            key = compute_key(key, override[1].text, override[1].draw)  # never the key of the original call
        else:
            override = None
        if reuse is None:
            reuse, scope = "scope", self.compute_code_version(send)
        call = PendingCall(key, purpose, attempt, request, override, scope, reuse, member, occurrence)
        try:
            with self._pause_clock():
                outcome = await self._backend.find_outcome(self._act, call)
                was_live = outcome is None
                outcome = outcome or await self._perform_with_resends(call, send, gate or nullcontext, estimate)
            self._last_was_live = was_live
            if outcome.status == "blocked":
                raise Blocked(outcome.detail)
        except Halt as halt:
            self.halt = self.halt or halt
            raise
        return outcome

    async def _perform_with_resends(
        self, call: PendingCall, send: Send, gate: Gate, estimate: UsageEstimator | None
    ) -> Outcome:
        for resend in range(1, THROTTLED_RESENDS + 1):
            if not (outcome := await self._backend.perform_call(self._act, call, send, gate, estimate)).is_resent:
                return outcome
            await asyncio.sleep(self._compute_backoff_s(outcome, resend))

        async def send_last_time(key: str) -> Outcome:
            outcome = await send(key)
            status = "error" if outcome.status == "throttled" else outcome.status
            return replace(outcome, status=status, needs_resend=False)

        return await self._backend.perform_call(self._act, call, send_last_time, gate, estimate)

    async def run_with_retries[T](
        self, try_once: Callable[[int, CallFailed | None], Awaitable[T]], member: str = ""
    ) -> T:
        """Return `try_once(attempt, previous_failure)`, retrying on CallFailed until the role's retries run out."""
        member_spec = self._backend.start.roles.get(member)
        retries = (member_spec.supervision if member_spec else self._supervision).retries
        failures: list[CallFailed] = []

        async def run_attempt() -> T:
            try:
                return await try_once(len(failures) + 1, failures[-1] if failures else None)
            except CallFailed as failure:
                failures.append(failure)
                raise

        # Each time that this act stopped the episode, it exhausted one set of retries, whose calls are recorded.
        stops = self._backend.stops[self.role, self._act.event.id]
        while True:
            try:
                return await run_attempt()
            except CallFailed:
                pass
            try:
                return await self._retry_after_failure(run_attempt, failures, retries)
            except CallFailed:
                if (stops := stops - 1) < 0:
                    raise

    async def _retry_after_failure[T](
        self, run_attempt: Callable[[], Awaitable[T]], failures: list[CallFailed], retries: int
    ) -> T:
        """Use tenacity only after a failure, because it leaves a reference cycle that keeps the prompt in memory."""
        unraised = [failures[-1]]

        async def resume_from_failure() -> T:
            if unraised:
                raise unraised.pop()
            return await run_attempt()

        async def back_off(seconds: float) -> None:
            if self._last_was_live:
                self._backend.log_record(self._act, Failure(str(failures[-1]), "retry"))
                with self._pause_clock():
                    await asyncio.sleep(seconds)

        return await tenacity.AsyncRetrying(
            retry=tenacity.retry_if_exception(_is_retryable),
            stop=tenacity.stop_after_attempt(retries + 1),
            wait=lambda state: self._compute_backoff_s(failures[-1].outcome, state.attempt_number),
            sleep=back_off,
            reraise=True,
        )(resume_from_failure)

    def _compute_backoff_s(self, outcome: Outcome, attempt: int) -> float:
        if outcome.retry_after_s is not None:
            return min(outcome.retry_after_s, MAX_WAIT_S)
        if outcome.status not in ("error", "throttled"):
            return 0
        return float(min(self._supervision.backoff_s * 2 ** (attempt - 1) * random.uniform(1, 2), MAX_WAIT_S))

    def _compute_key(self, purpose: str, attempt: int, request: Request | None) -> str:
        key = compute_key(self.seed, self._backend.start.sample, self.role, self.turn, purpose, attempt, request)
        repeat = self._key_counts[key] = self._key_counts.get(key, -1) + 1
        return compute_key(key, repeat) if repeat else key

    @contextmanager
    def _pause_clock(self) -> Iterator[None]:
        """Calls have their own timeout. The act's clock measures only the actor's code between them."""
        self._pause_count += 1
        if self._clock:
            self._clock.stop()
        try:
            yield
        finally:
            self._pause_count -= 1
            if self._clock and not self._pause_count:
                self._clock.start(self._supervision.timeout_s)


def _is_retryable(error: BaseException) -> bool:
    return isinstance(error, CallFailed) and error.outcome.status != "rejected"
