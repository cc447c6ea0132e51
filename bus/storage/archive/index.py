"""An SQLite cache of the summaries in an archive directory. Each query first indexes the files that have changed."""

import os
import sqlite3
import time
from collections.abc import Callable, Collection, Iterable
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from fabula.bus.errors import BadInput
from fabula.bus.log.summary import Summary
from fabula.bus.storage.archive.tree_file import Contents, TreeFile
from fabula.bus.storage.head import decode_summary

_SCHEMA = """
CREATE TABLE IF NOT EXISTS episodes (id TEXT PRIMARY KEY, tree TEXT, parent TEXT, arrived REAL, summary BLOB);
CREATE INDEX IF NOT EXISTS by_arrival ON episodes (arrived);
CREATE INDEX IF NOT EXISTS by_tree ON episodes (tree);
CREATE TABLE IF NOT EXISTS files (tree TEXT PRIMARY KEY, signature TEXT, version TEXT, is_damaged INTEGER);
CREATE TABLE IF NOT EXISTS directories (name TEXT PRIMARY KEY, signature TEXT);
PRAGMA secure_delete = ON; -- a summary has a story's title
"""
_IN_LIST = "IN (SELECT value FROM json_each(?))"
_MTIME_RESOLUTION_S = 2  # a directory that changed more recently can change again without a new mtime
_CORRUPTION_CODES = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)
_UNWRITABLE_CODES = (sqlite3.SQLITE_READONLY, sqlite3.SQLITE_CANTOPEN, sqlite3.SQLITE_FULL)


class Row(NamedTuple):
    """`version` is that of the file when it was last readable."""

    episode: str
    tree: str
    parent: str
    arrived: float | None
    summary: Summary
    version: str | None


def get_file_path(directory: Path, tree: str) -> Path:
    return directory / tree[:2] / f"{tree}.zip"


class Index:
    """The rows of a file that is missing or damaged are kept, so that the loss can be reported."""

    def __init__(self, directory: Path) -> None:
        self.path, self._directory = directory / "index.sqlite", directory

    def find_ids(self, prefix: str) -> list[str]:
        rows = self._query(None, "id FROM episodes WHERE id >= ? AND id < ?", prefix, f"{prefix}~")
        return [episode for (episode,) in rows]

    def list_newest(self, offset: int, limit: int) -> dict[str, float]:
        """Return arrival times by id."""
        query = "id, arrived FROM episodes WHERE arrived IS NOT NULL ORDER BY arrived DESC LIMIT ? OFFSET ?"
        return dict(self._query(() if offset else None, query, limit, offset))

    def read_arrivals(self, *, includes_samples: bool) -> dict[str, float]:
        """Return all arrival times by id. They are all 0 if samples are included."""
        query = "id, 0 FROM episodes" if includes_samples else "id, arrived FROM episodes WHERE arrived IS NOT NULL"
        return dict(self._query(None, query))

    def get_encoded_summaries(self, episodes: Collection[str]) -> dict[str, bytes]:
        """Return the cached summaries of `episodes`, without checking their files."""
        query = f"id, summary FROM episodes WHERE id {_IN_LIST}"
        return dict(self._query((), query, msgspec.json.encode(list(episodes)).decode()))

    def list_trees(self) -> list[str]:
        return [tree for (tree,) in self._query(None, "tree FROM files UNION SELECT tree FROM episodes")]

    def read_encoded_summaries(self) -> dict[str, bytes]:
        return dict(self._query(None, "id, summary FROM episodes"))

    def list_damaged_files(self) -> list[Path]:
        rows = self._query((), "tree FROM files WHERE is_damaged")
        return [path for (tree,) in rows if (path := get_file_path(self._directory, tree)).exists()]

    def get_rows(self, trees: Collection[str], episodes: Collection[str] | None = None) -> list[Row]:
        """Return the rows of `trees`, or only those of `episodes`, which belong to them."""
        column, values = ("tree", trees) if episodes is None else ("id", episodes)
        query = f"id, tree, parent, arrived, summary, version FROM episodes LEFT JOIN files USING (tree) WHERE {column}"
        rows = self._query(trees, f"{query} {_IN_LIST}", msgspec.json.encode(list(values)).decode())
        return [Row(*row[:4], decode_summary(row[4]), row[5]) for row in rows]  # type: ignore[call-arg]

    def reindex(self, trees: Collection[str]) -> None:
        """Discard the rows of `trees`, and index their files again."""

        def replace_rows(database: sqlite3.Connection) -> None:
            with database:
                for table in ("episodes", "files"):
                    database.executemany(f"DELETE FROM {table} WHERE tree = ?", [(tree,) for tree in trees])
            self._refresh_files(database, trees)

        self._run(replace_rows, may_use_memory=False)

    def is_intact(self) -> bool:
        if not self.path.exists():
            return True
        try:
            with closing(sqlite3.connect(self.path, timeout=30)) as database:
                summaries = database.execute("SELECT summary FROM episodes")
                return all(decode_summary(summary) for (summary,) in summaries) and (
                    database.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
                )
        except sqlite3.DatabaseError, msgspec.DecodeError, TypeError:
            return False

    def discard(self) -> None:
        for path in (self.path.with_name(f"{self.path.name}-journal"), self.path):
            path.unlink(missing_ok=True)

    def _query(self, trees: Iterable[str] | None, query: str, *values: object) -> list[Any]:
        """Refresh the rows of `trees`, or of every tree if it is None, and run SELECT `query`."""

        def select_rows(database: sqlite3.Connection) -> list[Any]:
            if trees is None:
                self._refresh_directories(database)
            else:
                self._refresh_files(database, trees)
            return database.execute(f"SELECT {query}", values).fetchall()

        return self._run(select_rows) if self._directory.is_dir() else []

    def _run[T](self, operation: Callable[[sqlite3.Connection], T], *, may_use_memory: bool = True) -> T:
        def run_on(location: Path | str) -> T:
            if isinstance(location, Path) and not location.exists():
                with suppress(OSError):  # SQLite then reports the cause
                    location.touch(0o600)
            with closing(sqlite3.connect(location, timeout=30)) as database:
                database.executescript(_SCHEMA)
                return operation(database)

        try:
            try:
                return run_on(self.path)
            except sqlite3.DatabaseError as error:
                code = getattr(error, "sqlite_errorcode", 0) & 0xFF
                if code in _UNWRITABLE_CODES and may_use_memory:
                    return run_on(":memory:")
                if code not in _CORRUPTION_CODES:
                    raise
            self.discard()
            return run_on(self.path)
        except (OSError, sqlite3.Error) as error:
            raise BadInput(f"cannot use the archive in {self._directory}: {error}") from None

    def _refresh_directories(self, database: sqlite3.Connection) -> None:
        indexed = dict(database.execute("SELECT name, signature FROM directories"))
        with os.scandir(self._directory) as entries:
            statuses = {entry.name: entry.stat() for entry in entries if len(entry.name) == 2 and entry.is_dir()}
        changed = {name: status for name, status in statuses.items() if indexed.get(name) != _get_signature(status)}
        trees = [path.stem for name in changed for path in (self._directory / name).glob("*.zip")]
        self._refresh_files(database, trees)
        cutoff = time.time() - _MTIME_RESOLUTION_S
        stable = [(name, _get_signature(status)) for name, status in changed.items() if status.st_ctime < cutoff]
        if stable:
            with database:
                database.executemany("INSERT OR REPLACE INTO directories VALUES (?, ?)", stable)

    def _refresh_files(self, database: sqlite3.Connection, trees: Iterable[str]) -> None:
        with database:
            for tree in trees:
                path = get_file_path(self._directory, tree)
                indexed = database.execute("SELECT signature FROM files WHERE tree = ?", [tree]).fetchone()
                try:
                    if indexed == (_get_signature(path.stat()),):
                        continue
                    if not database.in_transaction:  # before the read, so that a deleted title is not reindexed
                        database.execute("BEGIN IMMEDIATE")
                    _index_file(database, tree, path)
                except FileNotFoundError:
                    continue


def matches_contents(rows: Iterable[Row], contents: Contents) -> bool:
    expected = {name: (member.parent, member.arrived, member.summary) for name, member in contents.members.items()}
    return {row.episode: (row.parent, row.arrived, row.summary) for row in rows} == expected


def _get_signature(status: os.stat_result) -> str:
    return f"{status.st_ino} {status.st_size} {status.st_ctime_ns}"


def _index_file(database: sqlite3.Connection, tree: str, path: Path) -> None:
    signature = _get_signature(path.stat())
    try:
        with path.open("rb") as source:
            file = TreeFile(source, tree, path)
            members = file.read_contents().members
    except BadInput, PermissionError:
        update = "ON CONFLICT DO UPDATE SET signature = excluded.signature, is_damaged = 1"
        database.execute(f"INSERT INTO files VALUES (?, ?, NULL, 1) {update}", [tree, signature])
        return
    rows = [
        (name, tree, member.parent, member.arrived, msgspec.json.encode(member.summary))
        for name, member in members.items()
    ]
    database.execute("DELETE FROM episodes WHERE tree = ?", [tree])
    database.executemany("INSERT OR REPLACE INTO episodes VALUES (?, ?, ?, ?, ?)", rows)
    database.execute("INSERT OR REPLACE INTO files VALUES (?, ?, ?, 0)", [tree, signature, file.version])
