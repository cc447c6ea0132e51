"""Measures how similar an artifact is to the recent ones."""

from collections.abc import Sequence, Set

from fabula.policies.story.similarity import compute_jaccard

NOVELTY_WINDOW = 6
MAX_TAG_SIMILARITY = 0.6


def compute_tag_similarity(tags: Set[str], earlier: Sequence[Set[str]]) -> float:
    return max((compute_jaccard(tags, other) for other in earlier[-NOVELTY_WINDOW:]), default=0.0)
