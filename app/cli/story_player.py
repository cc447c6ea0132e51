"""The terminal interface of an interactive story."""

import asyncio
import re
from collections.abc import Awaitable
from contextlib import AbstractAsyncContextManager
from typing import Any

from fabula.agents.messages import ArtifactMade, Intake, Reply, Said
from fabula.agents.transcript import build_entries
from fabula.bus.errors import ActFailed, BadInput, Halt
from fabula.bus.log.events import Call, Event
from fabula.cli import views
from fabula.cli.keyboard import LineReader
from fabula.cli.streaming import ProseStream
from fabula.cli.terminal import format_line, print_note
from fabula.cli.watcher import EpisodePrinter
from fabula.engine.player_session import Story
from fabula.engine.results import Result

PAUSE, LEAVE = "/pause", "/leave"
_STOP_COMMANDS = {PAUSE: PAUSE, "/quit": PAUSE, "/exit": PAUSE, LEAVE: LEAVE}
HELP = (
    "Type what you say or do, or a choice's number. /use ACTION does something with the latest artifact. "
    "/end asks for the finale. /pause and /leave work at any moment."
)
# Hard-coded, because a model may fail to produce it when it is needed.
SAFETY_NOTICE = (
    "From Fabula, not the story: if you or someone else is in danger, call your local emergency number now. "
    "findahelpline.com lists free, confidential crisis lines by country."
)


class _StopRequested(Exception):
    """The player paused or left. The message is PAUSE or LEAVE."""


class StoryTerminal(EpisodePrinter):
    success_statuses = ("completed", "paused")

    def __init__(self, *, json: bool) -> None:
        super().__init__(json=json)
        self._reader = LineReader()
        self._prose = ProseStream(self.console)
        self.on_text = self._prose.update
        self._is_playing = False
        self._deferred: list[tuple[object, int]] = []
        self._artifact_count = 0

    async def prompt_for_topic(self) -> tuple[str, list[str]]:
        """Return the story's topic and a list of topics to avoid."""
        self.console.print("What is on your mind? A sentence or two is enough.")
        if not (about := await self._reader.read_line("> ")):
            raise BadInput('a story needs something to start from; try `fabula play "a quiet day by the sea"`')
        if not self._reader.is_terminal:
            return about, []
        self.console.print("Is there anything that the story should stay away from? Enter skips this.")
        boundary = await self._reader.read_line("> ")
        return about, [boundary] if boundary else []

    async def play(self, story_manager: AbstractAsyncContextManager[Story]) -> Result:
        async with story_manager as story:
            self._is_playing = True
            print_note(HELP)
            try:
                await self._run_intake(story)
                await self._run_turns(story)
            except _StopRequested as stop:
                self._prose.discard()
                if str(stop) == LEAVE:
                    await story.leave()
            except Halt as halt:
                if isinstance(halt, BadInput):
                    raise
        return story.result

    def on_event(self, episode: str, event: Event[Any]) -> None:
        super().on_event(episode, event)
        is_refused = isinstance(event.body, Call) and event.body.outcome.status in ("refused", "filtered")
        if is_refused and event.role == "narrator" and event.body.attempt == 1:
            self.console.print(SAFETY_NOTICE, style="bold yellow")  # crisis messages often trigger filters

    def on_failure(self, event: Event[Any], error: str) -> None:
        """Report only failures that delay a reply. Those of background roles are counted in the result."""
        if event.role in ("architect", "narrator") and self._is_playing:
            self._prose.discard()
            super().on_failure(event, error)

    def on_message(self, message: object, turn: int) -> None:
        if isinstance(message, Reply):
            self._print_reply(message)
        elif self._prose.is_active:
            self._deferred.append((message, turn))
        elif not (isinstance(message, Said) and self._is_playing and self._reader.is_terminal):
            self.print_message(message, turn)
            if isinstance(message, ArtifactMade):
                self._artifact_count += 1
                print_note(f"To open it: fabula show {self.episode} --artifact {self._artifact_count} > artifact.html")
                print_note("")

    def _print_reply(self, reply: Reply) -> None:
        self._prose.finish("\n\n".join([reply.narration, *(f"{line.speaker}: {line.text}" for line in reply.lines)]))
        choices = [entry for entry in build_entries(reply, reply.turn) if entry.kind == "choices"]
        views.print_entries(choices, self.console)
        if reply.user_signal == "danger":
            self.console.print(SAFETY_NOTICE, style="bold yellow", end="\n\n")
        deferred, self._deferred = self._deferred, []
        for message, turn in deferred:
            self.on_message(message, turn)

    async def _run_intake(self, story: Story) -> None:
        intake = await self._await_interruptibly(story.intake())
        if not isinstance(intake, Intake):
            return
        answers = [await self._prompt_input(f"{question} (Enter skips this.)") for question in intake.questions]
        keyword_question = f"Would you like any of these in the story, or anything else? {', '.join(intake.keywords)}"
        keywords = re.split(r"[,，、;]", await self._prompt_input(keyword_question)) if intake.keywords else []
        await story.answer_intake(answers, [word for word in keywords if word.strip()])

    async def _run_turns(self, story: Story) -> None:
        step: Awaitable[object] | None = story.reply()
        while True:
            try:
                if step:
                    await self._await_interruptibly(step)
            except ActFailed as failure:
                self._prose.discard()
                print_note(f"{failure}. Press Enter to try again, or put it another way.")
            except Halt:
                raise
            except BadInput as error:
                print_note(str(error))
            if story.ended:
                return
            step = self._dispatch_input(story, await self._prompt_input(""))

    def _dispatch_input(self, story: Story, line: str) -> Awaitable[object] | None:
        command, _, argument = line.partition(" ")
        match command.lower():
            case "":
                return story.reply()
            case "/end":
                return story.say(argument or "I would like the story to end here.", finish=True)
            case "/use":
                return story.use_artifact(argument)
            case unknown if unknown.startswith("/"):
                print_note(HELP)
                return None
        return story.say(line)

    async def _prompt_input(self, question: str) -> str:
        if question:
            self.console.print(format_line(question))
        line = await self._reader.read_line("> ")
        if line is None or line.lower() in _STOP_COMMANDS:
            raise _StopRequested(_STOP_COMMANDS[(line or PAUSE).lower()])
        if self._reader.is_terminal:
            self.console.print()
        return line

    async def _await_interruptibly(self, step: Awaitable[object]) -> object:
        step_task = asyncio.ensure_future(step)
        stop_task = asyncio.ensure_future(self._reader.wait_for_command(_STOP_COMMANDS))
        try:
            await asyncio.wait([step_task, stop_task], return_when=asyncio.FIRST_COMPLETED)
        finally:
            step_task.cancel()
            stop_task.cancel()
            await asyncio.gather(step_task, stop_task, return_exceptions=True)
        if not stop_task.cancelled():
            raise _StopRequested(_STOP_COMMANDS[stop_task.result()])
        return step_task.result()
