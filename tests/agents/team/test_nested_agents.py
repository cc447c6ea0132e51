"""The calls of agents and teams that are used as tools."""

import asyncio

import pytest
from autogen_agentchat.agents import AssistantAgent
from autogen_agentchat.teams import RoundRobinGroupChat
from autogen_agentchat.tools import AgentTool, TeamTool
from autogen_ext.models.openai import OpenAIChatCompletionClient

from fabula import BadInput, aio
from fabula.agents.team.recording_client import MODEL_INFO
from support import stories
from support.provider import Answer, Error
from support.servers import wait_until_async
from support.stories import MOCK

KEY = "own-key-0123456789"
INNER_TURNS = 4


def build_with_agent_tool(client):
    expert = AssistantAgent("expert", client, system_message="You are the expert.")
    return AssistantAgent("lead", client, tools=[AgentTool(expert, return_value_as_last_message=True)])


def build_with_team_tool(client):
    agents = [AssistantAgent(name, client, system_message="You are the expert.") for name in ("first", "second")]
    team = RoundRobinGroupChat(agents, max_turns=INNER_TURNS)
    return AssistantAgent(
        "lead", client, tools=[TeamTool(team, "expert", "Advises.", return_value_as_last_message=True)]
    )


BOTH_TOOLS = pytest.mark.parametrize("build_agent", [build_with_agent_tool, build_with_team_tool])


def set_expert_answer(provider, answer):
    call = Answer(tool_call=("expert", {"task": "Advise"}))
    provider.respond = lambda request: answer if "You are the expert." in request.prompt else call


@pytest.mark.parametrize(
    ("build_agent", "call_count"), [(build_with_agent_tool, 2), (build_with_team_tool, 1 + INNER_TURNS)]
)
async def test_nested_calls_are_recorded_and_replayed(provider, build_agent, call_count):
    set_expert_answer(provider, Answer("Go north."))
    result = await aio.run_team(build_agent, "Plan", model=MOCK)
    assert (result.status, result.model_calls, len(provider.requests)) == ("completed", call_count, call_count)
    assert (await stories.read_transcript(result.episode))[-1].text == "Go north."
    assert (await aio.verify(result.episode, allow=[build_agent])).divergence is None
    assert (await aio.fork(result.episode, at=0, allow=[build_agent])).model_calls == 0


@BOTH_TOOLS
@pytest.mark.parametrize(
    ("answer", "status"), [(Answer("The dose is", stop="max_tokens"), "truncated"), (Answer(refusal="No."), "refused")]
)
async def test_failed_nested_response_fails_the_episode_and_is_resumable(provider, caplog, build_agent, answer, status):
    set_expert_answer(provider, answer)
    result = await aio.run_team(build_agent, "Plan", model=MOCK)
    assert (result.status, status in result.reason, len(provider.requests)) == ("failed", True, 4)
    set_expert_answer(provider, Answer("Go north."))
    assert (await aio.resume("last", allow=[build_agent])).status == "completed"
    assert (await stories.read_transcript("last"))[-1].text == "Go north."
    assert (await aio.verify("last", allow=[build_agent])).divergence is None
    assert [record for record in caplog.records if record.levelname == "ERROR"] == []


@pytest.mark.parametrize("limit", ["calls = 3", "tokens = 360"])
async def test_budget_suspends_inside_a_team_tool_and_resume_repeats_no_call(provider, limit):
    set_expert_answer(provider, Answer("Go north."))
    stories.write_config(f"[limits]\n{limit}")
    assert (await aio.run_team(build_with_team_tool, "Plan", model=MOCK)).status == "suspended"
    assert len(provider.requests) == 3
    stories.write_config()
    assert (await aio.resume("last", allow=[build_with_team_tool])).status == "completed"
    assert len(provider.requests) == 1 + INNER_TURNS


@BOTH_TOOLS
async def test_nested_user_client_error_suspends_and_its_api_key_is_redacted(provider, build_agent):
    set_expert_answer(provider, Error(401, f"bad Bearer {KEY}"))
    client = OpenAIChatCompletionClient(model="own", base_url=f"{provider.url}/v1", api_key=KEY, model_info=MODEL_INFO)
    with pytest.raises(BadInput, match=r"bad Bearer \[hidden\]"):
        await aio.run_team(build_agent(client), "Plan")
    await client.close()
    assert KEY.encode() not in await stories.read_export("last")


@BOTH_TOOLS
async def test_cancelling_an_episode_closes_its_nested_request(provider, build_agent):
    set_expert_answer(provider, Answer("Go north."))
    provider.delay_s = lambda request: 600 * ("You are the expert." in request.prompt)
    run_task = asyncio.create_task(aio.run_team(build_agent, "Plan", model=MOCK))
    await wait_until_async(lambda: len(provider.requests) == 2)
    run_task.cancel()
    await asyncio.wait([run_task])
    await wait_until_async(lambda: provider.requests[1].abandoned)
    provider.delay_s = lambda request: 0
    assert (await aio.resume("last", allow=[build_agent])).status == "completed"
    assert (await aio.verify("last", allow=[build_agent])).divergence is None
