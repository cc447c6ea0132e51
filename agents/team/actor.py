"""The actor that runs the user's team as a whole cast."""

import asyncio
from collections.abc import Iterator, Sequence

from autogen_agentchat.base import TaskResult
from msgspec import Struct
from msgspec.structs import replace

from fabula.agents.members import get_member_role
from fabula.agents.team.calls import HistoryMismatch, LiveCalls, LoggedCalls
from fabula.agents.team.conversation import release_messages
from fabula.agents.team.instrumentation import Instrumenter
from fabula.agents.team.messages import (
    AgentSpoke,
    CallResult,
    InputRequested,
    PersonSaid,
    TeamFinished,
    TeamTask,
    TurnOpened,
)
from fabula.agents.team.requests import PendingInput, PendingMessage
from fabula.agents.team.run import TeamRun
from fabula.bus.log.codec import MAX_MESSAGE_BYTES, encode
from fabula.bus.log.events import Message, Outcome
from fabula.bus.log.requests import Request
from fabula.bus.runtime.actor import Actor
from fabula.bus.runtime.context import CallFailed, CallInterrupted, Context

LoggedMessage = AgentSpoke | InputRequested | PersonSaid


class TeamState(Struct, frozen=True):
    task: str = ""
    spoken: tuple[LoggedMessage, ...] = ()
    task_messages: tuple[dict[str, object], ...] = ()


class TeamActor(Actor[TeamState]):
    """Each turn runs the team until it has produced a message, or needs a person's input.

    AutoGen does not save termination conditions with a team's state, so a team is restored by rerunning its task on the
    logged call results. The run is cached between turns only to avoid doing that in every turn.
    """

    initial = TeamState()
    commit_delay_s = 0.01  # a call's result, the message and the next turn then take one write
    acts_on = (TeamTask, TurnOpened, AgentSpoke, InputRequested, PersonSaid)
    sends = (TurnOpened, AgentSpoke, InputRequested, PersonSaid, TeamFinished)

    def __init__(self, instrumenter: Instrumenter, turns: int, *, is_offline: bool) -> None:
        self._instrumenter, self._turns, self._is_offline = instrumenter, turns, is_offline
        self._cached: tuple[TeamState, TeamRun] | None = None

    def remember(self, state: TeamState, message: Message) -> TeamState:
        if isinstance(message, TeamTask):
            return TeamState(message.text, (), message.messages)
        return replace(state, spoken=(*state.spoken, message)) if isinstance(message, LoggedMessage) else state

    async def act(self, state: TeamState, message: Message, context: Context) -> Sequence[Message]:
        if isinstance(message, AgentSpoke) and message.remaining:
            return []
        run = await self.restore_run(state, context)
        try:
            if isinstance(message, InputRequested):
                outputs = await self._ask_input_function(run, context)
            elif isinstance(message, TurnOpened):
                outputs = await self._run_turn(run, context)
            else:
                outputs = [await self._open_turn(run, context)]
        except BaseException:
            await run.close()
            raise
        delivered = (output for output in outputs if isinstance(output, AgentSpoke | InputRequested))
        self._cached = (replace(state, spoken=(*state.spoken, *delivered)), run)
        return outputs

    def fallback(self, state: TeamState, message: Message) -> None:
        """A team has no fallback."""

    async def close(self) -> None:
        if cached := self._cached:
            self._cached = None
            await cached[1].close()

    async def restore_run(self, state: TeamState, context: Context) -> TeamRun:
        """Return a run that has reached the end of `state`. Raise HistoryMismatch if the team's code cannot."""
        count = len(self._cached[0].spoken) if self._cached else 0
        if self._cached and self._cached[0] == replace(state, spoken=state.spoken[:count]):
            (_, run), self._cached = self._cached, None
        else:
            await self.close()
            run, count = await TeamRun.start(self._instrumenter, TeamTask(state.task, state.task_messages), context), 0
        try:
            run.guard.is_repeating |= count < len(state.spoken)
            for index, turn, messages in _group_by_turn(state.spoken) if count < len(state.spoken) else ():
                if index >= count:
                    await _replay_messages(run, context, turn, messages)
            run.guard.is_repeating = context.tool_mode != "live"  # before the agent that was just released goes on
        except BaseException:
            await run.close()
            raise
        return run

    async def _open_turn(self, run: TeamRun, context: Context) -> Message:
        if isinstance(request := await run.queue.peek(), TaskResult):
            return TeamFinished(request.stop_reason or "finished")
        if context.turn >= self._turns:
            return TeamFinished(f"the limit of {self._turns} turns")
        return InputRequested(request.source, context.turn) if isinstance(request, PendingInput) else TurnOpened()

    async def _run_turn(self, run: TeamRun, context: Context) -> list[Message]:
        calls = LiveCalls(run, context, names_members=True)
        boundary, steps = await run.advance(calls.resolve), calls.list_steps()
        if isinstance(boundary, TaskResult):
            return [TeamFinished(boundary.stop_reason or "finished")]
        _check_size(steps)
        if isinstance(boundary, PendingInput):
            return [InputRequested(boundary.source, context.turn, tuple(steps))]
        await run.queue.pop()
        release_messages(boundary)
        steps_by_source = {pending.source: list[CallResult]() for pending in boundary}
        for step in steps:
            steps_by_source.get(step.purpose.partition(".")[0], steps_by_source[boundary[0].source]).append(step)
        return [
            AgentSpoke(
                pending.source,
                pending.text,
                _link_text(steps_by_source[pending.source], pending, run.is_current),
                self._is_offline,
                remaining=len(boundary) - number,
                member="" if pending.member == get_member_role(pending.source) else pending.member,
            )
            for number, pending in enumerate(boundary, 1)
        ]

    async def _ask_input_function(self, run: TeamRun, context: Context) -> list[Message]:
        """Ask through the proxy's own function, except in a fork. With no answer, the episode waits for one."""
        request = await run.queue.peek()
        if not (isinstance(request, PendingInput) and (ask := request.ask)) or context.tool_policy.is_counterfactual:
            return []

        async def send(_key: str) -> Outcome:
            try:
                return Outcome("ok", await ask())
            except asyncio.CancelledError:  # by default, an interrupted call counts as a model request
                raise CallInterrupted(Outcome("cancelled")) from None

        outcome = await context.call(
            "input", Request("the person"), send, reuse="never", member=get_member_role(request.source)
        )
        return [PersonSaid(request.source, outcome.text)] if outcome.status == "ok" else []


def _check_size(steps: Sequence[CallResult]) -> None:
    """A message holds the results of its turn."""
    if len(encode(steps)) > MAX_MESSAGE_BYTES:
        largest = max(steps, key=lambda step: len(step.text or ""))
        raise CallFailed(
            f"the results of one turn exceed {MAX_MESSAGE_BYTES:,} bytes, and {largest.purpose} returned "
            f"{len(largest.text or ''):,} characters; make it return less",
            Outcome("rejected"),
        )


def _link_text(steps: list[CallResult], message: PendingMessage, is_current: bool) -> tuple[CallResult, ...]:
    """Make the step that produced `message` refer to its text, so that an edit also reaches the agent's own context."""
    indexes = [len(steps) - 1] if steps else []
    if is_current:  # the agent's last model call, or else its tool calls
        indexes = [index for index, step in enumerate(steps) if step.purpose == message.source][-1:]
        indexes += (index for index, step in enumerate(steps) if step.purpose.startswith(f"{message.source}."))
    linked_index = next((index for index in indexes if steps[index].text == message.text), None)
    return tuple(replace(step, text=None) if index == linked_index else step for index, step in enumerate(steps))


def _group_by_turn(spoken: Sequence[LoggedMessage]) -> Iterator[tuple[int, int, Sequence[LoggedMessage]]]:
    """Yield the messages that were logged together, after the index of the first of them and their turn."""
    index = turn = 0
    while index < len(spoken):
        first = spoken[index]
        turn = first.turn if isinstance(first, InputRequested) else turn + 1
        count = first.remaining + 1 if isinstance(first, AgentSpoke) else 1
        yield index, turn, spoken[index : index + count]
        index += count


async def _replay_messages(run: TeamRun, context: Context, turn: int, messages: Sequence[LoggedMessage]) -> None:
    steps = (
        replace(step, text=message.text) if step.text is None and isinstance(message, AgentSpoke) else step
        for message in messages
        if not isinstance(message, PersonSaid)
        for step in message.steps
    )
    calls = LoggedCalls(run, context, steps)
    boundary = await run.advance(calls.resolve)
    requests: Sequence[PendingMessage | PendingInput] = []
    if not isinstance(boundary, TaskResult):
        requests = boundary if isinstance(boundary, list) else [boundary]
    expected = [(message.source, isinstance(message, AgentSpoke)) for message in messages]
    if expected != [(request.source, isinstance(request, PendingMessage)) for request in requests]:
        raise HistoryMismatch(f"the team no longer lets {messages[0].source} speak in turn {turn}, as its log has")
    calls.check_tools_were_called()
    for message, request in zip(messages, requests, strict=True):
        if not isinstance(message, InputRequested):
            run.enter_turn(turn + 1)
            request.answer.set_result(message.text)
    if not isinstance(messages[0], InputRequested):
        await run.queue.pop()
