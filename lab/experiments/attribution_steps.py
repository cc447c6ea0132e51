"""Reads the steps of a team's or a program's log, and compares those of a fork with them."""

import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from fabula.agents.members import get_acting_role, get_role_stem
from fabula.agents.program.messages import Requested
from fabula.agents.program.protocols.registry import get_protocol
from fabula.agents.program.requests import API, has_edited_messages
from fabula.agents.registry import get_kind
from fabula.agents.tools.records import describe_answer, get_tool_name, parse_json_or_text
from fabula.bus.log.events import Call, Event
from fabula.bus.log.history import History
from fabula.bus.log.requests import Request, compute_key
from fabula.bus.storage.export_file import ExportedLog
from fabula.policies.credit.probes import StepComparison
from fabula.replay.act_sequence import ActSequence, CompletedAct, Members

_NUMBER = re.compile(r"\d+(?:[.,]\d+)*")
_QUOTE_CHARACTERS = 40  # of a result's start, which a request must have to count as depending on it


class StepRecord(NamedTuple):
    """`call` is the last attempt, and is None for a message of an agent that made no call.

    `request` and `result` are equal in two runs that have the same step. `position` is the role's stem, the tool's
    name, and the number of earlier steps with both.
    """

    act: CompletedAct
    call: Event[Call] | None
    request: tuple[object, ...]
    result: tuple[str, ...]
    position: tuple[str, str | None, int]

    @property
    def tool(self) -> str | None:
        return self.position[1]

    @property
    def is_error(self) -> bool:
        return bool(self.tool and self.call and self.call.body.status != "ok")

    @property
    def is_forced(self) -> bool:
        return bool(self.call and self.call.body.source == "forced")

    @property
    def requests_tools(self) -> bool:
        return bool(self.call and self.call.body.outcome.more.get("tool_calls"))

    @property
    def text(self) -> str:
        """The result, without the quotes of a tool's JSON string."""
        text = next(filter(None, self.result), "")
        return str(parse_json_or_text(text)) if self.tool and text.startswith('"') else text


def build_step_sequence(history: History) -> ActSequence:
    kind = get_kind(history.start.cast)
    assert kind.member_owner
    return ActSequence(history, kind.scoring_roles, Members(kind.member_owner, get_acting_role, kind.runs_program))


def list_step_records(history: History, acts: Sequence[CompletedAct] | None = None) -> list[StepRecord]:
    """`acts` are those of `build_step_sequence(history)`."""
    patterns = {event.turn: event.body.pattern for event in history.messages if isinstance(event.body, Requested)}
    counts, records = Counter[object](), []
    for act in build_step_sequence(history).acts if acts is None else acts:
        call = next((event for event in reversed(act.events) if isinstance(event.body, Call)), None)
        actor = get_role_stem(act.role), get_tool_name(call) if call else None
        texts = sorted(call.body.texts.items()) if call else []
        # A pattern is that of the program's own request, before a forced tool result is put into it.
        pattern = (patterns.get(act.turn), bool(call and has_edited_messages(call.body)))
        request = (*actor, pattern if act.turn in patterns and not actor[1] else tuple(texts))
        messages = (getattr(event.body, "text", "") for event in act.events if event.is_message)
        result = (describe_answer(call.body.outcome) if call else "", *messages)
        records.append(StepRecord(act, call, (*request, counts[request]), result, (*actor, counts[actor])))
        counts.update([request, actor])
    return records


def read_system_prompt(record: StepRecord, log: ExportedLog) -> str:
    if record.tool or not record.call:
        return ""
    texts, options = Request.from_call(record.call.body, log.paragraphs).texts, record.call.body.options
    if API not in options:
        return texts.get("system", "")
    protocol = get_protocol(options[API])
    return protocol.get_system_text(protocol.join_request(texts, "")) if protocol.is_chat else ""


def iterate_inputs(records: Sequence[StepRecord], log: ExportedLog) -> Iterator[tuple[int, ...]]:
    """Yield the earlier steps on which each step depends directly. This only guides the choice of forks."""
    quotes = [
        {text := record.text[:_QUOTE_CHARACTERS], json.dumps(text, ensure_ascii=False)[1:-1]} for record in records
    ]
    ancestor_masks = list[int]()
    for index, record in enumerate(records):
        texts = Request.from_call(record.call.body, log.paragraphs).texts.values() if record.call else ()
        request_text, inputs, mask = "\n".join(texts), list[int](), 0
        for earlier in (earlier for earlier in reversed(range(index)) if not mask >> earlier & 1):
            other = records[earlier]
            if record.tool:
                is_input = not inputs and other.requests_tools and other.act.role == record.act.role
            else:
                is_quoted = any(quote and quote in request_text for quote in quotes[earlier])
                is_input = is_quoted or not record.call or (bool(other.tool) and other.act.role == record.act.role)
            if is_input:
                inputs.append(earlier)
                mask |= ancestor_masks[earlier] | 1 << earlier
        ancestor_masks.append(mask)
        yield tuple(inputs)


def compare_steps(
    records: Sequence[StepRecord], fork_records: Sequence[StepRecord], pinned: int | None
) -> StepComparison:
    """A step is present if the fork has its result for the same request, or if it is `pinned`, in the same position."""
    by_request = {record.request: record for record in fork_records}
    absent, repeated, changed = list[int](), list[int](), list[int]()
    for index, record in enumerate(records):
        match = by_request.get(record.request)
        if index == pinned:
            match = next((item for item in fork_records if item.position == record.position and item.is_forced), None)
        is_same = bool(match and match.result == record.result)
        absent += [] if is_same else [index]
        if match and not match.is_forced and _get_call_key(match) != _get_call_key(record):
            (repeated if is_same else changed).append(index)
    answer = _normalize_answer(fork_records)
    answer_key = "" if answer == _normalize_answer(records) else compute_key(answer)
    return StepComparison(tuple(absent), tuple(repeated), tuple(changed), answer_key=answer_key)


def _normalize_answer(records: Sequence[StepRecord]) -> list[str]:
    """Return the numbers in the last result, so that its wording is ignored, or its words if it has no number."""
    text = records[-1].text if records else ""
    return sorted(set(_NUMBER.findall(text))) or re.findall(r"\w+", text.casefold())


def _get_call_key(record: StepRecord) -> Any:
    return record.call and record.call.body.key
