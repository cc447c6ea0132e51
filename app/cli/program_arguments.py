"""Parses the user's program on the command line: `-- COMMAND`, `--function`, and the value of `--use program=`."""

import re
import shlex
import shutil
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO

from typer import Context
from typer.core import TyperCommand

from fabula.bus.errors import BadInput
from fabula.cli.process import run_async
lazy from fabula.agents.command import Command
lazy from fabula.agents.models.choice import OFFLINE
lazy from fabula.agents.program.messages import PROGRAM
lazy from fabula.agents.roles import OFF
lazy from fabula.agents.user_code import import_object, is_code_reference
lazy from fabula.engine.config import load_config
lazy from fabula.engine.logs import get_source_path, load_log
lazy from fabula.engine.runtime import open_for_reading
lazy from fabula.scenarios.documents import SUFFIXES
lazy from fabula.scenarios.persona import list_builtin_personas

_SEPARATOR = "--"
_SINGLE_RUNS = ("record", "replay", "resume", "fork")  # these pass the program's output through
_ACCEPTING_SUBCOMMANDS = (*_SINGLE_RUNS, "effect", "ablate", "attribute", "serve")
_META_KEY = "fabula.program"
_ALLOW_HELP = "For a recorded program, give its command after --. A log never causes a command to run."


class Subcommand(TyperCommand):
    """Removes `-- COMMAND` from the arguments, and adds it as a `Command` to the parameter `allow`, if there is one.

    Words after `--` that fill the subcommand's own positional parameters keep that meaning.
    """

    def __init__(self, name: str | None, **options: Any) -> None:
        super().__init__(name, **options)
        self._accepts_program = name in _ACCEPTING_SUBCOMMANDS
        self._has_allow = any(parameter.name == "allow" for parameter in self.params)
        if self._accepts_program and self._has_allow:
            self.epilog = _ALLOW_HELP

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        return [*super().collect_usage_pieces(ctx), *["[-- COMMAND [ARG]...]"] * self._accepts_program]

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        own_arguments, words = self._split_arguments(args)
        remaining = super().parse_args(ctx, own_arguments)  # first, so that --help has priority
        if words is None:
            return remaining
        if not self._accepts_program:
            names = ", ".join(_ACCEPTING_SUBCOMMANDS)
            raise BadInput(f"{self.name} takes no program; -- COMMAND applies only to {names}")
        if not (words and words[0].strip()):
            raise BadInput("the command after -- is empty; write it like -- python bot.py")
        if episode := ctx.params.get("episode") or next(iter(ctx.params.get("episodes") or ()), None):
            run_async(_check_is_program(episode))
        output = get_output(json=ctx.params["json"]) if self.name in _SINGLE_RUNS else None
        ctx.meta[_META_KEY] = command = Command(words, output=output)
        if self._has_allow:
            ctx.params["allow"] = [*(ctx.params["allow"] or ()), command]
        return remaining

    def _split_arguments(self, arguments: list[str]) -> tuple[list[str], list[str] | None]:
        """Return the subcommand's own arguments, and the program's words, or None if no program is given."""
        index, given = self._find_separator(arguments)
        if index is None:
            return arguments, None
        before, after = arguments[:index], arguments[index + 1 :]
        positionals = [parameter for parameter in self.params if parameter.param_type_name == "argument"]
        if any(parameter.nargs < 0 for parameter in positionals):
            is_program = self._accepts_program and not any(map(_is_persona, [*given, *after[:1]]))
            return (before, after) if is_program else (arguments, None)
        unfilled_count = max(len(positionals) - len(given), 0)
        if not self._accepts_program:
            if len(after) <= unfilled_count:
                return arguments, None
            return arguments[: index + 1 + unfilled_count], after
        if not unfilled_count:
            return before, after
        if len(after) <= unfilled_count:
            return arguments, None
        if after[unfilled_count] == _SEPARATOR:
            return arguments[: index + 1 + unfilled_count], after[unfilled_count + 1 :]
        return before, after  # Typer reports the missing argument

    def _find_separator(self, arguments: Sequence[str]) -> tuple[int | None, list[str]]:
        """Return the index of the first `--` that is no option's value, and the positionals before it."""
        options = (parameter for parameter in self.params if parameter.param_type_name == "option")
        flags_with_value = {flag for option in options if not getattr(option, "is_flag", False) for flag in option.opts}
        remaining, positionals = enumerate(arguments), list[str]()
        for index, argument in remaining:
            if argument == _SEPARATOR:
                return index, positionals
            if argument in flags_with_value:
                next(remaining, None)
            elif argument == "-" or not argument.startswith("-"):
                positionals.append(argument)
        return None, positionals


def _is_persona(word: str) -> bool:
    return Path(word).suffix.lower() in SUFFIXES or word.lower() in list_builtin_personas()


async def _check_is_program(episode: str) -> None:
    if get_source_path(episode):
        log, summary = await load_log(episode)
        episode_id = log.episode
    else:
        async with open_for_reading() as runtime:
            episode_id, summary = await runtime.store.find(episode)
    if summary.cast != PROGRAM:
        raise BadInput(f"episode {episode_id} is a {summary.cast} episode, not a recorded program; remove -- COMMAND")


def get_output(*, json: bool) -> BinaryIO:
    """Return the stream for a program's standard output."""
    return (sys.stderr if json else sys.stdout).buffer


def get_program(context: Context, function: str | None) -> Any:
    """Return the command after `--`, or else the imported `function`, or None if neither is given."""
    command = context.meta.get(_META_KEY)
    if function is None:
        return command
    if command:
        raise BadInput("--function and -- COMMAND are mutually exclusive; give one")
    if not callable(program := import_object(function.strip())):
        raise BadInput(f"--function {function!r} is not callable; give module:function")
    return program


def parse_commands(choices: Mapping[str, str], config: Path | None, output: BinaryIO | None = None) -> dict[str, Any]:
    """Return `choices` by role, with that of the role `program` as a `Command`, unless it is a model or code."""
    return {
        role: parse_program(choice, config, output) if role.lower() == PROGRAM else choice
        for role, choice in choices.items()
    }


def parse_program(text: str, config: Path | None, output: BinaryIO | None = None) -> str | Command:
    """Return `text` as a `Command`, unless it names a model or code."""
    try:
        words = shlex.split(text)
    except ValueError as error:
        raise BadInput(f"the command {text!r} is invalid ({str(error).lower()}); quote it as in a shell") from None
    if not (words and words[0].strip()):
        raise BadInput('the command of the role program is empty; write it like "program=python bot.py"')
    is_model_id = re.match(r"[\w-]+/", words[0]) and not shutil.which(words[0])
    is_name = len(words) == 1 and (
        is_code_reference(text) or text.lower() in (OFF, OFFLINE, *load_config(config).models)
    )
    return text if is_model_id or is_name else Command(words, output=output)
