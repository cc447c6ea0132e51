"""Merges two copies of a tree without losing an event of either. Nothing here does I/O."""

from collections.abc import Collection, Mapping
from graphlib import TopologicalSorter

from msgspec.structs import replace

from fabula.bus.storage.archive.lineage import collect_digests, find_dependents, get_sources
from fabula.bus.storage.archive.tree_file import Contents, Tree
from fabula.bus.storage.keys import derive_episode_id
from fabula.bus.storage.streams import Commits, count_events, describe_gap, number_commits, split_lines


def find_additions(current: Tree, other: Tree, deleted: Collection[str] = ()) -> Tree:
    """Return the logs, texts and calls of `other` that `current` lacks.

    A longer log replaces its prefix. A divergent log gets a new id, and its forks are reparented, unless that id is in
    `deleted`. After the result is applied, a second call returns an empty tree.
    """
    additions, renamed = Tree(current.name), dict[str, str]()
    for episode in _sort_parents_first(other):
        member, commits = other.contents.members[episode], other.logs[episode]
        if _is_prefix(commits, current.logs.get(episode, [])):
            continue
        if parent := renamed.get(member.parent):
            # The parent's id first occurs in the `forked` event.
            commits = [commits[0].replace(f'"{member.parent}"'.encode(), f'"{parent}"'.encode(), 1), *commits[1:]]
            member = replace(member, parent=parent, summary=replace(member.summary, parent=parent))
        name = episode
        if not _is_prefix(existing := current.logs.get(episode, []), commits) and not _is_prefix(commits, existing):
            name = renamed[episode] = derive_episode_id(episode, b"\n".join(commits))
            member = replace(member, parent=episode)
        if not _is_prefix(commits, current.logs.get(name, [])):
            additions.contents.members[name], additions.logs[name] = member, commits
    for name in find_dependents([new_id for new_id in renamed.values() if new_id in deleted], get_sources(additions)):
        if name not in current.logs and name in additions.logs:
            del additions.contents.members[name], additions.logs[name]
    if candidates := other.texts.keys() - current.texts.keys():
        used = collect_digests((current.logs | additions.logs).values())
        additions.texts = {digest: other.texts[digest] for digest in candidates & used}
    additions.contents.calls = {
        key: entry
        for key, entry in other.contents.calls.items()
        if key not in current.contents.calls and entry.split()[1] in additions.logs
    }
    return additions


def merge_trees(current: Tree, other: Tree, deleted: Collection[str] = ()) -> Tree:
    additions = find_additions(current, other, deleted)
    contents = Contents(
        current.contents.members | additions.contents.members,
        current.contents.calls | additions.contents.calls,
        deletions={
            episode: max(tree.contents.deletions.get(episode, 0) for tree in (current, other))
            for episode in current.contents.deletions | other.contents.deletions
        },
    )
    return Tree(current.name, contents, current.logs | additions.logs, current.texts | additions.texts)


def fill_gaps(damaged: Mapping[str, Commits], lengths: Mapping[str, int], other: Tree) -> dict[str, list[bytes]]:
    """Return the complete commits of each `damaged` log whose gaps `other` can fill."""
    repaired = {}
    for episode, remaining in damaged.items():
        copy = number_commits(other.logs.get(episode, []))
        commits = dict(sorted((copy | dict(remaining)).items()))
        is_consistent = all(commits[end] == commit for end, commit in copy.items())
        if copy and is_consistent and not describe_gap(commits, 0, lengths.get(episode, 0)):
            repaired[episode] = list(commits.values())
    return repaired


def _is_prefix(first: list[bytes], second: list[bytes]) -> bool:
    """Commit boundaries are ignored, since an import stores a whole log as one commit."""
    return first == second[: len(first)] or split_lines(first) == split_lines(second)[: count_events(first)]


def _sort_parents_first(tree: Tree) -> list[str]:
    parents = {episode: [member.parent] for episode, member in tree.contents.members.items()}
    return [episode for episode in TopologicalSorter(parents).static_order() if episode in parents]
