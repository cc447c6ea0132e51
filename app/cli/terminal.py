"""Terminal output. User and model text is sanitized, so that no escape sequence or markup is interpreted."""

import errno
import shlex
import sys
from collections.abc import Iterable
from functools import cache
from typing import Any

import msgspec
lazy from rich.cells import cell_len, set_cell_size
lazy from rich.console import Console

from fabula.bus.display import UNSAFE_CHARACTERS, sanitize_text as sanitize_text
from fabula.cli.flag_names import translate_parameters

MAX_MESSAGE_LENGTH = 2_000  # a message may quote arbitrarily long input
_DIFF_STYLES = {"-": "red", "+": "green", "@": "cyan"}


def format_line(text: str, limit: int | None = None) -> str:
    """Return `text` sanitized, on one line, and truncated to `limit` characters."""
    line = sanitize_text(" ".join(text.split()))
    return line if limit is None or len(line) <= limit else f"{line[: limit - 1]}…"


def format_message(message: str, limit: int | None = None) -> str:
    """Return an error or reason as `format_line` does, with its Python parameters translated to flags."""
    return format_line(translate_parameters(message), limit)


def print_line(text: str) -> None:
    print(format_line(text))


def write_json(encoded: bytes) -> None:
    """Write the JSON `encoded` to stdout, with terminal control characters escaped."""
    text = UNSAFE_CHARACTERS.sub(lambda match: f"\\u{ord(match[0]):04x}", encoded.decode())
    sys.stdout.buffer.write(text.encode())
    sys.stdout.buffer.flush()


def print_json(value: Any, *, indent: int = 2) -> None:
    encoded = msgspec.json.encode(value)
    write_json((msgspec.json.format(encoded, indent=indent) if indent else encoded) + b"\n")


@cache
def get_console(*, stderr: bool = False) -> Console:
    class PipeSafeConsole(Console):
        def on_broken_pipe(self) -> None:
            """Replace Rich's SystemExit, which would stop the event loop before the episode is suspended."""
            self.quiet = True
            raise BrokenPipeError(errno.EPIPE, "the output was closed")

    stream = sys.stderr if stderr else sys.stdout
    # Lines written to a file or a pipe are not wrapped.
    width = None if stream.isatty() else 100_000
    return PipeSafeConsole(stderr=stderr, markup=False, highlight=False, emoji=False, width=width)


def print_note(text: str, limit: int | None = None) -> None:
    """Print progress or a hint to stderr, so that it is never part of a command's output."""
    get_console(stderr=True).print(format_message(text, limit), style="dim", soft_wrap=True)


def print_hint(text: str) -> None:
    """Print `text` as `print_note` does, but verbatim, because it ends with a command to copy."""
    get_console(stderr=True).print(sanitize_text(text), style="dim", soft_wrap=True)


def print_unified_diff(diff: str) -> None:
    for line in sanitize_text(diff).splitlines():
        get_console().print(line, style=_DIFF_STYLES.get(line[:1], ""), soft_wrap=True)


def quote_arguments(arguments: Iterable[str]) -> str:
    """Return `arguments` quoted for a shell, on one line and with no control character."""
    return " ".join(shlex.quote(word) if word.isprintable() else _quote_with_escapes(word) for word in arguments)


def _quote_with_escapes(word: str) -> str:
    def escape(character: str) -> str:
        if character.isprintable():
            return f"\\{character}" if character in "\\'" else character
        return "".join(f"\\x{byte:02x}" for byte in character.encode(errors="surrogateescape"))

    return f"$'{''.join(map(escape, word))}'"


def print_table(headings: list[str], rows: list[list[str]]) -> None:
    print("\n".join(format_table(headings, rows)))


def format_table(headings: list[str], rows: list[list[str]]) -> list[str]:
    """Return the lines of a table with left-aligned columns."""
    cells = [headings, *([format_line(cell) for cell in row] for row in rows)]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(map(set_cell_size, row, widths, strict=False)).rstrip() for row in cells]
