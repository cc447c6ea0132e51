"""OpenAI, Azure OpenAI, OpenRouter and compatible servers, through Chat Completions or Responses."""

import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import parse_qs, quote, urlsplit

import openai

from fabula.agents.models import openai_chat, openai_responses
from fabula.agents.models.chat import ChatRequest
from fabula.agents.models.choice import Endpoint
from fabula.agents.models.credentials import Credentials
from fabula.agents.models.hosted import Adaptations, HostedProvider
from fabula.agents.models.response import ChatResponse
from fabula.agents.models.transport import build_sdk_options, read_result

_FORMAT_ERROR = r"response_format|text\.format|json_schema|json_object|structured output|schema|grammar"
_NOT_ABOUT_TOOLS = r"^(?!.*(for function|tools[\[.]))"


class OpenAIProvider(HostedProvider):
    def __init__(self, endpoint: Endpoint, credentials: Credentials) -> None:
        super().__init__(endpoint, credentials)
        url = urlsplit(credentials.url)
        has_api_version = "api-version" in parse_qs(url.query)
        # Azure's portal shows the URL of the operation, not the base URL.
        full_path = url.path.rstrip("/")
        path = full_path.removesuffix(openai_chat.PATH).removesuffix(openai_responses.PATH)
        self._api = endpoint.api or (openai_responses.API if full_path.endswith(openai_responses.PATH) else None)
        if endpoint.provider == "azure" and path in ("", "/openai"):
            path = f"/openai/deployments/{quote(endpoint.name, safe='')}" if has_api_version else "/openai/v1"
        # Azure's dated versions serve Chat Completions under the deployment's path, and Responses above it.
        base_path = re.sub(r"(?<=/openai)/deployments/[^/]+$", "", path)
        self._paths = {
            openai_chat.API: path.removeprefix(base_path) + openai_chat.PATH,
            openai_responses.API: openai_responses.PATH,
        }
        self._headers: dict[str, Any] = {}
        is_entra_token = credentials.key.startswith("eyJ")
        if (endpoint.provider == "azure" or has_api_version) and credentials.key and not is_entra_token:
            self._headers = {"api-key": credentials.key, "Authorization": openai.Omit()}
        self._sdk = openai.AsyncOpenAI(**build_sdk_options(openai, credentials, base_path))

    async def send(self, request: ChatRequest, adaptations: Adaptations, response: ChatResponse) -> None:
        """Responses are read as plain JSON, which is faster than the SDK's types and keeps servers' extensions."""
        uses_responses = self._api == openai_responses.API or "responses_api" in adaptations
        protocol = openai_responses if uses_responses else openai_chat
        stream = response.is_streaming and "no_stream" not in adaptations
        response.sent_body = (
            protocol.build_body(request, self.endpoint, adaptations, stream=stream) | request.extra_body
        )
        result: Any = await self._sdk.post(
            self._paths[protocol.API],
            options={"security": {"bearer_auth": True}, "headers": self._headers},  # never OPENAI_ADMIN_KEY
            body=response.sent_body,
            cast_to=object,
            stream=stream,
            stream_cls=openai.AsyncStream[object],
        )
        await read_result(result, protocol.Reader(response, self.endpoint.model), stream=stream)

    def list_adaptations(self, sent_body: Mapping[str, Any]) -> dict[str, str]:
        output_format = sent_body.get("response_format") or sent_body.get("text", {}).get("format") or {}
        format_error = f"{_NOT_ABOUT_TOOLS}.*({_FORMAT_ERROR})"
        has_names = any("name" in message for message in sent_body.get("messages", ()))
        candidates = (
            ("responses_api", self._api is None, r"v1/responses|responses (api|endpoint)"),
            (
                "max_completion_tokens",
                "max_tokens" in sent_body,
                r"max_completion_tokens|(unsupported|unknown|unrecognized).{0,40}max_tokens",
            ),
            ("no_temperature", "temperature" in sent_body, r"temperature"),
            ("no_stream_usage", "stream_options" in sent_body, r"stream_options|include_usage"),
            ("no_encrypted_reasoning", "include" in sent_body, r"encrypted.content"),
            ("json_object", output_format.get("type") == "json_schema", format_error),
            ("no_response_format", output_format.get("type") == "json_object", format_error),
            ("no_message_names", has_names, r"^(?=.*messages).*\bname\b"),
            ("no_stream", sent_body.get("stream"), r"\bstream(ing)?\b"),
        )
        return {name: pattern for name, applies, pattern in candidates if applies}

    async def close(self) -> None:
        await self._sdk.close()


connect = OpenAIProvider
