"""The wire format of OpenAI's Responses API."""

from collections.abc import Iterator, Mapping
from typing import Any

from fabula.agents.models.chat import ChatMessage, ChatRequest, ProviderState, ToolCall
from fabula.agents.models.choice import Endpoint
from fabula.agents.models.errors import ErrorInBody
from fabula.agents.models.hosted import Adaptations, drop_none
from fabula.agents.models.openai_chat import build_output_format, encode_tool
from fabula.agents.models.response import ChatResponse
from fabula.agents.models.usage import parse_openai_usage

API, PATH = "responses", "/responses"


def build_body(request: ChatRequest, endpoint: Endpoint, adaptations: Adaptations, *, stream: bool) -> dict[str, Any]:
    body = drop_none(
        model=endpoint.name,
        input=[item for message in request.messages for item in _encode_message(message, endpoint)],
        temperature=None if "no_temperature" in adaptations else request.temperature,
        max_output_tokens=request.max_tokens,
        stream=stream,
        store=False,  # by default the provider keeps the response, which holds private text
    )
    if request.reasoning_effort:
        body["reasoning"] = {"effort": request.reasoning_effort}
    if output_format := build_output_format(request, adaptations):
        body["text"] = {"format": output_format}
    if request.tools:
        body["tools"] = [
            {"type": "function", "strict": False} | encode_tool(tool)["function"] for tool in request.tools
        ]
        body["tool_choice"] = request.tool_choice
        if "no_encrypted_reasoning" not in adaptations:
            body["include"] = ["reasoning.encrypted_content"]
    return body


def _encode_message(message: ChatMessage, endpoint: Endpoint) -> Iterator[dict[str, Any]]:
    if message.role == "tool":
        yield {"type": "function_call_output", "call_id": message.tool_call_id, "output": message.content}
        return
    yield from message.get_state(endpoint.model, API) or ()
    if message.content or not message.tool_calls:
        yield {"role": message.role, "content": message.content}
    for call in message.tool_calls:
        yield {"type": "function_call", "call_id": call.id, "name": call.name, "arguments": call.arguments}


class Reader:
    """Reads a whole response, or the events of a streamed one, into `response`."""

    def __init__(self, response: ChatResponse, model: str) -> None:
        self._response, self._model = response, model

    def read_whole(self, result: Mapping[str, Any]) -> None:
        response = self._response
        response.usage, response.served_model = parse_openai_usage(result.get("usage")), result.get("model") or ""
        if error := result.get("error"):
            raise ErrorInBody(error)
        if "output" not in result:
            raise ValueError("the response has no output")
        items = result["output"] or []
        messages = [item for item in items if item["type"] == "message"]
        answers = [item for item in messages if item.get("phase") != "commentary"] or messages
        parts = [part for item in answers for part in item.get("content") or ()]
        response.text = "".join(part["text"] for part in parts if part["type"] == "output_text") or response.text
        response.refusal = "".join(part["refusal"] for part in parts if part["type"] == "refusal")
        response.tool_calls = [
            ToolCall(item.get("call_id") or "", item["name"], item["arguments"])
            for item in items
            if item["type"] == "function_call"
        ]
        # With `store` off, a reasoning item can be sent back only with its encrypted content.
        if reasoning := [item for item in items if item["type"] == "reasoning" and item.get("encrypted_content")]:
            fields = [{key: item[key] for key in item if key != "status"} for item in reasoning]
            response.state = ProviderState(self._model, API, fields)
        response.stop_reason = self._get_stop_reason(result)

    def read_event(self, event: Mapping[str, Any]) -> None:
        match event.get("type"):
            case "response.output_text.delta":
                self._response.append_text(event["delta"])
            case "response.reasoning_text.delta" | "response.reasoning_summary_text.delta":
                self._response.count_reasoning(event["delta"])
            case "response.completed" | "response.incomplete" | "response.failed":
                self.read_whole(event["response"])
            case "error":
                raise ErrorInBody(event)

    def finish(self) -> None:
        if self._response.stop_reason is None:
            raise ValueError("the stream ended before the response was complete")

    def _get_stop_reason(self, result: Mapping[str, Any]) -> str:
        status, response = str(result.get("status") or "completed"), self._response
        if status == "incomplete":
            reason = (result.get("incomplete_details") or {}).get("reason")
            return "content_filter" if reason == "content_filter" else f"incomplete: {reason}"
        # Ollama reports `completed` for a response that it stopped at the limit.
        is_at_limit = response.sent_max_tokens and response.usage.output_tokens == response.sent_max_tokens
        return "max_output_tokens" if status == "completed" and is_at_limit else status
