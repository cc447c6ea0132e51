"""Decides when a story should advance, and detects whether it did."""

from collections.abc import Sequence
from enum import IntEnum
from typing import Annotated, Literal

from msgspec import Meta, Struct

from fabula.policies.story.similarity import compute_similarity, find_first_repeat, find_repeated_phrase

Exchange = Annotated[int, Meta(ge=1)]


class Level(IntEnum):
    UNFOLD = 0
    QUICKEN = 1
    PREPARE = 2
    SHIFT = 3
    CLOSE = 4


class PacingRules(Struct, frozen=True):
    """The exchanges at which levels 1 to 3 begin, and the `similarity` from which two texts count as a repeat."""

    profile: Literal["default", "benchmark"] = "default"
    quicken: Exchange = 5
    prepare: Exchange = 7
    shift: Exchange = 8
    similarity: Annotated[float, Meta(gt=0, le=1)] = 0.7

    def __post_init__(self) -> None:
        if not self.quicken <= self.prepare <= self.shift:
            raise ValueError("the exchanges are out of order; make quicken <= prepare <= shift")


def compute_level(
    rules: PacingRules, *, exchange: int, last_shift: int, closing_exchange: int, is_stagnant: bool, is_urgent: bool
) -> Level:
    """Stagnation adds a level, but only the turn limit closes a story."""
    if exchange >= closing_exchange:
        return Level.CLOSE
    if is_urgent:
        return Level.SHIFT
    count = exchange if rules.profile == "benchmark" else exchange - last_shift
    reached = sum(count >= start for start in (rules.quicken, rules.prepare, rules.shift))
    return Level(min(reached + is_stagnant, Level.SHIFT))


def detect_stagnation(
    rules: PacingRules, choices: Sequence[Sequence[str]], lines: Sequence[str], summaries: Sequence[str]
) -> tuple[str, ...]:
    """Return descriptions of repetition in the story. Each sequence is in chronological order."""
    symptoms = []
    earlier = [choice for turn_choices in choices[:-1] for choice in turn_choices]
    if choices and (choice := find_first_repeat(choices[-1], earlier, rules.similarity)):
        symptoms.append(f'the choice "{choice}" has been offered before')
    if phrase := find_repeated_phrase(lines):
        symptoms.append(f'characters keep saying "{phrase}"')
    if len(summaries) >= 2 and compute_similarity(*summaries[-2:]) >= rules.similarity:
        symptoms.append("the last two exchanges came to the same thing")
    return tuple(symptoms)


def is_real_shift(rules: PacingRules, changes: Sequence[str], earlier: Sequence[str]) -> bool:
    """Return whether any of `changes` is more than a restatement of one in `earlier`."""
    return any(change and not find_first_repeat([change], earlier, rules.similarity) for change in changes)
