"""Finds the errors in the logs and texts of a tree. Nothing here does I/O."""

from collections.abc import Collection, Iterator

import msgspec

from fabula.bus.errors import BadInput
from fabula.bus.log.events import Forked, Start, Status
from fabula.bus.log.requests import collect_call_digests, hash_text
from fabula.bus.storage.archive.snapshot import Snapshot
from fabula.bus.storage.archive.tree_file import Tree
from fabula.bus.storage.integrity.report import Problem
from fabula.bus.storage.streams import RECORD_CODEC, Commits, count_events, describe_gap, split_lines

REPAIR_HINT = "`fabula restore` a backup, or delete the episode"


def find_torn_members(snapshot: Snapshot) -> list[str]:
    """Return the members with no head and at most a first commit, which version 0.1.0 left if that commit failed.

    A log with a fork or a `status` event is excluded: it may be an acknowledged import whose head was lost.
    """
    parents = {member.parent for member in snapshot.tree.contents.members.values()}
    return [
        episode
        for episode, commits in snapshot.damaged.items()
        if episode not in snapshot.heads and episode not in parents and _is_first_commit_only(commits)
    ]


def _is_first_commit_only(commits: Commits) -> bool:
    if len(commits) > 1 or describe_gap(commits, 0, 0):
        return False
    try:
        return not any(isinstance(RECORD_CODEC.decode(line).body, Status) for line in split_lines(commits.values()))
    except msgspec.DecodeError, UnicodeError, BadInput:
        return False


def find_log_problems(tree: Tree, damaged: Collection[str], unavailable: Collection[str]) -> Iterator[Problem]:
    """Yield the problems of each log that is not in `damaged`. Logs in `unavailable` exist, but are unreadable."""
    for episode in sorted(tree.logs.keys() - set(damaged)):
        try:
            events = list(map(RECORD_CODEC.decode, split_lines(tree.logs[episode])))
        except (msgspec.DecodeError, UnicodeError, BadInput) as error:
            yield Problem("log", episode, f"an event cannot be decoded ({error}); {REPAIR_HINT}", False)
            continue
        match events[0].body if events else None:
            case Forked(parent=parent, length=length) if parent not in unavailable or parent in tree.logs:
                if count_events(tree.logs.get(parent, [])) < length:
                    yield Problem("log", episode, f"it needs {length} events of episode {parent}; {REPAIR_HINT}", False)
            case Start() | Forked():
                pass
            case _:
                yield Problem("log", episode, f"its first event is neither `start` nor `forked`; {REPAIR_HINT}", False)
        used = collect_call_digests(events)
        if missing := used - tree.texts.keys():
            yield Problem("text", episode, f"{len(missing)} texts of its calls are missing; {REPAIR_HINT}", False)
        if changed := [key for key in used - missing if hash_text(tree.texts[key]) != key]:
            yield Problem("text", episode, f"{len(changed)} texts of its calls do not match their digests", False)
