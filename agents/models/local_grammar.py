"""Adds length and character constraints to a schema, because a small model may otherwise never close a string."""

from fabula.agents.models.schema import LENGTH_HINT, MIN_LENGTH_HINT, Schema

_SENTENCE_ENDS = ".!?。！？"
_FORBIDDEN = r'"\\\n\[\]{}<>\uFFFD'  # with these, a small model starts to write JSON inside a string
_DEFAULT_CHARACTERS = 600
_GRACE_CHARACTERS = 160


def build_grammar_schema(schema: Schema) -> Schema:
    if "properties" in schema:
        properties = {name: build_grammar_schema(field) for name, field in schema["properties"].items()}
        return schema | {"properties": properties}
    if "items" in schema:
        return schema | {"items": build_grammar_schema(schema["items"])}
    if "enum" in schema:
        return schema
    if schema["type"] == "string":
        return {"type": "string", "pattern": _build_pattern(schema)}
    return {"minimum": -(10**9), "maximum": 10**9} | schema if schema["type"] == "integer" else schema


def _build_pattern(schema: Schema) -> str:
    length = schema.get(LENGTH_HINT, _DEFAULT_CHARACTERS)
    if schema.get("x-markup"):
        return rf"^<[\s\S]{{1,{length}}}$"
    # After `length` characters only the current sentence may be finished, so the text seldom ends mid-word.
    grace = min(length, _GRACE_CHARACTERS)
    min_length = schema.get(MIN_LENGTH_HINT, 0)
    tail = f"[^{_FORBIDDEN}{_SENTENCE_ENDS}]{{0,{grace}}}[{_SENTENCE_ENDS}]?"
    prose = rf"[^{_FORBIDDEN}\s',:.][^{_FORBIDDEN}]{{{min_length},{length}}}{tail}"
    return f"^{prose}$" if schema.get("minLength") else f"^({prose})?$"
