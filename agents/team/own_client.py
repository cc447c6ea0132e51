"""Calls through an AutoGen client that the user built, with the outcomes and accounting of built-in providers."""

import asyncio
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from autogen_core.models import ChatCompletionClient, LLMMessage
from msgspec.structs import replace
from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from fabula.agents.models.chat import ChatRequest, ToolCall
from fabula.agents.models.choice import Endpoint, ModelChoice
from fabula.agents.models.credentials import SECRET_NAME, Credentials, compute_endpoint_id
from fabula.agents.models.errors import classify_error, parse_error
from fabula.agents.models.prices import add_cost, estimate_cancelled_call
from fabula.agents.models.response import ChatResponse
from fabula.agents.models.usage import TokenUsage
from fabula.agents.team.conversion import build_strict_schema, convert_message, get_output_type, validate_output
from fabula.agents.team.observation import observe_calls
from fabula.bus.log.events import Outcome
from fabula.bus.log.redaction import Redactor
from fabula.bus.log.requests import compute_key
from fabula.bus.log.summary import Usage
from fabula.bus.runtime.context import CallInterrupted

# The settings of a client that every provider takes, and those that only OpenAI's protocol has.
_COMMON_SETTINGS = ("temperature", "top_p", "max_tokens", "max_completion_tokens", "num_predict")
_OPENAI_SETTINGS = ("seed", "stop", "frequency_penalty", "presence_penalty", "parallel_tool_calls")


def get_client_settings(
    client: ChatCompletionClient, *, include_structured: bool = False
) -> tuple[str, dict[str, Any]]:
    """Return the client's model and its sampling settings, which AutoGen keeps apart from its key.

    With `include_structured`, add a digest of the settings that are lists or mappings. They may hold secrets.
    """
    configured_client = getattr(client, "client", client) if include_structured else client  # inside a cache
    create_args = {
        name: value for name, value in getattr(configured_client, "_create_args", {}).items() if value is not None
    }
    settings = {name: value for name, value in create_args.items() if isinstance(value, str | int | float)}
    structured = {name: create_args[name] for name in create_args.keys() - {*settings, "extra_headers", "timeout"}}
    if include_structured and any(structured.values()):
        settings["other_settings"] = compute_key(
            to_jsonable_python(structured, fallback=lambda value: type(value).__name__)
        )
    return str(settings.pop("model", type(client).__name__)), settings


def get_portable_settings(client: ChatCompletionClient, choice: ModelChoice, has_tools: bool) -> dict[str, Any]:
    """Return the settings of `client` that also apply to `choice`, the model that replaces it."""
    create_args = getattr(getattr(client, "client", client), "_create_args", {})
    settings = {**create_args, **dict(create_args.get("options") or {})}
    provider = Endpoint(choice.id).provider
    names = [*_COMMON_SETTINGS, *(_OPENAI_SETTINGS if provider in ("openai", "azure", "openrouter") else ())]
    if not has_tools and "parallel_tool_calls" in names:
        names.remove("parallel_tool_calls")
    return {name: settings[name] for name in names if settings.get(name) is not None}


def add_sampling(
    client: ChatCompletionClient, extra_arguments: Mapping[str, Any], sampling: Mapping[str, Any]
) -> dict[str, Any]:
    """Return `extra_arguments` with the values in `sampling`, under the names that `client` uses."""
    client = getattr(client, "client", client)
    create_args = getattr(client, "_create_args", {})
    is_ollama = ".ollama." in type(client).__module__
    limit_name = (
        "num_predict"
        if is_ollama
        else "max_completion_tokens"
        if "max_completion_tokens" in create_args
        else "max_tokens"
    )
    values = {limit_name if name == "max_tokens" else name: value for name, value in sampling.items()}
    if is_ollama:
        values = {"options": {**dict(create_args.get("options") or {}), **extra_arguments.get("options", {}), **values}}
    return {**extra_arguments, **values}


class UserEndpoint:
    """Calls `client`. Its price is that of the model of the same name in `endpoints`, or else the table's.

    Its settings are read once for each run. With `is_current`, they include those that Fabula 0.1 did not record.
    """

    def __init__(self, client: ChatCompletionClient, endpoints: Sequence[Endpoint], *, is_current: bool) -> None:
        self._client, self._uncached_client, self._endpoints = client, getattr(client, "client", client), endpoints
        self._credentials = _extract_credentials(self._uncached_client)
        self.model_name, self.settings = get_client_settings(client, include_structured=is_current)
        names = [get_client_settings(candidate)[0] for candidate in (self._uncached_client, client)]
        self._endpoint = _find_endpoint(names, self._credentials.url, endpoints)
        sdk = getattr(self._uncached_client, "_client", None)
        base_url = getattr(sdk, "base_url", None) or getattr(getattr(sdk, "_client", None), "base_url", "")
        self.endpoint_id = compute_endpoint_id(str(base_url))

    def estimate_call(self, messages: Sequence[LLMMessage]) -> Outcome:
        """Return the outcome of a call that is cancelled before any response."""
        return estimate_cancelled_call(self._endpoint, _estimate_input_tokens(messages))

    async def call(self, messages: Sequence[LLMMessage], arguments: Mapping[str, Any]) -> Outcome:
        client, uncached_client, endpoint, credentials = (
            self._client,
            self._uncached_client,
            self._endpoint,
            self._credentials,
        )
        output_type = get_output_type(arguments)
        if output_type and type(getattr(uncached_client, "_client", None)).__module__.startswith("openai"):
            arguments = _replace_output_type(arguments, output_type)
        with observe_calls() as responses:
            try:
                result = await client.create(messages, **arguments)
            except asyncio.CancelledError:
                raise CallInterrupted(self.estimate_call(messages)) from None
            except Exception as error:  # the SDKs and AutoGen raise many types
                credentials = _extract_credentials(uncached_client)  # a key may have been refreshed
                outcome = _classify_failure(error, responses, _estimate_input_tokens(messages), endpoint, credentials)
            else:
                response = responses[-1] if responses else ChatResponse()
                if not responses:
                    response.usage = TokenUsage(
                        result.usage.prompt_tokens or None, result.usage.completion_tokens or None
                    )
                response.stop_reason, response.state = response.stop_reason or result.finish_reason, None
                calls = [] if isinstance(result.content, str) else result.content
                response.text = result.content if isinstance(result.content, str) else ""
                response.tool_calls = [ToolCall(call.id, call.name, call.arguments) for call in calls]
                outcome = response.build_outcome(response.usage.input_tokens or _estimate_input_tokens(messages))
                if output_type and outcome.status == "ok" and not calls:
                    outcome = validate_output(outcome, output_type)
                if result.thought:
                    outcome = replace(outcome, more=outcome.more | {"thought": result.thought})
                if result.cached and not responses and uncached_client is not client:  # no request was sent
                    return Outcome(outcome.status, outcome.text, outcome.detail, more=outcome.more)
        if len(responses) > 1:  # a custom client may make several calls for one answer
            return credentials.secrets.redact_outcome(add_nested_usage(outcome, responses, self._endpoints))
        return credentials.secrets.redact_outcome(add_cost(replace(outcome, requests=1), endpoint))


def build_redactor(clients: Iterable[ChatCompletionClient]) -> Redactor:
    return Redactor(
        key for client in clients for key in _extract_credentials(getattr(client, "client", client)).other_keys
    )


def add_nested_usage(outcome: Outcome, responses: Sequence[ChatResponse], endpoints: Sequence[Endpoint]) -> Outcome:
    """Charge `outcome` with the model calls that were made to produce it, as by a client that a tool holds."""
    if not responses:
        return outcome
    usage = Usage()
    for response in responses:
        nested = response.add_usage(Outcome("ok", requests=1), estimated_input_tokens=0)
        usage.add_outcome(add_cost(nested, _find_endpoint([response.served_model], "", endpoints)))
    return replace(
        outcome,
        requests=usage.calls,
        input_tokens=usage.input_tokens,
        output_tokens=usage.output_tokens,
        cached_tokens=usage.cached_tokens,
        reasoning_tokens=usage.reasoning_tokens,
        cost_usd=None if usage.unpriced_calls else usage.cost_usd,
        is_estimate=bool(usage.estimated_calls),
        served_model=responses[-1].served_model,
    )


def _replace_output_type(arguments: Mapping[str, Any], output_type: type[BaseModel]) -> dict[str, Any]:
    """Send the class as a schema. Given the class, the OpenAI SDK raises on a bad answer, and its usage is lost."""
    json_schema = {"name": output_type.__name__, "strict": True, "schema": build_strict_schema(output_type)}
    response_format = {"response_format": {"type": "json_schema", "json_schema": json_schema}}
    extra_arguments = {**(arguments.get("extra_create_args") or {}), **response_format}
    return {**arguments, "json_output": None, "extra_create_args": extra_arguments}


def _classify_failure(
    error: Exception, responses: Sequence[ChatResponse], input_tokens: int, endpoint: Endpoint, credentials: Credentials
) -> Outcome:
    provider_error = parse_error(error)
    outcome = classify_error(provider_error, endpoint, credentials)
    if responses or provider_error.is_generation_failure:  # it was billed
        return (responses[-1] if responses else ChatResponse()).add_usage(outcome, input_tokens)
    return outcome


def _estimate_input_tokens(messages: Sequence[LLMMessage]) -> int:
    converted = tuple(converted for message in messages for converted in convert_message(message, {}))
    return ChatRequest(converted).estimate_input_tokens()


def _find_endpoint(names: Sequence[str], url: str, endpoints: Sequence[Endpoint]) -> Endpoint:
    priced = (endpoint for endpoint in endpoints if endpoint.input_usd_per_million is not None)
    unconfigured = Endpoint(f"agentchat/{names[0]}", url or None)
    return next((endpoint for endpoint in priced if endpoint.name in names), unconfigured)


def _extract_credentials(client: ChatCompletionClient) -> Credentials:
    """Return what the vendor's SDK inside `client` would send."""
    sdk = getattr(client, "_client", None)
    headers = getattr(sdk, "default_headers", None) or getattr(getattr(sdk, "_client", None), "headers", {})
    values = [getattr(sdk, "api_key", None), *(value for name, value in headers.items() if SECRET_NAME.search(name))]
    keys = tuple(value.rpartition(" ")[2] for value in values if isinstance(value, str))
    return Credentials(str(getattr(sdk, "base_url", "")), key_env="the agent's own key", other_keys=keys)
