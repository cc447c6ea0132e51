"""Lists keys and trees without relying on the indexes, which may be damaged."""

from contextlib import aclosing
from typing import Any

from redis import exceptions

from fabula.bus.storage.connection import Connection
from fabula.bus.storage.keys import Keys, get_catalog_key, is_episode_id
from fabula.bus.storage.store import Store

_KEYS_PER_SCAN = 10_000


async def scan_keys(connection: Connection, pattern: str) -> list[str]:
    """Return the keys that match the glob `pattern`, from every primary of a cluster."""
    nodes: list[dict[str, Any]] = [{}]
    if connection.cluster:
        nodes = [{"host": node.host, "port": node.port} for node in connection.cluster.get_primaries()]
    keys = set[str]()
    try:
        for node in nodes:
            async with aclosing(connection.create_client(**node)) as client:
                keys.update([key.decode() async for key in client.scan_iter(pattern, count=_KEYS_PER_SCAN)])
    except exceptions.RedisError as error:
        raise connection.translate_error(error) from error
    return sorted(keys)


async def list_trees(store: Store) -> list[str]:
    """Return every tree that has a file, members in Redis, or a catalog.

    A tree gets a permanent catalog before it moves between a file and Redis. Catalogs are scanned last, so a tree that
    moves during the scan is not missed.
    """
    trees = set(store.archive.index.list_trees() if store.archive else ())
    for pattern in (Keys.for_episode("*").members, get_catalog_key("*")):
        trees.update(key.partition("{")[2].partition("}")[0] for key in await scan_keys(store.connection, pattern))
    return sorted(filter(is_episode_id, trees))
