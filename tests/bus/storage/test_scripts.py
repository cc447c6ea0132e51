"""Redis does not roll a script back, so each must leave usable state wherever it fails."""

import re
from pathlib import Path

import pytest

from fabula import aio
from fabula.bus.errors import StoreUnavailable
from fabula.bus.fleet import worker_registry
from fabula.bus.fleet.keys import FLEET
from fabula.bus.runtime.lifecycle import begin_episode
from fabula.bus.storage import connection
from fabula.bus.storage.commands import ARGUMENT_COUNTS
from fabula.bus.storage.connection import Connection, build_script_call
from fabula.bus.storage.keys import Keys
from fabula.bus.storage.store import Store
from support.actors import (
    Counter,
    Go,
    Next,
    begin_test_episode,
    build_cast_factory,
    build_test_cast,
    read_bodies,
    resume_cast,
)

EPISODE = "0123456789ab"
KEYS = Keys.for_episode(EPISODE)
APPEND_ARGUMENTS = ("writer", 1000, 0, 1, "{}", "{}", "channel", "test")
SCRIPT_SEQUENCE = [
    build_script_call(
        "append", KEYS, *APPEND_ARGUMENTS, "member", EPISODE, "", "text", "digest", "text", "obeyed", "ticket", ""
    ),
    build_script_call("submit", [KEYS.head], "ticket", "job", "order", "channel"),
    build_script_call("release", [KEYS.head], "writer", "channel", "", 0),
    build_script_call("claim", [KEYS.head], "claimant", 1000, "", ""),
    build_script_call("worker_heartbeat", FLEET, "worker", 60_000, "{}"),
    build_script_call("enqueue", FLEET, EPISODE, 0, "profile", "{}", "channel", ""),
    build_script_call("dequeue", FLEET, "worker", "first", 1, 1, 0, "profile"),
    build_script_call("release_job", FLEET, "worker", "first", EPISODE, 1),
    build_script_call("dequeue", FLEET, "worker", "second", 1, 1, 0, "profile"),
    build_script_call("remove_worker", FLEET, "worker", 1, "channel"),
    build_script_call("reserve_budget", ["fabula:spent"], 60),
    build_script_call("record_usage", ["fabula:spent"], 60, 1, 1, "0.5"),
    build_script_call("acquire_rate_limit", ["fabula:pace", "fabula:flying"], "slot", 0, 1, 1, 1, 1000),
    build_script_call("adjust_rate_limit", ["fabula:pace", "fabula:flying"], "rest", 1),
]


def dump_keys(client):
    return {key: client.dump(key) for key in client.scan_iter()}


@pytest.fixture
async def limited_store(shared_redis):
    """A store whose Redis user, `limited`, starts with every permission."""
    shared_redis.client.execute_command("ACL", "SETUSER", "limited", "reset", "on", "nopass", "~*", "&*", "+@all")
    store = Store(Connection(shared_redis.url.replace("//", "//limited:password@")))
    yield store
    await store.close()
    shared_redis.client.acl_deluser("limited")


@pytest.mark.parametrize("denied", ["hset", "hsetnx", "hdel", "xadd", "zadd", "zrem", "exists", "expire", "pexpire"])
async def test_script_that_lacks_a_permission_writes_nothing(shared_redis, store, limited_store, denied):
    shared_redis.client.execute_command("ACL", "SETUSER", "limited", f"-{denied}")
    errors = []
    for command in SCRIPT_SEQUENCE:
        before = dump_keys(shared_redis.client)
        (reply,) = await limited_store.connection.send([command])
        if isinstance(reply, Exception):
            errors.append(str(reply))
            assert dump_keys(shared_redis.client) == before
            await store.connection.call(command)
    assert errors and all(f"+{denied}" in error for error in errors)


def test_command_table_lists_every_command_in_the_scripts():
    sources = "".join(path.read_text() for path in Path(connection.__file__).with_name("scripts").iterdir())
    assert set(re.findall(r"redis\.p?call\('(\w+)'", sources)) <= ARGUMENT_COUNTS.keys()


async def test_commits_succeed_after_channel_permission_is_revoked(shared_redis, store, limited_store):
    cast = build_test_cast(counter=Counter(5))
    async with await begin_test_episode(limited_store, cast) as episode:
        shared_redis.client.execute_command("ACL", "SETUSER", "limited", "resetchannels")
        await episode.wait_until_idle()
    assert (await store.read_head(episode.id)).summary.status == "completed"
    assert await read_bodies(store, cast, episode, Next) == [Next(number) for number in range(1, 6)]


async def test_failed_xadd_preserves_the_pending_input(shared_redis, store):
    shared_redis.client.hset(KEYS.head, mapping={"owner": "writer", "length": 0, "ticket": "ticket", "order": "text"})
    shared_redis.client.set(KEYS.log, "wrong type")
    before = dump_keys(shared_redis.client)
    with pytest.raises(StoreUnavailable, match="WRONGTYPE"):
        await store.connection.call(build_script_call("append", KEYS, *APPEND_ARGUMENTS, "obeyed", "ticket", ""))
    assert dump_keys(shared_redis.client) == before


async def test_worker_is_deregistered_even_if_its_job_record_is_missing(shared_redis, store):
    await store.connection.call(*SCRIPT_SEQUENCE[4:7])
    shared_redis.client.delete(FLEET.jobs)
    await worker_registry.deregister_worker(store, "worker", is_gone=True)
    assert not shared_redis.client.exists(FLEET.held, FLEET.pulses, FLEET.cards)


@pytest.mark.parametrize("has_later_commits", [True, False], ids=["middle commit", "last commit"])
async def test_resume_repairs_a_log_whose_head_missed_a_commit(shared_redis, store, has_later_commits):
    """Version 0.1.0 left this state when PUBLISH failed between XADD and HSET."""
    client, cast = shared_redis.client, build_test_cast(counter=Counter(5))
    async with await begin_test_episode(store, cast) as episode:
        keys = Keys.for_episode(episode.id)
        stale_summary = client.hget(keys.head, "summary")
        await episode.wait_until_idle()
    entry_ids = [entry_id for entry_id, _ in client.xrange(keys.log)]
    if has_later_commits:
        entries = client.xrange(keys.log, count=3)
        client.delete(keys.log)
        entry_ids = [client.xadd(keys.log, fields, id=entry_id) for entry_id, fields in entries]
    client.hset(keys.head, mapping={"length": entry_ids[-2].split(b"-")[0], "summary": stale_summary})

    resumed = await resume_cast(store, cast, episode.id)

    head = await store.read_head(episode.id)
    line_count = len(await store.read_lines(episode.id))
    assert (resumed.halt, head.summary.status, head.length) == (None, "completed", line_count)
    assert await read_bodies(store, cast, episode, Next) == [Next(number) for number in range(1, 6)]
    assert (await aio.archive()).episodes == 1


async def test_id_is_reusable_after_its_first_commit_was_torn(shared_redis, store):
    shared_redis.client.hset(KEYS.members, EPISODE, "")
    shared_redis.client.xadd(KEYS.log, {"events": "unacknowledged"}, id="2-0")
    cast = build_test_cast(counter=Counter(2))
    async with await begin_episode(store, cast.start, [Go()], build_cast_factory(cast), name=EPISODE) as episode:
        await episode.wait_until_idle()
    assert await read_bodies(store, cast, episode, Next) == [Next(1), Next(2)]


async def test_writer_stops_when_redis_has_lost_a_commit(shared_redis, store):
    cast = build_test_cast(counter=Counter(2))
    async with await begin_test_episode(store, cast) as episode:
        shared_redis.client.delete(Keys.for_episode(episode.id).log)
        shared_redis.client.hset(Keys.for_episode(episode.id).head, "length", 1)
        await episode.wait_until_idle()
    assert "lost writes" in str(episode.halt)
