"""`show` and `tail`."""

from typing import Annotated

from typer import Argument, Option
lazy from msgspec.structs import asdict

from fabula.bus.errors import BadInput
from fabula.cli import options
from fabula.cli.process import run_async
from fabula.cli.terminal import print_json, sanitize_text
lazy from fabula.api import inspection, storage
lazy from fabula.cli import views


def show_episode(
    episode: options.Source,
    role: Annotated[str | None, Option("--state", metavar="ROLE", help="Print this role's state as JSON.")] = None,
    turn: Annotated[int | None, Option(help="Show only this turn, or the state after it.")] = None,
    calls: Annotated[bool, Option("--calls", help="List the calls, with totals per role.")] = False,
    call_id: Annotated[str | None, Option("--call", metavar="ID", help="Print a call's prompt and response.")] = None,
    number: Annotated[int | None, Option("--artifact", metavar="N", help="Print artifact N as sandboxed HTML.")] = None,
    forks: Annotated[bool, Option("--forks", help="Print the fork tree that contains the episode.")] = False,
    event: Annotated[str | None, Option("--why", metavar="EVENT", help="Print the events that caused this.")] = None,
    allow: options.Allow = None,
    json: options.Json = False,
) -> None:
    """Print an episode's transcript and tool calls, or its state, calls or forks."""
    if sum([role is not None, calls, call_id is not None, number is not None, forks, event is not None]) > 1:
        raise BadInput("--state, --calls, --call, --artifact, --forks and --why each show one thing; give one")
    if forks:
        (print_json if json else views.print_tree)(run_async(storage.forks(episode)))
    elif event is not None:
        causes = run_async(inspection.why(episode, event))
        print_json(causes) if json else print("\n".join(views.format_event(cause, None) for cause in causes))
    elif role is not None:
        print_json(run_async(inspection.state(episode, role, turn, allow=allow or ())))
    elif number is not None:
        page = run_async(inspection.artifact(episode, number))
        print_json({"html": page}) if json else print(sanitize_text(page), end="")
    elif call_id is not None:
        (print_json if json else views.print_call)(run_async(inspection.call(episode, call_id)))
    else:
        print_text = views.print_calls if calls else views.print_report
        (print_json if json else print_text)(run_async(inspection.show(episode, turn)))


def tail_events(
    episode: Annotated[str | None, Argument(metavar="EP", help="The episode to follow. Default: all.")] = None,
    roles: Annotated[
        list[str] | None, Option("--role", metavar="ROLE", help="Show only this role's or agent's events.")
    ] = None,
    types: Annotated[
        list[str] | None, Option("--type", metavar="TYPE", help="Show only events of this type, or tool_call.")
    ] = None,
    failures: Annotated[bool, Option("--failures", help="Show only failures, fallbacks and failed checks.")] = False,
    json: Annotated[bool, Option("--json", help="Print the events as JSON Lines.")] = False,
) -> None:
    """Follow events live.

    With EP, print its log from the start until it stops running. Otherwise, print new events until Ctrl-C.
    """

    async def print_events() -> None:
        async for source, event in inspection.tail(episode, roles=roles or (), types=types or (), failures=failures):
            if json:
                print_json({"episode": source} | asdict(event), indent=0)
            else:
                print(views.format_event(event, None if episode else source), flush=True)

    run_async(print_events())
