"""Observes the raw responses of the AutoGen clients that users build themselves.

AutoGen's `CreateResult` drops refusals, costs, and cached and reasoning tokens. Its clients put the whole response
in an `LLMCallEvent`, so the constructor of that event is wrapped: a log handler would depend on the user's logging
configuration. The wrappers do nothing outside `observe_calls`.
"""

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, wraps
from typing import Any

from autogen_core.logging import LLMCallEvent, LLMStreamEndEvent
from msgspec.structs import replace

from fabula.agents.models import anthropic_messages, openai_chat
from fabula.agents.models.response import ChatResponse
from fabula.agents.models.usage import TokenUsage, parse_ollama_usage

_responses: ContextVar[list[ChatResponse] | None] = ContextVar("observed_responses", default=None)


@contextmanager
def observe_calls() -> Iterator[list[ChatResponse]]:
    """Collect the response of each call that an AutoGen client makes in this context."""
    _wrap_events()
    if "anthropic" in sys.modules:
        _wrap_anthropic_create()
    responses: list[ChatResponse] = []
    with _responses.set(responses):
        yield responses


def _parse_raw_response(body: dict[str, Any], usage: TokenUsage) -> ChatResponse:
    """Read a response of any of the three protocols. Of any other, only the `usage` that AutoGen found is known."""
    response = ChatResponse()
    if body.get("choices"):
        openai_chat.Reader(response, "").read_whole(body)
    elif body.get("type") == "message" and body.get("stop_reason"):
        anthropic_messages.Reader(response, "").read_whole(body)
    elif "done_reason" in body:
        response.stop_reason, response.usage = body["done_reason"], replace(parse_ollama_usage(body), cost_usd=0.0)
    else:
        response.usage = usage
    return response


@cache
def _wrap_events() -> None:
    for event_class in (LLMCallEvent, LLMStreamEndEvent):
        event_class.__init__ = _observe_event(event_class.__init__)  # type: ignore[method-assign]


def _observe_event(initialize: Callable[..., None]) -> Callable[..., None]:
    @wraps(initialize)
    def initialize_and_observe(event: Any, *arguments: Any, **fields: Any) -> None:
        initialize(event, *arguments, **fields)
        if (responses := _responses.get()) is not None:
            usage = TokenUsage(fields.get("prompt_tokens") or None, fields.get("completion_tokens") or None)
            responses.append(_parse_raw_response(fields.get("response") or {}, usage))

    return initialize_and_observe


@cache
def _wrap_anthropic_create() -> None:
    """AutoGen's Anthropic client always passes `temperature`, which the SDK now takes only in `extra_body`."""
    messages_class = sys.modules["anthropic"].resources.AsyncMessages
    create = messages_class.create
    removed_names = {"temperature", "top_p", "top_k"} - inspect.signature(create).parameters.keys()

    @wraps(create)
    def create_with_sampling(messages_resource: Any, **arguments: Any) -> Any:
        if _responses.get() is not None:
            sampling = {name: arguments.pop(name) for name in sorted(removed_names & arguments.keys())}
            arguments["extra_body"] = sampling | (arguments.get("extra_body") or {})
        return create(messages_resource, **arguments)

    messages_class.create = create_with_sampling
