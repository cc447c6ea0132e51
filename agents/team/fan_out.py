"""Orders the messages of agents that run concurrently, so that a result does not depend on which finishes first."""

import asyncio
from collections.abc import Callable, Sequence

from fabula.agents.team.branches import Branch, Progress, current_branches
from fabula.agents.team.requests import PendingMessage, RunClosed


class FanOut:
    """Holds each agent's message until all have one, then passes them to `on_complete` in the order of `names`.

    If `is_serial`, the agents instead start one after another, as they must if one of them waits for a person.
    """

    def __init__(
        self, names: Sequence[str], on_complete: Callable[[list[PendingMessage]], None], *, is_serial: bool
    ) -> None:
        self.is_serial, self._names, self._on_complete = is_serial, list(names), on_complete
        self._messages: dict[str, PendingMessage] = {}
        self._finished = {name: asyncio.Event() for name in names}
        self._progress, self._has_failed = Progress(names), False

    async def wait_to_start(self, name: str) -> None:
        if not self.is_serial:  # AutoGen runs each agent's turn in a task of its own, so this needs no reset
            current_branches.set((*current_branches.get(), Branch(self._progress, name)))
        elif index := self._names.index(name):
            await self._finished[self._names[index - 1]].wait()
        if self._has_failed:
            raise RunClosed

    def add_message(self, name: str, message: PendingMessage) -> None:
        if self._has_failed:
            raise RunClosed
        self._messages[name] = message
        self._progress.mark_caught_up(name)
        if len(self._messages) == len(self._names):  # deferred, so that the last agent also waits for its answer
            asyncio.get_running_loop().call_soon(self._on_complete, [self._messages[name] for name in self._names])

    def finish(self, name: str) -> None:
        self._finished[name].set()
        self._progress.mark_caught_up(name)

    def fail(self) -> None:
        """Release the other agents, because AutoGen reports an agent's error only once they have all stopped."""
        self._has_failed = True
        for message in self._messages.values():
            if not message.answer.done():
                message.answer.set_exception(RunClosed())
