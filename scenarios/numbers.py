"""Parses numbers in common notations: `.7`, `+1`, `0,7`, `1,000,000`."""

import re
import unicodedata

_UNGROUPED = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)(e[+-]?\d{1,2})?", re.IGNORECASE)
_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}([.,])\d{3}(\1\d{3})+")
_AMBIGUOUS = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")


def has_ambiguous_separator(text: str) -> bool:
    """Return True for text such as `1,200` or `1.200`, which is 1200 in some locales and 1.2 in others."""
    return bool(_AMBIGUOUS.fullmatch(text))


def parse_number(raw_text: str, decimal_marks: str = ".") -> float:
    """Raise ValueError if `raw_text` is invalid, or ambiguous with a separator that is not in `decimal_marks`."""
    text = unicodedata.normalize("NFKC", raw_text).strip().replace("−", "-")
    digits, decimal = re.sub("[.,]", "", text), text.replace(",", ".")
    if has_ambiguous_separator(text) and text[-4] not in decimal_marks:
        raise ValueError(f"{text!r} could be {digits} or {float(decimal):g}; write {digits} or {decimal}0")
    if _GROUPED.fullmatch(text):
        return float(digits)
    if not _UNGROUPED.fullmatch(text):
        raise ValueError(f"{raw_text[:40]!r} is not a number; write it in digits")
    return float(decimal)
