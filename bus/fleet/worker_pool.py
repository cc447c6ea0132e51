"""Keeps a number of worker processes running on this machine."""

import asyncio
import os
import signal
import time
from collections.abc import Sequence
from contextlib import suppress

from fabula.bus.concurrency import cancel_tasks
from fabula.bus.diagnostics import log
from fabula.bus.errors import FabulaError, StoreUnavailable
from fabula.bus.fleet.keys import RESTARTING
from fabula.bus.fleet.worker_registry import WorkerRegistry
from fabula.bus.storage import lease
from fabula.bus.storage.store import Store

_STABLE_UPTIME_S = 10.0  # a worker that lived this long is restarted without backoff
_MIN_BACKOFF_S, _MAX_BACKOFF_S = 0.1, 5.0
_LEASES_UNTIL_KILLED = 2
_CLEANUP_TIMEOUT_S = 1.0


class WorkerPool:
    """Each worker's stdin is a pipe, and it stops when that closes, so that none outlives this process."""

    def __init__(self, store: Store, commands: Sequence[Sequence[str]]) -> None:
        self.restarts = 0
        self._store, self._commands = store, commands
        self._processes: dict[int, asyncio.subprocess.Process] = {}
        self._last_seen_at: dict[int, float] = {}
        self._tasks: list[asyncio.Task[None]] = []

    @property
    def pids(self) -> list[int]:
        return [process.pid for process in self._processes.values() if process.returncode is None]

    async def start(self) -> None:
        """Start the workers, and return once all are registered."""
        for index in range(len(self._commands)):
            await self._spawn(index)
        while not (await self._read_registered_pids()).issuperset(process.pid for process in self._processes.values()):
            if len(self.pids) < len(self._processes):
                raise FabulaError("a worker exited during startup; see its output for the cause")
            await asyncio.sleep(0.05)
        loops = [*map(self._restart_on_exit, self._processes), self._kill_unresponsive()]
        self._tasks = list(map(asyncio.create_task, loops))

    async def stop(self) -> None:
        """Drain the workers. If this is cancelled, they get a second SIGTERM, which cancels their calls."""
        await cancel_tasks(*self._tasks)
        self._tasks = []
        try:
            await self._terminate_workers()
        except asyncio.CancelledError:
            await self._terminate_workers()
            raise
        with suppress(StoreUnavailable, TimeoutError):  # the key then expires; any other pool sets it again
            await asyncio.wait_for(self._store.appender.run(("DEL", RESTARTING)), _CLEANUP_TIMEOUT_S)

    async def _terminate_workers(self) -> None:
        for pid in self.pids:
            _send_signal(pid, signal.SIGTERM)
        watchdog = asyncio.create_task(self._kill_unresponsive())
        try:
            for process in self._processes.values():
                await process.wait()
        finally:
            watchdog.cancel()

    async def _spawn(self, index: int) -> None:
        # In its own session, so that Ctrl-C reaches only this process, which then drains it.
        self._processes[index] = await asyncio.create_subprocess_exec(
            *self._commands[index], stdin=asyncio.subprocess.PIPE, stdout=2, start_new_session=True
        )

    async def _restart_on_exit(self, index: int) -> None:
        backoff_s = 0.0
        while True:
            process, started_at = self._processes[index], time.monotonic()
            log.warning("restart", pid=process.pid, exit_code=await process.wait())
            self._last_seen_at.pop(process.pid, None)
            self._mark_restarting()
            was_stable = time.monotonic() - started_at >= _STABLE_UPTIME_S
            backoff_s = 0 if was_stable else min(max(2 * backoff_s, _MIN_BACKOFF_S), _MAX_BACKOFF_S)
            await asyncio.sleep(backoff_s)
            await self._spawn(index)
            self.restarts += 1

    async def _kill_unresponsive(self) -> None:
        """Kill workers whose lease expired long ago, such as in an endless loop. Others have taken their episodes."""
        lease_s = self._store.lease_s
        while True:
            try:
                registered = await self._read_registered_pids()
            except StoreUnavailable:
                registered = set(self._last_seen_at)
            if self._tasks and not registered.issuperset(process.pid for process in self._processes.values()):
                self._mark_restarting()
            now = time.monotonic()
            self._last_seen_at |= dict.fromkeys(registered.intersection(self.pids), now)
            for pid in self.pids:
                if now - self._last_seen_at.get(pid, now) > _LEASES_UNTIL_KILLED * lease_s:
                    _send_signal(pid, signal.SIGKILL)
            await asyncio.sleep(lease_s / 5)

    def _mark_restarting(self) -> None:
        """Tell waiting clients that the fleet has not shut down."""
        self._store.appender.send_nowait(("SET", RESTARTING, 1, "PX", self._store.lease_ms))

    async def _read_registered_pids(self) -> set[int]:
        registry = await WorkerRegistry.read(self._store)
        return {pid for worker in registry.workers if (pid := lease.get_local_pid(worker))}


def _send_signal(pid: int, signal_number: int) -> None:
    with suppress(ProcessLookupError):
        os.kill(pid, signal_number)
