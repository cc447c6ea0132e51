"""How a person plays a story."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any

from msgspec import Meta, Struct

from fabula.agents import messages
from fabula.agents.kind import Player
from fabula.agents.messages import Brief, Reply
from fabula.agents.story.user import build_said
from fabula.agents.validation import reraise_as_bad_input
from fabula.bus.log.events import Event, Message
from fabula.policies.story.boundaries import normalize_boundary
from fabula.scenarios.conversion import convert
from fabula.scenarios.persona import Passage, Phrase


class _Request(Struct):
    about: Passage
    profile: Annotated[str, Meta(max_length=4_000)] = ""
    boundaries: Annotated[tuple[Phrase, ...], Meta(max_length=50)] = ()
    keywords: Annotated[tuple[Phrase, ...], Meta(max_length=30)] = ()
    language: Annotated[str, Meta(max_length=50)] = ""


def build_brief(about: str, options: Mapping[str, Any]) -> Brief:
    """Return the first input of a person's story. Raise BadInput if a value is over its limit."""
    with reraise_as_bad_input():
        request = convert({"about": about, **options}, _Request, "the story's request")
    boundaries = tuple(map(normalize_boundary, request.boundaries))
    return Brief(request.about, request.profile, boundaries, request.keywords, request.language)


class StoryPlayer(Player[Reply]):
    reply_type = Reply

    def build_inputs(self, text: str, reply: Reply, events: Sequence[Event[Any]], *, finish: bool) -> Sequence[Message]:
        return [build_said(text, reply.choices, wants_ending=finish)]

    def describe_message(self, message: object) -> dict[str, Any] | None:
        match message:
            case messages.Foundation(title=title):
                return {"kind": "title", "title": title}
            case messages.Intake(questions=questions, keywords=keywords):
                return {"kind": "intake", "questions": questions, "keywords": keywords}
            case messages.IntakeAnswered():
                return {"kind": "built", "stage": "your answers"}
            case messages.World(setting=setting, characters=cast):
                people = [{"name": person.name, "role": person.role} for person in (cast.protagonist, *cast.others)]
                return {"kind": "world", "place": setting.place, "period": setting.period, "cast": people}
            case messages.Remembered(story=state):
                return {"kind": "clues", "clues": state.clues}
            case messages.Said(text=text):
                return {"kind": "said", "text": text}
            case Reply(narration=text, lines=lines, choices=choices, user_signal=signal, finale=finale):
                flags = {"danger": signal == "danger", "last": finale}
                return {"kind": "reply", "text": text, "lines": lines, "choices": choices} | flags
            case messages.ArtifactUsed(title=title, action=action):
                return {"kind": "used", "text": f"{title}: {action}"}
        stage = messages.BUILDING_STAGES.get(type(message))
        return {"kind": "built", "stage": stage} if stage else super().describe_message(message)
