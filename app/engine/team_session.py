"""Answers a team that waits for a person: once, or in a session."""

from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import Any, Self

from fabula.agents.members import PERSON_ROLE, TEAM
from fabula.agents.registry import get_codec, get_kind
from fabula.agents.roles import get_role_settings
from fabula.agents.team.kind import MAX_TASK_CHARACTERS
from fabula.agents.team.messages import InputRequested, PersonLeft, PersonSaid
from fabula.agents.team.person import TeamReply, build_reply, find_open_request
from fabula.agents.validation import validate_text
from fabula.bus.errors import BadInput, FabulaError
from fabula.bus.log.events import Event, Handled
from fabula.bus.storage.store import Store
from fabula.engine.launcher import OnEvent, RunningEpisode
from fabula.engine.player_session import PlayerSession
from fabula.engine.runtime import open_runtime

_EpisodeManager = AbstractAsyncContextManager[RunningEpisode]


class TeamSession(PlayerSession[TeamReply]):
    """A person's session with a team, which keeps running between their answers."""

    def __init__(self, on_event: OnEvent | None = None) -> None:
        super().__init__(get_kind(TEAM), on_event)
        self._handled_acts: set[tuple[str, str | None]] = set()

    def open(self, open_episode: Callable[[OnEvent], _EpisodeManager]) -> AbstractAsyncContextManager[Self]:
        """Return a context manager that runs the episode that `open_episode(on_event)` opens in this session."""
        return self._attach(open_episode(self._observe))

    async def reply(self) -> TeamReply:
        """Run the team until it waits or ends, and return its messages since the last answer.

        A failed turn is retried. Raise FabulaError if the turn fails or the episode is suspended.
        """
        if self.is_halted:
            self._running.proceed()
        await self._run_until_waiting()
        if self._running.halt:
            raise self._running.halt
        return build_reply(self._events)

    async def say(self, text: str | int, *, finish: bool = False) -> TeamReply:
        """Answer with `text`, and return the team's reply. With `finish`, leave after that reply."""
        text = validate_answer(text)
        async with self._input_lock:
            if not find_open_request(self._events):
                await self.reply()
            await self._send_answer(text)
            await self.reply()
            if finish:
                await self.leave()
            return build_reply(self._events)

    async def leave(self) -> None:
        await super().leave()
        await self._running.wait_until_idle()

    async def _send_answer(self, text: str | None) -> None:
        """Send `text` as the answer to the open request. None ends the episode."""
        running = self._running
        if not (request := find_open_request(self._events)):
            raise BadInput(f"the team of episode {self.episode} has ended; `fabula fork` can change an answer")
        roles = running.cast.actors
        if any((role, request.id) not in self._handled_acts for role in roles):
            await running.cancel_open_work()  # `text` replaces the answer of an input function or a stand-in
            running.proceed()
        await self._run_until_waiting(is_sending=True)
        if running.halt:
            raise running.halt
        if find_open_request(self._events) is not request:
            raise BadInput(
                f"a `say` intervention answered turn {request.turn + 1} of episode {self.episode} first, so this "
                "answer was not sent"
            )
        answer = PersonLeft(by_person=True) if text is None else PersonSaid(request.body.source, text)
        await running.send(answer, PERSON_ROLE)

    async def _run_until_waiting(self, *, is_sending: bool = False) -> None:
        """Wait until the episode is idle. Unless `is_sending`, a detached episode is not awaited."""
        running = self._running
        while True:
            await (running.wait_until(lambda: False) if is_sending else running.wait_until_idle())
            request = find_open_request(self._events)
            if running.halt or not (request and (text := await self._find_late_answer(request))):
                return
            await running.send(PersonSaid(request.body.source, text), PERSON_ROLE)

    async def _find_late_answer(self, request: Event[InputRequested]) -> str | None:
        """Return the text of a `say` intervention that arrived after the stand-in had declined to answer `request`."""
        if (PERSON_ROLE, request.id) not in self._handled_acts:
            return None
        async with open_runtime() as runtime:
            history = await runtime.store.read_history(self.episode, get_codec(TEAM))
        spec = history.get_start(request.turn + 1).roles.get(PERSON_ROLE)
        return get_role_settings(spec).words.get(request.turn + 1) if spec else None

    def _observe(self, episode: str, event: Event[Any]) -> None:
        if isinstance(event.body, Handled):
            self._handled_acts.add((event.role, event.cause))
        super()._observe(episode, event)


@asynccontextmanager
async def open_resumed_team(
    open_episode: Callable[[OnEvent], _EpisodeManager], on_event: OnEvent | None, say: str | None, *, leave: bool
) -> AsyncIterator[RunningEpisode]:
    """Open a team's episode, send the answer `say` or `leave` if there is one, and yield the episode."""
    async with TeamSession(on_event).open(open_episode) as session:
        try:
            if leave or say is not None:
                await session._send_answer(None if say is None else validate_answer(say))
            await session._run_until_waiting()
        except FabulaError as error:
            if error is not session._running.halt:  # the episode's result reports a halt
                raise
        yield session._running


async def check_answer(store: Store, episode: str, say: str | None, *, leave: bool) -> None:
    """Raise BadInput unless `episode` waits for a person, and exactly one of `say` and `leave` answers it."""
    if leave and say is not None:
        raise BadInput("`say=` continues the conversation and `leave=True` ends it; give one")
    if say is not None:
        validate_answer(say)
    parameter, (_, summary) = "`leave=True`" if leave else "`say=`", await store.find(episode)
    if summary.cast != TEAM:
        raise BadInput(f"{parameter} answers a team, and {episode} is a {summary.cast} episode; resume it without that")
    if summary.status == "completed":
        raise BadInput(f"{parameter}: episode {episode} has ended, so nobody is awaited; `fabula fork` can change it")
    if not find_open_request((await store.read_history(episode, get_codec(TEAM))).messages):
        raise BadInput(
            f"{parameter}: the team of episode {episode} is not waiting for a person; resume it without that"
        )


def validate_answer(text: str | int) -> str:
    return validate_text(str(text), "the answer", MAX_TASK_CHARACTERS)
