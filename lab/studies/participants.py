"""Each participant's consent, tasks and withdrawal in one study."""

from contextlib import suppress
from itertools import takewhile
from typing import Literal

from msgspec.structs import replace

from fabula.agents.kind import STORY
from fabula.agents.registry import get_codec
from fabula.bus.errors import BadInput
from fabula.bus.storage.archive.catalog import read_catalog
from fabula.bus.storage.store import Store
from fabula.lab.studies.design import MAX_STUDY_MODELS, MAX_TASKS, Study, Task, list_episodes
from fabula.lab.studies.log_checks import find_exclusion, get_boundaries
from fabula.lab.studies.results import StudyResults, TasksByParticipant, summarize_results
from fabula.lab.studies.storage import (
    CONSENTED,
    WITHDRAWN,
    TaskAddress,
    decode_task,
    erase_ratings,
    get_study_key,
    read_participants,
    write_task,
)
from fabula.lab.studies.stored_design import start_study

ConsentStatus = Literal["pending", "consented", "withdrawn"]


class ParticipantRegistry:
    """The caller must serialize the writes for one participant."""

    def __init__(self, store: Store, study: Study) -> None:
        self.study, self._store, self._key = study, store, get_study_key(study.design.name)
        self._has_started = False
        # An earlier version applied edits of `models`, so a participant may have more tasks than there are models.
        self._max_task_count = MAX_TASKS if study.pairs else 2 * MAX_STUDY_MODELS

    async def read_participant(self, participant: int) -> tuple[ConsentStatus, list[Task]]:
        """Return the consent status, and the stored tasks in order."""
        fields = (f"{participant} {suffix}" for suffix in (CONSENTED, WITHDRAWN, *range(self._max_task_count)))
        ((consented, withdrawn, *encoded),) = await self._store.connection.call(("HMGET", self._key, *fields))
        tasks = [await self._resolve_reservation(decode_task(value)) for value in takewhile(bool, encoded)]
        return "withdrawn" if withdrawn else "consented" if consented else "pending", tasks

    async def ensure_started(self) -> None:
        """Raise BadInput if another server has started the study with a design that conflicts with this one's."""
        if not self._has_started:
            await start_study(self._store, self.study)
            self._has_started = True

    async def record_consent(self, participant: int) -> None:
        """The first consent starts the study."""
        await self.ensure_started()
        await self._store.connection.call(("HSET", self._key, f"{participant} {CONSENTED}", 1))

    async def record_withdrawal(self, participant: int) -> None:
        """From now on, the participant is in no result. `erase_participant` removes their tasks."""
        await self._store.connection.call(("HSET", self._key, f"{participant} {WITHDRAWN}", 1))

    async def erase_participant(self, participant: int, tasks: list[Task]) -> None:
        await erase_ratings(self._store, [task.episode for task in tasks if task.is_reserved])
        fields = (f"{participant} {suffix}" for suffix in (CONSENTED, *range(self._max_task_count)))
        await self._store.connection.call(("HDEL", self._key, *fields))

    async def write_task(self, participant: int, index: int, task: Task) -> None:
        await write_task(self._store, TaskAddress(self.study.design.name, participant, index), task)

    async def remove_label(self, participant: int, index: int) -> None:
        await self._store.connection.call(("HDEL", self._key, f"{participant} {index}"))

    async def audit_task(self, task: Task) -> Task:
        """Return `task` with `is_verified` or `exclusion` set from its episode's log, if that story has ended."""
        if not task.episode or task.is_verified or task.exclusion:
            return task
        if not (summary := (await self._store.read_summaries([task.episode])).get(task.episode)):
            return replace(task, exclusion="log_missing") if task.marks else task
        if "ending" not in summary.headline:
            return task
        history = await self._store.read_history(task.episode, get_codec(STORY))
        exclusion = find_exclusion(history, task.subject, self.study.arms.get(task.subject))
        return replace(task, exclusion=exclusion, is_verified=not exclusion)

    async def read_boundaries(self, tasks: list[Task]) -> tuple[list[str], int]:
        """Return the boundaries set in the stories of `tasks`, and the count of those that are deleted or unreadable.

        Boundaries are only in the logs, so that `delete` leaves no copy of a story's text.
        """
        episodes, histories = list_episodes(tasks), []
        for episode in episodes:
            with suppress(BadInput):  # its archive file is unreachable or damaged
                histories.append(await self._store.read_history(episode, get_codec(STORY)))
        boundaries = dict.fromkeys(boundary for history in histories for boundary in get_boundaries(history))
        return list(boundaries), sum(task.withdrawn for task in tasks) + len(episodes) - len(histories)

    async def compute_results(self) -> tuple[StudyResults, TasksByParticipant]:
        stored = await read_participants(self._store, self.study.design.name)
        tasks = {
            participant: await self._audit_tasks(stored_tasks)
            for participant, stored_tasks in stored.tasks.items()
            if participant not in stored.withdrawn
        }
        return summarize_results(self.study, tasks, len(stored.withdrawn)), tasks

    async def _resolve_reservation(self, task: Task) -> Task:
        """Clear `is_reserved` if the server was killed after it created the episode, which may be archived by now."""
        if task.is_reserved and (
            await self._store.read_summaries([task.episode])
            or task.episode in (await read_catalog(self._store.connection, task.episode)).archived
        ):
            return replace(task, is_reserved=False)
        return task

    async def _audit_tasks(self, tasks: list[Task]) -> list[Task]:
        """Only a participant's first valid answer about each subject counts."""
        audited, answered_subjects = [], set()
        for stored_task in tasks:
            task = await self.audit_task(stored_task)
            is_repeated = task.is_answered and task.subject in answered_subjects
            audited.append(replace(task, exclusion="repeated") if is_repeated else task)
            if task.is_answered:
                answered_subjects.add(task.subject)
        return audited
