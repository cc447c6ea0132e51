"""Short displays of results, for a Python prompt or a notebook."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from datetime import datetime
from functools import cache
from typing import Any, ClassVar, cast
lazy import dataclasses

from msgspec import Struct

MAX_REPR_LENGTH = 400
_MAX_STRING_LENGTH, _MAX_COLLECTION_LENGTH = 60, 100
# Control characters except tab and line feed, bidirectional overrides, and lone surrogates.
UNSAFE_CHARACTERS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


class _DataclassFields:
    """Lets `dataclasses` read a struct. With it, pandas makes a column of each field, and pytest compares by field."""

    def __get__(self, instance: object, owner: type[Struct]) -> dict[str, Any]:
        return _build_dataclass_fields(owner.__struct_fields__)


@cache
def _build_dataclass_fields(names: tuple[str, ...]) -> dict[str, Any]:
    return {field.name: field for field in dataclasses.fields(dataclasses.make_dataclass("Fields", names))}


class ShortRepr:
    """A mixin for a struct, which limits its `repr` to `MAX_REPR_LENGTH` characters, whatever its size.

    The `repr` has the `repr_fields`, by default all fields, except None, empty values, and a default of 0 or False.
    """

    __slots__ = ()
    repr_fields: ClassVar[tuple[str, ...]] = ()
    __dataclass_fields__ = _DataclassFields()

    def __repr__(self) -> str:
        return _format_struct(cast(Struct, self), MAX_REPR_LENGTH)


def _format_struct(struct: Struct, max_length: int) -> str:
    name, names, parts = type(struct).__name__, getattr(struct, "repr_fields", ()), list[str]()
    remaining_length = max_length - len(f"{name}(…)")
    for field, value in _iterate_fields(struct, names):
        part = f"{field}={_abbreviate_value(value)}"
        if (remaining_length := remaining_length - len(f"{part}, ")) < 0:
            return f"{name}({', '.join([*parts, '…'])})"
        parts.append(part)
    return f"{name}({', '.join([*parts, '…'] if names else parts)})"


def _iterate_fields(struct: Struct, names: tuple[str, ...]) -> Iterator[tuple[str, Any]]:
    defaults = dict(zip(reversed(struct.__struct_fields__), reversed(struct.__struct_defaults__), strict=False))
    for name in names or struct.__struct_fields__:
        value = getattr(struct, name)
        if value or not (isinstance(value, Collection | None) or value == defaults.get(name)):
            yield name, value


def _abbreviate_value(value: object) -> str:
    """Return a short form of `repr(value)`. A long collection is replaced by its length."""
    match value:
        case float():
            return repr(float(f"{value:.4g}"))
        case str():
            return repr(truncate_text(value, _MAX_STRING_LENGTH))
        case datetime():
            return repr(value.isoformat(timespec="seconds"))
        case Struct():
            return _format_struct(value, _MAX_COLLECTION_LENGTH)
        case Mapping() if value:
            items = (f"{_abbreviate_value(key)}: {_abbreviate_value(item)}" for key, item in value.items())
            return _format_collection("{}", items, len(value))
        case list() | tuple() if value:
            return _format_collection(
                "[]" if isinstance(value, list) else "()", map(_abbreviate_value, value), len(value)
            )
    return truncate_text(repr(value), _MAX_STRING_LENGTH)


def _format_collection(brackets: str, items: Iterable[str], item_count: int) -> str:
    text = ""
    for item in items:
        if len(text := f"{text}, {item}" if text else item) > _MAX_COLLECTION_LENGTH:
            return f"<{pluralize(item_count, 'item')}>"
    return f"{brackets[0]}{text}{brackets[1]}"


def sanitize_text(text: str) -> str:
    return UNSAFE_CHARACTERS.sub("\ufffd", text.replace("\r\n", "\n"))


def truncate_text(text: str, max_length: int | None) -> str:
    return text if max_length is None or len(text) <= max_length else f"{text[: max_length - 1]}…"


def pluralize(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
