"""Finds copies of episodes in other trees. Version 0.1.0 imported one, under a random id, for each `fork FILE`."""

from collections import defaultdict
from contextlib import suppress
from itertools import batched
from typing import Any

import msgspec
from msgspec import Struct

from fabula.bus.errors import BadInput
from fabula.bus.log.events import Event, Forked
from fabula.bus.storage.keys import BY_ID, Keys, get_tree_id
from fabula.bus.storage.store import Store
from fabula.bus.storage.streams import RECORD_CODEC

_SUMMARIES_PER_BATCH = 5_000
_COMPARED_EVENT_COUNT = 8  # episodes that begin in the same millisecond can have equal `start` events


class _Origin(Struct):
    """The fields of a Summary that select candidates. Decoding only these is much faster."""

    created: float = 0
    parent: str | None = None


_decode_origin = msgspec.json.Decoder(_Origin).decode


async def find_copies(store: Store, tree: str) -> dict[str, list[str]]:
    """Return, for members of `tree`, the episodes of other trees whose logs have the member's first events.

    Timestamps are compared too. A log that cannot be read here is skipped.
    """
    members = defaultdict(list)
    for episode, summary in (await store.read_summaries(list(await store.read_members(tree)))).items():
        members[summary.created].append(episode)
    copies = defaultdict(list)
    for candidate, origin in (await _read_origins(store)).items():
        if get_tree_id(candidate) != tree and (origin.created in members or get_tree_id(origin.parent or "") == tree):
            for copied in await _read_first_events(store, candidate):
                for member in members.get(copied[0].at, ()):
                    if (segments := await _read_first_events(store, member)) and _is_same_log(segments[-1], copied):
                        copies[member].append(candidate)
    return copies


def _is_same_log(first: list[Event[Any]], second: list[Event[Any]]) -> bool:
    """Compare the events that both logs have. Either may lack some, because a fork inherits only part of a log."""
    by_id = {event.id: event for event in first}
    return first[0] == second[0] and all(by_id.get(event.id, event) == event for event in second)


async def _read_origins(store: Store) -> dict[str, _Origin]:
    summaries = store.archive.index.read_encoded_summaries() if store.archive else {}
    (ids,) = await store.connection.call(("ZRANGEBYLEX", BY_ID, "-", "+"))
    for episodes in batched(map(bytes.decode, ids), _SUMMARIES_PER_BATCH, strict=False):
        replies = await store.connection.call(*(("HGET", Keys.for_episode(name).head, "summary") for name in episodes))
        summaries |= {episode: reply for episode, reply in zip(episodes, replies, strict=True) if reply}
    origins = {}
    for episode, summary in summaries.items():
        with suppress(msgspec.DecodeError):  # an unrelated damaged summary must not block a deletion
            origins[episode] = _decode_origin(summary)
    return origins


async def _read_first_events(store: Store, episode: str) -> list[list[Event[Any]]]:
    """Return the first events of each ancestor that was imported in the log of `episode`, and then its own."""
    segments: list[list[Event[Any]]] = []
    with suppress(BadInput, msgspec.DecodeError):
        for event in map(RECORD_CODEC.decode, await store.read_lines(episode, count=1)):
            if not segments or isinstance(event.body, Forked):
                segments.append([])
            segments[-1].append(event)
    return [segment[:_COMPARED_EVENT_COUNT] for segment in segments]
