"""Prints a job's estimated cost, and asks for confirmation."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

import typer

from fabula.cli.process import EXIT_FAILURE
from fabula.cli.terminal import print_note
lazy from fabula.engine.forecast import Forecast


def confirm_forecast(forecast: Forecast, *, ask: bool) -> None:
    cost = "at an unknown cost" if forecast.cost_usd is None else f"costing ${forecast.cost_usd:,.2f}"
    if forecast.calls is None:
        more = f", and {forecast.runs_per_role:,} more for each role of the program" * bool(forecast.runs_per_role)
        print_note(f"At most {forecast.runs:,} runs{more}. One task runs first, to estimate their calls and cost.")
    else:
        print_note(
            f"At most {forecast.runs:,} runs and about {forecast.calls:,} model calls, {cost}. Reused calls are free."
        )
    if forecast.tool_calls:
        print_note(f"Your tools will really run, up to about {forecast.tool_calls:,} times.")
    if forecast.side_effect_tools:
        print_note(f"These external tools will have real side effects: {', '.join(forecast.side_effect_tools)}.")
    if ask and not forecast.is_free and sys.stdin.isatty() and not typer.confirm("Continue?", default=True, err=True):
        raise typer.Exit(EXIT_FAILURE)


@contextmanager
def print_resume_hint_on_interrupt() -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        print_note("Completed calls are saved. Run the command again to continue.")
        raise
