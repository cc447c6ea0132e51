"""The answer schema of a story passage, shared by the opening and the replies."""

import re
from functools import cache
from typing import Annotated, Any

from msgspec import Struct

from fabula.agents.messages import Brief, Characters, Line
from fabula.agents.models.schema import build_literal_type, extend_struct, hint_item_count, hint_length

MAX_LINES, MAX_CHOICES = 4, 3
MIN_NARRATION_BYTES = 400

Choice = Annotated[str, hint_length(60)]
Choices = Annotated[tuple[Choice, ...], hint_item_count(2, MAX_CHOICES)]


class SpokenLine(Struct, kw_only=True):
    speaker: str
    text: Annotated[str, hint_length(240)]


def build_narration_type(brief: Brief) -> Any:
    """Return a string type with a minimum length, without which a small model stops after a sentence or two.

    The minimum is in bytes, because the scripts that need more bytes for a character need fewer characters.
    """
    bytes_per_character = round(len(brief.seed.encode()) / len(brief.seed)) if brief.seed else 1
    return _build_narration_type(MIN_NARRATION_BYTES // bytes_per_character)


@cache
def _build_narration_type(min_characters: int) -> Any:
    return Annotated[str, hint_length(900, min_characters=min_characters)]


def build_lines_type(characters: Characters) -> Any:
    """Return the type of `lines`. The protagonist is not a valid speaker, so no answer can speak for the user."""
    names = [character.name for character in characters.others]
    line_type = extend_struct(SpokenLine, speaker=build_literal_type(names or ["nobody"]))
    return Annotated[tuple[line_type, ...], hint_item_count(0, MAX_LINES if names else 0)]  # type: ignore[valid-type]


def convert_lines(lines: tuple[SpokenLine, ...]) -> tuple[Line, ...]:
    return tuple(Line(line.speaker, line.text) for line in lines[:MAX_LINES])


def clean_choices(choices: tuple[str, ...]) -> tuple[str, ...]:
    """Strip the model's numbering from `choices`, which are numbered when they are displayed."""
    return tuple(re.sub(r"^\d[.)]\s+", "", choice) for choice in choices[:MAX_CHOICES])


def render_draft(partial: dict[str, Any]) -> str:
    """Return the displayable text of the streaming answer `partial`, which has not been validated."""
    narration, lines = partial.get("narration"), partial.get("lines")
    paragraphs = [narration] if isinstance(narration, str) else []
    if isinstance(lines, list) and partial.get("user_signal") != "danger":
        complete_lines = [line for line in lines if isinstance(line, dict) and line.get("speaker") and line.get("text")]
        paragraphs += [f"{line['speaker']}: {line['text']}" for line in complete_lines[:MAX_LINES]]
    return "\n\n".join(paragraphs)
