"""Finds the dependencies between the members of a tree, and selects members. Nothing here does I/O."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

import msgspec
from msgspec.structs import replace

from fabula.bus.log.events import Event, Forked
from fabula.bus.log.requests import collect_call_digests
from fabula.bus.storage.archive.catalog import ArchivedMember, Catalog
from fabula.bus.storage.archive.tree_file import Tree
from fabula.bus.storage.keys import get_tree_id
from fabula.bus.storage.streams import RECORD_CODEC, compute_checksum, count_events, split_lines


def collect_digests(logs: Iterable[list[bytes]]) -> set[str]:
    """Return the digests of the texts that `logs` refer to."""
    return collect_call_digests(event for commits in logs for event in _decode_matching(commits, b'"call"'))


def get_sources(tree: Tree) -> dict[str, list[str]]:
    """Return, for each member, the episodes whose text it needs or contains.

    An imported fork needs no parent, but its first commit has the events of every ancestor, stored or not.
    """
    sources = {}
    for episode, member in tree.contents.members.items():
        events = _decode_matching(tree.logs[episode][:1], b'"forked"')
        ancestors = [event.body.parent for event in events if isinstance(event.body, Forked)]
        sources[episode] = sorted({member.parent, member.summary.parent or "", *ancestors} - {"", episode})
    return sources


def describe_members(tree: Tree) -> dict[str, ArchivedMember]:
    return {
        episode: ArchivedMember(count_events(tree.logs[episode]), compute_checksum(tree.logs[episode]), sources)
        for episode, sources in get_sources(tree).items()
    }


def find_dependents(episodes: Iterable[str], sources: Mapping[str, Iterable[str]]) -> list[str]:
    """Return `episodes`, then each key of `sources` that derives from one. Every member derives from its root."""
    children = defaultdict(list)
    for member, parents in sources.items():
        for parent in (*parents, get_tree_id(member)):
            children[parent].append(member)
    dependents = list(episodes)
    for episode in dependents:
        dependents += children.pop(episode, ())
    return list(dict.fromkeys(dependents))


def select_members(tree: Tree, episodes: Collection[str]) -> Tree:
    """Return `tree` with only `episodes`, and only the texts and calls that belong to them."""
    logs = {episode: commits for episode, commits in tree.logs.items() if episode in episodes}
    members = {episode: tree.contents.members[episode] for episode in logs}
    calls = {key: entry for key, entry in tree.contents.calls.items() if entry.split()[1] in logs}
    used = collect_digests(logs.values())
    texts = {digest: text for digest, text in tree.texts.items() if digest in used}
    return Tree(tree.name, replace(tree.contents, members=members, calls=calls), logs, texts)


def drop_deleted(tree: Tree, catalog: Catalog) -> Tree:
    """Return `tree`, which was read from a file, without the members that have been deleted since."""
    counts_in_file = tree.contents.deletions
    deleted = [episode for episode, count in catalog.deletions.items() if count > counts_in_file.get(episode, 0)]
    dropped = tree.logs.keys() & find_dependents(deleted, get_sources(tree)) if deleted else ()
    return select_members(tree, tree.logs.keys() - dropped) if dropped else tree


def select_trusted(tree: Tree, version: str, catalog: Catalog) -> Tree:
    """Return the members of a file's `tree` that `catalog` confirms."""
    if catalog.versions is None:
        return drop_deleted(tree, catalog)
    trusted = catalog.archived.keys() if version in catalog.versions else set[str]()
    return tree if tree.logs.keys() <= trusted else select_members(tree, trusted)


def _decode_matching(commits: list[bytes], marker: bytes) -> Iterator[Event[Any]]:
    for line in split_lines(commits):
        if marker in line:
            with suppress(msgspec.DecodeError):  # a damaged log must still be deletable; `check` reports it
                yield RECORD_CODEC.decode(line)
