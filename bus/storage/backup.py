"""Reads a consistent copy of each tree for a backup, while episodes run and trees move to and from the archive."""

from msgspec import Struct
from msgspec.structs import replace

from fabula.bus.errors import BadInput
from fabula.bus.storage.archive.catalog import explain_unavailable
from fabula.bus.storage.archive.directory import Archive
from fabula.bus.storage.archive.lineage import collect_digests, find_dependents, select_members
from fabula.bus.storage.archive.merging import merge_trees
from fabula.bus.storage.archive.restoration import list_archived, read_trusted
from fabula.bus.storage.archive.snapshot import Snapshot, take_snapshot
from fabula.bus.storage.archive.tree_file import Tree
from fabula.bus.storage.connection import Connection
from fabula.bus.storage.keys import Keys
from fabula.bus.storage.streams import DamagedLog

_READ_ATTEMPTS = 4  # the file can be replaced after the catalog was read


class TreeBackup(Struct):
    """`missing` gives the cause for each episode that `tree` lacks, or has only in an earlier state."""

    tree: Tree
    is_archived: bool
    missing: dict[str, str]


async def read_for_backup(connection: Connection, archive: Archive, name: str) -> TreeBackup:
    for _ in range(_READ_ATTEMPTS):
        snapshot = await take_snapshot(connection, name)
        archived, missing = await _read_archived(connection, archive, snapshot)
        if not missing:
            break
    tree = snapshot.tree
    for episode in snapshot.damaged:
        missing[episode] = str(DamagedLog(episode, snapshot.describe_damage(episode)))
    if snapshot.damaged:
        tree = select_members(tree, tree.logs.keys() - snapshot.damaged.keys())
    tree = merge_trees(tree, archived or Tree(name), snapshot.catalog.deletions)
    if missing:
        tree = _drop_orphans(tree, missing)
    for episode, commits in tree.logs.items():
        if absent_count := len(collect_digests([commits]) - tree.texts.keys()):
            missing[episode] = f"{absent_count:,} of its prompt texts are missing; run `fabula check`"
    await _add_pending_state(connection, tree)
    return TreeBackup(tree, not snapshot.tree.logs, missing)


async def _read_archived(
    connection: Connection, archive: Archive, snapshot: Snapshot
) -> tuple[Tree | None, dict[str, str]]:
    name, catalog = snapshot.tree.name, snapshot.catalog
    needed = [episode for episode in list_archived(archive, name, catalog) if episode not in snapshot.tree.logs]
    try:
        if (archived := read_trusted(archive, name, catalog)) or not needed:
            return archived, {}
        raise await explain_unavailable(connection, archive, name, catalog)
    except BadInput as error:
        return None, dict.fromkeys(needed, str(error))


def _drop_orphans(tree: Tree, missing: dict[str, str]) -> Tree:
    """Return `tree` without the forks that need a log in `missing`, and add those forks to `missing`."""
    parents = {episode: [member.parent] for episode, member in tree.contents.members.items() if member.parent}
    orphans = [episode for episode in find_dependents(missing, parents) if episode not in missing]
    missing |= {episode: f"it needs the log of episode {parents[episode][0]}" for episode in orphans}
    return select_members(tree, tree.logs.keys() - set(orphans))


async def _add_pending_state(connection: Connection, tree: Tree) -> None:
    """Add each member's queued interventions, and mark it interrupted if active: nothing runs a restored episode."""
    members = tree.contents.members
    queues = await connection.call(*(("LRANGE", Keys.for_episode(name).interventions, 0, -1) for name in members))
    for member, queue in zip(members.values(), queues, strict=True):
        member.mail = list(map(bytes.decode, queue))
        if member.summary.status in ("running", "queued"):
            member.summary = replace(member.summary, status="interrupted")
