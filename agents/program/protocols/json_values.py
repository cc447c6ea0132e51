"""Encodes, decodes and reads JSON values whose shape is not trusted."""

import json
from collections.abc import Callable, Sequence
from typing import Any

import msgspec

from fabula.agents.program.protocols.base import Body

_ENCODERS = {False: msgspec.json.Encoder(), True: msgspec.json.Encoder(order="sorted")}  # by `sort_keys`


def encode_json(value: Any, *, sort_keys: bool = False) -> bytes:
    try:
        return _ENCODERS[sort_keys].encode(value)
    except UnicodeEncodeError:  # msgspec rejects a lone surrogate
        return json.dumps(value, separators=(",", ":"), sort_keys=sort_keys).encode()


def encode_json_lines(values: Sequence[Any], *, sort_keys: bool = False) -> bytes:
    """Return `encode_json` of each of `values`, followed by a line feed."""
    try:
        return _ENCODERS[sort_keys].encode_lines(values)
    except UnicodeEncodeError:
        return b"".join(encode_json(value, sort_keys=sort_keys) + b"\n" for value in values)


def format_json(value: Any) -> str:
    return encode_json(value).decode()


def decode_json(data: bytes | str) -> Any:
    """Decode `data` as leniently as the SDKs do: NaN becomes null, and a lone surrogate a question mark."""
    try:
        return msgspec.json.decode(data)
    except ValueError:
        value = json.loads(data, parse_constant=lambda _: None)
        return json.loads(json.dumps(value, ensure_ascii=False).encode(errors="replace"))


def parse_object(text: bytes | str) -> Body | None:
    """Return the JSON object in `text`, or None if it holds anything else."""
    try:
        value = decode_json(text)
    except ValueError, RecursionError:
        return None
    return value if isinstance(value, dict) else None


def get_string(fields: Body, key: str) -> str:
    return value if isinstance(value := fields.get(key), str) else ""


def get_object(fields: Body, key: str) -> Body:
    return value if isinstance(value := fields.get(key), dict) else {}


def list_objects(value: Any) -> list[Body]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def set_fields(fields: Body, **values: Any) -> Body:
    """Return `fields` with `values`: the same object if it has them already, else a shallow copy."""
    is_unchanged = all(fields.get(key) is value or fields.get(key) == value for key, value in values.items())
    return fields if is_unchanged else fields | values


def remove_fields(fields: Body, *keys: str) -> Body:
    """Return `fields` without `keys`: the same object if it has none of them, else a shallow copy."""
    return fields if fields.keys().isdisjoint(keys) else {key: fields[key] for key in fields if key not in keys}


def map_objects(value: Any, edit: Callable[[Body], Body | None]) -> Any:
    """Apply `edit` to each object in the list `value`, and drop those for which it returns None.

    Return `value` itself if `edit` returns every object itself, or if `value` is not a list.
    """
    if not isinstance(value, list):
        return value
    edited, is_changed = [], False
    for item in value:
        result = edit(item) if isinstance(item, dict) else item
        is_changed |= result is not item
        if result is not None or item is None:
            edited.append(result)
    return edited if is_changed else value
