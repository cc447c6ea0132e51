"""`EpisodeReport`: the transcript, tool calls, findings and model calls of an episode."""

from bisect import bisect_left
from collections.abc import Sequence
from itertools import accumulate
from operator import attrgetter, itemgetter
from typing import Any

from msgspec import Struct
from msgspec.structs import asdict

from fabula.agents.feedback import DelayedFeedback, list_feedback
from fabula.agents.life.messages import PlanAssessed
from fabula.agents.members import get_acting_role, is_member_model_call
from fabula.agents.messages import Finding, Judged
from fabula.agents.program.messages import PROGRAM, ProgramExited, ProgramTask, Requested, Responded
from fabula.agents.roles import get_model
from fabula.agents.tools.records import ToolCall, list_tool_calls
from fabula.agents.transcript import Entry, build_transcript
from fabula.bus.log.events import Call, Event
from fabula.bus.log.history import History
from fabula.bus.log.summary import Summary
from fabula.bus.storage.export_file import ExportedLog
from fabula.engine.call_records import CallRow, build_call_row
from fabula.engine.invalid_answers import find_unusable_call_ids
from fabula.engine.results import Result, build_result
from fabula.engine.usage import RoleUsage, sum_usage_by_role
from fabula.policies.life.verdicts import Reason
lazy import fabula.engine.html_tables as html_tables


class Reasoning(Struct, frozen=True):
    """What a model wrote before its answer to the call `id` of `role`."""

    id: str
    turn: int
    role: str
    text: str


class EpisodeReport(Result, frozen=True, kw_only=True):
    """`entries_before` has how many entries of `transcript` precede each of `tool_calls` and `reasoning`, by its id.

    `output` is the standard output or the result of a program that has exited.
    """

    repr_fields = (*Result.repr_fields, "transcript", "tool_calls", "output")

    transcript: list[Entry]
    tool_calls: list[ToolCall]
    entries_before: dict[str, int]
    findings: list[Finding]
    reasons: list[Reason]  # why a life episode's plan failed
    judgement: Judged | None
    feedback: list[DelayedFeedback]
    models: dict[str, str]
    usage_by_role: dict[str, RoleUsage]
    calls: list[CallRow]
    output: str | None
    reasoning: list[Reasoning]

    def _repr_html_(self) -> str:
        calls = [(self.entries_before[call.id], call.turn, call.role, call.describe()) for call in self.tool_calls]
        entries = [(index, entry.turn, entry.speaker, entry.text) for index, entry in enumerate(self.transcript)]
        rows = [(str(turn), *texts) for _, turn, *texts in sorted(calls + entries, key=itemgetter(0))]
        return html_tables.render_paragraph(repr(self)) + html_tables.render_table(["Turn", "Speaker", "Text"], rows)


def build_report(log: ExportedLog, summary: Summary, turn: int | None) -> EpisodeReport:
    """Return the report of `log`. With `turn`, its lists cover only that turn."""
    events = [event for event in log.history.events[1:] if turn in (None, event.turn)]
    history = History([log.history.events[0], *events])
    bodies = [event.body for event in history.messages]
    own_ids = {event.id for event in log.history.events[log.history.fork_index :]}
    unusable_ids = find_unusable_call_ids(events)
    call_events = [event for event in events if isinstance(event.body, Call) and event.body.target != "fork"]
    tool_calls = list_tool_calls(events, log.paragraphs)
    reasoning = [
        Reasoning(event.id, event.turn, get_acting_role(event), text)
        for event in sorted(call_events, key=attrgetter("turn"))
        if isinstance(text := event.body.outcome.more.get("reasoning"), str)
    ]
    outputs = (event.body.output for event in reversed(log.history.messages) if isinstance(event.body, ProgramExited))
    return EpisodeReport(
        **asdict(build_result(log.episode, summary)),
        transcript=build_transcript(history.messages, history.start.cast),
        tool_calls=tool_calls,
        entries_before=count_preceding_entries(history, [*reasoning, *tool_calls]),
        findings=[body for body in bodies if isinstance(body, Finding)],
        reasons=[reason for body in bodies if isinstance(body, PlanAssessed) for reason in body.verdict.reasons],
        judgement=next((body for body in bodies if isinstance(body, Judged)), None),
        feedback=list_feedback(log.history),
        models=_collect_models(log.history, turn),
        usage_by_role=sum_usage_by_role(event for event in events if event.id in own_ids),
        calls=[build_call_row(event, own_ids, unusable_ids) for event in call_events],
        output=None if summary.headline.get("exit_code") is None else next(outputs, None),
        reasoning=reasoning,
    )


def _collect_models(history: History, turn: int | None) -> dict[str, str]:
    """Return each role's model in `turn`. That of an agent's own client is known only from its latest call."""
    events = (event for event in history.events if turn is None or event.turn <= turn)
    called = {get_acting_role(event): event.body.target for event in events if is_member_model_call(event)}
    role_specs = history.get_start(turn).roles.items()
    return called | {role: choice.id for role, spec in role_specs if (choice := get_model(spec))}


def count_preceding_entries(history: History, calls: Sequence[ToolCall | Reasoning]) -> dict[str, int]:
    """A call precedes the message that its role sent in the same act, or else the first result of that act."""
    if not calls:
        return {}
    entry_counts = (len(build_transcript([event], history.start.cast)) for event in history.messages)
    totals, counts = [0, *accumulate(entry_counts)], {}
    events_by_id = {event.id: event for event in history.events}
    if history.start.cast == PROGRAM:
        return _count_program_entries(history.messages, totals, calls)
    for call in calls:
        event = events_by_id[call.id]
        messages = [result for result in history.results.get((event.role, event.cause or ""), ()) if result.is_message]
        own_messages = [message for message in messages if get_acting_role(message) == call.role]
        rank = (own_messages or messages or [event])[0].rank
        counts[call.id] = totals[bisect_left(history.messages, rank, key=attrgetter("rank"))]
    return counts


def _count_program_entries(
    messages: Sequence[Event[Any]], totals: Sequence[int], calls: Sequence[ToolCall | Reasoning]
) -> dict[str, int]:
    """Reasoning follows the request of its turn, and a tool call follows the answer. `totals` counts by message."""
    request_counts, answer_counts = dict[int, int](), dict[int, int]()
    for event, total in zip(messages, totals[1:], strict=True):
        if isinstance(event.body, Requested):
            request_counts[event.turn] = total
        if isinstance(event.body, Requested | Responded | ProgramTask):
            answer_counts[event.turn] = total
    return {
        call.id: (request_counts if isinstance(call, Reasoning) else answer_counts).get(call.turn, 0) for call in calls
    }
