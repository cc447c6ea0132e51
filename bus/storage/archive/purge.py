"""Removes deleted episodes from archive files. Until then, their catalogs only hide them."""

from collections import defaultdict
from pathlib import Path

from msgspec.structs import replace

from fabula.bus.errors import BadInput
from fabula.bus.storage.archive.catalog import (
    Catalog,
    Transaction,
    build_forced_write,
    read_catalog,
    read_catalogs,
    read_locations,
)
from fabula.bus.storage.archive.directory import Archive
from fabula.bus.storage.archive.lineage import drop_deleted, select_members, select_trusted
from fabula.bus.storage.archive.restoration import list_archived
from fabula.bus.storage.archive.tree_file import DamagedFile, Tree, compute_version
from fabula.bus.storage.connection import Connection
from fabula.bus.storage.keys import PENDING_DELETIONS, PENDING_PURGES, get_tree_id


async def read_deletions(connection: Connection, key: str) -> dict[bytes, str]:
    """Return each entry of the set `key` whose deletion has been committed, with its episode."""
    (entries,) = await connection.call(("SMEMBERS", key))
    parsed = {entry: entry.decode().split() for entry in entries}
    catalogs = await read_catalogs(connection, {get_tree_id(episode) for episode, _ in parsed.values()})
    return {
        entry: episode
        for entry, (episode, count) in parsed.items()
        if catalogs[get_tree_id(episode)].deletions.get(episode, 0) >= int(count)
    }


async def purge_deleted(connection: Connection, archive: Archive | None) -> dict[str, list[str]]:
    """Purge the files of every unfinished deletion. Return, by tree, the copies that may still hold deleted text."""
    pending = await read_deletions(connection, PENDING_DELETIONS)
    await connection.call(*(build_forced_write("SADD", PENDING_PURGES, entry) for entry in pending))
    entries_by_tree = defaultdict(list)
    for entry, episode in (await read_deletions(connection, PENDING_PURGES)).items():
        entries_by_tree[get_tree_id(episode)].append(entry)
    remaining = {}
    for tree, entries in entries_by_tree.items():
        if copies := await _purge_copies(connection, archive, tree):
            remaining[tree] = copies
        else:
            await connection.call(("SREM", PENDING_PURGES, *entries))
    return remaining


async def purge_file(connection: Connection, archive: Archive, tree: str) -> None:
    """Rewrite or remove the file of `tree`, so that it has no deleted episode and no unused text.

    The caller holds the archive's lock.
    """
    while not await _try_purge(connection, archive, tree, await read_catalog(connection, tree)):
        pass


def needs_purge(tree: Tree, version: str, catalog: Catalog) -> bool:
    retained = _select_retained(tree, version, catalog)
    return (retained.logs.keys(), retained.texts.keys()) != (tree.logs.keys(), tree.texts.keys())


def _select_retained(tree: Tree, version: str, catalog: Catalog) -> Tree:
    """Return the part of a file's `tree` that a purge keeps."""
    is_current = version in (catalog.versions or ())
    retained = select_trusted(tree, version, catalog) if is_current else drop_deleted(tree, catalog)
    return select_members(retained, retained.logs)


async def _purge_copies(connection: Connection, archive: Archive | None, tree: str) -> list[str]:
    """Purge `archive` and each other directory that this process can reach. Describe the copies that remain."""
    catalog, local_id = await read_catalog(connection, tree), archive.read_id() if archive else ""
    other_ids = [key for key, has_deleted_text in catalog.copies.items() if has_deleted_text and key != local_id]
    reachable, remaining = [archive] if archive and archive.directory.exists() else [], []
    locations = await read_locations(connection) if other_ids else {}
    for directory_id, location in ((key, locations[key]) for key in other_ids if key in locations):
        other = Archive(Path(location.path))
        # If Redis was cloned together with `archive`, the original directory belongs to another server.
        may_be_original = archive and archive.is_copy() and other.read_original_id() == archive.read_original_id()
        if other.read_id() == directory_id and not may_be_original:
            reachable.append(other)
        else:
            remaining.append(f"{location.describe_file(tree)} (directory {directory_id})")
    for target in reachable:
        try:
            async with target.hold_lock():
                await purge_file(connection, target, tree)
        except BadInput as error:
            remaining.append(f"{target.get_path(tree)} ({error})")
    return remaining


async def _try_purge(connection: Connection, archive: Archive, tree: str, catalog: Catalog) -> bool:
    """Purge the file of `tree`. Return False if its catalog no longer equals `catalog`."""
    archive.remove_leftovers(tree)
    version, old = "", None
    try:
        version, old = archive.read_file(tree)
    except DamagedFile:
        if is_file_needed(archive, tree, catalog):
            raise
    retained = _select_retained(old, version, catalog) if old else Tree(tree)
    if not retained.logs:
        archive.remove(tree)
    elif old and needs_purge(old, version, catalog):
        if version in (catalog.versions or ()):
            transaction = Transaction(tree, catalog, catalog.add_version(compute_version(retained)))
            if not await transaction.commit(connection):
                return False
            catalog = transaction.catalog
        archive.write([retained])
    else:
        archive.index.reindex([tree])  # a crash may have occurred after the file was written and before it was indexed
    if (directory_id := archive.read_id()) not in catalog.copies:
        return True
    copies = {key: has_deleted_text for key, has_deleted_text in catalog.copies.items() if key != directory_id}
    copies |= {directory_id: False} if retained.logs else {}
    return await Transaction(tree, catalog, replace(catalog, copies=copies)).commit(connection)


def is_file_needed(archive: Archive, tree: str, catalog: Catalog) -> bool:
    """Return True if the unreadable file of `tree` may be the only copy of an episode that was not deleted."""
    is_local = catalog.versions is None or catalog.directory == archive.read_id()
    return is_local and bool(list_archived(archive, tree, catalog))
