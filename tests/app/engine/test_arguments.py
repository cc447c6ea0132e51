"""API arguments are normalized, or rejected before any model call."""

import asyncio
import threading

import pytest

from fabula import BadInput, aio, life
from support import stories
from support.actors import FunctionActor, Go


async def test_answer_intake_accepts_a_single_answer_and_keyword():
    async with aio.play("a walk", intake=True) as story:
        with pytest.raises(BadInput, match="`answers=` has 9 items"):
            await story.answer_intake(["yes"] * 9)
        await story.answer_intake("Monday morning", "sea")
        await story.reply()
    (answered,) = await stories.read_bodies("last", "intake_answered")
    assert ([answer for _, answer in answered.answers], answered.keywords) == (["Monday morning"], ("sea",))


async def test_run_cast_accepts_a_single_input():
    actors = {"only": FunctionActor(lambda _: asyncio.sleep(0, ""))}
    assert (await aio.run_cast(actors, Go())).status == "completed"
    with pytest.raises(BadInput, match="`inputs=` contains a float"):
        await aio.run_cast(actors, 1.5)


async def test_fork_rejects_a_model_that_no_role_uses():
    episode = (await aio.run("travel_007")).episode
    with pytest.raises(BadInput, match="no role of this episode uses a model"):
        await aio.fork(episode, model="nonsense")


async def test_life_measure_on_a_story_is_rejected_before_any_call(provider):
    episode = (await stories.run(turns=1)).episode
    provider.requests.clear()
    with pytest.raises(BadInput, match="unknown measure 'passes' for a story episode"):
        await aio.effect(episode, at=1, say="I wait.", on="passes")
    with pytest.raises(BadInput, match="unknown measure 'utility' for a story episode"):
        await aio.ablate(["kiln"], on="utility", model=stories.MOCK)
    assert provider.requests == []


async def test_rating_alone_determines_whether_an_episode_failed():
    episodes = {}
    for rating in (5, 1):
        async with aio.life_play("a trip with a budget of 1200") as consultation:
            await consultation.reply()
            while (await consultation.say("yes")).action.kind != "commit":
                pass
        episodes[rating] = consultation.result.episode
        await aio.feedback(episodes[rating], f"{rating} out of 5")
    assert await aio.life_failures("sheet.csv") == [episodes[1]]


async def test_benchmark_runs_outside_the_event_loop_thread():
    threads = set()

    class FirstPlanPolicy(life.Policy):
        def decide(self, view):
            threads.add(threading.current_thread())
            return life.propose([options[0] for options in view.domain.slots.values()])

    await aio.life_bench([FirstPlanPolicy], domains=["travel"], issues=1)
    assert threads and threading.current_thread() not in threads


@pytest.mark.parametrize(
    ("text", "expected"), [("1,5 out of 5", 1.5), ("4.5/5", 4.5), ("3 stars", 3), ("We left on 1/5", None)]
)
async def test_feedback_parses_decimal_ratings_and_ignores_dates(text, expected):
    result = await aio.feedback((await aio.run(turns=1)).episode, text)
    assert result.read.get("explicit_satisfaction") == expected


async def test_destructive_option_must_be_a_boolean():
    with pytest.raises(BadInput, match="`with_forks=` is 'no'"):
        await aio.delete("last", with_forks="no")
