"""A worker: dequeues episodes while it has capacity, and requeues those of dead workers."""

import asyncio
import random
import secrets
from collections.abc import Awaitable, Callable
from contextlib import ExitStack, suppress
from typing import Any, Self

import msgspec

from fabula.bus.concurrency import cancel_tasks, gather_or_cancel, wait_for_event
from fabula.bus.diagnostics import log
from fabula.bus.errors import StoreUnavailable
from fabula.bus.fleet.assignment import EpisodeAssignment, Observer
from fabula.bus.fleet.channel import FrameChannel
from fabula.bus.fleet.frames import Frame, ToRole
from fabula.bus.fleet.host import Host
from fabula.bus.fleet.keys import FLEET, REGISTRY_CHANGED, WAKEUPS
from fabula.bus.fleet.quarantine import Quarantine
from fabula.bus.fleet.remote_actor_host import RemoteActorHost
from fabula.bus.fleet.remote_dispatch import Dispatcher
from fabula.bus.fleet.worker_registry import Requirements, WorkerInfo, WorkerRegistry, deregister_worker, send_heartbeat
from fabula.bus.log.events import Event
from fabula.bus.storage import lease
from fabula.bus.storage.connection import build_script_call
from fabula.bus.storage.store import Store

DRAIN_TIMEOUT_S = 180.0
_SHUTDOWN_TIMEOUT_S = 5.0
_POLL_INTERVAL_S = 0.5
_MAX_DEQUEUE_COUNT = 64
_BATCH_SHARE = 0.8  # of the capacity; the rest is reserved for live episodes
_MAX_WAITING_CALLS = 32  # with this many calls waiting on limits, more batch episodes would only wait too


class Worker:
    """Runs episodes inside `async with`. `on_outage` is awaited whenever a heartbeat finds Redis unavailable.

    Exiting drains the worker: it dequeues nothing, lets calls in flight finish, and hands every episode over.
    Cancelling the drain still hands them over, but cancels their calls.
    """

    def __init__(
        self,
        store: Store,
        host: Host,
        info: WorkerInfo,
        observer: Observer | None = None,
        on_outage: Callable[[], Awaitable[None]] | None = None,
    ) -> None:
        self.info = info
        self._is_deregistered, self._exit_stack = False, ExitStack()
        self._store, self._host, self._observer, self._on_outage = store, host, observer, on_outage
        self._channel, self._quarantine = FrameChannel(store.connection, info.id), Quarantine()
        self._dispatcher = Dispatcher(info, self._channel)
        self._actor_host = RemoteActorHost(info, self._channel, host, self._quarantine)
        self._assignments: dict[asyncio.Task[None], EpisodeAssignment] = {}
        self._by_episode: dict[str, EpisodeAssignment] = {}
        self._profiles: dict[str, Requirements] = {}
        self._eligible_profiles: list[str] = []
        self._wakeup_count, self._has_backlog = 0, False
        self._dequeue_due, self._heartbeat_due = asyncio.Event(), asyncio.Event()

    async def __aenter__(self) -> Self:
        store, worker_id, channel = self._store, self.info.id, self._channel
        store.connection.retry_timeout_s = max(store.connection.retry_timeout_s, store.lease_s)
        await self._publish_info()
        store.appender.renewer.commands[worker_id] = build_script_call("renew_worker", FLEET, worker_id, store.lease_ms)
        self._exit_stack.callback(store.appender.unregister_lease, worker_id)
        self._exit_stack.enter_context(store.subscriptions.subscribe(WAKEUPS + worker_id, self._on_wakeup))
        self._exit_stack.enter_context(store.subscriptions.subscribe(REGISTRY_CHANGED, self._on_registry_changed))
        loops = (self._run_heartbeats(), self._run_dequeues(), channel.run_sender())
        self._main_task = asyncio.create_task(gather_or_cancel(*loops, channel.run_receiver(self._on_frame)))
        return self

    async def __aexit__(self, *_: object) -> None:
        try:
            if self._main_task.done():
                self._main_task.result()
            with suppress(TimeoutError):
                await asyncio.wait_for(self._drain(), DRAIN_TIMEOUT_S)
        finally:
            with suppress(TimeoutError, StoreUnavailable):
                await asyncio.wait_for(self._shut_down(), _SHUTDOWN_TIMEOUT_S)
            self._exit_stack.close()
            await cancel_tasks(self._main_task)

    async def serve(self) -> None:
        """Wait until cancelled, or until the worker fails."""
        await asyncio.wait([self._main_task])

    async def _drain(self) -> None:
        self.info.draining = True
        log.info("draining", worker=self.info.id, episodes=len(self._assignments))
        with suppress(StoreUnavailable):
            await self._publish_info()
        while self._assignments or not self._actor_host.is_idle:
            for task, assignment in self._assignments.items():
                if assignment.episode:
                    assignment.episode.hand_over()
                elif not task.cancelling():
                    task.cancel()
            await asyncio.sleep(0.01)

    async def _shut_down(self) -> None:
        self.info.draining = True
        for task in self._assignments:
            if not task.cancelling():
                task.cancel()
        self._actor_host.end_sessions(self._actor_host.owners)
        while self._assignments or not (self._actor_host.is_idle and self._channel.is_flushed):  # noqa: ASYNC110
            await asyncio.sleep(0.01)
        self._is_deregistered = True
        await deregister_worker(self._store, self.info.id, is_gone=True)

    async def _publish_info(self) -> None:
        await self._sync_registry()
        await self._store.appender.run(("PUBLISH", REGISTRY_CHANGED, ""))

    async def _run_heartbeats(self) -> None:
        while True:
            await wait_for_event(self._heartbeat_due, min(1.0, self._store.lease_s / 5))
            try:
                if not self._is_deregistered:
                    await self._sync_registry()
            except StoreUnavailable as error:
                log.warning("outage", worker=self.info.id, cause=str(error))
                if self._on_outage:
                    with suppress(StoreUnavailable):
                        await self._on_outage()

    async def _sync_registry(self) -> None:
        dispatcher = self._dispatcher
        self.info.waiting_calls = self._host.waiting_calls
        # Collected before the registry is read, or a peer that joins meanwhile would appear dead.
        peers = self._actor_host.owners | {remote_act.peer for remote_act in dispatcher.remote_acts.values()}
        if await send_heartbeat(self._store, self.info):  # the peers may have treated this worker as dead
            self._actor_host.end_sessions(peers)
            dispatcher.abandon_acts(peers, peer_died=False)
        dispatcher.registry = registry = await WorkerRegistry.read(self._store)
        self._actor_host.end_sessions(dead_peers := peers - registry.workers.keys())
        dispatcher.abandon_acts(dead_peers, peer_died=True)
        for worker_id in registry.expired_ids:
            await deregister_worker(self._store, worker_id, is_gone=lease.is_holder_dead(worker_id))
        self._update_eligible_profiles()

    def _update_eligible_profiles(self) -> None:
        previous, self._eligible_profiles = self._eligible_profiles, []
        for name, requirements in self._profiles.items():
            if any(owner.id == self.info.id for owner in self._dispatcher.registry.list_eligible_owners(requirements)):
                self._eligible_profiles.append(name)
        if set(self._eligible_profiles).difference(previous):
            self._dequeue_due.set()

    async def _run_dequeues(self) -> None:
        info = self.info
        while True:
            await wait_for_event(self._dequeue_due, min(_POLL_INTERVAL_S, self._store.lease_s / 10))
            # Each wakeup is for one episode, so that a burst is spread over the workers that its senders chose.
            limit = _MAX_DEQUEUE_COUNT if self._has_backlog else self._wakeup_count or _MAX_DEQUEUE_COUNT
            limit, self._wakeup_count = 0 if info.draining else min(limit, info.capacity - info.episodes), 0
            batch_limit = max(1, int(info.capacity * _BATCH_SHARE)) - (info.episodes - info.live_episodes)
            batch_limit = 0 if self._host.waiting_calls >= _MAX_WAITING_CALLS else max(0, batch_limit)
            count = await self._dequeue_episodes(limit, batch_limit) if limit else 0
            self._has_backlog = count >= min(_MAX_DEQUEUE_COUNT, info.capacity - info.episodes + count, batch_limit)
            if self._has_backlog and count:
                self._dequeue_due.set()

    async def _dequeue_episodes(self, limit: int, batch_limit: int) -> int:
        dequeue_id = secrets.token_hex(4)
        profiles = random.sample(self._eligible_profiles, len(self._eligible_profiles))
        reply = await self._run_script("dequeue", dequeue_id, limit, batch_limit, len(self._profiles), *profiles)
        (seconds, microseconds), new_profiles, entries = reply
        for name, requirements in zip(new_profiles[::2], new_profiles[1::2], strict=True):
            self._profiles[name.decode()] = msgspec.json.decode(requirements)
        if new_profiles:
            self._update_eligible_profiles()
        for entry in entries:
            priority, _, queued_at, episode = entry.decode().split(" ")
            self.info.tally.queue_time.add(int(seconds) + int(microseconds) / 1e6 - float(queued_at))
            self._start_assignment(episode, dequeue_id, is_live=priority == "0")
        return len(entries)

    def _start_assignment(self, episode: str, dequeue_id: str, *, is_live: bool) -> None:
        assignment = EpisodeAssignment(
            self._store, episode, self._host, self._quarantine, self._dispatcher, self._on_event
        )
        task = asyncio.create_task(self._run_assignment(assignment, dequeue_id))
        self._assignments[task] = self._by_episode[episode] = assignment
        self.info.episodes += 1
        self.info.live_episodes += is_live

        def remove_assignment(_: object) -> None:
            del self._assignments[task]
            if self._by_episode.get(episode) is assignment:
                del self._by_episode[episode]
            self.info.episodes -= 1
            self.info.live_episodes -= is_live
            if self._has_backlog:
                self._dequeue_due.set()

        task.add_done_callback(remove_assignment)

    async def _run_assignment(self, assignment: EpisodeAssignment, dequeue_id: str) -> None:
        """If this is cancelled, the episode is requeued when the worker deregisters."""
        try:
            is_unfinished = await assignment.run()
        except Exception as error:  # one episode must not stop the others
            log.error("crash", episode=assignment.id, error=type(error).__name__)
            is_unfinished = True
        self.info.tally.takeovers += assignment.crash_count > 0
        if is_unfinished and not self.info.draining:
            await asyncio.sleep(self._store.lease_s / 15)  # the cause may be transient
        if await self._run_script("release_job", dequeue_id, assignment.id, int(is_unfinished)):
            self._wakeup_count += 1
            self._dequeue_due.set()

    async def _run_script(self, name: str, *arguments: str | int) -> Any:
        """Retry until Redis replies: a failed attempt may have taken effect, so the script cannot be abandoned."""
        while True:
            with suppress(StoreUnavailable):
                return await self._store.appender.run(build_script_call(name, FLEET, self.info.id, *arguments))
            await asyncio.sleep(_POLL_INTERVAL_S)

    def _on_wakeup(self, _channel: str, episode: bytes | None) -> None:
        if assignment := self._by_episode.get((episode or b"").decode()):
            assignment.notify()
        self._wakeup_count += 1
        self._dequeue_due.set()

    def _on_registry_changed(self, _channel: str, _payload: bytes | None) -> None:
        self._heartbeat_due.set()
        self._dequeue_due.set()

    def _on_frame(self, peer: str, frame: Frame) -> None:
        if isinstance(frame, ToRole):
            self._actor_host.handle_frame(peer, frame)
        else:
            self._dispatcher.handle_frame(frame)

    def _on_event(self, episode: str, event: Event[Any]) -> None:
        self.info.tally.add(event)
        if self._observer:
            self._observer(episode, event)
