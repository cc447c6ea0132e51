"""Prints stories, results, calls and events as text."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from datetime import datetime
from typing import Any

import msgspec
from rich.console import Console
from rich.text import Text

from fabula.agents.program.messages import OUTPUT_SPEAKER, PROGRAM, Requested, Responded
from fabula.agents.team.messages import AgentSpoke, InputRequested
from fabula.agents.tools.records import ToolCall, describe_answer
from fabula.agents.transcript import SUBSTITUTE_SPEAKER, Entry
from fabula.api.storage import ForkTreeNode
from fabula.bus.log.events import (
    Call,
    CallStarted,
    Event,
    Failure,
    Fallback,
    Intervened,
    Start,
    TagsChanged,
    ToolsDeclared,
    format_tags,
)
from fabula.bus.log.summary import Usage
from fabula.bus.runtime.context import TOOL_PREFIX
from fabula.cli.numbers import format_counts, format_signals, pluralize
from fabula.cli.terminal import format_line, format_message, get_console, print_line, print_table, sanitize_text
from fabula.engine.call_records import CallRecord, CallRow
from fabula.engine.episode_report import EpisodeReport, Reasoning
from fabula.engine.event_views import ToolCallEvent
from fabula.engine.message_views import format_prompt
from fabula.engine.results import Result

STAND_IN_NOTICE = "The offline stand-in is not a language model: it joins stock phrases, and its scores mean nothing."
_PROSE_WIDTH = 100
_TRANSCRIPT_VALUE_LENGTH, _EVENT_VALUE_LENGTH = 500, 120  # of a tool call's arguments, and of its result
_BOOKKEEPING_FIELDS: dict[type, tuple[str, ...]] = {
    **dict.fromkeys((AgentSpoke, InputRequested), ("steps", "remaining", "member")),
    **dict.fromkeys((Requested, Responded), ("digest", "pattern", "member")),
}
_FAILURE_ACTIONS = {
    "retry": "the call is retried",
    "restart": "the actor restarts",
    "stop": "the episode stops",
    "continue": "the episode continues",
}


def print_entries(entries: Iterable[Entry], console: Console) -> None:
    for entry in entries:
        text = sanitize_text(entry.text)
        match entry.kind:
            case "action" if entry.speaker == OUTPUT_SPEAKER:
                styled = Text.assemble((f"{OUTPUT_SPEAKER}:\n", "bold"), text)
            case "user" | "action":
                label = f" ({entry.speaker})" if entry.speaker == SUBSTITUTE_SPEAKER else ""
                styled = Text(f"[{entry.turn}]{label} > {text}", style="bold cyan")
            case "line":
                styled = Text.assemble((f"{format_line(entry.speaker)}: ", "bold"), text)
            case "choices":
                styled = Text("\n".join(f"  {line}" for line in text.splitlines()), style="green")
            case "artifact":
                styled = Text(f"Artifact: {text}", style="magenta")
            case _:
                styled = Text(text)
        console.print(styled, end="\n\n", width=get_prose_width(console))


def _print_transcript(report: EpisodeReport, console: Console) -> None:
    calls_by_index: dict[int, list[ToolCall | Reasoning]] = defaultdict(list)
    calls: list[ToolCall | Reasoning] = [*report.reasoning, *report.tool_calls]
    for call in sorted(calls, key=lambda call: call.turn):
        calls_by_index[report.entries_before[call.id]].append(call)
    for index in range(len(report.transcript) + 1):
        for call in calls_by_index[index]:
            if isinstance(call, Reasoning):
                line, style = f"{call.role} reasons: {format_line(call.text, _TRANSCRIPT_VALUE_LENGTH)}", "dim italic"
            else:
                line = f"{call.role} calls {call.describe(_TRANSCRIPT_VALUE_LENGTH)}"
                style = "red" if call.is_error else "dim"
            end = "\n\n" if call is calls_by_index[index][-1] else "\n"
            console.print(Text(f"  {format_line(line)}", style=style), end=end, width=get_prose_width(console))
        print_entries(report.transcript[index : index + 1], console)


def get_prose_width(console: Console) -> int:
    return min(console.width, _PROSE_WIDTH) if console.is_terminal else console.width


def print_title(title: str, console: Console) -> None:
    console.print(Text(format_line(title), style="bold underline"), end="\n\n")


def print_result(result: Result, console: Console) -> None:
    fallbacks = format_counts(result.fallbacks_by_role)
    lines = [
        f"Episode {result.episode}: {result.status}, {pluralize(result.turns, 'turn')}, "
        f"{pluralize(result.fallbacks, 'fallback')}{f' ({fallbacks})' if fallbacks else ''}",
        f"Used: {describe_usage(result.usage)}",
    ]
    if result.exit_code is not None:
        lines[0] += f", exit code {result.exit_code}"
    if result.tags:
        lines.append(f"Tags: {format_tags(result.tags)}")
    if result.parent:
        reused = pluralize(result.calls_reused, "call")
        lines.append(f"Forked from {result.parent} at turn {result.forked_at}; {reused} reused")
    if result.interventions:
        lines.append(f"Interventions: {'; '.join(result.interventions)}")
    if result.unapplied:
        lines.append(f"Not applied: {format_message('; '.join(result.unapplied))}")
    lines += (f"Warning: {format_message(warning)}" for warning in result.warnings)
    if result.user_stand_in:
        lines.append("A simulated stand-in spoke for the person once the story diverged.")
    if result.reason:
        lines.insert(1, f"Why it stopped: {format_message(result.reason)}")
    if scores := result.scores:
        judge = "the offline stand-in, so these mean nothing" if scores.stand_in else scores.judge
        lines.append(f"Scores: StoryQ {scores.story_q:.2f}, UX {scores.ux:.2f} out of 5, from {judge}")
        lines.append("  " + format_counts(scores.dimensions))
    elif result.status == "completed" and result.persona:
        judge_failed = "judge" in result.fallbacks_by_role
        cause = "the Judge failed" if judge_failed else "no Judge ran (a sweep's are in its report)"
        lines.append(f"Scores: none, because {cause}")
    if verdict := result.verdict:
        lines.append(f"Oracle: the plan {'passes' if verdict.passes else 'fails'}, with a score of {verdict.score:.2f}")
        lines[-1] += f" ({', '.join(verdict.failures)})" if verdict.failures else ""
    if result.outcome:
        lines.append(f"Outcome: {format_signals(result.outcome)}")
    if result.checks is not None:
        failed = format_counts({name: count for name, count in result.checks.items() if count})
        lines.append(f"Failed checks: {failed or 'none'}")
    console.print("\n".join(map(format_line, lines)), soft_wrap=True)


def describe_usage(usage: Usage) -> str:
    tokens = f"{usage.input_tokens:,} tokens in and {usage.output_tokens:,} out"
    notes = [
        usage.cached_tokens and f"{usage.cached_tokens:,} in were cached",
        usage.reasoning_tokens and f"{usage.reasoning_tokens:,} out were reasoning",
        usage.estimated_calls and f"estimated for {pluralize(usage.estimated_calls, 'call')} with no reported usage",
        usage.unmetered_calls and f"{pluralize(usage.unmetered_calls, 'call')} not counted by the provider",
    ]
    if any(notes):
        tokens += f" ({'; '.join(note for note in notes if note)})"
    cost = f"${usage.cost_usd:.4f}"
    if usage.unpriced_calls:
        some_priced = usage.cost_usd or usage.unpriced_calls <= usage.unmetered_calls < usage.calls
        cost = (
            f"{cost} and {pluralize(usage.unpriced_calls, 'call')} of unknown cost" if some_priced else "cost unknown"
        )
    return f"{pluralize(usage.calls, 'model call')}, {tokens}, {cost}"


def print_report(report: EpisodeReport) -> None:
    console = get_console()
    if report.title:
        print_title(report.title, console)
    _print_transcript(report, console)
    print_result(report, console)
    if roles := Counter(row.role for row in report.calls if _is_program_model_call(row)):
        descriptions = (f"{role} ({pluralize(count, 'call')})" for role, count in roles.items())
        console.print(format_line(f"Roles: {', '.join(descriptions)}"), soft_wrap=True)
    notes = [f"turn {finding.turn}, {finding.check}: {finding.detail}" for finding in report.findings]
    notes += [f"{reason.failure}: {reason.detail}" for reason in report.reasons]
    notes += [f"Feedback: {feedback.text} {feedback.signals.reported or ''}" for feedback in report.feedback]
    if judged := report.judgement:
        notes.append(f"Judge: {judged.assessment}")
        notes += [f"turn {flaw.turn}, {flaw.label}: {flaw.quote!r}" for flaw in judged.flaws]
    for note in notes:
        console.print(f"  {format_line(note)}", soft_wrap=True)
    if report.stand_in:
        console.print(STAND_IN_NOTICE, soft_wrap=True)


def _is_program_model_call(row: CallRow) -> bool:
    return f".{PROGRAM}." in row.id and row.role != PROGRAM and not row.model.startswith(TOOL_PREFIX)


def print_calls(report: EpisodeReport) -> None:
    rows = []
    for row in report.calls:
        prefix = "~" if row.is_estimate else ""
        tokens = (f"{prefix}{'?' if count is None else count}" for count in (row.input_tokens, row.output_tokens))
        rows.append([row.id, row.role, row.purpose, row.status, *tokens, f"{row.latency_s:.2f}", row.source, row.model])
    print_table(["CALL", "ROLE", "PURPOSE", "STATUS", "IN", "OUT", "SECONDS", "SOURCE", "MODEL"], rows)
    print()
    for role, totals in report.usage_by_role.items():
        label = f"{role} (total)" if totals.is_total else role
        print_line(f"{label}: {describe_usage(totals.usage)}, {totals.latency_s:.1f} s")


def print_tree(nodes: list[ForkTreeNode]) -> None:
    for node in nodes:
        result = node.result
        details = [result.status, pluralize(result.turns, "turn")]
        if scores := result.scores:
            details.append(f"StoryQ {scores.story_q:.2f}{' (stand-in)' * scores.stand_in}")
        if node.samples:
            details.append(f"{pluralize(node.samples, 'hidden fork')} for effects, findings or verdicts")
        interventions = "; ".join(result.interventions) or "no intervention"
        origin = f" at turn {result.forked_at}: {interventions}" if result.parent else ""
        print("  " * node.depth + format_line(f"{result.episode} ({', '.join(details)}){origin}"))


def print_call(record: CallRecord) -> None:
    answer = record.answer
    is_program = f".{PROGRAM}." in record.id
    purpose = record.purpose if is_program else _format_member(record.id, record.role) + record.purpose
    header = f"{record.id}: {purpose}, attempt {record.attempt}, {record.model}, {record.latency_s:.2f} s"
    options = answer.sent or ({} if is_program else record.options)  # a program's options are the recorder's
    print_line(header + f", {msgspec.json.encode(options).decode()}" * bool(options or not is_program))
    status = "unusable" if record.is_unusable else answer.status
    answer_heading = f"answer ({status}{', from the stub' * bool(record.tool_call and record.tool_call.is_stub)})"
    sections = format_prompt(record.prompt) if is_program else dict(record.prompt)
    if isinstance(reasoning := answer.more.get("reasoning"), str):
        sections["reasoning"] = reasoning
    for heading, text in (*sections.items(), (answer_heading, describe_answer(answer))):
        get_console().print(Text(f"\n--- {format_line(heading)} ---", style="bold"))
        print(sanitize_text(text))


def format_event(event: Event[Any], episode: str | None) -> str:
    max_length = 400 if event.is_fault or isinstance(event, ToolCallEvent) else 140
    match event.body:
        case Call(purpose=purpose, target=target, outcome=outcome, latency_s=latency_s) as call:
            timing = f"{latency_s:.2f} s{'' if call.source == 'sent' else f' ({call.source})'}"
            status = "answered" if call.status == "ok" else call.status
            subject = target if purpose == event.role and f".{PROGRAM}." in event.id else f"{purpose} on {target}"
            summary = f"{subject}: {status} in {timing}: {outcome.detail or describe_answer(outcome)}"
            if isinstance(event, ToolCallEvent):
                summary = f"tool, {timing}: {event.tool_call.describe(_EVENT_VALUE_LENGTH)}"
        case CallStarted(purpose=purpose):
            summary = f"{purpose} is about to run, and will not run twice"
        case ToolsDeclared(kinds=kinds, allowed=allowed):
            parts = [f"{name} is {kind}" for name, kind in kinds.items()]
            parts += (f"{name} may have side effects" for name in allowed)
            summary = "; ".join(parts) or "no tool"
        case TagsChanged() as change:
            summary = change.describe()
        case Failure(error=error, then=then):
            summary = f"{error}; {_FAILURE_ACTIONS[then]}"
        case Fallback(error=error):
            summary = f"{error}; the role falls back"
        case Intervened(turn=turn, description=description, refused=refused):
            summary = f"for turn {turn}: {description}{f' (refused: {refused})' if refused else ''}"
        case Start(roles=roles):
            summary = ", ".join(f"{role}={spec.actor or 'changed'}" for role, spec in roles.items())
        case body:
            fields = msgspec.to_builtins(body)
            for name in ("type", *_BOOKKEEPING_FIELDS.get(type(body), ())):
                fields.pop(name, None)
            summary = " ".join(
                f"{name}={_format_value(value)}" for name, value in fields.items() if value or name == "exit_code"
            )
    summary = format_message(summary, max_length) if event.is_fault else format_line(summary, max_length)
    prefix = f"{datetime.fromtimestamp(event.at):%H:%M:%S} {f'{episode} ' if episode else ''}{event.id:<22}"
    return sanitize_text(f"{prefix} {event.type:<13} {_format_member(event.id, event.role)}{summary}").rstrip()


def _format_member(event_id: str, role: str) -> str:
    """Return a label for `role`, unless `event_id` already names it as the sender."""
    return "" if f".{role}." in event_id else f"[{role}] "


def _format_value(value: Any) -> str:
    return value if isinstance(value, str) else msgspec.json.encode(value).decode()
