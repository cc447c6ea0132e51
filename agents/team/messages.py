"""The messages of an episode whose cast is the user's AutoGen team.

A turn has one agent's message, or those of the agents that a graph runs concurrently, or one answer of a person.
"""

from typing import Any, ClassVar

from msgspec import Struct

from fabula.agents.members import get_member_role
from fabula.agents.messages import Left, Vital
from fabula.agents.transcript import SUBSTITUTE_SPEAKER, USER, Entry
from fabula.bus.log.events import Message


class TeamTask(Vital, frozen=True, tag="task"):
    """If the task was not a string, `messages` has its AgentChat messages as JSON, and `text` is that of the last."""

    fixed_fields: ClassVar[tuple[str, ...]] = ("messages",)

    text: str
    messages: tuple[dict[str, Any], ...] = ()

    def headline(self) -> dict[str, Any]:
        return {"title": self.text[:100]}

    def list_entries(self, turn: int) -> tuple[Entry, ...]:
        return (Entry(turn, "user", USER, self.text),)


class TurnOpened(Message, frozen=True, tag="floor"):
    """Lets the team run until its next message."""

    opens_turn: ClassVar[bool] = True


class CallResult(Struct, frozen=True, omit_defaults=True):
    """The result of one model or tool call. A `text` of None refers to the text of the enclosing `AgentSpoke`."""

    purpose: str
    text: str | None
    more: dict[str, Any] = {}


class AgentSpoke(Vital, frozen=True, tag="spoke"):
    """An agent's message. With `steps`, the team can be restored to this point without calls, under any model.

    `remaining` counts the later messages of the same turn. `member` is the sender's role, if `source` does not imply
    it.
    """

    fixed_fields: ClassVar[tuple[str, ...]] = ("source", "steps", "remaining", "member")

    source: str
    text: str
    steps: tuple[CallResult, ...] = ()
    stand_in: bool = False
    remaining: int = 0
    member: str = ""

    @property
    def acting_role(self) -> str:
        return self.member or get_member_role(self.source)

    def headline(self) -> dict[str, Any] | None:
        return {"stand_in": True} if self.stand_in else None

    def list_entries(self, turn: int) -> tuple[Entry, ...]:
        return (Entry(turn, "line", self.source, self.text),)


class InputRequested(Vital, frozen=True, tag="input_requested"):
    """The team waits for the person named `source`, after `turn`. `steps` are the calls since the last message."""

    fixed_fields: ClassVar[tuple[str, ...]] = ("source", "turn", "steps")

    source: str
    turn: int
    steps: tuple[CallResult, ...] = ()

    def headline(self) -> dict[str, Any]:
        return {"awaiting": self.source}


class PersonSaid(Vital, frozen=True, tag="person_said"):
    """The answer to an `InputRequested`. `stand_in` is True if a model wrote it in a fork, in place of the person."""

    opens_turn: ClassVar[bool] = True
    fixed_fields: ClassVar[tuple[str, ...]] = ("source",)

    source: str
    text: str
    stand_in: bool = False

    @property
    def acting_role(self) -> str:
        return get_member_role(self.source)

    def headline(self) -> dict[str, Any]:
        return {"awaiting": None} | ({"user_stand_in": True} if self.stand_in else {})

    def list_entries(self, turn: int) -> tuple[Entry, ...]:
        return (Entry(turn, "user", SUBSTITUTE_SPEAKER if self.stand_in else self.source, self.text),)


class PersonLeft(Left, frozen=True, tag="person_left"):
    """The person ended the conversation instead of answering."""

    def list_entries(self, turn: int) -> tuple[Entry, ...]:
        return (Entry(turn, "action", USER, "(ends the conversation)"),)


class TeamFinished(Vital, frozen=True, tag="finished"):
    ends_episode: ClassVar[bool] = True

    reason: str

    def headline(self) -> dict[str, Any]:
        return {"ending": self.reason}


TEAM_MESSAGES = (TeamTask, TurnOpened, AgentSpoke, InputRequested, PersonSaid, PersonLeft, TeamFinished)
