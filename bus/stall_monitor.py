"""Measures, from another thread, how long an event loop is blocked and whose code blocks it."""

import asyncio
import logging
import sys
import threading
import time
from contextvars import ContextVar
from pathlib import Path
from typing import Protocol
from weakref import WeakKeyDictionary

_SAMPLE_INTERVAL_S = 0.05


class MonitoredClock(Protocol):
    timeout_s: float
    blocked_s: float
    blocking_location: str
    is_closed: bool


# Tasks inherit it, so the tasks that an actor creates are attributed to its act.
CURRENT_CLOCK: ContextVar[MonitoredClock | None] = ContextVar("current_clock", default=None)


class StallMonitor:
    """Samples one event loop for as long as it has users. Only the sampling thread writes the three durations."""

    def __init__(self) -> None:
        self.stalled_s = 0.0  # in total
        self.attributed_s = 0.0  # the part of `stalled_s` that other clocks may exclude
        self.overrun_s = 0.0  # how far the code that is blocking the loop now has exceeded its timeout
        self._user_count, self._stop = 0, threading.Event()

    def add_user(self) -> None:
        self._user_count += 1
        if self._user_count == 1:
            self._stop = threading.Event()
            arguments = (asyncio.get_running_loop(), threading.get_ident(), self._stop)
            threading.Thread(target=self._sample_loop, args=arguments, name="fabula-stalls", daemon=True).start()

    def remove_user(self) -> None:
        self._user_count -= 1
        if not self._user_count:
            self._stop.set()

    def _sample_loop(self, loop: asyncio.AbstractEventLoop, thread_id: int, stop: threading.Event) -> None:
        has_responded, sampled_at = threading.Event(), time.monotonic()
        has_responded.set()
        while not stop.wait(_SAMPLE_INTERVAL_S) and not loop.is_closed():
            previous_sample_at, sampled_at = sampled_at, time.monotonic()
            if has_responded.is_set():
                has_responded.clear()
                self.overrun_s = 0.0
                try:
                    loop.call_soon_threadsafe(has_responded.set)
                except RuntimeError:  # the loop has just been closed
                    return
            elif loop.is_running():
                self._record_stall(asyncio.current_task(loop), thread_id, sampled_at - previous_sample_at)

    def _record_stall(self, task: asyncio.Task[object] | None, thread_id: int, elapsed_s: float) -> None:
        self.stalled_s += elapsed_s
        clock = task.get_context().get(CURRENT_CLOCK) if task else None
        if clock is None or clock.is_closed:
            self.overrun_s += elapsed_s
            # A task that has outlived its act may be working for a later one, which must not exclude this time.
            self.attributed_s += 0 if clock else elapsed_s
            return
        self.attributed_s += elapsed_s
        clock.blocked_s += elapsed_s
        self.overrun_s = max(0.0, clock.blocked_s - clock.timeout_s)
        if 0 < self.overrun_s <= elapsed_s and (frame := sys._current_frames().get(thread_id)):
            clock.blocking_location = f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}"
            logging.getLogger("fabula").warning(
                "An actor has blocked the event loop for more than timeout_s = %g, at %s. It cannot be interrupted, "
                "and fails when it returns; run blocking code with asyncio.to_thread",
                clock.timeout_s,
                clock.blocking_location,
            )


_monitors: WeakKeyDictionary[asyncio.AbstractEventLoop, StallMonitor] = WeakKeyDictionary()


def get_stall_monitor(loop: asyncio.AbstractEventLoop) -> StallMonitor:
    return _monitors.get(loop) or _monitors.setdefault(loop, StallMonitor())
