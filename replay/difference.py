"""Finds the paths at which two values differ."""

from collections.abc import Iterator
from typing import Any

import msgspec

_CHARS_BEFORE, _CHARS_AFTER = 25, 55


class Difference(msgspec.Struct, frozen=True):
    path: str
    a: Any
    b: Any

    def get_excerpts(self) -> tuple[str, str]:
        """Return an excerpt of each value, starting shortly before the first character that differs."""
        a, b = str(self.a), str(self.b)
        start = next((index for index, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))
        window = slice(max(0, start - _CHARS_BEFORE), start + _CHARS_AFTER)
        return _format_excerpt(a, window), _format_excerpt(b, window)

    def describe(self, label_a: str, label_b: str) -> str:
        a, b = self.get_excerpts()
        return f"{self.path or 'the value'} is {a!r} {label_a} and {b!r} {label_b}"


def _format_excerpt(text: str, window: slice) -> str:
    return f"{'…' * (window.start > 0)}{text[window]}{'…' * (window.stop < len(text))}"


def iter_differences(a: Any, b: Any) -> Iterator[Difference]:
    plain_a, plain_b = msgspec.json.decode(msgspec.json.encode([a, b]))
    return _compare(plain_a, plain_b, "")


def describe_first_difference(logged: Any, current: Any) -> str | None:
    return next((difference.describe("in the log", "now") for difference in iter_differences(logged, current)), None)


def _compare(a: Any, b: Any, path: str) -> Iterator[Difference]:
    if a == b:
        return
    if isinstance(a, list) and isinstance(b, list) and len(a) == len(b):
        a, b = dict(enumerate(a)), dict(enumerate(b))
    if isinstance(a, dict) and isinstance(b, dict):
        for key in a | b:
            yield from _compare(a.get(key), b.get(key), f"{path}.{key}".lstrip("."))
    else:
        yield Difference(path, a, b)
