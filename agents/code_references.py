"""Expands a reference to a whole cast or module into the user code that it contains."""

import inspect
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from types import LazyImportType, ModuleType
from typing import Any

from fabula.agents.story_actor import StoryActor
from fabula.agents.user_code import (
    UserCode,
    get_code_name,
    import_object,
    is_actor,
    is_code_reference,
    resolve_user_code,
)
from fabula.bus.errors import BadInput
from fabula.bus.runtime.actor import Actor


def load_cast(cast: str | Mapping[str, str | UserCode]) -> dict[str, str | UserCode]:
    """Return the actors of `cast` by role. Raise BadInput unless it is a mapping, or a `module:object` that names one.

    An instance in a named mapping is returned as `module:object.role`, so that several can share a class.
    """
    reference = cast.strip() if isinstance(cast, str) else ""
    actors = import_object(reference) if ":" in reference else cast
    if not isinstance(actors, Mapping):
        fix = f"`actors={{ROLE: {reference}}}`" if is_actor(actors) and reference else "module:object for one"
        raise BadInput(f"`actors=`: {cast!r} is not a mapping of roles to actors; give {fix}")
    return {
        role: f"{reference}.{role}" if reference and isinstance(actor, Actor) else actor
        for role, actor in actors.items()
    }


def expand_allowed_code(reference: str | UserCode) -> tuple[dict[str, UserCode], dict[str, UserCode]]:
    """Return the code that `reference` names, and the code that it only implies, each by its name in a log.

    `reference` is an actor, agent, team, factory, cast or module, as an object or by name.
    """
    target = import_object(reference.strip(), allows_module=True) if isinstance(reference, str) else reference
    if isinstance(target, ModuleType):
        return {}, _add_aliases(dict(_iter_module_code(target)))
    if isinstance(target, Mapping):
        code_by_name = _resolve_cast_code(filter(is_code_reference, load_cast(reference).values()))
        return code_by_name, _add_aliases(code_by_name)
    name, code = resolve_user_code(reference)
    return {name: code}, {get_code_name(code): code}


def _resolve_cast_code(choices: Iterator[str | UserCode]) -> dict[str, UserCode]:
    code_by_name: dict[str, UserCode] = {}
    for name, code in map(resolve_user_code, choices):
        if code_by_name.setdefault(name, code) is not code:
            raise BadInput(f"`allow=`: two actors of the cast are both named {name}; give the cast as module:object")
    return code_by_name


def _iter_module_code(module: ModuleType) -> Iterator[tuple[str, UserCode]]:
    """Yield the code in the globals of `module`, and the actors of its casts. This imports nothing."""
    for attribute, value in list(vars(module).items()):
        name = f"{module.__name__}:{attribute}"
        # A global can be a proxy that raises on any access, or an invalid actor that the log does not name.
        with suppress(Exception):
            if type(value) is LazyImportType or attribute.startswith("__"):
                continue
            if isinstance(value, Mapping) and value and all(is_actor(v) or isinstance(v, str) for v in value.values()):
                actors = {role: actor for role, actor in value.items() if is_actor(actor)}
                yield from ((f"{name}.{role}", resolve_user_code(actor)[1]) for role, actor in actors.items())
            elif is_actor(value) or hasattr(type(value), "run_stream") or _is_factory(value, module):
                yield name, resolve_user_code(value)[1]


def _is_factory(value: Any, module: ModuleType) -> bool:
    """Return True for a function that `module` defines, so that a log cannot call one that it only imports."""
    return callable(value) and inspect.isfunction(inspect.unwrap(value)) and value.__module__ == module.__name__


def _add_aliases(code_by_name: dict[str, UserCode]) -> dict[str, UserCode]:
    """Also list code under the name that is logged when it is passed as an object, unless that name is ambiguous."""
    candidates: dict[str, dict[int, UserCode]] = defaultdict(dict)
    for code in code_by_name.values():
        if not _requires_arguments(code):  # its name in a log can only mean an instance
            candidates[get_code_name(code)][id(code)] = code
    aliases = {name: code for name, codes in candidates.items() if len(codes) == 1 for code in codes.values()}
    return code_by_name | aliases


def _requires_arguments(code: UserCode) -> bool:
    """Return True if `code` is an actor class that Fabula cannot instantiate."""
    if not isinstance(code, type) or issubclass(code, StoryActor):
        return False
    try:
        inspect.signature(code).bind()
    except TypeError:
        return True
    return False
