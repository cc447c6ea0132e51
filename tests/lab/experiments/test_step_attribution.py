"""Attribution of each kind of fault to its call, in a program and in a team that add two prices."""

import re
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
from autogen_agentchat.agents import AssistantAgent
from autogen_agentchat.teams import RoundRobinGroupChat

import fabula
from fabula import BadInput, aio
from support import programs
from support.provider import Answer
from support.stories import MOCK

PRICES = {"bolt": 10, "nut": 20}
TASK = "Total the order."
faults = Counter()  # by name, how many more times each occurs


def consume_fault(name):
    faults[name] -= 1
    return faults[name] >= 0


@fabula.tool("pure")
def get_price(item: str) -> str:
    if consume_fault(f"{item} error"):
        raise ConnectionError("no catalogue")
    return f"costs {PRICES[item] + 100 * consume_fault(f'{item} price')}"


def get_prompt(name):
    return f"You are the {name} agent." + " Add a fee." * (faults[f"{name} prompt"] > 0) + " Be brief." * faults["edit"]


def respond(request):
    name = re.search(r"You are the (\w+)", request.prompt)[1]
    if name == "cashier":
        total = sum(map(int, re.findall(r"amount (\d+)", request.prompt)))
        return Answer(f"total {total + 3 * consume_fault('cashier response')}")
    if request.messages[-1]["role"] != "tool":
        return Answer(tool_call=("get_price", {"item": name}))
    price = int([0, *re.findall(r"\d+", request.messages[-1]["content"])][-1])
    return Answer(f"{name} amount {price + 5 * ('fee' in request.prompt) + 7 * consume_fault(f'{name} response')}")


def run_program(task):
    def run_agent(name, text, *tools):
        with fabula.role(name):
            return programs.run_agent(text, *tools, system=get_prompt(name))

    with ThreadPoolExecutor(1 + faults["concurrent"]) as pool:
        return run_agent("cashier", "\n".join(pool.map(lambda name: run_agent(name, task, get_price), PRICES)))


def build_team(client):
    agents = [
        AssistantAgent(name, client, system_message=get_prompt(name), tools=[get_price], max_tool_iterations=2)
        for name in (*PRICES, "cashier")
    ]
    return RoundRobinGroupChat(agents, max_turns=3)


def is_correct(trial):
    return trial.transcript[-1].text == "total 30"


@fabula.measure(lower_is_better=True)
def compute_error(trial):
    return abs(int(trial.transcript[-1].text.split()[1]) - 30)


@pytest.fixture(autouse=True)
def shop_provider(provider):
    faults.clear()
    provider.respond = respond


async def record_episode(code, **new_faults):
    for name, count in new_faults.items():
        faults[name.replace("_", " ")] = count
    return (await (aio.run_team(code, TASK, model=MOCK) if code is build_team else aio.record(code, TASK))).episode


def describe_culprits(finding):
    return [(item.role, item.kind, item.tool, item.excerpt) for item in finding.culprits]


@pytest.mark.parametrize(
    ("code", "fault", "expected", "event"),
    [
        (run_program, "nut_response", ("nut", "response", None, "nut amount 27"), "4.program.call1"),
        (build_team, "nut_price", ("nut", "tool_result", "get_price", "costs 120"), "2.team.call2"),
    ],
)
async def test_transient_fault_is_found_and_a_second_search_sends_no_call(code, fault, expected, event):
    episode = await record_episode(code, **{fault: 1})
    finding = await aio.attribute(episode, on=is_correct, allow=[code])
    assert (describe_culprits(finding), finding.culprit.event, finding.needs_human_review) == ([expected], event, False)
    assert finding.culprit.effect == 1 and 0 < finding.culprit.interval[0] < finding.culprit.interval[1] <= 1
    repeated = await aio.attribute(episode, on=is_correct, allow=[code])
    assert (repeated.culprits, repeated.model_calls) == (finding.culprits, 0)


@pytest.mark.parametrize("code", [run_program, build_team])
async def test_prompt_that_always_fails_is_found_among_harmless_edits(code):
    passing_episode = await record_episode(code)
    finding = await aio.attribute(await record_episode(code, nut_prompt=1, edit=1), on=is_correct, allow=[code])
    ((role, kind, _, excerpt),) = describe_culprits(finding)
    assert (role, kind, "Add a fee." in excerpt) == ("nut", "prompt", True)
    assert finding.culprit.remedy.endswith(passing_episode)


async def test_tool_that_is_always_wrong_is_found_for_each_of_its_calls():
    await record_episode(run_program)
    episode = await record_episode(run_program, bolt_price=1_000, nut_price=1_000)
    finding = await aio.attribute(episode, on=is_correct, allow=[run_program])
    assert [(item.kind, item.excerpt) for item in finding.culprits] == [
        ("tool_result", "costs 110"),
        ("tool_result", "costs 120"),
    ]
    assert "returned 'costs 10'" in finding.culprit.remedy


async def test_persistent_error_without_other_evidence_is_only_a_candidate():
    episode = await record_episode(run_program, nut_error=1_000)
    finding = await aio.attribute(episode, on=is_correct, allow=[run_program])
    assert (finding.culprits, finding.needs_human_review) == ([], True)
    assert [item.event for item in finding.candidates] == ["3.program.call2"] and "3.program.call2" in finding.note


async def test_both_failed_concurrent_branches_are_found():
    episode = await record_episode(run_program, concurrent=1, bolt_response=1, nut_response=1)
    finding = await aio.attribute(episode, on=is_correct, allow=[run_program])
    assert sorted(item.excerpt for item in finding.culprits) == ["bolt amount 17", "nut amount 27"]
    assert finding.needs_all_corrections and finding.culprit == finding.culprits[0]


async def test_second_wrong_response_that_has_the_first_in_its_request_is_found():
    episode = await record_episode(run_program, nut_response=1, cashier_response=1)
    finding = await aio.attribute(episode, on=is_correct, allow=[run_program])
    assert [item.excerpt for item in finding.culprits] == ["nut amount 27", "total 40"]
    assert finding.needs_all_corrections and "5.program.call1 is named because its result is an outlier" in finding.note


async def test_lower_value_is_the_improvement_if_the_measure_says_so():
    episode = await record_episode(run_program, nut_response=1)
    finding = await aio.attribute(episode, on=compute_error, allow=[run_program])
    assert (finding.causes, finding.culprit.effect) == (["nut"], 7)


async def test_search_stops_at_max_calls(provider):
    episode, request_count = await record_episode(run_program, bolt_response=1), len(provider.requests)
    finding = await aio.attribute(episode, on=is_correct, allow=[run_program], max_calls=4)
    assert (len(provider.requests) - request_count, finding.model_calls) == (4, 4)
    assert finding.needs_human_review and "budget ended" in finding.note and finding.failed_replays <= 1


@pytest.mark.parametrize(("measure", "message"), [(lambda _: None, "has no value"), (lambda _: 1 / 0, "ZeroDivision")])
async def test_unusable_measure_is_refused_before_any_call(provider, measure, message):
    episode, request_count = await record_episode(run_program, bolt_response=1), len(provider.requests)
    with pytest.raises(BadInput, match=message):
        await aio.attribute(episode, on=measure, allow=[run_program])
    assert len(provider.requests) == request_count
