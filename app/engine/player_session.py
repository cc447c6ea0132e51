"""A person's session in a running episode."""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import Any, Self

from fabula.agents.kind import EpisodeKind, Player, StartRequest
from fabula.agents.messages import ArtifactMade, ArtifactUsed, Intake, IntakeAnswered, Reply
from fabula.agents.registry import get_kind
from fabula.agents.story.user import MAX_SAID_CHARACTERS
from fabula.agents.validation import ensure_list, validate_text
from fabula.bus.errors import ActFailed, BadInput, FabulaError
from fabula.bus.log.codec import Codec
from fabula.bus.log.events import Event, Message
from fabula.bus.runtime.context import Draft
from fabula.bus.storage.episode_names import EpisodeName, get_episode_name
from fabula.engine.config import ConfigSource, load_config
from fabula.engine.launcher import OnEvent, RunningEpisode, get_current_result, open_new_episode, open_stored_episode
from fabula.engine.results import Result
from fabula.engine.role_resolver import AllowedCode, RoleResolver, load_user_code
from fabula.engine.runtime import open_runtime
from fabula.engine.tags import TagValues, add_start_tags

OnText = Callable[[str], None]
MAX_KEYWORDS = 30
_USER = "user"
_STREAMING_ROLES = ("architect", "narrator")


class PlayerSession[R: Message]:
    """Background actors keep working between calls. Leaving the `with` block pauses the episode."""

    _running: RunningEpisode

    def __init__(self, kind: EpisodeKind, on_event: OnEvent | None = None, on_text: OnText | None = None) -> None:
        if kind.player is None:
            raise BadInput(f"a person cannot play a {kind.name} episode")
        self.episode, self.artifacts, self.ended = "", list[ArtifactMade](), False
        self._kind, self._on_event, self._on_text = kind, on_event, on_text
        self._player: Player[R] = kind.player
        self._reply: Event[R] | None = None
        self._events: list[Event[Any]] = []
        self._draft, self._input_lock = "", asyncio.Lock()

    @property
    def result(self) -> Result:
        return get_current_result(self._running)

    @property
    def turn(self) -> int:
        """The latest turn that has opened."""
        return self._running.turn

    @property
    def is_halted(self) -> bool:
        return self._running.halt is not None

    @property
    def is_answered(self) -> bool:
        return self._reply is not None and self._reply.turn == self.turn

    async def intake(self) -> Intake | None:
        """Return the questions that must be answered before the first reply, if there are any."""
        return None

    async def reply(self) -> R:
        """Return the opening, or the reply to the last input. A failed turn is retried.

        Raise FabulaError if the turn fails or the episode is suspended, and BadInput if the person has left.
        """
        await self._wait_until(lambda: self.is_answered or self.ended)
        if self._reply is None or not self.is_answered:
            raise BadInput(f"the {self._kind.name} has been left; start another")
        if self._player.awaits_ending(self._reply.body):
            await self._wait_until(lambda: self.ended)
        return self._reply.body

    async def say(self, text: str | int, *, finish: bool = False) -> R:
        """Send `text`, or the number of a choice, and return the reply. `finish` asks for a story's finale."""
        text = validate_input(str(text))
        async with self._input_lock:
            reply = await self._get_reply_to_answer()
            self._check_open()
            for message in self._player.build_inputs(text, reply, self._events, finish=finish):
                await self._running.send(message, self._player.role)
            return await self.reply()

    async def leave(self) -> None:
        """End the episode now. Calls in flight are cancelled."""
        if not self.ended:
            await self._running.cancel_open_work()
            await self._running.wait_until_idle()
        if not self.ended:  # the last reply may have just arrived
            await self._running.send(self._player.leave_type(by_person=True), self._player.role)

    async def wait_until_durable(self) -> None:
        await self._running.wait_until_durable()

    def start(
        self,
        request: StartRequest,
        model: str | None,
        allow: AllowedCode,
        config: ConfigSource,
        episode_id: str = "",
        *,
        tags: TagValues | None = None,
    ) -> AbstractAsyncContextManager[Self]:
        """Return a context manager that runs a new episode in this session, under `episode_id` if it is given."""
        resolver = RoleResolver(load_config(config), model, allow)
        start, inputs = self._kind.build_start(resolver, request._replace(person_plays=True))
        start, code, settings = add_start_tags(start, tags), resolver.user_code, resolver.config
        return self._attach(
            open_new_episode(start, inputs, code, settings, self._observe, is_live=True, episode_id=episode_id)
        )

    @asynccontextmanager
    async def resume(
        self, episode: EpisodeName, allow: AllowedCode = (), config: ConfigSource = None
    ) -> AsyncIterator[Self]:
        """Resume `episode` in this session. Raise BadInput unless it is of this kind and waits for a person."""
        if await get_waiting_kind(episode := get_episode_name(episode)) is not self._kind:
            raise BadInput(f"episode {episode} is not a {self._kind.name} episode that waits for a person")
        context_manager = open_stored_episode(
            episode, load_user_code(allow), load_config(config), self._observe, is_live=True
        )
        async with self._attach(context_manager):
            yield self

    @asynccontextmanager
    async def _attach(self, context_manager: AbstractAsyncContextManager[RunningEpisode]) -> AsyncIterator[Self]:
        async with context_manager as running:
            self._running, running.on_draft = running, self._observe_draft
            yield self
            if self.ended:
                await running.wait_until_idle()

    async def _get_reply_to_answer(self) -> R:
        return await self.reply()

    async def _wait_until(self, condition: Callable[[], object]) -> None:
        if condition():
            return
        running = self._running
        running.proceed()
        await running.wait_until(lambda: condition() or running.halt)
        if not condition() and running.halt:
            await running.wait_until_durable()  # delivers the events that explain the halt
        if not condition():
            raise running.halt or FabulaError("no actor answered; the Narrator must send a Reply each turn")

    def _check_open(self) -> None:
        if self.ended or (self._reply and getattr(self._reply.body, "finale", False)):
            raise BadInput(f"the {self._kind.name} has ended; `fabula feedback` adds how it went")

    def _observe(self, episode: str, event: Event[Any]) -> None:
        self.episode = episode
        if event.is_message:
            self._events.append(event)
        if isinstance(event.body, self._player.reply_type):
            self._reply = event
        elif isinstance(event.body, ArtifactMade):
            self.artifacts.append(event.body)
        self.ended = self.ended or getattr(event.body, "ends_episode", False)
        if self._on_event:
            self._on_event(episode, event)

    def _observe_draft(self, draft: Draft) -> None:
        if self._on_text and draft.role in _STREAMING_ROLES:
            self._draft = self._draft[: draft.offset] + draft.text
            self._on_text(self._draft)


class Story(PlayerSession[Reply]):
    """A session with an intake and artifacts. After a failed turn, `say` replaces the unanswered input."""

    async def intake(self) -> Intake | None:
        if self._running.cast.start.settings["intake"] and not self._find_message(IntakeAnswered):
            await self._wait_until(lambda: self._find_message(Intake))
            return self._find_message(Intake)
        return None

    async def answer_intake(self, answers: Sequence[str] = (), keywords: Sequence[str] = ()) -> None:
        """Send `answers`, in the order of the questions, and `keywords`. An empty answer skips its question."""
        if not (intake := await self.intake()):
            raise BadInput("no intake is waiting for answers; start the story with `intake=True`")
        answers, keywords = ensure_list(answers), ensure_list(keywords)
        if len(answers) > len(intake.questions):
            raise BadInput(f"`answers=` has {len(answers)} items, and there are {len(intake.questions)} questions")
        if len(keywords) > MAX_KEYWORDS:
            raise BadInput(f"`keywords=` has {len(keywords)} items; give at most {MAX_KEYWORDS}")
        pairs = zip(intake.questions, answers, strict=False)
        answered = tuple((question, validate_input(answer)) for question, answer in pairs if answer.strip())
        await self._running.answer(IntakeAnswered(answered, tuple(map(validate_input, keywords))), _USER)

    async def reply(self) -> Reply:
        if await self.intake():
            await self.answer_intake()
        return await super().reply()

    async def use_artifact(self, action: str) -> None:
        """Send the `action` that the person took with the latest artifact. The next reply accounts for it."""
        self._check_open()
        if not self.artifacts:
            raise BadInput("the story has made no artifact yet")
        await self._running.send(ArtifactUsed(self.artifacts[-1].title, validate_input(action)), _USER)

    async def _get_reply_to_answer(self) -> Reply:
        if self._reply and not self.is_answered and isinstance(self._running.halt, ActFailed):
            await self._running.cancel_open_work()
            return self._reply.body
        return await self.reply()

    def _find_message[M](self, message_type: type[M]) -> M | None:
        return next((event.body for event in self._events if isinstance(event.body, message_type)), None)


def create_session(kind: EpisodeKind, on_event: OnEvent | None, on_text: OnText | None) -> PlayerSession[Any]:
    if kind.member_owner:
        raise BadInput("a team's episode needs its code; answer it with `fabula resume`")
    return (Story if Intake in kind.messages else PlayerSession)(kind, on_event, on_text)


def validate_input(text: str) -> str:
    return validate_text(text, "the message", MAX_SAID_CHARACTERS)


async def get_waiting_kind(episode: str) -> EpisodeKind | None:
    """Return the kind of `episode` if a person can play it and it has not ended."""
    async with open_runtime() as runtime:
        episode_id, summary = await runtime.store.find(episode)
        start = (await runtime.store.read_history(episode_id, Codec())).get_start()
    kind = get_kind(summary.cast) if summary.status != "completed" else None
    return kind if kind and kind.player and kind.player.is_playable(start) else None
