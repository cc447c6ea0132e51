"""Provider behaviour, tested through each real SDK client against a mock HTTP server."""

import json
import time
from dataclasses import replace
from email.utils import formatdate

import pytest

from fabula import BadInput, aio
from fabula.agents.models.errors import parse_retry_after
from support import stories
from support.provider import Answer, Error, Page
from support.servers import find_free_port, wait_until_async

KEY = "sk-test-0123456789abcdef"
MODELS = ["openai/mock", "openrouter/vendor/mock", "anthropic/mock", "ollama/mock:7b"]
WITH_AND_WITHOUT_STREAMING = pytest.mark.parametrize("stream", [False, True])


@pytest.mark.parametrize("model", MODELS)
async def test_story_streams_completes_and_replays_on_each_provider(provider, model):
    drafts = []
    provider.respond = lambda request: request.role == "narrator" and replace(request.answer(), piece_delay_s=0.015)
    async with aio.play("a walk", model=model, turns=2, on_text=drafts.append) as story:
        await story.reply()
        drafts.clear()
        reply = await story.say("1")
        assert len(drafts) > 5
        assert all(later.startswith(earlier) for earlier, later in zip(drafts, drafts[1:], strict=False))
        assert reply.narration.startswith(drafts[0]) and len(drafts[-1]) > len(reply.narration) / 2
        await story.say("2")
    result = story.result
    assert (result.status, result.fallbacks, result.model_calls) == ("completed", 0, len(provider.requests))
    assert result.usage.input_tokens == 100 * result.model_calls
    assert result.usage.output_tokens == 20 * result.model_calls
    assert (await aio.verify(result.episode)).identical


async def test_every_schema_is_strict(provider):
    def assert_strict(schema):
        assert set(schema) <= {"type", "properties", "required", "additionalProperties", "items", "enum"} | {
            "minItems",
            "maxItems",
            "minimum",
            "maximum",
        }
        if schema["type"] == "object":
            assert schema["additionalProperties"] is False
            assert schema["required"] == list(schema["properties"])
        for subschema in [*schema.get("properties", {}).values(), *filter(None, [schema.get("items")])]:
            assert_strict(subschema)

    await stories.run(turns=5, intake=True)
    assert {request.role for request in provider.requests} == set(stories.ROLES)
    for request in provider.requests:
        assert request.body["response_format"]["json_schema"]["strict"] is True
        assert request.schema["type"] == "object"
        assert_strict(request.schema)


@WITH_AND_WITHOUT_STREAMING
@pytest.mark.parametrize(
    ("model", "answer", "status"),
    [
        ("openai/mock", Answer('{"text": "he', stop="length"), "truncated"),
        ("openai/mock", Answer(refusal="I cannot help with that."), "refused"),
        ("openai/mock", Answer(stop="content_filter"), "filtered"),
        ("openai/mock", Error(400, "The response was filtered", code="content_filter"), "filtered"),
        ("openai/mock", Answer(), "empty"),
        ("anthropic/mock", Answer('{"text": "he', stop="max_tokens"), "truncated"),
        ("anthropic/mock", Answer(stop="refusal"), "refused"),
        ("anthropic/mock", Answer(stop="end_turn"), "empty"),
        ("ollama/mock", Answer('{"text": "he', stop="length"), "truncated"),
        ("ollama/mock", Answer(), "empty"),
        ("responses/mock", Answer('{"text": "he', stop="length"), "truncated"),
        ("responses/mock", Answer(refusal="I cannot help with that."), "refused"),
        ("responses/mock", Answer('{"text": "hi"}', stop="content_filter"), "filtered"),
        ("responses/mock", Answer(), "empty"),
        # Ollama's Responses endpoint reports `completed` at the limit.
        ("responses/mock", Answer("Once upon", usage={"prompt_tokens": 9, "completion_tokens": 100}), "truncated"),
        ("openai/mock", Answer('{"text": "hi"}', stop="content_filter: PROHIBITED_CONTENT"), "filtered"),
        ("openai/mock", Answer('{"text": "hi"}', stop="model_length"), "truncated"),
        ("openai/mock", Answer('{"text": "hi"}', stop="insufficient_system_resource"), "error"),
        ("anthropic/mock", Answer('{"text": "hi"}', stop="schema_enforcement_failed"), "error"),
    ],
)
async def test_truncated_refused_filtered_and_empty_responses_are_distinguished(
    provider, complete, model, answer, status, stream
):
    provider.respond = lambda request: answer
    assert (await complete(model, stream)).status == status


async def test_rejected_parameters_are_adapted_once_and_sent_parameters_are_logged(provider, complete):
    def respond(request):
        if "max_tokens" in request.body:
            return Error(400, "Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens' instead.")
        return Error(400, "Unsupported value: 'temperature'") if "temperature" in request.body else None

    provider.respond = respond
    first, second = await complete("openai/mock"), await complete("openai/mock")
    assert (first.status, first.requests, second.requests) == ("ok", 3, 1)
    assert second.sent == {
        "model": "mock",
        "max_completion_tokens": 100,
        "response_format": "json_schema",
        "stream": False,
    }


@pytest.mark.parametrize(
    ("model", "rejected"),
    [
        ("openai/mock", "response_format"),
        ("openai/mock", "stream_options"),
        ("anthropic/mock", "temperature"),
        ("responses/mock", "temperature"),
        ("responses/mock", "json_schema"),
        ("anthropic/mock", "output_config"),
    ],
)
async def test_request_is_retried_without_a_rejected_feature(provider, complete, model, rejected):
    provider.respond = lambda request: (
        Error(400, f"{rejected} is not supported") if rejected in json.dumps(request.body) else Answer('{"text": "hi"}')
    )
    outcome = await complete(model, stream=True)
    assert (outcome.status, json.loads(outcome.text), outcome.requests > 1) == ("ok", {"text": "hi"}, True)


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize(
    ("status", "expected"), [(500, "error"), (429, "throttled"), (400, "rejected"), (404, "blocked")]
)
async def test_sdk_retries_are_disabled(provider, complete, model, status, expected):
    provider.respond = lambda request: Error(status)
    assert (await complete(model)).status == expected
    assert len(provider.requests) == 1


@pytest.mark.parametrize("name", ["gemini-2.5-pro", "claude-sonnet-4", "Llama-4"])
async def test_model_name_does_not_select_the_base_url(provider, complete, name):
    assert (await complete(f"openai/{name}")).status == "ok"
    assert provider.requests[0].body["model"] == name


async def test_unreachable_provider_is_a_retryable_error(complete):
    outcome = await complete("openai/mock", base_url=f"http://127.0.0.1:{find_free_port()}/v1")
    assert (outcome.status, outcome.detail[:33]) == ("error", "no usable response from 127.0.0.1")


async def test_reasoning_field_is_neither_streamed_nor_stored(provider, complete):
    provider.respond = lambda request: Answer('{"text": "hi"}', reasoning='{"text": "secret"}')
    streamed_texts = []
    outcome = await complete("openai/mock", stream=True, on_text=streamed_texts.append)
    assert streamed_texts == [outcome.text] == ['{"text": "hi"}']


def test_parse_retry_after_accepts_seconds_or_a_date():
    assert parse_retry_after("2.5") == 2.5
    assert parse_retry_after(formatdate(time.time() + 30, usegmt=True)) == pytest.approx(30, abs=5)
    assert [parse_retry_after(header) for header in (None, "soon", "nan", "-3")] == [None, None, None, 0]


async def test_retry_waits_for_the_retry_after_header(provider):
    stories.write_config(backoff_s=0)
    provider.respond = lambda request: len(provider.requests) == 1 and Error(429, headers={"Retry-After": "0.4"})
    first, second, *_ = await stories.read_events((await stories.run(turns=1)).episode, "call")
    assert second.at - second.body.latency_s >= first.at + 0.39


@pytest.mark.parametrize(
    ("error", "expected_error"),
    [
        (
            Error(401, f"Incorrect API key provided: {KEY[:10]}***"),
            r"Incorrect API key provided: \[hidden\]; check OPENAI_API_KEY",
        ),
        (Error(429, "You exceeded your quota", code="insufficient_quota"), "You exceeded your quota; add credit"),
        (Error(404, "no such model"), "no such model; check the URL and the name 'mock'"),
    ],
)
async def test_account_or_configuration_error_is_resumable_without_retry_or_fallback(
    provider, monkeypatch, error, expected_error
):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    provider.respond = lambda request: request.role == "memory" and error
    with pytest.raises(BadInput, match=expected_error):
        await stories.run()
    assert len(provider.get_requests("memory")) == 1
    provider.respond = lambda request: None
    result = await aio.resume("last")
    assert (result.status, result.fallbacks) == ("completed", 0)
    assert KEY[:10].encode() not in await stories.read_export("last")
    assert (await aio.verify("last")).identical


async def test_api_key_echoed_by_provider_is_redacted_in_the_log(provider, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", f" {KEY}\n")
    stories.write_config(backoff_s=0)
    provider.respond = lambda request: request.role == "memory" and Error(500, request.headers["authorization"])
    await stories.run()
    assert provider.requests[0].headers["authorization"] == f"Bearer {KEY}"
    log = await stories.read_export("last")
    assert b"Bearer [hidden]" in log
    assert KEY.encode() not in log


async def test_api_key_is_sent_to_a_configured_base_url_only_with_api_key_env(provider, complete, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    await complete("openai/mock", base_url=f"{provider.url}/v1")
    await complete("openai/mock", base_url=f"{provider.url}/v1", api_key_env="OPENAI_API_KEY")
    assert [KEY in request.headers["authorization"] for request in provider.requests] == [False, True]


async def test_missing_api_key_is_reported_before_an_episode_is_created():
    with pytest.raises(BadInput, match="needs a key; set ANTHROPIC_API_KEY"):
        await aio.run(model="anthropic/some-model")
    assert await aio.ls() == []


async def test_api_key_in_environment_does_not_select_a_model(provider, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    assert (await aio.run(turns=1)).stand_in
    assert provider.requests == []


async def test_ollama_context_is_sized_to_the_prompt(provider, complete):
    await complete("ollama/mock", user="word " * 20_000)
    options = provider.requests[0].body["options"]
    assert options["num_ctx"] > 25_000
    assert options["num_predict"] == 100


async def test_prompt_that_ollama_would_truncate_is_rejected(provider, complete):
    provider.context_tokens = 2_048
    outcome = await complete("ollama/mock", user="word " * 5_000)
    assert outcome.status == "rejected"
    assert "does not fit in a context of 2,048" in outcome.detail
    assert provider.requests == []
    provider.respond = lambda request: Answer("{}", usage={"prompt_tokens": 2_048})
    assert (await complete("ollama/mock")).status == "rejected"


@pytest.mark.parametrize("model", MODELS)
async def test_stream_is_closed_on_timeout(provider, model):
    stories.write_config("[roles.narrator]\ntimeout_s = 0.5\nretries = 0")
    provider.respond = lambda request: request.role == "narrator" and Answer("{" + " " * 40_000, piece_delay_s=0.05)
    async with aio.play("a walk", model=model) as story:
        with pytest.raises(Exception, match="narrator failed at turn 1: timeout"):
            await story.say("1")
        await wait_until_async(lambda: provider.get_requests("narrator")[0].abandoned)


async def test_admin_key_in_environment_is_never_sent(provider, complete, monkeypatch):
    monkeypatch.setenv("OPENAI_ADMIN_KEY", "sk-admin-0123456789")
    await complete("openai/mock")
    assert provider.requests[0].headers["authorization"] == "Bearer none"


async def test_streaming_is_disabled_after_the_server_ignores_it(provider, complete):
    provider.can_stream = False
    outcomes = [await complete("openai/mock", stream=True) for _ in range(2)]
    assert [(outcome.status, outcome.requests) for outcome in outcomes] == [("ok", 2), ("ok", 1)]


@pytest.mark.parametrize(
    ("page", "status", "expected_detail"),
    [
        (Page("<html>Log in</html>", "text/html"), "error", "not JSON"),
        (Page('{"choices": []}'), "error", "no choices"),
        (Page('{"choices": [{'), "error", "not valid JSON"),
        (Page('{"error": {"code": 401, "message": "no"}}'), "blocked", "no; check OPENAI_API_KEY"),
    ],
)
async def test_http_200_without_an_answer_reports_the_cause(provider, complete, page, status, expected_detail):
    provider.respond = lambda request: page
    outcome = await complete("openai/mock")
    assert outcome.status == status and expected_detail in outcome.detail


async def test_url_password_echoed_by_server_is_redacted(provider, complete):
    provider.respond = lambda request: Error(500, request.headers["authorization"])
    outcome = await complete("openai/mock", base_url=provider.url.replace("//", "//u:SECRET%40pw@") + "/v1")
    assert "Basic [hidden]" in outcome.detail
