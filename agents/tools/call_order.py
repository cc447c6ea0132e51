"""Records the order of a run's calls that may change its state, so that they can be repeated in that order."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

_HEAD_START_S = 0.01
_PREDECESSOR_TIMEOUT_S = 1


class CallOrder:
    """A call's position is its start index, the number of calls that had finished by then, and its finish index.

    Calls start one at a time. The next starts once the previous has finished or had a short head start, so quick calls
    never race, and slow ones overlap as they would without recording.
    """

    def __init__(self) -> None:
        self._started, self._finished = _IndexSet(), _IndexSet()
        self._start_lock, self._changed, self._running_count = asyncio.Lock(), asyncio.Event(), 0

    @asynccontextmanager
    async def run_new(self) -> AsyncIterator[list[int]]:
        """Yield the call's position, which is complete on exit."""
        async with self._take_turn():
            position = [self._started.add_next(), self._finished.next_index]
            yield position
            position.append(self._finished.add_next())
            self._changed.set()

    @asynccontextmanager
    async def repeat(self, position: list[int] | None) -> AsyncIterator[None]:
        """Wait for the calls that preceded `position`. Changed code may never make one, so give up when idle."""
        while position and (self._started.first_missing < position[0] or self._finished.first_missing < position[1]):
            self._changed.clear()
            try:
                await asyncio.wait_for(self._changed.wait(), _PREDECESSOR_TIMEOUT_S)
            except TimeoutError:
                if not self._running_count:
                    self._started.add(*range(position[0]))
                    self._finished.add(*range(position[1]))
        async with self._take_turn():
            self._started.add(*(position or ())[:1])
            self._changed.set()
            yield
        self.skip(position)

    def skip(self, position: list[int] | None) -> None:
        if position:
            self._started.add(position[0])
            self._finished.add(position[2])
            self._changed.set()

    @asynccontextmanager
    async def _take_turn(self) -> AsyncIterator[None]:
        await self._start_lock.acquire()
        is_held = True

        def release() -> None:
            nonlocal is_held
            if is_held:
                is_held = False
                self._start_lock.release()

        timer = asyncio.get_running_loop().call_later(_HEAD_START_S, release)
        self._running_count += 1
        try:
            yield
        finally:
            self._running_count -= 1
            timer.cancel()
            release()


class _IndexSet:
    def __init__(self) -> None:
        self.first_missing = self.next_index = 0
        self._indexes: set[int] = set()

    def add_next(self) -> int:
        self.add(index := self.next_index)
        return index

    def add(self, *indexes: int) -> None:
        self._indexes.update(indexes)
        self.next_index = max(self.next_index, max(indexes, default=-1) + 1)
        while self.first_missing in self._indexes:
            self.first_missing += 1
