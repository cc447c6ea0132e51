"""The head of a log: a Redis hash with its lease holder, its summary, and the current request to the fleet."""

from typing import Any

import msgspec
from msgspec import Struct

from fabula.bus.log.summary import Summary
from fabula.bus.storage import lease
from fabula.bus.storage.connection import Command, build_script_call
from fabula.bus.storage.keys import Keys

decode_summary = msgspec.json.Decoder(Summary).decode


class Head(Struct, frozen=True):
    """`job` is set while the episode is submitted to a fleet.

    Each request to the fleet has a new `request_id`, and may carry a person's `pending_input`. `applied_request_id`
    identifies the last request whose input was logged. `idle_s` is the time since the log was last written.
    """

    summary: Summary
    length: int
    holder: str = ""
    job: bytes = b""
    request_id: str = ""
    pending_input: bytes = b""
    applied_request_id: str = ""
    crash_count: int = 0
    idle_s: float = 0
    has_interventions: bool = False


def build_head_read(episode: str) -> Command:
    keys = Keys.for_episode(episode)
    return build_script_call("head", [keys.head, keys.interventions])


def parse_head(reply: list[Any]) -> Head | None:
    """Parse the reply of head.lua. Correct the summary's status, since a log cannot record that its writer died."""
    if not reply:
        return None
    encoded, length, owner, job, request_id, user_input, applied_id, waiting, crashes, idle_ms, queued = reply
    summary, holder = decode_summary(encoded), owner.decode()
    if holder and lease.is_holder_dead(holder):
        holder = ""
    if job and summary.status != "completed":
        summary.status, summary.reason = "running" if holder else "queued", ""
    elif summary.status == "running" and not holder:
        summary.status = "waiting" if waiting else "interrupted"
    request = (job, request_id.decode(), user_input, applied_id.decode())
    return Head(summary, int(length), holder, *request, int(crashes or 0), idle_ms / 1000, bool(queued))
