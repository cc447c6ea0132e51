"""An archive directory: a zip file for each tree of episodes. The tree's catalog records whether it is current."""

import asyncio
import fcntl
import os
import secrets
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path

from fabula.bus.errors import BadInput
from fabula.bus.files import get_temporary_path, try_lock, write_atomically
from fabula.bus.storage.archive.index import Index, get_file_path
from fabula.bus.storage.archive.tree_file import Tree, TreeFile, write_tree
from fabula.bus.storage.keys import get_tree_id


class Archive:
    """Writers must use `hold_lock`. Readers need no lock, since files are replaced atomically.

    `hint` is added to the error for an episode that is not found. A directory that `is_embedded` is copied together
    with its Redis server's files, so such a copy keeps the id.
    """

    def __init__(self, directory: Path, hint: str = "", *, is_embedded: bool = False) -> None:
        self.directory, self.hint, self._is_embedded = directory, hint, is_embedded
        self.index = Index(directory)

    def get_path(self, episode: str) -> Path:
        return get_file_path(self.directory, get_tree_id(episode))

    def has_file(self, episode: str) -> bool:
        return self.get_path(episode).exists()

    def read_id(self) -> str:
        """Return the id by which catalogs refer to this directory on any host, or '' if it has none yet."""
        original_id = self.read_original_id()
        return f"{original_id}-{self.directory.stat().st_ino:x}" if self.is_copy() else original_id

    def read_original_id(self) -> str:
        """Return the id of the directory that this one is, or was copied from."""
        return self._read_text("id")

    def is_copy(self) -> bool:
        """Return True if the directory's inode number has changed since it got its id. A rename keeps the number."""
        inode = "" if self._is_embedded or not self.read_original_id() else self._read_text("inode")
        return bool(inode) and inode != str(self.directory.stat().st_ino)

    def ensure_id(self) -> str:
        with self._translate_errors():
            for name, value in (("inode", str(self.directory.stat().st_ino)), ("id", secrets.token_hex(4))):
                if not self._read_text(name):
                    with write_atomically(self.directory / name) as file:
                        file.write(value.encode())
        return self.read_id()

    @contextmanager
    def open_file(self, episode: str) -> Iterator[TreeFile | None]:
        """Open the file of the episode's tree, of whichever version. Raises DamagedFile."""
        path = self.get_path(episode)
        with self._translate_errors():
            try:
                source = path.open("rb")
            except FileNotFoundError:
                source = None
        if source is None:
            yield None
            return
        with source:
            yield TreeFile(source, get_tree_id(episode), path)

    def read_file(self, tree: str) -> tuple[str, Tree | None]:
        """Return the version and the whole content of the tree's file, or ('', None). Raises DamagedFile."""
        with self.open_file(tree) as file:
            return (file.version, file.read_tree()) if file else ("", None)

    def write(self, trees: Sequence[Tree]) -> None:
        """Write and index the files of `trees`. They are durable when it returns."""
        with self._translate_errors():
            for tree in trees:
                (path := self.get_path(tree.name)).parent.mkdir(mode=0o700, exist_ok=True)
                with write_atomically(path) as output:
                    write_tree(output, tree)
        self._commit([tree.name for tree in trees])

    def remove(self, tree: str) -> None:
        with self._translate_errors():
            self.get_path(tree).unlink(missing_ok=True)
        self._commit([tree])

    def remove_leftovers(self, tree: str) -> None:
        """Remove the temporary file that a crash left for `tree`, and its quarantined file."""
        with self._translate_errors():
            for path in (get_temporary_path(self.get_path(tree)), self.get_quarantine_path(tree)):
                if path.exists():
                    path.unlink()
                    sync_directory(path.parent)

    def get_quarantine_path(self, tree: str) -> Path:
        return self.get_path(tree).with_suffix(".damaged")

    def quarantine(self, tree: str) -> None:
        """Rename the tree's damaged file, so that it is kept and never read."""
        with self._translate_errors():
            self.get_path(tree).replace(self.get_quarantine_path(tree))
        self._commit([tree])

    @asynccontextmanager
    async def hold_lock(self) -> AsyncIterator[None]:
        with self._translate_errors():
            self.directory.mkdir(mode=0o700, parents=True, exist_ok=True)
            lock = os.open(self.directory / "lock", os.O_RDWR | os.O_CREAT, 0o600)
        try:
            while not try_lock(lock, fcntl.LOCK_EX):  # noqa: ASYNC110 - another process may hold it
                await asyncio.sleep(0.005)
            yield
        finally:
            os.close(lock)

    def _read_text(self, name: str) -> str:
        try:
            return (self.directory / name).read_text(errors="replace").strip()
        except OSError:
            return ""

    def _commit(self, trees: Sequence[str]) -> None:
        """Make the changes to the files of `trees` durable, and index them."""
        with self._translate_errors():
            for directory in filter(Path.exists, {self.directory, *(self.get_path(tree).parent for tree in trees)}):
                sync_directory(directory)
        self.index.reindex(trees)

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise BadInput(f"cannot use the archive in {self.directory}: {error}") from None


def sync_directory(directory: Path) -> None:
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
