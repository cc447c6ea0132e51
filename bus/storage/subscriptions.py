"""One Pub/Sub connection and one reader task for all tails of logs in this process.

Pub/Sub only announces that a log has grown. Events are then read from the stream by position, so none is lost or
duplicated, and no reader blocks a connection that writers need.
"""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

from redis import exceptions

from fabula.bus.concurrency import cancel_tasks, gather_or_cancel
from fabula.bus.log.codec import Codec
from fabula.bus.log.events import Event
from fabula.bus.storage.connection import Command, Connection
from fabula.bus.storage.head import Head, build_head_read, parse_head
from fabula.bus.storage.keys import Keys
from fabula.bus.storage.streams import parse_entries, split_lines

Listener = Callable[[str, bytes | None], None]
_RECONNECT_DELAY_S = 0.2


class LogUpdate(NamedTuple):
    """`head` is read before `events`, so if its status is final, `events` reaches the end of the log."""

    head: Head | None
    events: list[Event[Any]]


class Subscriptions:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._listeners: dict[str, list[Listener]] = {}
        self._pending_reads: dict[tuple[str, int, Codec], asyncio.Future[LogUpdate]] = {}
        self._listeners_changed, self._has_pending_reads = asyncio.Event(), asyncio.Event()
        self._tasks: dict[str, asyncio.Task[None]] = {}
        self.is_subscription_denied = False  # whether the user's ACL has rejected any subscription

    @contextmanager
    def subscribe(self, channel: str, listener: Listener) -> Iterator[None]:
        """Call `listener(channel, payload)` for each message. A `channel` that ends in * is a pattern.

        `payload` is None whenever the subscription starts or restarts, since messages may have been missed.
        """
        if "listen" not in self._tasks:
            self._tasks["listen"] = asyncio.create_task(self._listen())
        listeners = self._listeners.setdefault(channel, [])
        listeners.append(listener)
        self._listeners_changed.set()
        try:
            yield
        finally:
            listeners.remove(listener)
            if not listeners:
                del self._listeners[channel]
                self._listeners_changed.set()

    async def read_update(self, episode: str, position: int, codec: Codec) -> LogUpdate:
        """Read the head and the events after `position`. Concurrent calls share a batch, and equal calls a result."""
        # Restart a cancelled reader: a closing event loop cancels every task, then waits for those that still read.
        if not (reader := self._tasks.get("read")) or reader.done() or reader.cancelling():
            self._tasks["read"] = asyncio.create_task(self._send_reads())
        if (key := (episode, position, codec)) not in self._pending_reads:
            self._pending_reads[key] = asyncio.get_running_loop().create_future()
        self._has_pending_reads.set()
        return await asyncio.shield(self._pending_reads[key])

    async def close(self) -> None:
        await cancel_tasks(*self._tasks.values())

    async def _send_reads(self) -> None:
        while True:
            await self._has_pending_reads.wait()
            self._has_pending_reads.clear()
            reads, self._pending_reads = self._pending_reads, {}
            commands: list[Command] = []
            for episode, position, _ in reads:
                log_key = Keys.for_episode(episode).log
                commands += [build_head_read(episode), ("XRANGE", log_key, f"{position + 1}-0", "+")]
            replies = await self._connection.send(commands)
            for index, ((_, position, codec), future) in enumerate(reads.items()):
                try:
                    head_reply, entries = self._connection.check_replies(replies[2 * index : 2 * index + 2])
                    commits = parse_entries(entries)  # `position` may lie inside the first one
                    lines = split_lines(commits.values())[position - max(commits, default=0) :]
                    future.set_result(LogUpdate(parse_head(head_reply), list(map(codec.decode, lines))))
                except Exception as error:  # the caller handles it
                    future.set_exception(error)
                    future.exception()  # marks it as retrieved, in case the caller was cancelled

    async def _listen(self) -> None:
        while True:
            # Listeners make up for the messages that they miss during a reconnection by reading.
            with suppress(exceptions.RedisError, OSError):
                async with self._connection.create_pubsub() as pubsub:
                    await pubsub.connect()
                    await gather_or_cancel(self._sync_subscriptions(pubsub), self._receive_messages(pubsub))
            await asyncio.sleep(_RECONNECT_DELAY_S)

    async def _sync_subscriptions(self, pubsub: Any) -> None:
        subscribed: set[str] = set()
        while True:
            self._listeners_changed.clear()
            previous, subscribed = subscribed, set(self._listeners)
            for verb, channels in (("SUBSCRIBE", subscribed - previous), ("UNSUBSCRIBE", previous - subscribed)):
                patterns = {channel for channel in channels if channel.endswith("*")}
                for command, names in ((f"P{verb}", patterns), (verb, channels - patterns)):
                    if names:
                        await pubsub.connection.send_command(command, *names, check_health=False)
            await self._listeners_changed.wait()

    async def _receive_messages(self, pubsub: Any) -> None:
        while True:
            try:
                kind, name, *rest = await pubsub.connection.read_response(timeout=float("inf"))
            except exceptions.NoPermissionError:  # the connection's other subscriptions are still valid
                self.is_subscription_denied = True
                continue
            channel = (rest[0] if kind == b"pmessage" else name).decode()
            for listener in tuple(self._listeners.get(name.decode(), ())):
                listener(channel, rest[-1] if kind.endswith(b"message") else None)
