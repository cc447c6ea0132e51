"""Converts between a human player's text and the messages of a life episode."""

from collections.abc import Sequence
from typing import Any

from fabula.agents.kind import Player
from fabula.agents.life.messages import AgentReply, UserReply, ViewAssigned, WorldChanged
from fabula.bus.log.events import Event, Message
lazy from fabula.agents.life.user import build_user_reply
lazy from fabula.policies.life.reply_parser import extract_world_changes


class LifePlayer(Player[AgentReply]):
    reply_type, first_rewind_turn = AgentReply, 2

    def build_inputs(
        self, text: str, reply: AgentReply, events: Sequence[Event[Any]], *, finish: bool
    ) -> Sequence[Message]:
        view = next(event.body.view for event in reversed(events) if isinstance(event.body, ViewAssigned))
        changes = extract_world_changes(text, view, reply.action.plan)
        return [*([WorldChanged(changes)] if changes else []), build_user_reply(text, reply.action)]

    def awaits_ending(self, reply: AgentReply) -> bool:
        return reply.action.kind == "commit"

    def describe_message(self, message: object) -> dict[str, Any] | None:
        match message:
            case ViewAssigned(view=view):
                return {"kind": "title", "title": view.goal}
            case UserReply(text=text):
                return {"kind": "said", "text": text}
            case AgentReply(text=text, action=action):
                choices = ("Yes, go ahead.",) if action.kind in ("recommend", "revise") else ()
                return {"kind": "reply", "text": text, "lines": (), "choices": choices, "last": action.kind == "commit"}
        return super().describe_message(message)
