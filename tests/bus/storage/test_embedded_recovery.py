"""The embedded server after a power failure, a renamed home or a killed daemon."""

import io
import os
import shutil
import signal
import subprocess
from contextlib import asynccontextmanager

import hiredis
import pytest
import redis

from fabula import FabulaError, aio
from fabula.bus.storage.embedded.server import EmbeddedServer
from support.servers import wait_until, wait_until_async

MULTI, DELETE, EXEC = (hiredis.pack_command(command) for command in [("MULTI",), ("DEL", "key"), ("EXEC",)])


def create_client(home):
    return redis.Redis(unix_socket_path=str(EmbeddedServer(home)._ensure_socket_path()), retry=None)


def is_running(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True).stdout
    return state.strip()[:1] not in ("", "Z")


def get_server_pid(home):
    return create_client(home).info()["process_id"]


def kill_server(home):
    """Return the path of the server's newest append-only file."""
    os.kill(pid := get_server_pid(home), signal.SIGKILL)
    wait_until(lambda: not is_running(pid))
    return max(home.glob("redis/appendonlydir/*.incr.aof"))


def list_daemon_pids(home):
    processes = subprocess.run(["ps", "-axww", "-o", "pid=,args="], capture_output=True, text=True).stdout
    return [int(line.split()[0]) for line in processes.splitlines() if "daemon.py" in line and str(home) in line]


@asynccontextmanager
async def use_server(home, idle_s):
    server = EmbeddedServer(home, idle_s)
    connection = await server.connect()
    try:
        yield server
    finally:
        await connection.close()
        server.release()


@pytest.mark.parametrize(
    "tail",
    [bytes(4096), b"garbage\r\n", MULTI + DELETE, DELETE[:-3] + bytes(3), MULTI + bytes(8) + DELETE + EXEC],
    ids=["zeros", "garbage", "truncated transaction", "zeros inside a value", "zeros inside the last transaction"],
)
async def test_damaged_tail_is_truncated_and_the_original_file_is_kept(embedded_home, caplog, tail):
    episode = (await aio.run(turns=1)).episode
    path = kill_server(embedded_home)
    valid_content = path.read_bytes()
    path.write_bytes(valid_content + tail)

    assert (await aio.verify(episode)).identical

    (copy,) = embedded_home.glob("redis/damaged/*")
    assert (path.read_bytes(), copy.read_bytes()) == (valid_content, valid_content + tail)
    assert str(copy) in caplog.text
    assert str(copy) in (await aio.delete(episode)).may_remain


@pytest.mark.parametrize("later_commit", [DELETE, MULTI + DELETE + EXEC], ids=["command", "transaction"])
async def test_damage_before_an_intact_commit_is_not_truncated(embedded_home, later_commit):
    await aio.ls()
    path = kill_server(embedded_home)
    path.write_bytes(content := DELETE + bytes(8) + later_commit)
    with pytest.raises(FabulaError, match=f"damaged at byte {len(DELETE)}, and later commits follow"):
        await aio.ls()
    assert path.read_bytes() == content


async def test_episode_resumes_after_its_last_commit_is_overwritten_with_zeros(embedded_home):
    episode = (await aio.run(turns=2)).episode
    expected = (await aio.show(episode)).transcript
    path = kill_server(embedded_home)
    content = path.read_bytes()
    path.write_bytes(content[: content.rindex(b"XADD") + 100].ljust(len(content), b"\0"))
    assert [summary.episode for summary in await aio.ls()] == [episode]
    client = create_client(embedded_home)
    client.hset(client.keys("*:head")[0], "lease_until", 0)  # its owner is this process, which is still alive

    assert (await aio.resume(episode)).status == "completed"
    assert (await aio.show(episode)).transcript == expected


async def test_archive_is_readable_when_the_server_cannot_start(embedded_home, caplog):
    archived = (await aio.run(turns=1)).episode
    await aio.archive()
    expected_report, expected_export, export = await aio.show(archived), io.BytesIO(), io.BytesIO()
    await aio.export_log(archived, expected_export)
    unarchived = (await aio.run(turns=1)).episode
    path = kill_server(embedded_home)
    path.write_bytes(content := bytes(16) + path.read_bytes()[16:])

    assert [summary.episode for summary in await aio.ls()] == [archived]
    assert "only archived episodes" in caplog.text
    assert await aio.show(archived[:6]) == expected_report
    assert (await aio.verify(archived)).identical
    await aio.export_log(archived, export)
    assert export.getvalue() == expected_export.getvalue()
    for operation in (aio.show(unarchived), aio.run(turns=1), aio.delete(archived)):
        with pytest.raises(FabulaError, match=r"did not start.*damaged at byte 0.*redis-check-aof --fix"):
            await operation
    assert path.read_bytes() == content


@pytest.mark.parametrize("size", [4, 50, -4])
async def test_truncated_base_file_is_reported_with_a_working_fix(embedded_home, size):
    archived = (await aio.run(turns=1)).episode
    await aio.archive()
    kill_server(embedded_home)
    (path,) = embedded_home.glob("redis/appendonlydir/*.base.rdb")
    path.write_bytes(path.read_bytes()[:size])

    with pytest.raises(FabulaError, match=rf"{path.name} is truncated or damaged .* move .*/redis aside"):
        await aio.run(turns=1)

    (embedded_home / "redis").rename(embedded_home / "moved")
    assert (await aio.fork(archived, at=1)).status == "completed"


async def test_renamed_home_keeps_its_server_and_a_new_home_gets_another(embedded_home, monkeypatch):
    home, renamed_home = embedded_home / ("a" * 100), embedded_home / ("b" * 100)
    monkeypatch.setenv("FABULA_HOME", str(home))
    first = (await aio.run(turns=1)).episode
    home.rename(renamed_home)

    second = (await aio.run(turns=1)).episode

    assert [summary.episode for summary in await aio.ls()] == [second]
    monkeypatch.setenv("FABULA_HOME", str(renamed_home))
    assert [summary.episode for summary in await aio.ls()] == [first]


async def test_renamed_home_is_archived_and_its_shutdown_preserves_the_new_socket(embedded_home, monkeypatch):
    home, renamed_home = embedded_home / "a", embedded_home / "b"
    monkeypatch.setenv("FABULA_HOME", str(home))
    async with use_server(home, idle_s=0.2):
        first, pid = (await aio.run(turns=1)).episode, get_server_pid(home)
        home.rename(renamed_home)
        await aio.ls()
    await wait_until_async(lambda: not is_running(pid))
    assert EmbeddedServer(renamed_home).archive.has_file(first)
    assert create_client(home).ping()


@pytest.mark.parametrize("kills_standby", [False, True], ids=["daemon", "daemon and standby"])
async def test_server_archives_and_stops_after_its_daemon_is_killed(embedded_home, kills_standby):
    async with use_server(embedded_home, idle_s=0.2) as server:
        server_pid = get_server_pid(embedded_home)
        await wait_until_async(lambda: len(list_daemon_pids(embedded_home)) >= 2)
        group, pids = os.getpgid(server_pid), list_daemon_pids(embedded_home)
        if kills_standby:
            for signal_number in (signal.SIGSTOP, signal.SIGKILL):
                for pid in pids:
                    os.kill(pid, signal_number)
            await wait_until_async(lambda: not any(map(is_running, pids)))
            async with use_server(embedded_home, idle_s=0.2):
                pass
        else:
            parent = subprocess.run(["ps", "-o", "ppid=", "-p", str(server_pid)], capture_output=True).stdout
            assert os.getpgid(int(parent)) == group
            os.kill(int(parent), signal.SIGKILL)
        episode = (await aio.run(turns=1)).episode
        await wait_until_async(lambda: server.archive.has_file(episode))
    await wait_until_async(lambda: not is_running(server_pid) and not list_daemon_pids(embedded_home))


async def test_daemon_and_server_stop_when_the_home_is_deleted(embedded_home):
    async with use_server(embedded_home, idle_s=0.2):
        pid = get_server_pid(embedded_home)
    shutil.rmtree(embedded_home, ignore_errors=True)
    await wait_until_async(lambda: not is_running(pid) and not list_daemon_pids(embedded_home))
