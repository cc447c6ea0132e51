"""State and side effects that a tool reaches through other objects and functions."""

import asyncio
import functools
from collections import Counter
from typing import ClassVar

import pytest
from autogen_agentchat.agents import AssistantAgent, BaseChatAgent
from autogen_agentchat.base import Response
from autogen_agentchat.messages import TextMessage
from autogen_agentchat.teams import RoundRobinGroupChat
from autogen_core import CancellationToken
from autogen_ext.models.openai import OpenAIChatCompletionClient
from autogen_ext.models.replay import ReplayChatCompletionClient
from hypothesis import given, settings, strategies as st

from fabula import Actor, BadInput, Message, aio, do, tool
from fabula.agents.team.recording_client import MODEL_INFO
from fabula.agents.tools.call_order import CallOrder
from fabula.agents.tools.shared_state import SharedState
from support import stories
from support.provider import Answer
from support.servers import wait_until_async
from support.stories import MOCK

emails, audit_log, call_counts, REFUNDED, PRICES, INITIAL = [], [], Counter(), set(), {"lamp": 5}, {"rows": []}


@pytest.fixture(autouse=True)
def call_first_tool(provider):
    def respond(request):
        if tools := request.body.get("tools"):
            return Answer(tool_call=(tools[0]["function"]["name"], {}))

    provider.respond = respond
    emails.clear()


class Shop:
    all_rows: ClassVar[list] = []
    last_id = 0

    def __init__(self, rows=None):
        self.rows = rows

    def add_row(self) -> int:
        """Add a row."""
        self.rows.add(len(self.rows))
        return 0

    def add_class_row(self):
        self.all_rows.append(len(self.all_rows))

    def take_id(self):
        Shop.last_id += 1
        return Shop.last_id


@functools.cache
def get_singleton():
    return Shop(set())


def build_shallow_copy():
    table = dict(INITIAL)
    return lambda: table["rows"].insert(0, 1)


def build_audited():
    rows = []

    def add():
        audit_log.append("add")
        call_counts["add"] += 1
        rows.append(PRICES["lamp"])
        return len(rows)

    return add


@pytest.mark.parametrize(
    ("build", "expected_name"),
    [
        (lambda: Shop(REFUNDED).add_row, "rows"),
        (lambda: Shop().add_class_row, "all_rows"),
        (lambda: Shop().take_id, "Shop"),
        (lambda: lambda: get_singleton().add_row(), "rows"),
        (build_shallow_copy, "table"),
        (lambda: Shop(set()).add_row, None),
        (build_audited, None),
    ],
)
def test_change_to_shared_state_is_found(build, expected_name):
    first, second = build(), build()
    state, names = SharedState(first, second, [first]), []
    for _ in range(2):
        build()()
        names.append(state.find_change())
    assert names[-1] == expected_name


def build_team(client, *tools, turn_count=2):
    agents = [AssistantAgent("clerk", client, tools=list(tools)), AssistantAgent("closer", client)]
    return RoundRobinGroupChat(agents, max_turns=turn_count)


async def test_injected_global_state_gives_no_number(provider):
    def team(client):
        return build_team(client, Shop(REFUNDED).add_row)

    parent = (await aio.run_team(team, "Go", model=MOCK, tools={"*": "stateful"})).episode
    with pytest.raises(BadInput, match="changes `rows`, which all runs share"):
        await aio.effect(parent, say="Again", on="turns", allow=[team])
    assert len(provider.requests) == 2
    with pytest.raises(BadInput, match="changes `rows`, which all runs share"):
        await aio.ablate(team=team, tasks=["a", "b"], off=["closer"], on="turns", model=MOCK, tools={"*": "stateful"})


@tool("external", stub=lambda: "pretended")
def send_email() -> "Receipt":  # noqa: UP037  # a string annotation must still resolve in this module
    """Send an email."""
    emails.append(1)
    return "sent"


Receipt = str


def build_with_calling_tool(client):
    @tool("stateful")
    def check_out() -> str:
        """Check out."""
        return send_email()

    return build_team(client, check_out)


def build_with_agent_in_tool(client):
    @tool("stateful")
    async def delegate() -> str:
        """Delegate."""
        return (await AssistantAgent("mailer", client, tools=[send_email]).run(task="Mail")).messages[-1].content

    return build_team(client, delegate)


def build_with_executor(client):
    @tool("stateful")
    async def check_out() -> str:
        """Check out."""
        return await asyncio.get_running_loop().run_in_executor(None, send_email)

    return build_team(client, check_out)


class Mailer(BaseChatAgent):
    produced_message_types = (TextMessage,)

    async def on_messages(self, messages, cancellation_token):
        return Response(chat_message=TextMessage(content=send_email(), source=self.name))

    async def on_reset(self, cancellation_token):
        pass


def build_with_custom_agent(client):
    return RoundRobinGroupChat([Mailer("clerk", "Mails."), AssistantAgent("closer", client)], max_turns=2)


@pytest.mark.parametrize(
    "team", [build_with_calling_tool, build_with_executor, build_with_agent_in_tool, build_with_custom_agent]
)
async def test_external_function_that_other_code_calls_runs_once(team):
    parent = (await aio.run_team(team, "Go", model=MOCK)).episode
    await aio.verify(parent, allow=[team], check_tools=True)
    for at, expected in ((0, "pretended"), (2, "sent")):
        fork = await aio.fork(parent, at=at, allow=[team])
        assert ((await stories.read_transcript(fork.episode))[1].text, fork.warnings) == (expected, [])
    assert len(emails) == 1
    await aio.fork(parent, at=0, allow=[team], allow_side_effects="send_email")
    assert len(emails) == 2


async def test_refusal_of_an_indirect_call_stops_the_fork_even_if_it_is_caught():
    charge = tool("external")(lambda: emails.append(1))

    def team(client):
        @tool("stateful")
        def pay() -> str:
            """Pay."""
            try:
                return str(charge())
            except Exception:
                return "declined"

        return build_team(client, pay)

    parent = (await aio.run_team(team, "Go", model=MOCK)).episode
    with pytest.raises(BadInput, match="must not run it unasked"):
        await aio.fork(parent, at=0, allow=[team])
    assert len(emails) == 1


async def test_tool_with_its_own_client_hides_the_key_and_blocks_a_swap_of_all_models():
    client = OpenAIChatCompletionClient(model="own", api_key="sk-own-0123456789abcdef", model_info=MODEL_INFO)

    @tool("pure")
    async def summarize() -> str:
        """Summarize."""
        await AssistantAgent("inner", client).run(task="Summarize")
        return client._client.api_key

    parent = (await aio.run_team(team := build_team(client, summarize), "Go")).episode
    assert b"sk-own" not in await stories.read_export(parent)
    with pytest.raises(BadInput, match="summarize calls a model through its own client"):
        await aio.fork(parent, model=MOCK, allow=[team])
    await client.close()


async def test_live_change_that_would_lose_a_tools_state_is_refused(provider):
    def team(client):
        return build_team(client, Shop(set()).add_row)

    provider.delay_s = lambda request: 600 * (len(provider.requests) > 1)
    run_task = asyncio.create_task(aio.run_team(team, "Go", model=MOCK))
    await wait_until_async(lambda: len(provider.requests) == 2)
    with pytest.raises(BadInput, match="a change would lose its state"):
        await aio.intervene("last", do.Prompt("closer", "Be brief."), allow=[team])
    run_task.cancel()
    await asyncio.wait([run_task])


async def test_fork_continues_the_script_of_a_replay_client():
    team = RoundRobinGroupChat([AssistantAgent("a", ReplayChatCompletionClient(["1", "2", "3"]))], max_turns=3)
    parent = (await aio.run_team(team, "Go")).episode
    fork = await aio.fork(parent, do.Edit({"text": "one"}, event="1.team.2"), allow=[team])
    assert [entry.text for entry in await stories.read_transcript(fork.episode)] == ["Go", "one", "2", "3"]


async def test_partial_is_a_factory_and_an_oversized_result_names_its_tool():
    def dump() -> str:
        """Dump."""
        return "x" * 1_100_000

    team = functools.partial(lambda client, turn_count: build_team(client, dump, turn_count=turn_count), turn_count=1)
    result = await aio.run_team(team, "Go", model=MOCK)
    assert (result.status, "clerk.dump returned 1,100,000 characters" in result.reason) == ("failed", True)


async def test_slow_stateful_calls_overlap():
    order, has_value = CallOrder(), asyncio.Event()

    async def run(action):
        async with order.run_new() as position:
            await action()
        return position

    async def put():
        has_value.set()

    assert await asyncio.wait_for(asyncio.gather(run(has_value.wait), run(put)), 5) == [[0, 0, 1], [1, 0, 0]]


@settings(max_examples=20)
@given(st.permutations(range(5)))
def test_calls_are_repeated_in_their_recorded_order_however_they_arrive(arrival_order):
    async def repeat_all():
        order, executed = CallOrder(), []

        async def repeat(index):
            async with order.repeat([index, index, index]):
                executed.append(index)

        await asyncio.gather(*map(repeat, arrival_order))
        return executed

    assert asyncio.run(repeat_all()) == list(range(5))


def test_state_behind_an_import_in_the_function_is_found(monkeypatch, tmp_path):
    (tmp_path / "imported_table.py").write_text("ROWS = []")
    monkeypatch.syspath_prepend(tmp_path)

    def add_row():
        from imported_table import ROWS

        ROWS.append(len(ROWS))

    state, names = SharedState(add_row, add_row, [add_row]), []
    for _ in range(2):
        add_row()
        names.append(state.find_change())
    assert names == [None, "ROWS"]


class Outbox:
    @tool("external", stub=lambda: "no receiver")
    def post(self, cancellation_token: CancellationToken = None) -> str:
        """Post."""
        return "posted"

    @tool("external", stub=lambda self: "receiver")
    def ship(self) -> str:
        """Ship."""
        return "shipped"

    @tool("external", stub=lambda first, second: "wrong")
    def fax(self) -> str:
        """Fax."""
        return "faxed"

    @tool("stateful")
    def post_and_ship(self) -> str:
        """Post and ship."""
        return f"{self.post()}, {self.ship()}"


@pytest.mark.parametrize(
    ("name", "expected"),
    [("post", "no receiver"), ("ship", "receiver"), ("post_and_ship", "no receiver, receiver"), ("fax", None)],
)
async def test_stub_gets_the_arguments_that_it_takes_or_stops_the_fork(name, expected):
    def team(client):
        return build_team(client, getattr(Outbox(), name))

    parent = (await aio.run_team(team, "Go", model=MOCK)).episode
    if expected:
        assert (await stories.read_transcript((await aio.fork(parent, at=0, allow=[team])).episode))[1].text == expected
    else:
        with pytest.raises(BadInput, match="the stub of fax cannot be called"):
            await aio.fork(parent, at=0, allow=[team])


async def test_interrupted_tool_that_calls_an_external_function_does_not_run_again():
    def team(client):
        @tool("stateful")
        async def check_out() -> str:
            """Check out."""
            send_email()
            return await asyncio.sleep(600 * (len(emails) == 1), "done")

        return build_team(client, check_out)

    run_task = asyncio.create_task(aio.run_team(team, "Go", model=MOCK))
    await wait_until_async(lambda: emails)
    run_task.cancel()
    await asyncio.wait([run_task])
    result = await aio.resume("last", allow=[team])
    assert (result.status, len(emails), "may or may not" in result.warnings[0]) == ("completed", 1, True)


async def test_effect_names_an_unrecorded_external_result_as_the_cause():
    parent = (await aio.run_team(build_with_custom_agent, "Go", model=MOCK)).episode
    with pytest.raises(BadInput, match="external function send_email is not recorded") as refusal:
        await aio.effect(parent, say="Again", on="turns", allow=[build_with_custom_agent])
    assert "control" not in refusal.value.parameters


class InterruptedMailer(Mailer):
    async def on_messages(self, messages, cancellation_token):
        response = await super().on_messages(messages, cancellation_token)
        await asyncio.sleep(1 * (len(emails) == 1))
        return response


class Started(Message, frozen=True):
    pass


class Mailed(Message, frozen=True):
    ends_episode = True


class MailingActor(Actor[None]):
    acts_on, sends = (Started,), (Mailed,)

    async def act(self, state, message, context):
        send_email()
        return await asyncio.sleep(600 * (len(emails) == 1), [Mailed()])


@pytest.mark.parametrize("code", [MailingActor, InterruptedMailer("clerk", "Mails.")])
async def test_external_call_outside_a_tool_needs_permission_after_an_interruption(code):
    job = aio.run_cast({"mailer": code}, [Started()]) if code is MailingActor else aio.run_team(code, "Go")
    run_task = asyncio.create_task(job)
    await wait_until_async(lambda: emails)
    run_task.cancel()
    await asyncio.wait([run_task])
    with pytest.raises(BadInput, match="may have run before the episode was interrupted"):
        await aio.resume("last", allow=[code])
    assert len(emails) == 1
    result = await aio.resume("last", allow=[code], allow_side_effects="send_email")
    assert (result.status, len(emails)) == ("completed", 2)
