"""Converts the fields of a request to texts of paragraphs, which the log stores once each, and back."""

import json
import re
from collections.abc import Sequence
from typing import Any

from fabula.agents.program.protocols.base import Body
from fabula.agents.program.protocols.json_values import encode_json_lines, format_json, get_object, map_objects
from fabula.bus.log.requests import compute_key

_SEPARATOR = "\n\n"
LABEL_FIELDS = ("user", "metadata", "safety_identifier", "prompt_cache_key")  # they do not affect the answer
_OMITTED_FIELDS = frozenset({"model", *LABEL_FIELDS})  # the model is the call's target
_CREDENTIAL_FIELDS = (
    "authorization",
    "authorization_token",
    "authentication",
    "key",
    "connectionString",
    "embeddingKey",
)
_NESTED_FIELDS = ("parameters", "embedding_dependency")  # of an Azure data source
_PLAIN_KEY = re.compile(r"[\w.-]+")
_SETTING = re.compile(r'("(?:[^"\\]|\\.)*"|[^:]*): (.*)', re.DOTALL)


def format_items(items: Sequence[Any], *, sort_keys: bool = False) -> str:
    """Return one line of JSON for each of `items`."""
    return encode_json_lines(items, sort_keys=sort_keys)[:-1].replace(b"\n", _SEPARATOR.encode()).decode()


def parse_items(text: str) -> list[Any]:
    return [json.loads(paragraph) for paragraph in text.split(_SEPARATOR) if paragraph]


def format_settings(fields: Body) -> str:
    """Return a `key: JSON` paragraph for each of `fields` that can affect the answer, sorted by key."""
    return _SEPARATOR.join(
        f"{key if _PLAIN_KEY.fullmatch(key) else format_json(key)}: "
        + format_json(mask_credentials(fields[key]) if key in ("mcp_servers", "tools", "data_sources") else fields[key])
        for key in sorted(fields.keys() - _OMITTED_FIELDS)
    )


def parse_settings(text: str, model: str) -> Body:
    """Return the fields that `format_settings` wrote as `text`, with `model` unless it is empty."""
    fields: Body = {"model": model} if model else {}
    for setting in filter(None, map(_SETTING.fullmatch, text.split(_SEPARATOR))):
        key, value = setting.groups()
        fields[json.loads(key) if key.startswith('"') else key] = json.loads(value)
    return fields


def mask_credentials(tools: Any) -> Any:
    """Replace the token and the header values of each remote MCP server or data source in `tools` with digests."""
    return map_objects(tools, _mask_server)


def _mask_server(tool: Body) -> Body:
    masked: Body = {key: _mask_value(tool[key]) for key in _CREDENTIAL_FIELDS if tool.get(key)}
    if headers := get_object(tool, "headers"):
        masked["headers"] = {name: _mask_value(value) for name, value in headers.items()}
    masked |= {key: _mask_server(tool[key]) for key in _NESTED_FIELDS if isinstance(tool.get(key), dict)}
    return tool | masked if masked else tool


def _mask_value(value: Any) -> str:
    return f"[digest {compute_key(format_json(value))[:8]}]"
