"""Validates output paths and writes output files."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import msgspec
lazy import yaml

from fabula.bus.errors import BadInput
from fabula.bus.files import write_atomically


def check_output_paths(*paths: str | Path | None, force: bool = False) -> None:
    """Raise BadInput if a path exists, unless `force`, or has no parent directory. Call it before expensive work."""
    for path in map(Path, filter(None, paths)):
        if path.is_dir() or (path.is_file() and not force):
            hint = "" if path.is_dir() else "give `force=True` to replace it, or "
            raise BadInput(f"{path} exists; {hint}give another path")
        if not path.parent.is_dir():
            raise BadInput(f"cannot write {path}: there is no directory {path.parent}; give another path")


def check_document_path(path: str | Path | None, *, force: bool) -> None:
    if path and Path(path).suffix.lower() == ".toml":
        raise BadInput(f"{path}: TOML output is not supported; give a name that ends in .json or .yaml")
    check_output_paths(path, force=force)


def encode_document(path: str | Path, value: Any) -> bytes:
    """Return `value` as YAML if `path` has that suffix, and otherwise as JSON."""
    encoded = msgspec.json.encode(value)
    if Path(path).suffix.lower() not in (".yaml", ".yml"):
        return msgspec.json.format(encoded) + b"\n"
    data = msgspec.json.decode(encoded)
    return yaml.safe_dump(data, allow_unicode=True, sort_keys=False, default_flow_style=None, width=120).encode()


def check_new_sheet_path(path: str | Path) -> None:
    if Path(path).exists():
        raise BadInput(f"{path} exists, and may contain raters' answers; give another path")
    check_output_paths(path)


def write_private_file(out: str | Path, chunks: Iterable[bytes], *, force: bool = False) -> int:
    """Write `chunks` to a file that only its owner can read, and return the number of non-empty chunks.

    A device or a pipe is written to, never replaced.
    """
    check_output_paths(path := Path(out), force=force)
    try:
        with path.open("wb") if path.exists() and not path.is_file() else write_atomically(path) as file:
            return sum(bool(file.write(chunk)) for chunk in chunks)
    except OSError as error:
        raise BadInput(f"cannot write {path}: {error.strerror}; give another path") from None
