"""Errors in user-written documents."""

import difflib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class DocumentError(ValueError):
    """Its message is one line that names the file, the field and the fix."""


def suggest_choices(value: str, choices: Iterable[str]) -> str:
    options = list(choices)
    closest = difflib.get_close_matches(value[:80].lower(), options, n=1)
    return (f"did you mean {closest[0]!r}? " if closest else "") + f"the choices are {', '.join(options)}"


@contextmanager
def prefix_errors(prefix: str) -> Iterator[None]:
    """Prepend `prefix` to the message of a DocumentError that the block raises."""
    try:
        yield
    except DocumentError as error:
        raise DocumentError(f"{prefix}{error}") from None
