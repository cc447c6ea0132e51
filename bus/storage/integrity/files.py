"""Checks a tree's archive file against its catalog and the index. The caller holds the archive's lock."""

from msgspec.structs import replace

from fabula.bus.storage.archive.catalog import (
    Catalog,
    Transaction,
    explain_unavailable,
    read_catalog,
    register_directory,
)
from fabula.bus.storage.archive.directory import Archive
from fabula.bus.storage.archive.index import matches_contents
from fabula.bus.storage.archive.lineage import describe_members, drop_deleted
from fabula.bus.storage.archive.purge import is_file_needed, needs_purge, purge_file
from fabula.bus.storage.archive.restoration import list_archived, restore_tree
from fabula.bus.storage.archive.snapshot import take_snapshot
from fabula.bus.storage.archive.tree_file import DamagedFile, Tree
from fabula.bus.storage.connection import Connection
from fabula.bus.storage.integrity.report import IntegrityReport
from fabula.bus.storage.recovery import CurrentFileUnavailable, recover_tree


async def check_file(
    connection: Connection, archive: Archive, name: str, report: IntegrityReport, *, repair: bool
) -> None:
    catalog, path = await read_catalog(connection, name), archive.get_path(name)
    try:
        version, tree = archive.read_file(name)
    except DamagedFile as error:
        if is_repaired := repair and not is_file_needed(archive, name, catalog):
            archive.quarantine(name)
        detail = f"it was damaged and superseded, and is now {archive.get_quarantine_path(name).name}"
        report.add("file", path, detail if is_repaired else error, repaired=is_repaired)
        return
    if tree and not matches_contents(archive.index.get_rows([name]), tree.contents):
        if repair:
            archive.index.reindex([name])
        report.add("index", archive.index.path, f"its rows differ from {path.name}", repaired=repair)
    if tree and needs_purge(tree, version, catalog):
        report.add("unused_text", path, "it holds deleted episodes, or text that no log uses", repaired=repair)
        if repair:
            await purge_file(connection, archive, name)
            catalog, (version, tree) = await read_catalog(connection, name), archive.read_file(name)
    if tree and catalog.accepts_version(version):
        if repair and catalog.versions is None:
            await _adopt_file(connection, archive, tree, version)
        return
    if tree:
        await _check_stale_file(connection, archive, tree, catalog, report, repair=repair)
    if is_file_needed(archive, name, await read_catalog(connection, name)):
        snapshot = await take_snapshot(connection, name)
        if list_archived(archive, name, snapshot.catalog).keys() - snapshot.tree.logs.keys():
            report.add("file", path, await explain_unavailable(connection, archive, name, snapshot.catalog))


async def _adopt_file(connection: Connection, archive: Archive, tree: Tree, version: str) -> None:
    """Record an uncataloged file as the current version, so that no other copy is trusted."""
    snapshot = await take_snapshot(connection, tree.name)
    if snapshot.tree.logs:
        await restore_tree(connection, archive, tree.name)
    elif snapshot.catalog.versions is None:
        directory_id = await register_directory(connection, archive)
        catalog = snapshot.catalog.add_copy(directory_id).add_deletions(tree.contents.deletions)
        archived = describe_members(drop_deleted(tree, catalog))
        catalog = replace(catalog, versions=[version], directory=directory_id, archived=archived)
        await Transaction(tree.name, snapshot.catalog, catalog, member_count=0).commit(connection)


async def _check_stale_file(
    connection: Connection, archive: Archive, tree: Tree, catalog: Catalog, report: IntegrityReport, *, repair: bool
) -> None:
    """Report a superseded file only if it has logs or texts that the current version lacks."""
    path, is_recorded = archive.get_path(tree.name), archive.read_id() in catalog.copies
    members, current = describe_members(drop_deleted(tree, catalog)), catalog.archived
    is_older = all(name in current and current[name].length >= member.length for name, member in members.items())
    if is_recorded and is_older and catalog.directory != archive.read_id():
        return
    try:
        recovery = await recover_tree(connection, archive, tree, dry_run=not repair)
    except CurrentFileUnavailable as error:
        if not is_file_needed(archive, tree.name, catalog):
            hint = "to keep any events that only this file has, `fabula restore` it there; then remove it"
            report.add("stale_file", path, f"it cannot be compared, because {error}; {hint}")
        return
    if recovery.written or recovery.text_count:
        detail = f"it has {recovery.text_count} texts and {len(recovery.written)} logs that Redis lacks in full"
        report.add("stale_file", path, f"{detail}: {', '.join(recovery.written)}".removesuffix(": "), repaired=repair)
    if repair and archive.read_id() not in (catalog := await read_catalog(connection, tree.name)).copies:
        recorded = catalog.add_copy(await register_directory(connection, archive))
        await Transaction(tree.name, catalog, recorded).commit(connection)
