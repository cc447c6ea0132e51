"""Effects on users' teams whose true values are known, and the refusals where a value would be wrong."""

import importlib
import itertools
import sys
from pathlib import Path

import pytest
from autogen_agentchat.agents import AssistantAgent, UserProxyAgent
from autogen_agentchat.teams import RoundRobinGroupChat
from autogen_agentchat.tools import AgentTool
from autogen_ext.models.openai import OpenAIChatCompletionClient
from autogen_ext.models.replay import ReplayChatCompletionClient

from fabula import BadInput, aio, do, testing, tool
from fabula.agents.team.recording_client import MODEL_INFO
from support import stories
from support.provider import Answer
from support.stories import MOCK

PAIRS = 8
TOOL_ARGUMENTS = {"create_order": {"item": "lamp"}, "refund": {"order": 1}, "expert": {"task": "Advise"}}
BOT = """
from autogen_agentchat.agents import AssistantAgent

from bot_tools import get_price


def team(client):
    return AssistantAgent("clerk", client, tools=[get_price], reflect_on_tool_use=True, system_message="{prompt}")
"""
BOT_TOOLS = '''
import fabula


@fabula.tool("pure")
def get_price() -> str:
    """Return the price."""
    return {result}
'''


@pytest.fixture(autouse=True)
def respond_with_tools(provider):
    """The model calls the first tool that it is offered. Otherwise it repeats its system prompt and any tool result."""

    def respond(request):
        last = request.messages[-1]
        if (tools := request.body.get("tools")) and last["role"] != "tool":
            name = tools[0]["function"]["name"]
            return Answer(tool_call=(name, TOOL_ARGUMENTS.get(name, {})))
        return Answer(f"{request.messages[0]['content']} {last['content'] if last['role'] == 'tool' else ''}")

    provider.respond = respond


def says(text):
    return lambda trial: text in trial.transcript[-1].text


def assert_effect(effect, expected):
    assert (effect.effect, effect.failed_samples) == (expected, 0)
    assert -1 <= effect.low <= expected <= effect.high <= 1
    assert effect.significant == bool(expected)


def build_shop_factory(has_bug=False, order_ids=None):
    def build_shop(client):
        orders = {}

        def create_order(item: str) -> str:
            """Create an order."""
            orders[order := next(order_ids) if order_ids else len(orders) + 1] = item
            return f"created order {order}"

        def refund(order: int) -> str:
            """Refund an order."""
            return f"refunded {orders.pop(order)}" if order in orders and not has_bug else "no such order"

        agents = [
            AssistantAgent("seller", client, tools=[create_order]),
            AssistantAgent("desk", client, tools=[refund]),
        ]
        return RoundRobinGroupChat(agents, max_turns=2)

    return build_shop


async def record(team, **options):
    result = await aio.run_team(team, "Buy and return a lamp", model=MOCK, **options)
    assert result.status == "completed", result.reason
    return result.episode


async def test_fork_after_a_stateful_call_has_its_state():
    parent = await record(shop := build_shop_factory())
    fork = await aio.fork(parent, at=2, tools={"*": "stateful"}, allow=[shop])
    assert ((await stories.read_transcript(fork.episode))[-1].text, fork.warnings) == ("refunded lamp", [])
    nested_fork = await aio.fork(fork.episode, at=2, allow=[shop])  # it inherits the kinds
    assert (await stories.read_transcript(nested_fork.episode))[-1].text == "refunded lamp"


async def test_harmless_rewording_has_no_effect():
    parent = await record(shop := build_shop_factory(), tools={"*": "stateful"})
    effect = await aio.effect(
        parent, say="Please buy and return a lamp", on=says("refunded"), pairs=PAIRS, allow=[shop]
    )
    assert_effect(effect, 0)
    assert (effect.control_mean, effect.treated_mean) == (1, 1)


@pytest.mark.parametrize("at", [None, 2])
async def test_fix_to_a_stateful_tool_has_its_effect(at):
    parent = await record(broken := build_shop_factory(has_bug=True), tools={"*": "stateful"})
    use = {"team": build_shop_factory()}
    assert_effect(await aio.effect(parent, use=use, at=at, on=says("refunded"), pairs=PAIRS, allow=[broken]), 1)


async def test_fix_to_a_pure_closure_is_not_answered_from_the_old_result():
    def build_factory(prices):
        @tool("pure")
        def get_price() -> int:
            """Return the price."""
            return prices["lamp"]

        return lambda client: AssistantAgent("clerk", client, tools=[get_price])

    parent = await record(old := build_factory({"lamp": 5}))
    use = {"team": build_factory({"lamp": 7})}
    assert_effect(await aio.effect(parent, use=use, on=says("7"), pairs=PAIRS, allow=[old]), 1)


@pytest.mark.parametrize("role", ["team", "expert"])
async def test_swapping_the_agent_inside_a_tool_has_its_effect(role):
    def build_expert_factory(advice):
        return lambda client: AssistantAgent("expert", client, system_message=advice)

    def build_lead_factory(advice):
        return lambda client: AssistantAgent("lead", client, tools=[AgentTool(build_expert_factory(advice)(client))])

    parent = await record(old := build_lead_factory("Go south."))
    use = {role: (build_lead_factory if role == "team" else build_expert_factory)("Go north.")}
    assert_effect(await aio.effect(parent, use=use, on=says("north"), pairs=PAIRS, allow=[old]), 1)


async def test_swapping_a_client_that_the_user_wrote_has_its_effect():
    def build_factory(text):
        return lambda: AssistantAgent("clerk", ReplayChatCompletionClient([text]))

    parent = (await aio.run_team(old := build_factory("No."), "Refund?")).episode
    use = {"team": build_factory("Yes.")}
    assert_effect(await aio.effect(parent, use=use, on=says("Yes"), pairs=PAIRS, allow=[old]), 1)


@pytest.fixture
def write_bot(monkeypatch, tmp_path):
    """Return a function that writes and imports `bot`, as a new process would after an edit."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def write(prompt="Be curt.", result='"5 coins"'):
        Path(tmp_path, "bot.py").write_text(BOT.format(prompt=prompt))
        Path(tmp_path, "bot_tools.py").write_text(BOT_TOOLS.format(result=result))
        unload()
        importlib.invalidate_caches()
        return importlib.import_module("bot").team

    def unload():
        for name in ("bot", "bot_tools"):
            sys.modules.pop(name, None)

    yield write
    unload()


@pytest.mark.parametrize(
    ("edit", "text", "difference"),
    [
        ({"prompt": "Be kind."}, "kind", "'Be curt.' in the log and 'Be kind.' now"),
        ({"result": '"7 coins"'}, "7", "7 c"),
    ],
)
async def test_edited_code_is_refused_as_the_control_until_the_old_code_is_given(
    provider, write_bot, edit, text, difference
):
    parent = await record(old := write_bot())
    new, request_count = write_bot(**edit), len(provider.requests)
    with pytest.raises(BadInput, match="cannot be the control") as refusal:
        await aio.effect(parent, use={"team": new}, on=says(text), allow=[new])
    assert (difference in str(refusal.value), "control" in refusal.value.parameters) == (True, True)
    assert (len(provider.requests), len(await aio.forks(parent))) == (request_count, 1)
    assert_effect(await aio.effect(parent, use={"team": new}, control={"team": old}, on=says(text), pairs=PAIRS), 1)


async def test_control_check_covers_what_a_fork_inherited(write_bot):
    parent = await record(old := write_bot())
    fork = await aio.fork(parent, do.Edit({"text": "Free."}, event="1.team.2"), allow=[old])
    with pytest.raises(BadInput, match="cannot be the control"):
        await aio.effect(fork.episode, say="Again", on=says("5"), allow=[write_bot(prompt="Be kind.")])


async def test_fork_runs_an_edited_tool_and_reuses_an_unchanged_one(write_bot):
    parent = await record(write_bot())
    for result, source in (('"5 coins"', "reused"), ('"7 coins"', "sent")):
        fork = await aio.fork(parent, at=0, allow=[write_bot(result=result)])
        report = await aio.show(fork.episode)
        assert (report.calls[1].source, result.strip('"') in report.transcript[-1].text) == (source, True)


async def test_assert_replays_fails_once_a_tool_raises(write_bot):
    parent = await record(old := write_bot())
    assert (await aio.verify(parent, allow=[old], check_tools=True)).checked_tool_calls == 1
    broken = write_bot(result="1 / 0")
    assert (await aio.verify(parent, allow=[broken])).identical, "a plain replay runs no tool"
    with pytest.raises(AssertionError, match="get_price now raises 'division by zero'"):
        testing.assert_replays(parent, broken)


async def test_state_that_rebuilds_differently_is_reported_by_a_fork_and_refused_by_an_effect(provider):
    parent = await record(shop := build_shop_factory(order_ids=itertools.count(1)), tools={"*": "stateful"})
    (warning,) = (await aio.fork(parent, at=2, allow=[shop])).warnings
    assert "create_order now returns 'created order" in warning
    request_count = len(provider.requests)
    with pytest.raises(BadInput, match="cannot be restored to the cut"):
        await aio.effect(parent, do.Prompt("desk", "Be brief."), on=says("refunded"), allow=[shop])
    assert len(provider.requests) == request_count


async def test_agent_that_shares_tool_state_cannot_be_replaced_by_one_with_its_own():
    parent = await record(shop := build_shop_factory(), tools={"*": "stateful"})
    with pytest.raises(BadInput, match="share state with the stateful tool create_order"):
        await aio.fork(parent, use={"desk": lambda client: shop(client)._participants[1]}, allow=[shop])


async def test_changing_one_model_keeps_every_agents_settings(provider):
    def build_client(name, **settings):
        return OpenAIChatCompletionClient(model=name, api_key="none", model_info=MODEL_INFO, **settings)

    clients = [build_client("first", temperature=0, seed=3), build_client("second", temperature=0.5)]
    team = RoundRobinGroupChat(
        [AssistantAgent(*item) for item in zip(("Writer", "editor"), clients, strict=True)], max_turns=2
    )
    parent = (await aio.run_team(team, "Write")).episode
    provider.respond = lambda request: None
    cases = [
        ({"use": {"writer": "openai/new"}}, [("new", 0, 3), ("second", 0.5, None)]),
        ({"model": "openai/all"}, [("all", 0, 3), ("all", 0.5, None)]),
        ({"do": do.Setting({"editor.temperature": "0.9"})}, [("second", 0.9, None)]),
    ]
    for options, expected in cases:
        provider.requests.clear()
        await aio.fork(parent, allow=[team], **options)
        bodies = [request.body for request in provider.requests]
        assert [(body["model"], body["temperature"], body.get("seed")) for body in bodies] == expected
    with pytest.raises(BadInput, match="unknown role 'writter'; did you mean 'writer'"):
        await aio.fork(parent, use={"writter": "off"}, allow=[team])
    for client in clients:
        await client.close()


async def test_rewording_is_not_measured_as_the_difference_between_a_person_and_the_stand_in(provider):
    def team(client):
        return RoundRobinGroupChat([AssistantAgent("clerk", client), UserProxyAgent("customer")], max_turns=20)

    provider.respond = lambda request: request.answer(is_finished=False) if request.schema else Answer("And then?")
    parent = (await aio.run_team(team, "Help", model=MOCK)).episode
    await aio.resume(parent, leave=True, allow=[team])
    effect = await aio.effect(parent, say="Help me", on="turns", pairs=2, allow=[team])
    assert (effect.effect, effect.user_stand_in) == (0, True)
