"""The person whom a team asks: what they see, and the actor that answers in their place in a fork."""

from collections.abc import Iterable, Sequence
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from fabula.agents import prompts
from fabula.agents.kind import Player
from fabula.agents.members import PERSON_ROLE
from fabula.agents.models.model import Model
from fabula.agents.roles import RecordedAnswer, RoleSettings
from fabula.agents.team.messages import AgentSpoke, InputRequested, PersonLeft, PersonSaid, TeamTask
from fabula.bus.log.events import Event, Message, Start
from fabula.bus.log.requests import compute_key
from fabula.bus.runtime.actor import Actor
from fabula.bus.runtime.context import Context

_MAX_EXTRA_ANSWERS = 3  # beyond those that the person gave
_RECENT_LINES = 30


class TeamReply(Message, frozen=True, tag="team_reply"):
    """The agents' `messages` since the person's last answer. It is never logged.

    `awaiting` is the name by which the team now asks for an answer, or None if it has ended.
    """

    messages: tuple[AgentSpoke, ...]
    awaiting: str | None

    @property
    def text(self) -> str:
        """The text of the last message."""
        return self.messages[-1].text if self.messages else ""


class TeamPlayer(Player[TeamReply]):
    leave_type = PersonLeft
    reply_type, role = TeamReply, PERSON_ROLE

    def is_playable(self, start: Start) -> bool:
        return True


class Dialogue(Struct, frozen=True):
    """What the person has seen: its `digest`, and the speaker and text of the task and of the recent `lines`."""

    digest: str = ""
    lines: tuple[tuple[str, str], ...] = ()
    answer_count: int = 0

    def add_message(self, message: object) -> Dialogue:
        if not isinstance(message, TeamTask | AgentSpoke | PersonSaid):
            return self
        line = (message.source if isinstance(message, AgentSpoke) else "You", message.text)
        lines = (*self.lines[:1], *self.lines[1:][-_RECENT_LINES:], line)
        return Dialogue(compute_key(self.digest, line), lines, self.answer_count + isinstance(message, PersonSaid))


class NextMessage(Struct):
    message: str
    is_finished: bool


class SubstitutePerson(Actor[Dialogue]):
    """Repeats the person's answers while the conversation is the one that they answered, and then asks a model.

    If it sends nothing, the episode waits for a real answer.
    """

    initial = Dialogue()
    hears = (TeamTask, AgentSpoke, PersonSaid)
    acts_on = (InputRequested,)
    sends = (PersonSaid, PersonLeft)

    def __init__(self, model: Model, settings: RoleSettings) -> None:
        self._model, self._settings = model, settings

    def remember(self, state: Dialogue, message: Message) -> Dialogue:
        return state.add_message(message)

    async def act(self, state: Dialogue, message: Message, context: Context) -> Sequence[Message]:
        assert isinstance(message, InputRequested)
        if text := self._settings.words.get(context.turn + 1):
            return [PersonSaid(message.source, text)]
        if not (original := self._settings.original):
            return []
        answers, index = self._settings.answers, state.answer_count
        recorded = answers[index] if index < len(answers) else None
        if original.always or (recorded and recorded.digest == state.digest and original.may_repeat(context.turn + 1)):
            if recorded and recorded.text is not None:
                return [PersonSaid(message.source, recorded.text, recorded.stand_in)]
            has_left = bool(answers and answers[-1].has_left)
            return [PersonLeft()] if has_left or original.to_the_end else []
        if not self._settings.model:
            return []
        texts = [answer.text for answer in answers if answer.text is not None]
        if index >= len(texts) + _MAX_EXTRA_ANSWERS:
            return [PersonLeft(stand_in=True)]
        prompt = prompts.render_prompt("team/person", "answer", lines=state.lines, texts=texts)
        answer = await self._model.ask(context, "answer", prompt, NextMessage)
        if answer.is_finished or not answer.message.strip():
            return [PersonLeft(stand_in=True)]
        return [PersonSaid(message.source, answer.message, stand_in=True)]

    def fallback(self, state: Dialogue, message: Message) -> None:
        """No answer is made up, so the episode stops."""


def find_open_request(messages: Sequence[Event[Any]]) -> Event[InputRequested] | None:
    """Return the request for input that the team waits on after `messages`, if there is one."""
    return messages[-1] if messages and isinstance(messages[-1].body, InputRequested) else None


def build_reply(messages: Sequence[Event[Any]]) -> TeamReply:
    bodies, request = [event.body for event in messages], find_open_request(messages)
    start = max((index for index, body in enumerate(bodies) if isinstance(body, PersonSaid)), default=0)
    spoken = tuple(body for body in bodies[start:] if isinstance(body, AgentSpoke))
    return TeamReply(spoken, request.body.source if request else None)


def list_recorded_answers(messages: Iterable[object]) -> list[RecordedAnswer]:
    """Return an item for each request for input in `messages`."""
    dialogue, answers = Dialogue(), list[RecordedAnswer]()
    for message in messages:
        if isinstance(message, InputRequested):
            answers.append(RecordedAnswer(dialogue.digest))
        elif isinstance(message, PersonSaid) and answers:
            answers[-1] = replace(answers[-1], text=message.text, stand_in=message.stand_in)
        elif isinstance(message, PersonLeft) and answers:
            answers[-1] = replace(answers[-1], has_left=True)
        dialogue = dialogue.add_message(message)
    return answers
