"""Base URLs, proxies, and the variations between servers of one protocol."""

import asyncio
import json

import pytest

from fabula import BadInput
from support import stories
from support.provider import Answer, Error, Page
from support.servers import find_free_port

KEY = "azure-key-0123456789"
DEPLOYMENT = "/openai/deployments/mock"
VERSION = "?api-version=2024-10-21"


@pytest.mark.parametrize(
    ("model", "path", "api", "expected"),
    [
        ("azure/mock", "/", None, "/openai/v1/chat/completions"),
        ("azure/mock", "/openai/v1/", "responses", "/openai/v1/responses"),
        ("azure/mock", VERSION, None, f"{DEPLOYMENT}/chat/completions{VERSION}"),
        ("azure/mock", VERSION, "responses", f"/openai/responses{VERSION}"),
        ("azure/mock", f"/openai/responses{VERSION}", None, f"/openai/responses{VERSION}"),
        ("openai/mock", f"{DEPLOYMENT}{VERSION}", None, f"{DEPLOYMENT}/chat/completions{VERSION}"),
        ("openai/mock", f"{DEPLOYMENT}/chat/completions{VERSION}", None, f"{DEPLOYMENT}/chat/completions{VERSION}"),
    ],
)
async def test_azure_urls_and_key_header(provider, complete, monkeypatch, model, path, api, expected):
    monkeypatch.setenv("MY_KEY", KEY)
    outcome = await complete(model, base_url=provider.url + path, api_key_env="MY_KEY", api=api)
    (request,) = provider.requests
    assert (outcome.status, request.url) == ("ok", expected)
    assert (request.headers["api-key"], request.headers.get("authorization")) == (KEY, None)


async def test_azure_error_names_the_missing_environment_variable(provider, monkeypatch):
    with pytest.raises(BadInput, match="set AZURE_OPENAI_API_KEY"):
        await stories.run(model="azure/mock")
    monkeypatch.delenv("AZURE_OPENAI_ENDPOINT")
    with pytest.raises(BadInput, match="set AZURE_OPENAI_ENDPOINT"):
        await stories.run(model="azure/mock")


async def test_anthropic_base_url_keeps_its_query_string(provider, complete):
    await complete("anthropic/mock", base_url=f"{provider.url}/gateway?team=a")
    assert provider.requests[0].url == "/gateway/v1/messages?team=a"


async def test_client_falls_back_to_responses_api_unless_api_is_set(provider):
    reason = "This model is only supported in v1/responses and not in v1/chat/completions"
    provider.respond = lambda request: request.protocol == "openai" and Error(404, reason)
    assert (await stories.run(turns=1)).status == "completed"
    assert [request.protocol for request in provider.requests].count("openai") == 1
    stories.write_config('[models.m]\nmodel = "openai/mock"\napi = "chat"')
    with pytest.raises(BadInput, match=reason):
        await stories.run(model="m")


@pytest.mark.parametrize("stream", [False, True])
async def test_content_list_of_thinking_and_text_parts_is_parsed(provider, complete, stream):
    parts = [{"type": "thinking", "thinking": [{"type": "text", "text": "Hm."}]}, {"type": "text", "text": "{}"}]
    body = json.dumps({"choices": [{"delta" if stream else "message": {"content": parts}, "finish_reason": "stop"}]})
    provider.respond = lambda request: Page(f"data: {body}\n\n", "text/event-stream") if stream else Page(body)
    outcome = await complete("openai/mock", stream)
    assert (outcome.status, outcome.text) == ("ok", "{}")


@pytest.mark.parametrize("model", ["openai/mock", "anthropic/mock", "ollama/mock"])
@pytest.mark.parametrize("scheme", ["socks5", "socks", "http"])
async def test_local_server_bypasses_the_proxy(complete, monkeypatch, model, scheme):
    monkeypatch.setenv("ALL_PROXY", f"{scheme}://127.0.0.1:{find_free_port()}")
    assert (await complete(model)).status == "ok"


@pytest.mark.parametrize("model", ["openai/mock", "anthropic/mock", "ollama/mock"])
async def test_remote_server_is_reached_through_a_socks_proxy(provider, complete, monkeypatch, model):
    async def copy_stream(reader, writer):
        while data := await reader.read(65_536):
            writer.write(data)

    async def serve_socks(reader, writer):
        """Accepts any SOCKS5 connection, and connects it to the mock provider."""
        for reply in (b"\x05\x00", b"\x05\x00\x00\x01" + bytes(6)):
            await reader.read(512)
            writer.write(reply)
        upstream_reader, upstream_writer = await asyncio.open_connection(*provider.url[7:].split(":"))
        try:
            await asyncio.gather(copy_stream(reader, upstream_writer), copy_stream(upstream_reader, writer))
        finally:
            upstream_writer.close()

    proxy = await asyncio.start_server(serve_socks, "127.0.0.1", 0)
    monkeypatch.setenv("ALL_PROXY", f"socks5://127.0.0.1:{proxy.sockets[0].getsockname()[1]}")
    outcome = await complete(model, base_url="http://models.invalid:80")
    proxy.close()
    assert (outcome.status, provider.requests[0].headers["host"]) == ("ok", "models.invalid")
    monkeypatch.setenv("ALL_PROXY", "socks://127.0.0.1:1")
    with pytest.raises(BadInput, match=r"ALL_PROXY.*socks5://"):
        await complete(model, base_url="http://other.invalid")


async def test_anthropic_output_schema_omits_unsupported_keywords(provider):
    await stories.run(model="anthropic/mock", turns=1)
    for request in provider.requests:
        assert (request.body["output_config"]["format"]["type"], request.body.get("tools")) == ("json_schema", None)
        for keyword in ('"maxItems"', '"minimum"', '"minLength"', '"minItems": 2', '"minItems": 3', '"x-'):
            assert keyword not in json.dumps(request.schema)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("accepts_strict", [True, False])
async def test_anthropic_falls_back_to_tool_use_and_decodes_stringified_lists(
    provider, complete, accepts_strict, stream
):
    def respond(request):
        if "output_config" in request.body:
            return Error(400, "'mock' does not support output format.")
        if "strict" in request.body["tools"][0] and not accepts_strict:
            return Error(400, "tools.0.custom.strict: Extra inputs are not permitted")
        return Answer(json.dumps({"items": '["a", "b"]', "text": "[1]"}))

    provider.respond = respond
    fields = {"items": {"type": "array", "items": {"type": "string"}}, "text": {"type": "string"}}
    outcome = await complete("anthropic/mock", stream, request={"schema": {"type": "object", "properties": fields}})
    assert json.loads(outcome.text) == {"items": ["a", "b"], "text": "[1]"}
    body = provider.requests[-1].body
    assert (body["tools"][0].get("strict", False), body["tool_choice"]) == (accepts_strict, {"type": "any"})


@pytest.mark.parametrize("model", ["openai/mock", "responses/mock", "anthropic/mock", "ollama/mock"])
async def test_tool_call_is_identical_with_and_without_streaming(provider, complete, model):
    provider.respond = lambda request: Answer(tool_call=("book", {"city": "Kyoto" * 20}), signature="c2ln")
    unstreamed, streamed = [(await complete(model, stream, request={"schema": None})).more for stream in (False, True)]
    for extra_fields in (unstreamed, streamed):
        (call,) = extra_fields["tool_calls"]
        assert (call["name"], json.loads(call["arguments"])) == ("book", {"city": "Kyoto" * 20})
    assert unstreamed.get("provider_state") == streamed.get("provider_state")
