import csv
import json
import shutil
import subprocess
from pathlib import Path

import pytest

from fabula import BadInput, aio
from fabula.lab.experiments.sweep_report_files import format_scores_csv, render_report_page
from support.commands import run_cli, run_cli_json, start_cli
from support.provider import Error
from support.servers import wait_until

DESIGN = {
    "models": ["openai/a", "openai/b"],
    "judges": ["openai/j", "openai/k"],
    "personas": ["kiln", "drought"],
    "turns": 2,
    "user": "openai/a",
}
SCRIPT = "<script>document.title='hacked'</script>"


def write_design(**changes):
    Path("sweep.json").write_text(json.dumps(DESIGN | changes))
    return "sweep.json"


def get_model_requests(provider, model):
    return [request for request in provider.requests if request.body["model"] == model]


async def test_rerun_skips_completed_work_and_new_judge_scores_existing_stories(provider):
    forecast = (await aio.sweep(write_design(), dry_run=True)).forecast
    assert provider.requests == []
    first = await aio.sweep(write_design())
    assert (first.episodes_done, first.verdicts_done, first.unfinished) == (4, 8, {})
    assert first.model_calls == len(provider.requests) == pytest.approx(forecast.calls, rel=0.2)
    assert {request.role for request in get_model_requests(provider, "b")} == {
        "architect",
        "narrator",
        "memory",
        "planning",
        "artifact",
    }
    assert not any("openai/" in request.prompt for request in provider.get_requests("judge"))
    await aio.archive()
    provider.requests.clear()
    assert (await aio.sweep(write_design())).model_calls == 0
    assert (await aio.sweep(write_design(judges=[*DESIGN["judges"], "openai/new"]))).verdicts_done == 12
    assert len(provider.requests) == len(get_model_requests(provider, "new")) == 4


def test_killed_sweep_does_not_resend_recorded_calls(provider):
    provider.delay_s = lambda request: 0.02
    with start_cli("sweep", write_design()) as process:
        wait_until(lambda: len(provider.requests) > 30)
        process.kill()
    recorded_calls = sum(summary["model_calls"] for summary in run_cli_json("ls"))
    resumed = run_cli_json("sweep", "sweep.json")
    assert recorded_calls > 20 and resumed["unfinished"] == {}
    assert recorded_calls + resumed["model_calls"] == run_cli_json("sweep", write_design(seed=1))["model_calls"]


async def test_max_calls_is_enforced_and_fleet_completes_remaining_work(provider):
    stopped = await aio.sweep(write_design(), max_calls=20)
    assert len(provider.requests) == stopped.model_calls == 20 and sum(stopped.unfinished.values()) == 12
    async with aio.worker() as worker:
        assert (await aio.sweep(write_design())).unfinished == {}
    assert worker.info.tally.stops == {"completed": 12}


async def test_failed_stories_and_verdicts_are_counted_and_retried(provider):
    def respond(request):
        return (request.body["model"], request.role) in (("b", "narrator"), ("k", "judge")) and Error(400)

    provider.respond = respond
    result = await aio.sweep(write_design())
    assert result.verdicts_done == 2 and any(
        reason.startswith("openai/k: judge failed") for reason in result.unfinished
    )
    report = await aio.report(write_design())
    assert [(estimate.model, estimate.episodes, estimate.unscored) for estimate in report.calibration.models] == [
        ("openai/a", 2, 0),
        ("openai/b", 0, 2),
    ]
    assert report.missing_verdicts == {"openai/k": 2} and report.calibration.models[0].level_with == []
    assert report.models[1].statuses == {"failed": 2} and "2 failed" in render_report_page(report)
    provider.respond = lambda request: None
    assert (await aio.sweep(write_design())).unfinished == {}


async def test_report_recovers_judge_offsets_model_statistics_and_scaffold_effect(provider):
    def respond(request):
        model = request.body["model"]
        if request.role == "narrator":
            narration = "Fine words" if model == "a" and "REMEMBERED" in request.prompt else "Dull words"
            changes = [] if model == "a" else [{"kind": "place", "what": "Onwards"}]
            return request.answer(narration=narration, changes=changes)
        if request.role == "memory":
            return request.answer(goal="REMEMBERED")
        if request.role == "judge":
            score = 2 + 2 * ("Fine words" in request.prompt) + (model == "k")
            flaws = [{"label": "platitude", "turn": 2, "quote": "Dull words"}]
            return request.answer(
                **{name: score for name in request.fields if name not in ("assessment", "flaws", "reuse_intent")},
                reuse_intent=3,
                flaws=flaws,
            )

    provider.respond = respond
    await aio.sweep(design_path := write_design(variants={"no memory": {"memory": "off"}}))
    report = await aio.report(design_path)
    best, worst = report.calibration.models
    assert (best.model, best.level_with) == ("openai/a", [])
    assert [estimate.dimensions["story_q"].score for estimate in (best, worst)] == pytest.approx([4.5, 2.5], abs=0.05)
    assert [judge.offset for judge in report.calibration.judges] == pytest.approx([-5 / 11, 5 / 11], abs=0.02)
    assert [(statistics.respected, statistics.moments, statistics.labels) for statistics in report.models] == [
        (1, 1, {}),
        (0, 1, {"platitude": 4}),
    ]
    assert (report.scaffold[0].effect, report.scaffold[0].samples) == (-1, 4)
    assert "Dull words" in [entry.text for entry in report.flags[0].said]
    assert report.frame().shape == (4 * 2 * 11, 6)


async def test_report_escapes_untrusted_text_in_html_and_csv(provider, tmp_path):
    flaws = [{"label": "platitude", "turn": 1, "quote": SCRIPT}]
    changes = {"narrator": {"narration": SCRIPT}, "judge": {"flaws": flaws}}
    provider.respond = lambda request: request.answer(**changes.get(request.role, {}))
    Path("p.json").write_text(json.dumps({"id": "=1+1;@x", "emotional_need": "Rest"}))
    await aio.sweep(design_path := write_design(personas=["p.json"], name=SCRIPT))
    report = await aio.report(design_path)
    assert list(csv.reader(format_scores_csv(report).splitlines()))[1][1] == "'=1+1;'@x"
    (page := tmp_path / "page.html").write_text(render_report_page(report))
    assert "<script" not in page.read_text()
    if not (browser := shutil.which("chromium")):
        pytest.skip("the DOM assertions require Chromium")
    flags = ["--headless", "--no-sandbox", f"--user-data-dir={tmp_path / 'browser'}", "--dump-dom"]
    dom = subprocess.run([browser, *flags, page.as_uri()], capture_output=True, text=True, check=True).stdout
    assert "<title>&lt;script&gt;" in dom and dom.count("<details>") == len(report.flags) == 4


async def test_same_family_judge_is_flagged_through_model_alias(provider):
    Path("fabula.toml").write_text('[models.writer]\nmodel = "openai/gpt-a"\n[models.critic]\nmodel = "openai/gpt-b"')
    await aio.sweep(design_path := write_design(models=["writer"], judges=["critic"], turns=1))
    assert (await aio.report(design_path)).calibration.judges[0].same_family == ["writer"]


def test_report_csv_calibrates_to_same_leaderboard(provider):
    run_cli("sweep", write_design())
    report = run_cli_json("report", "sweep.json", "--csv", "scores.csv")
    assert run_cli_json("calibrate", "scores.csv")["models"] == report["calibration"]["models"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"models": ["openai/a", "OpenAI/a"]}, "models: two of them are the same"),
        ({"user": ""}, "'user' is missing"),
        ({"judges": ["gpt"]}, "judges: unknown model"),
        ({"judges": ["anthropic/large"]}, "needs a key"),
        ({"personas": ["klin"]}, "did you mean 'kiln'"),
        ({"variants": {"mine": {"memory": "os:system"}}}, "cannot cause an import"),
        ({"variants": {"same": {"memory": "layered"}}}, "is the full cast"),
        ({"repeats": 1_000, "personas": []}, "the limit is 20,000"),
    ],
)
async def test_invalid_design_is_rejected_before_any_call(provider, monkeypatch, changes, message):
    monkeypatch.delenv("ANTHROPIC_BASE_URL")
    with pytest.raises(BadInput, match=message):
        await aio.sweep(write_design(**changes))
    assert provider.requests == []
