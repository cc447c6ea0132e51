"""Teams get the same outcomes and accounting as stories, through Fabula's adapter or a user-supplied client."""

import json

import pytest
from autogen_agentchat.agents import AssistantAgent, BaseChatAgent
from autogen_agentchat.base import Response
from autogen_agentchat.messages import StructuredMessage, TextMessage
from autogen_agentchat.teams import RoundRobinGroupChat
from autogen_core.memory import ListMemory, MemoryContent
from autogen_core.models import UserMessage
from autogen_ext.models.anthropic import AnthropicChatCompletionClient
from autogen_ext.models.ollama import OllamaChatCompletionClient
from autogen_ext.models.openai import OpenAIChatCompletionClient
from pydantic import BaseModel

from fabula import BadInput, aio
from fabula.agents.team.recording_client import MODEL_INFO
from support import stories
from support.provider import Answer, Error

ADAPTER_MODELS = ["openai/mock", "responses", "anthropic/mock", "ollama/mock"]
USER_CLIENTS = ["user openai", "user anthropic", "user ollama"]
RESPONSES_TABLE = '[models.responses]\nmodel = "openai/mock"\napi = "responses"\n'
USAGE = {"prompt_tokens": 100, "completion_tokens": 50}


class Verdict(BaseModel):
    score: int


def book(city: str, nights: int | None = None) -> str:
    """Book a room."""
    return f"Booked in {city}"


@pytest.fixture
async def build_user_client(provider):
    clients = []

    def build_client(vendor, model="mock"):
        options = {"model": model, "model_info": MODEL_INFO, "api_key": "own-key-0123456789", "max_retries": 0}
        if vendor == "ollama":
            clients.append(OllamaChatCompletionClient(model=model, model_info=MODEL_INFO, host=provider.url))
        elif vendor == "anthropic":
            clients.append(AnthropicChatCompletionClient(base_url=provider.url, temperature=0.3, **options))
        else:
            clients.append(OpenAIChatCompletionClient(base_url=f"{provider.url}/v1", **options))
        return clients[-1]

    yield build_client
    for client in clients:
        await client.close()


@pytest.fixture
def run_agent(build_user_client):
    """Runs one agent for `turns` turns, on a model of the adapter or on `user VENDOR`, a user-supplied client."""

    async def run(model, settings="", turns=1, **options):
        def build_team(client):
            agent = AssistantAgent("solo", client, **options)
            return RoundRobinGroupChat([agent], max_turns=turns, custom_message_types=[StructuredMessage[Verdict]])

        stories.write_config(RESPONSES_TABLE + settings)
        if model.startswith("user "):
            return await aio.run_team(build_team(build_user_client(*model.split()[1:])), "Plan a trip")
        return await aio.run_team(build_team, "Plan a trip", model=model)

    return run


@pytest.mark.parametrize(
    ("model", "answer", "status"),
    [
        *((model, Answer("It was a", stop="length"), "truncated") for model in ADAPTER_MODELS + USER_CLIENTS),
        *((model, Answer(refusal="No."), "refused") for model in [*ADAPTER_MODELS[:3], *USER_CLIENTS[:2]]),
        *((model, Answer("It", stop="content_filter"), "filtered") for model in [*ADAPTER_MODELS[:2], "user openai"]),
        *((model, Answer(), "empty") for model in ("openai/mock", "user openai")),
        ("openai/mock", Answer(tool_call=("book", {"city": "Ky"}), stop="length"), "truncated"),
    ],
)
async def test_failed_response_produces_no_message(provider, run_agent, model, answer, status):
    provider.respond = lambda request: answer
    result = await run_agent(model, tools=[book])
    calls = await stories.read_bodies(result.episode, "call")
    assert (result.status, status in result.reason) == ("failed", True)
    assert {call.outcome.status for call in calls} == {status}
    assert result.usage.input_tokens == 100 * len(provider.requests)
    assert await stories.read_bodies(result.episode, "spoke") == []


@pytest.mark.parametrize(("stop", "status"), [("length", "truncated"), ("content_filter", "filtered")])
async def test_failed_structured_output_of_a_user_client_is_classified(provider, run_agent, stop, status):
    provider.respond = lambda request: Answer('{"sco', stop=stop)
    result = await run_agent("user openai", output_content_type=Verdict)
    assert (result.status, status in result.reason, result.usage.input_tokens > 0) == ("failed", True, True)


@pytest.mark.parametrize("model", ADAPTER_MODELS + USER_CLIENTS)
async def test_tool_is_called_and_its_result_is_sent_to_the_model(provider, run_agent, model):
    call = Answer(tool_call=("book", {"city": "Kyoto"}))
    provider.respond = lambda request: Answer("Done.") if "Booked in Kyoto" in request.prompt else call
    result = await run_agent(model, tools=[book], reflect_on_tool_use=True)
    assert (result.status, (await stories.read_transcript(result.episode))[-1].text) == ("completed", "Done.")
    if model in ADAPTER_MODELS:
        assert "anyOf" in json.dumps(provider.requests[0].body["tools"])
    if model == "user anthropic":
        assert provider.requests[0].body["temperature"] == 0.3


@pytest.mark.parametrize("model", ADAPTER_MODELS[:3])
async def test_reasoning_signature_survives_resume_and_is_sent_only_to_its_model(provider, model):
    def build_team(client):
        return RoundRobinGroupChat(
            [AssistantAgent("solo", client, tools=[book], reflect_on_tool_use=True)], max_turns=2
        )

    def respond(request):
        if "Booked in Kyoto" not in request.prompt:
            return Answer(tool_call=("book", {"city": "Kyoto"}), signature="c2lnbmVk")
        is_signed = "c2lnbmVk" in json.dumps(request.messages)
        return Answer("Done.") if is_signed == (request.body["model"] == "mock") else Error(400, "bad signature")

    provider.respond = respond
    stories.write_config(f"{RESPONSES_TABLE}[limits]\ncalls = 2")
    assert (await aio.run_team(build_team, "Plan a trip", model=model)).status == "suspended"
    stories.write_config(RESPONSES_TABLE)
    result = await aio.resume("last", allow=[build_team])
    assert (result.status, result.turns) == ("completed", 2)
    assert (await aio.verify(result.episode, allow=[build_team])).identical
    assert (
        await aio.fork(result.episode, at=2, model="openai/other", tools={"book": "pure"}, allow=[build_team])
    ).status == "completed"


async def test_rejected_max_tokens_is_adapted(provider, run_agent):
    error = Error(400, "Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens' instead.")
    provider.respond = lambda request: "max_tokens" in request.body and error
    assert (await run_agent("m", '[models.m]\nmodel = "openai/mock"\nmax_tokens = 500')).status == "completed"
    assert provider.requests[-1].body["max_completion_tokens"] == 500


@pytest.mark.parametrize("model", ["openai/gpt-4o", *ADAPTER_MODELS[1:]])
async def test_system_message_and_memory_both_reach_the_prompt(provider, run_agent, model):
    memory = ListMemory(memory_contents=[MemoryContent(content="Likes trains", mime_type="text/plain")])
    assert (await run_agent(model, system_message="Be brief.", memory=[memory])).status == "completed"
    assert "Be brief." in provider.requests[0].prompt and "Likes trains" in provider.requests[0].prompt


@pytest.mark.parametrize("model", ADAPTER_MODELS)
async def test_structured_output_is_validated_even_if_the_server_ignores_the_schema(provider, run_agent, model):
    provider.respond = lambda request: Answer('```json\n{"score": 4}\n```' if "schema" in request.prompt else "Four.")
    result = await run_agent(model, output_content_type=Verdict)
    assert (result.status, list(provider.requests[0].fields), len(provider.requests)) == ("completed", ["score"], 2)
    assert json.loads((await stories.read_transcript(result.episode))[-1].text) == {"score": 4}


@pytest.mark.parametrize(
    ("model", "usage", "settings"),
    [
        ("user openai", USAGE | {"cost": 0.25}, "[limits]\ncost_usd = 0.3"),
        ("user openai", USAGE | {"total_tokens": 1_650}, "[limits]\ntokens = 3000"),
        ("user openai", None, "[limits]\ntokens = 60"),
        ("user openai gpt-4o", USAGE, "[limits]\ncost_usd = 0.001"),
        ("user anthropic", USAGE | {"cache_read_input_tokens": 2_000}, "[limits]\ntokens = 3000"),
        (
            "user openai",
            USAGE,
            '[limits]\ncost_usd = 0.2\n[models.m]\nmodel = "openai/mock"\n'
            "input_usd_per_million = 1000\noutput_usd_per_million = 1000",
        ),
    ],
)
async def test_budget_applies_to_a_user_client(provider, run_agent, model, usage, settings):
    provider.respond = lambda request: Answer("Go on.", usage=usage)
    result = await run_agent(model, settings, turns=20)
    assert (result.status, len(provider.requests)) == ("suspended", 2)


async def test_cost_limit_is_rejected_for_an_unpriced_user_client(provider, run_agent):
    with pytest.raises(BadInput, match="price of mock is not known"):
        await run_agent("user openai", "[limits]\ncost_usd = 1", turns=20)
    assert len(provider.requests) == 1
    assert (await run_agent("user ollama", "[limits]\ncost_usd = 1", turns=2)).status == "completed"


async def test_calls_of_a_client_inside_a_tool_are_charged_to_the_tool(provider, run_agent, build_user_client):
    client = build_user_client("openai")

    async def consult() -> str:
        """Ask an expert."""
        return (await client.create([UserMessage(content="Advise", source="user")])).content

    provider.respond = lambda request: Answer(
        "Go.", tool_call=request.body.get("tools") and ("consult", {}), usage=USAGE | {"cost": 0.25}
    )
    result = await run_agent("user openai", "[limits]\ncost_usd = 0.9", turns=20, tools=[consult])
    assert (result.status, result.model_calls, len(provider.requests), result.usage.cost_usd) == ("suspended", 4, 4, 1)


async def test_invalid_structured_output_of_a_user_client_is_retried_and_fully_charged(provider, run_agent):
    usage = {"prompt_tokens": 100, "completion_tokens": 4_550}
    provider.respond = lambda request: Answer(
        '{"score": %s}' % ("4" if provider.requests[1:] else '"high"'), usage=usage
    )
    result = await run_agent("user openai", "[roles.team]\nbackoff_s = 0", output_content_type=Verdict)
    assert (result.status, result.usage.output_tokens, list(provider.requests[0].fields)) == (
        "completed",
        9_100,
        ["score"],
    )


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("<think>Hm.</think>\nGo.", "Go."),
        ("Hm.</think>Go.", "Go."),
        ("Use <think> and </think>.", "Use <think> and </think>."),
        ("<think>Hm.</think>", "Plan a trip"),
    ],
)
async def test_inline_reasoning_is_stripped_from_messages(provider, run_agent, text, expected):
    provider.respond = lambda request: Answer(text)
    assert (await stories.read_transcript((await run_agent("openai/mock")).episode))[-1].text == expected


@pytest.mark.parametrize("model", ADAPTER_MODELS)
async def test_extra_create_args_are_translated(provider, model):
    class ConfiguredAgent(BaseChatAgent):
        produced_message_types = (TextMessage,)

        def __init__(self, client):
            super().__init__("configured", "Passes settings.")
            self.client = client

        async def on_messages(self, messages, cancellation_token):
            arguments = {"timeout": 30, "max_completion_tokens": 77, "extra_body": {"top_k": 5}}
            result = await self.client.create([UserMessage(content="Hi", source="user")], extra_create_args=arguments)
            return Response(chat_message=TextMessage(content=result.content, source=self.name))

        async def on_reset(self, cancellation_token):
            pass

    stories.write_config(RESPONSES_TABLE)
    assert (await aio.run_team(lambda client: ConfiguredAgent(client), "Talk", model=model)).status == "completed"
    (request,) = provider.requests
    fields = request.body | request.body.get("options", {})
    assert (request.max_tokens, fields["top_k"]) == (77, 5)
    assert not {"timeout", "extra_body", "max_completion_tokens"} & fields.keys()
