"""Ollama, through its native API, which can set the context size."""

from collections.abc import Mapping
from contextlib import aclosing
from typing import Any

import msgspec
import ollama

from fabula.agents.models.chat import ChatMessage, ChatRequest, ToolCall
from fabula.agents.models.choice import Endpoint
from fabula.agents.models.credentials import Credentials
from fabula.agents.models.hosted import Adaptations, HostedProvider, drop_none
from fabula.agents.models.openai_chat import encode_tool
from fabula.agents.models.response import ChatResponse
from fabula.agents.models.schema import strip_hints
from fabula.agents.models.transport import uses_proxy_settings
from fabula.agents.models.usage import parse_ollama_usage

_MIN_CONTEXT_TOKENS = 16_384
_THINK_BY_EFFORT: dict[str | None, str | bool] = {"none": False, "minimal": "low", "xhigh": "high", "max": "high"}


class OllamaProvider(HostedProvider):
    """Ollama silently truncates a prompt that exceeds its context, which could drop the user's boundaries.

    So the context is sized to the prompt, and a prompt that the model cannot hold is rejected.
    """

    default_max_tokens = 8_192

    def __init__(self, endpoint: Endpoint, credentials: Credentials) -> None:
        super().__init__(endpoint, credentials)
        self._sdk = ollama.AsyncClient(
            credentials.url,
            headers={"authorization": f"Bearer {credentials.key or 'none'}"},  # else it sends OLLAMA_API_KEY anywhere
            trust_env=uses_proxy_settings(credentials),
        )
        self._max_context_tokens: float | None = endpoint.context_tokens
        self._context_tokens = _MIN_CONTEXT_TOKENS

    async def send(self, request: ChatRequest, adaptations: Adaptations, response: ChatResponse) -> None:
        assert request.max_tokens
        prompt_tokens = request.estimate_input_tokens()
        while self._context_tokens < prompt_tokens + request.max_tokens:
            self._context_tokens *= 2  # it never shrinks, because each change reloads the model
        context_tokens = int(min(self._context_tokens, await self._fetch_max_context()))
        _check_context(prompt_tokens, context_tokens)
        response.sent_max_tokens = min(request.max_tokens, context_tokens - prompt_tokens)
        options = drop_none(
            temperature=request.temperature, num_predict=response.sent_max_tokens, num_ctx=context_tokens
        )
        think = _THINK_BY_EFFORT.get(request.reasoning_effort, request.reasoning_effort)
        schema = request.schema and strip_hints(request.schema, keep_min_length=True)
        response.sent_body = drop_none(
            model=self.endpoint.name,
            messages=list(map(_encode_message, request.messages)),
            tools=list(map(encode_tool, request.tools)) if request.tools and request.tool_choice != "none" else None,
            format=schema or ("json" if request.json_mode else None),
            think=True if think and "think_without_level" in adaptations else think,
            stream=response.is_streaming,
            options=options | request.extra_body,
        )
        # `chat` would pass the tools through types that drop `anyOf`, `$ref` and nested properties from their schemas.
        result: Any = await self._sdk._request(
            dict, "POST", "/api/chat", json=response.sent_body, stream=response.is_streaming
        )
        if response.is_streaming:
            async with aclosing(result):
                async for chunk in result:
                    _read_chunk(chunk, response)
        else:
            _read_chunk(result, response)
        if response.stop_reason is None:
            raise ValueError("the response ended before the message was complete")
        _check_context(response.usage.input_tokens or 0, context_tokens)

    def list_adaptations(self, sent_body: Mapping[str, Any]) -> dict[str, str]:
        return {"think_without_level": r"think value"} if isinstance(sent_body.get("think"), str) else {}

    async def close(self) -> None:
        await self._sdk.close()  # type: ignore[no-untyped-call]

    async def _fetch_max_context(self) -> float:
        """Ollama caps the context at the length that the model was trained for."""
        if self._max_context_tokens is None:
            try:
                model_info = (await self._sdk.show(self.endpoint.name)).modelinfo or {}
            except ollama.ResponseError, ValueError:
                model_info = {}  # the chat request will report the cause
            lengths = [value for name, value in model_info.items() if name.endswith(".context_length")]
            self._max_context_tokens = max(lengths, default=float("inf"))
        return self._max_context_tokens


def _check_context(prompt_tokens: int, context_tokens: int) -> None:
    if prompt_tokens >= context_tokens - 1:
        raise ollama.ResponseError(
            f"a prompt of about {prompt_tokens:,} tokens does not fit in a context of {context_tokens:,}; "
            "use a model with a longer one, or lower story.recent_exchanges",
            413,
        )


def _encode_message(message: ChatMessage) -> dict[str, Any]:
    calls = [{"function": {"name": call.name, "arguments": call.parse_arguments()}} for call in message.tool_calls]
    tool_name = message.name if message.role == "tool" else None
    return drop_none(role=message.role, content=message.content, tool_calls=calls or None, tool_name=tool_name)


def _read_chunk(chunk: Mapping[str, Any], response: ChatResponse) -> None:
    message = chunk.get("message") or {}
    response.append_text(message.get("content"))
    response.count_reasoning(message.get("thinking"))
    for call in message.get("tool_calls") or ():
        arguments = msgspec.json.encode(call["function"].get("arguments") or {}).decode()
        response.tool_calls.append(ToolCall(call.get("id") or "", call["function"]["name"], arguments))
    if chunk.get("done"):
        response.stop_reason, response.usage = chunk.get("done_reason") or "stop", parse_ollama_usage(chunk)


connect = OllamaProvider
