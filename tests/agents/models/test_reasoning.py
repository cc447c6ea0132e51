"""The output limit and the effort setting, for models that reason before they answer."""

import pytest

from fabula import BadInput, aio, do
from support import stories
from support.provider import Answer, Error

ANSWER_TOKENS = 300
MODELS = ["openai/mock", "responses/mock", "anthropic/mock", "ollama/mock"]


def simulate_reasoning(provider, reasoning_tokens, style="reported", max_limit=None):
    def respond(request):
        limit, required_tokens = request.max_tokens, reasoning_tokens + ANSWER_TOKENS
        if max_limit and limit > max_limit:
            return Error(400, f"max_tokens is too large: {limit}. This model supports at most {max_limit} tokens")
        usage = {"prompt_tokens": 100, "completion_tokens": min(limit, required_tokens)}
        if style == "reported":
            usage["completion_tokens_details"] = {"reasoning_tokens": min(limit, reasoning_tokens)}
        usage = None if style == "no_usage" else usage
        thinking = "<think>" + "hm {so} " * (min(limit, reasoning_tokens) // 2) if style == "think_tags" else ""
        if limit <= reasoning_tokens:
            return Answer(thinking, stop="length", usage=usage)
        text = (thinking and f"{thinking}</think>") + request.answer().text
        return Answer(text, usage=usage) if limit >= required_tokens else Answer(text[:-20], stop="length", usage=usage)

    provider.respond = respond


async def list_statuses(episode):
    return [call.outcome.status for call in await stories.read_bodies(episode, "call")]


@pytest.mark.parametrize(
    ("model", "style"),
    [
        ("openai/mock", "reported"),
        ("openai/mock", "no_usage"),
        ("openai/mock", "think_tags"),
        ("anthropic/mock", "unreported"),
        ("ollama/mock", "unreported"),
    ],
)
async def test_model_with_4500_reasoning_tokens_is_truncated_once_in_a_14_turn_story(provider, model, style):
    simulate_reasoning(provider, 4_500, style)
    result = await stories.run(model=model, turns=14)
    statuses = await list_statuses(result.episode)
    assert (result.status, result.turns, result.fallbacks) == ("completed", 14, 0)
    assert statuses.count("truncated") == 1 and len(statuses) > 45
    assert (await aio.verify(result.episode)).identical
    assert (await aio.fork(result.episode, at=0)).model_calls == 0


@pytest.mark.parametrize("reasoning_tokens", [1_900, 20_000])
async def test_raised_limit_is_cached_per_model_and_consumes_no_retry(provider, reasoning_tokens):
    stories.write_config(retries=0)
    simulate_reasoning(provider, reasoning_tokens)
    first, second, other = [await stories.run(model=f"openai/{name}", turns=1) for name in ("a", "a", "b")]
    assert {(result.status, result.fallbacks) for result in (first, second, other)} == {("completed", 0)}
    truncated = ["truncated" in await list_statuses(result.episode) for result in (first, second, other)]
    assert truncated == [True, False, True]


async def test_limit_is_raised_before_truncation_when_reasoning_approaches_it(provider, complete):
    simulate_reasoning(provider, 1_500)
    for _ in range(2):
        assert (await complete("openai/mock", request={"max_tokens": 2_000})).status == "ok"
    assert [request.max_tokens for request in provider.requests] == [2_000, 10_192]


async def test_non_reasoning_model_keeps_the_default_limit(provider):
    await stories.run(turns=1)
    assert {request.max_tokens for request in provider.get_requests("architect")} == {2_000}


async def test_unbounded_reasoning_fails_at_the_maximum_limit(provider):
    stories.write_config(retries=0)
    simulate_reasoning(provider, 10**6)
    result = await stories.run()
    assert (result.status, "the limit was 34,768 tokens" in result.reason) == ("failed", True)
    assert [request.max_tokens for request in provider.requests] == [2_000, 10_192, 18_384, 34_768]


async def test_configured_max_tokens_is_never_raised(provider):
    stories.write_config(max_tokens=3_000)
    simulate_reasoning(provider, 4_500)
    assert (await stories.run()).status == "failed"
    assert {request.max_tokens for request in provider.requests} == {3_000}


@pytest.mark.parametrize("model", ["openai/mock", "anthropic/mock"])
async def test_limit_is_clamped_to_the_model_maximum(provider, model):
    simulate_reasoning(provider, 4_500, max_limit=8_192)
    result = await stories.run(model=model, turns=1)
    assert (result.status, result.fallbacks) == ("completed", 0)
    assert [request.max_tokens for request in provider.requests[:4]] == [2_000, 10_192, 8_192, 8_192]


@pytest.mark.parametrize(
    ("model", "effort", "expected"),
    [
        ("openai/mock", "high", {"reasoning_effort": "high", "max_tokens": 8_292}),
        ("openai/mock", "none", {"reasoning_effort": "none", "max_tokens": 100}),
        ("openrouter/vendor/mock", "low", {"reasoning": {"effort": "low"}}),
        ("responses/mock", "low", {"reasoning": {"effort": "low"}, "store": False}),
        ("anthropic/mock", "none", {"thinking": {"type": "disabled"}}),
        (
            "anthropic/mock",
            "max",
            {"thinking": {"type": "adaptive"}, "output_config": {"effort": "max", "format": "json_schema"}},
        ),
        ("ollama/mock", "none", {"think": False}),
        ("ollama/mock", "medium", {"think": "medium"}),
    ],
)
async def test_effort_is_sent_in_each_provider_format(complete, model, effort, expected):
    outcome = await complete(model, request={"reasoning_effort": effort})
    assert {name: outcome.sent[name] for name in expected} == expected


async def test_anthropic_model_without_effort_support_gets_a_thinking_budget(provider, complete):
    provider.respond = lambda request: (
        request.body["thinking"]["type"] == "adaptive"
        and Error(400, "adaptive thinking is not supported on this model")
    )
    outcome = await complete("anthropic/mock", request={"reasoning_effort": "medium"})
    assert (outcome.status, outcome.sent["thinking"]) == ("ok", {"type": "enabled", "budget_tokens": 4_096})
    assert "temperature" not in outcome.sent


@pytest.mark.parametrize("model", MODELS)
async def test_rejected_effort_is_an_error_and_is_not_dropped(provider, complete, model):
    provider.respond = lambda request: Error(400, '"mock" does not support thinking')
    outcome = await complete(model, request={"reasoning_effort": "low"})
    assert (outcome.status, outcome.requests, "does not support thinking" in outcome.detail) == ("rejected", 1, True)


async def test_effort_is_configurable_per_model_role_and_fork(provider):
    tables = '[models.m]\nmodel = "openai/mock"\nreasoning_effort = "low"\n[roles.judge]\nreasoning_effort = "high"'
    stories.write_config(tables)
    parent = await stories.run(model="m", turns=2)
    await aio.fork(parent.episode, do.Setting({"narrator.reasoning_effort": "none"}), at=2)
    assert [request.body["reasoning_effort"] for request in provider.get_requests("narrator")] == ["low", "low", "none"]
    assert provider.get_requests("judge")[0].body["reasoning_effort"] == "high"
    stories.write_config(tables.replace("high", "extreme"))
    with pytest.raises(BadInput, match=r"reasoning_effort.*extreme"):
        await stories.run()
