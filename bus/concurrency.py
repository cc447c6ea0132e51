"""Concurrency primitives that asyncio lacks."""

import asyncio
from collections.abc import Awaitable, Iterable
from contextlib import suppress


async def gather_or_cancel[T](*awaitables: Awaitable[T]) -> list[T]:
    """Return all results. If one awaitable fails, cancel the others and raise its exception, not an ExceptionGroup."""
    tasks = list(map(asyncio.ensure_future, awaitables))
    try:
        return await asyncio.gather(*tasks)
    except BaseException:
        for task in tasks:
            if not task.cancelling():  # a second cancellation would interrupt its cleanup
                task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        raise


async def gather_bounded[T](awaitables: Iterable[Awaitable[T]], concurrency: int) -> list[T]:
    """Return all results in order, awaiting at most `concurrency` at a time. Pass a generator: it is read lazily."""
    pending, results = enumerate(awaitables), dict[int, T]()

    async def consume_pending() -> None:
        for index, awaitable in pending:
            results[index] = await awaitable

    await gather_or_cancel(*(consume_pending() for _ in range(concurrency)))
    return [results[index] for index in range(len(results))]


async def cancel_tasks(*tasks: asyncio.Task[object]) -> None:
    """Cancel `tasks` and wait until they have finished. Their results and exceptions are discarded."""
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


async def wait_for_event(event: asyncio.Event, timeout_s: float) -> None:
    """Wait up to `timeout_s` for `event`, then clear it."""
    with suppress(TimeoutError):
        async with asyncio.timeout(timeout_s):
            await event.wait()
    event.clear()
