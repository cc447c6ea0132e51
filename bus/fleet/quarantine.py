"""Isolates the episode that crashes its workers from the other episodes that they were running.

When a worker dies, the crash count rises for each of its episodes, and progress resets it. Episodes with a higher
count run with fewer others, so the unaffected ones make progress and only the cause keeps counting.
"""

import asyncio
from collections.abc import Callable
from functools import cache

from fabula.bus.errors import SetAside

TOLERATED_CRASHES, MAX_CRASHES = 1, 5
_GROUP_SIZE = 16  # the concurrency at the first crash count above `TOLERATED_CRASHES`; after that it is 1


class Quarantine:
    def __init__(self) -> None:
        self._group, self._exclusive = asyncio.Semaphore(_GROUP_SIZE), asyncio.Semaphore(1)

    async def admit(self, crash_count: int) -> Callable[[], None]:
        """Wait for a slot, and return an idempotent function that releases it."""
        if not TOLERATED_CRASHES < crash_count < MAX_CRASHES:
            return lambda: None
        semaphore = self._group if crash_count == TOLERATED_CRASHES + 1 else self._exclusive
        await semaphore.acquire()
        return cache(semaphore.release)


def build_set_aside_error(subject: str) -> SetAside:
    return SetAside(f"{MAX_CRASHES} workers in a row died or froze while running {subject}; fix the cause, then resume")
