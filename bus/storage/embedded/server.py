"""Starts or connects to the embedded server of one data directory."""

import asyncio
import fcntl
import hashlib
import json
import os
import re
import secrets
import stat
import subprocess
import sys
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote

from redis import exceptions

from fabula.bus.errors import BadInput, ServerStartFailed, StoreUnavailable
from fabula.bus.files import try_lock
from fabula.bus.storage.archive.directory import Archive
from fabula.bus.storage.connection import Connection
from fabula.bus.storage.embedded import aof
from fabula.bus.storage.embedded.executable import find_executable

IDLE_TIMEOUT_S = 60.0
_START_TIMEOUT_S = 300
_MAX_SOCKET_PATH_BYTES = 100
_REWRITE_MARKER_PREFIX = "rewrite-due-"
_DAEMON_LOCK = "keeper.lock"  # must not be renamed, because running daemons hold it
_MAINTENANCE_MODULE = "fabula.bus.storage.embedded.maintenance"
_SETTINGS = {
    "port": "0",
    "unixsocket": "socket",  # relative to the working directory, so that it follows a rename
    "unixsocketperm": "600",
    "appendonly": "yes",
    "appendfsync": "always",
    "aof-load-truncated": "no",  # Redis would truncate the file without keeping a copy
    "maxmemory-policy": "noeviction",
    "auto-aof-rewrite-min-size": "1gb",  # a rewrite delays every fsync, and gains little until logs are archived
    # Snapshots, the slow log and crash reports would each keep text that `delete` cannot remove.
    "save": "",
    "slowlog-log-slower-than": "-1",
    "crash-log-enabled": "no",
}


class EmbeddedServer:
    """The server runs from `connect` until `release`, and for `idle_s` seconds after its last user has released it."""

    def __init__(self, home: Path, idle_s: float = IDLE_TIMEOUT_S) -> None:
        self.directory = home.resolve() / "redis"
        self.archive = Archive(home.resolve() / "archive", is_embedded=True)
        self._idle_s = idle_s
        self._users_lock: int | None = None

    async def connect(self) -> Connection:
        try:
            self.directory.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            _make_private_directory(self.directory)
            self._users_lock = os.open(self.directory / "users.lock", os.O_RDONLY | os.O_CREAT, 0o600)
            while not try_lock(self._users_lock, fcntl.LOCK_SH):  # noqa: ASYNC110 - another process holds it
                await asyncio.sleep(0.02)
            os.utime(self._users_lock)
            connection = self.create_connection()
            await self.ensure_running(connection)
        except OSError as error:
            raise BadInput(
                f"cannot store episodes in {self.directory}: {error.strerror}; set FABULA_HOME to a writable directory"
            ) from None
        return connection

    def create_connection(self) -> Connection:
        """Return a connection that neither starts the server nor keeps it running."""
        return Connection(f"unix://{quote(str(self._ensure_socket_path()))}", self._diagnose_failure)

    def release(self) -> None:
        if self._users_lock is not None:
            os.close(self._users_lock)
            self._users_lock = None

    @asynccontextmanager
    async def rewrite_files_afterwards(self, connection: Connection) -> AsyncIterator[None]:
        """Call `rewrite_files` after the block. If this process is stopped first, the next maintenance run does."""
        (marker := self.directory / f"{_REWRITE_MARKER_PREFIX}{secrets.token_hex(4)}").touch()
        try:
            yield
        except BadInput:
            marker.unlink(missing_ok=True)
            raise
        await self.rewrite_files(connection)
        marker.unlink(missing_ok=True)

    def list_damaged_files(self) -> list[Path]:
        return aof.list_damaged_files(self.directory)

    def list_rewrite_markers(self) -> list[Path]:
        return list(self.directory.glob(f"{_REWRITE_MARKER_PREFIX}*"))

    async def rewrite_files(self, connection: Connection) -> None:
        """Replace the append-only files, which still hold every deleted episode."""
        client: Any = connection.client

        async def wait_for_rewrite() -> Any:
            while True:
                status = await client.info("persistence")
                if not status["aof_rewrite_in_progress"] and not status["aof_rewrite_scheduled"]:
                    return status
                await asyncio.sleep(0.02)

        try:
            await wait_for_rewrite()  # a rewrite that is under way may have begun before the deletion
            try:
                await client.bgrewriteaof()
            except exceptions.ResponseError as error:
                if "in progress" not in str(error):
                    raise
            if (await wait_for_rewrite())["aof_last_bgrewrite_status"] != "ok":
                raise StoreUnavailable(f"the removed text is still in {self.directory}: {self._diagnose_failure()}")
        except exceptions.RedisError as error:
            raise connection.translate_error(error) from error

    async def ensure_running(self, connection: Connection) -> None:
        """Start the server and its daemon, if either is not running. Raise ServerStartFailed on failure."""
        self._ensure_socket_path()  # recreates the link, if a cleaner of /tmp has removed it
        deadline, start_count = time.monotonic() + _START_TIMEOUT_S, 0
        while time.monotonic() < deadline:
            try:
                await connection.client.ping()
            except exceptions.ConnectionError, exceptions.TimeoutError:
                pass
            else:
                self._ensure_daemon()
                return
            # The server inherits this lock, so it is free exactly when no server uses the directory.
            with self._open_lock("server.lock") as server_lock:
                if try_lock(server_lock, fcntl.LOCK_EX):
                    if start_count > 1 or not await self._start(server_lock, is_retry=start_count > 0):
                        break
                    start_count += 1
            await asyncio.sleep(0.005)
        raise ServerStartFailed(f"{self._diagnose_failure()}; see {self.directory / 'server.log'}")

    async def _start(self, server_lock: int, *, is_retry: bool) -> bool:
        """Return whether a server was launched. A retry launches one only if there was damage to repair."""
        try:
            if is_retry:
                aof.check_base_file(self.directory, (self.directory / "server.log").read_text(errors="replace"))
            needs_check = is_retry or aof.has_unterminated_tail(self.directory)
            was_repaired = needs_check and await asyncio.to_thread(aof.repair_tail, self.directory)
            if is_retry and not was_repaired:
                return False
            executable = await find_executable(self.directory, self.directory.parent / "redis-server")
            for temporary_file in self.directory.glob("temp-rewriteaof-*"):  # a killed rewrite leaves old text
                temporary_file.unlink()
            flags = [word for name, value in _SETTINGS.items() for word in (f"--{name}", value)]
            (self.directory / "server.log").write_bytes(b"")
            with self._open_lock(_DAEMON_LOCK) as daemon_lock:
                self._spawn_daemon([str(server_lock), executable.path, *flags], daemon_lock, server_lock)
        except OSError as error:
            raise ServerStartFailed(f"{error.filename or self.directory}: {error.strerror}") from error
        return True

    def _ensure_daemon(self) -> None:
        with self._open_lock(_DAEMON_LOCK) as daemon_lock:
            if try_lock(daemon_lock, fcntl.LOCK_EX):
                self._spawn_daemon([], daemon_lock)

    def _spawn_daemon(self, server_arguments: list[str], daemon_lock: int, *other_locks: int) -> None:
        """Each daemon process inherits a shared `daemon_lock`, so the lock is free exactly when no daemon runs."""
        fcntl.flock(daemon_lock, fcntl.LOCK_SH)
        daemon = [sys.executable, "-I", "-S", str(Path(__file__).with_name("daemon.py"))]
        maintenance = [sys.executable, "-P", "-m", _MAINTENANCE_MODULE, "..", str(self._idle_s / 2)]
        arguments = [str(self.directory / "users.lock"), str(self._idle_s), json.dumps(maintenance), *server_arguments]
        with (self.directory / "server.log").open("ab") as output:
            subprocess.run(  # it forks and returns at once
                [*daemon, *arguments],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                cwd=self.directory,
                env={name: value for name, value in os.environ.items() if name.endswith("PATH")},
                pass_fds=[daemon_lock, *other_locks],
                start_new_session=True,
                umask=0o077,
                check=False,
            )

    @contextmanager
    def _open_lock(self, name: str) -> Iterator[int]:
        descriptor = os.open(self.directory / name, os.O_RDONLY | os.O_CREAT, 0o600)
        try:
            yield descriptor
        finally:
            os.close(descriptor)

    def _ensure_socket_path(self) -> Path:
        """Return the path of the socket in the data directory, through a symlink if the direct path is too long."""
        socket = self.directory / "socket"
        if len(bytes(socket)) <= _MAX_SOCKET_PATH_BYTES:
            return socket
        link_directory = Path(f"/tmp/fabula-{os.getuid()}")  # not TMPDIR, which can be too long as well
        _make_private_directory(link_directory)
        link = link_directory / hashlib.sha256(bytes(self.directory)).hexdigest()[:32]
        with suppress(FileExistsError):
            link.symlink_to(self.directory)
            for other in link_directory.iterdir():
                if other != link and not other.exists():  # its home has been deleted or renamed
                    other.unlink(missing_ok=True)
        return link / socket.name

    def _diagnose_failure(self) -> str:
        try:
            if not os.statvfs(self.directory).f_bavail:
                return f"the disk that holds {self.directory} is full"
            text = (self.directory / "server.log").read_text(errors="replace")
        except OSError as error:
            return f"{self.directory}: {error.strerror}"
        warnings = [line for line in re.findall(r" # (.*)", text) if re.search("(?i)error|bad|can't", line)]
        return " ".join(warnings[-2:]) or "its process ended"


def _make_private_directory(directory: Path) -> None:
    directory.mkdir(mode=0o700, exist_ok=True)
    status = directory.lstat()
    if status.st_uid != os.getuid():
        raise BadInput(f"{directory} belongs to another user; set FABULA_HOME to a short path of your own")
    if stat.S_IMODE(status.st_mode) != 0o700:
        directory.chmod(0o700)
