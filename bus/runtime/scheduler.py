"""Decides which acts may run next. This module does no I/O.

Every message has a logical rank: its turn, its step within the turn, its sender and its number. Each actor receives its
messages in rank order. An act may start once no unfinished act of an earlier step could still cause a message for that
actor. So acts overlap wherever they cannot affect each other, and what an actor has seen never depends on timing. The
earliest unfinished act can always start, so nothing deadlocks, whichever roles are off or silent.
"""

from collections.abc import Sequence
from heapq import heappop, heappush
from typing import Any

from msgspec import Struct

from fabula.bus.log.dotted_paths import apply_patch
from fabula.bus.log.events import Event, Message, Patched, Rank
from fabula.bus.runtime.actor import Actor
from fabula.bus.runtime.cast import Cast, Reach


class ActorInstance:
    """One actor's state in one episode. With `keeps_messages`, `remembered` lists the messages folded into it."""

    __slots__ = ("_send_only_types", "actor", "inbox", "reach", "remembered", "role", "since", "state")

    def __init__(self, role: str, actor: Actor[Any], reach: Reach, since: int, keeps_messages: bool = False) -> None:
        self.role, self.actor, self.reach, self.since = role, actor, reach, since
        self.state: Any = getattr(actor, "initial", None)
        self.inbox: list[tuple[Rank, Message]] = []
        self.remembered: list[Message] | None = [] if keeps_messages else None
        # A message that the actor also hears reaches it through the inbox, like any other.
        self._send_only_types = set(actor.sends).difference(actor.hears, actor.acts_on)

    def drain_inbox(self, rank: Rank) -> None:
        """Remember every message up to `rank`. Later ones stay queued, because earlier ones may still arrive."""
        inbox = self.inbox
        try:
            while inbox and inbox[0][0] <= rank:
                self.remember(inbox[0][1])
                heappop(inbox)
        except Exception as crash:
            crash.add_note(f"role {self.role!r} at event {inbox[0][0][-1]}")  # a rank ends with the event id
            raise

    def remember_sent(self, events: Sequence[Event[Any]]) -> None:
        """Remember the actor's own messages in `events`. If `remember` raises, the state does not change."""
        state = self.state
        try:
            for event in events:
                if type(event.body) in self._send_only_types:
                    state = self.actor.remember(state, event.body)
        except Exception as crash:
            crash.add_note(f"role {self.role!r} at event {event.id}")
            raise
        self.state = state
        if self.remembered is not None:
            self.remembered += [event.body for event in events if type(event.body) in self._send_only_types]

    def remember(self, message: Message) -> None:
        if type(message) is Patched:
            self.state = apply_patch(self.state, message.values)
        else:
            self.state = self.actor.remember(self.state, message)
        if self.remembered is not None:
            self.remembered.append(message)


class Act(Struct, eq=False):
    """One message that one actor has to act on."""

    instance: ActorInstance
    event: Event[Message]
    rank: Rank
    started: bool = False

    @property
    def role(self) -> str:
        return self.instance.role

    @property
    def actor(self) -> Actor[Any]:
        return self.instance.actor

    @property
    def key(self) -> tuple[str, str]:
        return (self.instance.role, self.event.id)

    def waits_for(self, other: Act) -> bool:
        if other.instance is self.instance:
            return other.rank < self.rank
        if other.event.turn < self.event.turn:
            return self.instance.role in other.instance.reach.ever
        return other.rank[:2] < self.rank[:2] and self.instance.role in other.instance.reach.this_turn


class Scheduler:
    def __init__(self, cast: Cast, *, keeps_messages: bool = False) -> None:
        routes = cast.routes
        self.instances = {
            role: ActorInstance(role, actor, routes.reach[role], cast.start.roles[role].since, keeps_messages)
            for role, actor in cast.actors.items()
        }
        self.unfinished: list[Act] = []
        self.turn = self.last_step = 0
        self.ended = False
        self._listeners = routes.listeners

    def deliver(self, event: Event[Any]) -> list[Act]:
        """Queue a message for the actors that listen to it, and return the acts that it triggers."""
        message = event.body
        if not isinstance(message, Message):
            return []
        if event.turn == self.turn:
            if event.step > self.last_step:
                self.last_step = event.step
        elif message.opens_turn and event.turn > self.turn:
            self.turn, self.last_step = event.turn, event.step
        if message.ends_episode:
            self.ended = True
        rank, acts = event.rank, []
        for role, triggers_act in self._listeners.get(type(message)) or self._list_patch_targets(message):
            instance = self.instances[role]
            heappush(instance.inbox, (rank, message))
            if triggers_act:
                acts.append(Act(instance, event, rank))
        self.unfinished += acts
        return acts

    def start_ready(self) -> list[Act]:
        """Mark as started, and return, every act that no other act blocks."""
        ready, unfinished = [], self.unfinished
        for act in unfinished:
            if act.started or act.event.turn > self.turn:
                continue
            if len(unfinished) == 1 or not any(map(act.waits_for, unfinished)):
                act.started = True
                ready.append(act)
        return ready

    def finish(self, act: Act, outputs: Sequence[Event[Any]]) -> None:
        act.instance.remember_sent(outputs)
        self.unfinished.remove(act)

    def _list_patch_targets(self, message: Message) -> list[tuple[str, bool]]:
        return [(message.role, False)] if isinstance(message, Patched) and message.role in self.instances else []
