"""Runs async code for blocking callers on a dedicated thread, so that they also work inside a running event loop."""

import asyncio
import os
import signal
import sys
import threading
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator, Iterator
from contextlib import AbstractAsyncContextManager, AbstractContextManager, contextmanager
from functools import cache, wraps

import uvloop

_THREAD_NAME = "fabula"
_LOOP_HANDLER_MODULES = ("asyncio.runners", "ipykernel.")
_loop_lock = threading.Lock()


@cache
def _get_loop(pid: int) -> asyncio.AbstractEventLoop:
    """Start an event loop thread, once for each `pid`, because threads do not survive a fork."""
    loop = uvloop.new_event_loop()
    threading.Thread(target=loop.run_forever, name=_THREAD_NAME, daemon=True).start()
    return loop


def run_blocking[T](start: Callable[[], Awaitable[T]]) -> T:
    """Run `start()` on the background loop and return its result. Ctrl-C cancels it, and is raised after cleanup."""
    if threading.current_thread().name == _THREAD_NAME:
        raise RuntimeError("a blocking Fabula function cannot be called from a callback; use fabula.aio")
    with _loop_lock:
        loop = _get_loop(os.getpid())
    started, finished = threading.Event(), threading.Event()

    async def run_task() -> T:
        started.set()
        try:
            return await start()
        finally:
            finished.set()

    with _raise_on_interrupt():
        future = asyncio.run_coroutine_threadsafe(run_task(), loop)
        try:
            return future.result()
        except KeyboardInterrupt:
            if future.cancel() and started.is_set():
                finished.wait()
            raise


@contextmanager
def _raise_on_interrupt() -> Iterator[None]:
    """Make Ctrl-C raise KeyboardInterrupt under `asyncio.run`, and in a notebook cell that has an `await`.

    Their SIGINT handlers only cancel a task of the loop that the caller is blocking. Any other handler is kept.
    """
    handler = signal.getsignal(signal.SIGINT)
    module = getattr(getattr(handler, "func", handler), "__module__", None) or ""
    if threading.current_thread() is not threading.main_thread() or not module.startswith(_LOOP_HANDLER_MODULES):
        yield
        return
    signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)


def blocking[**P, T](function: Callable[P, Awaitable[T]]) -> Callable[P, T]:
    @wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        return run_blocking(lambda: function(*args, **kwargs))

    return call


def blocking_iterator[**P, T](function: Callable[P, AsyncGenerator[T]]) -> Callable[P, Generator[T]]:
    @wraps(function)
    def iterate(*args: P.args, **kwargs: P.kwargs) -> Generator[T]:
        items = function(*args, **kwargs)
        try:
            while True:
                yield run_blocking(items.__anext__)
        except StopAsyncIteration:
            return
        finally:
            if not sys.is_finalizing():  # at interpreter exit the loop's thread has stopped, so this would hang
                run_blocking(items.aclose)

    return iterate


def blocking_context_manager[**P, T](
    opener: Callable[P, AbstractAsyncContextManager[T]],
) -> Callable[P, AbstractContextManager[T]]:
    @wraps(opener)
    def open_context(*args: P.args, **kwargs: P.kwargs) -> Iterator[T]:
        manager = opener(*args, **kwargs)
        value = run_blocking(manager.__aenter__)
        try:
            yield value
        except BaseException:
            # Re-raise on this thread only: a KeyboardInterrupt thrown into the loop would stop the loop.
            cancelled = asyncio.CancelledError()
            run_blocking(lambda: manager.__aexit__(type(cancelled), cancelled, None))
            raise
        run_blocking(lambda: manager.__aexit__(None, None, None))

    return contextmanager(open_context)
