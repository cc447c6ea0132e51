"""Loads a log from the store or from an export file."""

from collections.abc import Iterable
from pathlib import Path

from fabula.agents.messages import Imported
from fabula.agents.registry import get_codec
from fabula.bus.errors import BadInput
from fabula.bus.files import read_limited
from fabula.bus.log.history import History
from fabula.bus.log.summary import Summary
from fabula.bus.storage.episode_names import EpisodeName, HasEpisode, get_episode_name
from fabula.bus.storage.export_file import MAX_FILE_BYTES, ExportedLog, read_logs
from fabula.engine.runtime import Runtime, open_for_reading

LogSource = str | Path | HasEpisode


def is_imported(history: History) -> bool:
    return any(isinstance(event.body, Imported) for event in history.events)


def get_source_path(source: LogSource) -> Path | None:
    """Return the path of the export file that `source` names, or None if it names a stored episode."""
    if isinstance(source, Path):
        return source
    return Path(name) if "." in (name := get_episode_name(source)) or "/" in name else None


def require_single(logs: Iterable[ExportedLog], path: Path) -> ExportedLog:
    log = next(remaining := iter(logs))
    if others := sum(1 for _ in remaining):
        raise BadInput(f"{path} holds {1 + others} episodes; import it, then name one of them")
    return log


async def load_log(source: LogSource) -> tuple[ExportedLog, Summary]:
    if path := get_source_path(source):
        log = require_single(read_logs(read_limited(path, MAX_FILE_BYTES), path, get_codec), path)
        return log, Summary.from_events(log.history.events)
    async with open_for_reading() as runtime:
        return await _load_with_summary(runtime, get_episode_name(source))


async def load_stored_log(runtime: Runtime, episode: EpisodeName) -> ExportedLog:
    return (await _load_with_summary(runtime, episode))[0]


async def _load_with_summary(runtime: Runtime, episode: EpisodeName) -> tuple[ExportedLog, Summary]:
    episode_id, summary = await runtime.store.find(episode)
    return await ExportedLog.load(runtime.store, episode_id, get_codec(summary.cast)), summary
