"""Checks every tree, in Redis and in one archive directory, while episodes run."""

from collections.abc import Callable
from contextlib import suppress

from fabula.bus.errors import BadInput
from fabula.bus.log.codec import Codec, encode
from fabula.bus.log.summary import Summary
from fabula.bus.storage.archive.catalog import Transaction
from fabula.bus.storage.archive.directory import Archive
from fabula.bus.storage.archive.lineage import collect_digests
from fabula.bus.storage.archive.merging import merge_trees
from fabula.bus.storage.archive.restoration import build_index_writes, read_trusted
from fabula.bus.storage.archive.snapshot import Snapshot, take_snapshot
from fabula.bus.storage.archive.tree_file import DamagedFile, Tree
from fabula.bus.storage.deletion import build_removals
from fabula.bus.storage.integrity.files import check_file
from fabula.bus.storage.integrity.logs import REPAIR_HINT, find_log_problems, find_torn_members
from fabula.bus.storage.integrity.report import IntegrityReport
from fabula.bus.storage.key_scan import list_trees
from fabula.bus.storage.keys import BY_ID, BY_TIME, Keys
from fabula.bus.storage.store import Store


class IntegrityChecker:
    """`get_codec` returns the codec for a cast. Without `repair`, only the index, which is a cache, may change."""

    def __init__(self, store: Store, archive: Archive, get_codec: Callable[[str], Codec], *, repair: bool) -> None:
        self.report = IntegrityReport()
        self._store, self._connection, self._archive = store, store.connection, archive
        self._get_codec, self._repair = get_codec, repair

    async def check_all(self) -> None:
        if not (index := self._archive.index).is_intact():
            if self._repair:
                index.discard()
            self.report.add("index", index.path, "it is damaged", repaired=self._repair)
        for tree in await list_trees(self._store):
            try:
                async with self._archive.hold_lock():
                    await check_file(self._connection, self._archive, tree, self.report, repair=self._repair)
                    await self._check_tree(tree)
            except BadInput as error:
                self.report.add("file", self._archive.get_path(tree), error)

    async def _check_tree(self, name: str) -> None:
        snapshot = await take_snapshot(self._connection, name)
        if torn := await self._check_torn_members(snapshot):
            snapshot = await take_snapshot(self._connection, name)
        if await self._check_heads(snapshot, skipped=torn):
            snapshot = await take_snapshot(self._connection, name)
        archived = None
        with suppress(DamagedFile):  # check_file has reported it
            archived = read_trusted(self._archive, name, snapshot.catalog)
        tree = merge_trees(snapshot.tree, archived or Tree(name), snapshot.catalog.deletions)
        unavailable = snapshot.catalog.archived.keys() - tree.logs.keys()
        self.report.episodes += len(tree.logs)
        self.report.elsewhere += len(unavailable) if snapshot.catalog.directory != self._archive.read_id() else 0
        for episode in snapshot.damaged:
            if episode in snapshot.heads:
                self.report.add("log", episode, f"{snapshot.describe_damage(episode)}; {REPAIR_HINT}")
        self.report.problems += find_log_problems(tree, snapshot.damaged, unavailable)
        if not snapshot.damaged:
            await self._check_unused_texts(snapshot)
        await self._check_indexes(snapshot)

    async def _check_torn_members(self, snapshot: Snapshot) -> list[str]:
        """Remove the members whose first commit was torn, with their texts, and return their ids.

        It does nothing while another log is damaged, because the texts which that log uses are not known.
        """
        torn = find_torn_members(snapshot)
        if not torn or snapshot.damaged.keys() - torn:
            return []
        transaction = snapshot.build_transaction(snapshot.catalog, build_removals(snapshot.tree, torn))
        if is_repaired := self._repair and await transaction.commit(self._connection):
            await self._connection.call(("ZREM", BY_TIME, *torn), ("ZREM", BY_ID, *torn))
        for episode in torn:
            self.report.add("torn_commit", episode, "its first commit did not finish", repaired=is_repaired)
        return torn

    async def _check_heads(self, snapshot: Snapshot, skipped: list[str]) -> bool:
        """Rebuild each head that is missing or behind its log. Return whether any was rebuilt."""
        is_changed = False
        for episode in (*snapshot.torn, *(snapshot.damaged.keys() - snapshot.heads.keys())):
            if episode in skipped or (episode in snapshot.heads and snapshot.heads[episode].holder):
                continue
            is_repaired = self._repair and await self._rebuild_head(snapshot, episode)
            self.report.add("head", episode, "its head is missing, or does not match its log", repaired=is_repaired)
            is_changed |= is_repaired
        return is_changed

    async def _rebuild_head(self, snapshot: Snapshot, episode: str) -> bool:
        try:
            history = await self._store.read_history(episode, Codec())
            history = history.decode_with(self._get_codec(history.start.cast))
        except BadInput:
            return False
        summary = encode(Summary.from_events(history.events))
        write = ("HSET", Keys.for_episode(episode).head, "length", history.stored_count, "summary", summary)
        lengths = {episode: snapshot.lengths[episode]}
        transaction = Transaction(snapshot.tree.name, snapshot.catalog, snapshot.catalog, [write], lengths)
        if is_committed := await transaction.commit(self._connection):
            snapshot.catalog = transaction.catalog
        return is_committed

    async def _check_unused_texts(self, snapshot: Snapshot) -> None:
        tree, lengths = snapshot.tree, snapshot.lengths
        if not (unused := tree.texts.keys() - collect_digests(tree.logs.values())):
            return
        # A text that is newer than the snapshot's logs only seems unused. Then the transaction does not commit.
        if self._repair:
            transaction = snapshot.build_transaction(snapshot.catalog, build_removals(tree, ()))
            is_confirmed = await transaction.commit(self._connection)
        else:
            is_confirmed = (await take_snapshot(self._connection, tree.name)).lengths == lengths
        if is_confirmed:
            self.report.add("unused_text", tree.name, f"no log uses {len(unused)} texts", repaired=self._repair)

    async def _check_indexes(self, snapshot: Snapshot) -> None:
        if not (members := {episode: snapshot.tree.contents.members[episode] for episode in snapshot.heads}):
            return
        by_id, by_time = await self._connection.call(("ZMSCORE", BY_ID, *members), ("ZMSCORE", BY_TIME, *members))
        unindexed = [
            episode
            for (episode, member), id_score, time_score in zip(members.items(), by_id, by_time, strict=True)
            if id_score is None or (time_score is None and member.arrived is not None)
        ]
        for episode in await self._store.read_heads(unindexed):  # unless it has just been archived or deleted
            if self._repair:
                await self._connection.call(*build_index_writes({episode: members[episode]}))
            self.report.add("index", episode, "it is missing from the indexes in Redis", repaired=self._repair)
