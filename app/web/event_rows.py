"""The rows of an episode's timeline."""

from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

import msgspec
from msgspec import Struct

from fabula.agents.program.messages import ProgramExited, ProgramTask, Requested, Responded
from fabula.agents.team.messages import AgentSpoke, InputRequested, PersonSaid
from fabula.agents.tools.records import list_tool_requests
from fabula.bus.log.events import Call, CallStarted, Event, TagsChanged, ToolsDeclared
from fabula.engine.event_views import ToolCallEvent

_MAX_GIST_CHARACTERS, _MAX_GIST_STRINGS, _MAX_VALUE_CHARACTERS = 160, 8, 60


class EventRow(Struct, frozen=True):
    """`role` is the sender, or else the agent of a team or the role of a program.

    `tool` is the tool's name if the event is a tool call.
    """

    id: str
    turn: int
    role: str
    type: str
    at: float
    is_fault: bool
    gist: str
    tool: str | None = None


def build_row(event: Event[Any]) -> EventRow:
    """Return the row of `event`, which must come from `present_event`."""
    tool = event.tool_call.name if isinstance(event, ToolCallEvent) else None
    gist = _describe_event(event)[:_MAX_GIST_CHARACTERS]
    return EventRow(event.id, event.turn, event.role, event.type, event.at, event.is_fault, gist, tool)


def _describe_event(event: Event[Any]) -> str:
    if isinstance(event, ToolCallEvent):
        return event.tool_call.describe(_MAX_VALUE_CHARACTERS)
    match event.body:
        case Call(outcome=outcome) as call if call.status == "ok" and (requests := list_tool_requests(outcome.more)):
            return f"requests {', '.join(request.describe(_MAX_VALUE_CHARACTERS) for request in requests)}"
        case Call() as call:
            return f"{call.purpose}: {call.status} in {call.latency_s:.2f} s {call.outcome.detail}"
        case CallStarted(purpose=text) | AgentSpoke(text=text) | PersonSaid(text=text) | InputRequested(source=text):
            return text
        case Responded(text=text):
            return text
        case Requested(user_texts=user_texts):
            return " · ".join(user_texts)
        case ProgramTask(description=description, text=task):
            return " · ".join(filter(None, (description, task)))
        case ProgramExited(exit_code=exit_code, output=output):
            return f"exit code {exit_code} · {output}".removesuffix(" · ")
        case TagsChanged() as change:
            return change.describe()
        case ToolsDeclared(kinds=kinds, allowed=allowed):
            kind_texts = (f"{name} is {kind}" for name, kind in kinds.items())
            return " · ".join([*kind_texts, *(f"{name} may have side effects" for name in allowed)])
    return " · ".join(islice(_iterate_strings(msgspec.to_builtins(event.body)), _MAX_GIST_STRINGS))


def _iterate_strings(value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        value = [item for name, item in value.items() if name != "type"]
    if isinstance(value, list | tuple):
        yield from chain.from_iterable(map(_iterate_strings, value))
    elif value and isinstance(value, str):
        yield value
