"""Converts plain values to typed ones, normalizing the spelling of field names and numbers."""

import re
import unicodedata
from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import Any

import msgspec
from msgspec import inspect

from fabula.scenarios.errors import DocumentError, suggest_choices
from fabula.scenarios.numbers import has_ambiguous_separator, parse_number

_MAX_RATE = 1e6  # a field with a higher bound is an amount, such as a budget, in which 1.455 may mean 1455
_TYPE_DESCRIPTIONS = {
    "`str`": "text",
    "`int`": "a whole number",
    "`float`": "a number",
    "`bool`": "true or false",
    "`array`": "a list",
    "`object`": "named fields",
}
_get_type_info: Callable[[Any], inspect.Type] = lru_cache(maxsize=64)(inspect.type_info)


def convert[T](data: Any, target_type: type[T], source: str) -> T:
    """Return `data` as `target_type`, ignoring the case of field names and literals. Errors start with `source`."""
    try:
        return _convert({} if data is None else data, target_type, "")
    except DocumentError as error:
        problem = str(error)
    except UnicodeError, RecursionError:
        problem = "it holds broken characters or is nested too deep; write it as plain UTF-8 text"
    raise DocumentError(f"{source}: {problem}")


def _convert[T](data: Any, target_type: type[T], path: str) -> T:
    data = _normalize_value(data, _get_type_info(target_type), path)
    msgspec.json.encode(data)  # rejects text that cannot be written to a log
    try:
        return msgspec.convert(data, target_type, strict=False)
    except msgspec.ValidationError as error:
        message, _, subpath = str(error).partition(" - at `")
        location = f"{path}{subpath.rpartition('$')[2].rstrip('`')}".lstrip(".")
        raise DocumentError(f"{location}: {_format_error(message)}" if location else _format_error(message)) from None


def _format_error(message: str) -> str:
    if missing := re.fullmatch(r"Object missing required field `(.*)`", message):
        return f"the field {missing[1]!r} is missing; add it"
    message = message.replace(" | null", "").replace("Expected", "expected")
    for type_name, description in _TYPE_DESCRIPTIONS.items():
        message = message.replace(type_name, description)
    return message if ";" in message else f"{message}; correct the value"


def normalize_name(name: object) -> str:
    """Return `name` in snake case: `Max Tokens` and `max-tokens` both become `max_tokens`."""
    return re.sub(r"[\s-]+", "_", unicodedata.normalize("NFKC", str(name)).strip().lower())


def build_unique_dict(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    result: dict[str, Any] = {}
    for key, value in pairs:
        if key in result:
            raise DocumentError(f"the field {key!r} is given twice; keep one")
        result[key] = value
    return result


def _normalize_value(value: Any, type_info: inspect.Type, path: str) -> Any:
    prefix = f"{path}: " if path else ""
    match type_info, value:
        case inspect.Metadata(type=inner), _:
            return _normalize_value(value, inner, path)
        case inspect.UnionType(types=members), _:
            for member in members:
                # A scalar is wrapped in a list, except in a union, where it may already be valid.
                if isinstance(value, list) or not isinstance(member, inspect.CollectionType):
                    value = _normalize_value(value, member, path)
        case inspect.StructType(fields=fields), dict():
            types = {field.encode_name: field.type for field in fields}
            values = build_unique_dict((normalize_name(key), item) for key, item in value.items())
            for name in sorted(values.keys() - types.keys()):
                raise DocumentError(f"{prefix}unknown field {name[:80]!r}; {suggest_choices(name, types)}")
            return {
                name: _normalize_value(item, types[name], f"{path}.{name}".lstrip("."))
                for name, item in values.items()
                if item is not None
            }
        case inspect.DictType(key_type=key_type, value_type=inner), dict():
            pairs = ((_normalize_value(key, key_type, path), item) for key, item in value.items())
            if isinstance(inner, inspect.StructType):  # converted here, because msgspec's errors omit the key
                return build_unique_dict((key, _convert(item, inner.cls, f"{path}.{key}")) for key, item in pairs)
            return build_unique_dict((key, _normalize_value(item, inner, f"{path}.{key}")) for key, item in pairs)
        case inspect.CollectionType(item_type=inner), list() | tuple() | str():
            items = enumerate([value] if isinstance(value, str) else value)
            return [_normalize_value(item, inner, f"{path}[{i}]") for i, item in items if item not in (None, "")]
        case inspect.LiteralType(values=literals), str() if all(isinstance(literal, str) for literal in literals):
            if normalize_name(value) not in literals:
                raise DocumentError(f"{prefix}unknown value {value!r}; {suggest_choices(value, map(str, literals))}")
            return normalize_name(value)
        case inspect.StrType(pattern=str(pattern)), str() if not re.search(pattern, value.strip()):
            if not re.search(pattern, normalize_name(value)):
                raise DocumentError(f"{prefix}{value[:80]!r} cannot be a name; use a few Latin letters, digits and _")
            return normalize_name(value)
        case inspect.StrType(), str():
            return value.strip()
        case inspect.IntType() | inspect.FloatType(), str():
            try:
                return _parse_numeric_field(value.strip(), type_info)
            except ValueError as error:
                raise DocumentError(f"{prefix}{error}") from None
    return value


def _parse_numeric_field(text: str, type_info: inspect.IntType | inspect.FloatType) -> float:
    """Parse `text`, using the field's type and upper bound to decide what a comma or a point means."""
    if isinstance(type_info, inspect.IntType):
        digits = text.replace(",", "") if has_ambiguous_separator(text) else text
        return int(digits) if digits.isdecimal() and len(digits) < 20 else parse_number(digits, "")
    if text.endswith("%") and type_info.le == 1:
        return parse_number(text.removesuffix("%"), ".,") / 100
    if type_info.le is not None and type_info.le < 1_000:
        return parse_number(text, ".,")
    is_amount = type_info.le is not None and type_info.le > _MAX_RATE
    return parse_number(text, "" if is_amount or text.endswith("0") else ".")  # a decimal is rarely written as 1.450
