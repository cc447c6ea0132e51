"""Appends to the log of a completed episode, even an archived one. Existing events do not change."""

from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from operator import sub
from typing import Any

from msgspec.structs import astuple, replace

from fabula.bus.errors import BadInput
from fabula.bus.log.codec import Codec
from fabula.bus.log.events import EPILOGUE, Event, Message, RoleSpec, Supervision
from fabula.bus.log.history import History
from fabula.bus.log.summary import Usage
from fabula.bus.runtime.actor import Actor
from fabula.bus.runtime.budget import Budget, BudgetTracker
from fabula.bus.runtime.call_backend import LiveBackend
from fabula.bus.runtime.cast import Cast
from fabula.bus.runtime.scheduler import Scheduler
from fabula.bus.runtime.supervisor import supervise
from fabula.bus.storage import lease
from fabula.bus.storage.journal import Journal
from fabula.bus.storage.store import Store

MAX_EVENTS = 20_000


class Epilogue:
    def __init__(
        self,
        store: Store,
        journal: Journal,
        history: History,
        supervision: Supervision,
        budget: BudgetTracker,
        sample: int | None,
    ) -> None:
        self.history = history
        self.failure = ""  # the error of the last `run_actor`, if it fell back
        start = replace(history.start, roles={EPILOGUE: RoleSpec(EPILOGUE, supervision=supervision)})
        start = start if sample is None else replace(start, sample=sample)
        self._initial_usage = astuple(journal.summary.usage)
        self._backend = LiveBackend(store, journal, start, History(history.events), budget)

    @property
    def usage(self) -> Usage:
        """The usage of the calls since it was opened."""
        return Usage(*map(sub, astuple(self._backend.journal.summary.usage), self._initial_usage, strict=True))

    def log_message(self, message: Message, cause: Event[Any] | None = None) -> Event[Any]:
        cause_id = cause.id if cause else None
        event = self._backend.event_factory.create_event(message, EPILOGUE, self.history.last_turn, cause=cause_id)
        self._backend.journal.append([event])
        return event

    async def run_actor(self, actor: Actor[Any], message: Message) -> list[Message]:
        """Run `actor` on `message`, and log the message, the calls and the outputs. Raise Halt if it fails."""
        cast = Cast(self._backend.start, {EPILOGUE: actor})
        (act,) = Scheduler(cast).deliver(event := self.log_message(message))
        act.instance.drain_inbox(act.rank)
        outputs, fallback = await supervise(self._backend, cast.codec, act)
        if fallback:
            self._backend.log_record(act, fallback)
        self.failure = fallback.error if fallback else ""
        return [self.log_message(output, event).body for output in outputs]


@asynccontextmanager
async def open_epilogue(
    store: Store,
    episode: str,
    codec: Codec,
    supervision: Supervision = Supervision(),
    budgets: Sequence[Budget] = (),
    sample: int | None = None,
) -> AsyncIterator[Epilogue]:
    """Wait for the lease on `episode`, and yield its epilogue. Everything logged is durable on exit.

    A program that has exited with a nonzero code has an outcome too, although its episode has failed. The keys
    of the calls include the sample number `sample`, by default that of the root of the tree of forks.
    """
    store.require_safe()
    _, summary = await store.find(episode)
    if not summary.has_outcome:
        raise BadInput(f"episode {episode} is {summary.status}, not completed; continue it with `fabula resume`")
    token = await lease.claim(store, episode, wait_for_lease=True)
    try:
        history = await store.read_history(episode, codec)
        if len(history.epilogue) >= MAX_EVENTS:
            raise BadInput(f"episode {episode} has reached the limit of {MAX_EVENTS:,} epilogue events; use a fork")
    except BaseException:
        await store.appender.release(episode, token)
        raise
    journal = Journal(store.appender, episode, token, history.events, history.stored_count)
    try:
        yield Epilogue(store, journal, history, supervision, BudgetTracker(store.appender, budgets), sample)
    finally:
        await journal.close()
