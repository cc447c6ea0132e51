"""The version of each participant's link. Only the latest is valid, and it is "" until their first sign-out.

The sorted set `fabula:study-links:NAME` has every version, scored by participant. It is separate from the study's
hash so that withdrawal keeps it, and so that `restore` takes the union, in which the latest version wins.
"""

import secrets

from fabula.bus.storage.archive.catalog import build_forced_write
from fabula.bus.storage.store import Store

WEB_TOKEN_KEY = "fabula:web:token"  # its value signs every link


async def read_link_version(store: Store, study: str, participant: int) -> str:
    (latest,) = await store.connection.call(
        ("ZREVRANGEBYSCORE", _get_key(study), participant, participant, "LIMIT", 0, 1)
    )
    return str(latest[0].decode()) if latest else ""


async def read_link_versions(store: Store, study: str) -> dict[int, str]:
    """Return the latest version for each participant who has signed out."""
    (flat,) = await store.connection.call(("ZRANGE", _get_key(study), 0, -1, "WITHSCORES"))
    return {int(score): version.decode() for version, score in zip(flat[::2], flat[1::2], strict=True)}


async def rotate_link(store: Store, study: str, participant: int) -> str:
    """Store and return a new version. Its random suffix keeps a restored backup from reissuing a revoked link."""
    (rotation_count,) = await store.connection.call(("ZCOUNT", _get_key(study), participant, participant))
    version = f"{rotation_count:08x}{secrets.token_hex(6)}"  # members with equal scores are sorted as strings
    await store.connection.call(build_forced_write("ZADD", _get_key(study), participant, version))
    return version


def _get_key(study: str) -> str:
    return f"fabula:study-links:{study}"
