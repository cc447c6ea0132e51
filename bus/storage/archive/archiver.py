"""Moves finished trees from Redis to the archive. It needs no free memory in Redis."""

from collections.abc import AsyncIterator, Mapping, Sequence
from typing import Protocol

from msgspec import Struct
from msgspec.structs import replace

from fabula.bus.display import ShortRepr
from fabula.bus.storage.archive.catalog import Transaction, register_directory
from fabula.bus.storage.archive.directory import Archive
from fabula.bus.storage.archive.lineage import describe_members, drop_deleted, select_trusted
from fabula.bus.storage.archive.merging import merge_trees
from fabula.bus.storage.archive.purge import purge_deleted
from fabula.bus.storage.archive.restoration import build_index_writes
from fabula.bus.storage.archive.snapshot import Snapshot, take_snapshot
from fabula.bus.storage.archive.tree_file import DamagedFile, Member, Tree, compute_version
from fabula.bus.storage.connection import Command, Connection, decode_hash
from fabula.bus.storage.head import Head
from fabula.bus.storage.keys import BY_ID, BY_TIME, Keys, get_tree_id

ABANDONED_AFTER_S = 7 * 86_400
_PAGE_SIZE = 100


class _Store(Protocol):
    connection: Connection

    async def read_heads(self, episodes: Sequence[str]) -> dict[str, Head]: ...


class ArchiveResult(ShortRepr, Struct):
    """`left` counts the episodes that stay in Redis, because an episode of their tree is unfinished or too recent.

    `blocked` gives the cause for each finished tree that could not be archived.
    """

    folder: str
    episodes: int = 0
    left: int = 0
    blocked: dict[str, str] = {}


async def archive_finished_trees(
    store: _Store, archive: Archive, min_idle_s: float, episode: str | None = None
) -> ArchiveResult:
    """Archive each finished tree, or only that of `episode`, if it has not been written to for `min_idle_s`."""
    result = ArchiveResult(str(archive.directory))
    async for page in _scan_candidates(store, episode, min_idle_s, result):
        await archive_trees(store, archive, page, min_idle_s, result)
    await purge_deleted(store.connection, archive)
    return result


async def archive_trees(
    store: _Store, archive: Archive, trees: Sequence[str], min_idle_s: float, result: ArchiveResult
) -> None:
    """Archive those `trees` that are finished. Pass few at a time, since a new fork waits for the archive's lock."""
    connection = store.connection
    async with archive.hold_lock():
        planned = [plan for tree in trees if (plan := await _plan_file(store, archive, tree, min_idle_s, result))]
        if not planned:
            return
        directory_id = await register_directory(connection, archive)
        # Each copy is recorded before it exists, so that a deletion finds it even if this process is killed.
        versions = {tree.name: compute_version(tree) for _, tree in planned}
        registrations = [
            Transaction(tree.name, old.catalog, old.catalog.add_copy(directory_id).add_version(versions[tree.name]))
            for old, tree in planned
        ]
        replies = await connection.call(*map(Transaction.to_command, registrations))
        registered = [
            (replace(snapshot, catalog=registration.catalog), tree)
            for (snapshot, tree), registration, is_committed in zip(planned, registrations, replies, strict=True)
            if is_committed
        ]
        if not registered:
            return
        archive.write([tree for _, tree in registered])
        removals = [_build_removal(snapshot, tree, versions[tree.name], directory_id) for snapshot, tree in registered]
        moved: dict[str, Member] = {}
        for (snapshot, _), is_committed in zip(registered, await connection.call(*removals), strict=True):
            moved |= snapshot.tree.contents.members if is_committed else {}
        await _remove_from_indexes(store, moved)
    result.episodes += len(moved)
    result.left -= len(moved)


async def _scan_candidates(
    store: _Store, episode: str | None, min_idle_s: float, result: ArchiveResult
) -> AsyncIterator[Sequence[str]]:
    """Yield pages of candidate trees. Those whose root is unfinished are skipped, and counted in `result.left`."""
    if episode:
        yield [get_tree_id(episode)]
        return
    after, seen = b"-", set[str]()
    while ids := (await store.connection.call(("ZRANGEBYLEX", BY_ID, after, "+", "LIMIT", 0, _PAGE_SIZE)))[0]:
        after, trees = b"(" + ids[-1], sorted({get_tree_id(name.decode()) for name in ids} - seen)
        seen.update(trees)
        busy = {name for name, head in (await store.read_heads(trees)).items() if not _is_finished(head, min_idle_s)}
        result.left += sum(await store.connection.call(*(("HLEN", Keys.for_episode(name).members) for name in busy)))
        yield [name for name in trees if name not in busy]


async def _plan_file(
    store: _Store, archive: Archive, tree: str, min_idle_s: float, result: ArchiveResult
) -> tuple[Snapshot, Tree] | None:
    """Return the snapshot of a finished tree and the content of its new file, or None if it stays in Redis."""
    members = decode_hash((await store.connection.call(("HGETALL", Keys.for_episode(tree).members)))[0])
    result.left += len(members)
    heads = await store.read_heads(list(members))
    if not (members and all(_is_finished(head, min_idle_s) for head in heads.values())):
        return None
    snapshot = await take_snapshot(store.connection, tree)
    if not (snapshot.tree.logs and all(_is_finished(head, min_idle_s) for head in snapshot.heads.values())):
        return None
    result.left += len(snapshot.tree.logs) - len(members)
    if snapshot.damaged or snapshot.torn:
        result.blocked[tree] = f"the log of {min([*snapshot.damaged, *snapshot.torn])} is damaged; run `fabula check`"
        return None
    try:
        merged = _merge_with_file(archive, snapshot)
    except DamagedFile as error:
        result.blocked[tree] = str(error)
        return None
    if not merged:
        result.blocked[tree] = "part of it is in a file that this archive directory does not have; run `fabula check`"
    return (snapshot, merged) if merged else None


def _merge_with_file(archive: Archive, snapshot: Snapshot) -> Tree | None:
    """Merge the tree with the file that is about to be replaced. Return None if the current file is elsewhere."""
    catalog, current = snapshot.catalog, snapshot.tree
    try:
        version, old = archive.read_file(current.name)
    except DamagedFile:
        if catalog.versions != []:
            raise
        archive.quarantine(current.name)
        return current
    if catalog.archived and not catalog.accepts_version(version):
        return None
    if not old:
        return current
    old = select_trusted(old, version, catalog) if catalog.archived else drop_deleted(old, catalog)
    return merge_trees(current, old, catalog.deletions)


def _is_finished(head: Head, min_idle_s: float) -> bool:
    has_ended = head.summary.status in ("completed", "failed") or head.summary.is_sample
    required_idle_s = min_idle_s if has_ended else max(min_idle_s, ABANDONED_AFTER_S)
    return not head.holder and not head.job and head.idle_s >= required_idle_s


def _build_removal(snapshot: Snapshot, tree: Tree, version: str, directory_id: str) -> Command:
    tree_keys = Keys.for_episode(tree.name)
    keys = [tree_keys.texts, tree_keys.calls, tree_keys.members]
    keys += (key for episode in snapshot.tree.logs for key in Keys.for_episode(episode)[:2])
    catalog = replace(snapshot.catalog, versions=[version], directory=directory_id, archived=describe_members(tree))
    catalog, writes = catalog.add_deletions(tree.contents.deletions), [("DEL", key) for key in keys]
    return snapshot.build_transaction(catalog, writes).to_command()


async def _remove_from_indexes(store: _Store, members: Mapping[str, Member]) -> None:
    if members:
        await store.connection.call(("ZREM", BY_TIME, *members), ("ZREM", BY_ID, *members))
    # A process with another archive directory may have moved a tree back to Redis meanwhile.
    restored = await store.read_heads(list(members))
    await store.connection.call(*build_index_writes({episode: members[episode] for episode in restored}))
