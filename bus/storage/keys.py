"""Redis key and channel names. All keys of a tree of episodes share a hash tag, so one script can access them."""

import hashlib
import re
import secrets
from typing import NamedTuple

BY_TIME = "fabula:episodes:by-time"
BY_ID = "fabula:episodes:by-id"
ARCHIVE = "fabula:archive"  # a hash: the `name` of this Redis's archive, and whether it has been `used`
DIRECTORIES = "fabula:archive:directories"  # a hash: the host and path of each archive directory, by its id
PENDING_DELETIONS = "fabula:deletions:pending"  # a set: "EPISODE COUNT" for each deletion that has not finished
PENDING_PURGES = "fabula:deletions:purges"  # a set: the same, while an archive directory still has a copy
APPEND_CHANNEL = "fabula:appended:"  # followed by an episode id: announces commits, releases and fleet requests
DRAFT_CHANNEL = "fabula:drafts:"  # followed by an episode id: streamed text, which is not logged
ID_PATTERN = r"^([0-9a-f]{8}-)?[0-9a-f]{12}\Z"


def is_episode_id(text: str) -> bool:
    return re.match(ID_PATTERN, text) is not None


def generate_episode_id(parent: str | None = None) -> str:
    """Return a random id. That of a fork ends in its tree's id, after random digits that keep prefixes unique."""
    return f"{secrets.token_hex(4)}-{get_tree_id(parent)}" if parent else secrets.token_hex(6)


def derive_episode_id(episode: str, content: bytes) -> str:
    """Return the id, in the same tree, for a log with `content` that differs from the stored log of `episode`."""
    return f"{hashlib.blake2b(episode.encode() + content, digest_size=4).hexdigest()}-{get_tree_id(episode)}"


def get_tree_id(episode: str) -> str:
    return episode.rpartition("-")[2]


class Keys(NamedTuple):
    head: str  # a hash: see head.py
    log: str  # a stream: one entry per commit, whose id is the log's length after the commit
    interventions: str  # a list: interventions sent to the live episode, and not yet logged
    texts: str  # a hash for the tree: the paragraphs of requests, by digest
    calls: str  # a hash for the tree: by call key, the call's position in a log or its reservation
    members: str  # a hash for the tree: each episode, and the parent that it needs

    @classmethod
    def for_episode(cls, episode: str) -> Keys:
        tree = f"fabula:{{{get_tree_id(episode)}}}"
        base = f"{tree}:{episode}"
        return cls(f"{base}:head", f"{base}:log", f"{base}:mail", f"{tree}:texts", f"{tree}:calls", f"{tree}:members")


def get_catalog_key(episode: str) -> str:
    """Return the key of the catalog of the episode's tree. See archive/catalog.py."""
    return f"fabula:{{{get_tree_id(episode)}}}:catalog"
