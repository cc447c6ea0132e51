"""Repairs the tail of the embedded server's append-only file (AOF). The caller holds the server's lock.

It does not run `redis-check-aof --fix`, which also discards every intact commit after damage in the middle.
"""

import logging
import mmap
import os
import re
import shutil
import time
from pathlib import Path

from fabula.bus.errors import ServerStartFailed
from fabula.bus.files import write_atomically
from fabula.bus.storage.archive.directory import sync_directory

_DAMAGED_DIRECTORY = "damaged"
_MANIFEST = "appendonlydir/appendonly.aof.manifest"
_BASE_FILES = "appendonlydir/*.base.*"
_BASE_FILE_ERROR = re.compile(
    r"(?i)short read|error in RDB reading|wrong RDB checksum"
    r"|(bad file format|unexpected end of file|error reading)(?=.*\.base\.)"
)
_ARRAY_HEADER, _STRING_HEADER = re.compile(rb"\*([1-9]\d{0,9})\r\n"), re.compile(rb"\$(\d{1,10})\r\n")
_MULTI, _EXEC = re.compile(rb"(?i)\*1\r\n\$5\r\nMULTI\r\n"), re.compile(rb"(?i)\*1\r\n\$4\r\nEXEC\r\n")


def list_damaged_files(data_directory: Path) -> list[Path]:
    """Return the copies that `repair_tail` has kept. They hold the text of episodes, even of deleted ones."""
    return sorted((data_directory / _DAMAGED_DIRECTORY).glob("*"))


def has_unterminated_tail(data_directory: Path) -> bool:
    """Check for the final CRLF. Redis does not, so it would load a value whose end is overwritten with zeros."""
    if not (path := _find_last_file(data_directory)):
        return False
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - 2))
        return file.read() != b"\r\n"


def repair_tail(data_directory: Path) -> bool:
    """Copy a damaged AOF, then truncate it after its last complete commit. Return False if it is not damaged.

    Raises ServerStartFailed if an intact commit follows the damage, because it may have been acknowledged.
    """
    if not (path := _find_last_file(data_directory)):
        return False
    with path.open("r+b") as file:
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            valid_size, error_offset = _parse_commands(content)
            if valid_size == (size := len(content)):
                return False
            if _has_later_commit(content, error_offset):
                raise ServerStartFailed(
                    f"{path} is damaged at byte {error_offset}, and later commits follow; `fabula restore` a backup "
                    "into a new FABULA_HOME, or copy "
                    f"the file and discard those commits with `redis-check-aof --fix {data_directory / _MANIFEST}`"
                )
        copy = data_directory / _DAMAGED_DIRECTORY / f"{path.name}.{time.time_ns()}"
        copy.parent.mkdir(mode=0o700, exist_ok=True)
        with write_atomically(copy) as output:
            shutil.copyfileobj(file, output)
        for directory in (copy.parent, data_directory):
            sync_directory(directory)
        file.truncate(valid_size)
        os.fsync(file.fileno())
    logging.getLogger("fabula").warning(
        "Removed %d damaged bytes from the end of %s. The original file is kept as %s", size - valid_size, path, copy
    )
    return True


def check_base_file(data_directory: Path, server_log: str) -> None:
    """Raise ServerStartFailed if `server_log` shows that the server could not read the AOF's base file."""
    if (error := _BASE_FILE_ERROR.search(server_log)) and (paths := list(data_directory.glob(_BASE_FILES))):
        raise ServerStartFailed(
            f"{paths[0]} is truncated or damaged ({error[0]}), and cannot be repaired; put back an intact copy, or "
            f"move {data_directory} aside, which keeps the archived episodes, and `fabula restore` a backup"
        )


def _find_last_file(data_directory: Path) -> Path | None:
    """Return the incremental file that the server was appending to, unless it is missing or empty."""
    if not (manifest := data_directory / _MANIFEST).exists():
        return None
    names = re.findall(r"(?m)^file ([\w.]+) seq \d+ type i\b", manifest.read_text(errors="replace"))
    path = manifest.with_name(names[-1]) if names else None
    return path if path and path.exists() and path.stat().st_size else None


def _parse_commands(content: mmap.mmap) -> tuple[int, int]:
    """Return the end offsets of the last complete commit and of the last complete command, up to the first error."""
    offset = valid_size = 0
    is_in_transaction = False
    while end := _find_command_end(content, offset):
        if (_EXEC if is_in_transaction else _MULTI).match(content, offset):
            is_in_transaction = not is_in_transaction
        offset = end
        if not is_in_transaction:
            valid_size = end
    return valid_size, offset


def _has_later_commit(content: mmap.mmap, error_offset: int) -> bool:
    """Return True if a complete command follows `error_offset`, other than in the damaged transaction."""
    if _MULTI.search(content, error_offset):
        return True
    transaction_end = _EXEC.search(content, error_offset)
    headers = _ARRAY_HEADER.finditer(content, transaction_end.end() if transaction_end else error_offset)
    return any(_find_command_end(content, header.start()) for header in headers)


def _find_command_end(content: mmap.mmap, offset: int) -> int | None:
    if not (array := _ARRAY_HEADER.match(content, offset)):
        return None
    offset = array.end()
    for _ in range(int(array[1])):
        if not (string := _STRING_HEADER.match(content, offset)):
            return None
        offset = string.end() + int(string[1]) + 2
        if content[offset - 2 : offset] != b"\r\n":
            return None
    return offset
