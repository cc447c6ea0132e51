"""Detects a domain's traits in English or Chinese text by keyword matching."""

import re
from collections.abc import Iterable
from functools import lru_cache
from typing import Literal, NamedTuple

Language = Literal["en", "zh"]
RiskTolerance = Literal["low", "medium", "high"]
RISK_STATEMENTS: dict[RiskTolerance, tuple[str, ...]] = {
    "low": ("I like to play it safe.", "我喜欢稳妥一点。"),
    "high": ("I am happy to take a chance.", "我愿意冒点险。"),
}
_RISK_KEYWORDS: dict[RiskTolerance, tuple[str, ...]] = {
    "low": ("play it safe", "no surprises", "cautious", "risk averse", "稳妥", "保险"),
    "high": ("take a chance", "take risks", "adventurous", "冒点险", "冒险"),
}
_CLAUSE_END = re.compile(r"[.,;:!?\n。，；！？、]|\bbut\b|但")
_NEGATION = re.compile(
    r"(\b(no|not|never|without|nothing|hardly|barely|far from)|n['’]t)\b(\W+\w+){0,4}\W*$"
    r"|(\bnot|n['’]t) think\b|(不(?!错)|没(?!问题)|[别无]).{0,3}$"
)
_DISLIKE = re.compile(r"\b(hate|dislike|avoid|sick of|tired of)\w*\b(\W+\w+){0,2}\W*$|(讨厌|避开).{0,2}$")
_NO_PROBLEM = re.compile(r"\w*\s+(is|are) (fine|ok|okay|good)\b|(没问题|没事|不疼|很好)")
_ATTITUDE_VERB = re.compile(r"\b(love|like|enjoy|mind)\b(\W+\w+){0,1}\W*$")
_HAN = re.compile("[\u4e00-\u9fff]")


def detect_language(text: str) -> Language:
    return "zh" if _HAN.search(text) else "en"


def fold_case(text: str) -> str:
    return text.casefold().replace("\xa0", " ")  # text pasted from a web page often has no-break spaces


def compile_keywords(keywords: Iterable[str]) -> re.Pattern[str]:
    """Return a pattern for any of `keywords`. An English one matches as a word prefix, so `knee` matches `knees`."""
    patterns = ((r"(?<![a-z])" if word.isascii() else "") + re.escape(word.casefold()) for word in keywords)
    return re.compile("|".join(patterns) or "(?!)")


def detect_stance(pattern: re.Pattern[str], text: str) -> bool | None:
    """Return False if the last clause that matches `pattern` negates it, True if it does not, and None if none does."""
    stance = None
    for clause in _CLAUSE_END.split(fold_case(text)):
        if match := pattern.search(clause):
            stance = not _NEGATION.search(clause[: match.start()])
    return stance


class TraitMentions(NamedTuple):
    """Traits are in order of first mention."""

    affirmed: tuple[str, ...] = ()
    denied: tuple[str, ...] = ()
    risk_tolerance: RiskTolerance | None = None


class Lexicon:
    def __init__(self, *traits: tuple[str, tuple[str, ...], tuple[str, ...], tuple[str, ...]]) -> None:
        """Each of `traits` is a trait's name, statements, keywords and aversions."""
        self._statements = {text.casefold(): name for name, statements, _, _ in traits for text in statements}
        longest_first = sorted(self._statements, key=len, reverse=True)
        self._statement_pattern = re.compile(f"({'|'.join(map(re.escape, longest_first))})")
        self._trait_patterns = [
            (name, compile_keywords([*keywords, name.replace("_", " "), name]), compile_keywords(aversions))
            for name, _, keywords, aversions in traits
        ]
        self._risk_patterns = {level: compile_keywords(keywords) for level, keywords in _RISK_KEYWORDS.items()}
        self.find_traits = lru_cache(maxsize=2_048)(self._find_traits)

    def _find_traits(self, text: str) -> TraitMentions:
        stances: dict[str, bool] = {}
        for part in self._statement_pattern.split(fold_case(text)):
            if part in self._statements:
                stances[self._statements[part]] = True
                continue
            for clause in filter(str.strip, _CLAUSE_END.split(part)):
                for name, keywords, aversions in self._trait_patterns:
                    if (stance := _detect_trait_stance(keywords, aversions, clause)) is not None:
                        stances[name] = stance
        return TraitMentions(
            tuple(name for name, is_affirmed in stances.items() if is_affirmed),
            tuple(name for name, is_affirmed in stances.items() if not is_affirmed),
            next((level for level, pattern in self._risk_patterns.items() if detect_stance(pattern, text)), None),
        )


def _detect_trait_stance(keywords: re.Pattern[str], aversions: re.Pattern[str], clause: str) -> bool | None:
    if match := aversions.search(clause):
        verb = _ATTITUDE_VERB.search(prefix := clause[: match.start()])
        return not verb or bool(_NEGATION.search(prefix)) != (verb[1] == "mind")
    if match := keywords.search(clause):
        prefix = clause[: match.start()]
        return not (_NEGATION.search(prefix) or _DISLIKE.search(prefix) or _NO_PROBLEM.match(clause, match.end()))
    return None


build_lexicon = lru_cache(maxsize=64)(Lexicon)
