"""Simulates a process that is killed between two storage steps."""

import os
import sqlite3
from contextlib import contextmanager

import pytest

from fabula import FabulaError
from fabula.bus.storage.connection import Connection, is_read

_FILE_STEPS = ((os, "fsync"), (os, "replace"), (os, "unlink"), (sqlite3, "connect"))


class SimulatedCrash(Exception):
    pass


class CrashPoint:
    """A step is one Redis write, even inside a batch, or one file operation.

    After `step_limit` steps, every further one fails, so that no `finally` block can clean up.
    """

    def __init__(self, step_limit):
        self.step_limit, self.step_count, self.has_crashed = step_limit, 0, False

    def take_step(self, is_counted=True):
        self.has_crashed = self.has_crashed or (is_counted and self.step_count == self.step_limit)
        if self.has_crashed:
            raise SimulatedCrash
        self.step_count += is_counted


@contextmanager
def crash_after(step_limit, redis_client):
    """Suppress the crash's error, and expire the remaining leases. If `step_limit` is None, only count steps."""
    point, send = CrashPoint(step_limit), Connection.send

    async def send_until_crash(connection, commands):
        for index, command in enumerate(commands):
            try:
                point.take_step(not is_read(command))
            except SimulatedCrash:
                if index:
                    await send(connection, commands[:index])
                raise
        return await send(connection, commands)

    def guard_function(function):
        def call_until_crash(*arguments, **options):
            point.take_step()
            return function(*arguments, **options)

        return call_until_crash

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Connection, "send", send_until_crash)
        for module, name in _FILE_STEPS:
            patch.setattr(module, name, guard_function(getattr(module, name)))
        try:
            yield point
        except SimulatedCrash, FabulaError:
            if not point.has_crashed:
                raise
    if point.has_crashed:
        for head in redis_client.keys("fabula:*:head"):
            redis_client.hdel(head, "owner", "lease_until")
