"""Describes how a request, a tool's result or an output differs from the logged one."""

import difflib
import json
import operator
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from itertools import zip_longest

from fabula.bus.log.requests import SEPARATOR
from fabula.replay.difference import Difference

_MAX_COMPARED_LINES, _MAX_DIFF_LINES, _MAX_LINE_LENGTH = 2_000, 60, 160
IsEquivalent = Callable[[str, str], bool]


def describe_difference(
    logged: Mapping[str, str],
    current: Mapping[str, str],
    is_equivalent: IsEquivalent = operator.eq,
    labels: tuple[str, str] | None = None,
) -> tuple[str, str]:
    """Return a line about the first of the texts that differs, and a unified diff of all that do.

    `labels` name the two sides, if they are not the log and the current run.
    """
    summaries, lines = list[str](), list[str]()
    for name in dict.fromkeys([*logged, *current]):
        old, new = (texts[name].split(SEPARATOR) if texts.get(name) else [] for texts in (logged, current))
        new[: len(old)] = [a if is_equivalent(a, b) else b for a, b in zip(old, new, strict=False)]
        if old == new:
            continue
        index = next(index for index, (a, b) in enumerate(zip_longest(old, new)) if a != b)
        location = f"{name}[{index}]" if name in ("messages", "tools") else name
        excerpts = Difference(location, *(SEPARATOR.join(paragraphs[index : index + 1]) for paragraphs in (old, new)))
        summaries.append(excerpts.describe(*labels or ("in the log", "now")))
        old_lines, new_lines = (
            [*_iterate_lines(paragraphs[index:])][:_MAX_COMPARED_LINES] for paragraphs in (old, new)
        )
        old_header, new_header = (f"{label}: {location}" for label in labels or ("log", "now"))
        lines += difflib.unified_diff(old_lines, new_lines, old_header, new_header, lineterm="")
    omitted = [f"… and {len(lines) - _MAX_DIFF_LINES:,} more lines"] * (len(lines) > _MAX_DIFF_LINES)
    return next(iter(summaries), "its order or an id differs"), "\n".join([*lines[:_MAX_DIFF_LINES], *omitted])


def _iterate_lines(paragraphs: list[str]) -> Iterator[str]:
    """Yield JSON with one field in a line, and break long lines, so that a small change gives a short diff."""
    for paragraph in paragraphs:
        text = paragraph
        with suppress(ValueError, RecursionError):
            text = json.dumps(json.loads(paragraph), ensure_ascii=False, indent=1).replace("\\n", "\n")
        for line in text.splitlines():
            yield from (line[start : start + _MAX_LINE_LENGTH] for start in range(0, len(line) or 1, _MAX_LINE_LENGTH))
