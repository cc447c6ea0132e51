"""Builds the prompt from which a model proposes fixes: the measure, the roles, the failed run and its causes."""

import inspect
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from fabula.agents.measures import Measure
from fabula.agents.members import PERSON_ROLE, get_acting_role
from fabula.agents.models.model import Prompt
from fabula.agents.program.messages import ProgramExited
from fabula.agents.prompts import render_prompt
from fabula.agents.registry import get_kind
from fabula.agents.rubric_judge import RubricJudge, encode_item
from fabula.agents.tools.records import build_tool_call, describe_answer, get_tool_name, parse_json_or_text
from fabula.agents.transcript import build_transcript
from fabula.bus.log.events import Call, Event
from fabula.bus.log.redaction import Redactor
from fabula.bus.log.requests import Request
from fabula.bus.storage.export_file import ExportedLog
from fabula.policies.credit.finding import Culprit

_MAX_STEP_CHARACTERS, _MAX_RUN_CHARACTERS = 2_000, 40_000
_MAX_STEPS = 150  # each call is a value of an enum in the schema, whose size providers limit
_MAX_PROMPT_CHARACTERS, _MAX_ROLES = 8_000, 12
_USER_ROLES = ("user", PERSON_ROLE)


class _Step(NamedTuple):
    turn: int
    line: str
    call_id: str = ""


class Evidence(NamedTuple):
    """`call_ids` are the calls of the failed run that `prompt` shows, and `roles` the roles."""

    prompt: Prompt
    roles: list[str]
    call_ids: list[str]


def list_changeable_calls(log: ExportedLog) -> list[Event[Call]]:
    """Return the model and tool calls of the system under test. A fix must not change its user or its scoring."""
    fixed_roles = (*get_kind(log.history.start.cast).scoring_roles, *_USER_ROLES)
    calls = (event for event in log.history.calls.values() if get_acting_role(event) not in fixed_roles)
    return [event for event in calls if get_tool_name(event) or event.body.texts.keys() & {"messages", "user"}]


def collect_requests(log: ExportedLog) -> dict[str, list[dict[str, str]]]:
    """Return the texts of the model requests of each role that a fix may change."""
    requests: dict[str, list[dict[str, str]]] = {}
    for event in sorted(list_changeable_calls(log), key=lambda event: (event.turn, get_acting_role(event))):
        if not get_tool_name(event):
            requests.setdefault(get_acting_role(event), []).append(Request.from_call(event.body, log.paragraphs).texts)
    return requests


def build_evidence(
    log: ExportedLog,
    measure: Measure,
    value: float,
    causes: Sequence[Culprit | str],
    passing_sample: ExportedLog | None,
    fix_count: int,
) -> Evidence:
    """`value` is the measure of `log`, and `passing_sample` is a fork of it with a better one.

    The prompt has no episode id, so that a repeated search reuses its call.
    """
    culprits = [cause for cause in causes if isinstance(cause, Culprit)]
    requests, blamed_roles = collect_requests(log), {culprit.role for culprit in culprits}
    roles = sorted(requests, key=lambda role: role not in blamed_roles)[:_MAX_ROLES]
    steps = _select_steps(_list_steps(log, log.history.events), [culprit.turn for culprit in culprits])
    sections = {
        "The roles": [encode_item(_describe_role(role, requests[role][0])) for role in roles],
        "The failed run": [step.line for step in steps],
        "How it was measured": [encode_item(_describe_measure(measure, value))],
        "Where replays suggest that the fault is": [encode_item(_describe_cause(cause)) for cause in causes],
    }
    if sample := passing_sample:
        sample_steps = _list_steps(sample, sample.history.events[sample.history.fork_index :], has_ids=False)
        sections["The end of a replay that scored better"] = [step.line for step in _select_steps(sample_steps, [])]
    prompt = render_prompt("fix_proposer", "propose", sections=sections.items(), fix_count=fix_count)
    return Evidence(Prompt(*map(Redactor().redact, prompt)), roles, [step.call_id for step in steps if step.call_id])


def _describe_role(role: str, texts: dict[str, str]) -> dict[str, Any]:
    team_arguments = parse_json_or_text(texts.get("arguments", ""))
    tools = team_arguments.get("tools") if isinstance(team_arguments, dict) else texts.get("tools")
    item = {"role": role, "system_prompt": _truncate(texts.get("system", ""), _MAX_PROMPT_CHARACTERS)}
    return item | ({"tools": _truncate(str(tools), _MAX_PROMPT_CHARACTERS)} if tools else {})


def _describe_measure(measure: Measure, value: float) -> dict[str, Any]:
    function = measure.function
    item: dict[str, Any] = {"measure": measure.name.rpartition(":")[2]}
    if isinstance(function, RubricJudge):
        item = {"rubric": _truncate(function.rubric, _MAX_PROMPT_CHARACTERS)}
    elif inspect.isroutine(function) and (docstring := inspect.getdoc(function)):
        item["definition"] = _truncate(docstring, _MAX_STEP_CHARACTERS)
    return item | {"value": f"{value:g}", "better": "lower" if measure.scale.lower_is_better else "higher"}


def _describe_cause(cause: Culprit | str) -> dict[str, Any]:
    if isinstance(cause, str):
        return {"factor": cause}
    return {"role": cause.role, "fault": cause.kind} | ({} if cause.kind == "prompt" else {"event": cause.event})


def _list_steps(log: ExportedLog, events: Sequence[Event[Any]], *, has_ids: bool = True) -> list[_Step]:
    """A call's id starts with its turn. The log's order within a turn may depend on timing, so roles are sorted."""
    call_ids = {event.id for event in list_changeable_calls(log)}
    steps = []
    for event in sorted(events, key=lambda event: (event.turn, isinstance(event.body, ProgramExited), event.role)):
        call_id = event.id if event.id in call_ids and has_ids else ""
        items = [_describe_call(event, log)] if event.id in call_ids else _describe_message(event, log)
        label = {"call": call_id} if call_id else {}
        steps += [_Step(event.turn, encode_item(label | item), call_id) for item in items]
    return steps


def _describe_call(event: Event[Call], log: ExportedLog) -> dict[str, Any]:
    if not (call := build_tool_call(event, log.paragraphs)):
        return {"role": get_acting_role(event), "response": _truncate(describe_answer(event.body.outcome))}
    arguments = call.arguments if len(text := encode_item(call.arguments)) <= _MAX_STEP_CHARACTERS else _truncate(text)
    return {"tool": call.name, "arguments": arguments, "error" if call.is_error else "result": _truncate(call.result)}


def _describe_message(event: Event[Any], log: ExportedLog) -> Iterator[dict[str, Any]]:
    """Yield what the calls do not show: the user's messages, and a program's output."""
    if isinstance(event.body, ProgramExited):
        exit_code = {"exit_code": event.body.exit_code} if event.body.exit_code else {}
        yield {"output": _truncate(event.body.output)} | exit_code
    elif event.is_message:
        entries = build_transcript([event], log.history.start.cast)
        yield from ({"user": _truncate(entry.text)} for entry in entries if entry.kind in ("user", "action"))


def _select_steps(steps: Sequence[_Step], cause_turns: Iterable[int]) -> list[_Step]:
    """Return the steps that fit the size limit, preferring those near a cause, the start or the end."""
    turns = [*cause_turns, *(step.turn for step in (*steps[:1], *steps[-1:]))]
    selected, size = set[int](), 0
    for index in sorted(range(len(steps)), key=lambda index: min(abs(steps[index].turn - turn) for turn in turns)):
        if (size := size + len(steps[index].line)) <= _MAX_RUN_CHARACTERS and len(selected) < _MAX_STEPS:
            selected.add(index)
    omission = _Step(0, encode_item({"omitted": "some steps"}))
    indexes = (index for index in range(len(steps)) if {index - 1, index} & selected)
    return [steps[index] if index in selected else omission for index in indexes]


def _truncate(text: str, max_length: int = _MAX_STEP_CHARACTERS) -> str:
    """Keep both ends, since a conclusion or an error is usually last."""
    return text if len(text) <= max_length else f"{text[: max_length // 2]} […] {text[-max_length // 2 :]}"
