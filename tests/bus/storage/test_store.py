import asyncio

import pytest
import redis

from fabula.bus.errors import BadInput, LeaseLost, StoreUnavailable
from fabula.bus.log.events import Outcome
from fabula.bus.log.requests import Request
from fabula.bus.storage.connection import Connection
from fabula.bus.storage.deletion import delete_episode
from fabula.bus.storage.keys import Keys, get_catalog_key
from fabula.bus.storage.store import Store
from support.actors import (
    Counter,
    Done,
    FunctionActor,
    Next,
    begin_test_episode,
    build_test_cast,
    read_bodies,
    resume_cast,
    run_cast,
)
from support.servers import LossyProxy


async def read_turn_numbers(store, cast, episode):
    return [message.number for message in await read_bodies(store, cast, episode, Next)]


async def test_appends_with_lost_replies_are_neither_dropped_nor_duplicated(store, shared_redis):
    cast = build_test_cast(counter=Counter(30))
    async with LossyProxy(shared_redis.port, nth=3) as proxy:
        lossy_store = Store(Connection(proxy.url))
        episode = await run_cast(lossy_store, cast)
        await lossy_store.close()
    assert proxy.lost >= 10
    assert await read_turn_numbers(store, cast, episode) == list(range(1, 31))


async def test_owner_with_an_expired_lease_cannot_append(store, shared_redis):
    release = asyncio.Event()

    async def stall(context):
        await release.wait()
        return "from the old owner"

    async def answer(context):
        return "from the new owner"

    cast = build_test_cast(actor=FunctionActor(stall))
    async with await begin_test_episode(store, cast) as old_episode:
        shared_redis.client.hset(Keys.for_episode(old_episode.id).head, "lease_until", 0)
        await resume_cast(store, build_test_cast(actor=FunctionActor(answer)), old_episode.id)
        release.set()
        await old_episode.wait_until_idle()
    assert isinstance(old_episode.halt, LeaseLost)
    assert await read_bodies(store, cast, old_episode, Done) == [Done("from the new owner")]


async def test_slow_owner_keeps_its_lease(shared_redis):
    store = Store(Connection(shared_redis.url), lease_s=1)
    cast = build_test_cast(actor=FunctionActor(lambda _: asyncio.sleep(60)))
    async with await begin_test_episode(store, cast) as episode:
        await asyncio.sleep(2.2)
        with pytest.raises(BadInput, match="is running in process"):
            await resume_cast(store, cast, episode.id)
        with pytest.raises(BadInput, match="is running in process"):
            await delete_episode(store, episode.id)
    await store.close()


async def test_concurrent_episodes_share_round_trips(store, monkeypatch):
    batches, send = [], store.connection.send
    monkeypatch.setattr(store.connection, "send", lambda batch: batches.append(batch) or send(batch))
    cast = build_test_cast(counter=Counter(20))
    episodes = await asyncio.gather(*(run_cast(store, cast) for _ in range(50)))
    assert all(episode.completed for episode in episodes)
    assert len(batches) < 50 * 20 / 5


async def test_preceding_events_are_durable_before_a_call_is_sent(store, shared_redis):
    stored_lengths = []

    async def send(_key):
        stored_lengths.append(int(shared_redis.client.hget(Keys.for_episode(episode.id).head, "length")))
        return Outcome("ok")

    async def work(context):
        for purpose in "abc":
            await context.call(purpose, Request("tool"), send)
        return ""

    episode = await begin_test_episode(store, build_test_cast(actor=FunctionActor(work)))
    async with episode:
        await episode.wait_until_idle()
    assert stored_lengths == [2, 3, 4]


async def test_episode_survives_a_redis_restart(own_redis):
    server = own_redis()
    store, cast = Store(Connection(server.url)), build_test_cast(counter=Counter(200))
    async with await begin_test_episode(store, cast) as episode:
        await episode.wait_until(lambda: episode.turn >= 20)
        server.kill()
        await asyncio.to_thread(server.start)  # a restart also clears the script cache
        await episode.wait_until_idle()
    assert await read_turn_numbers(store, cast, episode) == list(range(1, 201))
    await store.close()


async def test_redis_outage_halts_the_episode_and_resume_loses_no_events(own_redis):
    server = own_redis()
    store, cast = Store(Connection(server.url), lease_s=0.5), build_test_cast(counter=Counter(200))
    store.connection.retry_timeout_s = 0.1
    async with await begin_test_episode(store, cast) as episode:
        await episode.wait_until(lambda: episode.turn >= 20)
        server.kill()
        await episode.wait_until_idle()
    assert isinstance(episode.halt, StoreUnavailable)
    server.start()
    await store.close()
    store = Store(Connection(server.url))
    await resume_cast(store, cast, episode.id)
    assert await read_turn_numbers(store, cast, episode) == list(range(1, 201))
    await store.close()


async def test_out_of_memory_redis_halts_the_episode_without_a_partial_commit(own_redis):
    server = own_redis()
    store, cast = Store(Connection(server.url)), build_test_cast(counter=Counter(50))
    async with await begin_test_episode(store, cast) as episode:
        server.client.config_set("maxmemory", 1)
        await episode.wait_until_idle()
    assert "out of memory" in str(episode.halt)
    server.client.config_set("maxmemory", 0)
    await resume_cast(store, cast, episode.id)
    assert await read_turn_numbers(store, cast, episode) == list(range(1, 51))
    await store.close()


async def test_episode_is_resolved_by_id_prefix_or_last(store):
    cast = build_test_cast(counter=Counter(1))
    ids = [(await run_cast(store, cast)).id for _ in range(17)]
    assert await store.resolve("last") == ids[-1]
    assert await store.resolve(ids[3][:9].upper()) == ids[3]
    assert list(await store.list_summaries(2)) == [ids[-1], ids[-2]]
    shared_prefix = next(
        episode_id[0] for episode_id in ids if sum(other_id[0] == episode_id[0] for other_id in ids) > 1
    )
    with pytest.raises(BadInput, match="give more of the id"):
        await store.resolve(shared_prefix)
    for missing in ("", "*", "zz"):
        with pytest.raises(BadInput, match="there is no episode"):
            await store.resolve(missing)


async def test_delete_leaves_only_the_catalog(store, shared_redis):
    episode = await run_cast(store, build_test_cast(counter=Counter(3)))
    await delete_episode(store, episode.id)
    assert shared_redis.client.keys() == [get_catalog_key(episode.id).encode()]


def test_episode_keys_share_a_cluster_slot():
    assert len({redis.crc.key_slot(key.encode()) for key in Keys.for_episode("0123456789ab")}) == 1


async def test_external_input_is_durable_when_send_returns(store):
    cast = build_test_cast(actor=FunctionActor(lambda _: asyncio.sleep(0, "")))
    async with await begin_test_episode(store, cast, inputs=[]) as episode:
        await episode.send(Next(7))
        assert await read_turn_numbers(store, cast, episode) == [7]
