"""`compare`, and `effect` and `ablate` over many episodes or tasks."""

import asyncio
import json
import os
import re
import shlex
from collections import Counter
from contextlib import closing
from functools import partial
from pathlib import Path

import pandas
import pytest
from autogen_agentchat.agents import AssistantAgent
from autogen_agentchat.teams import RoundRobinGroupChat
from typer.testing import CliRunner

import fabula
from fabula import BadInput, Filter, aio, do
from fabula.cli.main import build_app
from fabula.engine.logs import load_log
from fabula.lab.experiments.tasks import load_tasks
from fabula.lab.regression.non_inferiority import find_failure
from support import known_effects
from support.programs import ask, get_client, respond_to_script, run_agent, write_command
from support.provider import Answer, Error, MockProvider
from support.stories import MOCK

TASKS = [f"question {number}" for number in range(10)]
CLERK, CAREFUL = "You are a clerk.", "You are a clerk. Be careful."


def respond(request):
    """A careful clerk is right on every question but the last, and a plain one only on the last two."""
    system, text = request.messages[0]["content"], json.dumps(request.messages[1:])
    number = int(re.search(r"question (\d+)", text)[1])
    if "planner" in system:
        return Answer(f"plan for question {number}")
    is_careful = "careful" in system.lower() or request.body["model"] == "large"
    return Answer("right" if (number < 9 if is_careful else number > 7) else "wrong")


def answer(task, system=CLERK):
    return ask(ask(task, "You are a planner."), system)


def answer_carefully(task):
    return answer(task, CAREFUL)


def answer_with_prompt_file(task):
    return answer(task, Path("prompt.txt").read_text())


def build_team(model_client, system=CLERK):
    agents = {"planner": "You are a planner.", "clerk": system}
    return RoundRobinGroupChat(
        [AssistantAgent(name, model_client, system_message=text) for name, text in agents.items()], max_turns=2
    )


def build_careful_team(model_client):
    return build_team(model_client, CAREFUL)


@fabula.tool("external", stub=lambda: "stubbed")
def send_refund():
    raise AssertionError("it must not run")


def is_right(trial):
    return trial.transcript[-1].text == "right"


def compare(baseline=answer, candidate=answer_carefully, **options):
    return aio.compare(baseline, candidate, **{"tasks": TASKS, "on": is_right, "repeats": 1} | options)


@pytest.fixture(autouse=True)
def model(provider):
    provider.respond = respond
    return provider


@pytest.mark.parametrize(
    ("baseline", "candidate", "options"),
    [
        (answer, answer_carefully, {}),
        (answer, partial(answer, system=CAREFUL), {}),
        (answer, do.Prompt("clerk", "Be careful."), {}),
        (answer, {"use": {"clerk": "openai/large"}}, {}),
        (build_team, build_careful_team, {"model": MOCK}),
        ({"team": build_team, "model": MOCK}, {"use": {"clerk": "openai/large"}}, {}),
    ],
)
async def test_effect_and_regressions_are_exact_and_unchanged_calls_are_shared(model, baseline, candidate, options):
    result = await compare(baseline, candidate, **options)
    assert (result.effect, result.control_mean, result.treated_mean) == pytest.approx((0.7, 0.2, 0.9))
    assert 0 < result.low < result.effect < result.high <= 1 and result.significant
    (regression,) = result.regressions
    assert (regression.task, regression.effect, [task.task for task in result.tasks]) == ("question 9", -1, TASKS)
    assert result.model_calls == len(model.requests) == 30
    diff = await aio.diff(regression.baseline_episode, regression.candidate_episode)
    assert (diff.transcript[-1].a[-1].text, diff.transcript[-1].b[-1].text) == ("right", "wrong")


async def test_second_comparison_reuses_calls_but_never_a_run_of_edited_code(model):
    Path("prompt.txt").write_text(CLERK)
    first = await compare(answer_with_prompt_file)
    second = await compare(answer_with_prompt_file)
    assert (second.effect, second.model_calls) == (first.effect, 0)
    assert (await compare(answer_with_prompt_file, dry_run=True)).forecast.calls == 40
    Path("prompt.txt").write_text(CAREFUL)
    assert (await compare(answer_with_prompt_file)).effect == 0
    assert (await compare(answer_with_prompt_file, seed=1)).model_calls == 20
    runs = await aio.ls(where=Filter(experiment=second.experiment))
    assert sorted(run.tags["arm"] for run in runs) == ["baseline"] * 10 + ["candidate"] * 10


async def test_budget_is_kept_and_a_second_run_continues(model):
    forecasts = []
    first = await compare(max_calls=14, on_forecast=lambda item: forecasts.append((item.calls, len(model.requests))))
    assert (first.stopped, first.samples, first.failed_samples, first.task_count) == ("budget", 4, 0, 10)
    assert forecasts == [(None, 0), (14, 3)]
    assert (await compare()).samples == 10 and len(model.requests) == 30


async def test_concurrent_comparisons_share_their_baseline(model):
    results = await asyncio.gather(compare(), compare(candidate=do.Use("clerk", "openai/large")))
    assert [result.effect for result in results] == pytest.approx([0.7, 0.7])
    assert len(model.requests) == 40


async def test_failed_runs_are_bounded_and_listed_as_regressions(model):
    def fail_where_careful_is_wrong(request):
        return (
            Error(400)
            if "careful" in str(request.messages) and "question 9" in str(request.messages)
            else respond(request)
        )

    model.respond = fail_where_careful_is_wrong
    result = await compare()
    assert (result.samples, result.failed_samples, result.effect) == (9, 1, pytest.approx(8 / 9))
    assert result.failure_bounds == pytest.approx((0.7, 0.8)) and result.low < 0.7
    assert [(task.task, task.effect) for task in result.regressions] == [("question 9", None)]


async def test_second_comparison_sends_only_the_calls_that_failed(model):
    model.respond = lambda request: Error(400) if "question 3" in str(request.messages) else respond(request)
    assert (await compare()).failed_samples == 1
    model.respond = respond
    second = await compare()
    assert (second.failed_samples, second.model_calls) == (0, 3)


async def test_placebo_has_no_effect_if_the_runs_of_a_pair_take_different_paths(model):
    """Each task's first run calls the clerk, and its second does not, or the other way around."""
    run_counts = Counter()

    def answer_sometimes(task):
        run_counts[task] += 1
        return answer(task) if (run_counts[task] + int(task[-1])) % 2 else ask(task, "You are a planner.")

    def has_no_clerk(trial):
        return trial.output.startswith("plan")

    assert (await compare(answer_sometimes, do.Prompt("clerk", "Be polite."), on=has_no_clerk)).effect == 0
    assert sum("Be polite." in str(request.messages) for request in model.requests) == 5
    table = await aio.ablate(program=answer_sometimes, tasks=TASKS, swap={"clerk": "openai/large"}, on=has_no_clerk)
    assert (table.rows[0].effect, table.rows[0].samples) == (0, 10)


@pytest.mark.parametrize("options", [{"base_url": "{url}/v1/"}, {"headers": {"x-deployment": "b"}}])
async def test_calls_to_another_server_are_not_shared(model, options):
    def ask_server(task, base_url=os.environ["OPENAI_BASE_URL"], headers=None):
        body = {"model": "small", "messages": [{"role": "system", "content": CLERK}, {"role": "user", "content": task}]}
        return get_client().post(f"{base_url.rstrip('/')}/chat/completions", json=body, headers=headers).text

    with closing(MockProvider()) as other:
        options = {
            name: value.format(url=other.url) if name == "base_url" else value for name, value in options.items()
        }
        result = await compare(ask_server, partial(ask_server, **options), tasks=TASKS[:2])
    assert (result.model_calls, len(other.requests)) == (4, 2 if "base_url" in options else 0)


async def test_crashes_that_the_measure_ignores_are_in_the_answer_and_fail_the_assertion():
    def answer_and_crash(task):
        raise KeyError(answer(task))

    result = await compare(candidate=answer_and_crash, on=lambda trial: "wrong" not in trial.output)
    assert result.effect > 0 and "only the candidate crashed in 10 pairs" in result.answer
    assert len(result.regressions) == 10 and "crashes in 10 more runs" in find_failure(result, 0.1)


async def test_failed_runs_of_a_measure_with_no_range_fail_the_assertion(model):
    result = await compare(
        on=lambda trial: None if trial.output == "right" else 90 + int(trial.task[-1]) / 10,
        candidate=do.Prompt("planner", "Go."),
    )
    assert "could have had any value" in find_failure(result, 5)


async def test_external_tool_whose_decorator_is_on_another_function_stops_the_comparison(model):
    refunds = []

    def refund_without_decorator():
        refunds.append(1)
        return "done"

    refund_without_decorator.__name__ = send_refund.__name__
    model.respond = respond_to_script
    with pytest.raises(BadInput, match="without calling the decorated function"):
        await compare(
            lambda task: run_agent(task, refund_without_decorator),
            do.Prompt("clerk", "Hi"),
            tasks=["send_refund"],
            repeats=8,
        )
    assert refunds == [1]


async def test_regression_from_a_prompt_is_attributed_to_that_prompt():
    (task,) = (await compare(candidate=do.Prompt("clerk", "Be careful."), tasks=["question 9"])).regressions
    culprit = (await aio.attribute(task.candidate_episode, on=is_right, allow=[answer])).culprit
    assert (culprit.kind, culprit.event) == ("prompt", "2.program.call1") and "Be careful." in culprit.excerpt


def test_other_fields_are_typed_metadata_and_never_part_of_the_task():
    Path("tasks.yaml").write_text("- {Task: 17, must_refuse: false, expected: 42}")
    frame = pandas.DataFrame({"Task": ["17"], "must_refuse": [False], "expected": [42]})
    for source in ("tasks.yaml", frame):
        assert [(task.value, task.metadata) for task in load_tasks(source).values()] == [
            ("17", {"must_refuse": False, "expected": 42})
        ]
    with pytest.raises(BadInput, match="no column named task"):
        load_tasks(frame.rename(columns={"Task": "question"}))


async def test_early_stop_takes_a_random_sample_of_the_tasks(model):
    tasks = [f"question {index % 8}, copy {index}" for index in range(40)]
    result = await compare(tasks=tasks, stop_early=True)
    assert (result.stopped, result.significant) == ("clear", True) and result.samples <= 16
    assert [task.task for task in result.tasks] != tasks[: result.samples]


async def test_columns_of_the_task_file_reach_the_measure_even_in_a_later_experiment():
    def is_expected(trial):
        return trial.output == trial.metadata["expected"]

    Path("tasks.csv").write_text("My tasks\nID;Task;Expected\n1;question 1;wrong\n\n2;question 9;wrong\n")
    result = await compare(tasks="tasks.csv", on=is_expected)
    assert [(task.task, task.effect) for task in result.tasks] == [("question 1", -1), ("question 9", 1)]
    candidate = result.regressions[0].candidate_episode
    undone = await aio.effect(
        candidate, use={"program": answer}, at=0, on=is_expected, allow=[answer_carefully], pairs=2
    )
    assert undone.effect == 1
    assert (await aio.verify(candidate, allow=[answer_carefully])).identical
    corrected = await compare(tasks=[{"task": "question 1", "expected": "right"}], on=is_expected)
    assert (corrected.effect, corrected.model_calls) == (1, 0)


async def test_casts_may_have_different_roles():
    class Solver(known_effects.Helper):
        sends = (known_effects.Score,)

        async def act(self, state, message, context):
            return [known_effects.Score(100 + message.worth)]

    tasks = [known_effects.Problem(worth=worth) for worth in range(6)]
    result = await compare(known_effects.ACTORS, {"solver": Solver}, tasks=tasks, on=known_effects.score)
    assert result.low < 100 < result.high < 103 and result.treated_mean == 102.5


async def test_story_settings_and_lower_is_better(model):
    model.respond = lambda request: None
    options = {
        "tasks": ["kiln", "unsent"],
        "on": fabula.measure(lower_is_better=True)(lambda trial: trial.turns),
        "model": MOCK,
    }
    result = await compare({"turns": 1, "memory": "off"}, {"turns": 2}, **options)
    assert (result.effect, len(result.regressions), result.lower_is_better) == (1, 2, True)
    assert (result.baseline, result.candidate, result.stand_in) == ("memory=off, turns=1", "turns=2", False)
    assert model.get_requests("memory") and result.model_calls <= result.forecast.calls


async def test_effect_and_ablation_pool_the_episodes_of_a_filter():
    for task in TASKS:
        await aio.run_team(build_team, task, model=MOCK, tags={"version": 1})
    options = {"on": is_right, "allow": [build_team]}
    episodes = Filter(tags={"version": 1})
    pooled = await aio.effect(episodes, do.Prompt("clerk", "Be careful."), pairs=10, stop_early=False, **options)
    assert (pooled.effect, len(pooled.tasks), len(pooled.regressions)) == (pytest.approx(0.7), 10, 1)
    table = await aio.ablate(
        episodes=episodes, swap=[("clerk", "openai/large"), ("planner", "openai/large")], **options
    )
    assert [row.effect for row in table.rows] == pytest.approx([0.7, 0])
    assert table.rows[0].low < pooled.low  # corrected for two rows
    again = await compare(build_team, build_careful_team, tasks=None, episodes=episodes, model=MOCK)
    assert [task.task for task in again.tasks] == TASKS


async def test_effect_runs_the_cast_of_one_episode_on_other_tasks():
    episode = await aio.record(answer, "question 0", tools={"*": "pure"})
    options = {"on": is_right, "allow": [answer], "tasks": TASKS, "pairs": 10, "stop_early": False}
    result = await aio.effect(episode, do.Prompt("clerk", "Be careful."), **options)
    assert (result.effect, [task.task for task in result.regressions]) == (pytest.approx(0.7), ["question 9"])
    assert (await load_log(result.pairs[0].control.episode))[0].history.tool_policy.kinds == {"*": "pure"}


async def test_effect_names_the_episodes_to_which_the_intervention_does_not_apply():
    def answer_or_skip(task):
        return answer(task) if task != "question 0" else ask(task, "You are a planner.")

    episodes = [await aio.record(answer_or_skip, task) for task in TASKS[:3]]
    result = await aio.effect(episodes, do.Prompt("clerk", "Be careful."), on=is_right, allow=[answer_or_skip], pairs=2)
    assert (result.effect, list(result.skipped)) == (1, [episodes[0].episode])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"tasks": []}, "`tasks=` is empty"),
        ({"tasks": None}, "no task to run"),
        ({"tasks": ["a", "b", "a"]}, "task 3 is listed twice, also as task 1"),
        ({"tasks": ["a", " "]}, "task 2 is empty"),
        ({"tasks": [{"task": "a", "expected": object()}]}, "not a JSON value"),
        ({"episodes": ["last"]}, "mutually exclusive"),
        ({"on": lambda: 1}, "`on=`"),
        ({"candidate": build_team}, "a program and the candidate a team"),
        ({"candidate": 3}, "`candidate=` is a int"),
        ({"candidate": "python bot.py"}, "as a list"),
        ({"candidate": ["true"]}, "contains {task}"),
        ({"candidate": do.Resample(event="1.program.call1")}, "belongs to one episode"),
        ({"baseline": {"program": answer, "use": {"clerk": "off"}}}, "to the candidate"),
        ({"baseline": None, "candidate": {"tuns": 2}, "tasks": ["kiln"]}, "no setting 'tuns'"),
        ({"html": "missing/report.html"}, "no directory"),
    ],
)
async def test_invalid_comparison_makes_no_call(model, changes, message):
    with pytest.raises(BadInput, match=message):
        await compare(**changes)
    assert model.requests == []


async def test_errors_that_need_a_run_stop_the_comparison_early(model):
    with pytest.raises(BadInput, match="the measure raised KeyError"):
        await compare(on=lambda trial: trial.metadata["expected"])
    assert len(model.requests) == 6
    with pytest.raises(BadInput, match=r"fails before its first model call.*ZeroDivisionError"):
        await compare(candidate=lambda task: 1 / 0)
    with pytest.raises(BadInput, match=r"applies to none of the runs.*'clrek' is unknown"):
        await compare(candidate=do.Prompt("clrek", "Be careful."), tasks=TASKS[:2])


def test_command_line_compares_two_commands_and_writes_a_report():
    code = """
        messages = [{"role": "system", "content": sys.argv[1]}, {"role": "user", "content": sys.argv[2]}]
        print(complete(messages)["content"])
    """
    old, new = (shlex.join(write_command(code, system, "{task}").arguments) for system in (CLERK, CAREFUL))
    Path("tasks.jsonl").write_text('"question 1"\n{"task": "question 9"}\n')
    arguments = ["--tasks", "tasks.jsonl", "--repeats", "1", "--on", f"{__name__}:is_right", "--html", "report.html"]
    result = CliRunner().invoke(build_app(), ["compare", old, new, *arguments], catch_exceptions=False)
    assert "not shown to be better" in result.stdout and "question 9" in Path("report.html").read_text()
    assert fabula.diff(*re.search(r"fabula diff (\S+) (\S+)", result.stdout).groups()).first_divergence
