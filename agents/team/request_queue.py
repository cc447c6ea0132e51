"""The queue between a running team and the act that answers its requests."""

import asyncio
from collections import deque
from typing import Any

from autogen_agentchat.base import TaskResult

from fabula.agents.team.requests import PendingCall, PendingInput, PendingMessage, RunClosed

Boundary = list[PendingMessage] | PendingInput | TaskResult  # what ends a turn
PendingRequest = PendingCall | Boundary


class RequestQueue:
    def __init__(self) -> None:
        self._items: deque[PendingRequest | BaseException] = deque()
        self._has_item = asyncio.Event()
        self._unanswered: set[asyncio.Future[Any]] = set()
        self._is_closed = False

    def put(self, item: PendingRequest | BaseException) -> None:
        """An exception goes to the front, and is raised by `peek`."""
        (self._items.appendleft if isinstance(item, BaseException) else self._items.append)(item)
        self._has_item.set()

    async def peek(self) -> PendingRequest:
        while not self._items:
            self._has_item.clear()
            await self._has_item.wait()
        if isinstance(item := self._items[0], BaseException):
            raise item
        return item

    async def pop(self) -> PendingRequest:
        """Remove and return the next request. The team's result is never removed."""
        if not isinstance(item := await self.peek(), TaskResult):
            self._items.popleft()
        return item

    async def ask(self, request: PendingCall | PendingInput) -> Any:
        self.put(request)
        return await self.wait_for(request.answer)

    async def wait_for(self, answer: asyncio.Future[Any]) -> Any:
        if self._is_closed:
            raise RunClosed
        self._unanswered.add(answer)
        try:
            return await answer
        finally:
            self._unanswered.discard(answer)

    def close(self) -> None:
        self._is_closed = True
        for answer in self._unanswered:
            if not answer.done():
                answer.set_exception(RunClosed())
