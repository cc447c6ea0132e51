"""The public views of a logged call: a row of a listing, and the full record."""

from collections.abc import Container
from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import replace

from fabula.agents.members import get_acting_role
from fabula.agents.tools.records import ToolCall, ToolRequest, build_tool_call, list_tool_requests
from fabula.bus.display import ShortRepr
from fabula.bus.log.events import Call, CallStatus, Event, Outcome
from fabula.bus.log.requests import Request
from fabula.bus.storage.export_file import ExportedLog
from fabula.engine.event_views import strip_recorder_keys
from fabula.engine.invalid_answers import find_unusable_call_ids


class CallRow(Struct, frozen=True):
    id: str
    purpose: str
    model: str
    status: CallStatus | Literal["unusable"]
    input_tokens: int | None
    output_tokens: int | None
    latency_s: float
    source: str
    is_estimate: bool  # the provider did not report the token counts
    role: str  # in a team, the agent


class CallRecord(ShortRepr, Struct, frozen=True):
    """`prompt` holds the request's texts by name: "system", "user" and "schema" for a model call.

    `tool_requests` are the tool calls that a model's answer asks for. `tool_call` is set if this is a call of a tool.
    """

    id: str
    purpose: str
    attempt: int
    model: str
    options: dict[str, Any]
    prompt: dict[str, str]
    answer: Outcome
    latency_s: float
    is_unusable: bool
    role: str
    tool_requests: list[ToolRequest]
    tool_call: ToolCall | None


def build_call_row(event: Event[Call], own_ids: Container[str], unusable_ids: Container[str]) -> CallRow:
    """Return the row for the call `event`. Its source is "inherited" unless its id is in `own_ids`."""
    body, outcome = event.body, event.body.outcome
    return CallRow(
        id=event.id,
        purpose=body.purpose,
        model=body.target,
        status="unusable" if event.id in unusable_ids else body.status,
        input_tokens=outcome.input_tokens,
        output_tokens=outcome.output_tokens,
        latency_s=body.latency_s,
        source=body.source if event.id in own_ids else "inherited",
        is_estimate=outcome.is_estimate,
        role=get_acting_role(event),
    )


def build_call_record(event: Event[Call], log: ExportedLog) -> CallRecord:
    """Return the record of the call `event`, with its prompt rebuilt from the paragraphs in `log`."""
    body = strip_recorder_keys(event).body
    turn_events = (other for other in log.history.events if other.turn == event.turn)
    return CallRecord(
        id=event.id,
        purpose=body.purpose,
        attempt=body.attempt,
        model=body.target,
        options=body.options,
        prompt=Request.from_call(body, log.paragraphs).texts,
        answer=replace(body.outcome, status=body.status),
        latency_s=body.latency_s,
        is_unusable=event.id in find_unusable_call_ids(turn_events),
        role=get_acting_role(event),
        tool_requests=list_tool_requests(body.outcome.more),
        tool_call=build_tool_call(event, log.paragraphs),
    )
