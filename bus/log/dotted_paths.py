"""Sets values inside frozen data by dotted paths, such as `story.goal` or `lines.0.text`."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import msgspec

from fabula.bus.errors import BadInput

MAX_DEPTH = 20


def apply_patch[T](value: T, changes: Mapping[str, Any], *, allow_new_keys: bool = False) -> T:
    """Return a copy of `value` with `changes`, validated against its type. The empty path replaces the whole value."""
    result: Any = value
    for path, new_value in changes.items():
        keys = path.split(".") if path else []
        if len(keys) > MAX_DEPTH:
            raise BadInput(f"the path {path[:60]!r} has over {MAX_DEPTH} parts; shorten it")
        result = _set_value(result, keys, new_value, path, allow_new_keys)
    try:
        return msgspec.convert(msgspec.to_builtins(result), type(value), strict=False)
    except (msgspec.ValidationError, TypeError) as error:
        raise BadInput(f"{', '.join(changes)}: {error}; give a valid value") from None


def _set_value(node: Any, keys: list[str], value: Any, path: str, allow_new_keys: bool) -> Any:
    if not keys:
        return _parse_value(node, value)
    key, *rest = keys
    if isinstance(node, list | tuple):
        if not key.isdecimal() or (index := int(key)) >= len(node):
            raise BadInput(f"{path}: {key!r} is not a zero-based index into a list of {len(node)}")
        return [*node[:index], _set_value(node[index], rest, value, path, allow_new_keys), *node[index + 1 :]]
    fields = node
    if isinstance(node, msgspec.Struct):
        fields = {name: item for name, item in msgspec.structs.asdict(node).items() if item is not msgspec.UNSET}
    if not isinstance(fields, dict):
        raise BadInput(f"{path}: the parent of {key!r} has no fields; set it as a whole")
    if key not in fields and not allow_new_keys:
        raise BadInput(f"{path}: there is no field {key!r}; the choices are {', '.join(map(str, fields))}")
    return fields | {key: _set_value(fields.get(key, {} if rest else None), rest, value, path, allow_new_keys)}


def _parse_value(old_value: Any, new_value: Any) -> Any:
    """Decode a string as JSON where it replaces a non-string, because every command-line value is a string."""
    if isinstance(old_value, str) or not isinstance(new_value, str):
        return new_value
    with suppress(msgspec.DecodeError, RecursionError):
        decoded = msgspec.json.decode(new_value)
        if old_value is not None or isinstance(decoded, list | dict):
            return decoded
    return new_value
