"""What the wrappers of one run share, and the base class of those that record tools."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from autogen_core.models import ChatCompletionClient

from fabula.agents.models.choice import Endpoint
from fabula.agents.models.schema import Schema
from fabula.agents.team.conversion import ProviderStates
from fabula.agents.team.observation import observe_calls
from fabula.agents.team.own_client import add_nested_usage, build_redactor
from fabula.agents.team.requests import PendingCall, PendingToolCall, RunClosed, Submit
from fabula.agents.tools.declaration import Declaration, get_declaration
from fabula.agents.tools.policy import ToolInfo
from fabula.agents.tools.runner import build_error_outcome
from fabula.agents.user_code import get_code_name
from fabula.bus.code.versions import compute_code_version
from fabula.bus.log.events import Outcome
from fabula.bus.log.redaction import Redactor
from fabula.bus.runtime.context import TOOL_PREFIX, CallInterrupted

Arguments = Mapping[str, Any]
HAS_NO_EFFECT = Declaration("pure")


async def _reject_call(call: PendingCall) -> Outcome:
    raise RuntimeError("a factory may not call its model")


@dataclass
class RunState:
    """`is_current` is False for a role that Fabula 0.1 began to record, whose calls must stay as they were then.

    `endpoints` are the configured models, for their prices. `created` has the components that factories created.
    """

    is_current: bool
    endpoints: Sequence[Endpoint]
    created: dict[int, Any] = field(default_factory=dict)
    submit: Submit = _reject_call
    role_schema: Schema | None = None
    provider_states: ProviderStates = field(default_factory=dict)
    user_clients: dict[int, Any] = field(default_factory=dict)  # what this run calls, by the id of the user's client

    @cached_property
    def redactor(self) -> Redactor:
        """Hides the keys of the user's clients, which a tool can read."""
        clients = (*self.user_clients.values(), *self.created.values())
        return build_redactor(client for client in clients if isinstance(client, ChatCompletionClient))


class Owner(NamedTuple):
    """The agent or team that holds a client or tool, and the `source` (a factory or an object) that it came from."""

    name: str
    role: str
    source: Any


class Recorder:
    """Wraps an object that has tools. Attributes that it does not define are those of that object."""

    def __init__(self, run_state: RunState, owner: Owner, wrapped: Any) -> None:
        self.owner, self.wrapped, self._run_state = owner, wrapped, run_state
        self._infos: dict[str, ToolInfo] = {}

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "wrapped"), name)

    async def list_infos(self) -> list[ToolInfo]:
        """Return the tools whose kinds a fork must know."""
        raise NotImplementedError

    def _get_info(self, name: str, implementation: Any, default: Declaration | None = None) -> ToolInfo:
        """A declaration may be on the tool's function, on the tool, or on its workbench."""
        if name not in self._infos:
            code = getattr(implementation, "_func", implementation)
            declaration = next(filter(None, map(get_declaration, (code, implementation, self.wrapped))), default)
            self._infos[name] = ToolInfo(name, declaration, code, compute_code_version(code, self.owner.source))
        return self._infos[name]

    async def _record(
        self,
        tool: ToolInfo,
        arguments: Arguments | None,
        run: Callable[[bool], Awaitable[Outcome]],
        target_prefix: str = TOOL_PREFIX,
    ) -> Outcome:
        """Return the outcome of `run(use_stub)`, or the recorded one. An exception in the tool is a failed outcome."""
        endpoints = self._run_state.endpoints

        async def execute(use_stub: bool) -> Outcome:
            with observe_calls() as responses:
                try:
                    outcome = await run(use_stub)
                except asyncio.CancelledError:
                    raise CallInterrupted(add_nested_usage(Outcome("cancelled"), responses, endpoints)) from None
                except RunClosed:
                    outcome = Outcome("cancelled")
                except Exception as error:  # the user's tool may raise anything, and the agent must see that again
                    outcome = build_error_outcome(str(error))
            return self._run_state.redactor.redact_outcome(add_nested_usage(outcome, responses, endpoints))

        purpose = f"{self.owner.name}.{tool.name}"
        origin = get_code_name(self.owner.source) if self._run_state.is_current else ""
        return await self._run_state.submit(
            PendingToolCall(purpose, self.owner.role, tool, arguments, execute, target_prefix, origin)
        )
