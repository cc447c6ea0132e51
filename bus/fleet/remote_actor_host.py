"""The role worker's side of remote roles: it runs single acts for episodes that others own, and only caches state."""

import asyncio
from collections import Counter
from collections.abc import Collection
from typing import Any

import msgspec
from msgspec.structs import replace

from fabula.bus.errors import BadInput, Blocked, Halt
from fabula.bus.fleet import frames
from fabula.bus.fleet.channel import FrameChannel
from fabula.bus.fleet.host import Host
from fabula.bus.fleet.quarantine import Quarantine
from fabula.bus.fleet.worker_registry import WorkerInfo
from fabula.bus.log.events import Body, Event, Failure, Intervened, Outcome, Start
from fabula.bus.log.intervention_schedule import InterventionSchedule
from fabula.bus.runtime.call_backend import SendingBackend
from fabula.bus.runtime.cast import Cast
from fabula.bus.runtime.context import Draft, PendingCall, UsageEstimator
from fabula.bus.runtime.scheduler import Act, ActorInstance
from fabula.bus.runtime.supervisor import SupervisedResult, describe_exception, record_stop, supervise
from fabula.bus.tool_guard import ToolGuard, current_guard


class _Session(SendingBackend):
    """One actor of another worker's episode, and its call backend, which forwards every log access to the owner."""

    cast: Cast
    instance: ActorInstance

    def __init__(self, channel: FrameChannel, owner: str, setup: frames.SessionSetup) -> None:
        start = msgspec.json.decode(setup.start, type=Start)
        roles = {role: spec for role, spec in start.roles.items() if setup.role in (role, spec.owner)}
        self.role, self.start = setup.role, replace(start, roles=roles)
        self.interventions = InterventionSchedule(msgspec.json.decode(setup.overrides, type=list[Event[Intervened]]))
        self.stops, self.restarts = Counter[tuple[str, str]](), Counter[str]()
        self.act_id = self.message_count = 0
        self.task: asyncio.Task[None] | None = None
        self.replies: dict[str, asyncio.Future[frames.Reply]] = {}
        self._channel, self._owner = channel, owner

    def send_frame(self, frame: frames.ToOwner) -> None:
        self._channel.send(self._owner, frame)

    def log_record(self, act: Act, record: Body) -> None:
        assert isinstance(record, Failure)
        self.send_frame(frames.LogFailure(self.act_id, record))

    def publish_draft(self, draft: Draft) -> None:
        self.send_frame(frames.PublishDraft(self.act_id, draft))

    async def find_outcome(self, act: Act, call: PendingCall) -> Outcome | None:
        return await self._call_owner("recorded", call)

    async def reserve_call(self, act: Act, call: PendingCall) -> Outcome | None:
        return await self._call_owner("reserve", call)

    async def authorize_call(self, act: Act, call: PendingCall, estimate: UsageEstimator | None = None) -> None:
        await self._call_owner("permit", call, estimate() if estimate else None)

    def finish_call(self, act: Act, call: PendingCall, outcome: Outcome | None, latency_s: float) -> None:
        self.send_frame(frames.FinishCall(self.act_id, call.key, outcome, latency_s))

    async def _call_owner(
        self, step: frames.CallStep, call: PendingCall, estimate: Outcome | None = None
    ) -> Outcome | None:
        self.replies[call.key] = asyncio.get_running_loop().create_future()
        self.send_frame(frames.Ask(self.act_id, step, call.key, None if step == "permit" else call, estimate))
        try:
            reply = await self.replies[call.key]
        finally:
            del self.replies[call.key]
        if reply.halt:
            raise frames.unpack_halt(reply.halt)
        return reply.outcome


class RemoteActorHost:
    def __init__(self, info: WorkerInfo, channel: FrameChannel, host: Host, quarantine: Quarantine) -> None:
        self._info, self._channel, self._host, self._quarantine = info, channel, host, quarantine
        self._sessions: dict[tuple[str, int], _Session] = {}  # by owner and session id
        self._running: dict[tuple[str, int], _Session] = {}  # by owner and act id
        self._close_tasks: set[asyncio.Task[None]] = set()

    @property
    def owners(self) -> set[str]:
        return {owner for owner, _ in self._sessions}

    @property
    def is_idle(self) -> bool:
        return not (self._running or self._close_tasks)

    def handle_frame(self, owner: str, frame: frames.ToRole) -> None:
        match frame:
            case frames.Assign():
                self._start_act(owner, frame)
            case frames.Reply():
                session = self._running.get((owner, frame.id))
                if session and (reply := session.replies.get(frame.key)) and not reply.done():
                    reply.set_result(frame)
            case frames.EndSession():
                self._end_session((owner, frame.id))

    def end_sessions(self, owners: Collection[str]) -> None:
        for key in [key for key in self._sessions if key[0] in owners]:
            self._end_session(key)

    def _start_act(self, owner: str, assign: frames.Assign) -> None:
        if assign.setup:
            self._sessions[owner, assign.session_id] = _Session(self._channel, owner, assign.setup)
        session = self._sessions.get((owner, assign.session_id))
        if self._info.draining or not session or session.message_count != assign.message_count:
            self._channel.send(owner, frames.Lost(assign.id))
            return
        session.act_id, session.is_live = assign.id, assign.is_live
        self._running[owner, assign.id] = session
        session.task = asyncio.create_task(self._run_act(session, assign))
        session.task.add_done_callback(lambda _: self._running.pop((owner, assign.id)))

    def _end_session(self, key: tuple[str, int]) -> None:
        if not (session := self._sessions.pop(key, None)):
            return
        if session.task and session.task.cancel():
            session.send_frame(frames.Lost(session.act_id))
        if hasattr(session, "cast"):
            self._close_tasks.add(task := asyncio.create_task(session.cast.close()))
            task.add_done_callback(self._close_tasks.discard)

    async def _run_act(self, session: _Session, assign: frames.Assign) -> None:
        leave_quarantine = await self._quarantine.admit(assign.crash_count)
        try:
            messages, fallback = await self._supervise_act(session, assign)
            session.send_frame(frames.Done(assign.id, frames.pack_messages(messages), fallback, None))
        except Halt as halt:
            session.send_frame(frames.Done(assign.id, [], None, frames.pack_halt(halt)))
        finally:
            leave_quarantine()
        self._info.tally.acts_for_others += 1

    async def _supervise_act(self, session: _Session, assign: frames.Assign) -> SupervisedResult:
        role = session.role
        if assign.setup:
            try:
                session.cast = cast = await self._host.make_cast(session.start)
            except Exception as error:
                raise Blocked(str(error) if isinstance(error, BadInput) else describe_exception(error)) from None
            session.instance = ActorInstance(role, cast.actors[role], cast.routes.reach[role], 0)
            session.start = cast.start
        if policy := session.start.tools:
            current_guard.set(ToolGuard(policy, is_repeating=False))
        event: Event[Any] = assign.event
        act = Act(session.instance, event, event.rank)
        session.stops[act.key], session.restarts[role] = assign.stops, assign.restarts
        try:
            messages = frames.unpack_messages(session.cast.codec, assign.messages)
            for message in messages:
                session.instance.remember(message)
            session.message_count += len(messages)
            act.event = replace(event, body=messages[-1])
            return await supervise(session, session.cast.codec, act)
        except Halt:
            raise
        except Exception as crash:
            raise record_stop(session, act, describe_exception(crash)) from None
