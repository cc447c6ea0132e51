"""Forks and measures of a team through the HTTP API."""

from contextlib import asynccontextmanager

import aiohttp
import pytest

from fabula import BadInput, aio
from fabula.cli.web import serve_app
from support import order_team
from support.stories import MOCK

MEASURE = "support.order_team:count_errors"
FORCE = {"do": [{"do": "force", "event": "1.team.call2", "text": "No such order"}]}


@asynccontextmanager
async def open_episode(episode, **options):
    """Yield a function that posts to an endpoint of `episode`, and returns the status code and the body."""
    async with aio.serve(port=0, **options) as server:
        headers = {"Authorization": f"Bearer {server.token}"}
        async with aiohttp.ClientSession(f"{server.url}/api/episodes/{episode}/", headers=headers) as client:

            async def post(endpoint, body):
                async with client.post(endpoint, json=body) as response:
                    return response.status, await response.json()

            yield post


@pytest.fixture
async def episode(provider):
    provider.respond = order_team.respond
    return (await aio.run_team(order_team.build_team, "Refund order 17", model=MOCK)).episode


async def test_request_declares_only_undeclared_tools_and_allows_no_side_effect(episode):
    async with open_episode(episode, allow=[order_team.TEAM_REFERENCE]) as post:
        for tools in ({}, {"*": "pure"}):
            status, body = await post("fork", FORCE | {"tools": tools})
            assert (status, body["undeclared_tools"]) == (400, ["look_up"])
        assert (await post("fork", FORCE | {"tools": {"look_up": "harmless"}}))[0] == 400
        status, body = await post("fork", {"at": 1, "tools": {"look_up": "external"}, "allow_side_effects": ["*"]})
        assert status == 400 and "look_up is an external tool" in body["error"]
        _, fork = await post("fork", FORCE | {"tools": {"look_up": "pure", "notify": "pure"}})
    call = (await aio.show(fork["episode"])).tool_calls[-1]
    assert (call.name, call.kind, call.is_stub) == ("notify", "external", True)


async def test_request_runs_only_the_code_that_the_server_allows(episode):
    request = FORCE | {"tools": {"look_up": "pure"}, "pairs": 1}
    async with open_episode(episode, allow=[order_team.TEAM_REFERENCE, MEASURE]) as post:
        status, effect = await post("effect", request | {"on": MEASURE})
        assert (status, effect.get("control_mean")) == (200, 1), effect
        assert (await post("effect", request | {"on": "support.order_team:respond"}))[0] == 403
    async with open_episode(episode) as post:
        status, body = await post("fork", request)
        assert status == 400 and f"allow={order_team.TEAM_REFERENCE}" in body["error"]


def test_serve_command_imports_the_allowed_code_at_startup():
    with pytest.raises(BadInput, match="cannot import"):
        serve_app(port=0, allow=["support.order_team:missing"])
