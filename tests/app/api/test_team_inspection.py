"""Tool calls and a team's agents in `show`, `state`, `why`, `tail` and `diff`, and in the text that they print."""

import asyncio
import json
import os
import threading

import pytest
from autogen_agentchat.agents import AssistantAgent, UserProxyAgent
from autogen_agentchat.conditions import MaxMessageTermination
from autogen_agentchat.teams import DiGraphBuilder, GraphFlow, RoundRobinGroupChat, SelectorGroupChat
from autogen_ext.models.openai import OpenAIChatCompletionClient
from msgspec.structs import replace

import fabula
from fabula import BadInput, aio, do
from fabula.agents.team.recording_client import MODEL_INFO
from fabula.agents.tools.records import ToolRequest, list_tool_requests
from fabula.cli import diff_view, log_reading, views
from support import order_team
from support.order_team import MARKUP, build_team
from support.provider import Answer
from support.servers import wait_until_async
from support.stored import extract_log
from support.stories import MOCK

FORK_OPTIONS = {"allow": [build_team], "tools": {"look_up": "stateful"}}


@pytest.fixture
def episode(provider):
    provider.respond = order_team.respond
    return fabula.run_team(build_team, "Refund order 17", model=MOCK).episode


def list_events(episode, **filters):
    return [event for _, event in fabula.tail(episode, **filters)]


def read_lines(capsys):
    return [line.strip() for line in capsys.readouterr().out.splitlines() if line.strip()]


def test_show_reports_tool_calls_and_usage_by_agent(episode, capsys):
    report = fabula.show(episode)
    assert [(call.role, call.name, call.arguments, call.result, call.is_error) for call in report.tool_calls] == [
        ("clerk", "look_up", {"order": 17}, f"Order 17: {MARKUP}", False),
        ("clerk", "refund", {"order": 17}, "order 17 is locked", True),
        ("clerk", "notify", {"text": "Sorry"}, "sent", False),
    ]
    assert {role: totals.usage.calls for role, totals in report.usage_by_role.items()} == {"clerk": 4, "reviewer": 1}
    assert report.models == dict.fromkeys(["clerk", "reviewer", "team"], MOCK)
    rows = {row.model: (row.role, row.status) for row in report.calls}
    assert (rows["tool/refund"], rows["read/memory"]) == (("clerk", "error"), ("reviewer", "ok"))
    assert fabula.show(episode, turn=2).tool_calls == []

    views.print_report(replace(report, warnings=["look_up was not rebuilt"]))
    lines = read_lines(capsys)
    assert lines[1:7] == [
        "[0] > Refund order 17",
        f"clerk calls look_up(order=17) → Order 17: {MARKUP}",
        "clerk calls refund(order=17) → [error] order 17 is locked",
        'clerk calls notify(text="Sorry") → sent',
        "clerk: Not refunded",
        "Reviewer: Approved",
    ]
    assert "Warning: look_up was not rebuilt" in lines

    record = fabula.call(episode, "1.team.call1")
    assert (record.role, record.tool_requests) == ("clerk", [ToolRequest("look_up", {"order": 17})])
    views.print_call(record)
    assert read_lines(capsys)[-2:] == ["--- answer (ok) ---", "requests look_up(order=17)"]

    state = fabula.state(episode, "REVIEWER")
    assert ([entry.text for entry in state.messages], state.system) == (["Approved"], "Review it.")
    assert [message["content"] for message in state.context] == ["Refund order 17", "Not refunded"]
    assert fabula.state(episode, "reviewer", turn=1).messages == []
    with pytest.raises(BadInput, match="did you mean 'reviewer'"):
        fabula.state(episode, "reviwer")


def test_tail_selects_agents_and_types_tool_calls(episode, capsys):
    events = list_events(episode, roles=["Reviewer"])
    assert [(event.id, event.role) for event in events] == [
        ("2.team.call1", "reviewer"),
        ("2.team.call2", "reviewer"),
        ("2.team.2", "reviewer"),
    ]
    assert list_events(episode, roles=["team"]) == [event for event in list_events(episode) if ".team." in event.id]
    tool_events = list_events(episode, types=["tool_call"])
    assert [event.tool_call for event in tool_events] == fabula.show(episode).tool_calls
    assert all(isinstance(event, fabula.Event) and event.type == "call" for event in tool_events)
    assert [event.tool_call.name for event in list_events(episode, roles=["clerk"], failures=True)] == ["refund"]
    with pytest.raises(BadInput, match="did you mean 'reviewer'"):
        list_events(episode, roles=["reviwer"])

    log_reading.tail_events(episode, roles=["clerk"])
    text = capsys.readouterr().out
    assert "[clerk] clerk.look_up is about to run, and will not run twice" in text
    assert "refund(order=17) → [error] order 17 is locked" in text
    log_reading.tail_events(episode, failures=True, json=True)
    (line,) = map(json.loads, read_lines(capsys))
    assert (line["role"], line["body"]["target"], line["tool_call"]["is_error"]) == ("clerk", "tool/refund", True)


async def test_tail_accepts_an_agent_that_has_not_acted_yet(provider, caplog):
    async def collect_ids(events):
        return [event.id async for _, event in events]

    may_respond = threading.Event()
    provider.respond = lambda request: may_respond.wait(30) and order_team.respond(request)
    all_episodes = aio.tail(roles=["Reviewer"], types=["spoke"])
    first_event = asyncio.create_task(anext(all_episodes))
    run = asyncio.create_task(aio.run_team(build_team, "Refund order 17", model=MOCK))
    await wait_until_async(lambda: provider.requests)
    tails = [aio.tail("last", roles=[role, "bus"], types=["task", "spoke"]) for role in ("reviewer", "reviwer")]
    assert [(await anext(events))[1].type for events in tails] == ["task", "task"]
    may_respond.set()
    assert [await collect_ids(events) for events in tails] == [["2.team.2"], []]
    assert "no agent named reviwer has acted" in caplog.text
    source, event = await first_event
    assert (source, event.role) == ((await run).episode, "reviewer")
    await all_episodes.aclose()


def test_diff_reports_tool_calls_that_differ_under_equal_transcripts(episode, capsys):
    fork = fabula.fork(episode, do.Force(event="1.team.call2", text="No such order"), **FORK_OPTIONS).episode
    diff = fabula.diff(fork, allow=[build_team])
    assert (diff.identical, diff.transcript, diff.first_divergence.event) == (False, [], "1.team.call2")
    assert [(pair.a.name, pair.b.result, pair.b.is_stub) for pair in diff.tool_calls] == [
        ("look_up", "No such order", False),
        ("notify", "queued", True),
    ]
    assert all(difference.path.endswith(".text") for difference in diff.state["team"])
    diff_view.print_diff(diff)
    text = capsys.readouterr().out
    assert "in the call of look_up by clerk, result is" in text
    assert 'clerk: notify(text="Sorry") → [stub] queued' in text
    assert views.format_event(list_events(fork, types=["tools_declared"])[0], None).endswith("look_up is stateful")


def test_diff_ignores_bookkeeping_and_members(provider, episode):
    provider.respond = lambda request: replace_usage(order_team.respond(request))
    other = fabula.run_team(
        build_team, "Refund order 17", model=MOCK, tools={"look_up": "pure"}, use={"reviewer": "openai/other"}
    ).episode
    diff = fabula.diff(episode, other, allow=[build_team])
    assert (diff.identical, diff.tool_calls, diff.state, diff.not_compared) == (True, [], {}, [])
    assert fabula.show(other).models["reviewer"] == "openai/other"


def replace_usage(answer):
    answer.usage = {"prompt_tokens": 7, "completion_tokens": 3}
    return answer


def test_concurrent_agents_keep_their_own_tool_calls_and_causes(provider):
    def build_graph(model_client):
        builder = DiGraphBuilder()
        agents = [
            AssistantAgent("left", model_client),
            AssistantAgent("right", model_client, tools=[order_team.refund]),
        ]
        for agent in agents:
            builder.add_node(agent)
        return GraphFlow(agents, builder.build())

    provider.respond = lambda request: Answer("Done", tool_call=request.body.get("tools") and ("refund", {"order": 1}))
    parent = fabula.run_team(build_graph, "Go", model=MOCK).episode
    report = fabula.show(parent)
    assert [entry.speaker for entry in report.transcript] == ["User", "left", "right"]
    assert list(report.entries_before.values()) == [2]

    fork = fabula.fork(parent, do.Prompt("right", "Be brief."), at=1, allow=[build_graph]).episode
    left, right = (
        [event for event in fabula.why(fork, spoke.id) if event.turn] for spoke in list_events(fork, types=["spoke"])
    )
    assert {event.role for event in left} == {"team", "left"}
    assert [event.type for event in right if event.role != "team"] == ["intervened", "call", "call", "spoke"]


async def test_selector_and_own_clients_are_attributed(provider):
    url = os.environ["OPENAI_BASE_URL"]
    names = ("large", "small")
    clients = [
        OpenAIChatCompletionClient(model=name, base_url=url, api_key="x", model_info=MODEL_INFO) for name in names
    ]
    agents = [AssistantAgent(name, clients[0]) for name in ("writer", "editor")]
    team = SelectorGroupChat(agents, clients[1], termination_condition=MaxMessageTermination(2))
    provider.respond = lambda request: Answer("writer")
    episode = (await aio.run_team(team, "Write")).episode
    assert (await aio.show(episode)).models == {"selector": "small", "writer": "large"}
    assert [event.role async for _, event in aio.tail(episode, roles=["Selector"])] == ["selector"]
    await asyncio.gather(*(client.close() for client in clients))


def test_input_of_a_person_is_no_tool_call_and_equals_its_repetition_in_a_fork(provider):
    def build_chat(model_client):
        agents = [AssistantAgent("clerk", model_client), UserProxyAgent("customer", input_func=lambda prompt: "Yes")]
        return RoundRobinGroupChat(agents, termination_condition=MaxMessageTermination(4))

    parent = fabula.run_team(build_chat, "Ask me", model=MOCK).episode
    assert fabula.show(parent).tool_calls == []
    assert list_events(parent, roles=["customer"])[-1].body.text == "Yes"
    assert fabula.diff(fabula.fork(parent, at=1, user="recorded", allow=[build_chat]).episode).identical


class Ticked(fabula.Message, frozen=True):
    count: int


class Counter(fabula.Actor):
    acts_on = sends = (Ticked,)

    async def act(self, state, message, context):
        if message.count == 2:
            return []
        await fabula.call_tool(context, order_team.look_up, order=message.count)
        return [Ticked(message.count + 1)]


def test_tool_calls_of_an_actor_are_placed_between_its_messages_of_one_turn():
    report = fabula.show(fabula.run_cast({"counter": Counter}, [Ticked(0)]).episode)
    assert [(call.role, report.entries_before[call.id]) for call in report.tool_calls] == [
        ("counter", 1),
        ("counter", 2),
    ]


def test_released_log_shows_agents_and_a_tool_that_raised():
    path = extract_log("team-tools")
    succeeded, raised = (
        '{"status":"ok","text":"Booked in Kyoto"}',
        '{"status":"ok","text":"Full","more":{"is_error":true}}',
    )
    path.write_text(path.read_text().replace(succeeded, raised, 1))
    (result,) = fabula.import_log(path)

    report = fabula.show(result.episode)
    assert [(call.role, call.result, call.is_error) for call in report.tool_calls] == [
        ("planner", "Full", True),
        ("planner", "Booked in Kyoto", False),
    ]
    usage = {role: (totals.usage.calls, totals.is_total) for role, totals in report.usage_by_role.items()}
    assert usage == {"team": (5, True), "planner": (4, False), "reviewer": (1, False)}
    assert report.calls[1].status == fabula.call(result.episode, "1.team.call2").answer.status == "error"
    assert [event.id for event in list_events(result.episode, failures=True)] == ["1.team.call2"]
    assert [event.id for event in list_events(result.episode, roles=["reviewer"])] == ["2.team.call1", "2.team.2"]


@pytest.mark.parametrize(
    ("text", "expected"), [("", {}), ('{"city": ', {"value": '{"city": '}), ("[1]", {"value": [1]})]
)
def test_tool_request_keeps_arguments_that_are_no_json_object(text, expected):
    assert list_tool_requests({"tool_calls": [{"name": "book", "arguments": text}]}) == [ToolRequest("book", expected)]
