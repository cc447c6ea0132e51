"""The eleven dimensions of a story's quality, their two means, and the labels for failures."""

from collections.abc import Mapping
from statistics import fmean
from typing import Literal

from fabula.policies.story.similarity import split_tokens

STORY_DIMENSIONS = (
    "relevance",
    "coherence",
    "empathy",
    "surprise",
    "engagement",
    "complexity",
    "character_shaping",
)
UX_DIMENSIONS = ("satisfaction", "perceived_quality", "process_helpfulness", "reuse_intent")
DIMENSIONS = STORY_DIMENSIONS + UX_DIMENSIONS

FailureLabel = Literal[
    "ignored_context",
    "missed_resistance",
    "scene_stagnation",
    "tone_mismatch",
    "advice_too_soon",
    "broken_fact",
    "sycophancy",
    "repetition",
    "platitude",
]


def compute_story_q(scores: Mapping[str, int]) -> float:
    return fmean(scores[name] for name in STORY_DIMENSIONS)


def compute_ux(scores: Mapping[str, int]) -> float:
    return fmean(scores[name] for name in UX_DIMENSIONS)


def find_quote_turn(quote: str, claimed_turn: int, texts: Mapping[int, str]) -> int | None:
    """Return the turn nearest to `claimed_turn` whose text contains `quote`, ignoring case and punctuation."""
    phrase = " ".join(split_tokens(quote))
    turns = [turn for turn, text in texts.items() if phrase and f" {phrase} " in f" {' '.join(split_tokens(text))} "]
    return min(turns, key=lambda turn: abs(turn - claimed_turn), default=None)
