"""Prints the differences between two episodes as text."""

from rich import box
from rich.table import Table
from rich.text import Text

from fabula.cli.flag_names import translate_parameters
from fabula.cli.terminal import get_console, print_line, print_unified_diff, sanitize_text
from fabula.engine.diff_result import TRANSCRIPT_HEADING, Diff, DiffTable

_PIPED_WIDTH = 140


def print_diff(diff: Diff) -> None:
    print(f"A is {diff.a.episode}, and B is {diff.b.episode}.")
    print_line(diff.describe_divergence())
    if request := diff.first_request:
        print_line(request.describe())
        print_unified_diff(request.diff)
    for table in diff.list_tables():
        _print_side_by_side(table)


def _print_side_by_side(source: DiffTable) -> None:
    width = min(get_console().width, _PIPED_WIDTH)
    table = Table(box=box.SIMPLE_HEAD, width=width, padding=(0, 1), leading=source.heading == TRANSCRIPT_HEADING)
    for name, ratio in ((source.heading, None), ("A", 1), ("B", 1)):
        table.add_column(name, ratio=ratio, overflow="fold", max_width=None if ratio else 36)
    for label, *texts in source.rows:
        table.add_row(*(Text(sanitize_text(cell)) for cell in (translate_parameters(label), *texts)))
    get_console().print(table)
