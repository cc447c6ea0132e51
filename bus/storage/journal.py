"""The writer of one log."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

from msgspec import Struct

from fabula.bus.errors import Halt
from fabula.bus.log.codec import encode, encode_lines
from fabula.bus.log.event_ids import create_tags_event
from fabula.bus.log.events import Event, TagsChanged
from fabula.bus.log.requests import collect_call_digests
from fabula.bus.log.summary import Summary, encode_summary
from fabula.bus.storage.connection import Command, build_script_call
from fabula.bus.storage.keys import APPEND_CHANNEL, DRAFT_CHANNEL, Keys


class _Appender(Protocol):
    def attach(self, journal: Journal) -> None: ...
    async def detach(self, journal: Journal) -> None: ...
    def schedule_commit(self, journal: Journal) -> None: ...
    def publish(self, channel: str, payload: bytes) -> None: ...


class _Commit(Struct):
    events: list[Event[Any]] = []
    operations: list[str] = []  # flattened (kind, name, value) triples for append.lua
    waiters: list[asyncio.Future[None]] = []

    def wake_waiters(self) -> None:
        for waiter in self.waiters:
            if not waiter.done():
                waiter.set_result(None)


class Journal:
    """Buffers events and commits them in order. All that is appended between two awaits is committed atomically."""

    def __init__(
        self, appender: _Appender, episode: str, token: str, prior_events: Sequence[Event[Any]], stored_length: int
    ) -> None:
        self.episode, self.token, self.keys = episode, token, Keys.for_episode(episode)
        self.failure: Halt | None = None
        self.has_interventions = False
        self.finished_request_id = ""  # the request whose fleet job ends when the journal closes
        self.awaits_input = False  # whether the episode is then waiting for a person
        self.on_failure: Callable[[Halt], None] | None = None
        self.on_committed: Callable[[Sequence[Event[Any]]], None] | None = None
        self._appender, self._length, self._initial_length = appender, stored_length, stored_length
        self.commit_delay_s = 0.0  # how long a commit that nobody waits for may be deferred
        self._delay_timer: asyncio.TimerHandle | None = None
        self._pending, self._is_closing = _Commit(), False
        self.in_flight: _Commit | None = None
        self.load_history(prior_events)
        appender.attach(self)

    def load_history(self, events: Sequence[Event[Any]]) -> None:
        self.summary, self._stored_digests = Summary.from_events(events), collect_call_digests(events)

    def append(self, events: Sequence[Event[Any]], paragraphs: Mapping[str, str] | None = None) -> None:
        if self.failure:
            return
        for event in events:
            self.summary.add(event)
        if not self._pending.events:
            self._schedule_commit()
        self._pending.events += events
        if paragraphs:
            for digest in paragraphs.keys() - self._stored_digests:
                self._pending.operations += ("text", digest, paragraphs[digest])
            self._stored_digests.update(paragraphs)

    def append_tag_change(self, change: TagsChanged) -> None:
        """Log what another caller has sent. It is sent again if this journal is closing, or has no history yet."""
        if self.summary.cast and not self._is_closing and (difference := self.summary.reduce_change(change)):
            length = self._length + len(self._pending.events)
            self.append([create_tags_event(difference, self.summary.turn, length)])
            self.flush()

    def add_operation(self, kind: str, name: str = "", value: str = "") -> None:
        """Add one of the operations that append.lua lists to the next commit."""
        self._pending.operations += (kind, name, value)
        self._schedule_commit()

    def flush(self) -> None:
        """Send a deferred commit with the next batch."""
        if self._delay_timer:
            self._cancel_delay()
            self._appender.schedule_commit(self)

    def _schedule_commit(self) -> None:
        if not self.commit_delay_s:
            self._appender.schedule_commit(self)
        elif not self._delay_timer:
            self._delay_timer = asyncio.get_running_loop().call_later(self.commit_delay_s, self.flush)

    def _cancel_delay(self) -> None:
        if self._delay_timer:
            self._delay_timer.cancel()
            self._delay_timer = None

    def publish(self, draft: object) -> None:
        self._appender.publish(DRAFT_CHANNEL + self.episode, encode(draft))

    async def wait_until_durable(self) -> None:
        """Wait until every appended event and operation is committed. Raise Halt if the journal has failed."""
        self.flush()
        commit = self._pending if self._pending.events or self._pending.operations else self.in_flight
        if commit and not self.failure:
            commit.waiters.append(waiter := asyncio.get_running_loop().create_future())
            await waiter
        if self.failure:
            raise self.failure

    async def close(self) -> None:
        self._is_closing = True
        try:
            await self.wait_until_durable()
            if self._length == self._initial_length:  # otherwise a commit has already updated the head
                self.add_operation("repair")
                await self.wait_until_durable()
        finally:
            await self._appender.detach(self)

    def take_commit(self, lease_ms: int) -> Command:
        """Mark the buffered commit as in flight, and return its command. Only operations need the tree's keys."""
        self._cancel_delay()
        commit = self.in_flight = self._pending
        self._pending = _Commit()
        lines, summary, before = encode_lines(commit.events)[:-1], self.summary, self._length
        after, channel = before + len(commit.events), APPEND_CHANNEL + self.episode
        arguments = (self.token, lease_ms, before, after, lines, encode_summary(summary), channel, summary.cast)
        keys = self.keys if commit.operations else self.keys[:3]
        return build_script_call("append", keys, *arguments, *commit.operations)

    def acknowledge_commit(self, *, has_interventions: bool) -> None:
        commit, self.in_flight = self.in_flight, None
        assert commit
        self._length += len(commit.events)
        self.has_interventions = self.has_interventions or has_interventions
        if self.on_committed and (commit.events or has_interventions):
            # Deferred, so that a callback that raises cannot stop the appends of every episode.
            asyncio.get_running_loop().call_soon(self.on_committed, commit.events)
        commit.wake_waiters()

    def fail(self, halt: Halt) -> None:
        self.failure = halt
        for commit in filter(None, (self.in_flight, self._pending)):
            commit.wake_waiters()
        self.in_flight = None
        if self.on_failure:
            self.on_failure(halt)
