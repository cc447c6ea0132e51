"""A client's handle to an episode that a fleet runs."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import ExitStack, suppress
from typing import Any, Protocol, Self

import msgspec

from fabula.bus.concurrency import cancel_tasks, wait_for_event
from fabula.bus.errors import ActFailed, BadInput, Blocked, Halt, LeaseLost, LoopClosing, Paused, SetAside
from fabula.bus.fleet.assignment import EpisodeAssignment
from fabula.bus.fleet.jobs import InputCommand, Job, pause_job, submit_job
from fabula.bus.fleet.keys import RESTARTING
from fabula.bus.fleet.worker_registry import WorkerRegistry
from fabula.bus.log.events import BUS, Event, Message, Status
from fabula.bus.log.history import History
from fabula.bus.log.summary import Summary
from fabula.bus.runtime.cast import Cast
from fabula.bus.runtime.context import Draft
from fabula.bus.storage.head import Head
from fabula.bus.storage.keys import APPEND_CHANNEL, DRAFT_CHANNEL
from fabula.bus.storage.store import Store

_POLL_INTERVAL_S = 1.0
_GRACE_PERIOD_S = 3.0  # for a fleet that is restarting its only worker
_HALT_TYPES: dict[str, type[Halt]] = {"failed": ActFailed, "suspended": Halt, "set_aside": SetAside, "paused": Paused}


class Submitter(Protocol):
    """The process that submitted the job."""

    async def read_registry(self) -> WorkerRegistry: ...

    async def create_local_assignment(self, episode: FleetEpisode, *, is_suspect: bool) -> EpisodeAssignment:
        """Prepare to run `episode` locally because no worker can. Raise BadInput if that is impossible."""


class FleetEpisode:
    """Has the interface of `Episode`. Exiting the block pauses the episode.

    If `detached` is set, the episode is only queued: this handle neither waits for it nor pauses it.
    """

    def __init__(
        self, store: Store, episode: str, history: History, cast: Cast, job: Job, submitter: Submitter
    ) -> None:
        self.id, self.history, self.cast, self.job = episode, history, cast, job
        self.summary, self.turn = Summary.from_events(history.events), history.last_turn
        self.halt: Halt | None = None
        self.on_draft: Callable[[Draft], None] | None = None
        self.on_event: Callable[[Event[Any]], None] | None = None
        self.detached = False
        self._store, self._submitter = store, submitter
        self._position, self._initial_call_count = history.stored_count, self.summary.confirmed_calls
        self._status = Status("running")
        self._completed_acts: set[tuple[str, str | None]] = set()
        self._head: Head | None = None
        self._submits_started = self._submits_finished = self._submits_observed = 0  # observed: `_head` reflects them
        self._proceed_task: asyncio.Task[object] | None = None
        self._local_assignment: EpisodeAssignment | None = None
        self._local_task: asyncio.Task[bool] | None = None
        self._served_at = time.monotonic()
        self._read_due, self._changed = asyncio.Event(), asyncio.Event()
        self._error: Exception | None = None
        self._exit_stack = ExitStack()

    async def __aenter__(self) -> Self:
        subscribe = self._store.subscriptions.subscribe
        try:
            await self._submit(None)
        except asyncio.CancelledError:  # the job may be queued already, and `__aexit__` will not run
            with suppress(Halt):
                await self._pause()
            raise
        self._exit_stack.enter_context(subscribe(APPEND_CHANNEL + self.id, self._on_append))
        if self.job.is_live:
            self._exit_stack.enter_context(subscribe(DRAFT_CHANNEL + self.id, self._forward_draft))
        self._follow_task = asyncio.create_task(self._follow_log())
        return self

    async def __aexit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        self._exit_stack.close()
        await cancel_tasks(*filter(None, (self._follow_task, self._proceed_task, self._local_task)))
        try:
            if not (self.detached or (self._is_idle and self.summary.status != "waiting")):
                await self._pause()
            if self.summary.status != "completed":
                halt = self.halt
                await self._read_update()
                self.halt = halt if isinstance(self.halt, Paused) else self.halt
        except Halt as halt:
            self.halt = halt
        if self._error and self._error is not error:
            raise self._error

    @property
    def requests_sent(self) -> int:
        return self.summary.confirmed_calls - self._initial_call_count

    def proceed(self) -> None:
        if self._is_idle:
            self.halt = None
            self._submits_started += 1
            self._proceed_task = asyncio.create_task(self._capture_errors(self._submit(None, is_counted=True)))

    async def wait_until_durable(self) -> None:
        """Return at once: this handle reads only durable events."""

    async def wait_until_idle(self) -> None:
        await self.wait_until(lambda: self.detached)

    async def wait_until(self, condition: Callable[[], object]) -> None:
        while not (condition() or self._is_idle or self._error):
            self._changed.clear()
            await self._changed.wait()
        if self._error:
            raise self._error

    async def send(self, message: Message, role: str = BUS) -> None:
        await self._submit_input(InputCommand("send", self.turn, role, msgspec.to_builtins(message)))

    async def answer(self, message: Message, role: str = BUS) -> None:
        await self._submit_input(InputCommand("answer", self.turn, role, msgspec.to_builtins(message)))

    async def cancel_open_work(self) -> None:
        await self.wait_until(self._accepts_input)  # a pending input may open a turn
        await self._submit_input(InputCommand("cancel_open_work", self.turn))

    @property
    def _is_current(self) -> bool:
        return self._submits_observed == self._submits_started

    @property
    def _is_idle(self) -> bool:
        return self._is_current and not (self._head and self._head.job)

    def _accepts_input(self) -> bool:
        return bool(self._is_current and self._head and not self._head.pending_input)

    async def _pause(self) -> None:
        try:
            await pause_job(self._store, self.id)
        except LoopClosing:
            await pause_job(self._store, self.id)

    async def _submit_input(self, command: InputCommand) -> None:
        self.halt = None
        while not (request_id := await self._submit(command)):
            await self.wait_until(self._accepts_input)
        await self.wait_until(lambda: self._is_current and self._head and self._head.applied_request_id == request_id)
        if not (self._head and self._head.applied_request_id == request_id):
            raise self.halt or BadInput(f"episode {self.id} advanced before this input; is it also open elsewhere?")

    async def _submit(self, command: InputCommand | None, *, is_counted: bool = False) -> str | None:
        self._submits_started += not is_counted
        try:
            return await submit_job(self._store, await self._submitter.read_registry(), self.id, self.job, command)
        finally:
            self._submits_finished += 1
            self._read_due.set()
            if self._local_assignment:
                self._local_assignment.notify()

    async def _follow_log(self) -> None:
        while True:
            await wait_for_event(self._read_due, self._store.lease_s if self._is_idle else _POLL_INTERVAL_S)
            await self._capture_errors(self._read_update())
            if self.summary.status == "queued":
                await self._capture_errors(self._run_locally_if_unserved())
            elif not self._local_task:
                self._served_at = time.monotonic()

    async def _capture_errors(self, awaitable: Awaitable[object]) -> None:
        try:
            await awaitable
        except Halt as halt:
            self.halt, self._head, self._submits_observed = halt, None, self._submits_started
        except Exception as error:  # from a callback, or from an event that the cast cannot decode
            self._error = self._error or error
        self._changed.set()

    async def _read_update(self) -> None:
        store, submit_count = self._store, self._submits_finished
        head, events = await store.subscriptions.read_update(self.id, self._position, self.cast.codec)
        if head is None:
            if not (archived := await store.read_summaries([self.id])):
                raise LeaseLost("the episode has been deleted")
            head = Head(archived[self.id], 0)
            events = list(map(self.cast.codec.decode, await store.read_lines(self.id, self._position)))
        self._position += len(events)
        self._head, self.summary, self._submits_observed = head, head.summary, submit_count
        for event in events:
            if isinstance(event.body, Status):
                self._status = event.body
            elif isinstance(event.body, Message):
                self.turn = event.turn if event.body.opens_turn else self.turn
                if self.job.is_live:
                    self._completed_acts.add((event.role, event.cause))
            if self.on_event and not self._error:
                self.on_event(event)
        if self._is_idle and (halt_type := _HALT_TYPES.get(head.summary.status)):
            self.halt = (Blocked if self._status.blocked else halt_type)(head.summary.reason or "it has been paused")

    def _on_append(self, _channel: str, position: bytes | None) -> None:
        """No `position` means that the job changed owner. Without `on_event`, only that needs a read."""
        if self.on_event or not position:
            self._read_due.set()

    def _forward_draft(self, _channel: str, payload: bytes | None) -> None:
        """Skip a draft that arrives after its final message, which travels on another channel."""
        if not (payload and self.on_draft) or self._error:
            return
        draft = msgspec.json.decode(payload, type=Draft)
        try:
            if (draft.role, draft.cause) not in self._completed_acts:
                self.on_draft(draft)
        except Exception as error:
            self._error = error
            self._changed.set()

    async def _run_locally_if_unserved(self) -> None:
        owners = (await self._submitter.read_registry()).list_eligible_owners(self.job.needs)
        if owners or await self._store.appender.run(("EXISTS", RESTARTING)):
            self._served_at = time.monotonic()
        elif time.monotonic() > self._served_at + _GRACE_PERIOD_S and (not self._local_task or self._local_task.done()):
            with suppress(BadInput):
                is_suspect = bool(self._head and self._head.crash_count)
                self._local_assignment = await self._submitter.create_local_assignment(self, is_suspect=is_suspect)
                self._local_task = asyncio.create_task(self._local_assignment.run())
