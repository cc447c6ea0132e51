"""Checks the provider adapter, and the tests' mock provider, against a real server that speaks all four APIs.

Usage: protocols.py MODEL [URL], for a model with tool support on an Ollama server.

For each API the adapter gets a streamed structured answer, a tool call, the answer after the tool's result, and a
truncated answer, through a proxy that records the responses. Each request is then sent to the mock. A field or
event type that the mock sent and the server never did is listed under `only_in_mock`.
"""

import asyncio
import json
import sys
from collections import defaultdict

import aiohttp
import msgspec
from aiohttp import web
from mocks import Answer, MockProvider, find_free_port
from msgspec.structs import replace

from fabula.agents.models import answers, schema
from fabula.agents.models.chat import ChatMessage, ChatRequest, ToolCall, ToolDefinition
from fabula.agents.models.choice import Endpoint
from fabula.agents.models.credentials import load_credentials
from fabula.agents.models.model import format_schema_instruction
from fabula.agents.models.pool import import_provider_module


class Capital(msgspec.Struct):
    country: str
    capital: str


SCHEMA = json.loads(schema.encode_schema(Capital))
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
STRUCTURED = ChatRequest(
    (ChatMessage("system", format_schema_instruction(SCHEMA)), ChatMessage("user", "What is the capital of Japan?")),
    SCHEMA,
    0,
    200,
)
WITH_TOOL = ChatRequest(
    (ChatMessage("user", "Call get_weather for Kyoto, then tell me the weather there."),),
    temperature=0,
    max_tokens=200,
    tools=(ToolDefinition("get_weather", "Get a city's weather.", PARAMETERS),),
)


def list_fields(value, prefix=""):
    """Yield the dotted path of each field that has a value. An object's `type` is part of its fields' paths."""
    if isinstance(value, list):
        for item in value:
            yield from list_fields(item, prefix)
    elif isinstance(value, dict):
        prefix += f"<{value['type']}>" if "type" in value else ""
        for key, item in value.items():
            yield from list_fields(item, f"{prefix}.{key}")
    elif value is not None:
        yield prefix


class RecordingProxy:
    def __init__(self):
        self.upstream_url, self.fields = "", defaultdict(set)

    async def forward(self, request):
        async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout()) as session:
            upstream = await session.post(self.upstream_url + request.path, json=await request.json())
            text = await upstream.text()
        if request.path != "/api/show":
            lines = (line.removeprefix("data: ") for line in text.splitlines())
            documents = [json.loads(line) for line in lines if line.startswith("{")]
            self.fields[self.upstream_url].update(list_fields(documents))
        return web.Response(text=text, status=upstream.status, content_type=upstream.content_type)


async def run_checks(endpoint):
    provider, drafts = import_provider_module(endpoint).connect(endpoint, load_credentials(endpoint)), []
    structured = await provider.complete(STRUCTURED, drafts.append)
    tool_call_outcome = await provider.complete(WITH_TOOL, None)
    streamed_call_outcome = await provider.complete(WITH_TOOL, lambda text: None)
    (call,) = calls = tuple(ToolCall(**call) for call in tool_call_outcome.more["tool_calls"])
    result = ChatMessage("tool", "Snow, minus 3 degrees", call.name, tool_call_id=call.id)
    messages = (*WITH_TOOL.messages, ChatMessage("assistant", "", tool_calls=calls), result)
    final_outcome = await provider.complete(replace(WITH_TOOL, messages=messages, tools=()), None)
    truncated = await provider.complete(replace(STRUCTURED, max_tokens=3, is_limit_fixed=True), None)
    await provider.close()
    return {
        "streamed_answer": answers.parse_answer(structured.text, Capital).capital == "Tokyo" and len(drafts) > 1,
        "usage_reported": not any(
            outcome.is_estimate for outcome in (structured, tool_call_outcome, streamed_call_outcome)
        ),
        "tool_call": (call.name, call.parse_arguments()) == ("get_weather", {"city": "Kyoto"}),
        "streamed_tool_call": json.loads(streamed_call_outcome.more["tool_calls"][0]["arguments"]) == {"city": "Kyoto"},
        "tool_result_used": "snow" in final_outcome.text.lower(),
        "truncation_detected": truncated.status == "truncated",
        "answer_after_tool": final_outcome.text,
    }


def respond_as_mock(request):
    if request.schema:
        return Answer(
            json.dumps({"country": "Japan", "capital": "Tokyo"}), stop="length" if request.max_tokens == 3 else None
        )
    return Answer("Snow") if "Snow" in request.prompt else Answer(tool_call=("get_weather", {"city": "Kyoto"}))


async def main(model, server_url="http://127.0.0.1:11434"):
    proxy, mock, port = RecordingProxy(), MockProvider(), find_free_port()
    mock.respond, proxy_url, all_passed = respond_as_mock, f"http://127.0.0.1:{port}", True
    application = web.Application()
    application.router.add_post("/{path:.*}", proxy.forward)
    await (runner := web.AppRunner(application)).setup()
    await web.TCPSite(runner, "127.0.0.1", port).start()
    for api, endpoint in {
        "chat_completions": Endpoint(f"openai/{model}", f"{proxy_url}/v1"),
        "responses": Endpoint(f"openai/{model}", f"{proxy_url}/v1", api="responses"),
        "anthropic_messages": Endpoint(f"anthropic/{model}", proxy_url),
        "ollama": Endpoint(f"ollama/{model}", proxy_url),
    }.items():
        proxy.fields.clear()
        for proxy.upstream_url in (mock.url, server_url):
            checks = await run_checks(endpoint)
        all_passed &= all(checks.values())
        only_in_mock = sorted(proxy.fields[mock.url] - proxy.fields[server_url])
        print(json.dumps({"api": api} | checks | {"only_in_mock": only_in_mock}), flush=True)
    await runner.cleanup()
    mock.close()
    return all_passed


if __name__ == "__main__":
    sys.exit(not asyncio.run(main(*sys.argv[1:])))
