"""Deletes episodes and the text that only they use. An episode is never deleted without its forks.

One transaction removes them from Redis and records the deletion in the tree's catalog, which hides every archived copy.
The deletion is added to PENDING_DELETIONS before that, so any later process can finish the other steps.
"""

from collections.abc import Collection, Iterator
from contextlib import suppress

from msgspec import Struct
from msgspec.structs import replace

from fabula.bus.errors import BadInput
from fabula.bus.storage import lease
from fabula.bus.storage.archive.catalog import Catalog, build_forced_write, read_catalog, read_catalogs
from fabula.bus.storage.archive.lineage import find_dependents, get_sources, select_members
from fabula.bus.storage.archive.purge import purge_deleted, read_deletions
from fabula.bus.storage.archive.restoration import list_archived, read_trusted
from fabula.bus.storage.archive.snapshot import Snapshot, take_snapshot
from fabula.bus.storage.archive.tree_file import DamagedFile, Tree
from fabula.bus.storage.connection import Command
from fabula.bus.storage.episode_names import EpisodeName, get_episode_name
from fabula.bus.storage.keys import BY_ID, BY_TIME, PENDING_DELETIONS, PENDING_PURGES, Keys, get_tree_id, is_episode_id
from fabula.bus.storage.store import Store


class Cleanup(Struct, frozen=True):
    """`entries` of PENDING_DELETIONS name the deleted `episodes`.

    `copies` describes, by tree, the archive files that may still hold deleted text.
    """

    entries: list[bytes]
    episodes: set[str]
    copies: dict[str, list[str]]


async def delete_episode(store: Store, episode: str, *, with_forks: bool = False) -> list[str]:
    """Commit and finish a deletion. Return the ids of the deleted episodes, `episode` first."""
    deleted = await commit_deletion(store, episode, with_forks=with_forks)
    await mark_finished(store, await clean_up_deletions(store))
    return deleted


async def resolve_target(store: Store, name: EpisodeName) -> str:
    """Like `Store.resolve`, but also accept an episode that is unreadable here, or whose deletion is unfinished."""
    try:
        return await store.resolve(name)
    except BadInput:
        prefix = get_episode_name(name).strip().lower()
        if is_episode_id(prefix):
            catalog = await read_catalog(store.connection, prefix)
            archived = list_archived(store.archive, get_tree_id(prefix), catalog) if store.archive else {}
            if prefix in archived or prefix in await store.read_members(prefix):
                return prefix
        unfinished = set[str]()
        for key in (PENDING_DELETIONS, PENDING_PURGES):
            unfinished.update((await read_deletions(store.connection, key)).values())
        matches = [episode for episode in unfinished if episode.startswith(prefix)]
        if prefix and len(matches) == 1 and not await store.find_ids(prefix):
            return matches[0]
        raise


async def commit_deletion(store: Store, episode: str, *, with_forks: bool = False) -> list[str]:
    """Make `episode` unreadable everywhere. Return its id and those of its forks, or [] if it is not stored."""
    tree = get_tree_id(episode)
    while True:
        snapshot = await take_snapshot(store.connection, tree)
        catalog, sources = await _read_lineage(store, snapshot)
        if episode not in sources:
            return []
        targets = find_dependents([episode], sources)
        if len(targets) > 1 and not with_forks:
            raise BadInput(
                f"episode {episode} has forks that hold its text ({len(targets) - 1}, with any samples of effects); "
                "give `with_forks=True` to delete them too, after exporting any that you want to keep"
            )
        if await _release_lease(store, snapshot):
            continue
        counts = {name: catalog.deletions.get(name, 0) + 1 for name in targets}
        archived = {name: member for name, member in catalog.archived.items() if name not in counts}
        catalog = replace(catalog.add_deletions(counts), archived=archived, copies=dict.fromkeys(catalog.copies, True))
        if catalog.versions and not archived:
            catalog = catalog.clear_archived()
        await store.connection.call(
            *(build_forced_write("SADD", PENDING_DELETIONS, f"{name} {count}") for name, count in counts.items())
        )
        transaction = snapshot.build_transaction(catalog, build_removals(snapshot.tree, counts), idle=False)
        if await transaction.commit(store.connection):
            return targets


async def clean_up_deletions(store: Store) -> Cleanup:
    """Remove the index entries and archived copies of every committed deletion, whichever process began it."""
    pending = await read_deletions(store.connection, PENDING_DELETIONS)
    if episodes := await find_deleted(store, list(pending.values())):
        await store.connection.call(("ZREM", BY_TIME, *episodes), ("ZREM", BY_ID, *episodes))
    return Cleanup(list(pending), episodes, await purge_deleted(store.connection, store.archive))


async def mark_finished(store: Store, cleanup: Cleanup) -> None:
    if cleanup.entries:
        await store.connection.call(("SREM", PENDING_DELETIONS, *cleanup.entries))


async def find_deleted(store: Store, episodes: Collection[str]) -> set[str]:
    """Return those of `episodes` that were deleted, and have not been stored again since."""
    stored = await store.read_heads(list(episodes))
    catalogs = await read_catalogs(store.connection, set(map(get_tree_id, episodes)))
    deleted = {name for catalog in catalogs.values() for name in catalog.deletions if name not in catalog.archived}
    return deleted.intersection(episodes) - stored.keys()


def build_removals(tree: Tree, episodes: Collection[str]) -> Iterator[Command]:
    """Yield the writes that remove `episodes` from Redis, and every text and call that no other member uses."""
    keys, retained = Keys.for_episode(tree.name), select_members(tree, tree.logs.keys() - set(episodes))
    yield from (("DEL", key) for episode in episodes for key in Keys.for_episode(episode)[:3])
    if not retained.logs:
        yield from (("DEL", key) for key in (keys.texts, keys.calls, keys.members))
        return
    yield from (("HDEL", keys.members, episode) for episode in episodes)
    yield from (("HDEL", keys.texts, digest) for digest in tree.texts.keys() - retained.texts.keys())
    yield from (("HDEL", keys.calls, key) for key in tree.contents.calls.keys() - retained.contents.calls.keys())


async def _read_lineage(store: Store, snapshot: Snapshot) -> tuple[Catalog, dict[str, list[str]]]:
    """Return the catalog and the sources of every member. A file that the catalog does not describe is read too."""
    catalog, tree, archive = snapshot.catalog, snapshot.tree.name, store.archive
    sources = {episode: member.sources for episode, member in catalog.archived.items()}
    if archive and catalog.versions is None:
        sources = list_archived(archive, tree, catalog)
        with suppress(DamagedFile):
            if archived := read_trusted(archive, tree, catalog):
                catalog, sources = catalog.add_deletions(archived.contents.deletions), get_sources(archived)
    return catalog, sources | get_sources(snapshot.tree)


async def _release_lease(store: Store, snapshot: Snapshot) -> bool:
    """Claim and release one lease in the tree. Return whether one was held. Raise BadInput if its holder is alive."""
    for name, head in snapshot.heads.items():
        if head.job and head.summary.status != "completed":
            raise BadInput(f"episode {name} is running on a fleet; run `fabula pause {name}` first")
        if head.job or head.holder:
            await store.appender.release(name, await lease.claim(store, name))
            return True
    return False
