"""The owner's side of remote roles: it keeps the scheduler and the log, and dispatches single acts to other workers.

The owner also keeps every role's state, so any role can move to it, or to another worker, at any act.
"""

import asyncio
import random
from collections.abc import Awaitable, Collection
from itertools import count
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from fabula.bus.errors import BadInput, Halt
from fabula.bus.fleet import frames
from fabula.bus.fleet.channel import FrameChannel
from fabula.bus.fleet.host import Host
from fabula.bus.fleet.quarantine import MAX_CRASHES, build_set_aside_error
from fabula.bus.fleet.worker_registry import Requirements, WorkerInfo, WorkerRegistry
from fabula.bus.log.codec import Codec, encode
from fabula.bus.log.events import Event, Outcome, Start
from fabula.bus.runtime.call_backend import CANCELLED, LiveBackend
from fabula.bus.runtime.cast import Cast
from fabula.bus.runtime.context import PendingCall
from fabula.bus.runtime.scheduler import Act
from fabula.bus.runtime.supervisor import SupervisedResult, supervise
from fabula.bus.runtime.timeouts import TimeoutClock

type _RemoteResult = frames.Done | frames.Lost | None  # None if the worker died

_RETRY_INTERVAL_S = 0.05


class _RemoteAct:
    """An act that the worker `peer` is running."""

    def __init__(self, channel: FrameChannel, peer: str, backend: LiveBackend, act: Act) -> None:
        self.peer = peer
        self.result: asyncio.Future[_RemoteResult] = asyncio.get_running_loop().create_future()
        self._channel, self._backend, self._act = channel, backend, act
        self._calls: dict[str, PendingCall] = {}
        self._estimates: dict[str, Outcome] = {}  # by key, the outcome to log if an authorized call reports none
        self._step_tasks: dict[str, asyncio.Task[None]] = {}

    def handle_frame(self, frame: frames.ToOwner | None) -> None:
        match frame:
            case _ if self.result.done():
                pass
            case frames.Done() | frames.Lost() | None:
                self.result.set_result(frame)
            case frames.Ask():
                call = self._calls[frame.key] = frame.call or self._calls[frame.key]
                self._step_tasks[frame.key] = asyncio.create_task(self._run_step(frame, call))
            case frames.FinishCall():
                self._finish_call(frame.key, frame.outcome, frame.latency_s)
            case frames.PublishDraft():
                self._backend.publish_draft(frame.draft)
            case frames.LogFailure(failure=failure):
                self._backend.stops[self._act.key] += failure.then == "stop"
                self._backend.restarts[self._act.role] += failure.then == "restart"
                self._backend.log_record(self._act, failure)

    def close(self) -> None:
        for key in list(self._step_tasks):
            self._finish_call(key, self._estimates.get(key), 0)

    def _finish_call(self, key: str, outcome: Outcome | None, latency_s: float) -> None:
        if task := self._step_tasks.pop(key, None):
            task.cancel()
        self._estimates.pop(key, None)
        if call := self._calls.pop(key, None):
            self._backend.finish_call(self._act, call, outcome, latency_s)

    async def _run_step(self, ask: frames.Ask, call: PendingCall) -> None:
        outcome, packed_halt = None, None
        try:
            if ask.step == "permit":
                await self._backend.authorize_call(self._act, call)
                self._estimates[ask.key] = ask.estimate or CANCELLED
            elif ask.step == "reserve":
                outcome = await self._backend.reserve_call(self._act, call)
            elif outcome := await self._backend.find_outcome(self._act, call):
                del self._calls[ask.key]
        except Halt as halt:
            packed_halt = frames.pack_halt(halt)
        self._channel.send(self.peer, frames.Reply(ask.id, ask.key, outcome, packed_halt))


class Dispatcher:
    """Tracks the acts that one worker has dispatched to others."""

    def __init__(self, info: WorkerInfo, channel: FrameChannel) -> None:
        self.info, self.channel, self.registry = info, channel, WorkerRegistry()
        self.remote_acts: dict[int, _RemoteAct] = {}
        self.ids = count(1)

    def handle_frame(self, frame: frames.ToOwner) -> None:
        if remote_act := self.remote_acts.get(frame.id):
            remote_act.handle_frame(frame)

    def abandon_acts(self, peers: Collection[str], *, peer_died: bool) -> None:
        for act_id, remote_act in self.remote_acts.items():
            if remote_act.peer in peers:
                remote_act.handle_frame(None if peer_died else frames.Lost(act_id))


class _Session(Struct):
    """The copy of one actor on the worker `peer`, which has remembered `message_count` messages."""

    peer: str
    id: int
    backend: LiveBackend
    message_count: int = 0


class RolePlacement:
    """Runs each role of one episode on a worker that was started for that role if one is alive, or else locally."""

    def __init__(self, dispatcher: Dispatcher | None, host: Host, requirements: Requirements) -> None:
        self._dispatcher, self._host, self._requirements = dispatcher, host, dict(requirements)
        self._sessions: dict[str, _Session] = {}
        self._is_first_cast = True

    async def make_cast(self, start: Start) -> Cast:
        """Raise BadInput if a live intervention adds a requirement that the fleet cannot meet."""
        if dispatcher := self._dispatcher:
            requirements = self._host.get_requirements(start)
            if not self._is_first_cast and (missing := dispatcher.registry.get_missing(dispatcher.info, requirements)):
                raise BadInput(f"the fleet that runs this episode has no {', '.join(sorted(missing))}")
            for role, names in requirements.items():
                self._requirements[role] = {*self._requirements.get(role, ()), *names}
        self._is_first_cast = False
        return await self._host.make_cast(start)

    def __call__(
        self, backend: LiveBackend, codec: Codec, act: Act, clock: TimeoutClock
    ) -> Awaitable[SupervisedResult]:
        if not self._dispatcher or self._choose_worker(self._dispatcher, act.instance.role) == self._dispatcher.info.id:
            return supervise(backend, codec, act, clock)
        return self._run_remotely(self._dispatcher, backend, codec, act, clock)

    def close(self) -> None:
        for role in list(self._sessions):
            self._end_session(role)

    def _choose_worker(self, dispatcher: Dispatcher, role: str) -> str | None:
        local, registry, session = dispatcher.info, dispatcher.registry, self._sessions.get(role)
        if session and (peer := registry.workers.get(session.peer)) and not peer.draining:
            return session.peer
        can_run = local.can_run(role, self._requirements)
        if not (can_run and role in local.roles) and (workers := registry.list_role_workers(role, self._requirements)):
            return random.choice(workers).id
        return local.id if can_run else None

    async def _run_remotely(
        self, dispatcher: Dispatcher, backend: LiveBackend, codec: Codec, act: Act, clock: TimeoutClock
    ) -> SupervisedResult:
        role, crash_count = act.instance.role, 0
        while crash_count < MAX_CRASHES:
            await backend.journal.wait_until_durable()  # no message leaves this process before it is durable
            if backend.drain_halt:
                raise backend.drain_halt
            if (peer := self._choose_worker(dispatcher, role)) == dispatcher.info.id:
                return await supervise(backend, codec, act, clock)
            result = await self._dispatch_act(dispatcher, peer, backend, act, crash_count) if peer else frames.Lost(0)
            if isinstance(result, frames.Done):
                if result.halt:
                    raise frames.unpack_halt(result.halt)
                return frames.unpack_messages(codec, result.messages), result.fallback
            crash_count += result is None
            await asyncio.sleep(_RETRY_INTERVAL_S)
        raise build_set_aside_error(f"its {role}")

    async def _dispatch_act(
        self, dispatcher: Dispatcher, peer: str, backend: LiveBackend, act: Act, crash_count: int
    ) -> _RemoteResult:
        role, remembered, setup = act.instance.role, act.instance.remembered or [], None
        if not (session := self._sessions.get(role)) or (session.peer, session.backend) != (peer, backend):
            self._end_session(role)
            session = self._sessions[role] = _Session(peer, next(dispatcher.ids), backend)
            setup = frames.SessionSetup(role, encode(backend.start), encode(backend.interventions.overrides))
        act_id, offset = next(dispatcher.ids), session.message_count
        messages = frames.pack_messages(remembered[offset:])
        counts = (backend.stops[act.key], backend.restarts[role], crash_count)
        event: Event[Any] = replace(act.event, body=None)
        remote_act = dispatcher.remote_acts[act_id] = _RemoteAct(dispatcher.channel, peer, backend, act)
        assign = frames.Assign(act_id, session.id, setup, offset, messages, event, *counts, backend.is_live)
        dispatcher.channel.send(peer, assign)
        session.message_count, result = len(remembered), None
        try:
            result = await remote_act.result
        finally:
            del dispatcher.remote_acts[act_id]
            remote_act.close()
            if not isinstance(result, frames.Done) or result.halt:
                self._end_session(role)
        return result

    def _end_session(self, role: str) -> None:
        if self._dispatcher and (session := self._sessions.pop(role, None)):
            self._dispatcher.channel.send(session.peer, frames.EndSession(session.id))
