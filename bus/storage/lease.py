"""The lease on a log. Writes are fenced by the holder's token, so a lease that is taken in error loses no event."""

import asyncio
import os
import secrets
import socket
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple, Protocol

from fabula.bus.errors import BadInput
from fabula.bus.storage.appender import Appender
from fabula.bus.storage.connection import Command, build_script_call
from fabula.bus.storage.keys import Keys

LEASE_S = 15.0
POLL_INTERVAL_S = 0.05


class _Store(Protocol):
    appender: Appender
    lease_ms: int

    async def restore_from_archive(self, episode: str) -> bool: ...


class Claim(NamedTuple):
    """`crash_count` is the number of holders that have died since the log last made progress."""

    holder: str
    lease_until: int
    crash_count: int


@cache
def _get_machine_id() -> str:
    """Include the PID namespace, because containers can share a host name without sharing process ids."""
    with suppress(OSError):
        return f"{socket.gethostname()}.{Path('/proc/self/ns/pid').stat().st_ino % 0x10000:04x}"
    return socket.gethostname()


def generate_token() -> str:
    return f"{_get_machine_id()}/{os.getpid()}/{secrets.token_hex(4)}"


def get_local_pid(token: str) -> int | None:
    machine, pid, _ = token.rsplit("/", 2)
    return int(pid) if machine == _get_machine_id() else None


def is_holder_dead(token: str) -> bool:
    """Return True only if `token` belongs to an exited process on this machine. Its lease can be taken at once."""
    if not (pid := get_local_pid(token)):
        return False
    try:
        os.kill(pid, 0)
    except OSError as error:
        return isinstance(error, ProcessLookupError)
    return False


def build_claim(store: _Store, episode: str, token: str, max_crashes: int | None, dead_holder: str = "") -> Command:
    crash_limit = "" if max_crashes is None else max_crashes
    return build_script_call("claim", [Keys.for_episode(episode).head], token, store.lease_ms, dead_holder, crash_limit)


async def try_claim(store: _Store, episode: str, token: str, max_crashes: int | None = None) -> Claim | None:
    """Return None if there is nothing to claim. The holder is empty if `crash_count` exceeds `max_crashes`."""
    dead_holder = ""
    while reply := await store.appender.run(build_claim(store, episode, token, max_crashes, dead_holder)):
        claim = Claim(reply[0].decode(), reply[1], reply[2])
        if claim.holder in ("", token) or not is_holder_dead(claim.holder):
            return claim
        dead_holder = claim.holder
    return None


async def claim(store: _Store, episode: str, *, wait_for_lease: bool = False) -> str:
    """Acquire the lease, cancel any fleet job of `episode`, and return the token.

    Raise BadInput if another holder renews the lease, which shows that it is alive, unless `wait_for_lease` is set.
    """
    await store.restore_from_archive(episode)
    token, first_expiry = generate_token(), None
    while current := await try_claim(store, episode, token):
        if current.holder == token:
            store.appender.register_lease(episode, token)
            return token
        first_expiry = first_expiry or current.lease_until
        if current.lease_until != first_expiry and not wait_for_lease:
            host, pid, _ = current.holder.rsplit("/", 2)
            raise BadInput(
                f"episode {episode} is running in process {pid} on {host}; stop that first, "
                f"or if it is a worker, run `fabula pause {episode}`"
            )
        await asyncio.sleep(POLL_INTERVAL_S)
    if await store.restore_from_archive(episode):
        return await claim(store, episode, wait_for_lease=wait_for_lease)
    raise BadInput(f"there is no episode {episode}; `fabula ls` lists them")
