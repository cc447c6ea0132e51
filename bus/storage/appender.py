"""Sends the pending writes of every open episode to Redis in one round trip."""

import asyncio
from collections import deque
from contextlib import suppress
from itertools import filterfalse, islice
from operator import attrgetter
from typing import Any

import msgspec

from fabula.bus.concurrency import cancel_tasks
from fabula.bus.errors import LeaseLost, LoopClosing, ParentMissing, StoreUnavailable
from fabula.bus.log.events import TagsChanged
from fabula.bus.storage.connection import Command, Connection, build_script_call
from fabula.bus.storage.journal import Journal
from fabula.bus.storage.keys import APPEND_CHANNEL, Keys
from fabula.bus.storage.lease_renewal import LeaseRenewer

_MAX_PENDING_DRAFTS = 10_000
_RELEASE_TIMEOUT_S = 0.5
_BATCH_SIZE, _OVERFLOW_SENDER_COUNT = 25, 7
_get_in_flight = attrgetter("in_flight")
_QueuedCommand = tuple[Command, asyncio.Future[Any] | None]


class Appender:
    """Collects the next batch while one is in flight, so that one fsync serves many episodes.

    Commits that exceed a batch go in concurrent overflow batches, so that Redis and this process work in parallel.
    """

    def __init__(self, connection: Connection, lease_s: float) -> None:
        self._connection, self._lease_s, self._lease_ms = connection, lease_s, int(lease_s * 1000)
        self.renewer = LeaseRenewer(connection, lease_s)
        self._journals: set[Journal] = set()
        self._scheduled: dict[Journal, None] = {}
        self._commands: list[_QueuedCommand] = []
        self._drafts: deque[Command] = deque(maxlen=_MAX_PENDING_DRAFTS)
        self._has_work, self._has_overflow = asyncio.Event(), asyncio.Event()
        self._tasks: list[asyncio.Task[None]] = []
        self._replies: set[asyncio.Future[Any]] = set()

    def attach(self, journal: Journal) -> None:
        self._journals.add(journal)
        self.register_lease(journal.episode, journal.token)
        self._start_tasks()

    def register_lease(self, episode: str, token: str) -> None:
        """Renew the lease even while the event loop is blocked, until `release` or `unregister_lease` is called."""
        head_key = Keys.for_episode(episode).head
        self.renewer.commands[token] = build_script_call("renew", [head_key], token, self._lease_ms)

    def unregister_lease(self, token: str) -> None:
        self.renewer.commands.pop(token, None)

    def unregister_journal(self, journal: Journal) -> None:
        self._journals.discard(journal)
        self.unregister_lease(journal.token)

    async def detach(self, journal: Journal) -> None:
        self.unregister_journal(journal)
        episode, token = journal.episode, journal.token
        if journal.failure:  # Redis may be unreachable, so do not wait for retries
            with suppress(TimeoutError):
                await asyncio.wait_for(self.release(episode, token), _RELEASE_TIMEOUT_S)
        else:
            await self.release(episode, token, journal.finished_request_id, awaits_input=journal.awaits_input)

    async def release(
        self, episode: str, token: str, finished_request_id: str = "", *, awaits_input: bool = False
    ) -> None:
        self.unregister_lease(token)
        arguments = (token, APPEND_CHANNEL + episode, finished_request_id, int(awaits_input))
        with suppress(StoreUnavailable):  # then the lease expires
            await self.run(build_script_call("release", [Keys.for_episode(episode).head], *arguments))

    async def run(self, *commands: Command) -> Any:
        """Send `commands` with the next batch, and return the last reply. They must be idempotent."""
        replies = [asyncio.get_running_loop().create_future() for _ in commands]
        self._commands += zip(commands, replies, strict=True)
        self._start_tasks()
        self._has_work.set()
        self._replies.add(replies[-1])
        try:
            await replies[-1]
        finally:
            self._replies.discard(replies[-1])
        return self._connection.check_replies([reply.result() for reply in replies])[-1]

    def send_nowait(self, command: Command, *, starts_batch: bool = True) -> None:
        """Send the idempotent `command` with the next batch, and ignore its reply or error.

        Unless it `starts_batch`, the caller must be about to send something else.
        """
        self._commands.append((command, None))
        self._start_tasks()
        if starts_batch:
            self._has_work.set()

    def schedule_commit(self, journal: Journal) -> None:
        self._scheduled[journal] = None
        self._has_work.set()
        if len(self._scheduled) >= _BATCH_SIZE:
            self._has_overflow.set()

    def publish(self, channel: str, payload: bytes) -> None:
        self._drafts.append(("PUBLISH", channel, payload))
        self._has_work.set()

    async def close(self) -> None:
        await cancel_tasks(*self._tasks)

    def _start_tasks(self) -> None:
        if not self._tasks:
            overflow_senders = (self._send_overflow_batches() for _ in range(_OVERFLOW_SENDER_COUNT))
            loops = (self._send_batches(), self.renewer.renew_leases(self._schedule_all_commits), *overflow_senders)
            self._tasks = list(map(asyncio.create_task, loops))
            self._tasks[0].add_done_callback(self._fail_waiters)

    def _fail_waiters(self, _: object) -> None:
        """Fail every waiter. A closing event loop cancels the sender, and then waits for the tasks that await it."""
        for task in self._tasks:
            task.cancel()
        self._tasks, self._commands, error = [], [], LoopClosing("the process is ending")
        for journal in self._journals:
            journal.fail(error)
        for reply in self._replies:
            if not reply.done():
                reply.set_exception(error)

    def _schedule_all_commits(self) -> None:
        for journal in self._journals:
            self.schedule_commit(journal)

    async def _send_batches(self) -> None:
        while True:
            await self._has_work.wait()
            self._has_work.clear()
            queued, self._commands = [*((draft, None) for draft in self._drafts), *self._commands], []
            self._drafts.clear()
            await self._send_batch(self._take_scheduled(), queued)

    async def _send_overflow_batches(self) -> None:
        while True:
            await self._has_overflow.wait()
            self._has_overflow.clear()
            await self._send_batch(self._take_scheduled(), [])

    def _take_scheduled(self) -> list[Journal]:
        """Dequeue the journals for one batch. Each has at most one commit in flight, which keeps commits ordered."""
        batch_size = max(_BATCH_SIZE, len(self._journals) // _OVERFLOW_SENDER_COUNT)
        journals = list(islice(filterfalse(_get_in_flight, self._scheduled), batch_size))
        for journal in journals:
            del self._scheduled[journal]
        if len(journals) == batch_size:
            self._has_work.set()
            self._has_overflow.set()
        return [journal for journal in journals if journal in self._journals and not journal.failure]

    async def _send_batch(self, journals: list[Journal], queued: list[_QueuedCommand]) -> None:
        batch = [journal.take_commit(self._lease_ms) for journal in journals] + [command for command, _ in queued]
        replies: list[Any]
        try:
            replies = await self._connection.send(batch) if batch else []
        except Exception as error:  # every error must reach the batch's waiters
            replies = [error] * len(batch)
        for journal, reply in zip(journals, replies, strict=False):
            self._handle_commit_reply(journal, reply)
            if journal in self._scheduled:
                self._has_work.set()
        for (_, future), reply in zip(queued, replies[len(journals) :], strict=True):
            if future and not future.done():
                future.set_result(reply)

    def _handle_commit_reply(self, journal: Journal, reply: object) -> None:
        if reply in (b"ok", b"mail"):
            journal.acknowledge_commit(has_interventions=reply == b"mail")
        elif isinstance(reply, list):
            self._handle_commit_reply(journal, reply[0])
            journal.append_tag_change(msgspec.json.decode(reply[1], type=TagsChanged))
        elif isinstance(reply, Exception):
            journal.fail(self._connection.translate_error(reply))
        elif reply == b"fenced":
            journal.fail(LeaseLost("another process has taken over or deleted the episode"))
        elif reply == b"orphan":
            journal.fail(ParentMissing())
        else:
            journal.fail(StoreUnavailable("Redis has lost writes that it acknowledged; set appendfsync always"))
