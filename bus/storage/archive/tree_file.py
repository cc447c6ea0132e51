"""One tree of episodes as a zip file."""

import zipfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import IO

import msgspec
from msgspec import Struct, field

from fabula.bus.errors import BadInput
from fabula.bus.log.codec import check_format
from fabula.bus.log.events import FORMAT
from fabula.bus.log.requests import compute_key
from fabula.bus.log.summary import Summary

_COMMIT_SEPARATOR = b"\n\n"
_CONTENTS, _TEXTS = "contents.json", "texts.json"
_VERSION_DIGITS = 16
# zipfile reports a corrupt header, offset or flag with any of these.
_CORRUPTION_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, KeyError, OSError, RuntimeError, ValueError)


class DamagedFile(BadInput):
    def __init__(self, label: object, cause: Exception) -> None:
        super().__init__(f"{label} is damaged ({cause}); replace it with a copy, or `fabula restore` a backup")
        self.cause = cause


class Member(Struct, omit_defaults=True):
    """`arrived` is the time at which it was stored, or None for a sample, which is never listed.

    `mail` holds the queued interventions, and is set only in a backup.
    """

    parent: str
    arrived: float | None
    summary: Summary
    mail: list[str] = []


class Contents(Struct):
    """`deletions` is a copy of `Catalog.deletions` at the time when the file was written."""

    members: dict[str, Member] = {}
    calls: dict[str, str] = {}
    format: int = FORMAT
    deletions: dict[str, int] = {}


class Tree(Struct):
    """`logs` has each episode's commits, as JSON Lines."""

    name: str
    contents: Contents = field(default_factory=Contents)
    logs: dict[str, list[bytes]] = {}
    texts: dict[str, str] = {}


class TreeFile:
    """Reads an open file. `label` names it in errors.

    `version` is a digest of the sizes and checksums of the logs and texts. The zip's directory holds those, so the
    version is known without decompressing, and zipfile verifies them on each read.
    """

    def __init__(self, source: IO[bytes], name: str, label: object) -> None:
        self._name, self._label = name, label
        with detect_corruption(label):
            self._zip = zipfile.ZipFile(source)
        self.version = _digest_entries((info.filename, info.CRC, info.file_size) for info in self._zip.infolist())

    def read_contents(self) -> Contents:
        with detect_corruption(self._label):
            contents = msgspec.json.decode(self._zip.read(_CONTENTS), type=Contents)
        check_format(contents.format)
        return contents

    def read_commits(self, episode: str) -> list[bytes]:
        with detect_corruption(self._label):
            return self._zip.read(f"{episode}.jsonl").split(_COMMIT_SEPARATOR)

    def read_texts(self) -> dict[str, str]:
        with detect_corruption(self._label):
            return msgspec.json.decode(self._zip.read(_TEXTS), type=dict[str, str])

    def read_tree(self) -> Tree:
        contents = self.read_contents()
        logs = {episode: self.read_commits(episode) for episode in contents.members}
        return Tree(self._name, contents, logs, self.read_texts())


@contextmanager
def detect_corruption(label: object) -> Iterator[None]:
    try:
        yield
    except (*_CORRUPTION_ERRORS, msgspec.DecodeError) as error:
        raise DamagedFile(label, error) from None


def write_tree(output: IO[bytes], tree: Tree) -> None:
    with zipfile.ZipFile(output, "w", zipfile.ZIP_DEFLATED) as file:
        for name, content in _encode_entries(tree):
            file.writestr(name, content)


def compute_version(tree: Tree) -> str:
    """Return the version of the file that `write_tree` would write."""
    return _digest_entries((name, zlib.crc32(content), len(content)) for name, content in _encode_entries(tree))


def _encode_entries(tree: Tree) -> Iterator[tuple[str, bytes]]:
    yield _CONTENTS, msgspec.json.encode(tree.contents)
    yield _TEXTS, msgspec.json.encode(tree.texts, order="sorted")
    for episode, commits in tree.logs.items():
        yield f"{episode}.jsonl", _COMMIT_SEPARATOR.join(commits)


def _digest_entries(entries: Iterable[tuple[str, int, int]]) -> str:
    return compute_key(sorted(entry for entry in entries if entry[0] != _CONTENTS))[:_VERSION_DIGITS]
