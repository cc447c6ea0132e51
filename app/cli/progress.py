"""Shows progress on standard error."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

lazy from rich.progress import MofNCompleteColumn, Progress

from fabula.cli.terminal import get_console, print_note


@contextmanager
def progress_bar(title: str) -> Iterator[Callable[[int, int], None]]:
    """Yield a callback that takes the completed and total counts."""
    console = get_console(stderr=True)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    bar = Progress(*columns, console=console, transient=True, disable=not console.is_terminal)
    task = bar.add_task(title)

    def update_progress(completed: int, total: int) -> None:
        bar.start()  # starting earlier would draw over the confirmation prompt
        bar.update(task, completed=completed, total=total)

    try:
        yield update_progress
    finally:
        if console.is_terminal:
            bar.stop()


def print_run_progress(completed: int, total: int) -> None:
    """Print a line for each 10%. A bar would draw over the prompt that follows an experiment's first run."""
    if completed * 10 // total > (completed - 1) * 10 // total:
        print_note(f"{completed} of {total} runs")


@contextmanager
def show_stage_progress() -> Iterator[Callable[[str, int, int], None]]:
    """Yield a callback that takes a stage's name and its counts. Each name is printed when its stage starts."""
    stages = set[str]()
    with progress_bar("") as update_bar:

        def update_progress(stage: str, completed: int, total: int) -> None:
            if stage not in stages:
                stages.add(stage)
                print_note(f"{stage}…")
            update_bar(completed, total)

        yield update_progress
