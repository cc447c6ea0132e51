"""Merges another copy of a tree into the stored one. It never shortens a log or restores a deleted episode."""

from msgspec import Struct
from msgspec.structs import replace

from fabula.bus.errors import BadInput
from fabula.bus.storage.archive.catalog import Transaction, explain_unavailable, register_directory
from fabula.bus.storage.archive.directory import Archive
from fabula.bus.storage.archive.lineage import drop_deleted
from fabula.bus.storage.archive.merging import merge_trees
from fabula.bus.storage.archive.restoration import plan_additions, read_trusted, store_additions
from fabula.bus.storage.archive.snapshot import Snapshot, take_snapshot
from fabula.bus.storage.archive.tree_file import DamagedFile, Tree
from fabula.bus.storage.connection import Connection
from fabula.bus.storage.streams import compute_checksum


class CurrentFileUnavailable(BadInput):
    """The tree's current file has events that the copy lacks, and cannot be read here."""


class Recovery(Struct):
    """`written` lists the logs that were added, extended or repaired, and `deleted` those skipped as deleted."""

    written: list[str]
    deleted: list[str]
    text_count: int
    was_archived: bool


async def recover_tree(
    connection: Connection, archive: Archive, copy: Tree, *, force: bool = False, dry_run: bool = False
) -> Recovery:
    """Store what only `copy` has. Any addition moves the whole tree to Redis. The caller holds the archive's lock.

    Raise CurrentFileUnavailable unless `force` is set, in which case `copy` replaces the unavailable file.
    """
    while True:
        snapshot = await take_snapshot(connection, copy.name)
        catalog = snapshot.catalog.add_deletions(copy.contents.deletions)
        retained, is_damaged = drop_deleted(copy, catalog), False
        try:
            archived = read_trusted(archive, copy.name, catalog)
        except DamagedFile:
            archived, is_damaged = None, True
        stored = merge_trees(snapshot.tree, archived, catalog.deletions) if archived else snapshot.tree
        additions = plan_additions(replace(snapshot, tree=stored, catalog=catalog), retained)
        has_additions = bool(additions.logs or additions.texts)
        if has_additions and not (archived or force or _covers_archived(retained, snapshot)):
            raise CurrentFileUnavailable(str(await explain_unavailable(connection, archive, copy.name, catalog)))
        deleted = sorted(copy.logs.keys() - retained.logs.keys() - stored.logs.keys() - catalog.archived.keys())
        recovery = Recovery(list(additions.logs), deleted, len(additions.texts), bool(archived or catalog.archived))
        if dry_run or (not has_additions and catalog == snapshot.catalog):
            return recovery
        if not has_additions:
            is_committed = await Transaction(copy.name, snapshot.catalog, catalog).commit(connection)
        else:
            if is_damaged:
                archive.quarantine(copy.name)
            if archived:
                catalog = catalog.add_deletions(archived.contents.deletions)
                additions = plan_additions(snapshot, merge_trees(archived, retained, catalog.deletions))
            if archived or catalog.archived:
                catalog = catalog.clear_archived().add_copy(await register_directory(connection, archive))
            is_committed = await store_additions(connection, snapshot, additions, catalog)
        if is_committed:
            return recovery


def _covers_archived(copy: Tree, snapshot: Snapshot) -> bool:
    """Return True if each archived log is a prefix of the log in `copy` or in Redis."""
    return all(
        member.checksum
        in (compute_checksum(tree.logs.get(episode, []), member.length) for tree in (copy, snapshot.tree))
        for episode, member in snapshot.catalog.archived.items()
    )
