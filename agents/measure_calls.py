"""Calls a measure's function, so that the user's code can neither block the event loop nor hang an experiment."""

import asyncio
import contextvars
import inspect
import threading
from collections.abc import Callable
from concurrent.futures import Future

from fabula.agents.measures import Measure, Measurement, Trial, convert_result
from fabula.agents.tools.recorder_link import current_link, is_unrecorded
from fabula.bus.log.redaction import Redactor
from fabula.replay.effect import Scale


async def call_measure(measure: Measure, trial: Trial) -> Measurement:
    """A user's sync function runs on a thread of its own, and an async one on this event loop."""
    if measure.timeout_s is None:
        return _call_builtin(measure, trial)
    timeout = asyncio.timeout(measure.timeout_s)
    try:
        with current_link.set(None), is_unrecorded.set(True):
            async with timeout:
                result = await _call_on_thread(lambda: measure.function(trial))
                result = await result if inspect.isawaitable(result) else result
    except (Exception, SystemExit) as error:  # the user's function may raise anything
        if not timeout.expired():
            return _describe_error(error)
    if timeout.expired():
        failure = f"the measure exceeded its timeout of {measure.timeout_s:g} s (@fabula.measure takes timeout_s)"
        return Measurement(None, failure, is_error=True)
    return convert_result(result, measure.scale)


def _call_builtin(measure: Measure, trial: Trial) -> Measurement:
    try:
        return convert_result(measure.function(trial), Scale())
    except Exception as error:  # a custom cast may send anything
        return _describe_error(error)


def _describe_error(error: BaseException) -> Measurement:
    error = error.args[0] if isinstance(error, _ThreadError) else error
    text = " ".join(Redactor().redact(str(error)).split())[:100]
    return Measurement(None, f"the measure raised {type(error).__name__}: {text}", is_error=True)


class _ThreadError(Exception):
    """Wraps the exception of a thread, because a future cannot carry some, such as StopIteration."""


async def _call_on_thread[T](function: Callable[[], T]) -> T:
    """A thread cannot be killed, so use a daemon: an executor's would keep the process from exiting after a timeout."""
    future = Future[T]()
    future.set_running_or_notify_cancel()

    def set_result() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(_ThreadError(error))

    threading.Thread(target=set_result, name="measure", daemon=True, context=contextvars.copy_context()).start()
    return await asyncio.wrap_future(future)
