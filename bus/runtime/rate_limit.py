"""Rate limits that apply to all processes on one Redis. Calls that a person is waiting for have priority."""

import asyncio
import secrets
import time
from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from fabula.bus.log.events import Outcome
from fabula.bus.runtime.context import MAX_WAIT_S
from fabula.bus.storage.connection import Command, build_script_call
from fabula.bus.storage.store import Store

_MINUTE_MS = 61_000  # compensates for the one-second burst that acquire_rate_limit.lua allows
_CACHE_TTL_S = 0.2  # without limits, the longest delay in noticing a Retry-After that another process received
_ESTIMATED_TOKENS = 2_000  # charged for a request until its count is known


class PrioritySemaphore:
    """A semaphore that serves waiters with `is_live` first."""

    def __init__(self, count: int) -> None:
        self._free_count = count
        self._queues: tuple[deque[asyncio.Future[None]], ...] = (deque(), deque())

    @property
    def waiting_count(self) -> int:
        return sum(map(len, self._queues))

    @asynccontextmanager
    async def acquire(self, is_live: bool) -> AsyncIterator[None]:
        if self._free_count:
            self._free_count -= 1
        else:
            self._queues[not is_live].append(waiter := asyncio.get_running_loop().create_future())
            try:
                await waiter
            except asyncio.CancelledError:
                if not waiter.cancelled():
                    self._release()
                raise
        try:
            yield
        finally:
            self._release()

    def _release(self) -> None:
        for queue in self._queues:
            while queue:
                if not (waiter := queue.popleft()).done():
                    waiter.set_result(None)
                    return
        self._free_count += 1


class RateLimiter:
    """A limit of None is disabled. Even without limits, all processes honour a Retry-After that one receives."""

    def __init__(
        self,
        store: Store,
        name: str,
        requests_per_minute: int | None,
        tokens_per_minute: int | None,
        max_concurrency: int | None,
    ) -> None:
        self._store, self._max_concurrency = store, max_concurrency or 0
        self._keys = [f"fabula:pace:{{{name}}}", f"fabula:pace:{{{name}}}:flying"]
        self._request_ms = _MINUTE_MS / requests_per_minute if requests_per_minute else 0
        self._token_ms = _MINUTE_MS / tokens_per_minute if tokens_per_minute else 0
        self._cached_until = 0.0
        self._poll_locks = {is_live: PrioritySemaphore(1) for is_live in (True, False)}

    @property
    def waiting_count(self) -> int:
        return sum(lock.waiting_count for lock in self._poll_locks.values())

    @asynccontextmanager
    async def acquire(self, is_live: bool) -> AsyncIterator[None]:
        slot, poll_lock, renewal = secrets.token_hex(8), self._poll_locks[is_live], None
        try:
            if poll_lock.waiting_count or await self._try_acquire(slot, is_live):
                async with poll_lock.acquire(is_live):  # one waiter polls, so that a long queue does not load Redis
                    while wait_ms := await self._try_acquire(slot, is_live):  # noqa: ASYNC110
                        await asyncio.sleep(wait_ms / 1000)
            if self._max_concurrency:
                renewal = asyncio.create_task(self._renew_slot(slot))
                self._store.appender.renewer.commands[slot] = self._build_adjustment(slot, self._store.lease_ms)
            yield
        finally:
            if renewal:
                renewal.cancel()
                self._store.appender.unregister_lease(slot)
            if self._max_concurrency:
                self._store.appender.send_nowait(("ZREM", self._keys[1], slot))

    def record_outcome(self, outcome: Outcome) -> None:
        send = self._store.appender.send_nowait
        if outcome.status == "throttled" and outcome.retry_after_s:
            self._cached_until = 0
            send(self._build_adjustment("rest", 1000 * min(outcome.retry_after_s, MAX_WAIT_S)))
        if self._token_ms and (outcome.input_tokens is not None or outcome.status == "throttled"):
            token_count = (outcome.input_tokens or 0) + (outcome.output_tokens or 0)
            send(self._build_adjustment("tokens", self._token_ms * (token_count - _ESTIMATED_TOKENS)))

    async def _try_acquire(self, slot: str, is_live: bool) -> int:
        """Return 0 if the request may be sent now, or else the milliseconds to wait."""
        limits = (self._request_ms, self._token_ms * _ESTIMATED_TOKENS, self._max_concurrency)
        if not any(limits) and time.monotonic() < self._cached_until:
            return 0
        command = build_script_call("acquire_rate_limit", self._keys, slot, int(is_live), *limits, self._store.lease_ms)
        if not (wait_ms := int(await self._store.appender.run(command))):
            self._cached_until = time.monotonic() + _CACHE_TTL_S
        return wait_ms

    async def _renew_slot(self, slot: str) -> None:
        while True:
            await asyncio.sleep(self._store.lease_s / 5)
            self._store.appender.send_nowait(self._build_adjustment(slot, self._store.lease_ms))

    def _build_adjustment(self, target: str, milliseconds: float) -> Command:
        """`target` is "rest" for a Retry-After, "tokens" to correct the estimate, or a slot to renew."""
        return build_script_call("adjust_rate_limit", self._keys, target, milliseconds)
