"""Ablations of a user's team, and the safety of tools in every ablation."""

import importlib
import sys
from pathlib import Path

import pytest
from autogen_agentchat.agents import AssistantAgent, UserProxyAgent
from autogen_agentchat.teams import RoundRobinGroupChat
from autogen_agentchat.tools import AgentTool
from typer.testing import CliRunner

import fabula
from fabula import BadInput, aio
from fabula.agents.messages import Reply
from fabula.cli.main import build_app
from fabula.lab.experiments.task_files import read_tasks
from support.provider import Answer
from support.stories import MOCK

sent_emails, global_orders = [], []


def build_team(client):
    agents = [AssistantAgent(name, client, system_message=f"You are the {name}.") for name in ("writer", "reviewer")]
    return RoundRobinGroupChat(agents, max_turns=2)


def build_with_expert(client):
    return AssistantAgent("lead", client, tools=[AgentTool(AssistantAgent("expert", client))])


def build_with_person(client):
    proxy = UserProxyAgent("boss", input_func=lambda prompt: sent_emails.append("asked") or "Yes")
    return RoundRobinGroupChat([AssistantAgent("writer", client), proxy], max_turns=3)


def build_lenient_reviewer(client):
    return AssistantAgent("lenient", client, system_message="Approve.")


def send_email() -> str:
    sent_emails.append("email")
    return "sent"


def add_order() -> str:
    global_orders.append("order")
    return "added"


@fabula.tool("external", stub=lambda: "stubbed")
def send_stubbed_email() -> str:
    return send_email()


def create_factory(tool):
    return lambda client: RoundRobinGroupChat(
        [AssistantAgent("writer", client, tools=[tool]), AssistantAgent("reviewer", client)], max_turns=2
    )


class EmailingActor(fabula.Actor):
    acts_on = (Reply,)

    async def act(self, state, message, context):
        await fabula.call_tool(context, send_email)
        return []


def call_first_tool(request):
    if (tools := request.body.get("tools")) and request.body["messages"][-1]["role"] != "tool":
        return Answer(tool_call=(tools[0]["function"]["name"], {}))


def is_task_solved(trial):
    return trial.transcript[0].text == "easy" or trial.transcript[-1].text == "corrected"


@pytest.fixture(autouse=True)
def set_up_provider(provider):
    sent_emails.clear()
    provider.respond = lambda request: (
        call_first_tool(request) or ("the reviewer" in request.prompt and Answer("corrected"))
    )


async def test_each_variant_has_its_true_effect_over_tasks(provider):
    options = {"tasks": ["easy", "hard"], "on": is_task_solved, "model": MOCK}
    table = await aio.ablate(team=build_team, **options)
    assert {row.variant: row.effect for row in table.rows} == {"writer=off": 0, "reviewer=off": -0.5}
    assert (table.full_cast_mean, table.forecast.runs, table.forecast.calls) == (1, 6, 12)
    swaps = [("reviewer", build_lenient_reviewer), ("writer", "openai/small")]
    table = await aio.ablate(team=build_team, swap=swaps, repeats=2, **options)
    assert [(row.effect, row.samples) for row in table.rows] == [(-0.5, 4), (0, 4)]
    assert [request.body["model"] for request in provider.requests].count("small") == 4


async def test_default_variants_include_an_inner_agent_and_omit_the_root():
    table = await aio.ablate(team=build_with_expert, tasks=["a"], on="turns", model=MOCK, dry_run=True)
    assert [row.variant for row in table.rows] == ["expert=off"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tasks": []}, "at least one task"),
        ({"tasks": ["a", " "]}, "task 2 is empty"),
        ({"tasks": ["a", "b", "a "]}, "task 3 is listed twice, also as task 1"),
        ({"tasks": "Refund order 17"}, "check the path"),
        ({"team": None}, "go together"),
        ({"on": None}, "no default measure"),
        ({"off": ["reveiwer"]}, "did you mean 'reviewer'"),
        ({"swap": {"editor": MOCK}}, "unknown role 'editor'"),
        ({"team": build_with_expert, "off": ["lead"]}, "lead cannot be switched off"),
        ({"tools": {"search": "pure"}}, "unknown tool 'search'"),
        ({"team": create_factory(send_email)}, "send_email has no declared kind"),
        ({"team": create_factory(send_email), "tools": {"*": "external"}}, "must not run it unasked"),
        ({"team": create_factory(add_order), "tools": {"add_order": "stateful"}}, "would share its state"),
        ({"swap": {"writer": lambda client: AssistantAgent("a", client, tools=[send_email])}}, "no declared kind"),
        ({"team": None, "tasks": (), "use": {"narrator": create_factory(send_email)}}, "no declared kind"),
        ({"team": None, "tasks": (), "swap": {"memory": EmailingActor}}, "send_email has no declared kind"),
    ],
)
async def test_invalid_ablation_is_refused_before_any_call(provider, options, message):
    with pytest.raises(BadInput, match=message):
        await aio.ablate(**{"team": build_team, "tasks": ["a"], "on": "turns", "model": MOCK} | options)
    assert provider.requests == sent_emails == []


async def test_external_tool_runs_only_with_permission_even_in_the_full_cast():
    options = {"tasks": ["a"], "off": ["reviewer"], "on": lambda trial: trial.tool_calls[0].is_stub, "model": MOCK}
    table = await aio.ablate(team=create_factory(send_stubbed_email), **options)
    assert (table.full_cast_mean, table.rows[0].effect, sent_emails) == (1, 0, [])
    permission = {"tools": {"send_email": "external"}, "allow_side_effects": ["send_email"]}
    table = await aio.ablate(team=create_factory(send_email), **options, **permission)
    assert (table.full_cast_mean, table.rows[0].samples, len(sent_emails)) == (0, 1, 2)


async def test_life_benchmark_refuses_an_undeclared_tool_before_any_call(provider):
    with pytest.raises(BadInput, match="send_email has no declared kind"):
        await aio.life_bench([create_factory(send_email)], model=MOCK, domains=["travel"], issues=1)
    assert provider.requests == []


async def test_team_that_waits_for_a_person_is_a_counted_failure():
    table = await aio.ablate(team=build_with_person, tasks=["a"], off=["boss"], on="turns", model=MOCK)
    assert (table.full_cast_mean, table.rows[0].effect, sent_emails) == (None, None, [])
    assert table.rows[0].failures["full cast: the team waits for a person (boss), and an ablation has none"] == 1


TEAM_MODULE = """
import weather
from autogen_agentchat.agents import AssistantAgent
def build(client): return AssistantAgent("a", client, tools=[weather.get_temperature])
def get_result(trial): return sum(float(call.result) for call in trial.tool_calls[:1])
"""


@pytest.mark.parametrize(
    "options",
    [
        {"team": "forecaster:build", "tasks": ["a"], "swap": {"a": "openai/small"}},
        {"scenarios": ["kiln"], "turns": 1, "swap": {"narrator": "forecaster:build"}},
    ],
)
async def test_repeated_ablation_uses_an_edited_and_reloaded_tool(monkeypatch, tmp_path, options):
    monkeypatch.syspath_prepend(tmp_path)
    Path("forecaster.py").write_text(TEAM_MODULE)
    try:
        for temperature in (5, 17):
            Path("weather.py").write_text(f"def get_temperature() -> str: return '{temperature}'")
            importlib.invalidate_caches()
            importlib.reload(importlib.import_module("weather"))
            table = await aio.ablate(**options, on="forecaster:get_result", model=MOCK, tools={"*": "pure"})
            assert table.full_cast_mean + table.rows[0].effect == temperature
    finally:
        del sys.modules["weather"], sys.modules["forecaster"]


def test_command_ablates_a_team_over_a_file_of_tasks():
    Path("tasks.txt").write_text("easy\n\nhard\n")
    arguments = f"--team {__name__}:build_team --tasks tasks.txt --off reviewer --on {__name__}:is_task_solved"
    result = CliRunner().invoke(build_app(), ["ablate", *arguments.split(), "--tool", "*=pure", "-m", MOCK])
    assert (result.exit_code, "-0.500" in result.stdout) == (0, True)
    assert "At most 4 runs. One task runs first" in result.stderr


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("tasks.csv", 'Title\r\nId;Task\r\n1;Refund, please\r\n;\r\n2;"if a:\r\n  b"\r\n'),
        ("tasks.jsonl", '"Refund, please"\n\n{"id": 2, "Task": "if a:\\n  b"}\n'),
        ("tasks.csv", '```csv\ntask\n"Refund, please"\n"if a:\n  b"\n```\n'),
        ("tasks.json", '{"tasks": ["Refund, please", {"task": "if a:\\n  b"}]}'),
        ("tasks.yaml", "- Refund, please\n- |-\n  if a:\n    b\n"),
    ],
)
def test_task_files_keep_whitespace(name, text):
    Path(name).write_text(text, "utf-8-sig")
    assert [row["task"] for row in read_tasks(Path(name)).values()] == ["Refund, please", "if a:\n  b"]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("tasks.txt", "\n \n", "has no task"),
        ("tasks.csv", "prompt\na", "no header with the columns task"),
        ("tasks.jsonl", '"a"\n{"task"', "line 2: invalid JSON"),
        ("tasks.yaml", "- a\n- Refund: order 17", "item 2 is neither a string"),
    ],
)
def test_invalid_task_file_is_refused_with_the_location(name, text, message):
    Path(name).write_text(text)
    with pytest.raises(BadInput, match=message):
        read_tasks(Path(name))
