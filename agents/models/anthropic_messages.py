"""The wire format of Anthropic's Messages API."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import msgspec
lazy from anthropic import transform_schema

from fabula.agents.models.chat import ChatMessage, ChatRequest, ProviderState, ToolCall
from fabula.agents.models.choice import Endpoint
from fabula.agents.models.errors import ErrorInBody
from fabula.agents.models.hosted import Adaptations, drop_none
from fabula.agents.models.response import ChatResponse
from fabula.agents.models.schema import Schema, strip_hints
from fabula.agents.models.usage import parse_anthropic_usage

API, PATH = "messages", "/v1/messages"
ANSWER_TOOL = "structured_answer"  # carries the answer of a model that lacks structured outputs
_TOOL_CHOICE_TYPES = {"auto": "auto", "required": "any", "none": "none"}
_MIN_THINKING_TOKENS = 1_024
# For models that take a budget of thinking tokens and no effort. All are within the first reasoning allowance.
_THINKING_TOKENS = {"minimal": _MIN_THINKING_TOKENS, "low": 2_048, "medium": 4_096}
_MAX_THINKING_TOKENS = 8_192


def build_body(request: ChatRequest, endpoint: Endpoint, adaptations: Adaptations, *, stream: bool) -> dict[str, Any]:
    is_thinking = request.reasoning_effort not in (None, "none")
    body = drop_none(
        model=endpoint.name,
        max_tokens=request.max_tokens,
        system=request.system_text or None,
        messages=_encode_messages(request, endpoint),
        temperature=None if is_thinking or "no_temperature" in adaptations else request.temperature,
        stream=stream,
    )
    output_config: dict[str, Any] = {}
    if request.reasoning_effort == "none":
        body["thinking"] = {"type": "disabled"}
    elif request.reasoning_effort and "thinking_budget" in adaptations:
        budget = min(_THINKING_TOKENS.get(request.reasoning_effort, _MAX_THINKING_TOKENS), body["max_tokens"] * 4 // 5)
        body["thinking"] = {"type": "enabled", "budget_tokens": max(budget, _MIN_THINKING_TOKENS)}
    elif request.reasoning_effort:
        body["thinking"] = {"type": "adaptive"}
        output_config["effort"] = "low" if request.reasoning_effort == "minimal" else request.reasoning_effort
    tools = [
        {"name": tool.name, "description": tool.description, "input_schema": tool.parameters} for tool in request.tools
    ]
    tool_choice = _TOOL_CHOICE_TYPES[request.tool_choice]
    if request.schema and "answer_tool" in adaptations:
        answer_tool = _build_answer_tool(request.schema, adaptations, stream=stream)
        tools = [answer_tool] if tool_choice == "none" else [*tools, answer_tool]
        tool_choice = "auto" if is_thinking or "no_forced_tool" in adaptations else "any"
    elif request.schema:
        output_config["format"] = {"type": "json_schema", "schema": transform_schema(strip_hints(request.schema))}
    if tools:
        body |= {"tools": tools, "tool_choice": {"type": tool_choice}}
    return body | ({"output_config": output_config} if output_config else {})


def _build_answer_tool(schema: Schema, adaptations: Adaptations, *, stream: bool) -> dict[str, Any]:
    is_strict = "no_strict_tool" not in adaptations
    return drop_none(
        name=ANSWER_TOOL,
        description="Give your answer.",
        input_schema=transform_schema(strip_hints(schema)) if is_strict else strip_hints(schema),
        strict=is_strict or None,
        # Without it, each string is buffered until it is complete.
        eager_input_streaming=(stream and "no_eager_streaming" not in adaptations) or None,
    )


def _encode_messages(request: ChatRequest, endpoint: Endpoint) -> list[dict[str, Any]]:
    """Merge consecutive messages of one role, because all the results of a turn's tools must be in one message."""
    encoded: list[dict[str, Any]] = []
    for message in request.messages:
        role = "assistant" if message.role == "assistant" else "user"
        if message.role != "system" and (blocks := list(_encode_blocks(message, endpoint))):
            if not encoded or encoded[-1]["role"] != role:
                encoded.append({"role": role, "content": []})
            encoded[-1]["content"] += blocks
    return encoded


def _encode_blocks(message: ChatMessage, endpoint: Endpoint) -> Iterator[dict[str, Any]]:
    if message.role == "tool":
        result = {"tool_use_id": message.tool_call_id, "content": message.content, "is_error": message.is_error}
        yield {"type": "tool_result"} | result
        return
    yield from message.get_state(endpoint.model, API) or ()
    if text := message.content.rstrip():  # the API rejects a blank block, and trailing whitespace in a final one
        yield {"type": "text", "text": text}
    for call in message.tool_calls:
        yield {"type": "tool_use", "id": call.id, "name": call.name, "input": call.parse_arguments()}


class Reader:
    """Reads a whole message, or the events of a streamed one, into `response`."""

    def __init__(self, response: ChatResponse, model: str, schema: Schema | None = None) -> None:
        self._response, self._model, self._schema = response, model, schema or {}
        self._blocks: dict[int, dict[str, Any]] = {}
        self._usage: dict[str, Any] = {}

    def read_whole(self, message: Mapping[str, Any]) -> None:
        if error := message.get("error"):
            raise ErrorInBody(error)
        self._read_status(message, message.get("usage"))
        for index, block in enumerate(message.get("content") or ()):
            self._start_block(index, block)
        self.finish()

    def read_event(self, event: Mapping[str, Any]) -> None:
        match event.get("type"):
            case "message_start":  # its `output_tokens` is a placeholder
                self._read_status(event["message"], (event["message"].get("usage") or {}) | {"output_tokens": 0})
            case "content_block_start":
                self._start_block(event["index"], event["content_block"])
            case "content_block_delta":
                self._read_delta(self._blocks[event["index"]], event["delta"])
            case "message_delta":
                self._read_status(event["delta"], event.get("usage"))

    def finish(self) -> None:
        response, blocks = self._response, self._blocks.values()
        if response.stop_reason is None:
            raise ValueError("the response ended before the message was complete")
        for block in blocks:
            if block["type"] == "tool_use":
                arguments = block.get("partial_json") or msgspec.json.encode(block["input"]).decode()
                if block["name"] == ANSWER_TOOL:
                    response.text = _decode_nested_json(arguments, self._schema)
                else:
                    response.tool_calls.append(ToolCall(block["id"], block["name"], arguments))
        if thinking := [block for block in blocks if block["type"] in ("thinking", "redacted_thinking")]:
            response.state = ProviderState(self._model, API, thinking)

    def _read_status(self, fields: Mapping[str, Any], usage: Mapping[str, Any] | None) -> None:
        response = self._response
        self._usage |= {key: value for key, value in (usage or {}).items() if value}  # the counts are cumulative
        response.usage = parse_anthropic_usage(self._usage)
        response.served_model = fields.get("model") or response.served_model
        response.stop_reason = fields.get("stop_reason") or response.stop_reason
        if response.stop_reason == "refusal":
            response.refusal = (fields.get("stop_details") or {}).get("explanation") or ""

    def _start_block(self, index: int, block: Mapping[str, Any]) -> None:
        self._blocks[index] = dict(block)
        if block["type"] == "tool_use" and block["name"] == ANSWER_TOOL:
            self._response.text = ""  # any text before it was a preamble
        self._response.append_text(block.get("text"))
        self._response.count_reasoning(block.get("thinking"))

    def _read_delta(self, block: dict[str, Any], delta: Mapping[str, Any]) -> None:
        for field in ("partial_json", "thinking", "signature"):
            if field in delta:
                block[field] = (block.get(field) or "") + delta[field]
        self._response.count_reasoning(delta.get("thinking"))
        self._response.append_text(delta.get("partial_json" if block.get("name") == ANSWER_TOOL else "text"))


def _decode_nested_json(arguments: str, schema: Schema) -> str:
    """Decode the lists and objects that a model wrote as JSON strings in the input of a tool that is not strict."""
    try:
        answer = msgspec.json.decode(arguments, type=dict[str, Any])
    except msgspec.DecodeError:
        return arguments
    for name, field in schema.get("properties", {}).items():
        if field.get("type") in ("array", "object") and isinstance(answer.get(name), str):
            with suppress(msgspec.DecodeError):
                answer[name] = msgspec.json.decode(answer[name])
    return msgspec.json.encode(answer).decode()
