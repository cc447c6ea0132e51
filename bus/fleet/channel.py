"""Sends frames between workers through one stream per worker: in order, exactly once, and durably."""

import asyncio
import time
from collections.abc import Callable
from itertools import count

from fabula.bus.fleet.frames import Frame, pack_frames, unpack_frames
from fabula.bus.fleet.keys import INBOX
from fabula.bus.fleet.worker_registry import WorkerRegistry
from fabula.bus.storage.connection import Command, Connection
from fabula.bus.storage.store import Store

_BLOCK_MS = 1_000
_TRIM_INTERVAL_S = 1.0
_RETRY_INTERVAL_S = 0.2
_INBOX_TTL_S = 3_600  # far longer than a lease, so a worker that misses a frame knows that its lease has expired


class FrameChannel:
    def __init__(self, connection: Connection, worker: str) -> None:
        self._connection, self._worker = connection, worker
        self._outbox: dict[str, list[Frame]] = {}
        self._has_frames = asyncio.Event()
        self.is_flushed = True

    def send(self, peer: str, frame: Frame) -> None:
        self._outbox.setdefault(peer, []).append(frame)
        self.is_flushed = False
        self._has_frames.set()

    async def run_sender(self) -> None:
        for number in count(1):
            await self._has_frames.wait()
            self._has_frames.clear()
            outbox, self._outbox = self._outbox, {}
            commands: list[Command] = []
            for peer, frames in outbox.items():
                fields = ("from", self._worker, "number", number, "frames", pack_frames(frames))
                commands += [("XADD", INBOX + peer, "*", *fields), ("EXPIRE", INBOX + peer, _INBOX_TTL_S)]
            while any(isinstance(reply, Exception) for reply in await self._connection.send(commands)):  # noqa: ASYNC110
                await asyncio.sleep(_RETRY_INTERVAL_S)
            self.is_flushed = not self._outbox

    async def run_receiver(self, on_frame: Callable[[str, Frame], None]) -> None:
        inbox, last_numbers = INBOX + self._worker, dict[bytes, int]()
        last_id = trimmed_id = b"0-0"
        trimmed_at = time.monotonic()
        while True:
            commands: list[Command] = [("XREAD", "BLOCK", _BLOCK_MS, "STREAMS", inbox, last_id)]
            if trimmed_id != last_id and time.monotonic() > trimmed_at + _TRIM_INTERVAL_S:
                milliseconds, sequence = map(int, last_id.split(b"-"))
                commands.insert(0, ("XTRIM", inbox, "MINID", f"{milliseconds}-{sequence + 1}"))
                trimmed_id, trimmed_at = last_id, time.monotonic()
            *_, reply = await self._connection.send(commands)
            if isinstance(reply, Exception):
                await asyncio.sleep(_RETRY_INTERVAL_S)
                continue
            for entry_id, (_, sender, _, number, _, frames) in reply[0][1] if reply else ():
                last_id = entry_id
                if int(number) > last_numbers.get(sender, 0):  # otherwise it is a duplicate
                    last_numbers[sender] = int(number)
                    for frame in unpack_frames(frames):
                        on_frame(sender.decode(), frame)


async def drain_inboxes(store: Store) -> None:
    """Return once no inbox on this server holds a frame sent before this call. A live worker trims its own."""
    inboxes = [name async for name in store.connection.client.scan_iter(f"{INBOX}*", count=10_000)]
    ((seconds, microseconds),) = await store.connection.call(("TIME",))
    now_ms = int(seconds) * 1_000 + int(microseconds) // 1_000
    for inbox in inboxes:
        while (await store.connection.call(("XRANGE", inbox, "-", now_ms, "COUNT", 1)))[0]:
            if inbox.decode().removeprefix(INBOX) in (await WorkerRegistry.read(store)).workers:
                await asyncio.sleep(_RETRY_INTERVAL_S)
            else:  # its lease has expired, so it abandons those frames if it returns
                await store.connection.call(("XTRIM", inbox, "MINID", now_ms + 1))
