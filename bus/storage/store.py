"""Creates, finds and reads the episodes in one Redis server and its archive."""

import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from itertools import batched
from typing import Any

import msgspec

from fabula.bus.errors import BadInput, ParentMissing
from fabula.bus.log.codec import Codec
from fabula.bus.log.events import Event, Forked
from fabula.bus.log.history import History
from fabula.bus.log.summary import Summary
from fabula.bus.storage.appender import Appender
from fabula.bus.storage.archive.catalog import decode_catalog, explain_unavailable, read_catalog
from fabula.bus.storage.archive.directory import Archive
from fabula.bus.storage.archive.reader import partition_rows, read_commits
from fabula.bus.storage.archive.restoration import restore_tree
from fabula.bus.storage.archive.tree_file import DamagedFile
from fabula.bus.storage.connection import Command, Connection, build_script_call, decode_hash
from fabula.bus.storage.episode_names import EpisodeName, get_episode_name
from fabula.bus.storage.head import Head, build_head_read, parse_head
from fabula.bus.storage.journal import Journal
from fabula.bus.storage.keys import BY_ID, BY_TIME, Keys, get_catalog_key, get_tree_id, is_episode_id
from fabula.bus.storage.lease import LEASE_S, generate_token
from fabula.bus.storage.streams import DamagedLog, describe_gap, number_commits, parse_entries, split_lines
from fabula.bus.storage.subscriptions import Subscriptions

_PAGE_SIZE = 1_000
_PREFIX_BATCH_SIZE = 5
_READ_ATTEMPTS = 4  # a tree can move between Redis and the archive in the middle of a read


class Store:
    """Redis is authoritative. Only episodes that it lacks are read from the archive, and only from current files.

    A non-empty `unsafe_reason` describes why the server cannot be trusted with writes, and makes `create` fail.
    """

    def __init__(
        self, connection: Connection, lease_s: float = LEASE_S, archive: Archive | None = None, unsafe_reason: str = ""
    ) -> None:
        self.connection, self.archive, self.unsafe_reason = connection, archive, unsafe_reason
        self.lease_s, self.lease_ms = lease_s, int(lease_s * 1000)
        self.appender, self.subscriptions = Appender(connection, lease_s), Subscriptions(connection)

    async def close(self) -> None:
        await self.subscriptions.close()
        await self.appender.close()
        await self.connection.close()

    def require_safe(self) -> None:
        if self.unsafe_reason:
            raise BadInput(self.unsafe_reason)

    async def create(
        self, episode: str, history: History, paragraphs: Mapping[str, str] | None = None, origin: str = ""
    ) -> Journal:
        """Store the events that `history` does not inherit as a new log, atomically, and hold its lease.

        `origin` is an episode of the same tree of which this is another version. Deleting it also deletes this one.
        """
        self.require_safe()
        inherited, events = history.events[: history.inherited_count], history.events[history.inherited_count :]
        forked = events[0].body if isinstance(events[0].body, Forked) else None
        index_writes: list[Command] = [("ZADD", BY_ID, 0, episode)]
        if not (forked and forked.is_sample):
            index_writes.append(("ZADD", BY_TIME, time.time(), episode))
        parent = forked.parent if forked else origin
        await self.restore_from_archive(episode)
        await self.appender.run(*index_writes)  # before the log, so that no episode is missing from the indexes
        while True:
            journal = Journal(self.appender, episode, generate_token(), inherited, stored_length=0)
            journal.add_operation("member", episode, parent)
            journal.append(events, paragraphs)
            try:
                await journal.wait_until_durable()
            except BaseException as error:
                await self.appender.detach(journal)
                if not isinstance(error, ParentMissing):
                    raise
                if not await self.restore_from_archive(parent):
                    raise self._build_not_found_error(parent) from None
            else:
                return journal

    async def restore_from_archive(self, episode: str) -> bool:
        """Move the tree of `episode` to Redis, so that it is writable. Return False if `episode` is not stored.

        Raise BadInput if the episode is archived, and its current file is not in this archive directory.
        """
        keys, tree, archive = Keys.for_episode(episode), get_tree_id(episode), self.archive
        for _ in range(_READ_ATTEMPTS):
            lookup = build_script_call("locate", [get_catalog_key(tree), keys.members, keys.head], episode)
            is_in_redis, encoded_catalog = await self.appender.run(lookup)
            catalog = decode_catalog(encoded_catalog)
            if not (archive and catalog.versions != [] and archive.has_file(tree)):
                if is_in_redis or episode not in catalog.archived:
                    return bool(is_in_redis)
                continue
            try:
                async with archive.hold_lock():
                    if await restore_tree(self.connection, archive, tree) or is_in_redis:
                        return True
            except DamagedFile:
                if is_in_redis:
                    return True
                raise
        if episode in catalog.archived:
            raise await explain_unavailable(self.connection, archive, tree, catalog)
        return False

    async def resolve(self, name: EpisodeName) -> str:
        return (await self.find(name))[0]

    async def find(self, name: EpisodeName) -> tuple[str, Summary]:
        """Return the id and summary of the episode for `name`, which is an id, a unique prefix, or `last`."""
        prefix = (name := get_episode_name(name)).strip().lower()
        if prefix == "last":
            matches = await self.list_summaries(limit=1)
        else:
            matches = await self.find_ids(prefix) if prefix else {}
        if not matches:
            if is_episode_id(prefix):
                await read_commits(self.connection, self.archive, prefix)  # raises if its file is the cause
                if prefix in (await read_catalog(self.connection, prefix)).deletions:
                    raise BadInput(f"there is no episode {name!r}; it was deleted")
            raise self._build_not_found_error(name)
        if len(matches) > 1:
            raise BadInput(f"{name!r} could be {' or '.join(matches)}; give more of the id")
        return matches.popitem()

    async def find_ids(self, prefix: str) -> dict[str, Summary]:
        """Return the summaries of episodes whose ids start with `prefix`. The search stops once it is ambiguous."""
        if is_episode_id(prefix):
            return await self.read_summaries([prefix])
        start = b"[" + prefix.encode(errors="replace")
        (ids,) = await self.connection.call(("ZRANGEBYLEX", BY_ID, start, start + b"\xff", "LIMIT", 0, _PAGE_SIZE))
        archived = self.archive.index.find_ids(start[1:].decode()) if self.archive else []
        matches: dict[str, Summary] = {}
        for page in batched([*map(bytes.decode, ids), *archived], _PREFIX_BATCH_SIZE, strict=False):
            matches |= await self.read_summaries(page)
            if len(matches) > 1:
                break
        return matches

    async def list_summaries(self, limit: int | None = None) -> dict[str, Summary]:
        """Return up to `limit` summaries by episode id, newest first."""
        arrivals: dict[str, float] = {}
        result: dict[str, Summary] = {}
        while limit is None or len(result) < limit:
            start, count = len(arrivals), _PAGE_SIZE if limit is None else min(_PAGE_SIZE, limit - len(result))
            (scores,) = await self.connection.call(("ZREVRANGE", BY_TIME, start, start + count - 1, "WITHSCORES"))
            page = {episode: float(score) for episode, score in decode_hash(scores).items()}
            if not page.keys() - arrivals.keys():
                break
            arrivals |= page
            result |= await self.read_summaries(list(page))
        offset = archived_count = 0
        while self.archive and (limit is None or archived_count < limit):
            if not (page := self.archive.index.list_newest(offset, min(_PAGE_SIZE, limit or _PAGE_SIZE))):
                break
            summaries = await self.read_summaries([episode for episode in page if episode not in result])
            offset, archived_count = offset + len(page), archived_count + len(summaries)
            arrivals, result = page | arrivals, result | summaries
        return {episode: result[episode] for episode in sorted(result, key=arrivals.__getitem__, reverse=True)[:limit]}

    async def read_head(self, episode: str) -> Head | None:
        """Read the head with the appender's next batch. Return None if `episode` is not in Redis."""
        return parse_head(await self.appender.run(build_head_read(episode)))

    async def read_heads(self, episodes: Sequence[str]) -> dict[str, Head]:
        """Return the heads of those `episodes` that are in Redis."""
        replies = await self.connection.call(*map(build_head_read, episodes))
        heads = zip(episodes, map(parse_head, replies), strict=True)
        return {episode: head for episode, head in heads if head}

    async def read_summaries(self, episodes: Sequence[str]) -> dict[str, Summary]:
        """Return the summaries of those `episodes` that are in Redis or the archive."""
        summaries: dict[str, Summary] = {}
        for _ in range(_READ_ATTEMPTS):
            summaries |= {episode: head.summary for episode, head in (await self.read_heads(episodes)).items()}
            if not (self.archive and (missing := [episode for episode in episodes if episode not in summaries])):
                break
            rows = self.archive.index.get_rows(set(map(get_tree_id, missing)), missing)
            trusted, rejected = await partition_rows(self.connection, self.archive, rows)
            summaries |= {row.episode: row.summary for row in trusted}
            if not (episodes := [row.episode for row in rejected]):
                break
        return summaries

    async def read_members(self, episode: str) -> dict[str, str]:
        """Map each episode in the tree of `episode` to the parent whose log it needs, or to an empty string."""
        members = decode_hash((await self.connection.call(("HGETALL", Keys.for_episode(episode).members)))[0])
        rows = self.archive.index.get_rows([get_tree_id(episode)]) if self.archive else []
        archived = await self.read_summaries([row.episode for row in rows if row.episode not in members])
        return {row.episode: row.parent for row in rows if row.episode in archived} | members

    async def read_lines(self, episode: str, after: int = 0, count: int | None = None) -> list[bytes]:
        """Return the encoded events of up to `count` commits, from the first that ends past position `after`.

        Raise BadInput if any of them is missing, or is in an unavailable archive file.
        """
        for _ in range(_READ_ATTEMPTS - 1):
            with suppress(BadInput):
                if (lines := await self._try_read_lines(episode, after, count)) is not None:
                    return lines
        return await self._try_read_lines(episode, after, count) or []

    async def _try_read_lines(self, episode: str, after: int, count: int | None) -> list[bytes] | None:
        """Return None if the episode is neither in Redis nor archived."""
        keys, limit = Keys.for_episode(episode), ("COUNT", count) if count else ()
        length, entries = await self.connection.call(
            ("HGET", keys.head, "length"), ("XRANGE", keys.log, f"{after + 1}-0", "+", *limit)
        )
        if length or entries:
            commits = parse_entries(entries)
            if gap := describe_gap(commits, after, 0 if len(commits) == count else int(length or 0)):
                raise DamagedLog(episode, gap)
            return split_lines(commits.values())
        if not (archived := number_commits(await read_commits(self.connection, self.archive, episode))):
            return None
        return split_lines([commit for end, commit in archived.items() if end > after][:count])

    async def read_page(self, episode: str, before: int | None, count: int) -> tuple[int, list[bytes]]:
        """Return the start position and up to `count` encoded events that end at `before`, or at the log's end."""
        log_key, end = Keys.for_episode(episode).log, f"{before}-0" if before else "+"
        # The commit that spans `before` also holds events of the page.
        earlier, later = await self.connection.call(
            ("XREVRANGE", log_key, end, "-", "COUNT", count),
            ("XRANGE", log_key, f"({end}" if before else "+", "+", "COUNT", 1),
        )
        commits = parse_entries([*reversed(earlier), *later])
        lines = split_lines(commits.values())
        start = max(commits, default=0) - len(lines)
        if not commits or describe_gap(commits, start if len(earlier) == count else 0, 0):
            start, lines = 0, await self.read_lines(episode)
        preceding = lines[: before - start if before else None]
        return start + max(len(preceding) - count, 0), preceding[-count:]

    async def read_events(self, episode: str, codec: Codec, length: int | None = None) -> list[Event[Any]]:
        """Return the first `length` events of the episode's log, without those that it inherits."""
        if not (lines := await self.read_lines(episode)):
            raise self._build_not_found_error(episode)
        if length and len(lines) < length:
            raise DamagedLog(episode, f"it has {len(lines)} events, and a fork of it needs {length}")
        try:
            return [codec.decode(line) for line in lines[:length]]
        except msgspec.DecodeError as error:
            raise BadInput(f"episode {episode} does not match the current message classes: {error}") from None

    async def read_history(self, episode: str, codec: Codec, length: int | None = None) -> History:
        """Return the history of `episode`, including the events that it inherits."""
        lineage = [await self.read_events(episode, codec, length)]
        while isinstance(first_body := lineage[-1][0].body, Forked):
            lineage.append(await self.read_events(first_body.parent, codec, first_body.length))
        history = History(lineage.pop())
        while lineage:
            history = history.build_fork(lineage.pop())
        return history

    async def read_paragraphs(self, episode: str, digests: Iterable[str]) -> dict[str, str]:
        if not (keys := sorted(digests)):
            return {}
        (texts,) = await self.connection.call(("HMGET", Keys.for_episode(episode).texts, *keys))
        paragraphs = {key: text.decode() for key, text in zip(keys, texts, strict=True) if text is not None}
        if self.archive and len(paragraphs) < len(keys):
            # The file's version does not matter, because a trusted log refers to each text by its digest.
            with self.archive.open_file(episode) as file:
                archived = file.read_texts() if file else {}
            paragraphs |= {key: archived[key] for key in keys if key in archived}
        return paragraphs

    def _build_not_found_error(self, name: str) -> BadInput:
        hint = "`fabula ls` lists them and `fabula run` makes one"
        if self.archive and self.archive.hint:
            hint += f"; {self.archive.hint}, which FABULA_ARCHIVE can name"
        if self.archive and (damaged := self.archive.index.list_damaged_files()):
            hint += f"; it may be in {damaged[0]}, which is damaged (`fabula check` lists such files)"
        return BadInput(f"there is no episode {name!r}; {hint}")
