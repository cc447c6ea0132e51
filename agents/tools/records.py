"""Tool calls as typed records, read from a log's calls."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from msgspec import Struct

from fabula.agents.members import get_acting_role
from fabula.bus.display import truncate_text
from fabula.bus.log.events import Call, Event, Outcome, ToolKind
from fabula.bus.log.requests import Request
from fabula.bus.runtime.context import TOOL_PREFIX

# The keys of a tool call's `Outcome.more`.
IS_ERROR, IS_STUB, IS_JSON, KIND, VERSION = "is_error", "is_stub", "is_json", "kind", "version"
DIGEST, POSITION = "digest", "position"  # of its result; see `CallOrder`
EXTERNAL_RESULTS = "external_results"  # of the external functions that it called


class ToolCall(Struct, frozen=True):
    """One call of a tool by `role`. `id` is the event's. If `is_error`, then `result` is the error's text.

    `kind` is as it was declared at the time. With `is_stub`, the tool's stub answered instead.
    """

    id: str
    turn: int
    role: str
    name: str
    arguments: dict[str, Any]
    result: str
    is_error: bool
    kind: ToolKind | None = None
    is_stub: bool = False

    def describe(self, max_length: int | None = None) -> str:
        """Return the call and its result as text. `max_length` limits the arguments and the result separately."""
        markers = ", ".join(["stub"] * self.is_stub + ["error"] * self.is_error)
        request = ToolRequest(self.name, self.arguments).describe(max_length)
        return f"{request} → {f'[{markers}] ' if markers else ''}{truncate_text(self.result, max_length)}"


class ToolRequest(Struct, frozen=True):
    """A model's request for a tool call. Arguments that are not a JSON object are under the key "value"."""

    name: str
    arguments: dict[str, Any]

    def describe(self, max_length: int | None = None) -> str:
        pairs = (f"{name}={json.dumps(value, ensure_ascii=False)}" for name, value in self.arguments.items())
        return f"{self.name}({truncate_text(', '.join(pairs), max_length)})"


def get_tool_name(event: Event[Any]) -> str | None:
    """Return the tool's name if `event` is a tool call that ended, and otherwise None."""
    is_tool_call = isinstance(event.body, Call) and event.body.target.startswith(TOOL_PREFIX)
    return event.body.target.removeprefix(TOOL_PREFIX) if is_tool_call and event.body.outcome.is_answer else None


def build_tool_call(event: Event[Any], paragraphs: Mapping[str, str]) -> ToolCall | None:
    if (name := get_tool_name(event)) is None:
        return None
    outcome = event.body.outcome
    arguments = _parse_arguments(Request.from_call(event.body, paragraphs).texts["arguments"])
    result = outcome.text or outcome.detail
    is_forced_json = event.body.source == "forced" and event.role == "program" and not event.body.options
    if (outcome.more.get(IS_JSON) or is_forced_json) and result.startswith('"'):
        result = parse_json_or_text(result)
    details = (event.body.status != "ok", outcome.more.get(KIND), outcome.more.get(IS_STUB, False))
    return ToolCall(event.id, event.turn, get_acting_role(event), name, arguments, result, *details)


def list_tool_calls(events: Iterable[Event[Any]], paragraphs: Mapping[str, str]) -> list[ToolCall]:
    """Return the tool calls in `events`, by turn and then in order of completion."""
    calls = filter(None, (build_tool_call(event, paragraphs) for event in events))
    return sorted(calls, key=lambda call: call.turn)


def list_tool_requests(more: Mapping[str, Any]) -> list[ToolRequest]:
    """Return the tool calls that a model asked for, given the `more` of its outcome."""
    return [ToolRequest(call["name"], _parse_arguments(call["arguments"])) for call in more.get("tool_calls", ())]


def describe_answer(outcome: Outcome) -> str:
    """Return the text of `outcome`, followed by a line for each tool call that it asks for."""
    requests = (f"requests {request.describe()}" for request in list_tool_requests(outcome.more))
    return "\n".join(filter(None, (outcome.text or outcome.detail, *requests)))


def parse_json_or_text(text: str) -> Any:
    """Return `text` itself if it is not JSON, as a model's arguments, a forced result or a redacted text may be."""
    try:
        return json.loads(text)
    except ValueError, RecursionError:
        return text


def _parse_arguments(text: str) -> dict[str, Any]:
    arguments = parse_json_or_text(text or "{}")
    return arguments if isinstance(arguments, dict) else {"value": arguments}
