"""Writes the output files of commands."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from fabula.cli.terminal import print_note
from fabula.engine.files import encode_document, write_private_file


def save_file(path: Path | None, render: Callable[[], bytes]) -> None:
    """Write `render()` to `path`, if it is set. This overwrites, so call `check_output_paths` first."""
    if path:
        write_private_file(path, [render()], force=True)
        print_note(f"Wrote {path}.")


def save_document(path: Path | None, value: Any) -> None:
    save_file(path, lambda: encode_document(path or "", value))
