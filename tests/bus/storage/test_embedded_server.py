import json
import os
import resource
import shutil
import signal
import stat

import pytest
import redis

from fabula import BadInput, FabulaError, aio
from fabula.bus.storage.embedded import executable
from fabula.bus.storage.embedded.server import EmbeddedServer
from support.commands import run_cli, run_cli_json, start_cli
from support.servers import wait_until, wait_until_async


def create_client(home):
    return redis.Redis(unix_socket_path=str(EmbeddedServer(home)._ensure_socket_path()), retry=None)


def is_server_running(home):
    try:
        return create_client(home).ping()
    except redis.ConnectionError:
        return False


def test_concurrent_commands_share_one_durable_owner_only_server(embedded_home):
    processes = [start_cli("run", "--turns", 1, "--json") for _ in range(4)]
    episodes = {json.loads(process.communicate()[0])["episode"] for process in processes}
    assert {summary["episode"] for summary in run_cli_json("ls")} == episodes
    settings = create_client(embedded_home).config_get("*")
    assert (settings["appendfsync"], settings["maxmemory-policy"], settings["port"]) == ("always", "noeviction", "0")
    assert stat.S_IMODE((embedded_home / "redis").stat().st_mode) == 0o700


async def test_server_runs_while_in_use_stops_when_idle_and_persists_its_data(embedded_home):
    server = EmbeddedServer(embedded_home, idle_s=0.1)
    connection = await server.connect()
    result = await aio.run(turns=1)
    await connection.client.blpop("nothing", timeout=0.5)
    assert is_server_running(embedded_home)
    await connection.close()
    server.release()
    await wait_until_async(lambda: not is_server_running(embedded_home))
    assert [summary.episode for summary in await aio.ls()] == [result.episode]


async def test_killed_server_loses_no_data(embedded_home):
    result = await aio.run(turns=2)
    os.kill(create_client(embedded_home).info()["process_id"], signal.SIGKILL)
    assert (await aio.verify(result.episode)).identical


async def test_home_path_longer_than_the_socket_path_limit_works(embedded_home, monkeypatch):
    monkeypatch.setenv("FABULA_HOME", str(embedded_home / ("故事 and space " * 12)))
    assert (await aio.run(turns=1)).status == "completed"


async def test_home_that_cannot_be_created_is_reported(embedded_home):
    embedded_home.write_text("a file")
    with pytest.raises(BadInput, match="set FABULA_HOME"):
        await aio.ls()


async def test_delete_removes_the_text_from_every_file(embedded_home):
    client = await aio.ls() or create_client(embedded_home)
    client.config_set("rdbcompression", "no")  # compression would hide remaining text from `is_stored`
    kept = await aio.run("kiln", turns=2)
    deleted = await aio.run("lighthouse", turns=2)

    def is_stored(text):
        return any(text in path.read_bytes() for path in embedded_home.rglob("*") if path.is_file())

    assert is_stored(b"under its tarpaulin")
    assert (await aio.delete(deleted.episode)).may_remain is None
    assert not is_stored(b"under its tarpaulin")
    assert is_stored(b"sounded tense")
    assert [summary.episode for summary in await aio.ls()] == [kept.episode]


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="needs Linux")
def test_full_disk_suspends_the_episode_and_it_can_be_resumed(embedded_home):
    baseline = run_cli_json("run", "--turns", 10)
    aof_bytes = sum(path.stat().st_size for path in embedded_home.rglob("*.aof"))
    size_limits = (aof_bytes * 3 // 2,) * 2
    resource.prlimit(create_client(embedded_home).info()["process_id"], resource.RLIMIT_FSIZE, size_limits)
    suspended = run_cli_json("run", "--turns", 10, code=1)
    assert suspended["status"] == "suspended"
    assert 0 < suspended["turns"] < 10
    wait_until(lambda: not is_server_running(embedded_home))
    assert run_cli_json("resume", suspended["episode"])["status"] == "completed"
    transcripts = [run_cli_json("show", result["episode"])["transcript"] for result in (baseline, suspended)]
    assert transcripts[0] == transcripts[1]


async def test_older_server_is_not_started_on_files_from_a_newer_version(embedded_home, monkeypatch):
    import rattler

    async def raise_network_error(*_, **__):
        raise OSError("no network")

    monkeypatch.setattr(rattler, "solve", raise_network_error)
    (embedded_home / "redis").mkdir(parents=True)
    (embedded_home / "redis" / "server.json").write_text('{"path": "/gone/redis-server", "version": [99, 2, 0]}')
    with pytest.raises(FabulaError, match=r"needs redis-server 99\.2 or newer.*apt install redis-server"):
        await aio.ls()


async def test_executable_that_wrote_the_directory_is_used_when_path_has_none(tmp_path, monkeypatch):
    expected = await executable.find_executable(tmp_path, tmp_path / "download")
    monkeypatch.setenv("PATH", str(tmp_path))
    assert await executable.find_executable(tmp_path, tmp_path / "download") == expected


def test_missing_redis_server_is_downloaded_once(embedded_home, monkeypatch):
    monkeypatch.setenv("PATH", str(embedded_home))
    assert shutil.which("redis-server") is None
    assert "Fetching redis-server" in run_cli("run", "--turns", 1).stderr
    os.kill(create_client(embedded_home).info()["process_id"], signal.SIGKILL)
    assert "Fetching" not in run_cli("replay", "last").stderr
