"""Lets a Store read its archive while the embedded server cannot start."""

from collections.abc import Sequence
from typing import Any

from fabula.bus.errors import ServerStartFailed, StoreUnavailable
from fabula.bus.storage.connection import Command, Connection, is_read

_SCALAR_REPLIES = {"GET": None, "HGET": None, "ZSCORE": None} | dict.fromkeys(
    ("EXISTS", "HEXISTS", "HLEN", "LLEN", "ZCARD", "ZLEXCOUNT"), 0
)


class OfflineConnection(Connection):
    """Answers each read as an empty Redis would, and raises `error` for any other command. It opens no socket."""

    def __init__(self, error: ServerStartFailed) -> None:
        super().__init__("unix:///dev/null")
        self._error = error

    async def send(self, commands: Sequence[Command]) -> list[Any]:
        if not all(map(is_read, commands)):
            raise self._error
        return [_build_empty_reply(*command) for command in commands]

    def translate_error(self, error: Exception) -> StoreUnavailable:
        return self._error


def _build_empty_reply(name: str, *arguments: Any) -> Any:
    if name in ("HMGET", "ZMSCORE"):
        return [None] * (len(arguments) - 1)
    return _SCALAR_REPLIES.get(name, [])
