"""Registers an archive directory that is a copy of another, so that deletions purge or report it."""

from collections.abc import Mapping
from itertools import batched
from pathlib import Path

from msgspec.structs import replace

from fabula.bus.storage.archive.catalog import (
    Transaction,
    build_forced_write,
    read_catalogs,
    read_locations,
    register_directory,
)
from fabula.bus.storage.archive.directory import Archive
from fabula.bus.storage.connection import Connection
from fabula.bus.storage.keys import PENDING_PURGES

_TREES_PER_BATCH = 1_000


async def register_if_copied(connection: Connection, archive: Archive) -> None:
    """Add a copied `archive` to the catalog of each of its trees, and queue a purge of those that have deletions.

    The directory is registered last, so the next command repeats a registration that was interrupted.
    """
    if not archive.is_copy() or archive.read_id() in (locations := await read_locations(connection)):
        return
    unreachable = {key for key, location in locations.items() if Archive(Path(location.path)).read_id() != key}
    purges: list[str] = []
    for trees in batched(archive.index.list_trees(), _TREES_PER_BATCH, strict=False):
        versions = dict.fromkeys(trees) | {row.tree: row.version for row in archive.index.get_rows(trees)}
        purges += await _add_to_catalogs(connection, archive.read_id(), versions, unreachable)
    await connection.call(*(build_forced_write("SADD", PENDING_PURGES, entry) for entry in purges))
    await register_directory(connection, archive)


async def _add_to_catalogs(
    connection: Connection, directory_id: str, versions: Mapping[str, str | None], unreachable: set[str]
) -> list[str]:
    """Add the directory to the catalog of each tree in `versions`. Return those trees' PENDING_PURGES entries."""
    trees, purges = list(versions), list[str]()
    while trees:
        transactions = []
        for tree, old in (await read_catalogs(connection, trees)).items():
            new = replace(old, copies=old.copies | {directory_id: bool(old.deletions)})
            # A move to another file system is a copy whose original is gone, so this may be the only current file.
            if old.directory in unreachable and old.accepts_version(versions[tree]):
                new = replace(new, directory=directory_id)
            transactions.append(Transaction(tree, old, new))
            purges += (f"{episode} {count}" for episode, count in old.deletions.items())
        replies = await connection.call(*map(Transaction.to_command, transactions))
        trees = [tree for tree, is_committed in zip(trees, replies, strict=True) if not is_committed]
    return purges
