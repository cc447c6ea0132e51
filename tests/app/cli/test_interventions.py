from pathlib import Path

import pytest

from support.commands import run_cli, run_cli_error, run_cli_json

TEAM_SOURCE = """
from autogen_agentchat.agents import AssistantAgent
from autogen_agentchat.teams import RoundRobinGroupChat

def build(client):
    return RoundRobinGroupChat([AssistantAgent("a", client), AssistantAgent("b", client)], max_turns=3)

def length(trial):
    return len(trial.transcript[-1].text)
"""


@pytest.fixture
def parent():
    return run_cli_json("run", "--turns", 4)["episode"]


def test_all_intervention_flags_combine_in_one_fork(parent):
    flags = {
        "say": "a = b: c",
        "use": "artifact=off",
        "edit": '2.narrator.1:choices=["Stay", "Go"]',
        "drop": "2.planning.1",
        "insert": 'artifact_used={"title": "Map", "action": "fold it"}',
        "patch": "pacing:missed=true",
        "world": "setting.period=1912",
        "set": "turns=5",
        "prompt": "narrator=Be brief: x=1.",
        "force": "3.memory.call1:goal=leave",
        "resample": "3.planning.call1",
    }
    fork = run_cli_json(
        "fork", parent, "--at", 2, *(argument for flag, text in flags.items() for argument in (f"--{flag}", text))
    )
    assert (fork["parent"], fork["turns"], len(fork["interventions"]), fork["unapplied"]) == (parent, 5, 11, [])
    texts = [entry["text"] for entry in run_cli_json("show", "last", "--turn", 2)["transcript"]]
    assert {"a = b: c", "1. Stay\n2. Go"} <= set(texts)
    assert run_cli_json("replay", "last")["identical"]
    assert "They part in turn 2" in run_cli("diff", "last").stdout
    assert run_cli("show", parent, "--forks").stdout.splitlines()[1].startswith(f"  {fork['episode']}")
    assert "(forced)" in run_cli("show", "last", "--why", "3.memory.1").stdout
    assert "--with-forks" in run_cli_error("delete", parent, "--yes")


def test_fork_with_play_reads_user_input_from_the_cut_point(parent):
    fork = run_cli_json("fork", parent, "--at", 4, "--play", stdin="my own ending\n")
    assert (fork["status"], fork["parent"]) == ("completed", parent)


def test_effect_and_ablate_print_the_forecast_and_the_offline_model_caveat(parent):
    process = run_cli("effect", parent, "--at", 3, "--say", "No", "--pairs", 6)
    assert "At most 12 runs" in process.stderr and "stand-in took part" in process.stdout
    estimate = run_cli_json("effect", parent, "--at", 3, "--say", "No", "--pairs", 6, "--on", "StoryQ")
    assert estimate["low"] <= estimate["effect"] <= estimate["high"]
    assert (estimate["samples"], estimate["model_calls"]) == (6, 0)
    table = run_cli("ablate", "kiln", "joiner", "--turns", 2, "--off", "memory", "--swap", "pacing=model").stdout
    assert all(text in table for text in ("memory=off", "pacing=model", "stand-in took part"))


def test_user_team_supports_run_replay_and_effect():
    Path("mine.py").write_text(TEAM_SOURCE)
    assert run_cli_json("run", "--team", "mine:build", "--task", "Talk")["turns"] == 3
    assert "--allow mine:build" in run_cli_error("fork", "last")
    assert run_cli_json("replay", "last", "--allow", "mine:build")["identical"]
    estimate = run_cli_json(
        "effect", "last", "--edit", "3.team.2:text=x", "--on", "mine:length", "--allow", "mine:build"
    )
    assert (estimate["treated_mean"], estimate["significant"]) == (1, True)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["--edit", "2.memory.1"], "is not EVENT:PATH=VALUE"),
        (["--do", "none.yaml"], "No such file"),
        (["--at", "x"], "ids look like"),
    ],
)
def test_invalid_fork_flag_prints_one_line(parent, arguments, expected):
    assert expected in run_cli_error("fork", parent, *arguments)
