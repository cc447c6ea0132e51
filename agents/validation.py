"""Argument validation, shared so that all functions accept the same forms and raise the same errors."""

from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from typing import cast

from fabula.bus.errors import BadInput
from fabula.scenarios.conversion import normalize_name
from fabula.scenarios.errors import DocumentError, suggest_choices

MAX_CONCURRENCY = 10_000


@contextmanager
def reraise_as_bad_input() -> Iterator[None]:
    try:
        yield
    except DocumentError as error:
        raise BadInput(str(error)) from None


def ensure_list[T](items: Iterable[T]) -> list[T]:
    """Return `items` as a list, wrapping a string or a non-iterable value."""
    return list(items) if isinstance(items, Iterable) and not isinstance(items, str) else [cast(T, items)]


def check_counts(maximum: int | None = None, *, minimum: int = 1, **counts: int | None) -> None:
    """Raise BadInput unless each value in `counts`, keyed by parameter name, is None or an integer in range."""
    for name, count in counts.items():
        if count is not None and not (isinstance(count, int) and minimum <= count <= (maximum or count)):
            allowed = f"{minimum} to {maximum:,}" if maximum else f"{minimum} or more"
            raise BadInput(f"`{name}=` is {count!r}; give {allowed}")


def validate_name(name: str, choices: Collection[str], kind: str, source: str) -> str:
    if (normalized_name := normalize_name(name)) not in choices:
        raise BadInput(f"{source}: unknown {kind} {name!r}; {suggest_choices(name, choices)}")
    return normalized_name


def split_names(names: str | Iterable[str]) -> list[str]:
    """Split each string in `names` at commas."""
    return [name.strip() for item in ensure_list(names) for name in item.split(",")]


def validate_names(names: str | Iterable[str], choices: Collection[str], kind: str, source: str) -> list[str]:
    return [validate_name(name, choices, kind, source) for name in split_names(names)]


def validate_text(text: str, label: str, max_length: int, min_length: int = 1) -> str:
    """Strip `text`, check its length, and replace lone surrogates, which a log cannot encode."""
    if not min_length <= len(text := text.strip()) <= max_length:
        raise BadInput(f"{label} has {len(text):,} characters; give 1 to {max_length:,}")
    return text.encode(errors="replace").decode()
