"""Workers that run in the test process."""

import asyncio
import gc
from contextlib import AsyncExitStack

import pytest

from fabula import BadInput, aio, do
from fabula.agents.story.roles import STORY_ROLES
from fabula.bus.runtime.episode import Episode
from support.provider import Error
from support.servers import wait_until_async

MODEL = "openai/mock"


async def read_transcript(episode):
    return (await aio.show(episode)).transcript


async def read_status(episode):
    return (await aio.show(episode)).status


async def wait_for_status(episode, status):
    while await read_status(episode) != status:
        await asyncio.sleep(0.01)


async def test_runs_forks_and_effects_on_a_worker_match_local_results():
    async def run_operations():
        run = await aio.run(turns=4)
        fork = await aio.fork(run.episode, at=2, say="I leave the lamp on")
        effect = await aio.effect(run.episode, at=3, use={"memory": "off"}, pairs=3)
        transcripts = [await read_transcript(result.episode) for result in (run, fork)]
        return (run.on_fleet, fork.on_fleet), [*transcripts, run.model_calls, fork.model_calls, effect.effect]

    local_on_fleet, local_results = await run_operations()
    async with aio.worker() as worker:
        remote_on_fleet, remote_results = await run_operations()
    assert (local_on_fleet, remote_on_fleet) == ((False, False), (True, True))
    assert remote_results == local_results
    assert worker.info.tally.stops == {"completed": 2 + 2 * 3}


async def test_story_with_one_worker_per_role_matches_a_single_worker_run(provider):
    provider.respond = lambda request: Error(400) if request.role == "memory" else None
    async with aio.worker() as owner, AsyncExitStack() as stack:
        single = await aio.run(model=MODEL, turns=4)
        role_workers = [await stack.enter_async_context(aio.worker(roles=[role])) for role in STORY_ROLES]
        await wait_until_async(lambda: len(owner._dispatcher.registry.workers) == 1 + len(role_workers))
        distributed = await aio.run(model=MODEL, turns=4)
    assert all(worker.info.tally.acts_for_others for worker in role_workers)
    assert await read_transcript(distributed.episode) == await read_transcript(single.episode)
    assert (distributed.scores, distributed.usage, distributed.fallbacks) == (
        single.scores,
        single.usage,
        single.fallbacks,
    )
    assert distributed.fallbacks > 0
    assert (await aio.verify(distributed.episode)).identical


async def test_waiting_story_is_unloaded_and_resumes_on_another_worker(provider):
    drafts = []
    async with AsyncExitStack() as stack:
        async with aio.worker() as first:
            story = await stack.enter_async_context(aio.play("A new town", model=MODEL, on_text=drafts.append))
            await story.reply()
            await wait_for_status(story.episode, "waiting")
            await wait_until_async(lambda: not first.info.episodes)
            gc.collect()
            assert not [
                instance for instance in gc.get_objects() if type(instance) is Episode and instance.id == story.episode
            ]
        async with aio.worker() as second, aio.worker(roles=["narrator"]) as narrator:
            await wait_until_async(lambda: len(second._dispatcher.registry.workers) == 2)
            provider.respond = lambda request: request.role == "narrator" and delay_chunks(request.answer())
            drafts.clear()
            reply = await story.say("I unpack")
    assert reply.turn == 1 and second.info.tally.events and narrator.info.tally.acts_for_others
    assert len(drafts) > 1 and reply.narration.startswith(drafts[1])
    assert await read_status(story.episode) == "paused"


def delay_chunks(answer):
    answer.piece_delay_s = 0.01
    return answer


async def test_fleet_player_can_answer_intake_retry_a_failed_turn_and_leave(provider, tmp_path):
    (tmp_path / "fabula.toml").write_text("[roles.narrator]\nretries = 0\n")
    async with aio.worker(), aio.play("A new town", model=MODEL, intake=True) as story:
        assert (await story.intake()).questions
        await story.answer_intake(["By train"])
        await story.reply()
        provider.respond = lambda request: request.role == "narrator" and Error(500)
        with pytest.raises(Exception, match="narrator failed at turn 1"):
            await story.say("These words get no answer")
        provider.respond = lambda request: None
        assert (await story.say("These do")).turn == 2
        provider.delay_s = lambda request: 60 * (request.role == "narrator")
        say_task = asyncio.create_task(story.say("And these are cut short"))
        await wait_until_async(lambda: "cut short" in provider.requests[-1].prompt)
        await story.leave()
        say_task.cancel()
    assert (story.result.status, story.result.ending, story.result.on_fleet) == ("completed", "left", True)
    assert (await aio.verify(story.episode)).identical


async def test_call_that_outlasts_three_lease_periods_is_sent_once(provider, monkeypatch):
    monkeypatch.setenv("FABULA_LEASE_S", "1.5")
    provider.delay_s = lambda request: 4.6 * (request.role == "narrator")
    async with aio.worker() as first, aio.worker() as second, aio.worker(roles=["narrator"]):
        result = await aio.run(model=MODEL, turns=1)
    assert result.status == "completed" and len(provider.get_requests("narrator")) == 1
    assert first.info.tally.takeovers == second.info.tally.takeovers == 0


async def test_draining_worker_finishes_in_flight_calls_and_none_is_resent(provider):
    provider.delay_s = lambda request: 0.05
    async with aio.worker():
        results = [await aio.run(model=MODEL, turns=3, seed=seed, detach=True) for seed in range(3)]
        await wait_until_async(lambda: provider.get_requests("narrator"))
    assert {await read_status(result.episode) for result in results} == {"queued"}
    async with aio.worker():
        for result in results:
            await wait_for_status(result.episode, "completed")
    request_count, provider.delay_s = len(provider.requests), lambda request: 0
    assert not any(request.abandoned for request in provider.requests)
    assert request_count == 3 * (await aio.run(model=MODEL, turns=3)).model_calls


async def test_interactive_episode_has_priority_over_queued_batch_jobs(provider):
    provider.delay_s = lambda request: 0.01
    async with aio.worker(capacity=2):
        batch = [await aio.run(model=MODEL, turns=8, seed=seed, detach=True) for seed in range(6)]
        async with aio.play("A new town", model=MODEL) as story:
            await story.reply()
            assert await read_status(batch[-1].episode) == "queued"
            assert (await aio.fleet_status()).queued_batch >= 3


async def test_pause_removes_an_episode_from_its_worker_and_resume_resubmits_it(provider):
    provider.delay_s = lambda request: 60 * (request.role == "narrator")
    async with aio.worker() as worker:
        episode = (await aio.run(model=MODEL, turns=2, detach=True)).episode
        await wait_until_async(lambda: provider.get_requests("narrator"))
        with pytest.raises(BadInput, match="fabula pause"):
            await aio.delete(episode)
        assert (await aio.pause(episode)).status == "paused"
        await wait_until_async(lambda: provider.get_requests("narrator")[0].abandoned and not worker.info.episodes)
        provider.delay_s = lambda request: 0
        resumed = await aio.resume(episode)
    assert (resumed.status, resumed.on_fleet) == ("completed", True)


async def test_live_intervention_is_delivered_to_an_episode_on_a_fleet(provider):
    provider.delay_s = lambda request: 0.03
    async with aio.worker():
        episode = (await aio.run(model=MODEL, turns=14, detach=True)).episode
        with pytest.raises(BadInput, match="has no model ollama/other"):
            await aio.intervene(episode, use={"narrator": "ollama/other"})
        delivery = await aio.intervene(episode, do.Say("Words from outside"))
        provider.delay_s = lambda request: 0
        await aio.resume(episode)
    assert (delivery.turn, "Words from outside") in [(line.turn, line.text) for line in await read_transcript(episode)]


async def test_authentication_error_on_a_worker_is_raised_in_the_submitter(provider):
    provider.respond = lambda request: Error(401)
    async with aio.worker():
        with pytest.raises(BadInput, match=r"HTTP 401 .* check OPENAI_API_KEY"):
            await aio.run(model=MODEL)


async def test_submitter_finishes_the_episode_locally_and_warns_when_the_fleet_stops(provider, caplog):
    provider.delay_s = lambda request: 0.05
    async with aio.worker():
        run_task = asyncio.create_task(aio.run(model=MODEL, turns=2))
        await wait_until_async(lambda: provider.requests)
    assert (await run_task).status == "completed"
    assert caplog.messages == ["Running here, since the fleet has gone."]
