"""The calls that a tool makes through the role's model client while it runs.

They are recorded under the purpose `TOOL/CLIENT`, with the same retries and budgets. The tool's result is still one
record, which replay and forks use as a whole.
"""

import asyncio
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from dataclasses import replace

from fabula.agents.members import TEAM
from fabula.agents.team.requests import PendingCall, RunClosed
from fabula.bus.errors import Halt
from fabula.bus.log.events import Outcome
from fabula.bus.runtime.context import NESTED_SEPARATOR, CallFailed

NESTED_FAILURE = "nested_failure"  # the key in `Outcome.more` that marks a tool whose nested model call failed
_SHUTDOWN_TIMEOUT_S = 2

running_tool: ContextVar[RunningTool | None] = ContextVar("running_tool", default=None)


class RunningTool:
    """One execution of the tool call `call`. `execute_call` makes a recorded call in the same act."""

    def __init__(self, call: PendingCall, execute_call: Callable[[PendingCall], Awaitable[Outcome]]) -> None:
        self._call, self._execute_call = call, execute_call
        self._tasks: set[asyncio.Future[Outcome]] = set()
        self._error: CallFailed | Halt | None = None
        self._is_closed = False

    async def run(self, execute: Callable[[], Awaitable[Outcome]]) -> Outcome:
        """Run the tool. AutoGen turns an exception into a tool's result, so a nested failure is reported here."""

        async def run_tool() -> Outcome:
            running_tool.set(self)
            return await execute()

        self._tasks.add(tool_task := asyncio.create_task(run_tool()))
        try:
            await asyncio.wait([tool_task])
        except asyncio.CancelledError:
            await self._close()
            raise self._get_interruption(tool_task) from None
        await self._close()
        if isinstance(self._error, Halt):
            raise self._error
        if self._error:
            return Outcome("rejected", detail=str(self._error), more={NESTED_FAILURE: True})
        return tool_task.result()

    async def submit(self, call: PendingCall) -> Outcome:
        """Make a call from inside the tool. Raise RunClosed once one has failed or the tool is cancelled."""
        if self._is_closed or self._error:
            raise RunClosed
        member = self._call.member if call.member == TEAM else call.member
        nested_call = replace(call, purpose=f"{self._call.purpose}{NESTED_SEPARATOR}{call.purpose}", member=member)
        self._tasks.add(task := asyncio.ensure_future(self._execute_call(nested_call)))
        await asyncio.wait([task])
        if task.cancelled():
            raise RunClosed
        if isinstance(error := task.exception(), CallFailed | Halt):
            self._error = self._error or error
            raise RunClosed
        return task.result()

    async def _close(self) -> None:
        self._is_closed = True
        if pending := [task for task in self._tasks if task.cancel()]:
            await asyncio.wait(pending, timeout=_SHUTDOWN_TIMEOUT_S)

    def _get_interruption(self, tool_task: asyncio.Future[Outcome]) -> asyncio.CancelledError:
        """Return the tool's own cancellation if it has one, since that holds what the tool had used."""
        if tool_task.cancelled():
            try:
                tool_task.result()
            except asyncio.CancelledError as cancellation:
                return cancellation
        return asyncio.CancelledError()
