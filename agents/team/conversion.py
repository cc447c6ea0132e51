"""Converts the arguments of AutoGen's `ChatCompletionClient.create` into a `ChatRequest`, and checks its output."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from autogen_core.models import AssistantMessage, FunctionExecutionResultMessage, LLMMessage, SystemMessage
from autogen_core.tools import Tool
from msgspec.structs import replace
from pydantic import BaseModel, ValidationError
lazy from openai import pydantic_function_tool

from fabula.agents.models import answers
from fabula.agents.models.chat import ChatMessage, ChatRequest, ProviderState, ToolCall, ToolDefinition
from fabula.agents.models.choice import ModelChoice
from fabula.agents.models.model import INVALID_ANSWER
from fabula.agents.models.schema import Schema
from fabula.bus.log.events import Outcome

ProviderStates = dict[ToolCall, ProviderState]  # by the first tool call of the response that had the state
_LIMIT_FIELDS = ("max_tokens", "max_completion_tokens", "num_predict")
# Of `extra_create_args`, the settings that `ChatRequest` has and the options of the SDK. The rest go in the body.
_CONSUMED_FIELDS = (*_LIMIT_FIELDS, "temperature", "reasoning_effort", "options", "extra_body", "timeout", "stream")
_NO_PARAMETERS = {"type": "object", "properties": {}}


def build_chat_request(
    messages: Sequence[LLMMessage], arguments: Mapping[str, Any], choice: ModelChoice, states: ProviderStates
) -> ChatRequest:
    """The settings in `choice` are the user's for this run, so they override the agent's `extra_create_args`."""
    tools = [_convert_tool(tool) for tool in arguments.get("tools", ())]
    tool_choice = arguments.get("tool_choice", "auto")
    if tool_choice not in ("auto", "required", "none"):  # it is the one tool to call
        tools, tool_choice = [_convert_tool(tool_choice)], "required"
    extra_arguments = arguments.get("extra_create_args") or {}
    fields = {**extra_arguments, **(extra_arguments.get("options") or {}), **(extra_arguments.get("extra_body") or {})}
    temperature, max_tokens = fields.get("temperature"), next(filter(None, map(fields.get, _LIMIT_FIELDS)), None)
    extra_body = {name: value for name, value in fields.items() if name not in _CONSUMED_FIELDS}
    output_type = get_output_type(arguments)
    if output_type:
        extra_body.pop("response_format", None)
    return ChatRequest(
        messages=tuple(converted for message in messages for converted in convert_message(message, states)),
        schema=build_strict_schema(output_type) if output_type else None,
        temperature=temperature if choice.temperature is None else choice.temperature,
        max_tokens=choice.max_tokens or max_tokens,
        is_limit_fixed=bool(choice.max_tokens or max_tokens),
        reasoning_effort=choice.reasoning_effort or fields.get("reasoning_effort"),
        tools=tuple(tools),
        tool_choice=tool_choice,
        json_mode=arguments.get("json_output") is True,
        extra_body=extra_body,
    )


def get_output_type(arguments: Mapping[str, Any]) -> type[BaseModel] | None:
    """Return the Pydantic class that the answer must fit, if there is one."""
    candidates = (arguments.get("json_output"), (arguments.get("extra_create_args") or {}).get("response_format"))
    return next((value for value in candidates if isinstance(value, type) and issubclass(value, BaseModel)), None)


def validate_output(outcome: Outcome, output_type: type[BaseModel]) -> Outcome:
    """Return `outcome` with only the JSON that fits `output_type` as its text, or as an error to retry."""
    with suppress(ValidationError):
        output_type.model_validate_json(outcome.text)
        return outcome
    problem = "there is no JSON object in it"
    for candidate in answers.find_candidates(outcome.text):
        try:
            output_type.model_validate_json(text := json.dumps(candidate, ensure_ascii=False))
        except ValidationError as error:
            problem = "; ".join(f"{item['loc']}: {item['msg']}" for item in error.errors())[:300]
        else:
            return replace(outcome, text=text)
    return replace(outcome, status="error", detail=f"{INVALID_ANSWER}: {problem}")


def convert_message(message: LLMMessage, states: ProviderStates) -> Iterator[ChatMessage]:
    match message:
        case SystemMessage():
            yield ChatMessage("system", message.content)
        case AssistantMessage(content=str(text)):
            yield ChatMessage("assistant", text)
        case AssistantMessage(content=list(function_calls)):
            calls = tuple(ToolCall(call.id, call.name, call.arguments) for call in function_calls)
            state = states.get(calls[0]) if calls else None
            yield ChatMessage("assistant", message.thought or "", tool_calls=calls, state=state)
        case FunctionExecutionResultMessage():
            for result in message.content:
                is_error = bool(result.is_error)
                yield ChatMessage("tool", result.content, result.name, tool_call_id=result.call_id, is_error=is_error)
        case _:
            parts = [message.content] if isinstance(message.content, str) else message.content
            text = "\n".join(part if isinstance(part, str) else "<image>" for part in parts)
            yield ChatMessage("user", text, message.source)


def has_image(messages: Sequence[LLMMessage]) -> bool:
    contents = [message.content for message in messages if message.type == "UserMessage"]
    return any(not isinstance(part, str) for content in contents if isinstance(content, list) for part in content)


def _convert_tool(tool: Any) -> ToolDefinition:
    schema = tool.schema if isinstance(tool, Tool) else tool
    parameters = dict(schema.get("parameters") or _NO_PARAMETERS)
    return ToolDefinition(schema["name"], schema.get("description", ""), parameters, bool(schema.get("strict")))


def build_strict_schema(output_type: type[BaseModel]) -> Schema:
    return dict(pydantic_function_tool(output_type)["function"]["parameters"])
