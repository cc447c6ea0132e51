"""The actor loop: runs an episode's acts as they become ready, and commits what they send."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from contextlib import suppress
from operator import attrgetter
from typing import Any, Protocol, Self

from fabula.bus.errors import BadInput, Blocked, Halt, HandedOver
from fabula.bus.log.codec import Codec
from fabula.bus.log.event_ids import get_output_position
from fabula.bus.log.events import BUS, Applied, Event, Fallback, Handled, Message, Status, ToolPolicy
from fabula.bus.log.history import History
from fabula.bus.log.summary import Summary
from fabula.bus.runtime.budget import Budget, BudgetTracker
from fabula.bus.runtime.call_backend import LiveBackend
from fabula.bus.runtime.cast import Cast, MakeCast
from fabula.bus.runtime.commits import build_injected_events, build_sent_events
from fabula.bus.runtime.context import Draft
from fabula.bus.runtime.intervention_queue import apply_batches, read_batches, remove_batches
from fabula.bus.runtime.restoration import restore_scheduler
from fabula.bus.runtime.scheduler import Act
from fabula.bus.runtime.supervisor import SupervisedResult, describe_exception, record_stop, supervise
from fabula.bus.runtime.timeouts import TimeoutClock
from fabula.bus.storage.journal import Journal
from fabula.bus.storage.store import Store
from fabula.bus.tool_guard import ToolGuard, current_guard
lazy from fabula.bus.diagnostics import log


class Placement(Protocol):
    """Runs each act on the worker that hosts its role."""

    def __call__(
        self, backend: LiveBackend, codec: Codec, act: Act, clock: TimeoutClock, /
    ) -> Awaitable[SupervisedResult]: ...


class Episode:
    """A running episode, as an async context manager. New, resumed and forked episodes behave alike.

    Exiting cancels the running acts, logs why the episode stopped and releases the lease. The cast changes only between
    turns: the next turn is delayed until all other acts are complete.
    """

    def __init__(
        self,
        store: Store,
        journal: Journal,
        history: History,
        cast: Cast,
        make_cast: MakeCast,
        budgets: Sequence[Budget],
        placement: Placement | None = None,
    ) -> None:
        self.id, self.journal = journal.episode, journal
        self.history = history  # as it was when the episode was opened
        self.halt: Halt | None = None
        self.on_draft: Callable[[Draft], None] | None = None
        self.on_event: Callable[[Event[Any]], None] | None = None  # called once the event is durable
        self.is_live = False  # a person is waiting, so its calls have priority
        self._store, self._make_cast, self._budget = store, make_cast, BudgetTracker(store.appender, budgets)
        self._placement = placement
        self._initial_call_count = journal.summary.confirmed_calls
        self._tasks: set[asyncio.Task[None]] = set()
        self._callback_error: Exception | None = None
        self._changed = asyncio.Event()
        self._is_closing = False
        self._install_cast(cast, history)
        self._follows_interruption = False
        if any(isinstance(event.body, Status) for event in history.events):
            self.mark_resumed()

    def mark_resumed(self) -> None:
        """An earlier process has had this episode, so it may have run part of each act that is unfinished."""
        self._follows_interruption = bool(self._scheduler.unfinished)

    async def __aenter__(self) -> Self:
        self.journal.on_failure, self.journal.on_committed = self._abort, self._on_committed
        self.proceed()
        return self

    async def __aexit__(self, *_: object) -> None:
        self._is_closing = True
        await self._cancel_tasks()
        if self.halt and not isinstance(self.halt, HandedOver):
            self.set_status(Status(self.halt.status, str(self.halt), isinstance(self.halt, Blocked)))
        elif self.completed:
            self.set_status(Status("completed"))
        elif not self._placement:  # on a fleet it awaits user input or the next worker
            self.set_status(Status("paused"))
        try:
            await self.journal.close()
        except Halt as halt:
            self.halt = halt
        finally:  # break the reference cycles, so that memory is freed without the cyclic garbage collector
            self.journal.on_failure = self.journal.on_committed = self._backend.on_draft = None
            self._backend.on_message = None
        await self.cast.close()
        if self._callback_error:
            raise self._callback_error

    @property
    def completed(self) -> bool:
        return self._scheduler.ended and not self._scheduler.unfinished

    @property
    def turn(self) -> int:
        return self._scheduler.turn

    @property
    def summary(self) -> Summary:
        return self.journal.summary

    @property
    def requests_sent(self) -> int:
        return self.journal.summary.confirmed_calls - self._initial_call_count

    def proceed(self) -> None:
        """Start every act that is ready, including one that failed earlier."""
        self.halt = self.journal.failure or self._backend.drain_halt
        self._backend.is_live = self.is_live
        if not self.completed:
            self.set_status(Status("running"))
        self._advance()

    def hand_over(self) -> None:
        """Start nothing new. Calls in flight finish and are recorded, so the next owner does not repeat them."""
        self._backend.drain_halt = HandedOver("the worker is stopping")
        self.halt = self.halt or self._backend.drain_halt

    async def wait_until_durable(self) -> None:
        await self.journal.wait_until_durable()

    async def wait_until_idle(self) -> None:
        """Wait until the episode has ended, halted or needs external input, and all its events are durable."""
        while True:
            while self._tasks:
                await asyncio.wait(self._tasks)
            with suppress(Halt):  # it is stored in `halt`
                await self.journal.wait_until_durable()
            if not self._tasks:
                return

    async def wait_until(self, condition: Callable[[], object]) -> None:
        """Wait until `condition()`, which is tested after each commit, is true or the episode is idle."""
        while self._tasks and not condition():
            self._changed.clear()
            await self._changed.wait()
        if not condition():
            await self.wait_until_idle()

    async def send(self, message: Message, role: str = BUS, request_id: str = "") -> None:
        """Log an external input in the next turn that has not started. It is durable on return.

        `request_id` identifies the fleet request that carried it, which the same commit marks as applied.
        """
        if self._is_recast_due and not message.ends_episode:
            self.proceed()
            await self._wait_until_idle_or_raise()
        await self._commit_input(message, role, self.turn + 1, 0, request_id)

    async def answer(self, message: Message, role: str = BUS, request_id: str = "") -> None:
        """Log an external input that the open turn is waiting for, after all of that turn's other events."""
        await self._wait_until_idle_or_raise()
        await self._commit_input(message, role, self.turn, self._scheduler.last_step + 1, request_id)

    async def cancel_open_work(self) -> None:
        """Cancel every unfinished act permanently. Each is logged as cancelled, and replay skips it."""
        self.halt = self.halt or Halt("cancelled")  # so that nothing new starts meanwhile
        await self._cancel_tasks()
        self.halt = self.journal.failure or self._backend.drain_halt
        for act in sorted(self._scheduler.unfinished, key=attrgetter("rank")):
            act.instance.drain_inbox(act.rank)
            self._scheduler.finish(act, ())
            self._backend.log_record(act, Handled(cancelled=True))

    def _install_cast(self, cast: Cast, history: History) -> None:
        self.cast = cast
        self.journal.commit_delay_s = max((actor.commit_delay_s for actor in cast.actors.values()), default=0)
        self._scheduler = restore_scheduler(history, cast, keeps_messages=bool(self._placement))
        self._backend = LiveBackend(self._store, self.journal, cast.start, history, self._budget)
        self._backend.is_live = self.is_live
        self._backend.on_draft = lambda draft: self._run_callback(self.on_draft, draft)
        self._backend.on_message = self._send_during_act
        self._recast_turns = [] if cast.spans_turns else history.interventions.list_recast_turns(history.cast_turn)

    @property
    def _is_recast_due(self) -> bool:
        return (self.journal.has_interventions or self.turn + 1 in self._recast_turns) and not self._scheduler.ended

    async def _wait_until_idle_or_raise(self) -> None:
        await self.wait_until_idle()
        if self.halt:
            raise self.halt

    async def _commit_input(self, message: Message, role: str, turn: int, step: int, request_id: str) -> None:
        messages, backend = [self.cast.codec.round_trip(message)], self._backend
        if request_id:
            self.journal.add_operation("obeyed", request_id)
        self._commit(build_sent_events(backend.interventions, backend.event_factory, messages, role, turn, step, None))
        self._advance()
        await self.journal.wait_until_durable()

    def _advance(self) -> None:
        if self.halt or self._is_closing:
            return
        for act in self._scheduler.start_ready():
            self._spawn(self._run_chain(act))
        if not self._tasks and self._is_recast_due:
            self._spawn(self._recast())

    def _spawn(self, coroutine: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(coroutine)
        self._tasks.add(task)
        task.add_done_callback(self._on_task_done)

    def _on_task_done(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        if not self._tasks:
            self._advance()
        if self.halt or not self._tasks:
            self._changed.set()

    async def _run_chain(self, act: Act) -> None:
        """Run `act`, then one of the acts that it unblocks, and so on, so that a chain of hops needs only one task."""
        try:
            with TimeoutClock() as clock:
                run = self._placement or supervise
                if self._backend.start.tools or self._follows_interruption:
                    current_guard.set(guard := ToolGuard(self._backend.start.tools or ToolPolicy(), is_repeating=False))
                    guard.follows_interruption = self._follows_interruption
                while True:
                    if act.event.body.opens_turn and not self.journal.commit_delay_s:
                        await self.journal.wait_until_durable()
                    act.instance.drain_inbox(act.rank)
                    messages, fallback = await run(self._backend, self.cast.codec, act, clock)
                    self._finish_act(act, messages, fallback)
                    if self.halt or not (ready := self._scheduler.start_ready()):
                        return
                    act = ready.pop(0)
                    for other in ready:
                        self._spawn(self._run_chain(other))
        except Halt as halt:
            self.halt = self.halt or halt
        except Exception as crash:  # from `remember` or `fallback`, whose errors cannot be recovered from
            failure = record_stop(self._backend, act, describe_exception(crash))
            self.halt = self.halt or failure
        act.started = False

    def _finish_act(self, act: Act, messages: list[Message], fallback: Fallback | None) -> None:
        role, event, backend = act.instance.role, act.event, self._backend
        turn, step = get_output_position(messages, event)
        if self.cast.spans_turns:
            turn, step = self.turn, self._scheduler.last_step + 1
        elif turn > self._scheduler.turn and self._is_recast_due:
            return  # the next cast repeats this act, and reuses its recorded calls
        outputs = build_sent_events(backend.interventions, backend.event_factory, messages, role, turn, step, event.id)
        self._scheduler.finish(act, outputs)
        if fallback:
            log.info("fallback", episode=self.id, role=role, turn=event.turn)
        if fallback or not outputs or type(outputs[0].body) is Applied:
            outputs.insert(0, backend.event_factory.create_record(fallback or Handled(), role, event))
        self._commit(outputs)

    def _send_during_act(self, act: Act, message: Message, cause: Event[Any] | None) -> Event[Any]:
        """See `Span.send`."""
        if message.opens_turn:
            turn, step = self.turn + 1, 0
        else:
            turn, step = (cause.turn, cause.step + 1) if cause else (self.turn, self._scheduler.last_step + 1)
        event = self._backend.event_factory.create_event(message, act.role, turn, step, cause.id if cause else None)
        self._commit([event])
        return event

    def _commit(self, events: list[Event[Any]]) -> None:
        scheduler, backend = self._scheduler, self._backend
        turn = scheduler.turn
        for event in events:
            scheduler.deliver(event)
        if scheduler.turn > turn and scheduler.turn in backend.interventions.rules:
            injected = build_injected_events(backend.interventions, backend.event_factory, self.cast.codec, self.turn)
            for event in injected:
                scheduler.deliver(event)
            events += injected
        self.journal.append(events)

    async def _recast(self) -> None:
        try:
            await self.journal.wait_until_durable()
            history = await self._store.read_history(self.id, self.cast.codec)
            batches = await read_batches(self._store, self.id)
            old_cast = self.cast
            cast, events = await apply_batches(history, batches, self.turn + 1, self._make_cast)
            self._install_cast(cast, history.with_events(events).decode_with(cast.codec))
            self.journal.append(events)
            await old_cast.close()
            await self.journal.wait_until_durable()
            await remove_batches(self._store, self.id, batches)
            self.journal.has_interventions = False
        except Halt as halt:
            self.halt = halt
        except Exception as error:
            self.halt = Blocked(str(error) if isinstance(error, BadInput) else describe_exception(error))

    def _on_committed(self, events: Sequence[Event[Any]]) -> None:
        self._changed.set()
        if self.on_event:
            for event in events:
                self._run_callback(self.on_event, event)
        if not self._tasks:
            self._advance()

    def _run_callback[T](self, callback: Callable[[T], None] | None, value: T) -> None:
        """An error in `callback` suspends the episode and is raised on exit. It is never attributed to an actor."""
        try:
            if callback and not self._callback_error:
                callback(value)
        except Exception as error:
            self._callback_error = error
            self._abort(Halt(f"a callback raised {type(error).__name__}"))

    def set_status(self, status: Status) -> None:
        if (status.state, status.reason) != (self.summary.status, self.summary.reason):
            log.info(status.state, episode=self.id, turn=self.turn)
            self.journal.append([self._backend.event_factory.create_event(status, BUS, self.turn)])

    def _abort(self, halt: Halt) -> None:
        self.halt = halt
        for task in self._tasks:
            task.cancel()

    async def _cancel_tasks(self) -> None:
        while self._tasks:
            for task in self._tasks:
                task.cancel()
            await asyncio.wait(self._tasks)
