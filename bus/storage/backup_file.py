"""A backup as a zip file: `manifest.json`, and `trees/TREE.zip` in the archive's format for each tree."""

import io
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from graphlib import TopologicalSorter
from pathlib import Path
from typing import IO

import msgspec
from msgspec import Struct

from fabula.bus.errors import BadInput
from fabula.bus.log.codec import check_format
from fabula.bus.log.events import FORMAT
from fabula.bus.storage.archive.tree_file import DamagedFile, Tree, TreeFile, detect_corruption, write_tree
from fabula.bus.storage.key_dump import DumpedKey
from fabula.bus.storage.keys import get_tree_id, is_episode_id

_MANIFEST, TREE_PREFIX = "manifest.json", "trees/"
_HINT = "give a file as `fabula backup` wrote it, or a zip file of the archive"


class _Format(Struct):
    format: int = FORMAT


class Manifest(_Format):
    """`trees` maps each tree to whether it was archived. `missing` gives the cause for each omitted episode."""

    trees: dict[str, bool] = {}
    keys: dict[str, DumpedKey] = {}
    missing: dict[str, str] = {}
    home_id: str = ""  # the id of the archive directory of the home that wrote the backup


class BackupWriter:
    def __init__(self, file: zipfile.ZipFile) -> None:
        self.manifest, self._zip = Manifest(), file

    def add_tree(self, tree: Tree, *, is_archived: bool) -> None:
        write_tree(content := io.BytesIO(), tree)
        self._zip.writestr(f"{TREE_PREFIX}{tree.name}.zip", content.getvalue())
        self.manifest.trees[tree.name] = is_archived

    def write_manifest(self) -> None:
        self._zip.writestr(_MANIFEST, msgspec.json.encode(self.manifest), zipfile.ZIP_DEFLATED)


class BackupReader:
    """Reads a backup, or one file of the archive as a backup of one tree. Raises BadInput for anything else."""

    def __init__(self, source: IO[bytes], path: Path) -> None:
        self._source, self._path = source, path
        with self._translate_errors():
            self._zip = zipfile.ZipFile(source)
            self._is_tree_file = _MANIFEST not in self._zip.namelist()
            if self._is_tree_file:
                # In a truncated backup, `zipfile` finds the last tree's file, which does not begin at offset 0.
                if min((entry.header_offset for entry in self._zip.infolist()), default=0):
                    raise ValueError("its end is missing")
                members = TreeFile(source, "", path).read_contents().members
                self.manifest = Manifest(trees={get_tree_id(episode): True for episode in members})
            else:
                content = self._zip.read(_MANIFEST)
                check_format(msgspec.json.decode(content, type=_Format).format)
                self.manifest = msgspec.json.decode(content, type=Manifest)

    def read_trees(self) -> Iterator[Tree]:
        return map(self.read_tree, self.manifest.trees)

    def read_tree(self, name: str) -> Tree:
        with self._translate_errors():
            source = self._source if self._is_tree_file else io.BytesIO(self._zip.read(f"{TREE_PREFIX}{name}.zip"))
            tree = TreeFile(source, name, self._path).read_tree()
            for episode in (name, *tree.logs):
                if not is_episode_id(episode) or get_tree_id(episode) != name:
                    raise ValueError(f"{episode!r} is not an episode id of the tree {name!r}")
            parents = {episode: [member.parent] for episode, member in tree.contents.members.items()}
            TopologicalSorter(parents).prepare()  # raises on a cycle
        return tree

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            with detect_corruption(self._path):
                yield
        except DamagedFile as error:
            raise BadInput(f"{self._path} is damaged or is not a backup ({error.cause}); {_HINT}") from None
