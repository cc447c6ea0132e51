"""A model client that turns each of an agent's requests into a recorded call."""

import copy
import json
import warnings
from collections.abc import AsyncGenerator, Mapping, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import msgspec
from autogen_core import FunctionCall
from autogen_core.models import ChatCompletionClient, CreateResult, LLMMessage, ModelInfo, RequestUsage, SystemMessage
from autogen_core.tools import Tool
from msgspec.structs import replace

from fabula.agents.models.chat import ProviderState, ToolCall
from fabula.agents.models.hosted import drop_none
from fabula.agents.models.model import Model, Prompt
from fabula.agents.models.usage import BYTES_PER_TOKEN
from fabula.agents.team.adapter_client import AdapterCall
from fabula.agents.team.own_client import (
    UserEndpoint,
    add_sampling,
    get_portable_settings,
)
from fabula.agents.team.recorder import Owner, RunState
from fabula.agents.team.requests import PendingModelCall
from fabula.bus.code.references import is_user_defined
from fabula.bus.code.versions import compute_code_version
from fabula.bus.log.events import Outcome
from fabula.bus.log.requests import Request

MODEL_INFO = ModelInfo(
    vision=False,
    function_calling=True,
    json_output=True,
    structured_output=True,
    multiple_system_messages=True,
    family="unknown",
)
_ASSUMED_CONTEXT_TOKENS = 128_000

# AutoGen's clients warn of what an outcome already records, and the warnings would interrupt a story in a terminal.
warnings.filterwarnings(
    "ignore", "Resolved model mismatch|Finish reason mismatch|No text content or tool calls|Received more than"
)


class ClientChoice(NamedTuple):
    """`model` has the prompt edits, and answers if there is no user's client or if it `replaces_client`.

    With `keeps_sampling`, it takes the settings of the client that it replaces. `sampling` overrides those of either.
    """

    model: Model
    replaces_client: bool = False
    keeps_sampling: bool = False
    sampling: Mapping[str, Any] = frozendict()


class RecordingClient(ChatCompletionClient):
    """Stands for `user_client`, which is None if the agent was given the role's client."""

    def __init__(
        self, run_state: RunState, owner: Owner, user_client: ChatCompletionClient | None, choice: ClientChoice
    ) -> None:
        self.user_client, self._is_scripted = user_client, type(user_client).__name__ == "ReplayChatCompletionClient"
        if user_client:  # each run has its own position in a script
            run_client = copy.copy(user_client) if self._is_scripted else user_client
            user_client = run_state.user_clients.setdefault(id(user_client), run_client)
        self._sending_client = None if choice.replaces_client else user_client
        self._run_state, self._owner, self._choice, self._model = run_state, owner, choice, choice.model
        self._encoded: dict[int, tuple[LLMMessage, object, str]] = {}  # each message's content and JSON, by its id

    @cached_property
    def _user_endpoint(self) -> UserEndpoint:
        assert self._sending_client
        return UserEndpoint(self._sending_client, self._run_state.endpoints, is_current=self._run_state.is_current)

    async def create(self, messages: Sequence[LLMMessage], **arguments: Any) -> CreateResult:
        arguments.pop("cancellation_token", None)
        messages, run_state = self._apply_edits(messages), self._run_state
        script: Any = self._sending_client if self._is_scripted else None
        script_index = script._current_index if script else 0
        outcome = await run_state.submit(self._build_call(messages, self._add_settings(arguments)))
        if script and script._current_index == script_index:  # the log answered
            script._current_index += 1
        calls = outcome.more.get("tool_calls", ())
        if state := outcome.more.get("provider_state"):
            run_state.provider_states[ToolCall(**calls[0])] = msgspec.convert(state, ProviderState)
        return CreateResult(
            finish_reason=outcome.more.get("finish_reason", "function_calls" if calls else "stop"),
            content=[FunctionCall(**call) for call in calls] or outcome.text,
            thought=outcome.more.get("thought"),
            usage=RequestUsage(*outcome.more.get("usage", (0, 0))),
            cached=False,
        )

    async def create_stream(
        self, messages: Sequence[LLMMessage], **arguments: Any
    ) -> AsyncGenerator[str | CreateResult]:
        result = await self.create(messages, **arguments)
        if isinstance(result.content, str):
            yield result.content
        yield result

    def _build_call(self, messages: Sequence[LLMMessage], arguments: Mapping[str, Any]) -> PendingModelCall:
        run_state, user_client = self._run_state, self._sending_client
        adapter_call = AdapterCall(self._model, messages, arguments, run_state.provider_states, run_state.role_schema)

        async def send(key: str) -> Outcome:
            if user_client:
                outcome = await self._user_endpoint.call(messages, arguments)
            else:
                outcome = await adapter_call.send(key)
            # A team is restored from each call's `text` and `more`, and a termination condition may count tokens.
            usage = [outcome.input_tokens or 0, outcome.output_tokens or 0]
            return replace(outcome, more=outcome.more | {"usage": usage})

        call = PendingModelCall(self._owner.name, self._owner.role, self._build_request(messages, arguments), send)
        if user_client:
            call.scope = self._user_endpoint.endpoint_id
            call.estimate = partial(self._user_endpoint.estimate_call, messages)
            if run_state.is_current and (not call.scope or is_user_defined(type(user_client))):
                # Its answers depend on the user's code, and not only on a server.
                call.reuse, call.scope = "scope", call.scope + compute_code_version(user_client, self._owner.source)
        elif client := self._model.client:
            call.gate, call.scope = client.acquire_slot, client.endpoint_id
            call.estimate = partial(adapter_call.estimate_usage, client)
        return call

    def _add_settings(self, arguments: dict[str, Any]) -> dict[str, Any]:
        extra_arguments = arguments.get("extra_create_args") or {}
        if self._sending_client and self._choice.sampling:
            extra_arguments = add_sampling(self._sending_client, extra_arguments, self._choice.sampling)
        elif self.user_client and self._choice.replaces_client and self._choice.keeps_sampling:
            has_tools = bool(arguments.get("tools"))
            extra_arguments = get_portable_settings(self.user_client, self._model.choice, has_tools) | extra_arguments
        return arguments | {"extra_create_args": extra_arguments} if extra_arguments else arguments

    def _apply_edits(self, messages: Sequence[LLMMessage]) -> list[LLMMessage]:
        edited = list(messages)
        if self._model.edits and not self._run_state.is_current:
            system, rest = _split_system_prompt(messages)
            return [SystemMessage(content=Prompt(system, "").apply_edits(self._model.edits).system), *rest]
        for find, text in self._model.edits:
            if find:
                edited = [_replace_content(message, find, text) for message in edited]
            elif edited and isinstance(edited[0], SystemMessage):
                edited[0] = SystemMessage(content=f"{edited[0].content}\n\n{text}")
            else:
                edited.insert(0, SystemMessage(content=text))
        return edited

    def _encode_message(self, message: LLMMessage) -> str:
        """An agent sends its whole history with each request, so each text message is encoded once."""
        cached = self._encoded.get(id(message))
        if cached and cached[1] is message.content:
            return cached[2]
        encoded = message.model_dump_json()
        if isinstance(message.content, str):  # a list could be changed in place
            self._encoded[id(message)] = (message, message.content, encoded)
        return encoded

    def _build_request(self, messages: Sequence[LLMMessage], arguments: Mapping[str, Any]) -> Request:
        tools = [tool.schema if isinstance(tool, Tool) else tool for tool in arguments.get("tools", ())]
        system, rest = _split_system_prompt(messages)
        self._encoded = {id(message): entry for message in rest if (entry := self._encoded.get(id(message)))}
        texts = {
            "system": system,
            "messages": "\n\n".join(map(self._encode_message, rest)),
            "arguments": json.dumps(
                dict(arguments, tools=tools), default=_encode_argument, sort_keys=True, ensure_ascii=False
            ),
        }
        if self._sending_client:
            return Request(self._user_endpoint.model_name, texts, self._user_endpoint.settings)
        choice = self._model.choice
        options = drop_none(
            endpoint=choice.alias,
            temperature=choice.temperature,
            max_tokens=choice.max_tokens,
            reasoning_effort=choice.reasoning_effort,
        )
        return Request(choice.id, texts, options)

    @property
    def model_info(self) -> ModelInfo:
        return self._sending_client.model_info if self._sending_client else MODEL_INFO

    @property
    def capabilities(self) -> Any:
        return self.model_info

    def count_tokens(self, messages: Sequence[LLMMessage], **arguments: Any) -> int:
        if self._sending_client:
            return self._sending_client.count_tokens(messages, **arguments)
        return sum(len(str(message.content).encode()) for message in messages) // BYTES_PER_TOKEN

    def remaining_tokens(self, messages: Sequence[LLMMessage], **arguments: Any) -> int:
        if self._sending_client:
            return self._sending_client.remaining_tokens(messages, **arguments)
        return _ASSUMED_CONTEXT_TOKENS - self.count_tokens(messages)

    def actual_usage(self) -> RequestUsage:
        """Return zero, since usage is counted in the log."""
        return RequestUsage(0, 0)

    total_usage = actual_usage

    async def close(self) -> None:
        """Do nothing: the user closes `user_client`."""


def _replace_content(message: LLMMessage, find: str, text: str) -> LLMMessage:
    if not isinstance(message.content, str):
        return message
    return message.model_copy(update={"content": message.content.replace(find, text)})


def _split_system_prompt(messages: Sequence[LLMMessage]) -> tuple[str, list[LLMMessage]]:
    system = "\n".join(message.content for message in messages if message.type == "SystemMessage")
    return system, [message for message in messages if message.type != "SystemMessage"]


def _encode_argument(value: Any) -> Any:
    """Return a JSON value for a Pydantic class (its schema) or a tool (its name)."""
    if hasattr(value, "model_json_schema"):
        return value.model_json_schema()
    return getattr(value, "name", type(value).__name__)
