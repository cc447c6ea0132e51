"""The player sessions that are open on this server. An idle session is paused, and reopened on demand."""

import asyncio
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from typing import Any
from weakref import WeakValueDictionary

from fabula.bus.concurrency import wait_for_event
from fabula.bus.errors import FabulaError
from fabula.bus.log.events import Event

IDLE_TIMEOUT_S = 300
SessionFactory = Callable[..., AbstractAsyncContextManager[Any]]  # called with `on_event` and `on_text`


class SessionHandle:
    """An open `session`. `current_task` is its one operation in progress, such as waiting for a reply."""

    session: Any
    owner_task: asyncio.Task[None]

    def __init__(self) -> None:
        self.current_task: asyncio.Task[Any] | None = None
        self.activity = asyncio.Event()
        self.is_closing = False

    @property
    def is_busy(self) -> bool:
        return bool(self.current_task and not self.current_task.done())

    def start_task(self, coroutine: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        self.current_task = task = asyncio.create_task(coroutine)
        task.add_done_callback(lambda _: task.cancelled() or task.exception())  # errors reach the log and stream
        task.add_done_callback(lambda _: self.activity.set())
        return task

    async def cancel_task(self) -> None:
        if self.current_task:
            self.current_task.cancel()
            await asyncio.wait([self.current_task])


class SessionPool:
    def __init__(self) -> None:
        self.drafts: dict[str, str] = {}
        self.watchers: dict[str, set[asyncio.Event]] = {}
        self._handles: dict[str, SessionHandle] = {}
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    def get_lock(self, name: str) -> asyncio.Lock:
        return self._locks.setdefault(name, asyncio.Lock())

    @asynccontextmanager
    async def acquire(self, episode: str, factory: SessionFactory) -> AsyncIterator[SessionHandle]:
        """Yield the session of `episode` to one request at a time, opening it with `factory` if needed."""
        async with self.get_lock(episode):
            if (existing := self._handles.get(episode)) and existing.is_closing:
                await self.close(episode)
            handle = self._handles.get(episode) or await self.open_session(factory)
            handle.activity.set()
            yield handle

    async def open_session(self, factory: SessionFactory) -> SessionHandle:
        handle, opened = SessionHandle(), asyncio.get_running_loop().create_future()
        handle.owner_task = asyncio.create_task(self._run_session(handle, factory, opened))
        await asyncio.wait([handle.owner_task, opened], return_when=asyncio.FIRST_COMPLETED)
        if not opened.done():
            handle.owner_task.result()
        return handle

    async def close(self, *episodes: str) -> None:
        handles = [self._handles[episode] for episode in episodes if episode in self._handles]
        for handle in handles:
            handle.is_closing = True
            handle.activity.set()
        await asyncio.shield(asyncio.gather(*(handle.owner_task for handle in handles), return_exceptions=True))

    async def close_all(self) -> None:
        await self.close(*self._handles)

    async def _run_session(self, handle: SessionHandle, factory: SessionFactory, opened: asyncio.Future[None]) -> None:
        def on_event(episode: str, event: Event[Any]) -> None:
            handle.activity.set()
            if event.type in ("reply", "worded", "foundation", "status"):
                self.drafts.pop(episode, None)

        def on_text(text: str) -> None:
            self.drafts[handle.session.episode] = text
            for watcher in self.watchers.get(handle.session.episode, ()):
                watcher.set()

        episode = ""
        try:
            async with factory(on_event=on_event, on_text=on_text) as handle.session:
                self._handles[episode := handle.session.episode] = handle
                opened.set_result(None)
                try:
                    await self._wait_until_idle(handle)
                finally:
                    handle.is_closing = True
                    await handle.cancel_task()
        except FabulaError:
            if not opened.done():
                raise
        finally:
            self._handles.pop(episode, None)
            self.drafts.pop(episode, None)

    async def _wait_until_idle(self, handle: SessionHandle) -> None:
        """Return once the session is closing, idle, ended or halted. A halt's reason is logged only on closing."""
        session = handle.session
        with suppress(TimeoutError):
            while not handle.is_closing and (handle.is_busy or not (session.ended or session.is_halted)):
                async with asyncio.timeout(None if handle.is_busy else IDLE_TIMEOUT_S):
                    await wait_for_event(handle.activity, 2 * IDLE_TIMEOUT_S)
