from pathlib import Path

import pytest
from scipy import stats

from fabula import BadInput, aio
from fabula.bus.log.summary import Usage
from fabula.lab.statistics.ablation_table import AblationRun, build_ablation_row
from fabula.policies.story.rubric import STORY_DIMENSIONS
from fabula.replay.effect import Arm, Scale
from support import stories
from support.commands import run_cli_json
from support.provider import Answer, Error


def test_interval_is_students_t_over_scenario_means():
    differences = {0: [1.0, 3.0], 1: [0.5], 2: [-1.0, 0.0, 4.0], 3: [2.5]}
    pairs = [
        tuple(AblationRun(scenario, Arm("id", utility), Usage(), Usage()) for utility in (1.0, 1.0 + difference))
        for scenario, scenario_differences in differences.items()
        for difference in scenario_differences
    ]
    row = build_ablation_row("variant", pairs, Scale(), 1)
    assert (row.low, row.high) == pytest.approx(stats.ttest_1samp([2, 0.5, 1, 2.5], 0).confidence_interval())
    assert (row.samples, row.scenarios) == (7, 4)


async def test_ablation_identifies_effective_role_and_builds_each_world_once(provider):
    def respond(request):
        if request.role == "narrator":
            return request.answer(
                narration=request.build_default_answer()["narration"] + " planned" * ("<plan>" in request.prompt)
            )
        if request.role == "judge":
            return request.answer(**dict.fromkeys(STORY_DIMENSIONS, 4 if " planned" in request.prompt else 2))

    provider.respond = respond
    table = await aio.ablate(model=stories.MOCK, turns=2)
    rows = {row.variant: row for row in table.rows}
    assert {name: row.effect for name, row in rows.items()} == (
        {"memory=off": 0, "pacing=off": 0, "planning=off": -2, "artifact=off": 0}
    )
    assert rows["planning=off"].high < 0 < rows["memory=off"].high
    assert (rows["memory=off"].calls_per_episode, rows["memory=off"].samples) == (-2, 8)
    assert len(provider.get_requests("architect")) == 8 * 7
    assert table.model_calls == len(provider.requests) <= table.forecast.calls


async def test_swap_is_a_variant_and_its_failures_are_counted(provider):
    provider.respond = lambda request: request.body["model"] == "broken" and Error(400)
    swaps = [("narrator", "openai/broken"), ("memory", "openai/small")]
    table = await aio.ablate(["kiln", "unsent"], swap=swaps, model=stories.MOCK, turns=1, repeats=2)
    assert [(row.samples, sum(row.failures.values())) for row in table.rows] == [(0, 4), (4, 0)]
    assert all(reason.startswith("variant: failed (narrator failed at turn 1") for reason in table.rows[0].failures)


async def test_max_calls_is_enforced_and_no_scenario_starts_that_it_would_cut_short(provider):
    table = await aio.ablate(model=stories.MOCK, turns=2, max_calls=60, at_once=1)
    assert 30 < len(provider.requests) <= 60 and table.stopped == "budget"
    assert all(row.samples and not row.failed_samples for row in table.rows)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"off": ["judge"]}, "needs a story's judge"),
        ({"off": ["narrator"]}, "cannot be switched off"),
        ({"use": {"memory": "off"}}, "already"),
    ],
)
async def test_invalid_variant_is_rejected_before_any_call(provider, options, message):
    with pytest.raises(BadInput, match=message):
        await aio.ablate(model=stories.MOCK, **options)
    assert provider.requests == []


async def test_rerun_sends_calls_only_for_new_variant(provider):
    first = await aio.ablate("kiln", off="memory", model=stories.MOCK, turns=2)
    request_count = len(provider.requests)
    rerun = await aio.ablate("kiln", off="memory", model=stories.MOCK, turns=2)
    assert (rerun.model_calls, len(provider.requests), rerun.rows[0].effect) == (0, request_count, first.rows[0].effect)
    extended = await aio.ablate("kiln", off="memory,planning", model=stories.MOCK, turns=2)
    assert [row.model_calls > 0 for row in extended.rows] == [False, True]
    assert len(provider.get_requests("architect")) == 7


async def test_story_with_failed_role_is_rerun(provider):
    provider.respond = lambda request: request.role == "judge" and Error(400)
    assert (await aio.ablate("kiln", off="memory", model=stories.MOCK, turns=1)).full_cast_mean is None
    provider.respond = lambda request: None
    assert (await aio.ablate("kiln", off="memory", model=stories.MOCK, turns=1)).full_cast_mean


async def test_actor_that_failed_in_every_act_has_no_effect_estimate(provider):
    provider.respond = lambda request: request.body["model"] == "broken" and Error(400)
    (row,) = (await aio.ablate("kiln", swap={"planning": "openai/broken"}, model=stories.MOCK, turns=2)).rows
    assert (row.effect, row.failures) == (None, {"variant: planning failed in every act": 1})


def test_swapped_agent_is_rerun_after_its_tool_is_edited(provider):
    def respond(request):
        if request.body.get("tools") and request.body["messages"][-1]["role"] != "tool":
            return Answer(tool_call=("look", {}))

    def run_ablation(weather):
        Path("mine.py").write_text(
            "import fabula\n"
            "from autogen_agentchat.agents import AssistantAgent\n"
            f"@fabula.tool('pure')\ndef look() -> str: return {weather!r}\n"
            "def agent(client): return AssistantAgent('a', client, tools=[look])\n"
        )
        table = run_cli_json("ablate", "kiln", "--turns", 1, "-m", stories.MOCK, "--swap", "narrator=mine:agent")
        return table["model_calls"] > 0, run_cli_json("show", table["rows"][0]["episodes"][0])["transcript"][-1]["text"]

    provider.respond = respond
    assert list(map(run_ablation, ["Rain", "Rain", "Sleet"])) == [(True, "Rain"), (False, "Rain"), (True, "Sleet")]


@pytest.mark.parametrize("treated_values", [(0, 1), (0, 0, 1), (1, 1, 1)])
def test_binary_measure_gives_a_nonzero_width_interval_within_its_range(treated_values):
    pairs = [
        tuple(AblationRun(scenario, Arm("id", utility), Usage(), Usage()) for utility in (1, value))
        for scenario, value in enumerate(treated_values)
    ]
    row = build_ablation_row("variant", pairs, Scale(), 1)
    assert -1 <= row.low < row.high <= 1
