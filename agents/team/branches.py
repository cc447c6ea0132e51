"""Orders a fan-out's new side effects after its recorded ones, when a fork or a resume begins within that turn."""

import asyncio
from collections.abc import Iterable
from contextlib import suppress
from contextvars import ContextVar
from typing import NamedTuple

_CATCH_UP_TIMEOUT_S = 10  # a custom agent may make no call while it waits for another agent's tool


class Progress:
    """Which of the agents `names` may still repeat a recorded call."""

    def __init__(self, names: Iterable[str]) -> None:
        self.has_recorded_calls = False
        self._lagging_names, self._all_caught_up = set(names), asyncio.Event()

    def mark_caught_up(self, name: str) -> None:
        """The agent `name` has finished, or has reached a call that is not recorded."""
        self._lagging_names.discard(name)
        if not self._lagging_names:
            self._all_caught_up.set()

    async def wait_for_all(self) -> None:
        if self.has_recorded_calls:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._all_caught_up.wait(), _CATCH_UP_TIMEOUT_S)
            self._all_caught_up.set()


class Branch(NamedTuple):
    """The work of the agent `name` in one fan-out."""

    progress: Progress
    name: str


current_branches: ContextVar[tuple[Branch, ...]] = ContextVar("current_branches", default=())  # outermost first
