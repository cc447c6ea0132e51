import asyncio

import pytest

from fabula import BadInput, aio
from support import stories
from support.provider import Answer


async def test_invalid_answer_is_retried_with_the_validation_error(provider):
    invalid_lines = [{"speaker": "A stranger", "text": "Hello."}]
    provider.respond = lambda request: (
        len(provider.get_requests("narrator")) == 1
        and request.role == "narrator"
        and (request.answer(lines=invalid_lines))
    )
    result = await stories.run(turns=1)
    assert result.status == "completed"
    assert "Invalid enum value 'A stranger'" in provider.get_requests("narrator")[1].prompt


async def test_parseable_truncated_answer_is_retried_with_max_tokens_doubled(provider):
    def respond(request):
        if request.role == "narrator" and len(provider.get_requests("narrator")) == 1:
            return Answer(request.answer(narration="cut").text, stop="length")

    provider.respond = respond
    result = await stories.run(turns=1)
    first, second = (request.body["max_tokens"] for request in provider.get_requests("narrator"))
    assert second == 2 * first
    assert "cut" not in [entry.text for entry in await stories.read_transcript(result.episode)]


async def test_model_is_configurable_per_role(provider):
    stories.write_config(
        """
        model = "openai/general"
        [models.strict]
        model = "anthropic/careful"
        temperature = 0.1
        [roles.judge]
        model = "strict"
        [roles.memory]
        model = "ollama/small"
        max_tokens = 321
        """
    )
    await aio.run(turns=2, use={"planning": "openai/planner"})
    models = {request.role: request.body["model"] for request in provider.requests}
    assert (models["narrator"], models["judge"], models["memory"], models["planning"]) == (
        "general",
        "careful",
        "small",
        "planner",
    )
    assert provider.get_requests("judge")[0].body["temperature"] == 0.1
    assert provider.get_requests("memory")[0].body["options"]["num_predict"] == 321


@pytest.mark.parametrize(("limit", "max_calls"), [("calls = 12", 12), ("tokens = 1440", 14), ("cost_usd = 1.44", 14)])
async def test_exhausted_budget_suspends_and_resume_repeats_no_call(provider, limit, max_calls):
    priced_model_table = (
        '[models.m]\nmodel = "openai/mock"\ninput_usd_per_million = 1000\noutput_usd_per_million = 1000\n'
    )
    stories.write_config(f"{priced_model_table}[limits]\n{limit}")
    suspended = await stories.run(model="m", turns=5)
    assert (suspended.status, suspended.fallbacks) == ("suspended", 0)
    assert 12 <= len(provider.requests) == suspended.model_calls <= max_calls
    stories.write_config(priced_model_table)
    resumed = await aio.resume(suspended.episode)
    assert resumed.status == "completed"
    assert len({request.prompt for request in provider.requests}) == suspended.model_calls + resumed.model_calls


async def test_cost_limit_is_rejected_for_an_unpriced_model(provider):
    stories.write_config("[limits]\ncost_usd = 1")
    with pytest.raises(BadInput, match="price of openai/mock is not known"):
        await stories.run()


@pytest.mark.parametrize("table", ["[limits]", '[models.m]\nmodel = "openai/mock"'])
async def test_concurrency_limit_applies_across_episodes_and_queue_time_does_not_time_out(provider, table):
    stories.write_config(f"{table}\nconcurrency = 2", timeout_s=5)
    provider.delay_s = lambda request: 0.01
    model = "m" if "models" in table else stories.MOCK
    results = await asyncio.gather(*(stories.run(model=model, turns=1) for _ in range(5)))
    assert {result.status for result in results} == {"completed"}
    assert provider.most_in_flight == 2


async def test_offline_model_is_labelled_deterministic_and_depends_on_the_request():
    first, same, other = [await aio.run(turns=3, seed=seed) for seed in (1, 1, 2)]
    transcript = await stories.read_transcript(first.episode)
    assert transcript == await stories.read_transcript(same.episode) != await stories.read_transcript(other.episode)
    assert first.stand_in and first.scores.stand_in
    assert all("stand-in" in entry.text for entry in transcript if entry.kind == "narration")
    async with aio.play("a walk") as story:
        assert (await story.say("I don't want to go in there")).user_signal == "refusal"
        assert "open the gate" in (await story.say("I open the gate")).narration
