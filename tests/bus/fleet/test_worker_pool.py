"""Workers that run in subprocesses."""

import asyncio
import json
import os
import signal

import pytest
import redis

from fabula import aio
from fabula.bus.fleet.keys import RESTARTING
from fabula.engine.config import Config, RoleConfig
from support.actors import Go
from support.commands import run_cli, run_cli_error, run_cli_json, start_cli
from support.fleet_actors import PROCESS_REPORTER
from support.servers import wait_until, wait_until_async


@pytest.fixture(autouse=True)
def short_lease(monkeypatch):
    monkeypatch.setenv("FABULA_LEASE_S", "2")


def list_workers():
    return run_cli_json("fleet", "--status")["workers"]


@pytest.mark.parametrize("roles", [[], ["only"]], ids=["owner", "role worker"])
async def test_episode_that_repeatedly_kills_workers_is_quarantined_and_others_complete(tmp_path, roles):
    async with aio.fleet(0 if roles else 1, roles=roles * 2, allow=[PROCESS_REPORTER]) as pool:
        texts = ["kill", *["live"] * 8]
        crashing, *others = await asyncio.gather(
            *(aio.run_cast({"only": PROCESS_REPORTER}, [Go(text)]) for text in texts)
        )
        assert crashing.status == "set_aside" and "5 workers in a row died" in crashing.reason
        assert {result.status for result in others} == {"completed"}
        assert list((await aio.fleet_status()).set_aside) == [crashing.episode]
        assert pool.restarts >= 4
        (tmp_path / "fixed").touch()
        assert (await aio.resume(crashing.episode, allow=[PROCESS_REPORTER])).status == "completed"
        assert (await aio.fleet_status()).set_aside == {}


async def test_worker_blocked_in_an_actor_loses_its_episode_and_is_replaced(monkeypatch):
    monkeypatch.setenv("FABULA_LEASE_S", "1")
    config = Config(roles={"only": RoleConfig(timeout_s=1)})
    async with aio.fleet(2, allow=[PROCESS_REPORTER]) as pool:
        initial_pids = set(pool.pids)
        result = await aio.run_cast({"only": PROCESS_REPORTER}, [Go("hang once")], config=config)
        (done_message,) = [event.body async for _, event in aio.tail(result.episode, types=["done"])]
        while not pool.restarts:
            await asyncio.sleep(0.05)
        assert initial_pids.intersection(pool.pids) == {int(done_message["text"])}
        (failure,) = [event.body async for _, event in aio.tail(result.episode, failures=True)]
        assert failure.reason.startswith("taken over from a worker that died")


async def test_stopped_fleet_clears_the_restarting_key(shared_redis):
    async with aio.fleet(1) as pool:
        os.kill(pool.pids[0], signal.SIGKILL)
        await wait_until_async(lambda: shared_redis.client.exists(RESTARTING))
    assert not shared_redis.client.exists(RESTARTING)


def test_fleet_command_runs_episodes_reports_status_and_drains_on_sigint():
    with start_cli("fleet", "--workers", 1, "--roles", "Judge, oracle", "--json") as fleet:
        wait_until(lambda: len(list_workers()) == 2)
        assert run_cli_json("run", "--turns", 2)["on_fleet"]
        wait_until(lambda: "completed 1" in run_cli("fleet", "--status").stdout)
        assert "judge, oracle" in run_cli("fleet", "--status").stdout
        fleet.send_signal(signal.SIGINT)
        stdout, stderr = fleet.communicate()
    assert fleet.returncode == 0 and "Draining" in stderr and "Traceback" not in stderr
    assert json.loads(stdout)["spent_today"]["calls"] > 0
    assert list_workers() == []


def test_workers_exit_when_the_fleet_process_is_killed():
    with start_cli("fleet", "--workers", 1) as fleet:
        (worker_info,) = wait_until(list_workers)
        fleet.kill()
        fleet.communicate()  # returns only after the worker has also closed its end of the pipe
    assert list_workers() == [] and worker_info["id"].split("/")[1] != str(fleet.pid)


def test_worker_restarts_the_embedded_server_and_drains_on_sigterm(embedded_home):
    with start_cli("worker") as worker:
        wait_until(list_workers)
        client = redis.Redis(unix_socket_path=str(embedded_home / "redis" / "socket"))
        os.kill(initial_pid := client.info()["process_id"], signal.SIGKILL)

        def has_new_server():
            try:
                return client.info()["process_id"] != initial_pid
            except redis.ConnectionError:
                return False

        wait_until(has_new_server)
        wait_until(list_workers)
        assert run_cli_json("run", "--turns", 1)["on_fleet"]
        worker.terminate()
        worker.communicate()
    assert worker.returncode == 0


@pytest.mark.parametrize(
    ("arguments", "expected_error"),
    [
        (["worker", "--roles", "narator"], "narrator"),
        (["worker", "--capacity", "0"], "--capacity is 0"),
        (["worker", "--metrics", "ninety"], "--metrics: cannot listen"),
        (["fleet", "--workers", "0"], "--workers is 0"),
        (["fleet", "--allow", "nowhere:Thing"], "cannot import"),
        (["fleet", "--model", "anthropic/large"], "needs a key"),
        (["run", "--detach"], "no worker is running"),
    ],
)
def test_invalid_option_prints_a_one_line_error(arguments, expected_error):
    assert expected_error in run_cli_error(*arguments)
