"""Sends batches of commands to a Redis server or cluster, retries them, and translates their errors."""

import asyncio
import hashlib
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import hiredis
import redis.asyncio as redis
import tenacity
from redis import exceptions
from redis.asyncio.client import PubSub
from redis.asyncio.connection import parse_url
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff

from fabula.bus.errors import BadInput, StoreUnavailable
from fabula.bus.storage.commands import READ_COMMANDS, add_permission_guard, is_read_only_script

RETRY_TIMEOUT_S = 5.0
URL_HINT = "set FABULA_REDIS_URL to redis://HOST:PORT, rediss://HOST:PORT or unix:///PATH, or unset it"
Command = tuple[Any, ...]
_MAX_CONNECTIONS = 32
_DEFAULT_OPTIONS: dict[str, Any] = {"socket_timeout": 30, "socket_connect_timeout": 5}
_TRANSIENT_ERRORS = (
    exceptions.ConnectionError,
    exceptions.TimeoutError,
    exceptions.NoScriptError,
    exceptions.ClusterError,
    exceptions.TryAgainError,
    exceptions.ReadOnlyError,
    exceptions.RedisClusterException,
)


@cache
def _load_scripts() -> dict[str, tuple[str, bytes]]:
    paths = Path(__file__).with_name("scripts").iterdir()
    texts = {path.stem: add_permission_guard(path.read_text()).encode() for path in paths}
    return {name: (hashlib.sha1(text).hexdigest(), text) for name, text in texts.items()}


def build_script_call(name: str, keys: Sequence[str], *arguments: Any) -> Command:
    return ("EVALSHA", _load_scripts()[name][0], len(keys), *keys, *arguments)


def get_script_source(name: str) -> bytes:
    return _load_scripts()[name][1]


@cache
def _get_read_only_digests() -> set[str]:
    return {digest for digest, text in _load_scripts().values() if is_read_only_script(text.decode())}


def is_read(command: Command) -> bool:
    return command[0] in READ_COMMANDS or (command[0] == "EVALSHA" and command[1] in _get_read_only_digests())


class Connection:
    """`client` is for the server at `url` only. `diagnose` returns the cause of a lost connection, if it is known."""

    def __init__(self, url: str, diagnose: Callable[[], str] = str) -> None:
        try:
            # redis-py's own retries are disabled, because they could silently repeat a write.
            overrides: dict[str, Any] = {"retry": Retry(NoBackoff(), 0), "protocol": 2, "decode_responses": False}
            overrides["driver_info"] = None  # otherwise each connection reads redis-py's version from its metadata
            self._options = _DEFAULT_OPTIONS | dict[str, Any](parse_url(url)) | overrides
            self._timeout_s: float = self._options["socket_timeout"]
            # Batches have one timeout for all their replies, where redis-py would set a timer for each.
            pool_options: dict[str, Any] = {**self._options, "socket_timeout": None}
            self._pool = redis.ConnectionPool(**pool_options)
            self._pool.make_connection()  # type: ignore[no-untyped-call]  # checks the URL's options
            parts = urlsplit(url)
            has_no_login = parts.scheme == "unix" and not parts.netloc  # then an @ is part of the socket's path
            if not has_no_login and (parts.fragment or "@" in parts.path + parts.query):
                raise ValueError
        except ValueError, TypeError:
            # The cause is left out because it can quote part of a password.
            raise BadInput(f"the Redis URL is not valid; {URL_HINT}, and percent-encode any password") from None
        self.address = parts.netloc.rpartition("@")[2] or parts.path
        self.client = self.create_client()
        self.cluster: Any = None
        self.retry_timeout_s = RETRY_TIMEOUT_S
        self._url, self._diagnose = url, diagnose
        self._semaphore = asyncio.Semaphore(_MAX_CONNECTIONS)

    def copy(self) -> Connection:
        """Return a connection to the same URL, for another event loop. It has not joined a cluster."""
        return Connection(self._url, self._diagnose)

    async def join_cluster(self) -> None:
        """Route each later command to the cluster node that has its keys."""
        options: dict[str, Any] = {"host": "localhost", "port": 6379, **self._options}
        uses_tls = options.pop("connection_class", None) is not None
        self.cluster = redis.RedisCluster(**options, ssl=uses_tls, dynamic_startup_nodes=False)
        callbacks = self.cluster.response_callbacks
        for command in [name for name in callbacks if not name.startswith(("COMMAND", "CLUSTER"))]:
            del callbacks[command]  # so that replies stay unparsed, like those of a single server
        await self.cluster.initialize()

    def create_client(self, **node: Any) -> Any:
        """Return a client for the node with the given `host` and `port`. The caller closes it."""
        options: dict[str, Any] = {**self._options, **node}
        return redis.Redis.from_pool(redis.ConnectionPool(**options))

    async def call(self, *commands: Command) -> list[Any]:
        """Send `commands` and return their replies. Raise StoreUnavailable if any command fails."""
        return self.check_replies(await self.send(commands)) if commands else []

    async def send(self, commands: Sequence[Command]) -> list[Any]:
        """Return a reply or an error for each command. Transient errors are retried, so commands must be idempotent.

        Every later read is retried too, so that a read never returns state from before an earlier command.
        """
        replies = await self._exchange(commands)
        if not (failed := [index for index, reply in enumerate(replies) if isinstance(reply, _TRANSIENT_ERRORS)]):
            return replies

        async def resend() -> list[int]:
            if any(isinstance(replies[index], exceptions.NoScriptError) for index in failed):
                await self._exchange([("SCRIPT LOAD", text) for _, text in _load_scripts().values()])
            later_reads = (index for index in range(failed[0], len(commands)) if is_read(commands[index]))
            indexes = sorted({*failed, *later_reads})
            new_replies = await self._exchange([commands[index] for index in indexes])
            for index, reply in zip(indexes, new_replies, strict=True):
                replies[index] = reply
            failed[:] = (index for index in indexes if isinstance(replies[index], _TRANSIENT_ERRORS))
            return failed

        await tenacity.AsyncRetrying(
            retry=tenacity.retry_if_result(bool),
            stop=tenacity.stop_after_delay(self.retry_timeout_s) & tenacity.stop_after_attempt(3),
            wait=tenacity.wait_incrementing(start=0, increment=0.05, max=0.5),
            retry_error_callback=lambda _: None,
        )(resend)
        return replies

    def check_replies(self, replies: list[Any]) -> list[Any]:
        for reply in replies:
            if isinstance(reply, Exception):
                raise self.translate_error(reply) from reply
        return replies

    def create_pubsub(self) -> Any:
        """A cluster forwards published messages to all its nodes, so one subscription to any node is enough."""
        return PubSub(self._pool)

    def translate_error(self, error: Exception) -> StoreUnavailable:
        if isinstance(error, exceptions.OutOfMemoryError):
            return StoreUnavailable(f"Redis at {self.address} is out of memory; raise its maxmemory")
        if isinstance(error, exceptions.ResponseError):
            return StoreUnavailable(f"Redis at {self.address} refused a command: {error}")
        return StoreUnavailable(f"lost Redis at {self.address}: {self._diagnose() or error}")

    async def close(self) -> None:
        await self.client.aclose()
        await self._pool.aclose()
        if self.cluster:
            await self.cluster.aclose()

    async def _exchange(self, commands: Sequence[Command]) -> list[Any]:
        try:
            async with self._semaphore, asyncio.timeout(self._timeout_s):
                return await (self._send_to_cluster(commands) if self.cluster else self._send_to_server(commands))
        except TimeoutError:
            return [exceptions.TimeoutError(f"no reply in {self._timeout_s:g} s")] * len(commands)
        except (exceptions.RedisError, exceptions.RedisClusterException) as error:
            return [error] * len(commands)

    async def _send_to_cluster(self, commands: Sequence[Command]) -> list[Any]:
        pipeline = self.cluster.pipeline()
        for command in commands:
            pipeline.execute_command(*command)
        return list(await pipeline.execute(raise_on_error=False))

    async def _send_to_server(self, commands: Sequence[Command]) -> list[Any]:
        """Pack with hiredis. A pipeline packs each argument in Python, which costs more than the rest of a commit."""
        packed = b"".join([hiredis.pack_command((*command[0].split(), *command[1:])) for command in commands])
        connection, replies = await self._pool.get_connection(), []  # type: ignore[no-untyped-call]
        try:
            await connection.send_packed_command([packed])
            for _ in commands:
                try:
                    replies.append(await connection.read_response())
                except exceptions.ResponseError as error:
                    replies.append(error)
        except BaseException:
            await connection.disconnect(nowait=True)  # otherwise its next user would read these replies
            raise
        finally:
            await self._pool.release(connection)
        return replies


def decode_hash(reply: list[bytes]) -> dict[str, str]:
    return {name.decode(): value.decode() for name, value in zip(reply[::2], reply[1::2], strict=True)}
