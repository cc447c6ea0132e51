"""Anthropic, and servers that are compatible with its Messages API."""

from collections.abc import Mapping
from typing import Any
from urllib.parse import urlsplit

import anthropic

from fabula.agents.models import anthropic_messages
from fabula.agents.models.chat import ChatRequest
from fabula.agents.models.choice import Endpoint
from fabula.agents.models.credentials import Credentials
from fabula.agents.models.hosted import Adaptations, HostedProvider
from fabula.agents.models.response import ChatResponse
from fabula.agents.models.transport import build_sdk_options, read_result

# An agent may pass settings that only other providers have, and this API rejects any field that it does not know.
_EXTRA_FIELDS = ("top_p", "top_k", "stop_sequences", "metadata", "thinking")
_SCHEMA_ERROR = r"structured output|schema|grammar"


class AnthropicProvider(HostedProvider):
    default_max_tokens = 16_384

    def __init__(self, endpoint: Endpoint, credentials: Credentials) -> None:
        super().__init__(endpoint, credentials)
        self._sdk = anthropic.AsyncAnthropic(
            **build_sdk_options(anthropic, credentials, urlsplit(credentials.url).path)
        )

    async def send(self, request: ChatRequest, adaptations: Adaptations, response: ChatResponse) -> None:
        """`post` is used because `messages.create` has no `temperature`, which older models still accept."""
        stream = response.is_streaming and "no_stream" not in adaptations
        body = anthropic_messages.build_body(request, self.endpoint, adaptations, stream=stream)
        response.sent_body = body | {
            name: request.extra_body[name] for name in _EXTRA_FIELDS if name in request.extra_body
        }
        result = await self._sdk.post(
            anthropic_messages.PATH,
            body=response.sent_body,
            cast_to=object,
            stream=stream,
            stream_cls=anthropic.AsyncStream[object],
        )
        reader = anthropic_messages.Reader(response, self.endpoint.model, request.schema)
        await read_result(result, reader, stream=stream)

    def list_adaptations(self, sent_body: Mapping[str, Any]) -> dict[str, str]:
        output_config, last_tool = sent_body.get("output_config", {}), sent_body.get("tools", [{}])[-1]
        candidates = (
            ("no_temperature", "temperature" in sent_body, r"temperature"),
            ("thinking_budget", "effort" in output_config, r"effort|adaptive|thinking\.type"),
            ("answer_tool", "format" in output_config, rf"output[_ ](config|format)|{_SCHEMA_ERROR}"),
            ("no_eager_streaming", "eager_input_streaming" in last_tool, r"eager_input_streaming"),
            ("no_strict_tool", "strict" in last_tool, rf"strict|{_SCHEMA_ERROR}"),
            ("no_forced_tool", last_tool.get("name") == anthropic_messages.ANSWER_TOOL, r"tool_choice"),
            ("no_stream", sent_body.get("stream"), r"\bstream(ing)?\b"),
        )
        return {name: pattern for name, applies, pattern in candidates if applies}

    async def close(self) -> None:
        await self._sdk.close()


connect = AnthropicProvider
