"""Ablation and attribution of a recorded program."""

import json
import shlex

import pytest

from fabula import BadInput, Command, aio, do
from support import refund_program
from support.refund_model import RefundModel
from support.refund_program import REFUND_17, REFUND_18, TOOL_KINDS, handle_request, has_succeeded, is_refused

OPTIONS = {"on": is_refused, "tools": TOOL_KINDS}
REFUND_CALL = json.dumps({"tool_calls": [{"name": "refund_order", "arguments": {"order_id": 17}}]})
refunded_orders = []


def refund_order(order_id):
    refunded_orders.append(order_id)
    return len(refunded_orders)


def handle_request_with_global_state(request):
    refund_order(17)
    return handle_request(request)


@pytest.fixture
def correct_model(refund_provider):
    refund_provider.respond = RefundModel(error_rate=0).respond
    return refund_provider


async def test_each_role_that_a_task_calls_is_switched_off(correct_model):
    forecasts, tasks = [], [REFUND_17, f"{REFUND_18}!"]
    table = await aio.ablate(program=handle_request, tasks=tasks, on_forecast=forecasts.append, **OPTIONS)
    rows = {row.variant.partition("_")[0]: row for row in table.rows}
    assert {role: row.effect for role, row in rows.items()} == {"triage": 0.5, "refund": 0.5, "tone": 0}
    assert (rows["tone"].samples, len(rows["tone"].episodes)) == (2, 2)  # though only the second task calls it
    assert (table.full_cast_mean, forecasts[0].runs, forecasts[0].runs_per_role) == (0.5, 2, 2)
    assert table.model_calls == len(correct_model.requests) == 8  # the variants reuse the full cast's calls


async def test_episode_is_sampled_again_with_another_model_for_one_role(refund_provider):
    episode = (await aio.record(handle_request, REFUND_17)).episode
    models = {"mock": RefundModel(error_rate=1), "careful": RefundModel(error_rate=0)}
    refund_provider.respond = lambda request: models[request.body["model"]].respond(request)
    options = OPTIONS | {"episodes": [episode], "allow": [handle_request], "repeats": 3}
    refund_provider.requests.clear()
    with pytest.raises(BadInput, match="no run has a role 'clerk'"):
        await aio.ablate(off=["clerk"], **options)
    with pytest.raises(BadInput, match="no declared kind"):
        await aio.ablate(**options | {"tools": {}})
    assert (await aio.ablate(dry_run=True, **options)).forecast.runs == 9
    assert refund_provider.requests == []
    table = await aio.ablate(swap={"refund": "openai/careful"}, **options)
    (row,) = table.rows
    assert (table.full_cast_mean, row.effect, row.samples, row.scenarios) == (0, 1, 3, 1)
    assert row.low is not None and episode not in table.episodes


async def test_role_that_no_task_calls_has_no_estimate(correct_model):
    options = OPTIONS | {"program": handle_request, "tasks": [REFUND_17]}
    _, row = (await aio.ablate(off=["triage", "clerk"], **options)).rows
    assert (row.effect, row.failures) == (None, {"variant: no run called this role": 1})
    with pytest.raises(BadInput, match="no run has a role 'clerk'"):
        await aio.ablate(off=["clerk"], **options)


async def test_ablation_refuses_unsafe_tools(correct_model):
    options = {"program": handle_request, "tasks": [REFUND_18], "on": is_refused}
    for tools, message in [({}, "no declared kind"), ({"*": "external"}, "would really run it")]:
        with pytest.raises(BadInput, match=message):
            await aio.ablate(tools=tools, **options)
    assert not any(request.body.get("tools") for request in correct_model.requests)
    with pytest.raises(BadInput, match="refund_order"):
        await aio.ablate(tools=TOOL_KINDS, **options | {"program": handle_request_with_global_state})


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"tasks": []}, "either `tasks=` or `episodes=`"),
        ({"episodes": ["last"]}, "either `tasks=` or `episodes=`"),
        ({"scenarios": ["kiln"]}, "no persona"),
        ({"program": Command(["true"])}, "contains {task}"),
        ({"model": "offline"}, "`model=` does not apply"),
        ({"control": {"program": handle_request}}, "only to recorded episodes"),
        ({"off": ["program"]}, "cannot be switched off"),
        ({"off": ["tone", "Tone"]}, "listed twice"),
        ({"swap": {"tone": is_refused}}, "only the whole program"),
        ({"swap": {"tone": "gpt"}}, "not an agent or a model"),
        ({"tools": {"*": "stateful"}}, "name each stateful tool"),
    ],
)
async def test_invalid_ablation_makes_no_call(refund_provider, changes, message):
    with pytest.raises(BadInput, match=message):
        await aio.ablate(**OPTIONS | {"program": handle_request, "tasks": [REFUND_17]} | changes)
    assert refund_provider.requests == []


@pytest.mark.parametrize(
    ("event", "text", "tool"),
    [("3.program.call1", REFUND_CALL, None), ("2.program.call3", "We refund within 90 days.", "get_policy")],
)
async def test_attribution_names_the_planted_call(correct_model, event, text, tool):
    options = {"allow": [handle_request], "tools": TOOL_KINDS}
    parent = await aio.record(handle_request, REFUND_17)
    faulty = await aio.fork(parent.episode, [do.Force(text, event=event)], **options)
    finding = await aio.attribute(faulty.episode, on=is_refused, **options)
    assert (finding.culprit.event, finding.needs_human_review, finding.failed_replays) == (event, False, 0)
    assert finding.culprit.role.startswith("refund_agent")
    assert (f"the result of the tool {tool}" in finding.culprit.remedy) == bool(tool)
    assert (await aio.verify(faulty.episode, allow=[handle_request])).identical  # with the Critic's calls in the log


async def test_failed_parent_is_scored_and_its_remedy_is_a_command(refund_provider):
    program = refund_program.handle_request_or_raise
    parent = await aio.record(program, REFUND_17, tools=TOOL_KINDS)
    assert (parent.status, parent.exit_code) == ("failed", 1)
    options = {"on": has_succeeded, "allow": [program]}
    effect = await aio.effect(parent.episode, use={"refund": "off"}, pairs=2, **options)
    assert (effect.control_mean, effect.treated_mean, effect.failed_samples) == (0, 1, 0)
    table = await aio.ablate(episodes=[parent.episode], off=["refund"], **options)
    assert (table.full_cast_mean, table.rows[0].effect) == (0, 1)
    refund_provider.respond = RefundModel(error_rate=0).respond
    culprit = (await aio.attribute(parent.episode, **options)).culprit
    assert shlex.split(culprit.remedy.partition(": ")[2]) == [
        *("fabula", "fork", parent.episode, "--at", "3.program.call1", "--resample", "3.program.call1"),
        *("--allow", "support.refund_program:handle_request_or_raise"),
    ]
    assert (await aio.resume(parent.episode, allow=[program])).exit_code == 1  # after the Critic's events
    await aio.export_log(parent.episode, "run.jsonl")
    assert (await aio.verify("run.jsonl", allow=[program])).identical
