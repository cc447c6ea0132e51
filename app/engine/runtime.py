"""`Runtime`: the store and model clients that concurrent API calls on one event loop share."""

import asyncio
import logging
import os
import re
import secrets
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from functools import cached_property
from pathlib import Path

import platformdirs

from fabula.bus.errors import BadInput, ServerStartFailed, StoreUnavailable
from fabula.bus.fleet.worker_registry import WorkerRegistry
from fabula.bus.storage import server_checks
from fabula.bus.storage.archive.directory import Archive
from fabula.bus.storage.archive.duplicates import register_if_copied
from fabula.bus.storage.connection import Connection
from fabula.bus.storage.embedded.offline import OfflineConnection
from fabula.bus.storage.embedded.server import EmbeddedServer
from fabula.bus.storage.keys import ARCHIVE
from fabula.bus.storage.lease import LEASE_S
from fabula.bus.storage.store import Store
lazy from fabula.agents.models.pool import ClientPool

_REGISTRY_TTL_S = 0.5
_MIN_LEASE_S, _MAX_LEASE_S = 0.5, 600


class Runtime:
    store: Store
    archive: Archive

    def __init__(self, url: str, home: Path) -> None:
        self.embedded_server = None if url else EmbeddedServer(home)
        self.reference_count = 0
        self.logged_warnings: set[str] = set()
        self._url, self._home = url, home
        self._registry, self._registry_expiry = WorkerRegistry(), 0.0
        self._connect_lock, self._registry_lock = asyncio.Lock(), asyncio.Lock()

    @cached_property
    def models(self) -> ClientPool:
        return ClientPool(self.store)

    async def read_registry(self) -> WorkerRegistry:
        async with self._registry_lock:
            if time.monotonic() > self._registry_expiry:
                self._registry = await WorkerRegistry.read(self.store)
                self._registry_expiry = time.monotonic() + _REGISTRY_TTL_S
        return self._registry

    def invalidate_registry(self) -> None:
        self._registry_expiry = 0

    async def connect(self) -> None:
        async with self._connect_lock:
            if hasattr(self, "store"):
                return
            lease_s = _get_lease_s()
            connection = await self.embedded_server.connect() if self.embedded_server else Connection(self._url)
            try:
                permission_error, durability_risk = await server_checks.check_servers(connection)
                self.archive = await self._open_archive(connection)
                with suppress(StoreUnavailable):  # a read-only user or server must still be able to read
                    await register_if_copied(connection, self.archive)
            except BaseException:
                await connection.close()
                raise
            durability_risk = "" if is_env_flag_set(server_checks.ACCEPT_LOSS_VARIABLE) else durability_risk
            self.store = Store(connection, lease_s, self.archive, permission_error or durability_risk)

    async def restart_server(self) -> None:
        """Restart the embedded server if it has exited."""
        if self.embedded_server:
            await self.embedded_server.ensure_running(self.store.connection)

    async def close(self) -> None:
        try:
            if "models" in vars(self):
                await self.models.close()
            if hasattr(self, "store"):
                await self.store.close()
        finally:
            if self.embedded_server:
                self.embedded_server.release()

    async def _open_archive(self, connection: Connection) -> Archive:
        """Open the archive. Redis stores its name, so each server has its own directory whichever URL reaches it."""
        if self.embedded_server:
            return self.embedded_server.archive
        read_command = ("HMGET", ARCHIVE, "name", "used")
        ((name, is_used),) = await connection.call(read_command)
        if name is None:  # write only if necessary, so that a full or read-only server stays readable
            _, (name, is_used) = await connection.send(
                [("HSETNX", ARCHIVE, "name", secrets.token_hex(4)), read_command]
            )
        default_directory = self._home / f"archive-{re.sub(r'[^0-9a-f]', '', (name or b'').decode(errors='replace'))}"
        directory = Path(os.environ.get("FABULA_ARCHIVE") or default_directory).expanduser()
        if others := [str(path) for path in self._home.glob("archive-*") if path != directory and _has_episodes(path)]:
            return Archive(directory, f"an emptied or another Redis archived its episodes to {' or '.join(others)}")
        is_missing = is_used and not _has_episodes(directory)
        return Archive(directory, "some were archived to a directory that is not on this machine" if is_missing else "")


def is_env_flag_set(variable: str) -> bool:
    return os.environ.get(variable, "").strip().lower() in ("1", "true", "yes")


def _has_episodes(archive_directory: Path) -> bool:
    return any(archive_directory.glob("*/*.zip"))


def get_home() -> Path:
    return Path(os.environ.get("FABULA_HOME") or platformdirs.user_data_dir("fabula")).expanduser()


def _get_lease_s() -> float:
    text = os.environ.get("FABULA_LEASE_S", "").strip() or str(LEASE_S)
    if not (re.fullmatch(r"\d+\.?\d*", text) and _MIN_LEASE_S <= float(text) <= _MAX_LEASE_S):
        raise BadInput(f"FABULA_LEASE_S is {text!r}; give {_MIN_LEASE_S} to {_MAX_LEASE_S} seconds")
    return float(text)


_runtimes: dict[tuple[asyncio.AbstractEventLoop, str, Path], Runtime] = {}


@asynccontextmanager
async def open_runtime() -> AsyncIterator[Runtime]:
    """Yield the event loop's shared runtime. The first caller connects it, and the last closes it."""
    url, home = os.environ.get("FABULA_REDIS_URL", "").strip(), get_home()
    key = (asyncio.get_running_loop(), url, home)
    runtime = _runtimes.get(key) or _runtimes.setdefault(key, Runtime(url, home))
    runtime.reference_count += 1
    try:
        await runtime.connect()
        yield runtime
    finally:
        runtime.reference_count -= 1
        if not runtime.reference_count:
            del _runtimes[key]
            await runtime.close()


@asynccontextmanager
async def open_for_reading() -> AsyncIterator[Runtime]:
    """Like `open_runtime`, but fall back to a read-only store of the archive if the embedded server cannot start."""
    async with AsyncExitStack() as stack:
        try:
            runtime = await stack.enter_async_context(open_runtime())
        except ServerStartFailed as error:
            runtime = await stack.enter_async_context(_open_archive_only(error))
        yield runtime


@asynccontextmanager
async def _open_archive_only(start_error: ServerStartFailed) -> AsyncIterator[Runtime]:
    runtime = Runtime("", get_home())
    assert runtime.embedded_server
    runtime.archive = runtime.embedded_server.archive
    if not _has_episodes(runtime.archive.directory):
        raise start_error
    logging.getLogger("fabula").warning(
        "Reading only archived episodes, as they were archived, because %s", start_error
    )
    runtime.store = Store(OfflineConnection(start_error), archive=runtime.archive, unsafe_reason=str(start_error))
    try:
        yield runtime
    except BadInput as error:  # the episode may be in Redis
        raise StoreUnavailable(f"{start_error}. In the archive alone: {error}") from error
    finally:
        await runtime.close()
