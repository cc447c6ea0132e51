import pytest

from fabula import Persona, aio
from support import stories
from support.provider import Error


async def test_world_is_built_in_stages_that_each_receive_the_full_persona(provider):
    persona = Persona(
        emotional_need="private need",
        seed="my orchard burned",
        background="a beekeeper",
        boundaries=("no wasps",),
        keywords=("cider",),
        language="Welsh",
    )
    result = await stories.run(persona, turns=1)
    event_types = [event.type for event in await stories.read_events(result.episode) if event.role == "architect"]
    assert [event_type for event_type in event_types if event_type != "call"] == (
        ["foundation", "setting", "characters", "outline", "review", "outline", "world", "reply"]
    )
    for request in provider.get_requests("architect") + provider.get_requests("narrator"):
        assert all(part in request.prompt for part in ("my orchard burned", "beekeeper", "no wasps", "cider", "Welsh"))


@pytest.mark.parametrize("stage", ["premise", "atmosphere", "protagonist", "acts", "secrets"])
async def test_failed_stage_fails_the_episode_and_resume_restarts_at_that_stage(provider, stage):
    provider.respond = lambda request: stage in request.fields and Error(400)
    failed = await stories.run(turns=1)
    assert (failed.status, failed.fallbacks, failed.scores) == ("failed", 0, None)
    provider.respond, request_count = lambda request: None, len(provider.requests)
    assert (await aio.resume("last")).status == "completed"
    assert stage in provider.requests[request_count].fields


@pytest.mark.parametrize("prompt", ["demanding editor", "Revise the acts"])
async def test_failed_review_keeps_the_original_acts(provider, prompt):
    provider.respond = lambda request: prompt in request.prompt and Error(400)
    result = await stories.run(turns=1)
    original, _, world = await stories.read_bodies(result.episode, "outline", "world")
    assert world.acts == original.acts
    assert result.fallbacks_by_role == {"architect": 1}


async def test_intake_calls_run_concurrently_and_answers_reach_the_prompts(provider):
    provider.delay_s = lambda request: 0.3 * (len(provider.requests) <= 2)
    async with aio.play("a walk", model=stories.MOCK, intake=True) as story:
        intake = await story.intake()
        assert provider.most_in_flight == 2
        await story.answer_intake(["keep it light"], [intake.keywords[0]])
        await story.say("1")
    for request in (provider.requests[2], *provider.get_requests("narrator")):
        assert "keep it light" in request.prompt and intake.keywords[0] in request.prompt
    assert (await aio.verify(story.episode)).identical


async def test_failed_intake_is_skipped(provider):
    provider.respond = lambda request: "questions" in request.fields and Error(400)
    result = await stories.run(turns=1, intake=True)
    assert (result.status, result.fallbacks) == ("completed", 1)
