"""Renews this process's leases: on the event loop, and from a thread while that loop is blocked."""

import asyncio
import threading
from collections.abc import Callable
from contextlib import suppress

from redis import exceptions

from fabula.bus.stall_monitor import StallMonitor, get_stall_monitor
from fabula.bus.storage.connection import Command, Connection

# Code that blocks for this many lease periods beyond its timeout may never return, so renewal stops.
MAX_OVERRUN_LEASES = 5


class LeaseRenewer:
    """`commands` maps each lease's token to its renewal command, which must have no effect on a lost lease."""

    def __init__(self, connection: Connection, lease_s: float) -> None:
        self.commands: dict[str, Command] = {}
        self._connection, self._lease_s = connection, lease_s

    async def renew_leases(self, schedule_commits: Callable[[], None]) -> None:
        """Run until cancelled. A commit renews its lease, so call `schedule_commits` five times a lease period."""
        monitor, stop = get_stall_monitor(asyncio.get_running_loop()), threading.Event()
        monitor.add_user()
        try:
            arguments = (monitor, monitor.stalled_s, stop)
            threading.Thread(target=self._renew_on_stalls, args=arguments, name="fabula-leases", daemon=True).start()
            while True:
                await asyncio.sleep(self._lease_s / 5)
                schedule_commits()
        finally:
            stop.set()
            monitor.remove_user()

    def _renew_on_stalls(self, monitor: StallMonitor, stalled_s: float, stop: threading.Event) -> None:
        while not stop.wait(self._lease_s / 5):
            previous_stalled_s, stalled_s = stalled_s, monitor.stalled_s
            has_stalled = stalled_s - previous_stalled_s >= self._lease_s / 20
            if has_stalled and self.commands and monitor.overrun_s < MAX_OVERRUN_LEASES * self._lease_s:
                with suppress(exceptions.RedisError, exceptions.RedisClusterException, OSError):  # it is retried
                    asyncio.run(self._send_renewals())

    async def _send_renewals(self) -> None:
        connection = self._connection.copy()
        try:
            if self._connection.cluster:
                await connection.join_cluster()
            await connection.send([*self.commands.copy().values()])
        finally:
            await connection.close()
