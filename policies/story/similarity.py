"""Text similarity, for scripts with and without spaces between words."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Set
from functools import lru_cache
from itertools import pairwise
from typing import Any

_UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"  # Thai, kana and Han
_TOKEN = re.compile(rf"[{_UNSPACED}]|(?:[^\W{_UNSPACED}]++|[\u0900-\u0dff])+")  # Indic vowel signs are not \w
_UNSPACED_CHARACTER = re.compile(f"[{_UNSPACED}]")
_PHRASE_WORDS, _PHRASE_CHARACTERS = 4, 6
_MIN_PHRASE_REPEATS = 3


def split_tokens(text: str) -> list[str]:
    """Return the words of `text`, or single characters where the script has no spaces."""
    return _TOKEN.findall(unicodedata.normalize("NFKC", text).casefold())


def is_unspaced(token: str) -> bool:
    return bool(_UNSPACED_CHARACTER.match(token))


def compute_jaccard(first: Set[object], second: Set[object]) -> float:
    return len(first & second) / len(first | second) if first or second else 0.0


@lru_cache(maxsize=4_096)  # each choice is compared in several turns
def _extract_features(text: str) -> Set[str]:
    tokens = split_tokens(text)
    if text.isascii():
        return set(tokens)
    # A single character carries too little information, so unspaced scripts use bigrams.
    return {token + next_token if is_unspaced(token) else token for token, next_token in pairwise([*tokens, ""])}


def compute_similarity(first: str, second: str) -> float:
    return compute_jaccard(_extract_features(first), _extract_features(second))


def find_first_repeat(texts: Iterable[str], earlier: Iterable[str], threshold: float) -> str | None:
    """Return the first of `texts` whose similarity to one of `earlier` is at least `threshold`."""
    earlier_features = list(map(_extract_features, earlier))
    for text in texts:
        features = _extract_features(text)
        if any(compute_jaccard(features, other) >= threshold for other in earlier_features):
            return text
    return None


def _list_ngrams(tokens: list[str], length: int) -> list[tuple[str, ...]]:
    return [tuple(tokens[index : index + length]) for index in range(len(tokens) - length + 1)]


def is_copied(text: str, source: str) -> bool:
    """Return whether more than half of the four-word phrases of `text` occur in `source`."""
    phrases = set(_list_ngrams(split_tokens(text), _PHRASE_WORDS))
    return 2 * len(phrases.intersection(_list_ngrams(split_tokens(source), _PHRASE_WORDS))) > len(phrases)


def find_repeated_phrase(lines: Iterable[str]) -> str | None:
    """Return a phrase that occurs in at least _MIN_PHRASE_REPEATS of `lines`."""
    counts: Counter[str] = Counter()
    for tokens in map(split_tokens, lines):
        is_mostly_unspaced = 2 * sum(map(is_unspaced, tokens)) > len(tokens)
        length, separator = (_PHRASE_CHARACTERS, "") if is_mostly_unspaced else (_PHRASE_WORDS, " ")
        counts.update(list(dict.fromkeys(map(separator.join, _list_ngrams(tokens, length)))))
    return next((phrase for phrase, count in counts.items() if count >= _MIN_PHRASE_REPEATS), None)


def compute_f1(expected: set[Any], predicted: set[Any]) -> float:
    return 2 * len(expected & predicted) / (len(expected) + len(predicted)) if expected or predicted else 1
