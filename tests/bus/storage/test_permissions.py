import re
import subprocess
from pathlib import Path

import pytest
import redis

from fabula import BadInput, FabulaError, aio
from support.servers import find_free_port, wait_until

PASSWORD = "hunter2-secret"


@pytest.fixture
def connect_as(shared_redis, monkeypatch):
    """Return a function that sets FABULA_REDIS_URL to a user with the ACL `rules`."""

    def set_rules(rules):
        shared_redis.client.execute_command("ACL", "SETUSER", "limited", "reset", "on", f">{PASSWORD}", *rules.split())
        monkeypatch.setenv("FABULA_REDIS_URL", shared_redis.url.replace("//", f"//limited:{PASSWORD}@"))

    yield set_rules
    shared_redis.client.acl_deluser("limited")


@pytest.mark.parametrize(
    ("rules", "expected"),
    [
        ("~* +@all", "&fabula:*"),
        ("~* &* +@all -xadd -hdel", "+hdel +xadd"),
        ("~* &* +@all -publish", "+publish"),
        ("~* &* +@all -@dangerous", "+info +config|get"),
        ("~* +@all -@dangerous", "&fabula:* +info +config|get"),
        ("~other:* &* +@all", "~fabula:*"),
        ("%R~* &* +@all", "~fabula:*"),
        ("~* &* +@all -@scripting", "+evalsha +script|load"),
    ],
)
async def test_missing_acl_rules_are_reported_before_any_episode_starts(
    shared_redis, connect_as, monkeypatch, rules, expected
):
    monkeypatch.setenv("FABULA_REDIS_ACCEPT_LOSS", "1")
    connect_as(rules)
    with pytest.raises(BadInput, match=re.escape(f"`ACL SETUSER limited {expected}`")) as error:
        await aio.run(turns=1)
    assert PASSWORD not in str(error.value)
    assert shared_redis.client.keys("*:log") == []

    connect_as(f"{rules} {expected}")
    assert await aio.ls() == []
    assert (await aio.run(turns=1)).status == "completed"


async def test_user_without_channels_reads_but_cannot_write_or_tail_all(connect_as):
    episode = (await aio.run(turns=1)).episode
    connect_as("~* +@all")
    assert (await aio.show(episode)).status == "completed"
    assert [event async for _, event in aio.tail(episode)][-1].type == "status"
    with pytest.raises(BadInput, match=re.escape("&fabula:*")):
        await aio.fork(episode, at=1)
    with pytest.raises(FabulaError, match=re.escape("&fabula:appended:*")):
        await anext(aio.tail())


async def test_error_for_a_read_only_user_lists_the_documented_rules_that_allow_reads(connect_as):
    archived = (await aio.run(turns=1)).episode
    await aio.archive()
    in_redis = (await aio.run(turns=1)).episode
    rules = "+evalsha +script|load +time +info +config|get"
    assert f"~fabula:* +@read {rules}" in (Path(__file__).parents[3] / "docs" / "fleet.md").read_text()

    connect_as("~fabula:* +@read")
    with pytest.raises(BadInput, match=re.escape(f"`ACL SETUSER limited {rules}`")):
        await aio.ls()

    connect_as(f"~fabula:* +@read {rules}")
    assert [summary.episode for summary in await aio.ls()] == [in_redis, archived]
    assert [(await aio.show(episode)).status for episode in (in_redis, archived)] == ["completed"] * 2


async def test_documented_acl_rules_are_sufficient(connect_as):
    documentation = (Path(__file__).parents[3] / "docs" / "fleet.md").read_text()
    connect_as(re.search(r"ACL SETUSER fabula on >PASSWORD (.*)", documentation)[1])
    async with aio.worker(), aio.worker(roles=["narrator"]):
        result = await aio.run(turns=1)
    assert (result.status, result.on_fleet, (await aio.archive()).episodes) == ("completed", True, 1)
    await aio.delete(result.episode)


async def test_sentinel_address_is_rejected(tmp_path, monkeypatch):
    port, configuration = find_free_port(), tmp_path / "sentinel.conf"
    configuration.write_text(f"port {port}\nbind 127.0.0.1\n")
    client = redis.Redis("127.0.0.1", port, retry=None)

    def is_listening():
        try:
            return client.ping()
        except redis.ConnectionError:
            return False

    with subprocess.Popen(["redis-server", configuration, "--sentinel"], stdout=subprocess.DEVNULL) as process:
        try:
            wait_until(is_listening)
            monkeypatch.setenv("FABULA_REDIS_URL", f"redis://127.0.0.1:{port}")
            with pytest.raises(BadInput, match=r"is a Sentinel.*address of the primary"):
                await aio.ls()
        finally:
            process.kill()
