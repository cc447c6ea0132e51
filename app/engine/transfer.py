"""Exports episodes to JSON Lines files, and imports them."""

import asyncio
import logging
from collections.abc import Awaitable, Iterable
from itertools import batched
from pathlib import Path
from typing import BinaryIO

from fabula.agents.registry import get_codec
from fabula.bus.files import read_limited
from fabula.bus.log.events import EPILOGUE, TagsChanged
from fabula.bus.log.requests import collect_call_digests, compute_key, hash_text
from fabula.bus.storage.episode_names import EpisodeName, get_episode_name
from fabula.bus.storage.export_file import MAX_FILE_BYTES, ExportedLog, read_logs
from fabula.bus.storage.keys import derive_episode_id
from fabula.bus.storage.store import Store
from fabula.bus.storage.streams import DamagedLog
from fabula.bus.storage.tagging import change_tags
from fabula.engine.files import write_private_file
from fabula.engine.logs import LogSource, get_source_path, load_stored_log, require_single
from fabula.engine.result_list import ResultList
from fabula.engine.results import build_result
from fabula.engine.runtime import Runtime, open_for_reading, open_runtime
from fabula.engine.tags import TagValues, validate_tags
lazy from fabula.agents.importers.formats import read_external_logs

_BATCH_SIZE = 50


async def export_log(episode: EpisodeName, out: str | Path | BinaryIO, *, force: bool = False) -> None:
    """Write the log of `episode` to `out`: an open binary file, or the path of a file that only its owner can read.

    A fork's log includes its inherited events. Raise BadInput if `episode` is unknown, or `out` exists without `force`.
    """
    async with open_for_reading() as runtime:
        log = await load_stored_log(runtime, episode)
    if missing := collect_call_digests(log.history.events) - log.paragraphs.keys():
        raise DamagedLog(log.episode, f"{len(missing)} texts of its calls are missing")
    if isinstance(out, str | Path):
        write_private_file(out, log.to_lines(), force=force)
    else:
        out.writelines(log.to_lines())


async def import_log(path: str | Path, *, tags: TagValues | None = None) -> ResultList:
    """Store the episodes in `path` and return their results. If the file is invalid, raise BadInput and store none.

    An episode that is already stored, even with later events, is left unchanged. One whose id belongs to a different
    log gets a new, deterministic id. Another tool's chats become stories that can be judged, and its traces become
    program episodes; neither can be replayed. The logger "fabula" gets a warning for whatever is not kept. `tags` are
    set on every episode of the file, including those that are already stored.
    """
    change, file = TagsChanged(validate_tags(tags)), _ImportFile(Path(path))
    async with open_runtime() as runtime:
        ids = await file.store_logs(runtime.store)
        for batch in batched(dict.fromkeys(ids) if change.tags else (), _BATCH_SIZE, strict=False):
            await _run_all(change_tags(runtime.store, episode, change) for episode in batch)
        summaries = await runtime.store.read_summaries(ids)
    return ResultList(build_result(episode, summaries[episode]) for episode in ids)


async def load_parent(runtime: Runtime, episode: LogSource) -> ExportedLog:
    """Return the log of `episode` to fork. A file is imported first, because a fork's parent must be in the store."""
    if not (path := get_source_path(episode)):
        return await load_stored_log(runtime, get_episode_name(episode))
    file = _ImportFile(path)
    event_count = len(require_single(file.read_logs(), path).history.events)
    (episode_id,) = await file.store_logs(runtime.store)
    log = await load_stored_log(runtime, episode_id)
    if not file.external and any(event.role != EPILOGUE for event in log.history.events[event_count:]):
        # The stored episode has continued since the export, and the caller named the state in the file.
        length = event_count - log.history.inherited_count
        log.history = await runtime.store.read_history(episode_id, get_codec(log.history.start.cast), length)
    return log


class _ImportFile:
    def __init__(self, path: Path) -> None:
        self._path, self._data = path, read_limited(path, MAX_FILE_BYTES)
        self.external = read_external_logs(self._data, path)
        self._episodes = [log.episode for log in self.read_logs()]

    def read_logs(self) -> Iterable[ExportedLog]:
        """Parse the logs lazily on every call, because holding them all takes five times the file's size in memory."""
        return self.external.logs if self.external else read_logs(self._data, self._path, get_codec)

    async def store_logs(self, store: Store) -> list[str]:
        """Return the id under which each log is stored."""
        stored_ids, ids = set(await store.read_summaries(self._episodes)), []
        # The episodes of an export may share a tree, which must be restored once.
        new_ids = [episode for episode in dict.fromkeys(self._episodes) if episode not in stored_ids]
        for batch in batched(new_ids, _BATCH_SIZE if self.external else 1, strict=False):
            await _run_all(map(store.restore_from_archive, batch))  # an unreachable archive raises before any write
        if self.external:
            for warning in self.external.warnings:
                logging.getLogger("fabula").warning("%s", "".join(filter(str.isprintable, warning)))
            new_logs = {log.episode: log for log in self.external.logs if log.episode not in stored_ids}
            for logs in batched(new_logs.values(), _BATCH_SIZE, strict=False):
                await _run_all(_store_log(store, log.episode, log) for log in logs)
            return self._episodes
        for log in self.read_logs():
            episode, origin, is_stored = log.episode, "", log.episode in stored_ids
            while is_stored and not await _contains_log(store, episode, log):
                episode, origin = _derive_id(episode, log)
                is_stored = bool(await store.read_summaries([episode]))
            if not is_stored:
                await _store_log(store, episode, log, origin)
                stored_ids.add(episode)
            ids.append(episode)
        return ids


async def _store_log(store: Store, episode: str, log: ExportedLog, origin: str = "") -> None:
    await (await store.create(episode, log.history, log.paragraphs, origin)).close()


async def _run_all(operations: Iterable[Awaitable[object]]) -> None:
    """Run `operations` concurrently, so that they share round trips. Raise the first error once all have ended."""
    for result in await asyncio.gather(*operations, return_exceptions=True):
        if isinstance(result, BaseException):
            raise result


async def _contains_log(store: Store, episode: str, log: ExportedLog) -> bool:
    stored = await ExportedLog.load(store, episode, get_codec(log.history.start.cast))
    events = stored.history.events[: len(log.history.events)]
    return (
        events == log.history.events
        and len(events) > stored.history.inherited_count
        and all(stored.paragraphs.get(key) == log.paragraphs[key] for key in collect_call_digests(events))
    )


def _derive_id(existing_id: str, log: ExportedLog) -> tuple[str, str]:
    """Return the id and origin for `log`, which differs from the stored episode `existing_id`.

    It joins that episode's tree, so that `delete` finds it. A log with edited texts cannot, as a tree shares its texts.
    """
    content = b"".join(log.to_lines())
    if all(hash_text(text) == key for key, text in log.paragraphs.items()):
        return derive_episode_id(existing_id, content), existing_id
    return compute_key(existing_id, content)[:12], ""
