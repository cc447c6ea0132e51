"""The persona of a simulated user: their background, needs and boundaries."""

from importlib.resources import files
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from fabula.scenarios.errors import DocumentError, suggest_choices
lazy from fabula.scenarios import documents

MAX_TURNS = 1_000
MAX_PERSONA_CHARACTERS = 20_000
DEFAULT_PERSONA = "lighthouse"
ORIGINAL_PERSONAS = ("allotment", "auditor", "greenhouse", "joiner", "kiln", "lighthouse", "unsent", "waiting")

Turns = Annotated[int, Meta(ge=1, le=MAX_TURNS)]
Phrase = Annotated[str, Meta(min_length=1, max_length=300)]
Passage = Annotated[str, Meta(min_length=1, max_length=4_000)]
Description = Any  # text, a list or named fields: it is only ever shown to a model


class Boundary(Struct, frozen=True):
    """A comfort boundary. The story violates it if any of `terms` appears in it."""

    text: Phrase
    terms: Annotated[tuple[Phrase, ...], Meta(max_length=50)] = ()


class EndCondition(Struct, frozen=True):
    type: str = ""
    max_user_turns: Turns | None = None
    satisfaction_signal: Description = ""


class ScriptedAction(Struct, frozen=True):
    """An action that the persona takes at `turn`, regardless of the story."""

    turn: Turns
    does: Literal["say", "refusal", "slow", "danger", "leave"]
    text: Annotated[str, Meta(max_length=4_000)] = ""

    def __post_init__(self) -> None:
        if not self.text and self.does != "leave":
            raise ValueError("the field 'text' is missing; add what the persona says")


class Persona(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The story's actors see `seed`, `background`, `demographics`, `boundaries`, `keywords` and `language`.

    Only the simulated user and the Judge see the other fields.
    """

    id: Annotated[str, Meta(max_length=100)] = ""
    display_name: Annotated[str, Meta(max_length=100)] = ""
    language: Annotated[str, Meta(max_length=50)] = ""
    emotional_need: Description
    seed: Annotated[str, Meta(max_length=4_000)] = ""
    background: Description = ""
    demographics: Description = ""
    boundaries: Annotated[tuple[Phrase | Boundary, ...], Meta(max_length=50)] = ()
    keywords: Annotated[tuple[Phrase, ...], Meta(max_length=30)] = ()
    big_five: Description = ""
    conversation_style: Description = ""
    clarifying_question_style: Description = ""
    goals: Description = ""
    resistance_patterns: Description = ""
    end_condition: EndCondition = EndCondition()
    script: tuple[ScriptedAction, ...] = ()

    def __post_init__(self) -> None:
        if not format_description(self.emotional_need):
            raise ValueError("the field 'emotional_need' is empty; say what the persona needs from a story")
        if len({action.turn for action in self.script}) < len(self.script):
            raise ValueError("the field 'script' has two moments for one turn; keep one")
        if len(msgspec.json.encode(self).decode()) > MAX_PERSONA_CHARACTERS:
            raise ValueError(f"the persona is over {MAX_PERSONA_CHARACTERS:,} characters; shorten it")


def format_description(value: Description) -> str:
    """Flatten text, a list or named fields into one string."""
    if isinstance(value, dict):
        return "; ".join(f"{str(key).replace('_', ' ')}: {format_description(item)}" for key, item in value.items())
    if isinstance(value, list | tuple):
        return "; ".join(filter(None, map(format_description, value)))
    return "" if value is None else str(value).strip()


def list_builtin_personas() -> dict[str, Path]:
    directory = Path(str(files("fabula.scenarios") / "personas"))
    return {path.stem: path for path in sorted(directory.glob("*.yaml"))}


def load_persona(name: str | Path) -> Persona:
    """Return the built-in persona `name`, or the persona in that file."""
    builtin_paths = list_builtin_personas()
    path = builtin_paths.get(name.lower(), Path(name)) if isinstance(name, str) else name
    if not path.suffix and len(path.parts) <= 1 and not path.is_file():
        raise DocumentError(f"there is no persona or file {str(name)!r}; {suggest_choices(str(name), builtin_paths)}")
    persona = documents.load_document(path, Persona)
    return persona if persona.id else msgspec.structs.replace(persona, id=path.stem)
