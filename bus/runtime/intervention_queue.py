"""Interventions for a live episode. They are queued in Redis, in batches, until the episode's owner logs them."""

import secrets
from collections.abc import Sequence
from typing import Any

import msgspec
from msgspec.structs import replace

from fabula.bus.errors import BadInput
from fabula.bus.log.event_ids import EventFactory
from fabula.bus.log.events import BUS, Event, Intervened, Recast
from fabula.bus.log.history import History
from fabula.bus.runtime.cast import Cast, MakeCast
from fabula.bus.storage.keys import Keys
from fabula.bus.storage.store import Store

NEXT_TURN = -1
MAX_PENDING_BATCHES = 100


async def enqueue_batch(store: Store, episode: str, interventions: Sequence[Intervened]) -> str:
    """Queue `interventions`, which are applied or refused together, and return the id of the batch."""
    batch_id, queue_key = secrets.token_hex(6), Keys.for_episode(episode).interventions
    await store.restore_from_archive(episode)
    if await store.appender.run(("LLEN", queue_key)) >= MAX_PENDING_BATCHES:
        raise BadInput(f"{MAX_PENDING_BATCHES} interventions are waiting for episode {episode} already; resume it")
    batch = [replace(intervention, letter=batch_id) for intervention in interventions]
    await store.appender.run(("RPUSH", queue_key, msgspec.json.encode(batch)))
    return batch_id


async def read_batches(store: Store, episode: str) -> list[bytes]:
    return list(await store.appender.run(("LRANGE", Keys.for_episode(episode).interventions, 0, -1)))


async def remove_batches(store: Store, episode: str, batches: Sequence[bytes]) -> None:
    if batches:
        await store.appender.run(*(("LREM", Keys.for_episode(episode).interventions, 0, batch) for batch in batches))


async def apply_batches(
    history: History, batches: Sequence[bytes], turn: int, make_cast: MakeCast
) -> tuple[Cast, list[Event[Any]]]:
    """Return the cast for `turn`, which is about to open, and the `intervened` and `recast` events to log."""
    factory, events = EventFactory(history.events), list[Event[Any]]()
    logged_ids = {event.body.letter for event in history.events if isinstance(event.body, Intervened)}
    for encoded_batch in batches:
        batch = msgspec.json.decode(encoded_batch, type=list[Intervened])
        if batch[0].letter in logged_ids:
            continue
        logged_ids.add(batch[0].letter)
        batch = [replace(body, turn=turn) if body.turn == NEXT_TURN else body for body in batch]
        new_events: list[Event[Any]] = [factory.create_event(body, BUS, turn) for body in batch]
        if reason := await _find_refusal(history.with_events(events + new_events), batch, turn, make_cast):
            new_events = [replace(event, body=replace(event.body, refused=reason)) for event in new_events]
        events += new_events
    events.append(factory.create_event(Recast(turn), BUS, turn))
    return await make_cast(history.with_events(events).get_start()), events


async def _find_refusal(history: History, batch: Sequence[Intervened], turn: int, make_cast: MakeCast) -> str:
    """Return why `batch` cannot be applied, or "". An invalid intervention must not stop the episode."""
    turns = [intervention.turn for intervention in batch]
    if past_turns := [batch_turn for batch_turn in turns if batch_turn < turn]:
        return f"turn {past_turns[0]} had already begun"
    try:
        await make_cast(history.get_start(max(turns)))
    except BadInput as error:
        return str(error)
    return ""
