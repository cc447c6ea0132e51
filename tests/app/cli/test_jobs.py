"""End-to-end workflows, which run the follow-up commands that each command suggests."""

import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

import fabula as api
from fabula import BadInput
from support.commands import run_cli, run_cli_error, run_cli_json, start_cli
from support.provider import Answer, Error
from support.stories import MOCK, is_narrator_turn

IMPLICIT_REGRET = "Wish we hadn't gone. I spent most of it in the room with an ice pack."


def test_suggested_commands_diagnose_and_recover_from_an_invalid_answer(provider):
    provider.respond = lambda request: (
        request.body["model"] == "mock" and is_narrator_turn(request, 2) and Answer("lol <<<")
    )
    stderr = run_cli("run", "--turns", 3, "--model", MOCK, code=1).stderr

    failures = run_cli(*re.search(r"fabula (tail .*)", stderr)[1].split()).stdout
    assert re.search(r"2\.narrator\.call1 .* openai/mock: .* lol <<<\n.* invalid answer", failures)
    assert [call["status"] for call in run_cli_json("show", "last", "--turn", 2)["calls"]] == ["unusable"] * 3
    assert "answer (unusable)" in run_cli("show", "last", "--call", "2.narrator.call3").stdout
    assert "--at 2` can change that turn" in run_cli_error("intervene", "last", "--use", "narrator=openai/other")
    assert run_cli("resume", "last", code=1).stderr.count("tries again") == 2

    fork_command = re.search(r"fabula (fork .*)", stderr)[1].replace("MODEL", "openai/other")
    assert run_cli_json(*fork_command.split())["status"] == "completed"


def test_effect_rejects_a_fork_that_already_has_the_intervention():
    parent = api.run(turns=2).episode
    fork = api.fork(parent, at=1, use={"memory": "off"}).episode
    assert api.diff(fork).a.episode == parent
    with pytest.raises(BadInput, match=f"did you mean its parent, {parent}"):
        api.effect("last", at=1, use={"memory": "off"})


def test_sweep_accepts_a_design_as_a_dict(provider):
    design = {"models": ["openai/a", "openai/b"], "judges": MOCK, "user": MOCK, "personas": "kiln", "turns": 1}
    assert api.sweep(design).verdicts_done == 2
    assert {row.model for row in api.report(design).models} == {"openai/a", "openai/b"}


def play_travel_episode():
    with api.life_play("Away a\xa0week, somewhere quiet", domain="travel") as trip:
        trip.say("I love nature and quiet")
        while not trip.ended:
            trip.say("Sounds lovely, let's do it")
    assert api.state(trip.episode, "memory").view.world["duration_days"] == 7
    return trip.episode


@pytest.mark.parametrize("flags", [["--about", "knee pain"], ["--model", MOCK]])
def test_feedback_without_keywords_is_attributed_and_repaired(provider, flags):
    answer_fields = dict.fromkeys(("manual_correction", "reengagement", "complaint_or_undo", "trust_delta"), "none")
    answer_fields |= {"adoption": "no", "regret": "high", "goal_progress": "low", "about": ["knee_pain"]}
    provider.respond, episode = lambda request: request.answer(**answer_fields), play_travel_episode()
    assert "with --about and one of: quiet" in run_cli("feedback", episode, IMPLICIT_REGRET).stderr
    assert "external_world_shock (confidence" not in run_cli("attribute", episode).stdout

    assert "It is about: knee_pain" in run_cli("feedback", episode, IMPLICIT_REGRET, *flags).stdout

    attribution = run_cli("attribute", episode)
    assert attribution.stdout.startswith("Cause: missing_or_bad_clarification")
    run_cli(*re.search(r"fabula (life repair .*)", attribution.stderr)[1].split())
    assert "health" in Path("habits.yaml").read_text()


@pytest.mark.parametrize(
    ("text", "about", "expected_note"),
    [
        ("Never again. It was heaving, and nothing like the quiet I asked for.", "low_crowd", "single out a cause"),
        ("It cost more than I could afford.", "saving_up", "does not say how it went"),
    ],
)
def test_critic_requests_review_instead_of_blaming_the_user_on_weak_feedback(text, about, expected_note):
    episode = play_travel_episode()
    assert ("quiet" in api.feedback(episode, text, about=about).about) == ("quiet" in text)
    finding = api.attribute(episode)
    assert finding.needs_human_review and expected_note in finding.note
    assert not {"user_goal_drift", "external_world_shock"} & set(finding.causes)


def test_script_exits_on_an_exception_while_a_worker_runs_its_episode(provider):
    provider.delay_s = lambda request: 60
    script = (
        "import asyncio, fabula\n"
        "async def main():\n"
        "    started = asyncio.Event()\n"
        f"    task = asyncio.create_task(fabula.aio.run(model={MOCK!r}, on_event=lambda *_: started.set()))\n"
        "    await started.wait()\n"
        "    await asyncio.sleep(0.5)\n"
        "    raise ValueError('my own')\n"
        "asyncio.run(main())"
    )
    with api.worker():
        process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=60)
    assert process.stderr.endswith("ValueError: my own\n")
    assert api.ls()[0].status == "paused"


def test_feedback_reports_a_model_failure_and_falls_back_to_keywords(provider):
    provider.respond, episode = lambda request: Error(400, "out of order"), api.run(turns=1).episode
    process = run_cli("feedback", episode, "I regret it, 1 out of 5", "--model", MOCK)
    assert "out of order), so keywords did" in process.stderr
    assert "explicit_satisfaction 1, regret 0.85" in process.stdout


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_single_signal_interrupts_a_long_computation(signal_number):
    process = start_cli("life", "bench", "--issues", 2_000)
    time.sleep(3)
    process.send_signal(signal_number)
    assert "Traceback" not in process.communicate(timeout=30)[1]
    assert process.returncode == 130
