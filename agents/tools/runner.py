"""Runs the tool calls of one run according to their kinds. It knows no agent framework."""

import inspect
import json
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager, nullcontext
from functools import cached_property
from typing import Any, NamedTuple

from msgspec.structs import replace

from fabula.agents.tools.call_order import CallOrder
from fabula.agents.tools.policy import ToolInfo, describe_undeclared
from fabula.agents.tools.records import (
    DIGEST,
    EXTERNAL_RESULTS,
    IS_ERROR,
    IS_STUB,
    KIND,
    POSITION,
    VERSION,
    parse_json_or_text,
)
from fabula.agents.tools.shared_state import reaches_external
from fabula.agents.tools.tool_values import is_json
from fabula.bus.errors import Halt, ToolRefused
from fabula.bus.log.events import Outcome, ToolKind, ToolPolicy
from fabula.bus.log.redaction import Redactor
from fabula.bus.log.requests import Request, hash_text
from fabula.bus.runtime.call_backend import IS_FORCED, IS_INTERRUPTED
from fabula.bus.runtime.context import TOOL_PREFIX, Context, Reuse
from fabula.bus.tool_guard import ToolGuard, current_guard, describe_external
from fabula.replay.difference import Difference
from fabula.replay.network_guard import allow_network
from fabula.replay.text_diff import describe_difference


class ToolMismatch(Halt):
    """A tool no longer returns its recorded result. `diff` has the lines that differ."""

    def __init__(self, message: str, diff: str = "") -> None:
        super().__init__(message)
        self.diff = diff

    code = "tool_mismatch"


class Invocation(NamedTuple):
    """A call of `tool`. `execute(use_stub, recorded)` runs it; `recorded` is the call's outcome if it has one.

    `wait_to_run(has_effect)` is awaited first if the call is not recorded.
    """

    tool: ToolInfo
    arguments: Any
    execute: Callable[[bool, Outcome | None], Awaitable[Outcome]]
    target_prefix: str = TOOL_PREFIX
    wait_to_run: Callable[[bool], Awaitable[None]] | None = None

    def build_request(self) -> Request:
        """The request omits the provider's call id, which changes from sample to sample."""
        return Request(self.target_prefix + self.tool.name, {"arguments": encode_arguments(self.arguments)})


class ToolRunner:
    rebuilds_state_in_replay = False

    def __init__(self) -> None:
        self._order = CallOrder()
        self._interrupted: set[tuple[str, str]] = set()  # the names and arguments of calls whose effect is unknown
        self._reaches_external: dict[str, bool] = {}  # by the name of a tool
        self._warned_names: set[str] = set()

    @cached_property
    def _redactor(self) -> Redactor:
        return Redactor()

    async def call(self, context: Context, purpose: str, invocation: Invocation, **call_options: Any) -> Outcome:
        """Return the recorded outcome of `invocation`, or run it. Raise ToolRefused if it may not run."""
        tool, policy, request = invocation.tool, context.tool_policy, invocation.build_request()
        kind, was_sent = tool.get_kind(policy), False
        uses_stub = kind == "external" and policy.is_counterfactual and not tool.is_allowed(policy) and tool.has_stub

        @asynccontextmanager
        async def admit(_is_live: bool) -> AsyncIterator[None]:
            if invocation.wait_to_run:
                await invocation.wait_to_run(kind != "pure")
            if not uses_stub and (refusal := self._find_refusal(invocation, kind, policy)):
                raise ToolRefused(refusal)
            yield

        async def send(_key: str) -> Outcome:
            nonlocal was_sent
            was_sent = True
            guard = None if kind == "external" and not uses_stub else ToolGuard(policy, is_repeating=False)
            async with self._order.run_new() if kind in ("stateful", None) else nullcontext() as position:
                outcome = await _execute(invocation, uses_stub, None, guard)
            more = {KIND: kind, VERSION: tool.version, IS_STUB: uses_stub, POSITION: position}
            more |= {DIGEST: hash_text(self._redactor.redact(outcome.text))} if kind != "external" else {}
            return replace(outcome, more=outcome.more | {key: value for key, value in more.items() if value})

        reuse: Reuse = "once" if kind in ("external", None) and not uses_stub else "never"
        if (
            kind in ("pure", "stateful")
            and (policy.allowed or not policy.is_counterfactual)
            and self._calls_external(tool)
        ):
            reuse = "once"
        elif kind == "pure" and tool.version:
            reuse = "scope"
        outcome = await context.call(
            purpose, request, send, gate=admit, scope=tool.version, reuse=reuse, **call_options
        )
        if was_sent:
            self._note_interruption(context, invocation, kind, outcome)
        else:
            await self.restore(context, invocation, outcome)
        return outcome

    async def restore(
        self, context: Context, invocation: Invocation, recorded: Outcome, *, is_replaced: bool = False
    ) -> None:
        """Repeat the effect that the `recorded` call had on this run's state, as the mode requires.

        If an intervention has since put other code in the tool's role (`is_replaced`), a replay compares no result.
        """
        tool, more = invocation.tool, recorded.more
        kind, position = tool.get_kind(context.tool_policy), more.get(POSITION)
        self._note_interruption(context, invocation, kind, recorded)
        has_run = not (more.get(IS_FORCED) or more.get(IS_STUB) or is_interrupted(recorded))
        is_compared = context.tool_mode != "control" or not tool.version or more.get(VERSION) != tool.version
        is_compared &= not (is_replaced and context.tool_mode in ("check", "control"))
        if has_run and kind is None:
            self._warn_once(
                context,
                tool.name,
                f"{tool.name} has no declared kind, so its recorded calls did not run again, and its state was not "
                f'rebuilt; if it has state, give `tools={{"{tool.name}": "stateful"}}`',
            )
        elif has_run and kind == "stateful" and (context.tool_mode != "replay" or self.rebuilds_state_in_replay):
            async with self._order.repeat(position):
                outcome = await _execute_again(context, invocation, recorded)
            if is_compared:
                self._compare(context, tool, recorded, outcome)
        elif has_run and kind == "pure" and context.tool_mode in ("check", "control") and is_compared:
            self._compare(context, tool, recorded, await _execute_again(context, invocation, recorded))
        self._order.skip(position)

    def _calls_external(self, tool: ToolInfo) -> bool:
        if tool.name not in self._reaches_external:
            self._reaches_external[tool.name] = reaches_external(tool.code)
        return self._reaches_external[tool.name]

    def _find_refusal(self, invocation: Invocation, kind: ToolKind | None, policy: ToolPolicy) -> str:
        name = invocation.tool.name
        is_contained = kind in ("pure", "stateful")
        if invocation.tool.is_allowed(policy) or (is_contained and not self._calls_external(invocation.tool)):
            return ""
        if policy.is_counterfactual and not is_contained:
            return describe_external(name) if kind else describe_undeclared((name,))
        if (name, encode_arguments(invocation.arguments)) in self._interrupted:
            return (
                f"the agent repeats a call of {name} that was interrupted and may have taken effect; to run it again, "
                f"resume with `allow_side_effects={name}`"
            )
        return ""

    def _note_interruption(
        self, context: Context, invocation: Invocation, kind: ToolKind | None, outcome: Outcome
    ) -> None:
        name = invocation.tool.name
        if is_interrupted(outcome) and (kind != "pure" or self._calls_external(invocation.tool)):
            self._interrupted.add((name, encode_arguments(invocation.arguments)))
            text = f"a call of {name} was interrupted and did not run again; it may or may not have taken effect"
            self._warn_once(context, f"interrupted {name}", text)

    def _compare(self, context: Context, tool: ToolInfo, recorded: Outcome, outcome: Outcome) -> None:
        text, is_error = self._redactor.redact(outcome.text), bool(outcome.more.get(IS_ERROR))
        digest = recorded.more.get(DIGEST) or hash_text(recorded.text)
        if (digest, bool(recorded.more.get(IS_ERROR))) == (hash_text(text), is_error):
            return
        old_text, new_text = Difference("", recorded.text, text).get_excerpts()
        reason = (
            f"the tool {tool.name} now {'raises' if is_error else 'returns'} {new_text!r}, and the log has {old_text!r}"
        )
        if context.tool_mode != "live":
            results = (parse_json_or_text(item) if item.startswith('"') else item for item in (recorded.text, text))
            old_texts, new_texts = ({tool.name: result} for result in results)
            raise ToolMismatch(reason, describe_difference(old_texts, new_texts)[1])
        self._warn_once(context, tool.name, f"{reason}, so its rebuilt state may differ from the recorded one")

    def _warn_once(self, context: Context, subject: str, text: str) -> None:
        if subject not in self._warned_names:
            self._warned_names.add(subject)
            context.warn(text)


async def _execute(
    invocation: Invocation, use_stub: bool, recorded: Outcome | None, guard: ToolGuard | None
) -> Outcome:
    with current_guard.set(guard), allow_network():  # a replay blocks only calls that are not recorded
        outcome = await invocation.execute(use_stub, recorded)
    if not guard:
        return outcome
    guard.raise_refusal()
    # A result that JSON would change is not logged, so that repeating the call needs a stub.
    results = [entry for entry in guard.results if is_json(entry[1])]
    return replace(outcome, more=outcome.more | {EXTERNAL_RESULTS: results}) if results else outcome


async def _execute_again(context: Context, invocation: Invocation, recorded: Outcome) -> Outcome:
    guard = ToolGuard(context.tool_policy, is_repeating=True, recorded=recorded.more.get(EXTERNAL_RESULTS))
    return await _execute(invocation, False, recorded, guard)


async def call_stub(tool: ToolInfo, /, *arguments: Any, **keywords: Any) -> Any:
    """Call the stub of `tool`, from within an `Invocation.execute` that is to use it."""
    code = inspect.unwrap(tool.code, stop=inspect.ismethod)  # type: ignore[arg-type]
    guard, receiver = current_guard.get(), (code.__self__,) if inspect.ismethod(code) else ()
    assert guard and tool.declaration and tool.declaration.stub
    result = guard.call_stub(tool.name, tool.declaration.stub, receiver, *arguments, **keywords)
    return await result if inspect.isawaitable(result) else result


def is_interrupted(outcome: Outcome) -> bool:
    return outcome.status in ("timeout", "rejected") or bool(outcome.more.get(IS_INTERRUPTED))


def build_error_outcome(text: str) -> Outcome:
    return Outcome("error", text, more={IS_ERROR: True})


def encode_arguments(arguments: Mapping[str, Any] | None) -> str:
    return json.dumps(arguments or {}, sort_keys=True, ensure_ascii=False, default=str)
