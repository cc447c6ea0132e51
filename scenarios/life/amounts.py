"""Extracts values of world variables from a sentence, such as `five days`, `$1,500` or `预算八千`."""

import re
from collections.abc import Iterator
from typing import Any

from fabula.scenarios.life.domain import Domain
from fabula.scenarios.life.keywords import compile_keywords, detect_stance, fold_case

_NUMERALS = ("one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten", "eleven", "twelve")
_HAN_DIGITS = {digit: value for value, digit in enumerate("一二三四五六七八九", 1)} | {"两": 2}
_MULTIPLIERS = {"十": 10, "百": 100, "千": 1_000, "万": 10_000}
_DIGITS = r"\d{1,9}(?:[.,]\d{3}(?!\d))*(?:[.,]\d+)?(?: ?(?:k|grand|thousand)\b|[千万])?"
_NUMBER = rf"(?<![\d.,-])({_DIGITS}|[一二两三四五六七八九十百千万]{{1,8}}|\b(?:{'|'.join(_NUMERALS)})\b)"
_NO_OTHER_UNIT = r"(?![\d.,]*[ -]*(?:day|night|week|hour|%|[天日周点般些]))"
_NO_RATE = r"(?![\d.,]*[ a-z€$£]{0,9}(?:a|per|/) ?(?:day|night|person))"
_WEEKS = re.compile(rf"(?:{_NUMBER}[ -]?个?|\b(?:for|away) a |^a )(?:weeks?\b(?! (?:ago|from))|周(?![末岁后前])|星期)")
_MONEY = (
    rf"(?:budget|预算)[^\d.,;，。；]{{0,16}}?{_NUMBER}{_NO_OTHER_UNIT}{_NO_RATE}",
    rf"[$€£¥￥] ?{_NUMBER}{_NO_RATE}",
    rf"{_NUMBER} ?(?:dollars|euros|pounds|yuan|usd|eur\b|[€元块]|budget|(?<=grand)){_NO_RATE}",
)


def extract_variables(text: str, domain: Domain) -> dict[str, Any]:
    """Return the amounts in `text`, and those of its categorical values that a rule's condition uses."""
    variables: dict[str, Any] = dict(extract_amounts(text, domain))
    for name, variable in domain.variables.items():
        for value, chinese_value in zip(variable.values, variable.zh[1:] or variable.values, strict=False):
            has_rule = any(f"world.{name}" in rule.when and value in rule.when for rule in domain.rules.values())
            if has_rule and detect_stance(compile_keywords([value.replace("_", " "), chinese_value]), text):
                variables[name] = value
    return variables


def extract_amounts(text: str, domain: Domain) -> Iterator[tuple[str, float]]:
    for name, variable in domain.variables.items():
        patterns = _MONEY if name == "budget" else [rf"{_NUMBER}[ -]?个?{re.escape(word)}" for word in variable.words]
        matches = filter(None, (re.search(pattern, fold_case(text)) for pattern in patterns))
        if variable.usual and (match := next(matches, None)) and (amount := _parse_amount(match[1])):
            yield name, amount
        elif "day" in variable.words and (weeks := _WEEKS.search(fold_case(text))):
            yield name, 7 * _parse_amount(weeks[1] or "one")


def _parse_amount(text: str) -> float:
    if text in _NUMERALS:
        return _NUMERALS.index(text) + 1
    if text[0].isascii():
        digits = text.rstrip(" abcdefghijklmnopqrstuvwxyz千万")
        multiplier = _MULTIPLIERS.get(text[-1], 1_000) if digits != text else 1
        return float(re.sub(r"[.,](?=\d{3}(?!\d))", "", digits).replace(",", ".")) * multiplier
    total, digit, last_unit = 0, 0, 10
    for character in text:
        if character in _HAN_DIGITS:
            digit = _HAN_DIGITS[character]
        else:
            last_unit = _MULTIPLIERS[character]
            total = (total + digit or 1) * last_unit if character == "万" else total + (digit or 1) * last_unit
            digit = 0
    return total + digit * last_unit // 10  # 一千五 is 1,500
