"""An error that names a Python parameter shows the corresponding flag on the command line."""

import re

import pytest

import fabula
from fabula.cli.flag_names import translate_parameters
from support.commands import run_cli_error


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        pytest.param(["show", "last", "--turn", 9], "--turn: there is no turn 9", id="same_name"),
        pytest.param(["tail", "last", "--role", "nobody"], "--role: unknown role 'nobody'", id="different_name"),
        pytest.param(["fork", "last", "--at", 1, "--prompt", "architect=Be brief"], "give --at 0", id="value"),
        pytest.param(["fork", "last", "--at", 1, "--recorded-words"], "--recorded-words requires", id="special_case"),
    ],
)
def test_error_shows_the_flag_instead_of_the_parameter(arguments, expected):
    fabula.run(turns=1)

    error = run_cli_error(*arguments)

    assert expected in error
    assert not re.search(r"`\w+=", error)


def test_boolean_parameter_is_named_by_the_api_and_translated_by_the_command_line():
    fabula.export_log(fabula.run(turns=1).episode, "log.jsonl")

    with pytest.raises(fabula.BadInput, match="give `force=True` to replace it"):
        fabula.export_log("last", "log.jsonl")
    assert "give --force to replace it" in run_cli_error("export", "last", "--out", "log.jsonl")


def test_python_call_in_a_message_becomes_a_command():
    message = 'use `fabula.fork("0123456789ab-1", at=3, model=MODEL)`; `fabula.show(EP).calls` lists them'
    expected = "use `fabula fork 0123456789ab-1 --at 3 --model MODEL`; `fabula show EP --calls` lists them"
    assert translate_parameters(message) == expected
