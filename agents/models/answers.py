"""Extracts the JSON answer from a model's output."""

import json
import re
from collections.abc import Iterator
from typing import Any

import jiter
import msgspec
lazy import json_repair

_MAX_START_OFFSETS = 20
_MAX_REPAIRED_CHARACTERS = 40_000
_JSON_PREFIX = re.compile(r"\s*(?:```\w*\s*)?(?=\{)")
_decode_leading = json.JSONDecoder(strict=False).raw_decode


class InvalidAnswer(ValueError):
    """The text contains no valid answer. The message is sent to the model in the retry."""


def parse_answer[T](text: str, answer_type: type[T]) -> T:
    first_error = None
    for candidate in find_candidates(text):
        try:
            return msgspec.convert(_sanitize(candidate), answer_type, strict=False)
        except (msgspec.ValidationError, RecursionError) as error:
            first_error = first_error or str(error)[:300]
    raise InvalidAnswer(first_error or "There is no complete JSON object in it")


def parse_partial_answer(text: str) -> dict[str, Any]:
    """Return the fields of the incomplete answer in `text`, or {} while `text` may still be reasoning."""
    visible = strip_reasoning(text)
    if not (prefix := _JSON_PREFIX.match(visible)):
        return {}
    try:
        value = jiter.from_json(visible[prefix.end() :].encode(), partial_mode="trailing-strings")
    except ValueError:
        return {}
    return value if isinstance(value, dict) else {}


def find_answer_text(text: str, *, is_json: bool) -> str:
    """Return the part of `text`, complete or not, that follows any reasoning and, if `is_json`, any preamble."""
    visible = strip_reasoning(text)
    return "".join(visible.partition("{")[1:]) if is_json else visible


def strip_leading_reasoning(text: str) -> str:
    """Remove a `<think>` block that opens `text`, or all up to a lone `</think>`. Quoted tags are kept."""
    before, closing_tag, after = text.partition("</think>")
    is_reasoning = text.lstrip().startswith("<think>") or (closing_tag and "<think>" not in before)
    return after.lstrip() if is_reasoning else text


def strip_reasoning(text: str) -> str:
    _, closing_tag, rest = text.rpartition("</think>")
    return rest if closing_tag or "<think>" not in text else ""


def find_candidates(text: str) -> Iterator[Any]:
    try:
        yield json.loads(text, strict=False)  # valid JSON is the answer even if it quotes a think tag
    except ValueError, RecursionError:
        pass
    else:
        return
    visible = strip_reasoning(text)
    position, has_tried_repair = 0, False
    for _ in range(_MAX_START_OFFSETS):
        if (start := visible.find("{", position)) < 0:
            return
        try:
            value, position = _decode_leading(visible, start)
        except ValueError, RecursionError:
            position = start + 1
            if not has_tried_repair and re.match(r"""\{\s*["'\w]+\s*:""", visible[start:]):
                has_tried_repair = True
                yield from _repair_json(visible[start:])
        else:
            yield value


def _repair_json(text: str) -> Iterator[Any]:
    """Repair stray commas and quotes. Yield nothing for a truncated answer, which must not pass as complete."""
    is_balanced = all(text.count(opener) <= text.count(closer) for opener, closer in ("{}", "[]"))
    if is_balanced and len(text) <= _MAX_REPAIRED_CHARACTERS:
        try:
            yield json_repair.loads(text[: text.rindex("}") + 1])
        except ValueError, RecursionError:
            return


def _sanitize(value: Any) -> Any:
    """Strip whitespace from strings and replace lone surrogates, which UTF-8 cannot encode."""
    match value:
        case str():
            return value.strip().encode(errors="replace").decode()
        case list():
            return [_sanitize(item) for item in value]
        case dict():
            return {_sanitize(key): _sanitize(item) for key, item in value.items()}
    return value
