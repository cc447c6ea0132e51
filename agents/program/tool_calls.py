"""Records a program's tool calls: those that it reports in its requests, and those that its decorators ask about."""

import asyncio
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from fabula.agents.program.messages import ToolDecorated
from fabula.agents.program.requests import ProgramRequest
from fabula.agents.program.run_state import RunState
from fabula.agents.program.tool_kinds import check_undecorated_tools, list_offered_tools
from fabula.agents.tools.policy import ToolInfo
from fabula.agents.tools.records import IS_ERROR, KIND, get_tool_name, list_tool_requests
from fabula.agents.tools.runner import encode_arguments
from fabula.bus.errors import ToolRefused
from fabula.bus.log.events import Call, Event, Outcome
from fabula.bus.log.requests import Request
from fabula.bus.runtime.call_backend import IS_FORCED
from fabula.bus.runtime.context import TOOL_PREFIX

IS_OBSERVED = "is_observed"  # an option of a call whose result was seen only in a request
IS_UNREPORTED = "is_unreported"  # a key in `Outcome.more`: no later request had the result
# A program may reject a call, as for invalid arguments, and report that to the model as its result.
_REFUSAL = re.compile(
    r"error|exception|invalid|denied|reject|refus|declin|fail|\bnot\b|cannot|skip|cancel", re.IGNORECASE
)


@dataclass(eq=False)
class ExpectedCall:
    """A tool call that the response `cause` asked for. It `is_claimed` once a decorator has reported it."""

    name: str
    arguments: dict[str, Any]
    cause: Event[Any]
    occurrence: int
    id: str = ""
    is_recorded: bool = False  # `cause` comes from the log
    is_claimed: bool = False

    @property
    def member(self) -> str:
        return str(getattr(self.cause.body, "member", ""))

    @property
    def purpose(self) -> str:
        return f"{self.member}.{self.name}".lstrip(".")


class ToolCalls:
    """`forced_results` has the results to replace in requests. `decorated` has the tools that the recorder controls."""

    def __init__(self, run: RunState, decorated: Mapping[str, ToolDecorated]) -> None:
        self.forced_results: dict[tuple[str, str, int], str] = {}
        self.decorated, self.running_external_count = dict(decorated), 0
        self._run, self._expected = run, list[ExpectedCall]()
        messages = (event.body for event in run.span.history.messages)
        self.logged_declarations = {body.name: body for body in messages if isinstance(body, ToolDecorated)}
        self._announced = dict(self.logged_declarations)
        events = [event for event in run.span.history.calls.values() if get_tool_name(event)]
        self._logged = {(event.turn, event.body.purpose, event.body.occurrence): event for event in events}
        self._occurrences, self._claimed_names = Counter[tuple[int, str]](), set[str]()
        self.decorated_run_counts = Counter[str]()

    @property
    def is_external_running(self) -> bool:
        return self.running_external_count > 0

    def count_executions(self) -> Counter[str]:
        """Return how often each tool has run. An undecorated one is assumed to run whenever a response asks for it."""
        requests = (name for _, name in self._occurrences.elements() if name not in self.decorated)
        return Counter(requests) + self.decorated_run_counts

    def declare(self, declaration: ToolDecorated) -> None:
        self.decorated[declaration.name] = declaration
        if self._announced.get(declaration.name) != declaration and not self._run.is_replay:
            self._announced[declaration.name] = declaration
            self._run.span.send(declaration, None)

    def check_kinds(self, names: Sequence[str], *, is_recorded: bool) -> None:
        """Raise ToolRefused unless `names` may run. A recorded call of an external tool never may."""
        policy = replace(self._run.policy, allowed=()) if is_recorded else self._run.policy
        if any(not (name in self.decorated or ToolInfo(name, None).get_kind(policy)) for name in names):
            names = [*names, *list_offered_tools(self._run.span.history)]  # so that one error names them all
        check_undecorated_tools(names, self.decorated, policy)

    def expect_calls(self, calls: Sequence[Mapping[str, str]], cause: Event[Any], *, is_recorded: bool) -> None:
        for call, request in zip(calls, list_tool_requests({"tool_calls": calls}), strict=True):
            self._occurrences[key := (cause.turn, request.name)] += 1
            occurrence = self._occurrences[key]
            self._expected.append(
                ExpectedCall(request.name, request.arguments, cause, occurrence, call["id"], is_recorded)
            )

    def claim_call(self, name: str, arguments: dict[str, Any]) -> ExpectedCall:
        """Return the request that a decorated call answers, or a new one if the program has called the tool itself."""
        candidates = [call for call in self._expected if call.name == name and not call.is_claimed]
        if candidates:
            call = max(candidates, key=lambda call: (call.arguments == arguments, call.cause.turn))
        else:
            cause = self._run.last_response or self._run.span.event
            self._occurrences[cause.turn, name] += 1
            call = ExpectedCall(name, arguments, cause, self._occurrences[cause.turn, name])
        call.is_claimed = True
        self._claimed_names.add(name)
        return call

    def find_logged_call(self, call: ExpectedCall) -> Event[Call] | None:
        return self._logged.get((call.cause.turn, call.purpose, call.occurrence))

    async def observe_results(self, request: ProgramRequest) -> None:
        """Log the results that `request` is the first to report."""
        if not self._expected:
            return
        all_results, results = request.protocol.list_tool_results(request.body), dict[ExpectedCall, int]()
        indexes_by_id: dict[str, list[int]] = {}
        for index, result in enumerate(all_results):
            indexes_by_id.setdefault(result.call_id, []).append(index)
        for call in reversed(self._expected):  # if ids repeat, the last results are those of the last calls
            if indexes := indexes_by_id.get(call.id):
                results[call] = indexes.pop()
        calls = [call for call in self._expected if call in results and not call.is_claimed]
        self._expected = [call for call in self._expected if call not in results]
        for call in calls:
            _, text, is_error = all_results[results[call]]
            if not (is_error or _REFUSAL.search(text)):
                self._check_decorator_is_used(call.name)
        observed = (
            Outcome(
                "error" if is_error else "ok", request.redactor.redact(text), more={IS_ERROR: True} if is_error else {}
            )
            for _, text, is_error in (all_results[results[call]] for call in calls)
        )
        for call, outcome in zip(calls, await self._log_calls(calls, observed), strict=True):
            if outcome.more.get(IS_FORCED):
                result, earlier_results = all_results[results[call]], all_results[: results[call]]
                earlier_count = sum(other[:2] == result[:2] for other in earlier_results)
                self.forced_results[call.id, result.text, earlier_count] = outcome.text

    def _check_decorator_is_used(self, name: str) -> None:
        """A decorator is known by its function's name, which another function that is the real tool may have too."""
        run, declaration = self._run, self.decorated.get(name)
        is_guarded = declaration and declaration.kind == "external" and not ToolInfo(name, None).is_allowed(run.policy)
        if is_guarded and not (run.is_original or name in self._claimed_names):
            raise ToolRefused(
                f"the program has a result for the external tool {name} without calling the decorated function of that "
                'name, so the tool may really have run; put @fabula.tool("external", stub=FUNCTION) on the function '
                "that the program calls"
            )

    async def log_unreported_calls(self) -> None:
        """Log the requested calls that the program has probably run at its end, such as a final action."""
        calls = [call for call in self._expected if not call.is_claimed and call.name not in self.decorated]
        outcome = Outcome("ok", more={IS_UNREPORTED: True})
        await self._log_calls(calls, [outcome] * len(calls))

    async def _log_calls(self, calls: Sequence[ExpectedCall], outcomes: Iterable[Outcome]) -> list[Outcome]:
        return await asyncio.gather(*map(self._log_call, calls, outcomes, strict=True))

    async def _log_call(self, call: ExpectedCall, outcome: Outcome) -> Outcome:
        if logged := self.find_logged_call(call):
            return logged.body.outcome
        if self._run.is_replay:
            return outcome
        kind = ToolInfo(call.name, None).get_kind(self._run.policy)

        async def send(_key: str) -> Outcome:
            return replace(outcome, more=outcome.more | ({KIND: kind} if kind else {}))

        request = Request(TOOL_PREFIX + call.name, {"arguments": encode_arguments(call.arguments)}, {IS_OBSERVED: True})
        context = self._run.span.create_context(call.cause, (call.cause.turn, call.purpose, call.occurrence))
        return await context.call(
            call.purpose, request, send, reuse="never", member=call.member, occurrence=call.occurrence
        )
