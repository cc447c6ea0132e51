"""Follows logs as they grow."""

import asyncio
import time
from collections.abc import AsyncGenerator, Callable, Mapping
from itertools import batched
from typing import Any

from fabula.bus.concurrency import wait_for_event
from fabula.bus.errors import StoreUnavailable
from fabula.bus.log.codec import Codec
from fabula.bus.log.events import Event
from fabula.bus.storage.keys import APPEND_CHANNEL, BY_ID
from fabula.bus.storage.store import Store

_POLL_INTERVAL_S = 1.0
_TICK_S = 0.1  # all tails read in one batch per tick, whatever their number and the rate of events
_MAX_POSITIONS = 100_000
_HEADS_PER_READ = 1_000
_CLOCK_MARGIN_S = 1.0
_ACTIVE_STATUSES = ("running", "queued", "waiting")
EventStream = AsyncGenerator[tuple[str, Event[Any]]]


async def follow_episode(store: Store, codec: Codec, episode: str) -> EventStream:
    """Yield the stored events of `episode`, then each new event for as long as a process or fleet runs it."""
    appended, position, was_running = asyncio.Event(), 0, False
    with store.subscriptions.subscribe(APPEND_CHANNEL + episode, lambda *_: appended.set()):
        while True:
            appended.clear()
            head, events = await store.subscriptions.read_update(episode, position, codec)
            if head is None or position + len(events) < head.length:  # archived, deleted or damaged
                events = list(map(codec.decode, await store.read_lines(episode, position)))
            position += len(events)
            for event in events:
                yield episode, event
            status = head.summary.status if head else None
            if status in _ACTIVE_STATUSES:
                await _wait_for_tick(appended)
            elif status == "interrupted" and was_running:
                # The lease may have expired while Redis was down, in which case its owner is about to renew it.
                await asyncio.sleep(_POLL_INTERVAL_S)
            else:
                return
            was_running = status == "running"


async def follow_all_episodes(store: Store, get_codec: Callable[[str], Codec]) -> EventStream:
    """Yield every event that any episode logs from now on, decoded with `get_codec` for its cast."""
    appended, notified, positions = asyncio.Event(), dict[str, tuple[int, str]](), dict[str, int]()
    started_at = round(time.time(), 3)  # the precision of Event.at
    subscriptions = store.subscriptions
    has_subscribed = needs_scan = False

    def handle_notification(channel: str, payload: bytes | None) -> None:
        nonlocal has_subscribed, needs_scan
        if payload:
            position, cast = payload.decode().split(" ", 1)
            notified.setdefault(channel.removeprefix(APPEND_CHANNEL), (int(position), cast))
            appended.set()
        elif payload is None:
            needs_scan, has_subscribed = has_subscribed, True
            appended.set()

    with subscriptions.subscribe(APPEND_CHANNEL + "*", handle_notification):
        while True:
            await _wait_for_tick(appended)
            appended.clear()
            if subscriptions.is_subscription_denied:
                raise StoreUnavailable(
                    f"Redis at {store.connection.address} denied the subscription to all episodes; "
                    f"grant the user the ACL rules +psubscribe +punsubscribe &{APPEND_CHANNEL}*"
                )
            casts: dict[str, str] = {}
            while needs_scan:
                needs_scan = False
                casts = await _find_appended_logs(store, positions, started_at - _CLOCK_MARGIN_S)
            notified |= {name: (0, cast) for name, cast in casts.items()}
            unknown_positions = casts.keys() - positions.keys()  # these logs are read whole, and filtered by time
            # A read can get ahead of the notifications, so a known position takes precedence over a notified one.
            reads = {name: (positions.get(name, start), cast) for name, (start, cast) in notified.items()}
            notified.clear()
            updates = await asyncio.gather(
                *(subscriptions.read_update(name, start, get_codec(cast)) for name, (start, cast) in reads.items())
            )
            for (name, (position, _)), update in zip(reads.items(), updates, strict=True):
                positions.pop(name, None)
                positions[name] = position + len(update.events)
                for event in update.events:
                    if name not in unknown_positions or event.at >= started_at:
                        yield name, event
            while len(positions) > _MAX_POSITIONS:
                del positions[next(iter(positions))]
            if not reads:
                await store.connection.call(("EXISTS", APPEND_CHANNEL))  # raises if the server is unreachable


async def _find_appended_logs(store: Store, positions: Mapping[str, int], since: float) -> dict[str, str]:
    """Return the cast of each episode that was written after the Unix time `since`, beyond its known position."""
    (episodes,) = await store.connection.call(("ZRANGE", BY_ID, 0, -1))
    casts = {}
    for page in batched(map(bytes.decode, episodes), _HEADS_PER_READ, strict=False):
        for name, head in (await store.read_heads(page)).items():
            if head.idle_s <= time.time() - since and head.length > positions.get(name, 0):
                casts[name] = head.summary.cast
    return casts


async def _wait_for_tick(appended: asyncio.Event) -> None:
    await wait_for_event(appended, _POLL_INTERVAL_S)
    await asyncio.sleep(_TICK_S - asyncio.get_running_loop().time() % _TICK_S)
