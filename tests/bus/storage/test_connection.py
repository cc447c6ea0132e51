import asyncio
import subprocess

import pytest

from fabula import BadInput, aio
from support.servers import find_free_port, start_cluster, wait_until

PASSWORD = "hunter2-secret"


@pytest.mark.parametrize(
    "url",
    [
        "localhost:6379",
        "http://127.0.0.1",
        f"redis://:{PASSWORD}@127.0.0.1:port",
        f"redis://:{PASSWORD}#1@127.0.0.1",
        f"redis://:1/{PASSWORD}@127.0.0.1",
        "redis://127.0.0.1?colour=red",
    ],
)
async def test_malformed_url_is_rejected_without_leaking_its_password(monkeypatch, url):
    monkeypatch.setenv("FABULA_REDIS_URL", url)
    with pytest.raises(BadInput, match="not valid; set FABULA_REDIS_URL") as error:
        await aio.ls()
    assert PASSWORD not in str(error.value)


async def test_unreachable_server_error_includes_its_address(monkeypatch):
    address = f"127.0.0.1:{find_free_port()}"
    monkeypatch.setenv("FABULA_REDIS_URL", f"redis://:{PASSWORD}@{address}")
    with pytest.raises(BadInput, match=f"cannot reach Redis at {address}") as error:
        await aio.ls()
    assert PASSWORD not in str(error.value)


async def test_password_is_required_and_accepted(own_redis, monkeypatch):
    server = own_redis("--requirepass", PASSWORD)
    with pytest.raises(BadInput, match="refused the user or password"):
        await aio.ls()
    monkeypatch.setenv("FABULA_REDIS_URL", f"redis://:{PASSWORD}@127.0.0.1:{server.port}")
    assert (await aio.run(turns=1)).status == "completed"


async def test_server_with_an_eviction_policy_is_rejected(own_redis):
    own_redis("--maxmemory", "100mb", "--maxmemory-policy", "allkeys-lru")
    with pytest.raises(BadInput, match="set it to noeviction"):
        await aio.run(turns=1)


async def test_protocol_and_decoding_options_in_the_url_do_not_break_replies(shared_redis, monkeypatch):
    monkeypatch.setenv("FABULA_REDIS_URL", f"{shared_redis.url}?protocol=3&decode_responses=true")
    result = await aio.run(turns=1)
    assert (await aio.verify(result.episode)).identical


@pytest.mark.parametrize(
    ("flags", "cause"),
    [(["--appendonly", "no"], "has no append-only file"), (["--appendfsync", "everysec"], "has appendfsync everysec")],
)
async def test_non_durable_server_is_read_only_unless_loss_is_accepted(own_redis, monkeypatch, flags, cause):
    own_redis(*flags)
    with pytest.raises(BadInput, match=f"{cause}.*FABULA_REDIS_ACCEPT_LOSS=1"):
        await aio.run(turns=1)
    with pytest.raises(BadInput, match=cause):
        await aio.worker().__aenter__()
    assert await aio.ls() == []
    monkeypatch.setenv("FABULA_REDIS_ACCEPT_LOSS", "1")
    assert (await aio.run(turns=1)).status == "completed"


async def test_fleet_works_over_tls_and_verifies_the_certificate(own_redis, monkeypatch, tmp_path):
    port, key, certificate = find_free_port(), tmp_path / "key.pem", tmp_path / "certificate.pem"
    command = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*command.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True)
    settings = {"port": port, "cert-file": certificate, "key-file": key, "auth-clients": "no"}
    own_redis(
        "--requirepass",
        PASSWORD,
        *(str(argument) for name, value in settings.items() for argument in (f"--tls-{name}", value)),
    )
    monkeypatch.setenv("FABULA_REDIS_URL", url := f"rediss://:{PASSWORD}@127.0.0.1:{port}")
    with pytest.raises(BadInput, match="certificate verify failed"):
        await aio.ls()
    monkeypatch.setenv("FABULA_REDIS_URL", f"{url}?ssl_ca_certs={certificate}")
    async with aio.worker():
        result = await aio.run(turns=1)
    assert (result.status, result.on_fleet) == ("completed", True)


async def test_commands_work_on_a_cluster_and_episodes_are_distributed_across_nodes(monkeypatch, tmp_path):
    nodes = await asyncio.to_thread(start_cluster, tmp_path)
    monkeypatch.setenv("FABULA_REDIS_URL", nodes[0].url)
    try:
        async with aio.worker(), aio.worker(roles=["narrator"]):
            results = await asyncio.gather(*(aio.run(turns=2, seed=seed) for seed in range(30)))
            assert all(node.client.keys("*:log") for node in nodes)
            assert (await aio.archive()).episodes == len(await aio.ls()) == 30
            effect = await aio.effect(results[0].episode, at=2, say="Other words", pairs=2)
        assert effect.samples == 2 and (await aio.verify(effect.pairs[0].treated.episode)).identical
        await aio.delete(results[0].episode, with_forks=True)
        assert len(await aio.ls()) == 29
        nodes[1].client.execute_command("ACL", "SETUSER", "default", "-xadd")
        with pytest.raises(BadInput, match=rf"{nodes[1].port} lacks .* default \+xadd`"):
            await aio.run(turns=1)
        nodes[2].client.config_set("maxmemory", "1gb", "maxmemory-policy", "allkeys-lru")
        with pytest.raises(BadInput, match="set it to noeviction"):
            await aio.ls()
    finally:
        for node in nodes:
            node.kill()


async def test_connection_waits_for_a_loading_server(own_redis, monkeypatch):
    server = own_redis("--key-load-delay", "1000", "--loading-process-events-interval-bytes", "1024")
    server.client.mset({f"key{index}": "x" * 2_000 for index in range(1_000)})
    server.client.bgrewriteaof()
    wait_until(lambda: not server.client.info()["aof_rewrite_in_progress"])
    server.kill()
    monkeypatch.setattr(server, "_is_ready", lambda: server.read_info("loading"))
    server.start()
    assert (await aio.run(turns=1)).status == "completed"
