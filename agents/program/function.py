"""Runs a program that is a function, on a thread of its own, as if it were the main function of a process."""

import asyncio
import contextvars
import inspect
import threading
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

from fabula.agents.program.bypasses import patch_bypasses
from fabula.agents.program.interception import patch_transports
from fabula.agents.program.process import MAX_OUTPUT_BYTES, ProgramEnd
from fabula.agents.tools.recorder_link import RecorderLink, current_link, function_links, is_unrecorded
from fabula.agents.tools.tool_values import encode_value
from fabula.bus.runtime.supervisor import describe_exception
from fabula.bus.thread_context import pass_to_threads


async def run_function(function: Callable[..., Any], arguments: Sequence[Any], link: RecorderLink) -> ProgramEnd:
    """A thread cannot be killed. If this is cancelled, a sync function stops at its next model or tool call."""
    patch_transports()
    patch_bypasses()
    pass_to_threads(current_link)
    pass_to_threads(is_unrecorded)
    link.recorder_thread = threading.get_ident()
    function_links.add(link)
    ended, tasks = Future[ProgramEnd](), list[asyncio.Task[Any]]()
    ended.set_running_or_notify_cancel()

    async def await_result(awaitable: Awaitable[Any]) -> Any:
        tasks.extend(filter(None, [asyncio.current_task()]))
        return await awaitable

    def call_function() -> None:
        current_link.set(link)
        try:
            result = function(*arguments)
            end = _describe_result(asyncio.run(await_result(result)) if inspect.isawaitable(result) else result)
        except SystemExit as error:
            code = error.code or 0
            end = ProgramEnd(code) if isinstance(code, int) else ProgramEnd(1, error=str(code))
        except BaseException as error:  # the user's function may raise anything
            end = ProgramEnd(1, error=describe_exception(error))
        ended.set_result(end)

    threading.Thread(target=call_function, name="program", daemon=True, context=contextvars.Context()).start()
    try:
        return await asyncio.wrap_future(ended)
    finally:
        link.is_closed = True
        function_links.discard(link)
        for task in tasks:
            with suppress(RuntimeError):  # its loop has closed
                task.get_loop().call_soon_threadsafe(task.cancel)


def _describe_result(result: object) -> ProgramEnd:
    if inspect.isgenerator(result) or inspect.isasyncgen(result):
        return ProgramEnd(1, error="the function returned a generator, which has not run; make it consume that")
    text = result if isinstance(result, str) else "" if result is None else encode_value(result)
    return ProgramEnd(0, text[:MAX_OUTPUT_BYTES], is_truncated=len(text) > MAX_OUTPUT_BYTES)
