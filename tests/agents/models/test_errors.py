"""How providers' errors are classified, and that their reasons are kept."""

import json

import pytest

from fabula import BadInput, aio
from support import stories
from support.provider import Answer, Error, Page

SPENDING_CAP = "You have reached your specified API usage limits. You will regain access on 2027-02-01 at 00:00 UTC"
GROQ_FAILURE = "Failed to generate JSON. Please adjust your prompt. See 'failed_generation' for more details"


@pytest.mark.parametrize(
    ("model", "error", "status"),
    [
        ("anthropic/mock", Error(400, SPENDING_CAP), "blocked"),
        (
            "openai/mock",
            Error(400, "Billing hard limit has been reached", code="billing_hard_limit_reached"),
            "blocked",
        ),
        ("openrouter/vendor/mock", Error(402, "Insufficient credits"), "blocked"),
        ("openrouter/vendor/mock", Error(402, "Insufficient credits for now", {"Retry-After": "1"}), "throttled"),
        ("openai/mock", Error(403, "Country, region, or territory not supported"), "blocked"),
        ("openai/mock", Error(404, "This model is only supported in v1/responses"), "blocked"),
        ("anthropic/mock", Error(400, "Output blocked by content filtering policy"), "filtered"),
        ("ollama/mock", Error(404, "model 'mock' not found"), "blocked"),
        ("openai/mock", Error(400, GROQ_FAILURE, code="json_validate_failed"), "error"),
    ],
)
async def test_error_is_classified_and_keeps_the_provider_message(provider, complete, model, error, status):
    provider.respond = lambda request: error
    outcome = await complete(model)
    assert (outcome.status, error.message in outcome.detail) == (status, True)
    assert "key" not in outcome.detail.lower()


async def test_error_message_is_extracted_from_gemini_list_and_openrouter_metadata(provider, complete):
    error = {"code": 400, "message": "Provider returned error", "metadata": {"raw": "unknown field x"}}
    provider.respond = lambda request: Page(json.dumps({"error": error}))
    assert "Provider returned error: unknown field x" in (await complete("openrouter/vendor/mock")).detail
    provider.respond = lambda request: Page('[{"error": {"code": 400, "message": "bad part"}}]', status=400)
    assert (await complete("openai/mock")).detail.endswith(": bad part")


async def test_spending_cap_during_judging_suspends_the_episode(provider):
    provider.respond = lambda request: request.role == "judge" and Error(400, SPENDING_CAP)
    with pytest.raises(BadInput, match="regain access on 2027-02-01"):
        await stories.run(model="anthropic/mock", turns=1)
    assert (await aio.show("last")).status == "suspended"
    provider.respond = lambda request: None
    assert (await aio.resume("last")).scores


@pytest.mark.parametrize(
    ("model", "event", "status"),
    [
        ("openrouter/vendor/mock", {"code": 429, "message": "slow down"}, "throttled"),
        ("openai/mock", {"code": "429", "message": "slow down"}, "throttled"),
        ("openai/mock", {"code": "rate_limit_exceeded", "message": "slow down"}, "throttled"),
        ("responses/mock", {"code": "rate_limit_exceeded", "message": "slow down"}, "throttled"),
        ("anthropic/mock", {"type": "rate_limit_error", "message": "slow down"}, "throttled"),
        ("anthropic/mock", {"type": "overloaded_error", "message": "slow down"}, "error"),
        ("ollama/mock", {"message": "slow down"}, "error"),
    ],
)
async def test_error_event_in_stream_is_classified_and_partial_text_is_charged(
    provider, complete, model, event, status
):
    provider.respond = lambda request: Answer('{"text": "hi"}', error_event=event)
    outcome = await complete(model, stream=True)
    assert (outcome.status, "slow down" in outcome.detail, outcome.text) == (status, True, "")
    assert outcome.is_estimate and outcome.output_tokens == 5


async def test_rate_limits_in_streams_do_not_consume_retries(provider):
    stories.write_config(backoff_s=0)
    throttled = Answer(error_event={"code": 429, "message": "slow down"})
    provider.respond = lambda request: (
        request.role == "narrator" and len(provider.get_requests("narrator")) <= 4 and throttled
    )
    assert (await stories.run(turns=1)).status == "completed"
    assert len(provider.get_requests("narrator")) == 5


@pytest.mark.parametrize("model", ["responses/mock", "anthropic/mock", "ollama/mock"])
async def test_incomplete_stream_is_an_error(provider, complete, model):
    streams = {
        "responses": 'data: {"type": "response.output_text.delta", "delta": "{}"}\n\n',
        "anthropic": 'event: e\ndata: {"type": "content_block_start", "index": 0, '
        '"content_block": {"type": "text", "text": "{}"}}\n\n',
        "ollama": '{"message": {"content": "{}"}, "done": false}\n',
    }
    provider.respond = lambda request: Page(streams[request.protocol], "text/event-stream")
    outcome = await complete(model, stream=True)
    assert (outcome.status, "ended before" in outcome.detail) == ("error", True)


async def test_failed_generation_is_retried_with_the_same_parameters(provider):
    stories.write_config(backoff_s=0)
    generation = {"failed_generation": '{"title": "The temperature of the stream, flagged in the schema'}
    error = Error(400, GROQ_FAILURE, code="json_validate_failed", extra_fields=generation)
    provider.respond = lambda request: len(provider.requests) == 1 and error
    assert (await stories.run(turns=1)).status == "completed"
    assert provider.requests[0].body == provider.requests[1].body
    assert all("temperature" in request.body and request.schema for request in provider.requests)
