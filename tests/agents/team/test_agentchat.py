import asyncio
import json
import os

import pytest
from autogen_agentchat.agents import AssistantAgent, BaseChatAgent
from autogen_agentchat.base import Response
from autogen_agentchat.conditions import MaxMessageTermination, TextMentionTermination
from autogen_agentchat.messages import TextMessage
from autogen_agentchat.teams import RoundRobinGroupChat, SelectorGroupChat, Swarm
from autogen_core.models import UserMessage
from autogen_core.tools import FunctionTool
from autogen_ext.models.openai import OpenAIChatCompletionClient

from fabula import BadInput, aio, do, tool
from fabula.agents.story.roles import STORY_ROLES
from fabula.agents.team.recording_client import MODEL_INFO
from support import stories
from support.provider import Answer, Error
from support.servers import wait_until_async
from support.stories import MOCK, read_transcript

KEY = "sk-own-0123456789abcdef"
_open_clients = []


def build_user_client(model="own"):
    url = os.environ["OPENAI_BASE_URL"]
    client = OpenAIChatCompletionClient(model=model, base_url=url, api_key=KEY, model_info=MODEL_INFO, max_retries=0)
    _open_clients.append(client)
    return client


@pytest.fixture(autouse=True)
async def close_user_clients():
    """Close the user-supplied clients. Otherwise garbage collection would close them on a later test's event loop."""
    yield
    while _open_clients:
        await _open_clients.pop().close()


@pytest.fixture
def bookings():
    return []


@pytest.fixture
def team(provider, bookings):
    """A plain AutoGen team, as in AutoGen's documentation."""

    @tool("pure")
    def book(city: str) -> str:
        """Book a room."""
        bookings.append(city)
        return f"Booking {len(bookings)} in {city}"

    def respond(request):
        if request.body.get("tools") and request.body["messages"][-1]["role"] != "tool":
            return Answer(tool_call=("book", {"city": "Kyoto"}))

    provider.respond, client = respond, build_user_client()
    planner = AssistantAgent("planner", client, tools=[book], reflect_on_tool_use=True)
    reviewer = AssistantAgent("reviewer", client, system_message="Review the plan.", model_client_stream=True)
    termination = MaxMessageTermination(5) | TextMentionTermination("APPROVE")
    return RoundRobinGroupChat([planner, reviewer], termination_condition=termination)


async def test_recorded_team_matches_a_native_run_and_replays_without_the_provider(provider, team, bookings):
    result = await aio.run_team(team, "Plan a trip")
    assert (result.status, result.turns, result.model_calls, bookings) == ("completed", 4, 6, ["Kyoto"] * 2)
    assert "Maximum number of messages 5" in result.ending
    transcript = await read_transcript(result.episode)
    assert [entry.speaker for entry in transcript] == ["User", "planner", "reviewer", "planner", "reviewer"]
    recorded_roles = [[message["role"] for message in request.body["messages"]] for request in provider.requests]
    provider.requests.clear()
    await team.run(task="Plan a trip")  # the original team is unmodified and still runs standalone
    assert [
        [message["role"] for message in request.body["messages"]] for request in provider.requests
    ] == recorded_roles
    await team.reset()
    provider.close()
    bookings.clear()
    verification = await aio.verify(result.episode, allow=[team])
    assert (verification.divergence, bookings) == (None, [])


async def test_team_fork_at_any_turn_makes_no_calls(team, bookings):
    parent = (await aio.run_team(team, "Plan a trip")).episode
    for at in range(5):
        fork = await aio.fork(parent, at=at, allow=[team])
        assert (fork.model_calls, await read_transcript(fork.episode)) == (0, await read_transcript(parent))
    assert len(bookings) == 2


@pytest.mark.parametrize(
    "edit", [do.Edit({"text": "Go to Nara."}, event="2.team.2"), do.Force(event="2.team.call1", text="Go to Nara.")]
)
async def test_team_is_forked_with_one_answer_edited(provider, team, bookings, edit):
    parent = (await aio.run_team(team, "Plan a trip")).episode
    provider.requests.clear()
    fork = await aio.fork(parent, edit, allow=[team])
    transcript = await read_transcript(fork.episode)
    assert (transcript[:2], transcript[2].text) == ((await read_transcript(parent))[:2], "Go to Nara.")
    assert (fork.model_calls, len(bookings)) == (3, 2), "the tool is not executed again, although its call has a new id"
    assert {"role": "assistant", "content": "Go to Nara."}.items() <= provider.requests[-1].body["messages"][3].items()
    assert (await aio.verify(fork.episode, allow=[team])).divergence is None


async def test_fork_can_terminate_the_team_force_a_tool_result_or_replace_the_task(provider, team, bookings):
    parent = (await aio.run_team(team, "Plan a trip")).episode
    ended = await aio.fork(parent, do.Edit({"text": "APPROVE"}, event="2.team.2"), allow=[team])
    assert (ended.turns, ended.model_calls) == (2, 0)
    provider.requests.clear()
    await aio.fork(parent, do.Force(event="3.team.call2", text="Sold out"), allow=[team])
    assert ("Sold out" in provider.requests[0].prompt, len(bookings)) == (True, 2)
    fork = await aio.fork(parent, say="Plan a feast", allow=[team])
    assert (await read_transcript(fork.episode))[0].text == "Plan a feast"


async def test_fork_swaps_team_model_and_prompt_and_effect_is_measured(provider, team):
    parent = (await aio.run_team(team, "Plan a trip")).episode
    provider.requests.clear()
    fork = await aio.fork(parent, do.Prompt("team", "Be terse."), at=3, model="openai/other", allow=[team])
    assert (fork.status, [request.body["model"] for request in provider.requests]) == ("completed", ["other"] * 3)
    assert all("Be terse." in request.prompt for request in provider.requests)
    approval = do.Force(event="2.team.call1", text="APPROVE")
    effect = await aio.effect(parent, approval, on="turns", allow=[team])
    assert (effect.effect, effect.significant) == (-2, True)


async def test_cancelled_or_failed_team_resumes_without_repeating_tool_calls(provider, team, bookings, caplog):
    stories.write_config("[limits]\ncalls = 1")
    assert (await aio.run_team(team, "Plan a trip")).status == "suspended"
    stories.write_config()
    respond, provider.respond = provider.respond, lambda request: Error(400, request.headers["authorization"])
    assert (await aio.resume("last", allow=[team])).status == "failed"
    provider.respond, provider.delay_s = respond, lambda request: 600 * ("Review" in request.prompt)
    resume_task = asyncio.create_task(aio.resume("last", allow=[team]))
    await wait_until_async(lambda: "Review" in provider.requests[-1].prompt)
    resume_task.cancel()
    await asyncio.wait([resume_task])
    provider.delay_s = lambda request: 0
    assert ((await aio.resume("last", allow=[team])).status, len(bookings)) == ("completed", 2)
    assert KEY.encode() not in await stories.read_export("last")
    assert (await aio.verify("last", allow=[team])).identical
    assert [record for record in caplog.records if record.levelname == "ERROR"] == []


async def test_selector_group_chat_and_swarm_are_supported(provider):
    def build_selector_team(client):
        agents = [AssistantAgent(name, client) for name in ("first", "second", "third")]
        return SelectorGroupChat(
            agents, client, termination_condition=MaxMessageTermination(4), allow_repeated_speaker=True
        )

    def build_swarm(client):
        agents = [AssistantAgent("first", client, handoffs=["second"]), AssistantAgent("second", client)]
        return Swarm(agents, termination_condition=MaxMessageTermination(3))

    def respond(request):
        if request.body.get("tools"):
            return Answer(tool_call=("transfer_to_second", {}))
        return "select the next role" in request.prompt and Answer("third")

    provider.respond = respond
    for factory, speakers in ((build_selector_team, ["third"] * 3), (build_swarm, ["first", "second"])):
        result = await aio.run_team(factory, "Talk", model=MOCK)
        assert [entry.speaker for entry in await read_transcript(result.episode)][1:] == speakers
        assert (await aio.fork(result.episode, at=2, allow=[factory])).model_calls == 0


async def test_team_without_termination_condition_stops_at_the_turn_limit_offline():
    result = await aio.run_team(lambda client: RoundRobinGroupChat([AssistantAgent("solo", client)]), "Talk", turns=3)
    assert (result.turns, result.ending, result.stand_in) == (3, "the limit of 3 turns", True)


async def test_custom_agent_client_and_tool_calls_are_recorded(provider):
    rolls = []

    def roll(sides: int) -> int:
        rolls.append(sides)
        return 4

    class Gambler(BaseChatAgent):
        produced_message_types = (TextMessage,)

        def __init__(self):
            super().__init__("gambler", "Rolls dice.")
            self.client, self.tools = build_user_client(), {"roll": FunctionTool(roll, "Roll a die.")}

        async def on_messages(self, messages, cancellation_token):
            roll_result = await self.tools["roll"].run_json({"sides": 6}, cancellation_token) + 1
            answer = await self.client.create([UserMessage(content=f"Narrate luck {roll_result}", source="user")])
            return Response(chat_message=TextMessage(content=answer.content, source=self.name))

        async def on_reset(self, cancellation_token):
            pass

    result = await stories.run(turns=2, use={"narrator": Gambler})
    assert (result.reason, rolls) == ("", [6, 6])
    assert sum("Narrate luck 5" in request.prompt for request in provider.requests) == 2
    assert (await aio.verify(result.episode, allow=[Gambler])).identical
    assert rolls == [6, 6]


@pytest.mark.parametrize("role", STORY_ROLES)
async def test_agent_can_implement_any_story_role(role):
    def build_agent(client):
        return AssistantAgent("mine", client)

    # The offline model rarely requests an artifact, so that role needs more turns.
    result = await aio.run(turns=14 if role == "artifact" else 5, use={role: build_agent})
    assert (result.status, result.fallbacks) == ("completed", 0)
    purposes = {event.body.purpose for event in await stories.read_events(result.episode, "call") if event.role == role}
    assert purposes == {"mine"}
    assert (await aio.verify(result.episode, allow=[build_agent])).identical


@pytest.mark.parametrize("role", ["narrator", "user", "memory", "planning"])
async def test_plain_text_answers_are_accepted_for_free_text_roles(provider, role):
    provider.respond = lambda request: not request.schema and Answer("<think>Hm.</think>The tide is out. TERMINATE")
    result = await stories.run(use={role: AssistantAgent("poet", build_user_client())})
    assert (result.status, result.fallbacks, result.stand_in) == ("completed", 0, False)
    assert any("The tide is out." in request.prompt for request in provider.requests if request.schema)
    assert not any(
        "TERMINATE" in request.prompt or "Hm." in request.prompt for request in provider.requests if request.schema
    )


async def test_team_can_judge_and_plain_text_is_never_converted_to_scores(provider):
    parent = await stories.run(turns=1)
    scores_json = json.dumps(provider.get_requests("judge")[0].build_default_answer(empathy=5))
    agents = [
        AssistantAgent("scorer", build_user_client("scorer")),
        AssistantAgent("checker", build_user_client("checker")),
    ]
    panel = RoundRobinGroupChat(agents, max_turns=2)
    assert (await aio.fork(parent.episode, use={"judge": panel})).scores is None
    provider.respond = lambda request: Answer(scores_json if request.body["model"] == "scorer" else "APPROVE")
    fork = await aio.fork(parent.episode, do.Resample(role="judge"), use={"judge": panel}, at=1)
    assert (fork.scores.dimensions["empathy"], fork.scores.judge, fork.model_calls) == (5, f"agentchat:{panel.name}", 2)


async def test_non_agent_object_is_rejected():
    with pytest.raises(BadInput, match="cannot fill a role"):
        await aio.run(use={"narrator": "os:sep"})
    with pytest.raises(BadInput, match="the factory returned a str"):
        await aio.run(use={"memory": lambda: "no agent"})
    assert await aio.ls() == []


async def test_effect_forecast_counts_tool_calls_that_would_execute(team):
    parent = (await aio.run_team(team, "Plan a trip")).episode
    assert (
        await aio.effect(parent, say="One day", on="turns", pairs=5, allow=[team], dry_run=True)
    ).forecast.tool_calls == 20
