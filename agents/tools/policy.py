"""Resolves a tool's kind, and refuses a run that could repeat a side effect or miss a tool's state."""

import asyncio
import enum
import logging
import re
import threading
from collections.abc import Collection, Iterable, Mapping
from contextvars import ContextVar
from functools import partial
from pathlib import PurePath
from types import ModuleType
from typing import NamedTuple

from fabula.agents.tools.declaration import Declaration, is_external, parse_kind
from fabula.agents.tools.shared_state import SharedState
from fabula.agents.validation import ensure_list, split_names
from fabula.bus.code.references import is_constant, is_user_defined, iterate_references
from fabula.bus.errors import BadInput, UndeclaredTools
from fabula.bus.log.events import ToolKind, ToolPolicy, ToolsDeclared
from fabula.bus.tool_guard import ALL_TOOLS
from fabula.scenarios.errors import suggest_choices

ToolKinds = Mapping[str, str]
_LOCK_TYPES = (threading.Lock, asyncio.Lock, asyncio.Semaphore, asyncio.Event)
_STATELESS_TYPES = (type, ModuleType, partial, frozenset, frozendict, enum.Enum, re.Pattern, PurePath, logging.Logger)


class ToolInfo(NamedTuple):
    """A tool of one run. `code` is its function, or else the object that implements it.

    `version` identifies that code, and is empty if results must never be shared. `shared_state` is set by the checks
    of a stateful tool.
    """

    name: str
    declaration: Declaration | None
    code: object = None
    version: str = ""
    shared_state: SharedState | None = None

    def get_kind(self, policy: ToolPolicy) -> ToolKind | None:
        """The tool's name in `policy` overrides its decorator, which overrides `*`."""
        decorated_kind = self.declaration.kind if self.declaration else None
        return policy.kinds.get(self.name) or decorated_kind or policy.kinds.get(ALL_TOOLS)

    def is_allowed(self, policy: ToolPolicy) -> bool:
        return self.name in policy.allowed or ALL_TOOLS in policy.allowed

    @property
    def has_stub(self) -> bool:
        return bool(self.declaration and self.declaration.stub)


def parse_declarations(tools: ToolKinds | None, allow_side_effects: str | Iterable[str] = ()) -> ToolsDeclared:
    if not isinstance(tools := tools or {}, Mapping):
        raise BadInput('`tools=` must map the names of tools to kinds, as in `tools={"NAME": "pure"}`')
    allowed = ensure_list(allow_side_effects)
    if not all(isinstance(name, str) for name in [*tools, *allowed]):
        raise BadInput("`tools=` and `allow_side_effects=` take the names of tools, as strings")
    kinds = {name.strip(): parse_kind(kind, f"`tools=`: {name}") for name, kind in tools.items()}
    return ToolsDeclared(kinds, tuple(split_names(allowed)))


def check_names(declared: ToolsDeclared, tool_names: Collection[str]) -> None:
    """Raise BadInput if `declared` gives a kind to a tool that is not in `tool_names`.

    Any name may be allowed, since an external function that only other code calls is not listed as a tool.
    """
    for name in declared.kinds:
        if name != ALL_TOOLS and name not in tool_names:
            choices = suggest_choices(name, sorted(tool_names)) if tool_names else "this episode has no tools"
            raise BadInput(f"`tools=`: unknown tool {name!r}; {choices}")


def check_declared(tools: Iterable[ToolInfo], policy: ToolPolicy) -> None:
    if names := tuple(dict.fromkeys(tool.name for tool in tools if not tool.get_kind(policy))):
        raise UndeclaredTools(describe_undeclared(names), names)


def describe_undeclared(names: tuple[str, ...]) -> str:
    subject = f"the tool {names[0]} has" if len(names) == 1 else f"the tools {', '.join(names)} have"
    return (
        f'{subject} no declared kind, so running or skipping a call could be wrong; give `tools={{"{names[0]}": KIND}}`'
        f"{' for each (or * for all)' * (len(names) > 1)}, or use @fabula.tool(KIND). KIND is pure (no state, no side "
        "effect), stateful (changes only this run's state) or external (changes the outside world)"
    )


def check_fresh_state(first: ToolInfo, second: ToolInfo) -> None:
    """Raise BadInput if one stateful tool, as built for two runs, refers to mutable objects and shares them all."""
    first_state, second_state = (_find_mutable_objects(tool.code) for tool in (first, second))
    if first_state and first_state.keys() <= second_state.keys():
        raise BadInput(
            f"{first.name} is stateful, but all runs would share its state, which is a global or belongs to one team "
            "object; give a factory function that creates both the state and the tool each time it is called, or "
            "declare the tool external"
        )


def check_shared_state(tools: Iterable[ToolInfo]) -> None:
    """Raise BadInput if one of `tools` has changed state that it shares with other runs."""
    for tool in tools:
        if tool.shared_state and (name := tool.shared_state.find_change()):
            raise BadInput(
                f"{tool.name} is stateful, but it changes `{name}`, which all runs share; create that inside the "
                "factory function, with none of its parts taken from a global, or declare the tool external"
            )


def has_own_state(first: ToolInfo, second: ToolInfo) -> bool:
    """Return True if one tool, as built for two runs, refers to a mutable object that is new in each."""
    return bool(_find_mutable_objects(first.code).keys() - _find_mutable_objects(second.code).keys())


def check_replacement(role: str, replaced_tools: Iterable[ToolInfo], other_tools: Iterable[ToolInfo]) -> None:
    """Raise BadInput if the agent that `role` replaces shared state with `other_tools`, since its successor cannot."""
    replaced_ids = {key for tool in replaced_tools for key in _find_mutable_objects(tool.code)}
    for tool in other_tools:
        if not replaced_ids.isdisjoint(_find_mutable_objects(tool.code)):
            raise BadInput(
                f"the tools of {role} share state with the stateful tool {tool.name}, and those of its replacement "
                f'would not; build the team with the new {role} in a factory, and give `use={{"team": FACTORY}}`'
            )


def _find_mutable_objects(code: object) -> dict[int, object]:
    return {id(value): value for value in iterate_references(code, is_external) if _is_mutable(value)}


def _is_mutable(value: object) -> bool:
    if is_constant(value) or isinstance(value, (*_STATELESS_TYPES, *_LOCK_TYPES, ContextVar)):
        return False
    return not callable(value) or is_user_defined(type(value))
