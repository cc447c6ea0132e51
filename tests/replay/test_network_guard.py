import asyncio
import http.client
import json
import socket
import threading
from contextlib import AsyncExitStack, suppress

import openai
import pytest
import uvloop

from fabula import aio, testing
from fabula.replay.network_guard import NetworkAccessError, allow_network, block_network
from support.actors import FunctionActor, Go

REQUEST = {"model": "mock", "messages": [{"role": "user", "content": "Hello"}]}


def get_address(provider):
    return "127.0.0.1", int(provider.url.rpartition(":")[2])


async def open_senders(provider, stack):
    """Return an async function for each kind of client, which sends one request on a persistent connection."""
    sync_client = stack.enter_context(openai.OpenAI(api_key="key"))
    async_client = await stack.enter_async_context(openai.AsyncOpenAI(api_key="key"))
    aiohttp_client = openai.AsyncOpenAI(api_key="key", http_client=openai.DefaultAioHttpClient())
    await stack.enter_async_context(aiohttp_client)
    connection = http.client.HTTPConnection(*get_address(provider))
    stack.callback(connection.close)

    async def send_sync():
        sync_client.chat.completions.create(**REQUEST)

    async def send_in_executor():
        loop = asyncio.get_running_loop()
        await loop.run_in_executor(None, lambda: sync_client.chat.completions.create(**REQUEST))

    async def send_in_task_group():
        async with asyncio.TaskGroup() as group:
            group.create_task(async_client.chat.completions.create(**REQUEST))

    async def send_with_standard_library():
        connection.request("POST", "/v1/chat/completions", json.dumps(REQUEST))
        connection.getresponse().read()

    return [
        send_sync,
        send_in_executor,
        send_in_task_group,
        send_with_standard_library,
        lambda: async_client.chat.completions.create(**REQUEST),
        lambda: aiohttp_client.chat.completions.create(**REQUEST),
    ]


@pytest.mark.parametrize("run_loop", [asyncio.run, uvloop.run], ids=["asyncio", "uvloop"])
def test_no_client_sends_on_a_new_or_open_connection(provider, run_loop):
    async def check_clients():
        async with AsyncExitStack() as stack:
            for send in await open_senders(provider, stack):
                await send()
                request_count = len(provider.requests)
                with pytest.raises(NetworkAccessError, match=r"127\.0\.0\.1:\d+"), block_network():
                    await send()
                assert len(provider.requests) == request_count
        _, writer = await asyncio.open_connection(*get_address(provider))
        with pytest.raises(NetworkAccessError), block_network():
            writer.write(b"GET")
        writer.close()
        with pytest.raises(NetworkAccessError), block_network():
            await asyncio.open_connection(*get_address(provider))
        with pytest.raises(NetworkAccessError), block_network(), socket.socket() as sock:
            sock.connect(get_address(provider))

    run_loop(check_clients())


async def test_block_does_not_affect_other_tasks_threads_exempt_code_or_redis(provider):
    def connect():
        socket.create_connection(get_address(provider)).close()
        connections.append(threading.current_thread())

    async def connect_in_other_task():
        connect()
        await asyncio.to_thread(connect)

    connections, other_task = [], asyncio.create_task(connect_in_other_task())
    with block_network():
        await asyncio.to_thread(int)  # starts the worker thread that the other task uses
        await other_task
        with allow_network():
            connect()
        await aio.ls()
    assert len(connections) == 3


async def test_replay_reports_an_unrecorded_call_that_the_actor_catches(provider):
    async def call_model(context):
        with suppress(BaseException):
            client.chat.completions.create(**REQUEST)
        return "done"

    with openai.OpenAI(api_key="key") as client:
        actor = FunctionActor(call_model)
        episode = (await aio.run_cast({"writer": actor}, Go())).episode
        divergence = (await aio.verify(episode, allow=actor)).divergence
        with pytest.raises(AssertionError, match=r"writer makes .* `fabula.call_tool\(context, function, \.\.\.\)`"):
            testing.assert_replays(episode, actor)
        assert (divergence.role, len(provider.requests)) == ("writer", 1)
        await aio.run_cast({"writer": actor}, Go())
    assert len(provider.requests) == 2
