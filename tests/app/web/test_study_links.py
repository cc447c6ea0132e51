import asyncio
import hmac

from fabula import aio
from support.studies import serve_study, write_study
from support.web import match_reply


async def assert_revoked(client):
    assert "revoked when you signed out" in (await client.send_request("GET", "study", 401))["error"]


async def test_sign_out_revokes_the_link_and_its_open_stream_on_another_server(provider):
    write_study(turns=2)
    async with serve_study() as (owner, participant, other), serve_study() as (_, remote, _):
        episode = await participant.begin_story()
        async with remote.open_stream(episode) as stream:
            await stream.content.readuntil(b'"kind":"status"')
            renewed = await participant.sign_out()
            await renewed.post(f"plays/{episode}/say", after=0, text="My secret")
            await renewed.wait_for_event(episode, match_reply(1))
            assert b"My secret" not in await asyncio.wait_for(stream.read(), 10)

        await assert_revoked(remote)
        await participant.send_request("GET", f"plays/{episode}/stream", 401)
        await participant.post("study/sign_out", 401)
        assert (await owner.get("studies"))[0]["tokens"] == [renewed.token, other.token]
        assert (await other.get("study"))["step"] == "consent"


async def test_first_link_has_the_released_format_and_a_version_cannot_be_added_to_it(provider):
    write_study()
    async with serve_study() as (owner, participant, _):
        signature = hmac.new(owner.token.encode(), b"s.0", "sha256").hexdigest()[:32]
        assert participant.token == f"s.0.{signature}"
        prefix = (await participant.sign_out()).token.rpartition(".")[0]
        await participant.with_token(f"{prefix}.{signature}").send_request("GET", "study", 401)


async def test_rotation_survives_withdrawal_restart_and_restores_in_any_order(provider, shared_redis):
    write_study()
    async with serve_study() as (_, first, _):
        await first.begin_story()
        second = await first.sign_out()
        await aio.backup("old.zip")
        third = await second.sign_out()
        assert (await third.post("study/withdraw"))["step"] == "withdrawn"
        await aio.backup("new.zip")

    for backups in ([], ["new.zip", "old.zip"], ["old.zip", "new.zip"]):
        if backups:
            shared_redis.client.flushall()
        for backup in backups:
            await aio.restore(backup)
        async with serve_study() as (_, current, _):
            assert current.token == third.token
            await current.get("study")
            for revoked in (first, second):
                await assert_revoked(current.with_token(revoked.token))
