"""Converts answer types to the strict JSON schemas that providers accept.

Lower bounds are enforced on every answer. Upper bounds only guide the model and the actor trims the excess, since a
surplus item does not justify a second call.
"""

import json
from collections.abc import Iterable
from functools import lru_cache, partial
from typing import Any, Literal

import msgspec
from msgspec import Meta

Schema = dict[str, Any]
LENGTH_HINT = "x-characters"
MIN_LENGTH_HINT = "x-min-characters"
_REQUESTED = "x-requested"

# Marks a field that the model is asked for although it has a default, so that an answer without it is still valid.
REQUESTED = Meta(extra_json_schema={_REQUESTED: True})


class Fields(msgspec.Struct, kw_only=True):
    """The base class of an answer type whose fields are all defined at run time."""


def hint_length(characters: int, *, required: bool = True, min_characters: int = 0) -> Meta:
    """Annotate a string of `min_characters` to about `characters` characters.

    The hints constrain decoding where a provider allows it: both for `local`, the minimum for `ollama`.
    Validation checks only that a `required` string is not empty.
    """
    hints = {LENGTH_HINT: characters} | ({MIN_LENGTH_HINT: min_characters} if min_characters else {})
    return Meta(min_length=int(required), extra_json_schema=hints)


def hint_markup(characters: int) -> Meta:
    return Meta(min_length=1, extra_json_schema={LENGTH_HINT: characters, "x-markup": True})


def hint_item_count(minimum: int, maximum: int) -> Meta:
    return Meta(min_length=minimum, extra_json_schema={"maxItems": maximum})


def build_literal_type(values: Iterable[str]) -> Any:
    return Literal[tuple(values)]


def extend_struct[T](base: type[T], **fields: Any) -> type[T]:
    """Return a subclass of the keyword-only Struct `base` in which `fields` (name=type) are required."""
    return _define_struct(base, tuple(fields.items()))  # type: ignore[arg-type]


@lru_cache(maxsize=4_096)
def _define_struct(base: type, fields: tuple[tuple[str, Any], ...]) -> type:
    return msgspec.defstruct(base.__name__, fields, bases=(base,), kw_only=True)


@lru_cache(maxsize=4_096)
def encode_schema(answer_type: type) -> str:
    """Return the JSON schema of `answer_type` as text: closed objects, every key required, and no references.

    A field with a default is included only if it is annotated with `REQUESTED`.
    """
    return json.dumps(_build_schema(msgspec.inspect.type_info(answer_type)), ensure_ascii=False, separators=(",", ":"))


def _build_schema(type_info: msgspec.inspect.Type) -> Schema:
    types = msgspec.inspect
    match type_info:
        case types.Metadata(type=inner, extra_json_schema=extra):
            return _build_schema(inner) | (extra or {})
        case types.StructType(fields=fields):
            properties = {field.encode_name: _build_schema(field.type) for field in fields if _is_requested(field)}
            return {
                "type": "object",
                "properties": properties,
                "required": list(properties),
                "additionalProperties": False,
            }
        case types.VarTupleType(item_type=item, min_length=minimum) | types.ListType(item, minimum):
            return {"type": "array", "items": _build_schema(item)} | ({"minItems": minimum} if minimum else {})
        case types.LiteralType(values=values):
            # msgspec sorts the values. The neutral one goes first, for consumers that default to the first.
            ordered = sorted(values, key=lambda value: value not in ("none", "continue", "steady"))
            return {"type": "string" if isinstance(values[0], str) else "integer", "enum": ordered}
        case types.StrType(min_length=min_length):
            return {"type": "string"} | ({"minLength": min_length} if min_length else {})
        case types.IntType(ge=low, le=high) | types.FloatType(ge=low, le=high):
            bounds = {name: bound for name, bound in (("minimum", low), ("maximum", high)) if bound is not None}
            return {"type": "integer" if isinstance(type_info, types.IntType) else "number"} | bounds
        case types.BoolType():
            return {"type": "boolean"}
    raise TypeError(f"an answer can hold Structs, lists, Literals, str, int, float and bool, not {type_info}")


def _is_requested(field: msgspec.inspect.Field) -> bool:
    return field.required or _REQUESTED in (getattr(field.type, "extra_json_schema", None) or {})


def strip_hints(schema: Schema, *, keep_min_length: bool = False) -> Schema:
    """Remove Fabula's `x-` keywords, and `minLength`, which some providers reject, unless `keep_min_length`."""
    stripped = {key: value for key, value in schema.items() if key != "minLength" and not key.startswith("x-")}
    if keep_min_length and (min_length := schema.get(MIN_LENGTH_HINT) or schema.get("minLength")):
        stripped["minLength"] = min_length
    strip = partial(strip_hints, keep_min_length=keep_min_length)
    if isinstance(stripped.get("items"), dict):
        stripped["items"] = strip(stripped["items"])
    if "properties" in stripped:
        stripped["properties"] = {name: strip(field) for name, field in stripped["properties"].items()}
    return stripped


def format_outline(schema: Schema) -> str:
    """Return `schema` in compact form for the prompt: some servers ignore a schema, and none shows it to the model."""
    if "enum" in schema:
        return "|".join(json.dumps(value, ensure_ascii=False) for value in schema["enum"])
    if "items" in schema:
        return f"[{format_outline(schema['items'])}]"
    if "properties" in schema:
        fields = (f'"{name}": {format_outline(field)}' for name, field in schema["properties"].items())
        return "{" + ", ".join(fields) + "}"
    return str(schema["type"])
