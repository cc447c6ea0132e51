"""Validates the tags that users give, and computes those that a fork inherits."""

import math
from collections.abc import Iterable, Mapping
from numbers import Integral, Real

import msgspec
from msgspec.structs import replace

from fabula.agents.validation import ensure_list
from fabula.bus.errors import BadInput
from fabula.bus.log.events import Start, Tags, TagsChanged
from fabula.bus.log.history import History
from fabula.bus.log.redaction import Redactor

type TagValue = str | bool | int | float
type TagValues = Mapping[str, TagValue]

EXPERIMENT_TAG, ARM_TAG = "experiment", "arm"
MAX_TAGS, MAX_TAG_CHARACTERS = 100, 1_000


def validate_tags(tags: TagValues | None) -> Tags:
    """Return `tags` with API keys redacted. Raise BadInput if a key or a value is invalid, or over a limit."""
    if tags is None:
        return {}
    if not isinstance(tags, Mapping) or len(tags) > MAX_TAGS:
        raise BadInput(f"`tags=` must be a mapping with at most {MAX_TAGS} keys")
    redactor = Redactor()
    validated: Tags = {}
    for key, value in tags.items():
        if not (isinstance(key, str) and key) or (scalar := convert_scalar(value)) is None:
            raise BadInput(f"`tags=`: {key!r} must be a string, and its value a string, a number or a boolean")
        if max(len(key), len(str(scalar))) > MAX_TAG_CHARACTERS:
            raise BadInput(f"`tags=`: {key[:40]!r} exceeds {MAX_TAG_CHARACTERS:,} characters")
        validated[_clean_text(key, redactor)] = _clean_text(scalar, redactor) if isinstance(scalar, str) else scalar
    return validated


def add_start_tags(start: Start, tags: TagValues | None) -> Start:
    """Return `start` with `tags` added. Raise BadInput if they are invalid."""
    return replace(start, tags=(start.tags or {}) | validate_tags(tags) or msgspec.UNSET)


def convert_scalar(value: object) -> TagValue | None:
    """Return `value`, which may be a NumPy number, as a type that a log can store. Return None if there is none."""
    if isinstance(value, str | bool):
        return value
    if isinstance(value, Integral):
        return int(value) if -(2**63) <= int(value) < 2**63 else None
    return float(value) if isinstance(value, Real) and math.isfinite(value) else None


def parse_tag_value(text: str) -> TagValue:
    """Return the JSON number or boolean that `text` spells, or else `text`, as for an id that exceeds 64 bits."""
    try:
        value = convert_scalar(msgspec.json.decode(text, type=bool | int | float))
    except msgspec.DecodeError, UnicodeError:
        return text
    return text if value is None else value


def build_tag_change(tags: TagValues | None, remove: str | Iterable[str]) -> TagsChanged:
    """Return the record that sets `tags` and removes the keys in `remove`. Raise BadInput if either is invalid."""
    values, keys = validate_tags(tags), ensure_list(remove)
    if len(keys) > MAX_TAGS or not all(isinstance(key, str) and 0 < len(key) <= MAX_TAG_CHARACTERS for key in keys):
        raise BadInput(f"`remove=` must be at most {MAX_TAGS} keys, each of 1 to {MAX_TAG_CHARACTERS:,} characters")
    if not (values or keys):
        raise BadInput("there is no change; give a tag to set, or a key to `remove=`")
    if conflicts := sorted(values.keys() & set(keys)):
        raise BadInput(f"the tag {conflicts[0]!r} is both set and named by `remove=`; keep one")
    return TagsChanged(values, tuple(_clean_text(key, Redactor()) for key in keys))


def list_fork_tag_records(parent: History, tags: TagValues | None) -> list[TagsChanged]:
    """Return the records that give a fork its parent's tags, except those of an experiment, and then `tags`."""
    inherited = {key: value for key, value in parent.tags.items() if key not in (EXPERIMENT_TAG, ARM_TAG)}
    change = TagsChanged.from_difference(parent.start.tags or {}, inherited)
    records = [replace(change, is_inherited=True)] if change else []
    return [*records, TagsChanged(own_tags)] if (own_tags := validate_tags(tags)) else records


def _clean_text(text: str, redactor: Redactor) -> str:
    return redactor.redact(text.encode(errors="replace").decode())  # a log cannot encode a lone surrogate
