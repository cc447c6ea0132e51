"""`Filter`, and the search for the stored episodes that match one."""

import logging
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from itertools import islice
from pathlib import Path
from typing import Self

from fabula.agents.validation import ensure_list, split_names
from fabula.bus.errors import BadInput
from fabula.bus.log.summary import Summary
from fabula.bus.storage.episode_names import HasEpisode, get_episode_name
from fabula.bus.storage.search import Query, search_summaries
from fabula.bus.storage.store import Store
from fabula.engine.conditions import ABSENT, TAG_PREFIX, Condition, Predicate, parse_conditions
from fabula.engine.dates import TimeValue, format_time_value
from fabula.engine.runtime import Runtime
from fabula.engine.tags import ARM_TAG, EXPERIMENT_TAG, TagValue, convert_scalar
lazy from fabula.engine.logs import get_source_path

MAX_SELECTED_EPISODES = 10_000
MAX_CONDITIONS = 100

type Names = str | Iterable[str]
type EpisodeSelection = Filter | str | Path | HasEpisode | Iterable[str | Path | HasEpisode]


class Filter:
    """Conditions on stored episodes, all of which must hold. `str` gives them as the text that `parse` reads.

    `where` is such text, or another filter. `tags` maps each key to its value, or to None if the tag must be absent.
    `status`, `model`, `kind` and `experiment` each take a name or alternatives. `score` is a number, or comparisons
    such as ">=3 <4". `since` and `until` are inclusive, and take a date, or a duration such as "7d". Raise BadInput if
    a condition is invalid.
    """

    def __init__(
        self,
        where: str | Filter | None = None,
        *,
        tags: Mapping[str, TagValue | None] | None = None,
        status: Names | None = None,
        model: Names | None = None,
        kind: Names | None = None,
        score: str | float | None = None,
        since: TimeValue | None = None,
        until: TimeValue | None = None,
        experiment: Names | None = None,
    ) -> None:
        if not isinstance(where, str | Filter | None):
            raise BadInput(f"`where=` is a {type(where).__name__}; give a Filter, or text such as 'tag.version=3'")
        conditions = [*parse_conditions(str(where or "")), *_convert_tags(tags), *_convert_score(score)]
        for field, names in {"status": status, "model": model, "kind": kind, "experiment": experiment}.items():
            conditions += [] if names is None else [_convert_names(field, names)]
        for field, value in {"since": since, "until": until}.items():
            conditions += [] if value is None else [Condition(field, "=", (format_time_value(value),))]
        if len(conditions) > MAX_CONDITIONS:
            raise BadInput(f"the filter has {len(conditions):,} conditions; the limit is {MAX_CONDITIONS}")
        self.conditions = tuple(conditions)
        self.build_query()  # validates each condition

    @classmethod
    def parse(cls, text: str) -> Self:
        """Return the filter for `text`, such as "tag.version=3 status=failed". Raise BadInput if it is blank."""
        if not (result := cls(text)).conditions:
            raise BadInput("the filter is empty; give conditions such as 'tag.version=3 status=failed'")
        return result

    def __str__(self) -> str:
        return " ".join(map(str, self.conditions))

    def __repr__(self) -> str:
        return f"Filter({str(self)!r})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Filter) and self.conditions == other.conditions

    def __hash__(self) -> int:
        return hash(self.conditions)

    def build_query(self) -> Query:
        on_stored_fields, on_status, on_models = list[Predicate](), list[Predicate](), list[Predicate]()
        for condition in self.conditions:
            predicates = {"status": on_status, "model": on_models}.get(condition.field, on_stored_fields)
            predicates.append(condition.build_predicate())
        includes_samples = any(condition.names_experiment for condition in self.conditions)
        return Query(on_stored_fields, on_status, on_models, includes_samples)


async def find_summaries(store: Store, episode_filter: Filter, limit: int | None = None) -> dict[str, Summary]:
    """Return the summaries of up to `limit` episodes that match `episode_filter`, by id, newest first."""
    if not episode_filter.conditions:
        return await store.list_summaries(limit)
    return await search_summaries(store, episode_filter.build_query(), limit)


async def select_episodes(runtime: Runtime, source: EpisodeSelection) -> list[str | Path]:
    """Return the full ids and the paths that `source` names. Those of a filter are oldest first.

    A filter selects the runs of experiments only if it names an experiment, so that repeating an experiment does not
    change its input. Raise BadInput if the result is empty, has a duplicate, or exceeds `MAX_SELECTED_EPISODES`.
    """
    if isinstance(source, Filter):
        items: list[str | Path | HasEpisode] = [*await _select_matching(runtime.store, source)]
    elif isinstance(source, Iterable) and not isinstance(source, str | HasEpisode):
        items = list(islice(source, MAX_SELECTED_EPISODES + 1))
    else:
        items = [source]
    if not items:
        raise BadInput("the list of episodes is empty; give at least one")
    if len(items) > MAX_SELECTED_EPISODES:
        raise BadInput(f"more than {MAX_SELECTED_EPISODES:,} episodes are selected, which is the limit; select fewer")
    if isinstance(source, Filter):
        return list(map(str, items))
    episodes = [await _resolve_source(runtime.store, item) for item in items]
    counts = Counter(episode.resolve() if isinstance(episode, Path) else episode for episode in episodes)
    if duplicates := [episode for episode, count in counts.items() if count > 1]:
        raise BadInput(f"episode {duplicates[0]} is given twice; give each episode once")
    return episodes


async def _select_matching(store: Store, episode_filter: Filter) -> list[str]:
    summaries = await find_summaries(store, episode_filter)
    episodes = list(reversed(summaries))
    if not episode_filter.build_query().includes_samples:
        episodes = [episode for episode in episodes if not {EXPERIMENT_TAG, ARM_TAG} <= summaries[episode].tags.keys()]
    omitted_count = len(summaries) - len(episodes)
    note = f"Runs of experiments are omitted ({omitted_count:,}); add experiment=ID to the filter to select them"
    if not episodes:
        raise BadInput(f"no episode matches the filter {str(episode_filter)!r}" + f". {note}" * bool(omitted_count))
    if omitted_count:
        logging.getLogger("fabula").warning("%s.", note)
    return episodes


async def _resolve_source(store: Store, item: str | Path | HasEpisode) -> str | Path:
    return get_source_path(item) or await store.resolve(get_episode_name(item))


def _convert_tags(tags: Mapping[str, TagValue | None] | None) -> Iterable[Condition]:
    if not isinstance(tags, Mapping | None):
        raise BadInput(f"`tags=` is a {type(tags).__name__}; give a mapping, such as {{'version': 3}}")
    for key, value in (tags or {}).items():
        scalar = convert_scalar(value)
        if not (isinstance(key, str) and key and (value is None or scalar is not None)):
            raise BadInput(f"`tags=`: {key!r} must be a string, and its value a string, a number, a boolean or None")
        text = str(scalar).lower() if isinstance(scalar, bool) else str(scalar)
        yield Condition(TAG_PREFIX + key, ABSENT) if value is None else Condition(TAG_PREFIX + key, "=", (text,))


def _convert_score(score: str | float | None) -> Iterable[Condition]:
    if score is None:
        return
    for part in re.sub(r"(?<=[<>=])\s+", "", str(score)).split() or [""]:
        yield from parse_conditions(f"score{'' if part.startswith(tuple('<>=!')) else '='}{part}")


def _convert_names(field: str, names: Names) -> Condition:
    items = ensure_list(names)
    if not (items and all(isinstance(item, str) for item in items) and all(values := split_names(items))):
        raise BadInput(f"`{field}=` is {str(names)[:80]!r}; give one or more names")
    return Condition(field, "=", tuple(values))
