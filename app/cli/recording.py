"""`record`."""

from typing import Annotated

from typer import Context, Option

from fabula.bus.errors import BadInput
from fabula.cli import options
from fabula.cli.program_arguments import get_program
from fabula.cli.tagging import Tags, parse_tags
lazy from fabula.api.programs import record
lazy from fabula.cli.watcher import EpisodePrinter

_TASK_HELP = "The function's argument, or the text that replaces {task} in the command."
_TIMEOUT_HELP = "Stop the program if a call, or the time between calls, takes longer. Default: 600."


def record_program(
    context: Context,
    function: options.Function = None,
    task: Annotated[str | None, Option(metavar="TEXT", help=_TASK_HELP)] = None,
    tags: Tags = None,
    tools: options.Tools = None,
    timeout_s: Annotated[float | None, Option("--timeout", metavar="SECONDS", help=_TIMEOUT_HELP)] = None,
    seed: options.Seed = 0,
    config: options.Config = None,
    json: options.Json = False,
) -> None:
    """Run any agent program, and record its model and tool calls.

    Give its command after --, as in: fabula record -- python bot.py "refund order 17". The program must follow
    OPENAI_BASE_URL or ANTHROPIC_BASE_URL, as the vendors' SDKs do. Its standard output passes through, and Fabula
    writes only to standard error. With --json, the result is the only standard output.
    """
    if (program := get_program(context, function)) is None:
        raise BadInput("there is no program to record; give -- COMMAND, as in `fabula record -- python bot.py`")
    printer = EpisodePrinter(json=json, allow=[function or program], is_recording=True)
    job = record(
        program,
        task,
        tags=parse_tags(tags),
        tools=options.parse_tools(tools),
        timeout_s=timeout_s,
        seed=seed,
        config=config,
        on_event=printer.on_event,
    )
    printer.run_and_exit(job)
