"""What Redis records about a tree apart from its logs: its current archive file, its copies, and its deletions.

A tree consists of its members in Redis and the `archived` members of its catalog. An episode that is in both is read
from Redis. A catalog holds ids and numbers, never text, and outlives its tree.
"""

import secrets
import socket
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from fabula.bus.errors import BadInput
from fabula.bus.storage.archive.directory import Archive
from fabula.bus.storage.connection import Command, Connection, build_script_call, decode_hash
from fabula.bus.storage.keys import ARCHIVE, DIRECTORIES, Keys, get_catalog_key


class ArchivedMember(NamedTuple):
    """`checksum` is of its `length` events. `sources` are the episodes whose text it needs or contains."""

    length: int
    checksum: int
    sources: list[str]


class Catalog(Struct, frozen=True, omit_defaults=True):
    """`versions` lists the files that hold the `archived` members. The directory with the id `directory` has one.

    `versions` is None if Redis has no record of archiving the tree: an earlier release did, or another server. Then
    the local file is the only evidence, and it is trusted.

    `copies` has the id of each directory that may have a file of the tree, and whether that may hold deleted text.
    `deletions` counts how often each id was deleted. A file with a lower count for an id predates that deletion.
    """

    revision: str = ""
    versions: list[str] | None = None
    directory: str = ""
    archived: dict[str, ArchivedMember] = {}
    copies: dict[str, bool] = {}
    deletions: dict[str, int] = {}

    def accepts_version(self, version: str | None) -> bool:
        return self.versions is None or version in self.versions

    def add_copy(self, directory_id: str) -> Catalog:
        return replace(self, copies={directory_id: False} | self.copies)

    def add_version(self, version: str) -> Catalog:
        """Also accept a file that is about to replace the current one, and has the same archived members."""
        return replace(self, versions=[*self.versions, version]) if self.versions else self

    def add_deletions(self, deletions: Mapping[str, int]) -> Catalog:
        higher = {episode: count for episode, count in deletions.items() if count > self.deletions.get(episode, 0)}
        return replace(self, deletions=self.deletions | higher)

    def clear_archived(self) -> Catalog:
        return replace(self, versions=[], directory="", archived={})


class Transaction(Struct):
    """Replaces the `expected` catalog and runs `writes` atomically, even at maxmemory.

    It does nothing if the catalog, `member_count` or one of `lengths` differs. A length of None means no episode.
    """

    tree: str
    expected: Catalog
    catalog: Catalog
    writes: Sequence[Command] = ()
    lengths: Mapping[str, int | None] = {}
    member_count: int | None = None
    must_be_idle: bool = False

    def __post_init__(self) -> None:
        self.catalog = replace(self.catalog, revision=secrets.token_hex(4))

    def to_command(self) -> Command:
        heads = [Keys.for_episode(episode).head for episode in self.lengths]
        keys = [get_catalog_key(self.tree), Keys.for_episode(self.tree).members, *heads]
        keys += {write[1] for write in self.writes}.difference(keys)
        return build_script_call(
            "transact",
            keys,
            msgspec.json.encode(self.expected) if self.expected.revision else "",
            msgspec.json.encode(self.catalog),
            "" if self.member_count is None else self.member_count,
            int(self.must_be_idle),
            len(self.lengths),
            *("" if length is None else length for length in self.lengths.values()),
            *(word for write in self.writes for word in (len(write), *write)),
        )

    async def commit(self, connection: Connection) -> bool:
        return bool((await connection.call(self.to_command()))[0])


def decode_catalog(data: bytes | None) -> Catalog:
    return msgspec.json.decode(data, type=Catalog) if data else Catalog()


async def read_catalog(connection: Connection, episode: str) -> Catalog:
    return decode_catalog((await connection.call(("GET", get_catalog_key(episode))))[0])


async def read_catalogs(connection: Connection, trees: Collection[str]) -> dict[str, Catalog]:
    replies = await connection.call(*(("GET", get_catalog_key(tree)) for tree in trees))
    return dict(zip(trees, map(decode_catalog, replies), strict=True))


def build_forced_write(command: str, key: str, *arguments: Any) -> Command:
    """Return a form of the command that a server at maxmemory accepts."""
    return build_script_call("force_write", [key], command, *arguments)


class Location(Struct, frozen=True):
    host: str
    path: str

    def describe_file(self, episode: str) -> str:
        return f"{Archive(Path(self.path)).get_path(episode)} on {self.host}"


async def register_directory(connection: Connection, archive: Archive) -> str:
    """Record the location of `archive`, and return its id. The caller holds its lock."""
    directory_id, location = archive.ensure_id(), Location(socket.gethostname(), str(archive.directory.absolute()))
    await connection.call(
        build_forced_write("HSET", DIRECTORIES, directory_id, msgspec.json.encode(location)),
        build_forced_write("HSET", ARCHIVE, "used", 1),
    )
    return directory_id


async def read_locations(connection: Connection) -> dict[str, Location]:
    (fields,) = await connection.call(("HGETALL", DIRECTORIES))
    return {key: msgspec.json.decode(value, type=Location) for key, value in decode_hash(fields).items()}


async def unregister_directory(connection: Connection, directory_id: str) -> None:
    """Unregister a destroyed directory, so that deletions no longer report copies in it."""
    if directory_id not in (locations := await read_locations(connection)):
        choices = ", ".join(f"{key} ({location.path} on {location.host})" for key, location in locations.items())
        raise BadInput(f"no archive directory has the id {directory_id!r}; the ids are: {choices or 'none'}")
    await connection.call(("HDEL", DIRECTORIES, directory_id))


async def explain_unavailable(connection: Connection, archive: Archive | None, tree: str, catalog: Catalog) -> BadInput:
    """Return the error for a tree whose current file is not in `archive`."""
    if archive and catalog.directory in ("", archive.read_id()):
        state = "is not the current version" if archive.has_file(tree) else "is missing"
        return BadInput(f"{archive.get_path(tree)} {state}; put the latest copy there, or `fabula restore` a backup")
    if not (location := (await read_locations(connection)).get(catalog.directory)):
        return BadInput(f"episode {tree} was archived in a directory that was destroyed; `fabula restore` a backup")
    return BadInput(
        f"the current version of episode {tree} and its forks is {location.describe_file(tree)}; "
        "run the command there, or with that directory, which FABULA_ARCHIVE can name"
    )
