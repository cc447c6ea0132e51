"""Usage, cost and budgets, in each usage format and each kind of episode."""

import pytest
from autogen_agentchat.agents import AssistantAgent
from autogen_agentchat.teams import RoundRobinGroupChat
from hypothesis import given, strategies as st

from fabula import BadInput, aio
from fabula.agents.models.choice import Endpoint
from fabula.agents.models.prices import compute_cost
from fabula.agents.models.usage import TokenUsage, parse_anthropic_usage, parse_openai_usage
from fabula.cli.views import describe_usage
from support import stories
from support.provider import Answer, Error

BASE = {"prompt_tokens": 100, "completion_tokens": 50}
BYOK = BASE | {"cost": 0, "is_byok": True, "cost_details": {"upstream_inference_cost": 0.25}}
HIDDEN_REASONING = BASE | {"total_tokens": 1_650}
PRICES = {"input_usd_per_million": 2, "output_usd_per_million": 10}
MAX_CALLS_IN_FLIGHT = 3  # Memory, Planning and the user


def report_usage(provider, usage):
    provider.respond = lambda request: Answer(request.answer().text, usage=usage)


def build_team(client):
    return RoundRobinGroupChat([AssistantAgent(name, client) for name in ("first", "second")], max_turns=20)


async def run_episode(kind, model):
    if kind == "team":
        return await aio.run_team(build_team, "Talk", model=model)
    if kind == "life":
        return await aio.run("travel_007", model=model, use=dict.fromkeys(("planning", "memory", "user"), model))
    return await stories.run(model=model, turns=5)


@pytest.mark.parametrize("kind", ["story", "life", "team"])
@pytest.mark.parametrize(
    ("model", "usage", "limit", "call_count"),
    [
        ("openrouter/vendor/mock", BYOK, "cost_usd = 0.5", 2),
        ("openrouter/vendor/mock", BASE | {"cost": 0.25}, "daily_cost_usd = 0.3", 2),
        ("openai/mock", HIDDEN_REASONING, "tokens = 3000", 2),
        ("openai/mock", None, "tokens = 30", 1),
        ("openai/gpt-4o", BASE, "cost_usd = 0.001", 2),
        ("anthropic/claude-sonnet-4-5", BASE | {"cache_read_input_tokens": 10_000}, "cost_usd = 0.005", 2),
    ],
)
async def test_budget_overshoot_is_bounded_by_in_flight_calls(provider, kind, model, usage, limit, call_count):
    stories.write_config(f"[limits]\n{limit}")
    report_usage(provider, usage)
    result = await run_episode(kind, model)
    assert (result.status, result.fallbacks) == ("suspended", 0)
    assert call_count <= len(provider.requests) < call_count + (MAX_CALLS_IN_FLIGHT if kind == "life" else 1)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("model", "usage", "expected"),
    [
        ("openrouter/vendor/mock", BYOK, (100, 50, 0, 0, 0.25)),
        ("openrouter/vendor/mock", BYOK | {"cost": 0.0125}, (100, 50, 0, 0, 0.2625)),
        ("openrouter/vendor/mock", BYOK | {"cost": 0.25, "is_byok": False}, (100, 50, 0, 0, 0.25)),
        ("openrouter/vendor/mock", BASE | {"cost": 0, "is_byok": True}, (100, 50, 0, 0, 0.0007)),
        ("openai/mock", HIDDEN_REASONING, (100, 1_550, 0, 1_500, 0.0157)),
        ("openai/mock", BASE | {"completion_tokens_details": {"reasoning_tokens": 30}}, (100, 50, 0, 30, 0.0007)),
        ("openai/mock", BASE | {"completion_tokens_details": {"reasoning_tokens": 950}}, (100, 1_000, 0, 950, 0.0102)),
        ("openai/mock", BASE | {"cost_in_usd_ticks": 37_756_000}, (100, 50, 0, 0, 0.0037756)),
        ("openai/mock", BASE | {"prompt_cache_hit_tokens": 80}, (100, 50, 80, 0, 0.00058)),
        ("responses/mock", BASE | {"prompt_tokens_details": {"cached_tokens": 80}}, (100, 50, 80, 0, 0.00058)),
        (
            "anthropic/mock",
            BASE | {"cache_read_input_tokens": 1_000, "cache_creation_input_tokens": 200},
            (1_300, 50, 1_000, 0, 0.0018),
        ),
    ],
)
async def test_each_usage_format_is_counted(provider, complete, model, usage, expected, stream):
    report_usage(provider, usage)
    outcome = await complete(model, stream, **PRICES, cached_input_usd_per_million=0.5, cache_write_usd_per_million=3)
    counts = (outcome.input_tokens, outcome.output_tokens, outcome.cached_tokens, outcome.reasoning_tokens)
    assert (*counts, outcome.cost_usd) == pytest.approx(expected)
    assert not outcome.is_estimate


@pytest.mark.parametrize("model", ["openai/mock", "responses/mock", "anthropic/mock", "ollama/mock"])
@pytest.mark.parametrize("usage", [None, {"prompt_tokens": None, "completion_tokens": None}, {"prompt_tokens": 0}])
async def test_missing_usage_is_estimated_and_labelled(provider, complete, model, usage):
    provider.respond = lambda request: Answer("x" * 300, usage=usage)
    for stream in (False, True):
        outcome = await complete(model, stream, user="y" * 590, **PRICES)
        assert (outcome.status, outcome.input_tokens, outcome.output_tokens) == ("ok", 200, 100)
        assert (outcome.is_estimate, outcome.cost_usd) == (True, pytest.approx(0.0014))


async def test_reports_label_estimates(provider):
    report_usage(provider, None)
    report = await aio.show((await stories.run(turns=1)).episode)
    assert report.usage.estimated_calls == len(provider.requests) == sum(row.is_estimate for row in report.calls)
    assert f"estimated for {len(provider.requests)} calls" in describe_usage(report.usage)


async def test_timed_out_call_is_charged_an_estimate(provider):
    stories.write_config("[roles.architect]\ntimeout_s = 0.2\nretries = 0")
    provider.delay_s = lambda request: 60
    (call,) = await stories.read_bodies((await stories.run(model="openai/gpt-4o")).episode, "call")
    assert (call.outcome.status, call.outcome.is_estimate) == ("timeout", True)
    assert (
        call.outcome.cost_usd == pytest.approx(call.outcome.input_tokens * 2.5e-6) and call.outcome.input_tokens > 200
    )


async def test_rejected_request_is_not_charged(provider, complete):
    provider.respond = lambda request: Error(500)
    outcome = await complete("openai/gpt-4o")
    assert (outcome.input_tokens, outcome.cost_usd) == (None, None)


def test_price_lookup_uses_cached_tokens_host_and_served_model():
    usage = TokenUsage(1_000, 100, cached_tokens=800)
    assert compute_cost(Endpoint("openai/gpt-4o"), usage) == pytest.approx(0.0025)
    assert compute_cost(Endpoint("azure/my-deployment"), usage, "gpt-4o-2024-08-06") == pytest.approx(0.0025)
    assert compute_cost(Endpoint("openai/llama-3.3-70b-versatile", "https://api.groq.com/openai/v1"), usage) > 0
    assert compute_cost(Endpoint("openai/mock"), usage) is None
    assert compute_cost(Endpoint("ollama/gpt-4o"), usage) == 0


@pytest.mark.parametrize("model", ["openrouter/vendor/mock", "azure/mock"])
async def test_cost_limit_suspends_on_an_unpriced_response(provider, monkeypatch, model):
    monkeypatch.setenv("AZURE_OPENAI_API_KEY", "azure-key-0123456789")
    stories.write_config("[limits]\ncost_usd = 1")
    with pytest.raises(BadInput, match=f"price of {model} is not known"):
        await stories.run(model=model)
    assert len(provider.requests) == 1


async def test_worker_with_a_cost_limit_accepts_only_priced_models(provider):
    stories.write_config("[limits]\ndaily_cost_usd = 0.001")
    async with aio.worker():
        stories.write_config()
        unpriced = await stories.run(turns=1)
        priced = await stories.run(model="openai/gpt-4o")
    assert (unpriced.on_fleet, priced.on_fleet, priced.status, priced.model_calls) == (False, True, "suspended", 3)


async def test_feedback_parsing_respects_the_budget(provider):
    episode = (await stories.run(turns=1)).episode
    stories.write_config("[limits]\ndaily_tokens = 100")
    provider.requests.clear()
    with pytest.raises(Exception, match="daily_tokens = 100 is exhausted"):
        await aio.feedback(episode, "I regret it.", model=stories.MOCK)
    assert provider.requests == []
    stories.write_config()
    assert (await aio.feedback(episode, "I regret it.", model=stories.MOCK)).reader == stories.MOCK


USAGE_KEYS = st.sampled_from([*BYOK, *HIDDEN_REASONING, "input_tokens", "output_tokens", "prompt_tokens_details"])
USAGE_VALUES = st.none() | st.integers() | st.floats() | st.text(max_size=2)


@given(st.dictionaries(USAGE_KEYS, USAGE_VALUES | st.fixed_dictionaries({"cached_tokens": USAGE_VALUES})))
def test_parsed_usage_is_never_negative_or_infinite(reported):
    for usage in (parse_openai_usage(reported), parse_anthropic_usage(reported)):
        assert 0 <= usage.reasoning_tokens <= (usage.output_tokens or 0)
        assert 0 <= (usage.cost_usd or 0) < float("inf")
        assert 0 <= compute_cost(Endpoint("openai/mock", **PRICES), usage) < float("inf")


async def test_interrupted_stream_does_not_mark_the_model_unpriced(provider):
    def respond(request):
        is_first_reply = request.role == "narrator" and len(provider.get_requests("narrator")) == 1
        error = {"code": 502, "message": "upstream failed"} if is_first_reply else None
        return Answer(request.answer().text, usage=BASE | {"cost": 0.001}, error_event=error)

    provider.respond = respond
    stories.write_config("[limits]\ncost_usd = 1", backoff_s=0)
    result = await stories.run(model="openrouter/vendor/mock", turns=1)
    assert (result.status, result.usage.unpriced_calls) == ("completed", 1)
