"""The terminal interface of an interactive life episode."""

from contextlib import AbstractAsyncContextManager, suppress

from fabula.agents.life.messages import AgentReply, UserReply
from fabula.bus.errors import ActFailed
from fabula.cli.keyboard import LineReader
from fabula.cli.terminal import print_note
from fabula.cli.watcher import EpisodePrinter
from fabula.engine.player_session import PlayerSession
from fabula.engine.results import Result


class LifeTerminal(EpisodePrinter):
    success_statuses = ("completed", "paused")

    def __init__(self, *, json: bool) -> None:
        super().__init__(json=json)
        self._reader = LineReader()

    async def play(self, session_manager: AbstractAsyncContextManager[PlayerSession[AgentReply]]) -> Result:
        async with session_manager as session:
            print_note("Answer in your own words. Say yes to accept a plan, /pause to stop for now, or /leave.")
            with suppress(ActFailed):  # `result.reason` has the cause
                await session.reply()
                while not session.ended and (line := await self._reader.read_line("> ")) not in (None, "/pause"):
                    if line:
                        await (session.leave() if line.lower() in ("/leave", "/end") else session.say(line))
        return session.result

    def on_message(self, message: object, turn: int) -> None:
        if not (isinstance(message, UserReply) and self._reader.is_terminal):
            self.print_message(message, turn)
