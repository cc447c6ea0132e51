import asyncio
from contextlib import aclosing

from fabula.bus.storage.connection import Connection
from fabula.bus.storage.keys import Keys
from fabula.bus.storage.store import Store
from fabula.bus.storage.tail import follow_all_episodes, follow_episode
from support.actors import Counter, begin_test_episode, build_test_cast, run_cast
from support.servers import wait_until_async


async def test_concurrent_tails_share_reads_and_receive_every_event_once(store, monkeypatch):
    cast, reads, send = build_test_cast(counter=Counter(300)), [], store.connection.send

    def record_reads(commands):
        reads.extend(command for command in commands if command[0] == "XRANGE")
        return send(commands)

    async def collect_events(episode):
        return [event async for _, event in follow_episode(store, cast.codec, episode)]

    monkeypatch.setattr(store.connection, "send", record_reads)
    async with await begin_test_episode(store, cast) as episode:
        tails = asyncio.gather(*(collect_events(episode.id) for _ in range(200)))
        await episode.wait_until_idle()
    received_events, read_count = await tails, len(reads)
    assert received_events == [await store.read_events(episode.id, cast.codec)] * 200
    assert read_count < 200


async def test_tail_of_all_episodes_neither_drops_nor_duplicates_events(store, shared_redis):
    cast, received_events = build_test_cast(counter=Counter(30)), {}

    async def collect_events():
        async with aclosing(follow_all_episodes(store, lambda _: cast.codec)) as events:
            async for episode, event in events:
                received_events.setdefault(episode, []).append(event)
                if sum(log[-1].type == "status" for log in received_events.values()) == 10:
                    return

    async def run_episode():
        async with await begin_test_episode(store, cast) as episode:
            await episode.wait_until_idle()

    follow_task = asyncio.create_task(collect_events())
    while not shared_redis.client.pubsub_numpat():
        await asyncio.sleep(0.01)
    await asyncio.gather(follow_task, *(run_episode() for _ in range(10)))
    assert received_events == {episode: await store.read_events(episode, cast.codec) for episode in received_events}


async def test_tail_reads_the_log_again_when_the_head_read_is_retried(store, shared_redis, monkeypatch):
    """A restart empties the script cache, so the head script fails with NOSCRIPT while XRANGE succeeds."""
    cast, reader = build_test_cast(counter=Counter(5)), Store(Connection(shared_redis.url))
    episode, exchange = await begin_test_episode(store, cast), reader.connection._exchange

    async def complete_episode_after_first_exchange(commands):
        replies = await exchange(commands)
        if not episode.completed:
            async with episode:
                await episode.wait_until_idle()
        return replies

    monkeypatch.setattr(reader.connection, "_exchange", complete_episode_after_first_exchange)
    shared_redis.client.script_flush()
    received_events = [event async for _, event in follow_episode(reader, cast.codec, episode.id)]
    await reader.close()
    assert received_events == await store.read_events(episode.id, cast.codec)


async def test_tail_continues_when_a_lease_that_expired_in_an_outage_is_renewed(store, shared_redis, monkeypatch):
    cast, read_update, statuses = build_test_cast(counter=Counter(3)), store.subscriptions.read_update, []
    episode = await begin_test_episode(store, cast)

    async def read_with_expired_lease(*arguments):
        update = await read_update(*arguments)
        statuses.append(update.head.summary.status)
        if len(statuses) == 1:
            shared_redis.client.hset(Keys.for_episode(episode.id).head, "lease_until", 0)
        elif len(statuses) == 2:
            async with episode:
                await episode.wait_until_idle()
        return update

    monkeypatch.setattr(store.subscriptions, "read_update", read_with_expired_lease)
    received_events = [event async for _, event in follow_episode(store, cast.codec, episode.id)]
    assert statuses == ["running", "interrupted", "completed"]
    assert received_events == await store.read_events(episode.id, cast.codec)


async def test_tail_of_all_episodes_recovers_events_logged_while_it_was_unsubscribed(store, shared_redis):
    cast, received_events = build_test_cast(counter=Counter(3)), {}
    await run_cast(store, cast)
    older = await begin_test_episode(store, cast)
    older_length = len(await store.read_lines(older.id))
    await asyncio.sleep(0.002)  # event times have millisecond precision

    async def collect_events():
        async with aclosing(follow_all_episodes(store, lambda _: cast.codec)) as events:
            async for episode, event in events:
                received_events.setdefault(episode, []).append(event)
                if sum(log[-1].type == "status" for log in received_events.values()) == 2:
                    return

    follow_task = asyncio.create_task(collect_events())
    await wait_until_async(shared_redis.client.pubsub_numpat)
    shared_redis.client.client_kill_filter(_type="pubsub")
    async with older:
        await older.wait_until_idle()
    newer = await run_cast(store, cast)
    await asyncio.wait_for(follow_task, 10)
    assert received_events == {
        older.id: (await store.read_events(older.id, cast.codec))[older_length:],
        newer.id: await store.read_events(newer.id, cast.codec),
    }
