"""Requests that are in flight when their process is killed."""

import asyncio
import os
import signal
from contextlib import AsyncExitStack

import pytest
from autogen_agentchat.agents import AssistantAgent
from autogen_agentchat.teams import RoundRobinGroupChat
from autogen_ext.models.openai import OpenAIChatCompletionClient

from fabula import aio
from fabula.bus.runtime.call_backend import LiveBackend
from fabula.engine.usage import sum_uncached_usage
from support import stories
from support.commands import start_cli
from support.provider import Error
from support.servers import start_cluster, wait_until_async

MODEL = "openai/gpt-4o"
USD_PER_INPUT_TOKEN = 2.5e-6
RUN = ("run", "--model", MODEL, "--turns", 1)


def block_role(provider, role):
    provider.delay_s = lambda request: 60 * (request.role == role)


async def kill_command(arguments, condition):
    with start_cli(*arguments) as process:
        try:
            await wait_until_async(condition)
        finally:
            process.kill()
    return (await aio.ls())[0].episode


async def kill_in_call(provider, arguments, role="narrator"):
    block_role(provider, role)
    request_count = len(provider.get_requests(role))
    episode = await kill_command(arguments, lambda: len(provider.get_requests(role)) > request_count)
    block_role(provider, None)
    return episode


async def get_cancelled_outcomes(episode):
    return [call.outcome for call in await stories.read_bodies(episode, "call") if call.outcome.status == "cancelled"]


async def assert_one_lost_call(provider, episode):
    (lost_outcome,) = await get_cancelled_outcomes(episode)
    usage, spent = (await aio.show(episode)).usage, (await aio.fleet_status()).spent_today
    assert lost_outcome.input_tokens == pytest.approx(
        len(provider.get_requests("narrator")[0].prompt.encode()) / 3, abs=2
    )
    assert lost_outcome.cost_usd == pytest.approx(lost_outcome.input_tokens * USD_PER_INPUT_TOKEN)
    assert (usage.calls, usage.estimated_calls) == (len(provider.requests), 1)
    assert usage.input_tokens == 100 * (usage.calls - 1) + lost_outcome.input_tokens
    assert (spent.calls, spent.tokens) == (usage.calls, usage.input_tokens + usage.output_tokens)
    assert spent.cost_usd == pytest.approx(usage.cost_usd)
    assert (await aio.verify(episode)).identical


@pytest.fixture
def redis_cluster(tmp_path, monkeypatch):
    nodes = start_cluster(tmp_path)
    monkeypatch.setenv("FABULA_REDIS_URL", nodes[0].url)
    yield
    for node in nodes:
        node.kill()


@pytest.mark.parametrize(
    ("limit_before", "limit_after", "is_cluster"),
    [("", "daily_calls = 99", False), ("daily_calls = 99", "", False), ("daily_calls = 99", "daily_calls = 99", True)],
)
async def test_resume_counts_a_lost_request_once(provider, request, limit_before, limit_after, is_cluster):
    if is_cluster:
        request.getfixturevalue("redis_cluster")
    stories.write_config(f"[limits]\n{limit_before}")
    episode = await kill_in_call(provider, RUN)
    stories.write_config(f"[limits]\n{limit_after}")
    request_count = len(provider.requests)
    resumed = await aio.resume(episode)
    assert (resumed.status, resumed.model_calls) == ("completed", len(provider.requests) - request_count)
    await assert_one_lost_call(provider, episode)

    baseline = await aio.run(model=MODEL, turns=1)
    assert await stories.read_transcript(episode) == await stories.read_transcript(baseline.episode)
    events, expected_events = [await stories.read_events(episode_id) for episode_id in (episode, baseline.episode)]
    assert {event.id for event in events if event.is_message} == {
        event.id for event in expected_events if event.is_message
    }
    assert sum_uncached_usage(events) == baseline.usage
    for turn in (0, 1):
        fork = await aio.fork(episode, at=turn)
        assert (fork.status, fork.model_calls, fork.usage.calls) == ("completed", 0, 0)


@pytest.mark.parametrize(("limit", "kill_count"), [("calls = 2", 2), ("tokens = 50", 1), ("daily_cost_usd = 1e-5", 1)])
async def test_repeatedly_crashing_episode_stops_at_its_budget(provider, limit, kill_count):
    stories.write_config(f"[limits]\n{limit}")
    for arguments in (RUN, ("resume", "last"))[:kill_count]:
        episode = await kill_in_call(provider, arguments, "architect")
    for _ in range(2):
        result = await aio.resume(episode)
        assert (result.status, result.model_calls) == ("suspended", 0)
        assert result.usage.calls == result.usage.estimated_calls == len(provider.requests) == kill_count


@pytest.mark.parametrize("cause", ["rate limit", "throttling"])
async def test_call_waiting_on_a_rate_limit_is_not_counted(provider, shared_redis, cause):
    if cause == "rate limit":
        stories.write_config(f'[models.slow]\nmodel = "{MODEL}"\nrequests_per_minute = 1')
    else:
        stories.write_config(f'[models.slow]\nmodel = "{MODEL}"')
        provider.respond = lambda request: Error(429, headers={"Retry-After": "60"})

    def is_waiting():
        keys = shared_redis.client.keys("fabula:*:calls") if provider.requests else []
        return any(entry.startswith(b"making ") for key in keys for entry in shared_redis.client.hvals(key))

    episode = await kill_command(("run", "--model", "slow", "--turns", 1), is_waiting)
    shared_redis.client.delete(*shared_redis.client.keys("fabula:pace:*"))
    stories.write_config(f'[models.slow]\nmodel = "{MODEL}"')
    provider.respond = lambda request: None
    result = await aio.resume(episode)
    assert (result.status, result.usage.calls, result.usage.estimated_calls) == ("completed", len(provider.requests), 0)


@pytest.mark.parametrize("roles", [[], ["narrator"]], ids=["owner", "role worker"])
async def test_fleet_counts_the_request_of_a_killed_worker(provider, roles):
    block_role(provider, "narrator")
    async with aio.fleet(0 if roles else 1, roles=roles), AsyncExitStack() as stack:
        if roles:
            owner = await stack.enter_async_context(aio.worker())
            await wait_until_async(lambda: len(owner._dispatcher.registry.workers) == 2)
        run_task = asyncio.create_task(aio.run(model=MODEL, turns=1))
        await wait_until_async(lambda: provider.get_requests("narrator"))
        block_role(provider, None)
        (info,) = [info for info in (await aio.fleet_status()).workers if list(info.roles) == roles]
        os.kill(int(info.id.split("/")[1]), signal.SIGKILL)
        result = await run_task
    assert result.status == "completed"
    await assert_one_lost_call(provider, result.episode)


def build_team(client):
    return RoundRobinGroupChat([AssistantAgent("first", client)], max_turns=1)


def build_team_with_own_client(client):
    return build_team(OpenAIChatCompletionClient(model="gpt-4o", api_key="key-0123456789"))


@pytest.mark.parametrize("build", [build_team, build_team_with_own_client])
async def test_lost_team_request_has_the_same_estimate_as_a_cancelled_request(provider, monkeypatch, build):
    block_role(provider, "architect")
    run_task = asyncio.create_task(aio.run_team(build, "Talk", model=MODEL))
    await wait_until_async(lambda: provider.requests)
    unlogged_outcomes = []
    with monkeypatch.context() as patch:
        patch.setattr(
            LiveBackend,
            "finish_call",
            lambda _backend, _act, _call, outcome, _latency_s: unlogged_outcomes.append(outcome),
        )
        run_task.cancel()
        await asyncio.wait([run_task])
    block_role(provider, None)
    result = await aio.resume("last", allow=[build])
    (lost,), (cancelled,) = await get_cancelled_outcomes(result.episode), unlogged_outcomes
    assert (lost.input_tokens, lost.cost_usd) == (cancelled.input_tokens, cancelled.cost_usd)
    assert (result.status, result.model_calls, result.usage.calls, lost.cost_usd > 0) == ("completed", 1, 2, True)
