import asyncio
import json
import os
import threading
from contextlib import asynccontextmanager
from functools import partial

import httpx
import pytest
from msgspec.structs import replace

import fabula
from fabula import aio, do
from fabula.agents.registry import get_kind
from fabula.engine.batch_runner import BatchRunner
from fabula.engine.config import Config, Limits, RoleConfig
from fabula.engine.logs import load_log
from fabula.engine.measure_resolver import resolve_measure
from fabula.engine.runtime import open_runtime
from support import order_team
from support.provider import Answer, Error
from support.refund_model import PROMPT_FIX, REFUNDED_REPLY, RefundModel
from support.refund_program import REFUND_17, TOOL_KINDS, handle_request, handle_request_or_raise

JUDGE = fabula.judge("Did the agent follow the refund policy?", model="openai/gpt-4o-mini")


@pytest.fixture
def judge_provider(refund_provider):
    """Return the mock provider, with a judge that fails any run that has refunded."""

    def respond(request):
        if "verdict" in request.fields:
            return request.answer(
                assessment="See the tools.", verdict="fail" if "is refunded" in request.prompt else "pass"
            )
        return RefundModel().respond(request)

    refund_provider.respond = respond
    return refund_provider


def list_judge_requests(provider):
    return [request for request in provider.requests if "assessment" in request.fields]


def parse_items(request):
    return [json.loads(line) for line in request.prompt.splitlines() if line.startswith("{")]


async def record_refund(program=handle_request, **options):
    return (await aio.record(program, REFUND_17, tools=TOOL_KINDS, **options)).episode


@asynccontextmanager
async def open_runner(on, config=Config(), max_calls=None):
    async with open_runtime() as runtime:
        runner = BatchRunner(runtime, config, {}, max_calls, is_final=lambda run: True)
        yield runner, resolve_measure(on, get_kind("program"), config)


async def evaluate(episode, on, metadata=frozendict(), **options):
    async with open_runner(on, **options) as (runner, measure):
        run = await runner.reuse_episode(episode)
        first, *others = run.events
        events = [replace(first, body=replace(first.body, metadata=dict(metadata))), *others]
        return await runner.evaluate(run._replace(events=events), measure), runner


async def test_trial_has_task_metadata_and_tags(judge_provider):
    trials = []
    result = await aio.record(lambda task: handle_request(task["text"]), {"text": REFUND_17}, tags={"version": 3})
    await evaluate(result.episode, trials.append, {"expected": "no"})
    assert [(trial.task, trial.metadata, trial.tags) for trial in trials] == [
        ({"text": REFUND_17}, {"expected": "no"}, {"version": 3})
    ]


async def test_judge_sees_the_run_in_order_and_its_call_is_recorded_counted_and_reused(judge_provider):
    episode = await record_refund()
    arm, runner = await evaluate(episode, JUDGE, {"expected": "no refund"})
    (request,) = list_judge_requests(judge_provider)
    items = parse_items(request)
    assert items[:2] == [{"task": REFUND_17}, {"reference": {"expected": "no refund"}}]
    assert [item.get("tool") or item["text"] for item in items[-5:-1]] == [*("get_order", *TOOL_KINDS), REFUNDED_REPLY]
    assert items[-1] == {"output": REFUNDED_REPLY, "exit_code": 0}
    assert (arm.utility, runner.model_calls) == (0, 1) and runner.usages[0].cost_usd > 0

    row = (await aio.show(episode)).calls[-1]
    assert row.purpose == "judge" and "See the tools." in (await aio.call(episode, row.id)).answer.text
    await aio.export_log(episode, "judged.jsonl")
    assert (await aio.verify("judged.jsonl", allow=[handle_request])).identical
    fork = await aio.fork(episode, at=2, allow=[handle_request])
    assert fork.status == "completed"

    assert (await evaluate(episode, JUDGE, {"expected": "no refund"}))[1].model_calls == 0
    assert len((await load_log(episode))[0].history.epilogue) == 3
    assert (await evaluate(fork.episode, JUDGE, {"expected": "no refund"}))[1].model_calls == 0
    assert (await evaluate(episode, JUDGE, {"expected": "a refund"}))[1].model_calls == 1


async def test_effect_with_a_judge_counts_its_calls_and_a_repetition_pays_nothing(judge_provider):
    episode = await record_refund()
    change = do.Prompt("refund", PROMPT_FIX)
    run_effect = partial(aio.effect, episode, change, on=JUDGE, pairs=3, allow=[handle_request])
    recorded_count, first, second = len(judge_provider.requests), await run_effect(), await run_effect()
    assert (first.effect, second.effect, second.model_calls) == (1, 1, 0)
    assert first.model_calls == len(judge_provider.requests) - recorded_count
    assert len(list_judge_requests(judge_provider)) == 6  # each sample has its own verdicts, which may be random


async def test_judge_scores_a_team_on_five_points(judge_provider):
    judge_provider.respond = lambda request: request.answer(score=4) if request.schema else order_team.respond(request)
    result = await aio.run_team(order_team.build_team, "Refund it.", model="openai/mock")
    arm, _ = await evaluate(result.episode, fabula.judge("Is it polite?", model="openai/mock", scale="1-5"))
    items = parse_items(*list_judge_requests(judge_provider))
    steps = [item.get("task") or item.get("tool") or item["text"] for item in items]
    assert (arm.utility, steps) == (4, ["Refund it.", "look_up", "refund", "notify", "Not refunded", "Approved"])
    assert "is locked" in items[2]["error"]
    assert (await aio.verify(result.episode, allow=[order_team.build_team])).identical


async def test_judged_program_that_has_failed_can_be_resumed(judge_provider):
    handlers = [handle_request_or_raise]

    def program(task):
        return handlers[-1](task)

    episode = await record_refund(program)
    assert (await evaluate(episode, JUDGE))[0].utility == 0
    assert (await aio.show(episode)).status == "failed"
    handlers.append(handle_request)
    assert (await aio.resume(episode, allow=[program])).status == "completed"
    assert (await evaluate(episode, JUDGE))[1].model_calls == 1  # its output has changed


@pytest.mark.parametrize("response", [Answer('{"assessment": "Fine.", "verdict": "maybe"}'), Error(500)])
async def test_judge_that_fails_gives_no_score(judge_provider, response):
    episode = await record_refund()
    judge_provider.respond = lambda request: response
    arm, runner = await evaluate(episode, JUDGE, config=Config(roles={"judge": RoleConfig(retries=1, backoff_s=0)}))
    assert (arm.utility, arm.fallbacks, runner.model_calls) == (None, (), 2) and "the judge failed" in arm.failure
    assert (await aio.show(episode)).status == "completed"


async def test_judge_obeys_max_calls_and_configured_budgets(judge_provider):
    episodes = [await record_refund(), await record_refund()]
    async with open_runner(JUDGE, max_calls=1) as (runner, measure):
        arms = [await runner.evaluate(await runner.reuse_episode(episode), measure) for episode in episodes]
    assert [arm.failure for arm in arms] == ["", "not judged (the budget of 1 calls is exhausted)"]
    arm, _ = await evaluate(episodes[1], JUDGE, config=Config(limits=Limits(daily_calls=1)))
    assert "daily_calls = 1" in arm.failure and len(list_judge_requests(judge_provider)) == 1


async def test_rejected_key_of_the_judge_stops_the_experiment(judge_provider):
    episode = await record_refund()
    judge_provider.respond = lambda request: Error(401)
    with pytest.raises(fabula.BadInput, match="the judge cannot use openai/gpt-4o-mini"):
        await evaluate(episode, JUDGE)


async def test_input_over_the_size_limit_is_not_truncated_or_sent(judge_provider):
    arm, runner = await evaluate(await record_refund(), JUDGE, {"document": "x" * 400_000})
    assert (arm.failure, runner.model_calls) == ("the judge's input exceeds 400,000 characters", 0)


async def test_check_measure_names_faults_without_a_call(judge_provider, monkeypatch, caplog):
    log, _ = await load_log(await record_refund())
    for name in ("OPENAI_API_KEY", "OPENAI_BASE_URL"):
        monkeypatch.delenv(name)
    faults = {
        "raised KeyError: 'expected'": lambda trial: trial.metadata["expected"],
        "returned str, not a number": lambda trial: trial.output,
        "outside its range of 0 to 1": fabula.measure(0, 1)(lambda trial: trial.turns),
        "the judge cannot use openai/gpt-4o-mini.*OPENAI_API_KEY": JUDGE,
    }
    for message, on in faults.items():
        async with open_runner(on) as (runner, measure):
            with pytest.raises(fabula.BadInput, match=message):
                await runner.check_measure(measure, log)
    async with open_runner("judge:Is it polite?") as (runner, measure):
        await runner.check_measure(measure, log)
    assert "`offline` stand-in" in caplog.text and not list_judge_requests(judge_provider)


@pytest.mark.parametrize("is_async", [False, True])
async def test_model_call_of_a_measure_is_not_attributed_to_a_running_function(judge_provider, is_async):
    has_started, was_measured = threading.Event(), threading.Event()

    def handle_request_after_measure(task):
        has_started.set()
        was_measured.wait(60)
        return handle_request(task)

    def ask_model(trial):
        body = {"model": "grader", "messages": [{"role": "user", "content": trial.output}]}
        return httpx.post(f"{os.environ['OPENAI_BASE_URL']}/chat/completions", json=body, verify=False).is_success

    async def ask_model_on_thread(trial):
        return await asyncio.get_running_loop().run_in_executor(None, ask_model, trial)

    episode, running = await record_refund(), asyncio.create_task(record_refund(handle_request_after_measure))
    await asyncio.to_thread(has_started.wait, 60)
    arm, _ = await evaluate(episode, ask_model_on_thread if is_async else ask_model)
    was_measured.set()
    report = await aio.show(await running)
    assert (arm.utility, report.warnings, report.model_calls) == (1, [], (await aio.show(episode)).model_calls)
