"""Backs up all episodes and studies to one file, and restores missing data from such a file."""

import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import batched
from pathlib import Path

from msgspec import Struct

from fabula.bus.display import ShortRepr
from fabula.bus.errors import BadInput
from fabula.bus.files import write_atomically
from fabula.bus.storage.archive.archiver import ArchiveResult, archive_trees
from fabula.bus.storage.archive.directory import sync_directory
from fabula.bus.storage.backup import read_for_backup
from fabula.bus.storage.backup_file import BackupReader, BackupWriter, Manifest
from fabula.bus.storage.backup_guard import STUDY_PREFIX, check_replaceable
from fabula.bus.storage.deletion import find_deleted
from fabula.bus.storage.key_dump import create_key, dump_keys, merge_key
from fabula.bus.storage.key_scan import list_trees, scan_keys
from fabula.bus.storage.recovery import CurrentFileUnavailable, recover_tree
from fabula.engine.files import check_output_paths
from fabula.engine.runtime import Runtime, open_runtime
from fabula.lab.studies.links import WEB_TOKEN_KEY
lazy from fabula.lab.studies.storage import erase_ratings

# Participants' links are derived from the web app's token, so a backup of a study must include it.
_KEY_PREFIXES = ("fabula:study", "fabula:studies", WEB_TOKEN_KEY)
_TREES_PER_BATCH = 100


class BackupResult(ShortRepr, Struct, frozen=True):
    """`missing` maps each omitted episode to the cause. `keys` counts the study keys and the web token."""

    file: str
    episodes: int
    keys: int
    missing: dict[str, str]


class RestoreResult(ShortRepr, Struct):
    """The result of `restore`. `restored` lists the logs that were added, extended or repaired.

    `deleted` lists the episodes skipped because they were deleted after the backup, and `kept_studies` the study keys
    that already existed. `missing` maps each episode that could not be restored, or that the backup omitted, to the
    cause. `texts` counts the added prompt texts.
    """

    restored: list[str] = []
    unchanged: int = 0
    deleted: list[str] = []
    keys: int = 0
    kept_studies: list[str] = []
    missing: dict[str, str] = {}
    texts: int = 0


async def backup(out: str | Path, *, force: bool = False) -> BackupResult:
    """Write all episodes and studies to the zip file `out`, readable only by its owner, and return a summary.

    Episodes may keep running. The file contains every event acknowledged before the call, except for the episodes in
    the result's `missing`. Raise BadInput if `out` is not writable, or exists and `force` is False. Even with `force`,
    raise it instead of replacing a backup that holds the only copy of an event or a study.
    """
    check_output_paths(path := Path(out), force=force)
    if path.exists() and not path.is_file():
        raise BadInput(f"{path} is not a regular file; give another path")
    episode_count = 0
    async with open_runtime() as runtime:
        connection = runtime.store.connection
        with _reraise_os_errors(path), write_atomically(path) as output:
            with zipfile.ZipFile(output, "w") as file:
                writer = BackupWriter(file)
                writer.manifest.home_id = await _get_home_id(runtime)
                # Studies are read first, so that the backup has every episode that they refer to.
                writer.manifest.keys = await dump_keys(connection, _KEY_PREFIXES)
                for tree_id in await list_trees(runtime.store):
                    snapshot = await read_for_backup(connection, runtime.archive, tree_id)
                    writer.add_tree(snapshot.tree, is_archived=snapshot.is_archived)
                    writer.manifest.missing |= snapshot.missing
                    episode_count += len(snapshot.tree.logs)
                writer.write_manifest()
            if path.exists():
                output.flush()
                with _open_backup(Path(output.name)) as reader:
                    await check_replaceable(runtime.store, path, reader)
    with _reraise_os_errors(path):
        sync_directory(path.parent)
    return BackupResult(str(path), episode_count, len(writer.manifest.keys), writer.manifest.missing)


async def _get_home_id(runtime: Runtime) -> str:
    if not runtime.archive.read_id():
        with suppress(BadInput):  # a home that is not writable can still be backed up
            async with runtime.archive.hold_lock():
                runtime.archive.ensure_id()
    return runtime.archive.read_id()


async def restore(path: str | Path, *, force: bool = False) -> RestoreResult:
    """Add the data that the store lacks from the backup or archive file at `path`, and return a summary.

    The call is idempotent. It never truncates a log or restores a deleted episode. Unless `force` is True, it skips a
    tree whose current archive file is newer than the backup and unavailable. Raise BadInput, storing nothing, if the
    file is unreadable or damaged.
    """
    with _open_backup(Path(path)) as reader:
        episode_ids = [episode for tree in reader.read_trees() for episode in (*tree.logs, *tree.contents.deletions)]
        if unexpected_keys := [key for key in reader.manifest.keys if not key.startswith(_KEY_PREFIXES)]:
            raise BadInput(
                f"{path} has the key {unexpected_keys[0]!r}, which is not valid in a backup; give another file"
            )
        async with open_runtime() as runtime:
            runtime.store.require_safe()
            result = await _restore_trees(runtime, reader, force=force)
            await _restore_keys(runtime, reader.manifest, result)
            stored = await runtime.store.read_summaries(list(reader.manifest.missing))
            result.missing |= {key: cause for key, cause in reader.manifest.missing.items() if key not in stored}
            await erase_ratings(runtime.store, await find_deleted(runtime.store, episode_ids))
    return result


async def _restore_trees(runtime: Runtime, reader: BackupReader, *, force: bool) -> RestoreResult:
    """Restore each tree in `reader`, and archive those that were archived. See `restore` for `force`."""
    result, store, archive = RestoreResult(), runtime.store, runtime.archive
    trees = reader.read_trees()
    for tree_ids in batched(reader.manifest.trees, _TREES_PER_BATCH, strict=False):
        to_archive = []
        for tree_id, tree in zip(tree_ids, trees, strict=False):
            try:
                async with archive.hold_lock():
                    recovery = await recover_tree(store.connection, archive, tree, force=force)
            except CurrentFileUnavailable as error:
                result.missing |= dict.fromkeys(tree.logs, f"{error}; `force=True` restores this older version")
                continue
            result.restored += recovery.written
            result.texts += recovery.text_count
            result.deleted += recovery.deleted
            result.unchanged += len(tree.logs.keys() - {*recovery.written, *recovery.deleted})
            if reader.manifest.trees[tree_id] or recovery.was_archived:
                to_archive.append(tree_id)
        await archive_trees(store, archive, to_archive, 0, ArchiveResult(""))  # Redis holds one batch at a time
    return result


async def _restore_keys(runtime: Runtime, manifest: Manifest, result: RestoreResult) -> None:
    """Restore the study keys and web token in `manifest`, and record the outcome in `result`.

    Study indexes are merged. A stored study is not, because merging an older copy would undo withdrawals.
    """
    await _restore_token(runtime, manifest, result)
    for key, dump in manifest.keys.items():
        if await create_key(runtime.store.connection, key, dump):
            result.keys += 1
        elif key.startswith(STUDY_PREFIX):
            result.kept_studies.append(key)
        else:
            await merge_key(runtime.store.connection, key, dump)


async def _restore_token(runtime: Runtime, manifest: Manifest, result: RestoreResult) -> None:
    """Replace the stored web token with the one that signed the backup's links, unless stored studies use it."""
    if WEB_TOKEN_KEY not in manifest.keys or not any(key.startswith(STUDY_PREFIX) for key in manifest.keys):
        return
    connection, ((token,),) = runtime.store.connection, manifest.keys[WEB_TOKEN_KEY].rows
    if (await connection.call(("GET", WEB_TOKEN_KEY)))[0] in (None, token):
        return
    if await scan_keys(connection, f"{STUDY_PREFIX}*"):
        result.missing[WEB_TOKEN_KEY] = "stored studies use another token, so send the restored participants new links"
    else:
        await connection.call(("SET", WEB_TOKEN_KEY, token))


@contextmanager
def _open_backup(path: Path) -> Iterator[BackupReader]:
    """Yield a reader for the backup at `path`. Raise BadInput if the file is unreadable or invalid."""
    with _reraise_os_errors(path), path.open("rb") as source:
        yield BackupReader(source, path)


@contextmanager
def _reraise_os_errors(path: str | Path) -> Iterator[None]:
    """Convert an OSError raised in the block to a BadInput that names `path`."""
    try:
        yield
    except OSError as error:
        raise BadInput(f"{path}: {error.strerror}; check the path") from None
