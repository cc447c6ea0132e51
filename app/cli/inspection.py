"""`replay`."""

from typing import Annotated

from typer import Exit, Option

from fabula.cli import options
from fabula.cli.numbers import format_counts, pluralize
from fabula.cli.process import EXIT_FAILURE, run_async
from fabula.cli.terminal import format_message, print_json, print_line, print_unified_diff
from fabula.cli.tool_prompt import run_with_tool_kinds
lazy from fabula.api import inspection
lazy from fabula.engine.verification import ReplayResult


def replay_episode(
    episode: options.Source,
    check_tools: Annotated[
        bool, Option("--check-tools", help="Run the pure and stateful tools again, and compare their results.")
    ] = False,
    tools: options.Tools = None,
    allow: options.Allow = None,
    json: options.Json = False,
) -> None:
    """Verify that an episode replays identically. The actors rerun on the recorded responses, without a model."""

    def replay(kinds: dict[str, str]) -> ReplayResult:
        job = inspection.verify(episode, allow=allow or (), check_tools=check_tools, tools=kinds)
        return run_async(job, diverts_output=json)

    result = run_with_tool_kinds(replay, tools, json=json)
    if json:
        print_json(result)
    elif divergence := result.divergence:
        print(format_message(f"Episode {result.episode} diverges at event {divergence.event}: {divergence.reason}"))
        print_unified_diff(divergence.diff)
    else:
        print(f"Episode {result.episode} is identical: {result.events} events, {result.model_calls} model calls.")
    for note in () if json else result.notes:
        print(format_message(f"Note: {note}."))
    if result.executed_tools and not json:
        print_line(f"These tools really ran: {format_counts(result.executed_tools)}. The log answered any other.")
    elif result.tool_calls and not json and result.executed_tools is not None and not result.identical:
        print("No tool ran.")
    elif result.tool_calls and not json and (result.identical or not check_tools):
        print(_describe_tool_calls(result, check_tools=check_tools))
    if result.earlier_version_calls and not json:
        print(
            f"The requests of {result.earlier_version_calls} of its calls are from an earlier version of Fabula, "
            "so they were served by id and not compared. Messages were compared."
        )
    raise Exit(0 if result.identical else EXIT_FAILURE)


def _describe_tool_calls(result: ReplayResult, *, check_tools: bool) -> str:
    total = pluralize(result.tool_calls, "tool call")
    if not check_tools:
        return f"No tool ran: the log answered {total}. --check-tools runs the pure and stateful ones again."
    if not result.checked_tool_calls:
        return f"No tool ran: the log answered {total}, since external tools are never checked."
    remainder = " The log answered the others." * (result.checked_tool_calls < result.tool_calls)
    return f"Checked {result.checked_tool_calls:,} of {total}, with the same results.{remainder}"
