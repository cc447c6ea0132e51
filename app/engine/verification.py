"""Replays a log with the user's code, and optionally checks its tools."""

from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from fabula.agents.cast import AgentCast, Resources, build_cast
from fabula.agents.program.bypasses import check_no_bypass
from fabula.agents.registry import get_kind
from fabula.agents.tools import policy as tool_policy
from fabula.agents.tools.records import KIND, get_tool_name
from fabula.agents.user_code import UserCode
from fabula.bus.display import ShortRepr
from fabula.bus.errors import BadInput
from fabula.bus.log.events import Start, ToolPolicy, ToolsDeclared
from fabula.bus.log.history import History
from fabula.bus.runtime.context import ToolMode
from fabula.bus.storage.export_file import ExportedLog
from fabula.engine import tool_checks
from fabula.replay.verify import Divergence, replay_log
lazy from fabula.agents.program.tool_calls import IS_OBSERVED


class ReplayResult(ShortRepr, Struct, frozen=True):
    """`earlier_version_calls` counts the calls matched by id, not compared, because an earlier version made them.

    Of the log's `tool_calls`, `checked_tool_calls` were due to run again. The others were answered from the log. For a
    program, `executed_tools` counts the calls of each tool that really ran.
    """

    episode: str
    identical: bool
    model_calls: int
    events: int
    divergence: Divergence | None
    earlier_version_calls: int
    tool_calls: int = 0
    checked_tool_calls: int = 0
    notes: list[str] = []  # the differences that a program's replay tolerated
    executed_tools: dict[str, int] | None = None


class ReplayOutcome(NamedTuple):
    divergence: Divergence | None
    earlier_version_calls: int
    notes: list[str]
    executed_tools: dict[str, int] | None


async def replay_episode(
    log: ExportedLog, user_code: Mapping[str, UserCode], declared: ToolsDeclared, *, check_tools: bool
) -> ReplayResult:
    history, checked_count = tool_checks.add_declarations(log.history, declared), 0
    names = list(filter(None, map(get_tool_name, history.calls.values())))
    if get_kind(history.start.cast).runs_program:
        checked_count = _count_repeated_tool_calls(history, check_tools=check_tools)
    elif check_tools and names:
        policy = history.tool_policy or ToolPolicy()
        all_tools = await tool_checks.check_tools(history, user_code)
        tool_checks.check_names(declared, all_tools, history, user_code)
        tools = {tool.name: tool for tool in all_tools if tool.name in names}
        tool_policy.check_declared(tools.values(), policy)
        checked_count = sum(name in tools and tools[name].get_kind(policy) != "external" for name in names)
    divergence, earlier_count, notes, executed_tools = await replay_with_tools(
        log, user_code, declared, "check" if check_tools else "replay"
    )
    counts = (earlier_count, len(names), checked_count, notes, executed_tools)
    return ReplayResult(log.episode, divergence is None, 0, len(log.history.events), divergence, *counts)


async def replay_with_tools(
    log: ExportedLog, user_code: Mapping[str, UserCode], declared: ToolsDeclared, mode: ToolMode
) -> ReplayOutcome:
    """Replay `log` with the kinds in `declared`. The checks before a fork also replay what a fork inherits."""
    history, casts = log.history, list[AgentCast]()
    kinds, is_program = (
        (history.tool_policy or ToolPolicy()).kinds | declared.kinds,
        get_kind(history.start.cast).runs_program,
    )
    if is_program and not (history.last_turn or history.calls) and history.has_ended:
        raise BadInput(
            f"episode {log.episode} has no recorded call, so the program would run unchecked; record it again"
        )

    if is_program:
        check_no_bypass(history)

    def make_cast(start: Start) -> AgentCast:
        policy = replace(
            start.tools or ToolPolicy(), kinds=kinds, **{"allowed": declared.allowed} if is_program else {}
        )
        casts.append(build_cast(replace(start, tools=policy), Resources(user_code)))
        return casts[-1]

    includes_inherited = mode in ("control", "rebuild") and not is_program
    divergence, earlier_count = await replay_log(
        history, log.paragraphs, make_cast, mode, includes_inherited=includes_inherited, is_one_act=is_program
    )
    actors: list[Any] = [actor for cast in casts for actor in cast.actors.values() if is_program]
    notes = [note for actor in actors for note in actor.notes]
    counts = sum((run.tools.count_executions() for actor in actors for run in actor.replays), Counter[str]())
    return ReplayOutcome(divergence, earlier_count, notes, dict(counts) if is_program else None)


def _count_repeated_tool_calls(history: History, *, check_tools: bool) -> int:
    """A program runs its tools itself, unless a decorator lets the recorder answer."""
    kinds = ("stateful", "pure") if check_tools else ("stateful",)
    calls = (event.body for event in history.calls.values() if get_tool_name(event))
    return sum(IS_OBSERVED in call.options or call.outcome.more.get(KIND) in kinds for call in calls)
