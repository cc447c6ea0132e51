"""Tells each call of a decorated tool whether to run, to run its stub, or to return a recorded result."""

import asyncio
import json
import re
from collections import Counter
from itertools import count, takewhile
from typing import Any

from fabula.agents.program.endpoint import ToolChannel
from fabula.agents.program.messages import ToolDecorated
from fabula.agents.program.process import MAX_OUTPUT_BYTES
from fabula.agents.program.run_state import EndOfLog, RunState
from fabula.agents.program.tool_calls import IS_OBSERVED, IS_UNREPORTED, ExpectedCall, ToolCalls
from fabula.agents.tools.declaration import Declaration, parse_kind
from fabula.agents.tools.policy import ToolInfo
from fabula.agents.tools.recorder_link import Line, ProgramStopped
from fabula.agents.tools.records import IS_ERROR, IS_JSON, get_tool_name
from fabula.agents.tools.runner import Invocation, ToolRunner, encode_arguments, is_interrupted
from fabula.bus.errors import ActFailed, Mismatch, ToolRefused
from fabula.bus.log.events import IS_UNSHARED, Call, CallStarted, Event, Outcome, ToolsDeclared
from fabula.bus.log.history import History
from fabula.bus.log.requests import Request
from fabula.bus.runtime.call_backend import IS_FORCED, IS_INTERRUPTED
from fabula.bus.runtime.context import TOOL_PREFIX, CallInterrupted, Context
from fabula.bus.tool_guard import ALL_TOOLS
from fabula.replay.difference import Difference

# Keys in `Outcome.more`. TURNS is the range of the turns that opened while the tool ran, which may be its own calls.
EXCEPTION, IS_INEXACT, HAS_INNER_CALLS, TURNS = "exception", "is_inexact", "has_inner_calls", "turns"
REPLACES = "replaces"  # the keys of the failed calls that a resume has repeated with this one
_SECRET_PARAMETER = re.compile(r"api_?key|secret|password|(?:access|auth|api)_?token|authorization", re.IGNORECASE)
PRINTED = "printed"  # what a command wrote to its standard output while the tool ran


class _Runner(ToolRunner):
    """A program keeps its own state, which it needs in a replay too. Its results may hold generated ids and times."""

    rebuilds_state_in_replay = True

    def __init__(self, run: RunState) -> None:
        super().__init__()
        self.events: dict[int, Event[Call]] = {}  # by the id of their outcome
        self._run = run

    def _compare(self, context: Context, tool: ToolInfo, recorded: Outcome, outcome: Outcome) -> None:
        windows = self._run.recording.get_windows(self.events.get(id(recorded), self._run.span.event))
        added = self._run.ids.align(recorded.text, outcome.text, windows)
        if added is None or recorded.status != outcome.status:
            super()._compare(context, tool, recorded, outcome)
        self._run.ids.current_ids |= added or {}


class DecoratedCalls:
    """`skipped_output` has what the tools printed in the log, for the calls in which they have not run now."""

    def __init__(self, run: RunState, tools: ToolCalls) -> None:
        self.skipped_output, self._open_calls = list[str](), set[_Call]()
        self._run, self._tools, self._runner = run, tools, _Runner(run)
        bodies = (event.body for event in run.span.history.events)
        cancelled = (body for body in bodies if isinstance(body, Call) and body.status == "cancelled")
        self._cancelled_counts = Counter(body.target.removeprefix(TOOL_PREFIX) for body in cancelled)
        self._ids, self._outer_ids = count(1), set[int]()
        self._unused: dict[str, list[Event[Call]]] = {}  # the logged calls that this run has not made yet, by name
        self._newly_allowed = _list_newly_allowed(run.span.history)
        calls = run.span.history.calls
        replaced_keys = {key for event in calls.values() for key in event.body.outcome.more.get(REPLACES, ())}
        for key, event in calls.items():
            if (name := get_tool_name(event)) and name in tools.logged_declarations and key not in replaced_keys:
                self._unused.setdefault(name, []).append(event)

    def find_unused_call(self) -> Event[Call] | None:
        return next((event for events in self._unused.values() for event in events if _is_decorated(event)), None)

    def add_output(self, data: bytes) -> None:
        for call in self._open_calls:
            if call.has_run:
                call.printed += data[: MAX_OUTPUT_BYTES - len(call.printed)]

    async def handle(self, line: Line, channel: ToolChannel) -> None:
        await self._run.wait_if_stopped()
        with self._run.handle_call():
            declaration = ToolDecorated(line["name"], parse_kind(line["kind"], "@fabula.tool"), line["has_stub"])
            self._tools.declare(declaration)
            last_reply: Line = {}
            if "arguments" in line:
                self._open_calls.add(call := _Call(self._run, line, channel, next(self._ids), self._outer_ids))
                try:
                    await self._call(call)
                    last_reply = call.substitute
                finally:
                    self._open_calls.remove(call)
                    self._tools.decorated_run_counts[call.tool.name] += call.has_run
            channel.write(last_reply)
        await self._run.wait_if_stopped()

    async def _call(self, call: _Call) -> None:
        run, name = self._run, call.tool.name
        given = call.line["arguments"]
        run.add_keys(value for key, value in given.items() if isinstance(value, str) and _SECRET_PARAMETER.search(key))
        arguments = json.loads(run.redactor.redact(encode_arguments(given)))
        expected, invocation = self._tools.claim_call(name, arguments), Invocation(call.tool, arguments, call.execute)
        logged = await self._find_logged_call(expected, invocation, call)
        if logged and self._may_retry(call) and self._is_last_failure(logged):
            call.replaced_keys, logged = [logged.body.key], None
        self._tools.running_external_count += (is_external := call.kind == "external")
        try:
            if logged is None:
                outcome = await self._record(expected, invocation, call)
                while outcome.more.get(IS_INTERRUPTED) and self._may_retry(call):
                    call.replaced_keys.append(call.key)
                    outcome = await self._record(expected, invocation, call)
            elif _is_decorated(logged):
                outcome = self._runner.events.setdefault(id(logged.body.outcome), logged).body.outcome
                await self._runner.restore(run.span.context, invocation, outcome)
            else:
                outcome = logged.body.outcome
        finally:
            self._tools.running_external_count -= is_external
        if outcome.status == "timeout" and call.has_run:
            raise ActFailed(f"the tool {name} gave {outcome.detail}; raise `timeout_s=` if it needs longer")
        if not call.has_run:
            await self._supply_result(call, outcome, is_decorated=logged is None or _is_decorated(logged))
        await run.span.wait_until_durable()

    def _may_retry(self, call: _Call) -> bool:
        """An external call that failed may have taken effect, so the resume that repeats it must name it."""
        is_allowed = call.kind != "external" or not self._newly_allowed.isdisjoint((call.tool.name, ALL_TOOLS))
        return self._run.is_original and is_allowed

    def _is_last_failure(self, event: Event[Call]) -> bool:
        """Return True if the call raised and no model call followed, so that it may be what stopped the program."""
        turns = self._run.recording.turns.values()
        return _is_decorated(event) and event.body.status != "ok" and all(turn.opener.at <= event.at for turn in turns)

    async def _record(self, expected: ExpectedCall, invocation: Invocation, call: _Call) -> Outcome:
        run, tool, text = (
            self._run,
            call.tool,
            encode_arguments(call.line["arguments"]).encode(errors="replace").decode(),
        )
        is_external = call.kind == "external"
        may_have_run = expected.is_recorded and tool.name not in self._tools.logged_declarations and run.is_original
        if is_external and may_have_run and not tool.is_allowed(run.policy):
            raise ToolRefused(
                f"{tool.name} had no decorator when the episode was interrupted, and may have run; to run it, resume "
                f"with `allow_side_effects={tool.name}`"
            )
        # An interrupted call is recognized by its key, so that of an external call must survive new ids and times.
        digests = run.digests.compute([text])
        context = run.span.create_context(
            expected.cause, (tool.name, digests.pattern if is_external else digests.identity)
        )
        call.key = context.key
        options = {"member": expected.member, "occurrence": expected.occurrence}
        return await self._runner.call(context, expected.purpose, invocation, **options)

    async def _find_logged_call(
        self, expected: ExpectedCall, invocation: Invocation, call: _Call
    ) -> Event[Call] | None:
        """Return None for a new call. Raise Mismatch if it seems to be a logged call with other arguments."""
        recording, name, text = self._run.recording, call.tool.name, encode_arguments(invocation.arguments)
        if (observed := self._tools.find_logged_call(expected)) and not _is_decorated(observed):
            return observed
        if unused := self._unused.get(name, []):
            paragraphs = await recording.load_paragraphs()
            texts = {event.id: Request.from_call(event.body, paragraphs).texts["arguments"] for event in unused}
            for event in sorted(unused, key=lambda event: (texts[event.id] != text, event is not observed)):
                if (added := self._run.ids.align(texts[event.id], text, recording.get_windows(event))) is not None:
                    self._run.ids.current_ids |= added
                    unused.remove(event)
                    recording.report_progress()
                    return event

        def build_error() -> Mismatch:
            if not unused:
                return Mismatch(f"the program now calls {name}, which the log does not have here", expected.cause.id)
            difference = Difference(f"the call of {name}", texts[unused[0].id], text)
            return Mismatch(difference.describe("in the log", "now"), unused[0].id)

        if self._run.is_replay and recording.exit and self._cancelled_counts[name] > 0:
            self._cancelled_counts[name] -= 1
            with self._run.count_as_idle():
                await call.wait_until_cancelled()
        if self._run.is_replay and recording.exit:
            raise build_error()
        if call.kind == "external" or self._run.is_replay:  # wait for any concurrent calls that the log has
            await recording.wait_for_logged_calls(build_error, lambda: any(map(_is_decorated, unused)))
        if self._run.is_replay:
            raise EndOfLog
        return None

    async def _supply_result(self, call: _Call, outcome: Outcome, *, is_decorated: bool) -> None:
        """Give the program `outcome`. If that cannot stand for a tool with no side effect, let the tool run."""
        more = outcome.more
        is_incomplete = not is_decorated or any(map(more.get, (IS_INEXACT, HAS_INNER_CALLS, TURNS)))
        if call.kind != "external" and is_incomplete and not more.get(IS_FORCED):
            current = await call.execute(False, outcome)
            # The turns may be those of a concurrent branch, so a pure tool still gives its recorded result.
            is_exact = is_decorated and not any(map(more.get, (IS_INEXACT, HAS_INNER_CALLS)))
            if call.kind == "pure" and is_exact and current.text != outcome.text:
                call.substitute = {"action": "return"} | self._build_result(call, outcome, is_decorated=True)
            return
        if PRINTED in more:
            self.skipped_output.append(more[PRINTED])
        if TURNS in more:
            self._run.recording.mark_optional(range(*more[TURNS]))
        await call.request_action("return", self._build_result(call, outcome, is_decorated=is_decorated))

    def _build_result(self, call: _Call, outcome: Outcome, *, is_decorated: bool) -> Line:
        more = outcome.more
        if is_interrupted(outcome):
            hint = f"to run it again, resume with `allow_side_effects={call.tool.name}`"
            result: Line = {"exception": ["builtins", "InterruptedError", [f"{outcome.detail}; {hint}"], {}]}
        elif EXCEPTION in more:
            result = {"exception": more[EXCEPTION]}
        elif more.get(IS_UNREPORTED):
            result = {"text": '""', "is_exact": True}
        else:
            is_literal = bool(more.get(IS_FORCED)) or not is_decorated
            text = self._run.ids.translate(outcome.text)
            result = {"text": text, "is_literal": is_literal, "is_exact": not (is_literal or more.get(IS_INEXACT))}
        return result


class _Call:
    """One call of a decorated tool. `outer_ids` collects the ids of the calls within which another was made."""

    def __init__(self, run: RunState, line: Line, channel: ToolChannel, call_id: int, outer_ids: set[int]) -> None:
        stub = (lambda: None) if line["has_stub"] else None  # only the program has the real one
        self.tool = ToolInfo(line["name"], Declaration(line["kind"], stub), version=line["version"])
        self.line, self.kind, self.has_run = line, self.tool.get_kind(run.policy), False
        self._run, self._channel, self._id, self._outer_ids = run, channel, call_id, outer_ids
        self.printed, self.key, self.replaced_keys = bytearray(), "", list[str]()
        self.substitute: Line = {}  # replaces the result of a tool that has run
        outer_ids.update(filter(None, [line["outer_id"]]))

    async def wait_until_cancelled(self) -> None:
        """Raise ProgramStopped once the program has given up on this call, as it did in the log."""
        await self._channel.read()

    async def request_action(self, action: str, result: Line) -> Line:
        self._channel.write({"id": self._id, "kind": self.kind, "action": action} | result)
        if "refusal" in (report := await self._channel.read()):
            raise ToolRefused(report["refusal"])
        return report

    async def execute(self, use_stub: bool, _recorded: Outcome | None) -> Outcome:
        self.has_run, first_turn = True, self._run.last_turn + 1
        try:
            report = await self.request_action("stub" if use_stub else "run", {})
        except asyncio.CancelledError, ProgramStopped:  # by default, an interrupted call counts as a model request
            raise CallInterrupted(Outcome("cancelled")) from None
        more: dict[str, Any] = {
            IS_ERROR: EXCEPTION in report,
            EXCEPTION: report.get(EXCEPTION),
            IS_JSON: EXCEPTION not in report,
            IS_INEXACT: not report.get("is_exact", True),
            PRINTED: self._run.redactor.redact(self.printed.decode(errors="replace")),
            REPLACES: self.replaced_keys,
            HAS_INNER_CALLS: self._id in self._outer_ids,
            TURNS: [first_turn, self._run.last_turn + 1] if first_turn <= self._run.last_turn else None,
        }
        more[IS_UNSHARED] = any(more[key] for key in (IS_INEXACT, HAS_INNER_CALLS, TURNS))
        more = {key: value for key, value in more.items() if value}
        return self._run.redactor.redact_outcome(
            Outcome("error" if IS_ERROR in more else "ok", report["text"], more=more)
        )


def _list_newly_allowed(history: History) -> set[str]:
    """Return the tools that have been allowed since the last call, that is, by the resume that is starting."""
    bodies = takewhile(
        lambda body: not isinstance(body, Call | CallStarted), (event.body for event in reversed(history.events))
    )
    return {name for body in bodies if isinstance(body, ToolsDeclared) for name in body.allowed}


def _is_decorated(event: Event[Call]) -> bool:
    """Return False for a call whose result was only seen in a request."""
    return IS_OBSERVED not in event.body.options
