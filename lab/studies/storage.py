"""The layout of study data in Redis, and the index from an episode to its task.

The hash `fabula:study:NAME` has the fields `N consented` or `N withdrawn` for participant N, and `N INDEX` for each
of their tasks. It imports no actor, because `delete` uses it.
"""

from collections.abc import Collection
from typing import NamedTuple

import msgspec

from fabula.bus.errors import BadInput
from fabula.bus.storage.archive.catalog import build_forced_write
from fabula.bus.storage.connection import Command, decode_hash
from fabula.bus.storage.store import Store
from fabula.lab.studies.design import Task

CONSENTED, WITHDRAWN = "consented", "withdrawn"
_KEY_PREFIX = "fabula:study:"
_EPISODE_INDEX = "fabula:study-episodes"
_UNINDEXED_STUDIES = "fabula:studies"  # the keys of studies that an earlier version began, until they are served


class TaskAddress(NamedTuple):
    study: str
    participant: int
    task_index: int

    @property
    def field(self) -> str:
        return f"{self.participant} {self.task_index}"


class Participants(NamedTuple):
    """`tasks` has an entry, in order of index, for each participant who has consented or has a stored task."""

    tasks: dict[int, list[Task]]
    withdrawn: set[int]


def get_study_key(study: str) -> str:
    return f"{_KEY_PREFIX}{study}"


def decode_task(encoded: bytes | str) -> Task:
    return msgspec.json.decode(encoded, type=Task)


async def read_participants(store: Store, study: str) -> Participants:
    (flat,) = await store.connection.call(("HGETALL", get_study_key(study)))
    participants, entries = Participants({}, set()), []
    for field, value in decode_hash(flat).items():
        participant, suffix = field.split()
        if suffix == WITHDRAWN:
            participants.withdrawn.add(int(participant))
        else:
            entries.append((int(participant), -1 if suffix == CONSENTED else int(suffix), value))
    for number, index, value in sorted(entries):
        participants.tasks.setdefault(number, []).extend([decode_task(value)] if index >= 0 else [])
    return participants


async def write_task(store: Store, address: TaskAddress, task: Task) -> None:
    """Store `task`, or a tombstone if its episode has been deleted in the meantime."""
    indexing = [_build_index_command(task.episode, address)] if task.episode else []
    await store.connection.call(*indexing, _build_write_command(address, task))
    if task.episode and not task.is_reserved and not await store.read_summaries([task.episode]):
        await erase_ratings(store, [task.episode])


async def erase_ratings(store: Store, episodes: Collection[str]) -> None:
    """Replace the task of each of `episodes` with a tombstone, which keeps only the subject and any exclusion."""
    for episode, address in (await locate_episodes(store, episodes)).items():
        (encoded,) = await store.connection.call(("HGET", get_study_key(address.study), address.field))
        if encoded and (task := decode_task(encoded)).episode == episode:
            tombstone = Task(task.subject, withdrawn=True, exclusion=task.exclusion)
            await store.connection.call(build_forced_write(*_build_write_command(address, tombstone)))
        await store.connection.call(("HDEL", _EPISODE_INDEX, episode))


async def locate_episodes(store: Store, episodes: Collection[str]) -> dict[str, TaskAddress]:
    """Return the task address of each of `episodes` that belongs to a study, whether or not that is being served."""
    if not (ids := list(episodes)):
        return {}
    keys, entries = await store.connection.call(("SMEMBERS", _UNINDEXED_STUDIES), ("HMGET", _EPISODE_INDEX, *ids))
    addresses = {
        episode: msgspec.json.decode(entry, type=TaskAddress)
        for episode, entry in zip(ids, entries, strict=True)
        if entry
    }
    for key in keys:
        addresses |= await _scan_episodes(store, key.decode().removeprefix(_KEY_PREFIX))
    return {episode: addresses[episode] for episode in ids if episode in addresses}


async def index_episodes(store: Store, study: str) -> None:
    """Add the episodes of a study that an earlier version began to the index."""
    if addresses := await _scan_episodes(store, study):
        await store.connection.call(*(_build_index_command(*entry) for entry in addresses.items()))
    await store.connection.call(("SREM", _UNINDEXED_STUDIES, get_study_key(study)))


async def reject_study_episode(store: Store, episode: str) -> None:
    """Raise BadInput if the episode with the full id `episode` is a participant's."""
    if address := (await locate_episodes(store, [episode])).get(episode):
        raise BadInput(
            f"episode {episode} belongs to participant {address.participant} of study {address.study}, "
            "and only they can act in it; fork it to continue in a copy"
        )


async def _scan_episodes(store: Store, study: str) -> dict[str, TaskAddress]:
    return {
        task.episode: TaskAddress(study, participant, index)
        for participant, tasks in (await read_participants(store, study)).tasks.items()
        for index, task in enumerate(tasks)
        if task.episode
    }


def _build_index_command(episode: str, address: TaskAddress) -> Command:
    return ("HSET", _EPISODE_INDEX, episode, msgspec.json.encode(address))


def _build_write_command(address: TaskAddress, task: Task) -> Command:
    return ("HSET", get_study_key(address.study), address.field, msgspec.json.encode(task))
