"""The terminal interface of a team that asks a person."""

import sys
from contextlib import AbstractAsyncContextManager

from fabula.agents.team.messages import PersonSaid
from fabula.bus.errors import BadInput, Halt
from fabula.cli.keyboard import LineReader
from fabula.cli.terminal import format_line, print_note
from fabula.cli.watcher import EpisodePrinter
from fabula.engine.results import Result
from fabula.engine.team_session import TeamSession, validate_answer

_HELP = "The team is waiting for you. Type your answer, /pause to answer later, or /leave to end the conversation."
_PAUSE_COMMANDS = ("/pause", "/quit", "/exit")
_LEAVE_COMMANDS = ("/leave", "/end")


def can_prompt(*, json: bool) -> bool:
    return not json and sys.stdin.isatty()


class TeamTerminal(EpisodePrinter):
    def __init__(self) -> None:
        super().__init__(json=False)
        self._reader = LineReader()
        self._typed_text: str | None = None

    async def play(self, session_manager: AbstractAsyncContextManager[TeamSession]) -> Result:
        """Prompt for each answer until the team ends or the person stops."""
        async with session_manager as session:
            try:
                reply = await session.reply()
                if reply.awaiting:
                    print_note(_HELP)
                while reply.awaiting and (line := await self._prompt_answer(reply.awaiting)):
                    if line.lower() in _LEAVE_COMMANDS:
                        await session.leave()
                        break
                    self._typed_text = line
                    reply = await session.say(line)
            except Halt as halt:  # `result.reason` has the cause
                if isinstance(halt, BadInput):
                    raise BadInput(f"{halt} (episode {session.episode} is kept, and can be resumed)") from None
        return session.result

    def on_message(self, message: object, turn: int) -> None:
        if isinstance(message, PersonSaid) and message.text == self._typed_text:
            self._typed_text = None
            self.console.print()
        else:
            self.print_message(message, turn)

    async def _prompt_answer(self, source: str) -> str | None:
        """Return a valid answer, or None if the person pauses."""
        while True:
            line = await self._reader.read_line(f"{format_line(source)}> ")
            if line is None or line.lower() in _PAUSE_COMMANDS:
                return None
            try:
                return validate_answer(line)
            except BadInput as error:
                print_note(str(error) if line else _HELP)
