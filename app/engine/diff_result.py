"""`Diff`: the differences between two episodes, and their side-by-side tables."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from msgspec import Struct

from fabula.agents.members import TEAM
from fabula.agents.tools.records import ToolCall
from fabula.agents.transcript import Entry
from fabula.bus.display import ShortRepr
from fabula.engine.request_diff import RequestPair
from fabula.engine.results import Result
from fabula.replay.comparison import FirstMismatch
from fabula.replay.difference import Difference
lazy import fabula.engine.html_tables as html_tables

TRANSCRIPT_HEADING = "Turn"
_CHANGES_SHOWN_PER_ROLE, _TOOL_VALUE_LENGTH = 6, 500
# State fields that copy what the transcript table already shows.
_TRANSCRIPT_FIELDS = {"recent", "said", "view", "first_world", "first_plan"}


class DiffTable(NamedTuple):
    """Each of `rows` is a label, the text of episode A, and that of episode B."""

    heading: str
    rows: list[tuple[str, str, str]]


class TurnPair(Struct, frozen=True):
    turn: int
    a: list[Entry]
    b: list[Entry]


class ToolCallPair(Struct, frozen=True):
    """Calls of one tool by one role in `turn` that differ. A side is None if only the other episode made the call."""

    turn: int
    a: ToolCall | None
    b: ToolCall | None


class Diff(ShortRepr, Struct, frozen=True, kw_only=True):
    """`transcript` and `tool_calls` hold what differs, and `state` each role's differences after `state_turn`.

    `not_compared` lists the roles that are off in one episode, or are user code that was not allowed. `first_request`
    is the first model request that differs, if any. Episodes with equal messages are `identical` even so.
    """

    repr_fields = ("identical", "first_divergence", "transcript", "tool_calls", "state_turn")

    identical: bool
    first_divergence: FirstMismatch | None
    first_request: RequestPair | None = None
    transcript: list[TurnPair]
    tool_calls: list[ToolCallPair]
    state_turn: int | None
    state: dict[str, list[Difference]]
    not_compared: list[str]
    a: Result
    b: Result

    def describe_divergence(self) -> str:
        if not (mismatch := self.first_divergence):
            return "Every message is the same."
        return f"They part in turn {mismatch.turn}, at {mismatch.event}: {mismatch.reason}"

    def list_tables(self) -> list[DiffTable]:
        """Return the side-by-side tables that have rows. A label may name a parameter as `name=`."""
        turns = [(str(pair.turn), _format_entries(pair.a), _format_entries(pair.b)) for pair in self.transcript]
        calls = [(str(pair.turn), _format_tool_call(pair.a), _format_tool_call(pair.b)) for pair in self.tool_calls]
        a, b = _summarize_result(self.a), _summarize_result(self.b)
        tables = [
            DiffTable(TRANSCRIPT_HEADING, turns),
            DiffTable("Tool calls in turn", calls),
            DiffTable(f"State after turn {self.state_turn}", list(_iterate_state_rows(self))),
            DiffTable("Result", [(name, a.get(name, "-"), b.get(name, "-")) for name in a | b]),
        ]
        return [table for table in tables if table.rows and self.first_divergence]

    def render_html(self, name_a: str, name_b: str) -> str:
        """Return an HTML fragment, in which the columns of the two episodes have these names."""
        parts = [html_tables.render_paragraph(self.describe_divergence())]
        if request := self.first_request:
            parts += [html_tables.render_paragraph(request.describe()), html_tables.render_unified_diff(request.diff)]
        for heading, rows in self.list_tables():
            parts.append(html_tables.render_side_by_side([heading, f"A: {name_a}", f"B: {name_b}"], rows))
        return "".join(parts)

    def _repr_html_(self) -> str:
        return self.render_html(self.a.episode, self.b.episode)


def _iterate_state_rows(diff: Diff) -> Iterator[tuple[str, str, str]]:
    for role, all_differences in diff.state.items():
        copied_fields = _TRANSCRIPT_FIELDS | ({"spoken"} if role == TEAM else set())
        differences = [item for item in all_differences if copied_fields.isdisjoint(item.path.split("."))]
        yield from ((f"{role}.{item.path}", *item.get_excerpts()) for item in differences[:_CHANGES_SHOWN_PER_ROLE])
        if (remaining_count := len(differences) - _CHANGES_SHOWN_PER_ROLE) > 0:
            yield f"{role}: {remaining_count} more in the field `state`", "", ""
    for role in diff.not_compared:
        yield f"{role}: not compared, since it is off on one side or needs `allow=`", "", ""


def _format_entries(entries: Sequence[Entry]) -> str:
    return "\n".join(f"{entry.speaker}: {entry.text}" for entry in entries)


def _format_tool_call(call: ToolCall | None) -> str:
    return f"{call.role}: {call.describe(_TOOL_VALUE_LENGTH)}" if call else "no such call"


def _summarize_result(result: Result) -> dict[str, str]:
    values: dict[str, object] = {"status": result.status, "turns": result.turns, "fallbacks": result.fallbacks}
    if scores := result.scores:
        note = " (stand-in)" * scores.stand_in
        values |= {"StoryQ": f"{scores.story_q:.2f}{note}", "UX": f"{scores.ux:.2f}{note}", **scores.dimensions}
    if result.exit_code is not None:
        values["exit code"] = result.exit_code
    if verdict := result.verdict:
        values |= {"plan": ", ".join(verdict.plan), "passes": verdict.passes, "score": verdict.score}
        values |= result.outcome or {}
    values |= {check: count for check, count in (result.checks or {}).items() if count}
    return {name: str(value) for name, value in values.items()}
