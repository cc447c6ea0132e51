"""Reads archived episodes, and only from the file versions that their catalogs accept."""

from collections.abc import Collection

from fabula.bus.storage.archive.catalog import Catalog, explain_unavailable, read_catalog, read_catalogs
from fabula.bus.storage.archive.directory import Archive
from fabula.bus.storage.archive.index import Row
from fabula.bus.storage.archive.restoration import read_trusted
from fabula.bus.storage.archive.tree_file import DamagedFile
from fabula.bus.storage.connection import Connection
from fabula.bus.storage.keys import get_tree_id


async def partition_rows(
    connection: Connection, archive: Archive, rows: Collection[Row]
) -> tuple[list[Row], list[Row]]:
    """Split the index `rows` into those that their catalogs confirm and the rest."""
    catalogs = await read_catalogs(connection, {row.tree for row in rows})
    members = {tree: _get_trusted_ids(archive, tree, catalog) for tree, catalog in catalogs.items()}
    trusted, rejected = list[Row](), list[Row]()
    for row in rows:
        ids, catalog = members[row.tree], catalogs[row.tree]
        is_member = row.episode not in catalog.deletions if ids is None else row.episode in ids
        (trusted if is_member and catalog.accepts_version(row.version) else rejected).append(row)
    return trusted, rejected


async def read_commits(connection: Connection, archive: Archive | None, episode: str) -> list[bytes]:
    """Return the archived commits of `episode`, or []. Raise BadInput if it is archived in an unusable file."""
    catalog = await read_catalog(connection, episode)
    if catalog.versions is None:
        if not archive:
            return []
        if catalog.deletions and archive.has_file(episode):
            tree = read_trusted(archive, get_tree_id(episode), catalog)
            return tree.logs.get(episode, []) if tree else []
        if episode in catalog.deletions:
            return []
    elif episode not in catalog.archived:
        return []
    if archive:
        with archive.open_file(episode) as file:
            if file and catalog.accepts_version(file.version):
                is_member = catalog.versions or episode in file.read_contents().members
                return file.read_commits(episode) if is_member else []
        if catalog.versions is None and not archive.index.get_rows([get_tree_id(episode)], [episode]):
            return []
    raise await explain_unavailable(connection, archive, get_tree_id(episode), catalog)


def _get_trusted_ids(archive: Archive, tree: str, catalog: Catalog) -> Collection[str] | None:
    """Return the ids of the trusted members, or None if every episode that has not been deleted is trusted."""
    if catalog.versions is not None:
        return catalog.archived
    try:
        archived = read_trusted(archive, tree, catalog) if catalog.deletions else None
    except DamagedFile:
        return None
    return archived.logs if archived else None
