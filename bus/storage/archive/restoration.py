"""Copies a tree of episodes from a file into Redis."""

from collections.abc import Iterator, Mapping

from msgspec.structs import replace

from fabula.bus.errors import BadInput
from fabula.bus.log.codec import encode
from fabula.bus.storage.archive.catalog import Catalog, Transaction, register_directory
from fabula.bus.storage.archive.directory import Archive
from fabula.bus.storage.archive.lineage import find_dependents, select_trusted
from fabula.bus.storage.archive.merging import fill_gaps, find_additions
from fabula.bus.storage.archive.snapshot import Snapshot, take_snapshot
from fabula.bus.storage.archive.tree_file import Member, Tree
from fabula.bus.storage.connection import Command, Connection, build_script_call
from fabula.bus.storage.keys import BY_ID, BY_TIME, Keys
from fabula.bus.storage.streams import count_events, number_commits


def read_trusted(archive: Archive, tree: str, catalog: Catalog) -> Tree | None:
    """Return the archived members of `tree`, or None unless `archive` has its current file. Raises DamagedFile."""
    if catalog.versions == []:
        return None
    with archive.open_file(tree) as file:
        if not (file and catalog.accepts_version(file.version)):
            return None
        return select_trusted(file.read_tree(), file.version, catalog)


def list_archived(archive: Archive, tree: str, catalog: Catalog) -> dict[str, list[str]]:
    """Return the sources of each archived member of `tree`, as far as they are known without reading its file."""
    if catalog.versions is not None:
        return {episode: member.sources for episode, member in catalog.archived.items()}
    sources = {row.episode: [row.parent, row.summary.parent or ""] for row in archive.index.get_rows([tree])}
    if not sources and archive.has_file(tree):  # it was damaged before it was indexed
        sources = {tree: []}
    deleted = set(find_dependents(catalog.deletions, sources))
    return {episode: parents for episode, parents in sources.items() if episode not in deleted}


async def restore_tree(connection: Connection, archive: Archive, tree: str) -> bool:
    """Move the archived members of `tree` to Redis. Return False if `archive` does not have its current file.

    The file stays, as a copy from which a damaged log can be repaired. The caller holds the archive's lock.
    """
    while True:
        snapshot = await take_snapshot(connection, tree)
        if not (archived := read_trusted(archive, tree, snapshot.catalog)):
            return False
        catalog = snapshot.catalog.clear_archived().add_copy(await register_directory(connection, archive))
        additions = plan_additions(snapshot, archived)
        if await store_additions(connection, snapshot, additions, catalog.add_deletions(archived.contents.deletions)):
            return True


def plan_additions(snapshot: Snapshot, other: Tree) -> Tree:
    """Return what Redis lacks of `other`, and the damaged logs that it completes. `other` has no deleted member."""
    lengths = {episode: head.length for episode, head in snapshot.heads.items()}
    repaired, current = fill_gaps(snapshot.damaged, lengths, other), snapshot.tree
    # A log that stays damaged cannot be compared, so the other copy is added under a new id.
    logs = current.logs | {episode: [b""] for episode in snapshot.damaged} | repaired
    additions = find_additions(replace(current, logs=logs), other, snapshot.catalog.deletions)
    for episode, commits in repaired.items():
        is_head_current = lengths.get(episode) == count_events(commits)
        additions.contents.members[episode] = (current if is_head_current else other).contents.members[episode]
        additions.logs[episode] = commits
    return additions


async def store_additions(connection: Connection, snapshot: Snapshot, additions: Tree, catalog: Catalog) -> bool:
    """Write `additions` and `catalog` atomically. Return False if the tree has changed since `snapshot`."""
    for episode in additions.logs.keys() & snapshot.heads.keys():
        if snapshot.heads[episode].holder:
            raise BadInput(f"episode {episode} is running, so its log cannot be replaced; stop it, and try again")
    index_writes = list(build_index_writes(additions.contents.members))
    writes: list[Command] = []
    if additions.logs or additions.texts:
        memory_check = build_script_call("require_memory", [Keys.for_episode(additions.name).members])
        now_ms, *_ = await connection.call(memory_check, *index_writes)
        writes += _build_writes(additions, snapshot, now_ms)
    lengths = dict.fromkeys(additions.logs) | {
        episode: length for episode, length in snapshot.lengths.items() if episode in additions.logs
    }
    if not await Transaction(additions.name, snapshot.catalog, catalog, writes, lengths).commit(connection):
        return False
    await connection.call(*index_writes)  # again: the process that archived the tree may just have removed them
    return True


def build_index_writes(members: Mapping[str, Member]) -> Iterator[Command]:
    for episode, member in members.items():
        yield ("ZADD", BY_ID, 0, episode)
        if member.arrived is not None:
            yield ("ZADD", BY_TIME, "NX", member.arrived, episode)


def _build_writes(additions: Tree, snapshot: Snapshot, now_ms: int) -> Iterator[Command]:
    tree_keys = Keys.for_episode(additions.name)
    for key, fields in ((tree_keys.texts, additions.texts), (tree_keys.calls, additions.contents.calls)):
        yield from (("HSETNX", key, *pair) for pair in fields.items())
    for episode, member in additions.contents.members.items():
        keys, commits = Keys.for_episode(episode), number_commits(additions.logs[episode])
        yield ("DEL", keys.log)
        yield from (("XADD", keys.log, f"{end}-0", "events", commit) for end, commit in commits.items())
        yield ("HSET", keys.head, "length", max(commits), "summary", encode(member.summary), "touched", now_ms)
        yield ("HSET", keys.members, episode, member.parent)
        if episode not in snapshot.tree.logs:
            yield from (("RPUSH", keys.interventions, intervention) for intervention in member.mail)
