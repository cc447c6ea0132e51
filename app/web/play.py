"""The player's endpoints. Participants can access only their own episodes, and nobody else can act in those."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager
from typing import Annotated, Any

from msgspec import Meta, Struct
from msgspec.structs import replace

from fabula.agents.kind import EpisodeKind, Player, StartRequest
from fabula.agents.messages import Intake
from fabula.agents.registry import get_codec, get_kind
from fabula.agents.story.player import StoryPlayer
from fabula.api.interventions import fork
from fabula.api.storage import delete
from fabula.bus.errors import BadInput
from fabula.bus.log.events import Event
from fabula.bus.log.summary import Summary
from fabula.bus.storage.keys import get_tree_id
from fabula.engine.config import Config, load_config
from fabula.engine.host import WorkerHost
from fabula.engine.launcher import OnEvent
from fabula.engine.player_session import OnText, create_session
from fabula.lab.studies.storage import locate_episodes, reject_study_episode
from fabula.web.context import AppState, Caller, HttpError
from fabula.web.endpoints import Endpoint, EpisodeId, Position, ServerSentEvent
from fabula.web.log_stream import follow_log
from fabula.web.sessions import SessionHandle

MAX_PHRASE_CHARACTERS = 300
UserText = Annotated[str, Meta(min_length=1, max_length=4_000)]
Phrases = Annotated[tuple[Annotated[str, Meta(max_length=MAX_PHRASE_CHARACTERS)], ...], Meta(max_length=30)]
_SETUP_CALLS, _CALLS_PER_TURN = 20, 10
_POLL_INTERVAL_S = 0.02
_OUT_OF_TURN = "that turn has been answered already, or has no reply yet"


class StartEpisodeRequest(Struct, frozen=True):
    about: UserText
    kind: Annotated[str, Meta(max_length=40, description="`story` or `life`.")] = "story"
    boundaries: Phrases = ()
    intake: bool = False
    turns: Annotated[int, Meta(ge=1, le=1_000)] | None = None


class EpisodeReference(Struct, frozen=True):
    episode: str


class SayRequest(Struct, frozen=True):
    """`after` is the turn whose reply this answers, so that a repeated request has no effect."""

    after: Position
    text: UserText
    finish: bool = False


class IntakeRequest(Struct, frozen=True):
    answers: Annotated[tuple[Annotated[str, Meta(max_length=4_000)], ...], Meta(max_length=10)] = ()
    keywords: Phrases = ()


class UseArtifactRequest(Struct, frozen=True):
    action: Annotated[str, Meta(min_length=1, max_length=300)]


async def create_episode(caller: Caller, body: StartEpisodeRequest) -> EpisodeReference:
    """Start a story or a life episode on the server's model. Return immediately; follow its stream for the rest."""
    kind = get_kind(body.kind)
    options = {"boundaries": body.boundaries, "intake": body.intake, "turns": body.turns}
    request = StartRequest(body.about, options={name: options[name] for name in options.keys() & kind.option_names})
    return await start_episode(caller, kind, request, caller.app.model)


async def start_episode(
    caller: Caller, kind: EpisodeKind, request: StartRequest, model: str | None, episode_id: str = ""
) -> EpisodeReference:
    def open_session(on_event: OnEvent, on_text: OnText) -> AbstractAsyncContextManager[Any]:
        return create_session(kind, on_event, on_text).start(request, model, (), _build_config(caller), episode_id)

    handle = await caller.app.sessions.open_session(open_session)
    _start_reply(handle)
    return EpisodeReference(handle.session.episode)


async def stream_episode(
    caller: Caller, episode: EpisodeId, last_event_id: Position = 0
) -> AsyncIterator[ServerSentEvent]:
    """Stream the player's view of the episode.

    Each event has a `kind`: title, intake, built, world, said, draft, reply, clues, artifact, used, ended or status. A
    draft is the reply so far. An event with an `id` may be delivered twice. A status is `read_only` for the owner in a
    participant's story.
    """
    summary = await _authorize_read(caller, episode)
    is_read_only = not caller.registry and bool(await locate_episodes(caller.app.runtime.store, [episode]))
    player = get_kind(summary.cast).player or StoryPlayer()

    def describe_event(event: Event[Any]) -> dict[str, Any] | None:
        description = player.describe_message(event.body)
        return description and {"id": event.id, "turn": event.turn} | description

    async def generate_events() -> AsyncIterator[ServerSentEvent]:
        if summary.parent and not last_event_id:
            history = await caller.app.runtime.store.read_history(episode, get_codec(summary.cast))
            for data in filter(None, map(describe_event, history.events[: history.inherited_count])):
                yield ServerSentEvent(data)
        status, draft = "", ""
        async for update in follow_log(caller, episode, summary, last_event_id):
            for position, event in enumerate(update.events, update.position + 1):
                if description := describe_event(event):
                    yield ServerSentEvent(description, position)
            if update.summary.status != status or not (update.events or update.draft):
                status, reason = update.summary.status, "" if caller.registry else update.summary.reason
                details = {"status": status, "reason": reason, "cast": summary.cast, "read_only": is_read_only}
                yield ServerSentEvent({"kind": "status"} | details)
            if update.draft and update.draft != draft:
                yield ServerSentEvent({"kind": "draft", "text": (draft := update.draft)})

    return generate_events()


async def resume_episode(caller: Caller, episode: EpisodeId) -> EpisodeReference:
    """Resume after a pause or a restart, or retry a failed turn."""
    async with await _acquire_session(caller, episode) as handle:
        if not handle.is_busy:
            _start_reply(handle)
    return EpisodeReference(episode)


async def send_message(caller: Caller, episode: EpisodeId, body: SayRequest) -> EpisodeReference:
    """Send the player's `text` and return once it is durable. Respond 409 if turn `after` was already answered."""
    async with await _acquire_session(caller, episode, turn=body.after) as handle:
        session = handle.session
        if session.turn != body.after or not session.is_answered:
            raise HttpError(409, _OUT_OF_TURN)
        await handle.cancel_task()
        task = handle.start_task(session.say(body.text, finish=body.finish))
        while session.turn == body.after and not task.done():
            await asyncio.wait([task], timeout=_POLL_INTERVAL_S)
        await session.wait_until_durable()
        if session.turn == body.after:
            task.result()
    return EpisodeReference(episode)


async def answer_intake(caller: Caller, episode: EpisodeId, body: IntakeRequest) -> EpisodeReference:
    """Submit `answers` in the order of the intake questions. An empty answer skips its question."""
    async with await _acquire_session(caller, episode, stories_only=True) as handle:
        await handle.session.answer_intake(body.answers, list(filter(str.strip, body.keywords)))
        _start_reply(handle)
    return EpisodeReference(episode)


async def use_artifact(caller: Caller, episode: EpisodeId, body: UseArtifactRequest) -> EpisodeReference:
    """Report the player's `action` on the latest artifact."""
    async with await _acquire_session(caller, episode, stories_only=True) as handle:
        await handle.session.use_artifact(body.action)
    return EpisodeReference(episode)


async def pause_episode(caller: Caller, episode: EpisodeId) -> EpisodeReference:
    """Pause immediately. A message that has no reply yet gets one on resume."""
    await _authorize_action(caller, episode)
    await caller.app.sessions.close(episode)
    return EpisodeReference(episode)


async def leave_episode(caller: Caller, episode: EpisodeId) -> EpisodeReference:
    """End the episode immediately, with no finale or plan."""
    async with await _acquire_session(caller, episode) as handle:
        await handle.cancel_task()
        await asyncio.shield(handle.start_task(handle.session.leave()))
    return EpisodeReference(episode)


async def rewind_episode(caller: Caller, episode: EpisodeId) -> EpisodeReference:
    """Fork from before the player's last message, so that they can send another."""
    summary = await _authorize_action(caller, episode)
    if summary.turn < (get_kind(summary.cast).player or Player).first_rewind_turn:
        raise HttpError(409, "there is no turn to take back")
    await caller.app.sessions.close(episode)
    result = await fork(episode, at=summary.turn, user="person", config=caller.app.config)
    return EpisodeReference(result.episode)


async def delete_episode(caller: Caller, episode: EpisodeId) -> EpisodeReference:
    """Permanently delete the episode's tree: its root, every fork, and any rating."""
    await _authorize_read(caller, episode)
    await delete_tree(caller.app, episode)
    return EpisodeReference(episode)


async def delete_tree(app: AppState, episode: str) -> None:
    await app.cancel_forking_tasks(episode)
    await app.sessions.close(*await app.runtime.store.read_members(episode))
    await delete(get_tree_id(episode), with_forks=True)


def _start_reply(handle: SessionHandle) -> None:
    async def run_until_input() -> None:
        if not await handle.session.intake():
            await handle.session.reply()

    handle.start_task(run_until_input())


async def _authorize_read(caller: Caller, episode: str) -> Summary:
    tasks = (await caller.registry.read_participant(caller.participant))[1] if caller.registry else []
    is_allowed = not caller.registry or any(task.episode == episode for task in tasks)
    if not (is_allowed and (summaries := await caller.app.runtime.store.read_summaries([episode]))):
        raise HttpError(404, "there is no such story")
    return summaries[episode]


async def _authorize_action(caller: Caller, episode: str) -> Summary:
    """Return the summary of `episode`, unless the caller is the owner and it is a participant's."""
    summary = await _authorize_read(caller, episode)
    if not caller.registry:
        try:
            await reject_study_episode(caller.app.runtime.store, episode)
        except BadInput as error:
            raise HttpError(403, str(error)) from None
    return summary


async def _acquire_session(
    caller: Caller, episode: str, *, stories_only: bool = False, turn: int | None = None
) -> AbstractAsyncContextManager[SessionHandle]:
    summary = await _authorize_action(caller, episode)
    kind = get_kind(summary.cast)
    if summary.status == "paused" and turn not in (None, summary.turn):  # opening a session would end the pause
        raise HttpError(409, _OUT_OF_TURN)
    if summary.status == "completed" or (stories_only and Intake not in kind.messages):
        raise HttpError(409, "it has ended" if summary.status == "completed" else "only a story supports that")

    def open_session(on_event: OnEvent, on_text: OnText) -> AbstractAsyncContextManager[Any]:
        return create_session(kind, on_event, on_text).resume(episode, config=_build_config(caller))

    return caller.app.sessions.acquire(episode, open_session)


def _build_config(caller: Caller) -> Config:
    """Return the configuration with a worker's default concurrency and, for a participant, a call limit per story."""
    config = load_config(caller.app.config)
    limits = replace(config.limits, concurrency=config.limits.concurrency or WorkerHost.default_concurrency)
    if caller.registry:
        design = caller.registry.study.design
        calls = design.calls_per_story or _SETUP_CALLS + _CALLS_PER_TURN * design.turns
        limits = replace(limits, calls=min(calls, limits.calls or calls))
    return replace(caller.app.study_config if caller.registry else config, limits=limits)


ENDPOINTS = [
    Endpoint("POST", "/api/plays", "start", create_episode),
    Endpoint("GET", "/api/plays/{episode}/stream", "stream", stream_episode, "anyone"),
    Endpoint("POST", "/api/plays/{episode}/go_on", "go_on", resume_episode, "anyone"),
    Endpoint("POST", "/api/plays/{episode}/say", "say", send_message, "anyone"),
    Endpoint("POST", "/api/plays/{episode}/answer_intake", "answer_intake", answer_intake, "anyone"),
    Endpoint("POST", "/api/plays/{episode}/use_artifact", "use_artifact", use_artifact, "anyone"),
    Endpoint("POST", "/api/plays/{episode}/pause", "pause", pause_episode, "anyone"),
    Endpoint("POST", "/api/plays/{episode}/leave", "leave", leave_episode, "anyone"),
    Endpoint("POST", "/api/plays/{episode}/rewind", "rewind", rewind_episode),
    Endpoint("DELETE", "/api/plays/{episode}", "delete", delete_episode, "anyone"),
]
