"""Actors that block the event loop."""

import asyncio
import time

import pytest

from fabula import aio
from fabula.bus.fleet.keys import FLEET
from fabula.bus.log.events import Call, Failure, Outcome, Supervision
from fabula.bus.log.requests import Request
from fabula.bus.storage.keys import Keys
from fabula.engine.runtime import open_runtime
from support.actors import (
    Done,
    FunctionActor,
    begin_test_episode,
    build_test_cast,
    find_divergence,
    read_bodies,
    run_cast,
)
from support.servers import wait_until

TIMEOUT_S, BLOCK_S = 0.05, 0.1
NO_RESTARTS = Supervision(timeout_s=TIMEOUT_S, restarts=0)


async def send_answer(_key):
    return Outcome("ok", "answer", requests=1)


async def block_then_return(context):
    time.sleep(BLOCK_S)
    return "late"


async def block_then_call(context):
    time.sleep(BLOCK_S)
    return (await context.call("ask", Request("tool"), send_answer)).text


async def block_then_raise(context):
    time.sleep(BLOCK_S)
    raise KeyError("missing")


async def suppress_cancellation(context):
    try:
        await asyncio.sleep(60)
    except asyncio.CancelledError:
        return "late"


@pytest.mark.parametrize("work", [block_then_return, block_then_call, block_then_raise, suppress_cancellation])
async def test_act_that_exceeds_its_timeout_fails_and_has_no_effect(store, work):
    cast = build_test_cast(supervision=NO_RESTARTS, actor=FunctionActor(work))
    episode = await run_cast(store, cast)
    assert "own code ran for over 0.05 s" in str(episode.halt)
    assert await read_bodies(store, cast, episode, Done | Call) == []


async def test_blocking_act_is_restarted_and_replays(store):
    delays_s = [0.4]

    async def block_once(context):
        time.sleep(delays_s.pop() if delays_s else 0)
        return "done"

    cast = build_test_cast(supervision=Supervision(timeout_s=0.3), actor=FunctionActor(block_once))
    episode = await run_cast(store, cast)
    failure, done_message = await read_bodies(store, cast, episode, Failure | Done)
    assert (failure.then, done_message) == ("restart", Done("done"))
    assert await find_divergence(store, cast, episode) is None


async def test_blocking_call_is_logged_as_a_timeout_with_its_usage(store):
    async def send(_key):
        time.sleep(0.4)
        return Outcome("ok", requests=1, output_tokens=7)

    async def work(context):
        return (await context.call("ask", Request("tool"), send)).status

    cast = build_test_cast(supervision=Supervision(timeout_s=0.3), actor=FunctionActor(work))
    call, done_message = await read_bodies(store, cast, await run_cast(store, cast), Call | Done)
    assert (call.outcome.status, call.outcome.output_tokens, done_message) == ("timeout", 7, Done("timeout"))


async def test_blocking_while_a_call_is_in_flight_counts_against_the_act(store, caplog):
    async def work(context):
        call = asyncio.create_task(context.call("ask", Request("tool"), send_answer))
        await asyncio.sleep(0)
        wait_until(lambda: "blocked the event loop" in caplog.text, timeout_s=10)
        return (await call).text

    episode = await run_cast(store, build_test_cast(supervision=NO_RESTARTS, actor=FunctionActor(work)))
    assert f"own code ran for over {TIMEOUT_S:g} s (servers.py:" in str(episode.halt)


async def test_blocking_actor_does_not_expire_the_leases_or_timeouts_of_other_episodes(shared_redis, monkeypatch):
    monkeypatch.setenv("FABULA_LEASE_S", "1")
    client, all_waiting, may_finish, lease_checks = shared_redis.client, asyncio.Barrier(3), asyncio.Event(), []

    async def wait_in_own_code(_context):
        await all_waiting.wait()
        await may_finish.wait()
        return "finished"

    async def wait_in_call(context):
        async def send(_key):
            return Outcome("ok", await wait_in_own_code(context))

        return (await context.call("ask", Request("tool"), send)).text

    async def block(_context):
        time.sleep(1.3)
        expiries_ms = [client.hget(Keys.for_episode(episode.id).head, "lease_until") for episode in (first, second)]
        expiries_ms.append(client.zscore(FLEET.pulses, client.zrange(FLEET.pulses, 0, 0)[0]))
        lease_checks.extend(int(expiry_ms) > time.time() * 1000 for expiry_ms in expiries_ms)
        return "late"

    supervision = Supervision(timeout_s=1.2, restarts=0)
    casts = [
        build_test_cast(supervision=supervision, actor=FunctionActor(work)) for work in (wait_in_own_code, wait_in_call)
    ]
    async with (
        aio.worker(),
        open_runtime() as runtime,
        await begin_test_episode(runtime.store, casts[0]) as first,
        await begin_test_episode(runtime.store, casts[1]) as second,
    ):
        await all_waiting.wait()
        blocker = await run_cast(runtime.store, build_test_cast(supervision=NO_RESTARTS, actor=FunctionActor(block)))
        may_finish.set()
        for cast, episode in zip(casts, (first, second), strict=True):
            await episode.wait_until_idle()
            assert await read_bodies(runtime.store, cast, episode, Done | Failure) == [Done("finished")]
    assert lease_checks == [True, True, True]
    assert "own code ran for over" in str(blocker.halt)
