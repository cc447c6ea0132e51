"""Translates the Python parameters that a message names into the command line's flags.

This relies on each command naming its parameters as the Python API does, even where the flag is spelled differently.
"""

import logging
import re
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import Any

from fabula.bus.errors import PARAMETER_REFERENCE

_MAPPING_ITEM = re.compile(r'\{"?([^":{}]+)"?: "?([^"]*)"?\}')
# References whose flag takes another value or unit. `name=` matches only a reference without a value.
_SPECIAL_CASES = {
    "user=person": "--play",
    "user=recorded": "--recorded-words",
    "older_than_s=": "--older-than",
    "allow=COMMAND": "-- COMMAND",
    "program=": "-- COMMAND",
    "episodes=": "EP",
    'use={"program": NEW_CODE}': '--use "program=NEW COMMAND"',
    'swap={"program": NEW_CODE}': '--swap "program=NEW COMMAND"',
    'control={"program": OLD_CODE}': '--control "program=OLD COMMAND"',
}
_COMMANDS = {
    "`fabula.call(EP, ID)`": "`fabula show EP --call ID`",
    "`fabula.show(EP).calls`": "`fabula show EP --calls`",
}
_FORK_CALL = re.compile(r'`fabula\.fork\("([\w-]+)"((?:, \w+=\w+)*)\)`')
# By parameter name, or by `name=False` for a negative flag. Any command may print a reason that refers to these.
_COMMON_FLAGS = {"tools": "--tool", "timeout_s": "record --timeout"}
_get_flags: Callable[[], dict[str, str]] = _COMMON_FLAGS.copy


def register_flags(build_root: Callable[[], Any], arguments: Sequence[str]) -> None:
    """Register the spelling of each parameter of the subcommand that `arguments` select.

    `build_root` returns the Typer group of all commands, and is called only when a message names a parameter.
    """
    global _get_flags
    _get_flags = cache(lambda: _collect_flags(build_root(), arguments))


def _collect_flags(root: Any, arguments: Sequence[str]) -> dict[str, str]:
    """Messages can also refer to other commands, so their flags are included if they are spelled like the parameter."""
    flags = _COMMON_FLAGS | {name: flag for name, flag in _iter_flags(root) if flag == f"--{name.replace('_', '-')}"}
    command = root
    for argument in arguments:
        command = getattr(command, "commands", {}).get(argument, command)
    return flags if hasattr(command, "commands") else flags | dict(_iter_flags(command))


def _iter_flags(command: Any) -> Iterator[tuple[str, str]]:
    for subcommand in getattr(command, "commands", {}).values():
        yield from _iter_flags(subcommand)
    for parameter in command.params:
        is_positional = parameter.param_type_name == "argument"
        yield parameter.name, (parameter.metavar or parameter.name) if is_positional else parameter.opts[0]
        yield from ((f"{parameter.name}=False", flag) for flag in parameter.secondary_opts)


def translate_parameters(message: str) -> str:
    """Return `message` with `max_calls=5` as --max-calls 5, and `force=True` as --force. Keep one with no flag."""

    def format_flag(match: re.Match[str]) -> str:
        (name, value), flags = match.groups(), _get_flags()
        if flag := (_SPECIAL_CASES | flags).get(f"{name}={value}"):
            return flag
        if name not in flags or value == "False":
            return match[0]
        return f"{flags[name]} {'' if value == 'True' else _MAPPING_ITEM.sub(r'\1=\2', value)}".rstrip()

    for call, command in _COMMANDS.items():
        message = message.replace(call, command)
    message = _FORK_CALL.sub(
        lambda call: f"`fabula fork {call[1]}{call[2].replace(', ', ' --').replace('=', ' ')}`", message
    )
    return PARAMETER_REFERENCE.sub(format_flag, message)


def translate_log_record(record: logging.LogRecord) -> bool:
    """Apply `translate_parameters` to `record` in place. As a logging filter, it accepts every record."""
    record.msg, record.args = translate_parameters(record.getMessage()), ()
    return True
