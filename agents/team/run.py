"""One run of an agent or team on a task. It advances only while an act resolves its pending requests."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from typing import Self

from autogen_agentchat.base import TaskResult

from fabula.agents.models.schema import Schema
from fabula.agents.team.branches import current_branches
from fabula.agents.team.conversation import Conversation
from fabula.agents.team.instrumentation import InstrumentedTeam, Instrumenter
from fabula.agents.team.messages import TeamTask
from fabula.agents.team.nesting import running_tool
from fabula.agents.team.request_queue import Boundary, RequestQueue
from fabula.agents.team.requests import PendingCall
from fabula.agents.tools.runner import ToolRunner
from fabula.bus.log.events import Outcome
from fabula.bus.runtime.context import Context
from fabula.bus.tool_guard import ToolGuard, current_guard

_SHUTDOWN_TIMEOUT_S = 2

# AutoGen logs a traceback for any exception in an agent. Ours are in the episode's log, or are RunClosed.
is_driven: ContextVar[bool] = ContextVar("is_driven", default=False)
logging.getLogger("autogen_core").addFilter(lambda record: record.levelno < logging.ERROR or not is_driven.get())


class TeamRun:
    """With `role_schema`, the team answers one prompt of a built-in role. Otherwise it is the episode's whole cast."""

    def __init__(
        self,
        instrumenter: Instrumenter,
        team: InstrumentedTeam,
        task: TeamTask,
        guard: ToolGuard,
        role_schema: Schema | None,
    ) -> None:
        self.guard = guard  # for the external functions that an agent's own code calls
        self.queue, self.tools = RequestQueue(), ToolRunner()
        self.is_current, self._team = team.run_state.is_current, team
        team.run_state.submit, team.run_state.role_schema = self._submit, role_schema
        self._conversation = Conversation(team, self.queue, has_people=role_schema is None)
        self._off_turns = {
            role: min(change.settings.off) for role, change in instrumenter.members.items() if change.settings.off
        }
        self.enter_turn(1)
        self._task = asyncio.create_task(self._run(task))

    @classmethod
    async def start(
        cls, instrumenter: Instrumenter, task: TeamTask, context: Context, role_schema: Schema | None = None
    ) -> Self:
        guard = ToolGuard(context.tool_policy, is_repeating=context.tool_mode != "live")
        guard.follows_interruption = bool((outer := current_guard.get()) and outer.follows_interruption)
        return cls(instrumenter, await instrumenter.take_team(), task, guard, role_schema)

    def enter_turn(self, turn: int) -> None:
        """Switch off the agents that are off in `turn`. Call this before its speaker is selected."""
        for role in [role for role, off_turn in self._off_turns.items() if off_turn <= turn]:
            del self._off_turns[role]
            self._conversation.switch_off(role)

    async def advance(self, resolve: Callable[[PendingCall], Awaitable[Outcome]]) -> Boundary:
        """Answer each call with `resolve`, concurrently, until the team reaches a boundary. That stays in the queue.

        If a call fails, the others finish first, so that no side effect is interrupted and no answer is lost.
        """
        tasks: set[asyncio.Task[None]] = set()

        async def answer(call: PendingCall, outcome: Awaitable[Outcome]) -> None:
            try:
                result = await outcome
                if not call.answer.done():
                    call.answer.set_result(result)
            except Exception as error:
                self.queue.put(error)

        try:
            try:
                while isinstance(request := await self.queue.peek(), PendingCall):
                    await self.queue.pop()
                    tasks.add(task := asyncio.create_task(answer(request, resolve(request)), eager_start=True))
                    if not self.is_current:
                        await task
            except Exception:
                await asyncio.gather(*tasks)
                raise
            await asyncio.gather(*(task for task in tasks if not task.done()))
            await self.queue.peek()  # raises the error of a call that outlasted the message
            self.guard.raise_refusal()
            return request
        except asyncio.CancelledError:
            if unfinished := [task for task in tasks if task.cancel()]:
                await asyncio.wait(unfinished)
            raise

    async def close(self) -> None:
        self.queue.close()
        await asyncio.wait([self._task], timeout=_SHUTDOWN_TIMEOUT_S)
        self._task.cancel()
        await self._team.close()

    async def _run(self, task: TeamTask) -> None:
        is_driven.set(True)
        current_guard.set(self.guard)
        running_tool.set(None)  # in case this episode was started by a tool of another
        current_branches.set(())
        result: TaskResult | Exception = RuntimeError("the team was cancelled")
        try:
            result = await self._conversation.run(task)
        except Exception as error:
            result = error
        finally:
            self.queue.put(self.guard.refusal or result)

    async def _submit(self, call: PendingCall) -> Outcome:
        tool = running_tool.get()
        return await (tool.submit(call) if tool else self.queue.ask(call))
