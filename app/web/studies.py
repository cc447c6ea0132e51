"""The endpoints of blind studies. A participant is told the next task, and never which model or policy it tests."""

import textwrap
from typing import Annotated, Literal

from msgspec import Meta, Struct
from msgspec.structs import replace

from fabula.agents.kind import STORY
from fabula.agents.registry import get_kind
from fabula.bus.storage.keys import generate_episode_id
from fabula.lab.studies.design import PAIR_COLUMNS, Task, list_episodes
from fabula.lab.studies.participants import ParticipantRegistry
from fabula.lab.studies.results import StudyResults
from fabula.lab.studies.stored_design import build_request, check_design
from fabula.policies.story.rubric import DIMENSIONS
from fabula.web.context import Caller, HttpError
from fabula.web.endpoints import Endpoint, Position
from fabula.web.play import MAX_PHRASE_CHARACTERS, Phrases, UserText, delete_tree, start_episode

_MAX_BOUNDARY_COUNT = 50  # the limit of `play`


class ParticipantProgress(Struct, frozen=True, omit_defaults=True):
    """`place` counts the tasks that are done. `stories` has the participant's own, which they may delete.

    `boundaries` are those of earlier stories, which also apply to the next. With `previous_failed`, the last story
    could not be rated. `missing_story_count` counts the earlier stories that are deleted or unreadable, whose
    boundaries the participant must be asked to give again.
    """

    step: Literal["consent", "begin", "story", "pair", "done", "withdrawn"]
    consent: str
    place: int
    of: int
    episode: str = ""
    dimensions: tuple[str, ...] = ()
    pair: dict[str, str] = {}
    stories: list[str] = []
    boundaries: list[str] = []
    missing_story_count: int = 0
    previous_failed: bool = False
    can_undo: bool = False


class BeginStoryRequest(Struct, frozen=True):
    """`missing_story_count` is that of the progress that the participant saw when they gave `boundaries`."""

    about: UserText
    boundaries: Phrases = ()
    missing_story_count: Position = 0


class AnswerRequest(Struct, frozen=True):
    place: Position
    marks: dict[str, Annotated[int, Meta(ge=1, le=5)]] = {}
    preferred: Literal["", "a", "b", "tie"] = ""


class UndoRequest(Struct, frozen=True):
    """`place` is that of the current progress, so that a repeated request has no effect."""

    place: Position


class SignOutResponse(Struct, frozen=True):
    """`token` is that of the participant's new link."""

    token: str


class StudyOverview(Struct, frozen=True):
    results: StudyResults
    tokens: list[str]


async def get_progress(caller: Caller) -> ParticipantProgress:
    """Return the participant's next step."""
    async with caller.app.sessions.get_lock(caller.name):
        return (await _update_progress(caller))[0]


async def record_consent(caller: Caller) -> ParticipantProgress:
    """Record the participant's consent."""
    async with caller.app.sessions.get_lock(caller.name):
        if (await _update_progress(caller))[0].step == "consent":
            await _get_registry(caller).record_consent(caller.participant)
    return await get_progress(caller)


async def begin_story(caller: Caller, body: BeginStoryRequest) -> ParticipantProgress:
    """Begin the next story, unless it has begun. The boundaries of earlier stories are added to those given.

    Respond 409 if more earlier stories are missing than `missing_story_count` acknowledges.
    """
    registry = _get_registry(caller)
    async with caller.app.sessions.get_lock(caller.name):
        progress, tasks = await _update_progress(caller)
        if progress.step == "begin":
            if body.missing_story_count < progress.missing_story_count:
                raise HttpError(409, "an earlier story is deleted or unreadable, so please check your boundaries first")
            boundaries = _fit_boundaries([*progress.boundaries, *body.boundaries])
            request = build_request(registry.study, body.about, boundaries)
            task = Task(tasks[progress.place].subject, tasks[progress.place].episode or generate_episode_id())
            # The id is stored first, so that a crash cannot hide the episode from withdrawal and the owner guard.
            await registry.write_task(caller.participant, progress.place, replace(task, is_reserved=True))
            await start_episode(caller, get_kind(STORY), request, task.subject, task.episode)
            await registry.write_task(caller.participant, progress.place, task)
    return await get_progress(caller)


async def submit_answer(caller: Caller, body: AnswerRequest) -> ParticipantProgress:
    """Rate the story that has ended on all 11 dimensions, or choose between the pair. A repeat changes nothing.

    Respond 409 if the story ended in a technical failure.
    """
    async with caller.app.sessions.get_lock(caller.name):
        progress, tasks = await _update_progress(caller)
        if body.place < len(tasks) and tasks[body.place].exclusion:
            raise HttpError(409, "that story had a technical problem, so it is not rated")
        if body.place == progress.place and progress.step in ("story", "pair"):
            if body.marks.keys() != set(progress.dimensions) or bool(body.preferred) != bool(progress.pair):
                raise HttpError(400, "please answer every question")
            if progress.episode and not tasks[progress.place].is_verified:
                raise HttpError(409, "please finish the story, or leave it, before you rate it")
            task = replace(tasks[progress.place], marks=body.marks, preferred=body.preferred)
            await _get_registry(caller).write_task(caller.participant, progress.place, task)
    return await get_progress(caller)


async def undo_answer(caller: Caller, body: UndoRequest) -> ParticipantProgress:
    """Remove the label of the previous pair, which is then shown again."""
    async with caller.app.sessions.get_lock(caller.name):
        progress, _ = await _update_progress(caller)
        if progress.can_undo and body.place == progress.place:
            await _get_registry(caller).remove_label(caller.participant, progress.place - 1)
    return await get_progress(caller)


async def withdraw_participant(caller: Caller) -> ParticipantProgress:
    """Leave the study permanently, and delete the participant's stories, their forks and all answers.

    If a deletion fails, the answers are already excluded, and a repeated request deletes the rest.
    """
    registry = _get_registry(caller)
    async with caller.app.sessions.get_lock(caller.name):
        status, tasks = await registry.read_participant(caller.participant)
        if status != "pending":
            await registry.record_withdrawal(caller.participant)
            episodes = list_episodes(tasks)
            summaries = await caller.app.runtime.store.read_summaries(episodes)
            for episode in summaries:
                await delete_tree(caller.app, episode)
            if len(summaries) == len(episodes):  # otherwise one is in another machine's archive, and stays listed
                await registry.erase_participant(caller.participant, tasks)
    return await get_progress(caller)


async def sign_out(caller: Caller) -> SignOutResponse:
    """Revoke the link that made this request, also for its open streams, and issue a new one."""
    async with caller.app.sessions.get_lock(caller.name):
        await caller.reject_revoked_link()  # a concurrent request must not revoke the link that the first one issued
        study_name = _get_registry(caller).study.design.name
        return SignOutResponse(await caller.app.rotate_token(study_name, caller.participant))


async def list_studies(caller: Caller) -> list[StudyOverview]:
    """List each study's results so far, and the token of each participant's current link."""
    app = caller.app
    for registry in app.studies.values():
        await check_design(app.runtime.store, registry.study)
    results = {name: (await registry.compute_results())[0] for name, registry in app.studies.items()}
    return [StudyOverview(results[name], await app.list_tokens(name)) for name in results]


async def _update_progress(caller: Caller) -> tuple[ParticipantProgress, list[Task]]:
    """Record the current story's exclusion, if it has one. Return the progress, and all stored and future tasks.

    The caller must hold the participant's lock.
    """
    registry, study = _get_registry(caller), _get_registry(caller).study
    status, stored_tasks = await registry.read_participant(caller.participant)
    tasks = study.plan_tasks(caller.participant, stored_tasks)
    index = next((index for index, task in enumerate(tasks) if not task.is_done), len(tasks))
    progress = ParticipantProgress("done", study.design.consent, index, len(tasks), stories=list_episodes(tasks))
    if status != "consented":
        return replace(progress, step="consent" if status == "pending" else "withdrawn"), tasks
    await registry.ensure_started()  # the participant may have consented through another server
    if index < len(tasks):
        tasks[index] = await registry.audit_task(tasks[index])
        if tasks[index].exclusion:
            await registry.write_task(caller.participant, index, tasks[index])
            return await _update_progress(caller)
    if index:
        progress = replace(progress, previous_failed=bool(tasks[index - 1].exclusion), can_undo=bool(study.pairs))
    if index == len(tasks):
        return progress, tasks
    if study.pairs:
        pair = study.pairs[tasks[index].subject]
        return replace(progress, step="pair", pair={name: pair[name] for name in PAIR_COLUMNS[1:]}), tasks
    if (episode := tasks[index].episode) and not tasks[index].is_reserved:
        return replace(progress, step="story", episode=episode, dimensions=DIMENSIONS), tasks
    boundaries, missing_count = await registry.read_boundaries(tasks)
    progress = replace(progress, boundaries=boundaries, missing_story_count=missing_count)
    return replace(progress, step="begin", dimensions=DIMENSIONS), tasks


def _fit_boundaries(boundaries: list[str]) -> tuple[str, ...]:
    """Remove duplicates, and split or join `boundaries` to fit the limits of `play` without dropping any text."""
    unique = dict.fromkeys(part for text in boundaries for part in textwrap.wrap(text.strip(), MAX_PHRASE_CHARACTERS))
    if len(unique) <= _MAX_BOUNDARY_COUNT:
        return tuple(unique)
    return tuple(textwrap.wrap("; ".join(unique), MAX_PHRASE_CHARACTERS))


def _get_registry(caller: Caller) -> ParticipantRegistry:
    assert caller.registry, "the endpoint's audience must be participant"
    return caller.registry


ENDPOINTS = [
    Endpoint("GET", "/api/study", "progress", get_progress, "participant"),
    Endpoint("POST", "/api/study/consent", "consent", record_consent, "participant"),
    Endpoint("POST", "/api/study/begin", "begin", begin_story, "participant"),
    Endpoint("POST", "/api/study/answer", "answer", submit_answer, "participant"),
    Endpoint("POST", "/api/study/undo", "undo", undo_answer, "participant"),
    Endpoint("POST", "/api/study/withdraw", "withdraw", withdraw_participant, "participant"),
    Endpoint("POST", "/api/study/sign_out", "sign_out", sign_out, "participant"),
    Endpoint("GET", "/api/studies", "studies", list_studies),
]
