"""Loads the stored recordings of an episode's code, which attribution and fixes compare it with."""

from collections import Counter
from collections.abc import Callable
from contextlib import suppress

from fabula.bus.errors import BadInput
from fabula.bus.storage.export_file import ExportedLog
from fabula.engine.episode_filter import Filter, find_summaries
from fabula.engine.logs import load_stored_log
from fabula.engine.runtime import Runtime
from fabula.engine.tags import EXPERIMENT_TAG

_MAX_SUMMARIES, _MAX_LOADED_LOGS, _MAX_RELATED_LOGS = 500, 200, 20


async def load_related_logs(
    runtime: Runtime, log: ExportedLog, identify_code: Callable[[ExportedLog], object], *, prefers_same_task: bool
) -> list[ExportedLog]:
    """Return the recent recordings, and runs of the same experiment, for which `identify_code` is as for `log`.

    Those with the task of `log` come first if `prefers_same_task`, and otherwise those with a new task do.
    """
    own_summary = (await runtime.store.read_summaries([log.episode]))[log.episode]
    own_title, recent = own_summary.headline.get("title"), await runtime.store.list_summaries(_MAX_SUMMARIES)
    summaries = {key: item for key, item in recent.items() if not (item.parent or EXPERIMENT_TAG in item.tags)}
    if experiment := own_summary.tags.get(EXPERIMENT_TAG):
        summaries = await find_summaries(runtime.store, Filter(experiment=str(experiment))) | summaries
    title_counts, ranks = Counter([own_title]), dict[str, int]()
    for episode, summary in summaries.items():
        if summary.has_outcome and summary.cast == log.history.start.cast and episode != log.episode:
            title = summary.headline.get("title")
            ranks[episode] = title != own_title if prefers_same_task else title_counts[title]
            title_counts[title] += 1
    logs, identity = list[ExportedLog](), identify_code(log)
    for episode in sorted(ranks, key=ranks.__getitem__)[:_MAX_LOADED_LOGS]:
        with suppress(BadInput):  # it is damaged, or has just been deleted
            other = await load_stored_log(runtime, episode)
            logs += [other] if identify_code(other) == identity else []
        if len(logs) == _MAX_RELATED_LOGS:
            break
    return logs
