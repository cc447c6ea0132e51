"""Follows an episode's log from any position, for server-sent event streams."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator
from typing import Any, NamedTuple

from fabula.agents.registry import get_codec
from fabula.bus.concurrency import wait_for_event
from fabula.bus.log.events import Event
from fabula.bus.log.summary import Summary
from fabula.bus.storage.keys import APPEND_CHANNEL
from fabula.web.context import Caller

MAX_STREAMS_PER_PARTICIPANT = 8
_HEARTBEAT_S = 5
_stream_counts = Counter[str]()


class LogUpdate(NamedTuple):
    """`events` follow `position` in the episode's own log. If there are none, only `draft` or the status is new."""

    position: int
    events: list[Event[Any]]
    summary: Summary
    draft: str


async def follow_log(caller: Caller, episode: str, summary: Summary, position: int) -> AsyncIterator[LogUpdate]:
    """Yield updates after `position` until the server stops or `episode` is deleted, archived or completed.

    Raise HttpError once the caller's link is revoked.
    """
    state, wakeup, needs_read, codec = caller.app, asyncio.Event(), True, get_codec(summary.cast)
    store, watchers = state.runtime.store, state.sessions.watchers

    def on_append(*_: object) -> None:
        nonlocal needs_read
        needs_read = True
        wakeup.set()

    if caller.registry and _stream_counts[caller.name] >= MAX_STREAMS_PER_PARTICIPANT:
        return
    _stream_counts[caller.name] += 1
    watchers.setdefault(episode, set()).add(wakeup)
    try:
        with store.subscriptions.subscribe(APPEND_CHANNEL + episode, on_append):
            while not state.closing.is_set():
                events: list[Event[Any]] = []
                if needs_read:
                    needs_read = False
                    head, events = await store.subscriptions.read_update(episode, position, codec)
                    if not head:
                        events = list(map(codec.decode, await store.read_lines(episode)))[position:]
                        await caller.reject_revoked_link()
                        yield LogUpdate(position, events, summary, "")
                        return
                    summary = head.summary
                update = LogUpdate(position, events, summary, state.sessions.drafts.get(episode, ""))
                await caller.reject_revoked_link()  # after reading, so that nothing newer than a sign-out is sent
                yield update
                position += len(events)
                if summary.status == "completed":
                    return
                draft = state.sessions.drafts.get(episode)
                await wait_for_event(wakeup, _HEARTBEAT_S)
                needs_read = needs_read or state.sessions.drafts.get(episode) == draft
    finally:
        _stream_counts[caller.name] -= 1
        watchers[episode].discard(wakeup)
        if not watchers[episode]:
            del watchers[episode]
