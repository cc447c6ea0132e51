"""A consistent copy of the part of a tree that is in Redis, taken without stopping its writers."""

from collections.abc import Iterable

from msgspec import Struct

from fabula.bus.log.summary import Summary
from fabula.bus.storage.archive.catalog import Catalog, Transaction, decode_catalog
from fabula.bus.storage.archive.tree_file import Contents, Member, Tree
from fabula.bus.storage.connection import Command, Connection, decode_hash
from fabula.bus.storage.head import Head, build_head_read, parse_head
from fabula.bus.storage.keys import BY_TIME, Keys, get_catalog_key
from fabula.bus.storage.streams import Commits, describe_gap, parse_entries


class Snapshot(Struct):
    """`damaged` and `tree` have the remaining commits of each log that lacks some commits, or lacks its head.

    `torn` lists the logs whose last commit failed before it updated the head. `tree` includes that commit.
    """

    catalog: Catalog
    tree: Tree
    heads: dict[str, Head] = {}
    damaged: dict[str, Commits] = {}
    torn: list[str] = []

    @property
    def lengths(self) -> dict[str, int | None]:
        return {episode: self.heads[episode].length if episode in self.heads else None for episode in self.tree.logs}

    def build_transaction(self, catalog: Catalog, writes: Iterable[Command], *, idle: bool = True) -> Transaction:
        """Return a transaction that requires the tree to be unchanged and, with `idle`, to have no lease or job."""
        lengths = self.lengths
        return Transaction(self.tree.name, self.catalog, catalog, list(writes), lengths, len(lengths), idle)

    def describe_damage(self, episode: str) -> str:
        if episode not in self.heads:
            return "its head was removed from Redis"
        return describe_gap(self.damaged[episode], 0, self.heads[episode].length)


async def take_snapshot(connection: Connection, tree: str) -> Snapshot:
    """Read the members, heads, logs and texts of `tree` in that order, and retry if its catalog has changed.

    That is consistent because logs and texts only grow, except in a Transaction, which always changes the catalog.
    """
    keys, catalog_read = Keys.for_episode(tree), ("GET", get_catalog_key(tree))
    (before,) = await connection.call(catalog_read)
    while True:
        parents = decode_hash((await connection.call(("HGETALL", keys.members)))[0])
        snapshot = await _read_members(connection, tree, decode_catalog(before), parents)
        texts, calls = await connection.call(("HGETALL", keys.texts), ("HGETALL", keys.calls))
        snapshot.tree.texts, snapshot.tree.contents.calls = decode_hash(texts), decode_hash(calls)
        (after,) = await connection.call(catalog_read)
        if after == before:
            return snapshot
        before = after


async def _read_members(connection: Connection, tree: str, catalog: Catalog, parents: dict[str, str]) -> Snapshot:
    snapshot = Snapshot(catalog, Tree(tree, Contents(deletions=catalog.deletions)))
    if not parents:
        return snapshot
    arrivals, *heads = await connection.call(("ZMSCORE", BY_TIME, *parents), *map(build_head_read, parents))
    streams = await connection.call(*(("XRANGE", Keys.for_episode(episode).log, "-", "+") for episode in parents))
    for (episode, parent), arrival, reply, entries in zip(parents.items(), arrivals, heads, streams, strict=True):
        commits, summary = parse_entries(entries), Summary()
        if head := parse_head(reply):
            snapshot.heads[episode], summary = head, head.summary
            if max(commits, default=0) > head.length:
                (length,) = await connection.call(("HGET", Keys.for_episode(episode).head, "length"))
                if int(length or 0) == head.length:
                    snapshot.torn.append(episode)
                else:  # it has grown since its summary was read
                    commits = {end: commit for end, commit in commits.items() if end <= head.length}
        if not head or describe_gap(commits, 0, head.length):
            snapshot.damaged[episode] = commits
        arrived = float(arrival) if arrival else None if summary.is_sample else summary.created
        snapshot.tree.contents.members[episode] = Member(parent, arrived, summary)
        snapshot.tree.logs[episode] = list(commits.values())
    return snapshot
