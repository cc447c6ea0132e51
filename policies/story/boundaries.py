"""The user's boundaries: matching their terms in a text, and bounding the size of refusals in a prompt."""

import re
from collections.abc import Iterable, Sequence
from functools import lru_cache

from fabula.policies.story.similarity import is_unspaced, split_tokens
from fabula.scenarios.persona import Boundary

MAX_REFUSALS_CHARACTERS = 2_400
_MAX_REFUSAL_LENGTH, _MIN_TRUNCATED_LENGTH = 240, 40
_SEPARATOR = "[,;、，；]"
_CLAUSE_SEPARATOR = re.compile(rf"{_SEPARATOR}|[.!]\s|[。！\n]|\b(?:n?or|and)\b|或者|或", re.IGNORECASE)
_NEGATION = re.compile(
    r"^\s*(?:please |请|i )?(?:(?:no|nothing|avoid|never|not|don['’‘ʼ`´]?t|do not|without)\b|不要|别|避免|禁止)\s*"
    r"(?:ever\s+)?(?:want\b(?: to (?:hear|see|talk)\b)?\s*)?"
    r"(?:(?:talk of|talk about|mention of|mentions of|mention|about|bring up|include)\b|提到|提起|提|出现|写)?",
    re.IGNORECASE,
)
_FILLER = re.compile(
    r"^\s*(?:(?:keep|leave)\s+(?=.*\bout of\b))?(?:(?:the|an?|any|more)\s+)*(?!please)"
    r"|(?:\bplease|\bout of (?:it|this|the story))[\s.!]*$",
    re.IGNORECASE,
)


def normalize_boundary(value: str | Boundary) -> Boundary:
    """Derive missing terms from the text: "No hospitals or needles" gets `hospitals` and `needles`."""
    boundary = Boundary(value) if isinstance(value, str) else value
    if boundary.terms:  # one entry may contain several terms
        parts = re.split(_SEPARATOR, ",".join(boundary.terms))
    else:
        parts = [_FILLER.sub("", _NEGATION.sub("", clause)) for clause in _CLAUSE_SEPARATOR.split(boundary.text)]
    return Boundary(boundary.text, tuple(term for part in parts if (term := part.strip(" .。!！"))))


@lru_cache(maxsize=2_048)  # each fork and each resume of a story checks all its replies again
def _normalize_text(text: str) -> str:
    stems = (token.removesuffix("s") if len(token) > 3 else token for token in split_tokens(text))  # drops plurals
    return "".join(stem if is_unspaced(stem) else f" {stem} " for stem in stems)


def find_boundary_terms(text: str, boundaries: Iterable[Boundary]) -> list[str]:
    """Return the terms of `boundaries` that occur in `text` as whole words."""
    terms = [term for boundary in boundaries for term in boundary.terms]
    normalized_text = _normalize_text(text) if terms else ""
    return [term for term in terms if (normalized_term := _normalize_text(term)) and normalized_term in normalized_text]


def add_refusal(refusals: Sequence[str], refusal: str) -> tuple[str, ...]:
    """Only an exact duplicate is skipped: two refusals that differ in one word may refuse different things."""
    refusal = refusal[:_MAX_REFUSAL_LENGTH]
    is_duplicate = split_tokens(refusal) in map(split_tokens, refusals)
    return tuple(refusals) if is_duplicate or not refusal else (*refusals, refusal)


def truncate_refusals(refusals: Sequence[str]) -> list[str]:
    """Return `refusals` for a prompt. If they exceed the size limit, each is truncated and none is dropped."""
    if sum(map(len, refusals)) <= MAX_REFUSALS_CHARACTERS:
        return list(refusals)
    max_length = max(_MIN_TRUNCATED_LENGTH, MAX_REFUSALS_CHARACTERS // len(refusals))
    return [refusal[:max_length] for refusal in refusals]
