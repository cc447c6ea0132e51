from fabula import aio
from support import stories
from support.provider import Error
from support.stories import MOCK, is_narrator_turn


async def test_memory_is_updated_every_turn_and_summary_every_third_turn(provider):
    result = await stories.run(turns=8)
    assert [turn for turn, request in enumerate(provider.get_requests("memory")) if "summary" in request.fields] == [
        3,
        6,
    ]
    memory = (await aio.state(result.episode, "memory", 4)).memory
    answer = provider.get_requests("memory")[4].build_default_answer()
    assert (memory.profile.needs, memory.story.goal) == (answer["user_needs"], answer["goal"])
    assert [step.turn for step in memory.journey] == [1, 2, 3, 4]
    assert memory.summary == provider.get_requests("memory")[3].build_default_answer()["summary"]


async def test_refusal_is_retained_when_memory_fails(provider):
    def respond(request):
        if request.role == "memory":
            return Error(400)
        return is_narrator_turn(request, 1) and request.answer(user_signal="refusal")

    stories.write_config("[story]\nrecent_exchanges = 1")
    provider.respond = respond
    async with aio.play("a walk", model=MOCK) as story:
        for text in ("not the cellar", "1", "1", "1"):
            await story.say(text)
    assert 'Refused: The user said: "not the cellar"' in provider.get_requests("narrator")[-1].prompt


async def test_long_story_has_bounded_prompts_retained_boundaries_and_linear_log_size(provider):
    provider.respond = lambda request: is_narrator_turn(request, 2) and request.answer(user_signal="refusal")
    short = await stories.run(turns=14)
    provider.requests.clear()
    long = await stories.run(turns=140)
    assert (long.turns, long.fallbacks) == (140, 0)
    for role in ("narrator", "memory", "planning", "artifact", "user"):
        sizes = [len(request.prompt) for request in provider.get_requests(role)]
        assert max(sizes) <= 1.1 * max(sizes[: len(sizes) // 4]), role
    last_prompt = provider.get_requests("narrator")[-1].prompt
    assert "No talk of moving on" in last_prompt
    assert provider.get_requests("memory")[2].build_default_answer()["refused"] in last_prompt
    assert len(await stories.read_export(long.episode)) <= 12 * len(await stories.read_export(short.episode))
