"""The flags for tools, and the commands that answer a team."""

import io
import json
import os
import signal
import sys
from pathlib import Path

import pexpect
import pytest
from typer.main import get_command

import fabula
from fabula.cli.flag_names import register_flags
from fabula.cli.main import build_app
from fabula.cli.terminal import format_message
from support.commands import COMMAND

CHAT, WITH_TOOL = "support.asking_teams:build_chat", "support.asking_teams:build_with_tool"


@pytest.fixture
def run_command(capsys, monkeypatch):
    """Return a function that runs a command in this process, which avoids importing AutoGen for each."""
    command = get_command(build_app())

    def run(*arguments):
        register_flags(lambda: command, arguments)
        assert not command(list(arguments), standalone_mode=False)
        return capsys.readouterr()

    monkeypatch.setattr(sys, "stdin", io.StringIO())
    return run


def test_team_without_a_terminal_exits_successfully_and_says_how_to_answer(run_command):
    output = run_command("run", "--team", CHAT, "--task", "Book a room")
    assert "the team waits for user; resume with --say TEXT to answer, or --leave" in output.out
    assert f"--allow {CHAT} --say TEXT" in output.err
    result = json.loads(run_command("resume", "last", "--allow", CHAT, "--say", "Kyoto", "--json").out)
    assert (result["status"], result["awaiting"], result["turns"]) == ("paused", "user", 3)
    suggestions = run_command("resume", "last", "--allow", CHAT, "--leave").out
    assert f"--prompt 'clerk=Be brief.' --allow {CHAT}" in suggestions


def test_terminal_prompts_for_answers_and_a_killed_process_loses_none(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", f"{Path(__file__).parents[2]}{os.pathsep}{os.environ.get('PYTHONPATH', '')}")
    arguments = [*COMMAND[1:], "run", "--team", CHAT, "--task", "Book a room"]
    terminal = pexpect.spawn(COMMAND[0], arguments, encoding="utf-8", timeout=60)
    terminal.expect_exact("\x1b[?2004h")  # the line editor enables bracketed paste when it is ready
    terminal.send("Kyoto\r")
    terminal.expect_exact("\x1b[?2004h")
    terminal.kill(signal.SIGKILL)
    terminal.wait()
    terminal.close()
    assert [(result.status, result.awaiting) for result in fabula.ls()] == [("interrupted", "user")]
    result = fabula.resume("last", say="goodbye", allow=CHAT)
    assert (result.status, result.turns, result.model_calls) == ("completed", 5, 1)


def test_replay_says_whether_tools_ran(run_command):
    run_command("run", "--team", WITH_TOOL, "--task", "Price it", "--tool", "*=pure")
    replay = ("replay", "last", "--allow", WITH_TOOL)
    assert "No tool ran: the log answered 1 tool call" in run_command(*replay).out
    assert "Checked 1 of 1 tool call" in run_command(*replay, "--check-tools").out


def test_terminal_asks_for_the_kinds_of_undeclared_tools(run_command, monkeypatch):
    episode = fabula.run_team(WITH_TOOL, "Price it").episode
    fork = ("fork", episode, "--at", "1", "--allow", WITH_TOOL)
    with pytest.raises(fabula.BadInput) as error:
        run_command(*fork)
    assert "give --tool look_up=KIND" in format_message(str(error.value))
    monkeypatch.setattr(sys, "stdin", io.StringIO("clean\npure\n"))
    for stream in (sys.stdin, sys.stderr):
        monkeypatch.setattr(stream, "isatty", lambda: True, raising=False)
    output = run_command(*fork)
    assert "Unknown kind 'clean'" in output.err and "add --tool look_up=pure" in output.err
    assert "completed" in output.out


@pytest.mark.parametrize(
    ("kind", "at", "allowed", "expected"),
    [("pure", 2, (), (0, ())), ("stateful", 2, (), (2, ())), ("external", 1, ("*",), (2, ("look_up",)))],
)
def test_forecast_counts_only_tool_calls_that_execute(kind, at, allowed, expected):
    episode, prompt = fabula.run_team(WITH_TOOL, "Price it").episode, fabula.do.Prompt(role="clerk", text="Be brief.")
    options = {"tools": {"look_up": kind}, "allow_side_effects": allowed, "allow": WITH_TOOL}
    forecast = fabula.effect(episode, prompt, at=at, on="turns", pairs=1, dry_run=True, **options).forecast
    assert (forecast.tool_calls, forecast.side_effect_tools) == expected
