"""Builds the first events of a program's episode from the arguments of `record`."""

import inspect
from collections.abc import Sequence
from functools import partial
from types import FunctionType, MethodType
from typing import Any

import msgspec
from msgspec import UNSET
from msgspec.structs import replace

from fabula.agents.command import Command
from fabula.agents.kind import StartRequest
from fabula.agents.program.kind import get_default_timeout_s
from fabula.agents.program.messages import PROGRAM
from fabula.agents.registry import get_kind
from fabula.agents.tools.policy import ToolKinds, parse_declarations
from fabula.agents.user_code import UserCode, is_actor, is_code_reference
from fabula.bus.errors import BadInput
from fabula.bus.log.events import Message, Seconds, Start, ToolPolicy
from fabula.engine.role_resolver import RoleResolver
from fabula.engine.tags import TagValues, add_start_tags


def build_program_start(
    resolver: RoleResolver,
    program: UserCode,
    task: Any,
    seed: int,
    tags: TagValues | None,
    tools: ToolKinds | None,
    timeout_s: float | None,
) -> tuple[Start, list[Message]]:
    """Raise BadInput if an argument is invalid."""
    is_reference = isinstance(program, str) and is_code_reference(program) and " " not in program.strip()
    code = Command(program) if isinstance(program, Sequence) and not is_reference else program
    is_function = isinstance(inspect.unwrap(code), FunctionType | MethodType | partial)  # type: ignore[arg-type]
    if not (is_reference or is_function or isinstance(code, Command) or is_actor(code) or hasattr(code, "run_stream")):
        raise BadInput(f"`program=` is a {type(program).__name__}; give a function, or a command as a list of strings")
    start, inputs = get_kind(PROGRAM).build_start(resolver, StartRequest(task, seed, {PROGRAM: code}))
    spec, kinds = start.roles[PROGRAM], parse_declarations(tools).kinds
    if (timeout_s := get_default_timeout_s(code) if timeout_s is None else timeout_s) is not None:
        try:
            spec = replace(spec, supervision=replace(spec.supervision, timeout_s=msgspec.convert(timeout_s, Seconds)))
        except msgspec.ValidationError:
            raise BadInput(f"`timeout_s=` is {timeout_s!r}; give over 0 and at most 86,400 seconds") from None
    policy = ToolPolicy(kinds) if kinds else UNSET
    return add_start_tags(replace(start, roles={PROGRAM: spec}, tools=policy), tags), inputs
