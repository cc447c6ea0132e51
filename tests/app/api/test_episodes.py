import asyncio
import pydoc

import pytest

import fabula
from fabula import aio
from fabula.agents.story.narrator import Narrator
from support import stories
from support.servers import wait_until_async
from support.stories import MOCK


def test_every_async_function_has_a_blocking_equivalent():
    assert {name for name in dir(aio) if name[0].islower()} <= set(dir(fabula))
    assert all(callable(getattr(fabula, name)) for name in dir(aio) if name[0].islower())


def test_blocking_api_runs_reads_and_deletes_an_episode():
    events = []
    result = fabula.run(turns=2, on_event=lambda episode, event: events.append(event))
    assert events == [event for _, event in fabula.tail(result.episode)]
    assert fabula.ls() == [result]
    assert fabula.state(result.episode, "narrator", turn=1).turn == 1
    assert "This is turn 2" in fabula.call(result.episode, "2.narrator.call1").prompt["user"]
    assert fabula.resume(result.episode).model_calls == 0
    assert "append-only file" in fabula.delete(result.episode).may_remain
    assert fabula.ls() == []


async def test_blocking_api_works_inside_a_running_event_loop():
    with fabula.play("a walk", turns=1) as story:
        assert story.say("1").finale
    assert story.result.scores


def test_callback_exception_propagates_and_the_episode_is_resumable():
    with pytest.raises(ZeroDivisionError):
        fabula.run(turns=9, on_event=lambda episode, event: 1 / (event.turn - 1))
    assert fabula.resume("last").status == "completed"


def test_exception_in_a_play_block_pauses_the_episode():
    with pytest.raises(ZeroDivisionError), fabula.play("a walk") as story:
        story.say("1")
        raise ZeroDivisionError
    with fabula.play_on("last") as story:
        assert story.say("1").turn == 2


async def test_state_restored_from_the_log_equals_the_state_passed_to_act():
    states_by_turn = {}

    class SpyNarrator(Narrator):
        async def act(self, state, message, context):
            states_by_turn[context.turn] = state
            return await super().act(state, message, context)

    result = await aio.run(turns=4, use={"narrator": SpyNarrator})
    assert (await aio.state(result.episode, "narrator", 2, allow=[SpyNarrator])).memory == states_by_turn[3].memory


async def test_leave_cancels_the_current_turn_and_sends_no_further_request(provider):
    provider.delay_s = lambda request: 600 * (request.role == "narrator")
    async with aio.play("a walk", model=MOCK) as story:
        say_task = asyncio.create_task(story.say("hello"))
        await wait_until_async(lambda: provider.get_requests("narrator"))
        await story.leave()
    with pytest.raises(fabula.FabulaError):
        await say_task
    assert (story.result.status, story.result.ending, story.result.turns) == ("completed", "left", 0)
    assert provider.requests[-1].role == "narrator"
    assert (await aio.verify(story.episode)).identical


async def test_leave_completes_the_episode_during_world_generation(provider):
    provider.delay_s = lambda request: 600
    async with aio.play("a walk", model=MOCK) as story:
        await story.leave()
    assert story.result.status == "completed"
    assert (await aio.verify(story.episode)).identical


async def test_pause_during_a_turn_keeps_the_input_and_resume_replies_to_it(provider):
    provider.delay_s = lambda request: 600 * (request.role == "narrator")
    async with aio.play("a walk", model=MOCK) as story:
        say_task = asyncio.create_task(story.say("my careful words"))
        await wait_until_async(lambda: provider.get_requests("narrator"))
        say_task.cancel()
    assert story.result.status == "paused"
    provider.delay_s = lambda request: 0
    async with aio.play_on("last") as story:
        assert (await story.reply()).turn == 1
    assert "my careful words" in provider.get_requests("narrator")[1].prompt


async def test_concurrent_messages_each_get_a_reply(provider):
    async with aio.play("a walk", model=MOCK) as story:
        replies = await asyncio.gather(story.say("one"), story.say("two"))
    assert [reply.turn for reply in replies] == [1, 2]


async def test_tail_of_a_running_episode_has_no_missing_or_duplicate_events(provider):
    provider.delay_s = lambda request: 0.02
    run_task = asyncio.create_task(stories.run())
    await wait_until_async(lambda: len(provider.requests) > 3)
    live_events = await stories.read_events("last")
    assert live_events == await stories.read_events((await run_task).episode)


async def test_tail_of_all_episodes_filters_by_role_and_type(shared_redis):
    tail = aio.tail(roles=["narrator"], types=["reply"])
    first_event_task = asyncio.ensure_future(anext(tail))
    await wait_until_async(shared_redis.client.pubsub_numpat)
    results = await asyncio.gather(aio.run(turns=1), aio.run(turns=1))
    events = [await first_event_task, await anext(tail)]
    await tail.aclose()
    assert {(episode, event.id) for episode, event in events} == {
        (result.episode, "1.narrator.1") for result in results
    }


@pytest.mark.parametrize("module", [fabula, aio])
def test_help_lists_the_public_functions_and_classes(module):
    text = pydoc.render_doc(module, renderer=pydoc.plaintext)
    assert all(name in text for name in (" effect(", "class PlayerSession", "life_bench("))
