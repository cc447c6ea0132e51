"""Submits an episode to a fleet, and pauses it.

The request is stored in the episode's head, so it changes atomically with the log. The queue only refers to it.
"""

import secrets
from typing import Any, Literal

import msgspec
from msgspec import Struct

from fabula.bus.errors import BadInput
from fabula.bus.fleet.keys import FLEET, WAKEUPS
from fabula.bus.fleet.worker_registry import WorkerRegistry, choose_less_busy
from fabula.bus.log.events import Status
from fabula.bus.log.requests import compute_key
from fabula.bus.runtime.budget import Budget
from fabula.bus.runtime.lifecycle import log_status
from fabula.bus.storage import lease
from fabula.bus.storage.connection import build_script_call
from fabula.bus.storage.keys import APPEND_CHANNEL, Keys
from fabula.bus.storage.store import Store


class Job(Struct, frozen=True):
    needs: dict[str, tuple[str, ...]]
    budgets: tuple[Budget, ...] = ()
    is_live: bool = False


class InputCommand(Struct, frozen=True):
    """A person's input, for the `Episode` method named `method`. It is dropped unless `turn` is still open."""

    method: Literal["send", "answer", "cancel_open_work"]
    turn: int
    role: str = ""
    message: dict[str, Any] = {}


async def submit_job(
    store: Store, registry: WorkerRegistry, episode: str, job: Job, command: InputCommand | None = None
) -> str | None:
    """Return the id of the request, or None if an earlier input has not been applied yet."""
    request_id, encode = secrets.token_hex(8), msgspec.json.encode
    reply = await _write_request(store, episode, request_id, encode(job), encode(command) if command else b"")
    owners = registry.list_eligible_owners(job.needs)
    entry = (episode, int(not job.is_live), compute_key(job.needs)[:12], encode(job.needs))
    worker_id = choose_less_busy(owners).id if owners else ""
    await store.appender.run(build_script_call("enqueue", FLEET, *entry, WAKEUPS, worker_id))
    return None if reply == b"busy" else request_id


async def pause_job(store: Store, episode: str) -> None:
    """Withdraw `episode` from the fleet. Its calls in flight are cancelled, as by Ctrl-C."""
    had_job = await _write_request(store, episode, secrets.token_hex(8), b"", b"") == b"ok"
    await store.appender.run(build_script_call("enqueue", FLEET, episode, "", "", "", WAKEUPS, ""))
    token = await lease.claim(store, episode, wait_for_lease=had_job)
    if (await store.read_summaries([episode]))[episode].status == "running":
        await log_status(store, episode, token, Status("paused"))
    else:
        await store.appender.release(episode, token)


async def _write_request(store: Store, episode: str, *request: str | bytes) -> bytes:
    command = build_script_call("submit", [Keys.for_episode(episode).head], *request, APPEND_CHANNEL + episode)
    while (reply := await store.appender.run(command)) == b"missing":
        if not await store.restore_from_archive(episode):
            raise BadInput(f"episode {episode} has been deleted")
    return bytes(reply)
