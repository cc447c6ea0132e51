"""Lets the user's own actor call a tool, or any other function, as a recorded call."""

import asyncio
import inspect
from collections.abc import Callable
from typing import Any

import msgspec

from fabula.agents.tools.declaration import get_declaration
from fabula.agents.tools.policy import ToolInfo
from fabula.agents.tools.records import IS_JSON
from fabula.agents.tools.runner import Invocation, ToolRunner, build_error_outcome, call_stub
from fabula.bus.log.events import Outcome
from fabula.bus.runtime.call_backend import IS_FORCED
from fabula.bus.runtime.context import CallFailed, Context


async def call_tool(context: Context, function: Callable[..., Any], /, **arguments: Any) -> Any:
    """Return `function(**arguments)`, from the log if this call is recorded. A sync function runs in a thread.

    The arguments and the result must be JSON values, Structs or dataclasses, and the result is returned as plain JSON
    values. Forks treat `function` as its kind says: declare it "pure" or "external" with `@fabula.tool`. Raise
    CallFailed if it raises or times out; it is not retried.
    """
    name, declaration = getattr(function, "__name__", type(function).__name__), get_declaration(function)
    tool = ToolInfo(name, declaration, function, context.compute_code_version(function))
    if tool.get_kind(context.tool_policy) == "stateful":
        raise TypeError(f"{name} is stateful, but an actor's state must come from `remember`; use pure or external")

    async def execute(use_stub: bool, _recorded: Outcome | None) -> Outcome:
        try:
            if use_stub:
                value = await call_stub(tool, **arguments)
            elif inspect.iscoroutinefunction(function):
                value = function(**arguments)
            else:
                value = await asyncio.to_thread(function, **arguments)
            value = await value if inspect.isawaitable(value) else value
            return Outcome("ok", msgspec.json.encode(value).decode(), more={IS_JSON: True})
        except Exception as error:  # the user's function may raise anything
            return build_error_outcome(f"{type(error).__name__}: {error}")

    invocation = Invocation(tool, msgspec.to_builtins(arguments), execute)
    outcome = await ToolRunner().call(context, name, invocation)
    if outcome.status != "ok":
        raise CallFailed(f"{name} failed: {outcome.text or outcome.detail}", outcome)
    try:
        return msgspec.json.decode(outcome.text)
    except msgspec.DecodeError:
        if not outcome.more.get(IS_FORCED):
            raise
        return outcome.text
