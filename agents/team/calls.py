"""Answers the calls of a running team: as recorded calls of an act, or from the steps of a logged message."""

from collections import Counter, defaultdict, deque
from collections.abc import Awaitable, Callable, Iterable
from contextlib import AbstractAsyncContextManager, nullcontext
from functools import partial
from typing import Any

import msgspec
from msgspec.structs import replace

from fabula.agents.models.model import require_ok
from fabula.agents.team.messages import CallResult
from fabula.agents.team.nesting import NESTED_FAILURE, RunningTool
from fabula.agents.team.requests import PendingCall, PendingModelCall, PendingToolCall
from fabula.agents.team.run import TeamRun, is_driven
from fabula.agents.tools.records import IS_ERROR
from fabula.agents.tools.runner import Invocation, is_interrupted
from fabula.bus.errors import Blocked
from fabula.bus.log.events import IS_UNSHARED, Outcome
from fabula.bus.runtime.call_backend import IS_INTERRUPTED
from fabula.bus.runtime.context import CallFailed, Context, Gate

_NESTED_STEPS = "nested_steps"  # the key in a tool's `Outcome.more` of the calls that it made through the role's client
_ORIGIN = "origin"  # the key there of the name of the code that the tool came from
Resolve = Callable[[PendingCall], Awaitable[Outcome]]


class HistoryMismatch(Blocked):
    """The team's code does not repeat the conversation in the log, so it cannot be restored."""

    code = "history_mismatch"


class LiveCalls:
    """Makes the calls of one act. With `names_members`, each is logged with the agent that made it."""

    def __init__(self, run: TeamRun, context: Context, *, names_members: bool) -> None:
        self._run, self._context, self._names_members = run, context, names_members
        self._counts = Counter[str]()
        self._steps: dict[tuple[str, int], CallResult] = {}

    def list_steps(self) -> list[CallResult]:
        """Return the results in an order that does not depend on timing."""
        return [self._steps[key] for key in (sorted(self._steps) if self._run.is_current else self._steps)]

    async def resolve(self, call: PendingCall) -> Outcome:
        """Raise CallFailed once the retries are exhausted."""
        self._counts[call.purpose] += 1
        occurrence = self._counts[call.purpose]
        member = call.member if self._names_members else ""
        options = {"member": member, "occurrence": occurrence} if member else {}
        is_new = False

        def mark_new() -> None:
            nonlocal is_new
            is_new = True
            for progress, name in call.branches:
                progress.mark_caught_up(name)

        def enter_gate(gate: Gate | None, is_live: bool) -> AbstractAsyncContextManager[Any]:
            mark_new()
            return gate(is_live) if gate else nullcontext()

        async def wait_to_run(has_effect: bool) -> None:
            mark_new()
            for progress, _ in call.branches if has_effect else ():
                await progress.wait_for_all()

        async def run_attempt(attempt: int, _previous: CallFailed | None) -> Outcome:
            if isinstance(call, PendingModelCall):
                outcome = await self._context.call(
                    call.purpose,
                    call.request,
                    call.send,
                    attempt=attempt,
                    gate=partial(enter_gate, call.gate),
                    scope=call.scope,
                    estimate=call.estimate,
                    reuse=call.reuse,
                    **options,  # type: ignore[arg-type]
                )
                require_ok(outcome)
                return outcome
            invocation = _build_invocation(call, self._run, self._context, self._names_members)
            invocation = invocation._replace(wait_to_run=wait_to_run)
            outcome = await self._run.tools.call(self._context, call.purpose, invocation, attempt=attempt, **options)
            if outcome.more.get(NESTED_FAILURE):
                raise CallFailed(outcome.detail, outcome)
            return outcome

        outcome = await self._context.run_with_retries(run_attempt, member)
        for progress, _ in call.branches:
            progress.has_recorded_calls |= not is_new
        # A step has no status, so its `more` must tell how a tool ended.
        flags = (
            {IS_ERROR: outcome.status != "ok", IS_INTERRUPTED: is_interrupted(outcome)} if self._run.is_current else {}
        )
        more = outcome.more | {name: True for name, is_set in flags.items() if is_set}
        self._steps[call.purpose, occurrence] = CallResult(call.purpose, outcome.text or outcome.detail, more)
        return outcome


class LoggedCalls:
    """Answers calls from `steps`, whose texts must not be None."""

    def __init__(self, run: TeamRun, context: Context, steps: Iterable[CallResult]) -> None:
        self._run, self._context = run, context
        self._steps: dict[str, deque[CallResult]] = defaultdict(deque)
        for step in steps:
            self._steps[step.purpose].append(step)

    async def resolve(self, call: PendingCall) -> Outcome:
        if not self._steps[call.purpose]:
            raise HistoryMismatch(f"the team now makes a call ({call.purpose}) that is not in its log")
        step = self._steps[call.purpose].popleft()
        outcome = Outcome("ok", step.text or "", more=step.more)
        if isinstance(call, PendingToolCall):
            invocation = _build_invocation(call, self._run, self._context, False)
            is_replaced = step.more.get(_ORIGIN, call.origin) != call.origin
            await self._run.tools.restore(self._context, invocation, outcome, is_replaced=is_replaced)
        return outcome

    def check_tools_were_called(self) -> None:
        """A replacement may answer without a model, but a tool call that is skipped could leave state missing."""
        if purpose := next((purpose for purpose, steps in self._steps.items() if steps and "." in purpose), None):
            raise HistoryMismatch(f"the team no longer makes the call {purpose} that is in its log")


def _build_invocation(call: PendingToolCall, run: TeamRun, context: Context, names_members: bool) -> Invocation:
    async def execute(use_stub: bool, recorded: Outcome | None) -> Outcome:
        nested: LiveCalls | LoggedCalls = LiveCalls(run, context, names_members=names_members)
        if recorded:
            steps = msgspec.convert(recorded.more.get(_NESTED_STEPS, []), list[CallResult])
            nested = LoggedCalls(run, context, steps)
        with is_driven.set(True):
            outcome = await RunningTool(call, nested.resolve).run(partial(call.execute, use_stub))
        if call.origin and call.tool.version:
            outcome = replace(outcome, more=outcome.more | {_ORIGIN: call.origin})
        if isinstance(nested, LiveCalls) and (steps := nested.list_steps()):  # the result depends on the role's model
            return replace(outcome, more=outcome.more | {_NESTED_STEPS: msgspec.to_builtins(steps), IS_UNSHARED: True})
        return outcome

    return Invocation(call.tool, call.arguments, execute, call.target_prefix)
