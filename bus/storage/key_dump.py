"""Copies Redis keys of any type as plain values, which unlike DUMP's load into any version of Redis."""

from collections.abc import Mapping, Sequence
from itertools import batched
from typing import Any, Literal

from msgspec import Struct

from fabula.bus.errors import StoreUnavailable
from fabula.bus.storage.connection import Command, Connection, build_script_call
from fabula.bus.storage.key_scan import scan_keys

_MAX_READS = 20
_READS: dict[str, Command] = {
    "string": ("GET",),
    "hash": ("HGETALL",),
    "set": ("SMEMBERS",),
    "zset": ("ZRANGE", 0, -1, "WITHSCORES"),
    "list": ("LRANGE", 0, -1),
    "stream": ("XRANGE", "-", "+"),
}
_WRITES = {"string": "SET", "hash": "HSET", "set": "SADD", "zset": "ZADD", "list": "RPUSH", "stream": "XADD"}
_MERGES: dict[str, Command] = {"hash": ("HSETNX",), "set": ("SADD",), "zset": ("ZADD", "NX")}


class DumpedKey(Struct):
    """Each of `rows` is the arguments of one write."""

    type: Literal["string", "hash", "set", "zset", "list", "stream"]
    rows: list[list[bytes]]


async def dump_keys(connection: Connection, prefixes: Sequence[str]) -> dict[str, DumpedKey]:
    """Return a consistent snapshot of the keys that start with any of `prefixes` and have no expiry."""
    previous = None
    for _ in range(_MAX_READS):  # no transaction spans a cluster's slots, so read until two results are equal
        keys = [key for prefix in prefixes for key in await scan_keys(connection, f"{prefix}*")]
        if (current := await _read_keys(connection, keys)) == previous:
            return current
        previous = current
    raise StoreUnavailable(f"the keys {prefixes[0]}* changed during each of {_MAX_READS} reads; try again")


async def create_key(connection: Connection, key: str, dumped: DumpedKey) -> bool:
    """Create `key` and return True, or return False without changing it if it exists."""
    words = (word for row in dumped.rows for word in (len(row), *row))
    return bool((await connection.call(build_script_call("create_key", [key], _WRITES[dumped.type], *words)))[0])


async def merge_key(connection: Connection, key: str, dumped: DumpedKey) -> None:
    """Add the fields or members that an existing hash, set or sorted set lacks."""
    if dumped.type in _MERGES:
        command, *options = _MERGES[dumped.type]
        await connection.call(*((command, key, *options, *row) for row in dumped.rows))


async def _read_keys(connection: Connection, keys: Sequence[str]) -> dict[str, DumpedKey]:
    replies = await connection.call(*((command, key) for key in keys for command in ("TYPE", "PTTL")))
    types: Mapping[str, Any] = {
        key: key_type.decode()
        for key, (key_type, ttl_ms) in zip(keys, batched(replies, 2, strict=True), strict=True)
        if ttl_ms == -1 and key_type.decode() in _READS
    }
    reads = [(_READS[key_type][0], key, *_READS[key_type][1:]) for key, key_type in types.items()]
    values = await connection.call(*reads)
    return {
        key: DumpedKey(key_type, _convert_to_rows(key_type, value))
        for (key, key_type), value in zip(types.items(), values, strict=True)
        if value not in (None, [])
    }


def _convert_to_rows(key_type: str, value: Any) -> list[list[bytes]]:
    match key_type:
        case "string":
            return [[value]]
        case "hash":
            return sorted(map(list, batched(value, 2, strict=True)))
        case "zset":
            return [[score, member] for member, score in batched(value, 2, strict=True)]
        case "stream":
            return [[entry_id, *fields] for entry_id, fields in value]
    return [[item] for item in (sorted(value) if key_type == "set" else value)]
