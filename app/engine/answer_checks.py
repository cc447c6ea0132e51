"""Refuses an edit or a forced answer that a team's code could not parse."""

import json
from typing import Any

from fabula.bus.log.changes import Rewrite
from fabula.bus.log.events import Call
from fabula.bus.log.requests import Request
from fabula.bus.storage.export_file import ExportedLog
from fabula.replay.translation import validate_json_text

_MEMORY_READ = "read/memory"


def check_forced_answer(log: ExportedLog, call: Call, text: str) -> None:
    """Raise BadInput unless `text` has the structure that the agent requires of the answer to `call`."""
    if call.target == _MEMORY_READ and call.outcome.status == "ok":
        validate_json_text(text, {"type": "object", "required": list(json.loads(call.outcome.text))})
    elif schema := _get_output_schema(log, call):
        validate_json_text(text, schema)


def check_edited_messages(log: ExportedLog, rewrite: Rewrite, turn: int) -> None:
    """Raise BadInput if `rewrite` gives an agent's structured message a text that does not fit its schema."""
    if not isinstance(text := (rewrite.fields or {}).get("text"), str):
        return
    events = [event for event in log.history.events if (event.role, event.turn) == (rewrite.role, turn)]
    messages = [event.body for event in events if event.type == rewrite.type]
    for message in messages if rewrite.index is None else messages[rewrite.index : rewrite.index + 1]:
        source = getattr(message, "source", None)
        calls = [event.body for event in events if isinstance(event.body, Call) and event.body.purpose == source]
        if calls and not calls[-1].outcome.more.get("tool_calls") and (schema := _get_output_schema(log, calls[-1])):
            validate_json_text(text, schema)


def _get_output_schema(log: ExportedLog, call: Call) -> dict[str, Any] | None:
    if "messages" not in call.texts:
        return None
    schema = json.loads(Request.from_call(call, log.paragraphs).texts.get("arguments", "{}")).get("json_output")
    return schema if isinstance(schema, dict) else None
