"""Refuses to replace a backup that holds data which the new backup lacks."""

from pathlib import Path

from fabula.bus.errors import BadInput
from fabula.bus.storage.archive.merging import find_additions
from fabula.bus.storage.archive.tree_file import Tree
from fabula.bus.storage.backup_file import TREE_PREFIX, BackupReader
from fabula.bus.storage.deletion import find_deleted
from fabula.bus.storage.keys import get_tree_id
from fabula.bus.storage.store import Store

STUDY_PREFIX = "fabula:study:"
_ZIP_HEADER_BYTES = 30


async def check_replaceable(store: Store, path: Path, new: BackupReader) -> None:
    """Raise BadInput if `path` is a backup with undeleted events or study data that `new` lacks, or a damaged one."""
    with path.open("rb") as file:
        is_backup = file.read(_ZIP_HEADER_BYTES + len(TREE_PREFIX)).endswith(TREE_PREFIX.encode())
        try:
            old = BackupReader(file, path)
            lost = [*await _find_lost_episodes(store, old, new), *_find_lost_studies(old, new)]
        except BadInput:
            if is_backup:
                raise BadInput(f"{path} was kept: it is a damaged backup; remove it, or give another path") from None
            return
    if lost:
        raise BadInput(
            f"{path} was kept: it may hold the only complete copy of {len(lost):,} episodes or studies, such as "
            f"{lost[0]}; run `fabula restore {path}`, or give another path"
        )


async def _find_lost_episodes(store: Store, old: BackupReader, new: BackupReader) -> list[str]:
    incomplete_trees, lost = set(map(get_tree_id, new.manifest.missing)), set[str]()
    for tree in old.read_trees():
        current = new.read_tree(tree.name) if tree.name in new.manifest.trees else Tree(tree.name)
        lost |= (tree if tree.name in incomplete_trees else find_additions(current, tree)).logs.keys()
    return sorted(lost - await find_deleted(store, lost))


def _find_lost_studies(old: BackupReader, new: BackupReader) -> list[str]:
    """A study's records change in place, so those of the same home's earlier backup count as superseded."""
    lost, is_same_home = [], bool(new.manifest.home_id) and old.manifest.home_id == new.manifest.home_id
    for name, key in old.manifest.keys.items():
        current = new.manifest.keys.get(name)
        is_contained = current and (is_same_home or set(map(tuple, key.rows)) <= set(map(tuple, current.rows)))
        if name.startswith(STUDY_PREFIX) and not is_contained:
            lost.append(name.removeprefix(STUDY_PREFIX).partition(":")[0])
    return [f"the study {name}" for name in dict.fromkeys(lost)]
