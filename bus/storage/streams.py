"""The entries of a log's stream. An entry's id is the log's length after it, so any removed entry is detectable."""

import zlib
from collections.abc import Iterable, Mapping
from typing import Any

from fabula.bus.errors import BadInput
from fabula.bus.log.codec import Codec

Commits = Mapping[int, bytes]  # JSON Lines, by the log's length after them, in ascending order
RECORD_CODEC = Codec()  # has no cast's message classes, so it decodes only records


class DamagedLog(BadInput):
    def __init__(self, episode: str, cause: str) -> None:
        super().__init__(
            f"the log of episode {episode} is damaged: {cause}; run `fabula check`, or `fabula restore` a backup"
        )


def count_events(commits: Iterable[bytes]) -> int:
    return sum(commit.count(b"\n") + 1 for commit in commits)


def split_lines(commits: Iterable[bytes]) -> list[bytes]:
    return [line for commit in commits for line in commit.split(b"\n")]


def compute_checksum(commits: Iterable[bytes], length: int | None = None) -> int:
    """Return the CRC-32 of the first `length` events, whatever the boundaries of their commits."""
    return zlib.crc32(b"\n".join(split_lines(commits)[:length]))


def parse_entries(entries: Iterable[Any]) -> dict[int, bytes]:
    """Convert an XRANGE reply to Commits."""
    return {int(entry_id.partition(b"-")[0]): fields[1] for entry_id, fields in entries}


def number_commits(commits: Iterable[bytes]) -> dict[int, bytes]:
    """Key each commit of a complete log by the log's length after it."""
    length = 0
    return {(length := length + count_events([commit])): commit for commit in commits}


def describe_gap(commits: Commits, after: int, length: int) -> str:
    """Describe the first events missing between the positions `after` and `length`, or return an empty string.

    The first commit may begin before `after`.
    """
    position = after
    for index, (end, commit) in enumerate(commits.items()):
        start = end - count_events([commit])
        if start > position:
            return f"events {position + 1} to {start} were removed from Redis"
        if start < (position if index else 0):
            return f"the stream entry {end} overlaps the previous one"
        position = end
    return f"events {position + 1} to {length} were removed from Redis" if position < length else ""
