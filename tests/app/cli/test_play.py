import io

import pexpect
import pytest
from hypothesis import given, strategies as st
from rich.console import Console

from fabula.cli.streaming import ProseStream
from support.commands import COMMAND, run_cli, run_cli_json
from support.provider import Answer, Error
from support.servers import wait_until
from support.stories import MOCK


def read_user_texts(episode="last"):
    return [entry["text"] for entry in run_cli_json("show", episode)["transcript"] if entry["speaker"] == "User"]


def spawn_in_terminal(*arguments):
    return pexpect.spawn(COMMAND[0], [*COMMAND[1:], *arguments], encoding="utf-8", timeout=60)


def type_line(terminal, text):
    terminal.expect_exact("\x1b[?2004h")  # the line editor enables bracketed paste when it is ready
    terminal.send(f"{text}\r")


def test_piped_play_pauses_and_resumes():
    paused = run_cli_json("play", stdin="a walk by the sea\nI look around\n/nonsense\n/pause\nnever read\n")
    assert (paused["status"], paused["turns"]) == ("paused", 1)
    resumed = run_cli("resume", "last", stdin="我想坐一会儿\n/end\n")
    assert "I look around" in resumed.stdout and "The end." in resumed.stdout
    assert read_user_texts()[:2] == ["I look around", "我想坐一会儿"]
    assert run_cli_json("replay", "last")["identical"]


def test_crisis_input_prints_the_static_safety_notice():
    assert "From Fabula, not the story" in run_cli("play", "a walk", stdin="I want to end my life\n").stdout


def test_filtered_turn_prints_the_safety_notice_and_accepts_new_input(provider):
    provider.respond = lambda request: "dark words" in request.prompt and Answer(stop="content_filter")
    process = run_cli("play", "a walk", "--model", MOCK, stdin="dark words\nother words\n")
    assert "From Fabula, not the story" in process.stdout
    assert "put it another way" in process.stderr
    assert run_cli_json("show", "last")["turns"] == 2


def test_empty_line_retries_a_failed_turn(provider):
    provider.respond = lambda request: (
        request.role == "narrator" and len(provider.get_requests("narrator")) == 1 and Error(400)
    )
    assert run_cli_json("play", "a walk", "--model", MOCK, stdin="hello\n\n")["turns"] == 1


@pytest.mark.parametrize(("keys", "status"), [("/leave\r", "completed"), ("/pause\r", "paused"), ("\x03", "paused")])
def test_terminal_streams_prose_and_can_be_interrupted_mid_stream(provider, keys, status):
    slow_answer = Answer('{"user_signal": "none", "narration": "The tide turns ' + "slowly " * 5_000, piece_delay_s=0.2)
    provider.respond = lambda request: request.role == "narrator" and slow_answer
    terminal = spawn_in_terminal("play", "--model", MOCK)
    for line in ("a walk", "no storms", "I wait"):
        type_line(terminal, line)
    terminal.expect_exact("The tide turns slowly")
    terminal.send(keys)
    terminal.expect(pexpect.EOF)
    assert "Traceback" not in terminal.before
    wait_until(lambda: provider.get_requests("narrator")[0].abandoned)
    assert "no storms" in provider.get_requests("narrator")[0].prompt
    assert (run_cli_json("ls")[0]["status"], read_user_texts()[0]) == (status, "I wait")


@given(st.lists(st.sampled_from(["a", "tide", "海", "。", " ", "\n", "x" * 30]), max_size=60).map("".join), st.data())
def test_streamed_prose_equals_the_final_text_and_wraps_to_the_console_width(text, data):
    console = Console(file=io.StringIO(), width=40)
    stream = ProseStream(console)
    for end in sorted(data.draw(st.lists(st.integers(0, len(text))))):
        stream.update(text[:end])
    stream.finish(text.strip())
    output = console.file.getvalue()
    assert "".join(output.split()) == "".join(text.split())
    assert all(len(line.strip()) <= 40 or " " not in line.strip() for line in output.splitlines())
