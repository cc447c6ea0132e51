"""An episode or role is dispatched only to a worker that has its code and its models."""

import asyncio
import sys
from pathlib import Path

from fabula import aio
from support.actors import FunctionActor, Go
from support.fleet_actors import PROCESS_REPORTER
from support.provider import MockProvider

ACTOR_SOURCE = """
from support.actors import Actor, Done, Go

class UserActor(Actor):
    acts_on, sends = (Go,), (Done,)

    async def act(self, state, message, context):
        return [Done("VERSION")]
"""


async def test_code_that_no_worker_allows_runs_locally_with_a_warning(caplog):
    async with aio.worker():
        not_allowed = await aio.run_cast({"only": PROCESS_REPORTER}, [Go()])
        not_importable = await aio.run_cast({"only": FunctionActor(lambda _: asyncio.sleep(0, ""))}, [Go()])
        async with aio.worker(allow=[PROCESS_REPORTER]):
            allowed = await aio.run_cast({"only": PROCESS_REPORTER}, [Go()])
    assert [result.on_fleet for result in (not_allowed, not_importable, allowed)] == [False, False, True]
    assert caplog.messages[0].startswith(f"Running here, since the fleet lacks code {PROCESS_REPORTER}")
    assert "which a worker cannot import" in caplog.messages[1] and len(caplog.messages) == 2


async def test_worker_with_stale_code_is_not_used(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    Path("edited.py").write_text(ACTOR_SOURCE.replace("VERSION", "old"))
    async with aio.worker(allow=["edited:UserActor"]):
        del sys.modules["edited"]
        Path("edited.py").write_text(ACTOR_SOURCE.replace("VERSION", "newer"))
        result = await aio.run_cast({"only": "edited:UserActor"}, [Go()])
    assert [event.body["text"] async for _, event in aio.tail(result.episode, types=["done"])] == ["newer"]


async def test_requests_go_only_to_the_base_url_that_the_client_configured(provider, monkeypatch):
    async with aio.fleet():
        client_provider = MockProvider()
        monkeypatch.setenv("OPENAI_BASE_URL", f"{client_provider.url}/v1")
        result = await aio.run(model="openai/mock", turns=1)
        client_provider.close()
        assert (result.on_fleet, len(client_provider.requests), provider.requests) == (False, result.model_calls, [])
        monkeypatch.delenv("OPENAI_BASE_URL")  # without a local base URL, the fleet's is used
        assert (await aio.run(model="openai/mock", turns=1)).model_calls == len(provider.requests) > 0


async def test_role_is_assigned_to_the_only_worker_with_its_model(provider):
    async with aio.worker() as owner:
        assert not (await aio.run(use={"narrator": "ollama/mock"}, turns=1)).on_fleet
        async with aio.worker(roles=["narrator"], models=["ollama/mock"]) as narrator:
            result = await aio.run(use={"narrator": "ollama/mock"}, turns=2)
    assert (result.on_fleet, result.status, narrator.info.tally.acts_for_others) == (True, "completed", 2)
    assert owner.info.tally.stops == {"completed": 1}


async def test_fabula_local_disables_fleet_dispatch(monkeypatch):
    async with aio.worker():
        monkeypatch.setenv("FABULA_LOCAL", "1")
        assert not (await aio.run(turns=1)).on_fleet
