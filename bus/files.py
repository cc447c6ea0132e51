"""File locks, atomic writes and size-limited reads."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import BinaryIO

from fabula.bus.errors import BadInput


def try_lock(descriptor: int, operation: int) -> bool:
    try:
        fcntl.flock(descriptor, operation | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


@contextmanager
def write_atomically(path: Path) -> Iterator[BinaryIO]:
    """Yield a file with mode 0600, which replaces `path` once it is complete and synced to disk."""
    temporary_path = get_temporary_path(path)
    temporary_path.unlink(missing_ok=True)
    try:
        with open(temporary_path, "xb", opener=partial(os.open, mode=0o600)) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def get_temporary_path(path: Path) -> Path:
    """Return the path at which an interrupted `write_atomically` may have left a partial file."""
    return path.with_name(f".{path.name}.draft")


def read_limited(path: Path, max_bytes: int) -> bytes:
    try:
        with path.open("rb") as file:
            data = file.read(max_bytes + 1)
    except OSError as error:
        raise BadInput(f"{path}: {error.strerror}; check the path") from None
    if len(data) > max_bytes:
        raise BadInput(f"{path} is over the limit of {max_bytes // 10**6} MB; split it")
    return data
