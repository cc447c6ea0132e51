"""Finds the episodes, in Redis and the archive, whose summaries satisfy a query.

There is no secondary index to keep consistent. A search scans the stored summaries, which is several times cheaper than
reading heads and validating archive rows, and does those only for the candidates.
"""

import asyncio
import logging
from collections.abc import Callable, Collection, Sequence
from itertools import batched
from typing import NamedTuple

from fabula.bus.errors import BadInput
from fabula.bus.log.summary import Summary
from fabula.bus.storage.head import decode_summary
from fabula.bus.storage.keys import BY_ID, BY_TIME, Keys
from fabula.bus.storage.store import Store
from fabula.bus.storage.streams import RECORD_CODEC

type Predicates = Sequence[Callable[[Summary], bool]]

_SCAN_PAGE_SIZE, _CANDIDATE_PAGE_SIZE = 1_000, 100
_SLOW_LOG_COUNT = 1_000
_logger = logging.getLogger("fabula")


class Query(NamedTuple):
    """Predicates that must all hold, grouped by the fields that a stored summary may lack or have out of date."""

    on_stored_fields: Predicates
    on_status: Predicates
    on_models: Predicates
    includes_samples: bool = False

    def matches(self, summary: Summary) -> bool:
        return all(predicate(summary) for predicate in (*self.on_stored_fields, *self.on_status, *self.on_models))

    def may_match(self, stored: Summary) -> bool:
        """`parse_head` may correct any status but "completed", and an earlier release stored no `models`."""
        status_predicates = self.on_status if stored.status == "completed" else ()
        model_predicates = () if stored.models is None else self.on_models
        return all(predicate(stored) for predicate in (*self.on_stored_fields, *status_predicates, *model_predicates))


async def search_summaries(store: Store, query: Query, limit: int | None = None) -> dict[str, Summary]:
    """Return the summaries of up to `limit` episodes that satisfy `query`, by id, newest first."""
    # Redis is read first, so that a tree that is archived meanwhile is in at least one of the two.
    in_redis = await _read_arrivals(store, includes_samples=query.includes_samples)
    archived = store.archive.index.read_arrivals(includes_samples=query.includes_samples) if store.archive else {}
    arrivals = archived | in_redis
    matches: dict[str, Summary] = {}
    log_count = 0
    for page in batched(sorted(arrivals, key=arrivals.__getitem__, reverse=True), _SCAN_PAGE_SIZE, strict=False):
        stored = await _read_encoded_summaries(store, page, in_redis)
        candidates = [
            episode for episode in page if episode in stored and query.may_match(decode_summary(stored[episode]))
        ]
        for episodes in batched(candidates, _CANDIDATE_PAGE_SIZE, strict=False):
            summaries = await store.read_summaries(episodes)
            if query.on_models:
                previous_count, log_count = log_count, log_count + await _fill_in_models(store, summaries)
                if previous_count < _SLOW_LOG_COUNT <= log_count:
                    _logger.warning(
                        "The model filter reads the log of each episode that an earlier version of Fabula stored, "
                        "which is slow. Other conditions reduce the number of logs."
                    )
            matches |= {key: summaries[key] for key in episodes if key in summaries and query.matches(summaries[key])}
            if limit and len(matches) >= limit and not query.includes_samples:
                return dict(list(matches.items())[:limit])
    if query.includes_samples:  # a sample has no arrival time
        return dict(sorted(matches.items(), key=lambda item: item[1].created, reverse=True)[:limit])
    return matches


async def _read_arrivals(store: Store, *, includes_samples: bool) -> dict[str, float]:
    """Return arrival times by id. They are all 0 if samples are included."""
    (reply,) = await store.connection.call(("ZREVRANGE", BY_ID if includes_samples else BY_TIME, 0, -1, "WITHSCORES"))
    return dict(zip(map(bytes.decode, reply[::2]), map(float, reply[1::2]), strict=True))


async def _read_encoded_summaries(store: Store, episodes: Sequence[str], in_redis: Collection[str]) -> dict[str, bytes]:
    redis_ids = [episode for episode in episodes if episode in in_redis]
    replies = await store.connection.call(*(("HGET", Keys.for_episode(key).head, "summary") for key in redis_ids))
    summaries = {episode: reply for episode, reply in zip(redis_ids, replies, strict=True) if reply}
    if store.archive and (missing := [episode for episode in episodes if episode not in summaries]):
        summaries |= store.archive.index.get_encoded_summaries(missing)
    return summaries


async def _fill_in_models(store: Store, summaries: dict[str, Summary]) -> int:
    """Compute the `models` that `summaries` lack from their logs, and return how many logs were read."""

    async def read_models(episode: str) -> None:
        try:
            history = await store.read_history(episode, RECORD_CODEC)
        except BadInput as error:
            _logger.warning("The model filter omits episode %s, whose log is unreadable: %s", episode, error)
            del summaries[episode]
        else:
            summaries[episode].models = Summary.from_events(history.events).models

    return len(
        await asyncio.gather(*(read_models(key) for key, summary in summaries.items() if summary.models is None))
    )
