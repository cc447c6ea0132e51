import asyncio
from pathlib import Path

import pytest

from fabula import aio, do
from support import stories
from support.servers import wait_until_async
from support.stories import MOCK, read_transcript

USER_INPUTS = ["first words", "second words", "third words", "last words"]


async def read_user_messages(episode):
    return [(entry.speaker, entry.text) for entry in await read_transcript(episode) if entry.kind == "user"]


@pytest.fixture
async def human_episode(provider):
    provider.never_repeats = True
    async with aio.play("a walk", profile="a retired pilot", model=MOCK, turns=4, intake=True) as story:
        await story.answer_intake(["keep it light"])
        for text in USER_INPUTS:
            await story.say(text)
            if text == USER_INPUTS[0]:
                await wait_until_async(lambda: story.artifacts)
                await story.use_artifact("turn it over")
    provider.requests.clear()
    return story.episode


@pytest.mark.parametrize("at", [0, 1, 2, 3, 4, "0.architect.call4", "2.memory.1", "2.user.2"])
async def test_recorded_input_is_reused_until_the_fork_diverges(human_episode, at):
    fork = await aio.fork(human_episode, at=at)
    assert (fork.status, fork.model_calls, fork.user_stand_in) == ("completed", 0, False)
    assert await read_transcript(fork.episode) == await read_transcript(human_episode)
    assert (await aio.verify(fork.episode)).divergence is None


async def test_labelled_substitute_user_continues_from_the_profile_after_divergence(provider, human_episode):
    fork = await aio.fork(human_episode, do.Resample(event="2.narrator.call1"), at=1)
    user_messages = await read_user_messages(fork.episode)
    assert user_messages[:2] == [("User", text) for text in USER_INPUTS[:2]]
    assert [speaker for speaker, _ in user_messages[2:]] == ["Simulated stand-in"] * 2
    assert fork.user_stand_in and "a retired pilot" in provider.get_requests("user")[0].prompt
    assert not any("stand-in" in request.prompt or USER_INPUTS[2] in request.prompt for request in provider.requests)
    Path("fork.jsonl").write_bytes(await stories.read_export(fork.episode))
    assert (await aio.verify("fork.jsonl")).identical
    second_fork = await aio.fork(fork.episode, at=1)
    assert (second_fork.model_calls, await read_user_messages(second_fork.episode)) == (0, user_messages)


async def test_user_recorded_reuses_input_after_divergence(provider, human_episode):
    fork = await aio.fork(human_episode, at=2, say="other words", user="recorded")
    assert [text for _, text in await read_user_messages(fork.episode)] == [
        USER_INPUTS[0],
        "other words",
        *USER_INPUTS[2:],
    ]
    assert (fork.user_stand_in, provider.get_requests("user")) == (False, [])


async def test_user_person_continues_a_fork_of_a_human_or_simulated_episode(human_episode):
    for parent in (human_episode, (await stories.run(turns=4)).episode):
        fork = await aio.fork(parent, at=3, user="person")
        assert (fork.status, fork.turns) == ("paused", 2)
        async with aio.play_on(fork.episode) as story:
            assert (await story.say("my new words")).turn == 3
        assert (await aio.verify(fork.episode)).identical
        assert await read_user_messages((await aio.fork(fork.episode, at=1)).episode) == await read_user_messages(
            fork.episode
        )


@pytest.mark.parametrize("leaves", [False, True])
async def test_fork_without_interventions_stops_where_the_human_stopped(provider, leaves):
    async with aio.play("a walk", model=MOCK, use={"artifact": "off"}) as story:
        await story.say("hello")
        await wait_until_async(lambda: len(provider.get_requests("planning")) == 2 and not provider.in_flight)
        await asyncio.sleep(0.1)
        if leaves:
            await story.leave()
    for at in (0, 1, 2):
        fork = await aio.fork(story.episode, at=at)
        assert (fork.status, fork.model_calls) == (story.result.status, 0)
        assert await read_transcript(fork.episode) == await read_transcript(story.episode)


async def test_effect_on_a_human_episode_completes_and_scores_every_sample(human_episode):
    effect = await aio.effect(human_episode, use={"memory": "off"}, at=3, pairs=2)
    assert (effect.samples, effect.failed_samples) == (2, 0)


async def test_both_arms_of_an_effect_get_the_substitute_user_after_the_cut(provider):
    async with aio.play("a walk", model=MOCK, turns=3) as story:  # the mock repeats, so the control arm never diverges
        for text in USER_INPUTS[:3]:
            await story.say(text)
    effect = await aio.effect(story.episode, at=1, say="other words", pairs=1)
    speakers = [speaker for speaker, _ in await read_user_messages(effect.pairs[0].control.episode)]
    assert (speakers, effect.user_stand_in) == (["User", "Simulated stand-in", "Simulated stand-in"], True)
