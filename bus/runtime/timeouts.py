"""Timeouts for an actor's own code and for each of its calls."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from math import inf
from time import monotonic  # uvloop's loop.time() does not advance while the loop is blocked
from typing import Self

from fabula.bus.stall_monitor import CURRENT_CLOCK, get_stall_monitor


class TimeoutClock:
    """Cancels the task that created it when the timeout expires. It is restarted for each act of a chain.

    No timer fires while code blocks the event loop, so `start` and `stop` also check the deadline. Time for which other
    code blocks the loop is excluded.

    `asyncio.timeout` would create a timer per act, which costs more than a fast act does. This class keeps one timer,
    and reschedules it when it fires before the deadline.
    """

    def __init__(self) -> None:
        self._loop, self._task = asyncio.get_running_loop(), asyncio.current_task()
        self._monitor = get_stall_monitor(self._loop)
        self._initial_cancel_count = self._task.cancelling() if self._task else 0
        self._deadline: float | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._fires_at = self._attributed_at_start_s = 0.0
        self.timeout_s = inf
        self.blocked_s = 0.0  # how long its own code has blocked the loop since `start`, even if it is stopped
        self.expired = self.is_closed = False
        self.blocking_location = ""  # the file and line that blocked the loop past the timeout

    def __enter__(self) -> Self:
        self._outer_clock = CURRENT_CLOCK.get()
        CURRENT_CLOCK.set(self)
        return self

    def __exit__(self, *_: object) -> None:
        self.is_closed = True
        if CURRENT_CLOCK.get() is self:  # false if the garbage collector is closing the coroutine
            CURRENT_CLOCK.set(self._outer_clock)
        self._outer_clock = None
        if self._timer:
            self._timer.cancel()

    def start(self, timeout_s: float) -> None:
        if self.blocked_s > timeout_s:
            self._expire()
        self.timeout_s, self.blocked_s, self._attributed_at_start_s = timeout_s, 0.0, self._monitor.attributed_s
        self._deadline = deadline = monotonic() + timeout_s
        if self._timer is None or deadline < self._fires_at:
            self._schedule_timer(timeout_s)

    def stop(self) -> None:
        deadline, self._deadline = self._deadline, None
        if deadline is None:
            is_overdue = self.blocked_s > self.timeout_s
        else:
            is_overdue = monotonic() > deadline and self._get_remaining_s(deadline) <= 0
        if is_overdue:
            self._expire()

    def was_sole_cause(self) -> bool:
        """Withdraw this clock's cancellation, and return True if the task has no other pending."""
        self.expired = False
        return self._task is not None and self._task.uncancel() <= self._initial_cancel_count

    def _get_remaining_s(self, deadline: float) -> float:
        blocked_by_others_s = self._monitor.attributed_s - self._attributed_at_start_s - self.blocked_s
        return deadline + max(0.0, blocked_by_others_s) - monotonic()

    def _schedule_timer(self, delay_s: float) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer, self._fires_at = self._loop.call_later(delay_s, self._on_timer), monotonic() + delay_s

    def _on_timer(self) -> None:
        self._timer = None
        if self._deadline is None or self.expired:
            return
        if (remaining_s := self._get_remaining_s(self._deadline)) > 0:
            self._schedule_timer(remaining_s)
        else:
            self._expire()

    def _expire(self) -> None:
        if self._task and not self.expired:
            self.expired = True
            self._task.cancel()


@contextmanager
def enforce_timeout(timeout_s: float) -> Iterator[None]:
    """Like `asyncio.timeout`, but also raise TimeoutError if the block finishes late without being cancelled."""
    with TimeoutClock() as clock:
        clock.start(timeout_s)
        try:
            try:
                yield
            finally:
                clock.stop()
        except BaseException as error:
            if clock.expired and clock.was_sole_cause() and isinstance(error, asyncio.CancelledError):
                raise TimeoutError from error
            raise
        if clock.expired:
            raise TimeoutError if clock.was_sole_cause() else asyncio.CancelledError
