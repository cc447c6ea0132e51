"""Records the tool calls that an `AssistantAgent` rejects before they reach a workbench."""

import json
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from typing import Any

from autogen_agentchat.messages import ToolCallExecutionEvent, ToolCallRequestEvent
from autogen_core import FunctionCall
from autogen_core.models import FunctionExecutionResult

from fabula.agents.team.recorder import HAS_NO_EFFECT, Arguments, RunState
from fabula.agents.team.requests import PendingToolCall
from fabula.agents.tools.policy import ToolInfo
from fabula.agents.tools.records import IS_ERROR
from fabula.agents.tools.runner import build_error_outcome
from fabula.bus.log.events import Outcome

# These calls have a purpose of their own, so that a logged one never answers a call that reaches a tool.
_PURPOSE = "invalid_call"


async def record_invalid_calls(
    run_state: RunState,
    name: str,
    role: str,
    stream: Callable[..., AsyncIterator[Any]],
    *arguments: Any,
    **keywords: Any,
) -> AsyncGenerator[Any]:
    """Yield the items of `stream`, and record each call of the agent `name` with an unknown tool or invalid JSON."""
    calls: list[FunctionCall] = []
    async for item in stream(*arguments, **keywords):
        if isinstance(item, ToolCallRequestEvent) and item.source == name:
            calls = item.content
        elif isinstance(item, ToolCallExecutionEvent) and item.source == name:
            for call, result in zip(calls, item.content, strict=False):
                if (call_arguments := _get_rejected_arguments(call, result)) is not None:
                    await _record_call(run_state, f"{name}.{_PURPOSE}", role, call_arguments, result)
        yield item


def _get_rejected_arguments(call: FunctionCall, result: FunctionExecutionResult) -> Arguments | None:
    """Return the arguments to log, or None if `call` reached a tool."""
    if not result.is_error:
        return None
    try:
        arguments = json.loads(call.arguments)
    except json.JSONDecodeError:
        return {"invalid_json": call.arguments}
    if result.content != f"Error: tool '{call.name}' not found in any workbench":
        return None
    return arguments if isinstance(arguments, dict) else {"value": arguments}


async def _record_call(
    run_state: RunState, purpose: str, role: str, arguments: Arguments, result: FunctionExecutionResult
) -> None:
    """The agent's context holds `result` itself, so a forced outcome is applied in place."""

    async def execute(_use_stub: bool) -> Outcome:
        return build_error_outcome(result.content)

    tool = ToolInfo(result.name, HAS_NO_EFFECT)
    outcome = await run_state.submit(PendingToolCall(purpose, role, tool, arguments, execute))
    result.content, result.is_error = outcome.text, bool(outcome.more.get(IS_ERROR))
