"""Changes the tags of a stored episode, in any state, by appending to its log."""

import asyncio
import time

from fabula.bus.errors import BadInput, FabulaError
from fabula.bus.log.codec import encode
from fabula.bus.log.event_ids import create_tags_event
from fabula.bus.log.events import TagsChanged
from fabula.bus.storage import lease
from fabula.bus.storage.connection import build_script_call
from fabula.bus.storage.head import decode_summary
from fabula.bus.storage.keys import APPEND_CHANNEL, Keys
from fabula.bus.storage.store import Store
from fabula.bus.storage.streams import DamagedLog

MAX_EPISODE_TAGS = 200
TIMEOUT_S = 60.0


async def change_tags(store: Store, episode: str, change: TagsChanged) -> None:
    """Return once the tags of `episode` reflect `change`. If they already do, nothing is written.

    Only the holder of a lease may append, so the process that runs an episode logs the change, after its next commit or
    lease renewal. Raise FabulaError if that takes over `TIMEOUT_S`, and BadInput if there would be too many tags.
    """
    store.require_safe()
    keys, deadline, has_sent = Keys.for_episode(episode), time.monotonic() + TIMEOUT_S, False
    try:
        while (await store.find(episode))[1].reduce_change(change):
            if time.monotonic() > deadline:
                raise FabulaError(
                    f"the process that runs episode {episode} did not log its tags in {TIMEOUT_S:g} seconds; it may be "
                    "blocked, or an earlier version of Fabula. Try again when the episode has stopped"
                )
            await store.restore_from_archive(episode)
            has_sent = True
            if await _try_append(store, episode, change):
                return
            await asyncio.sleep(lease.POLL_INTERVAL_S)
    finally:
        if has_sent:  # a change that another caller has left there is sent again
            await store.appender.run(("HDEL", keys.head, "tag_change"))


async def _try_append(store: Store, episode: str, change: TagsChanged) -> bool:
    keys = Keys.for_episode(episode)
    encoded_summary, length, owner = await store.appender.run(("HMGET", keys.head, "summary", "length", "owner"))
    if not encoded_summary:  # it has just been archived or deleted
        return False
    summary, holder = decode_summary(encoded_summary), (owner or b"").decode()
    if not (difference := summary.reduce_change(change)):
        return True
    previous_count = len(summary.tags)
    summary.add(event := create_tags_event(difference, summary.turn, int(length)))
    if len(summary.tags) > max(MAX_EPISODE_TAGS, previous_count):
        raise BadInput(f"episode {episode} would have {len(summary.tags)} tags; the limit is {MAX_EPISODE_TAGS}")
    dead_holder = holder if holder and lease.is_holder_dead(holder) else ""
    arguments = (encode(change), dead_holder, lease.generate_token(), length, encode(event), encode(summary))
    reply = await store.appender.run(
        build_script_call("tag", [keys.head, keys.log], *arguments, APPEND_CHANNEL + episode, summary.cast)
    )
    if reply == b"diverged":
        raise DamagedLog(episode, "its head does not match its log")
    return bool(reply == b"ok")
