"""Detects a stateful tool whose state is shared between runs, by comparing the tools of two builds of one team."""

import dis
import gc
import itertools
import sqlite3
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from functools import _lru_cache_wrapper, lru_cache, partial
from types import CellType, CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

from fabula.agents.tools.declaration import is_external
from fabula.bus.code.references import is_constant, is_user_defined, iterate_code

_MAX_OBJECTS = 50_000  # those nearest to the tool are examined
_COLLECTION_TYPES = (dict, list, set, deque, bytearray)
_WRITE_METHODS = ("append", "extend", "add")


class _Node(NamedTuple):
    value: Any
    name: str  # the variable or attribute through which it was reached


class SharedState:
    """The objects that a tool reaches in both builds, as `first` and `second`, and that the code in `readers` reads.

    A constant table is shared harmlessly, so only a change counts. So is a list or counter that no tool reads.
    """

    def __init__(self, first: object, second: object, readers: Iterable[object]) -> None:
        self._roots, self._names = (first, second), _collect_read_names(list(readers))
        self._snapshots: dict[int, tuple[_Node, list[Any]]] = {}
        self._may_grow = False
        self._add_snapshots()

    def __bool__(self) -> bool:
        return bool(self._snapshots) or self._may_grow

    def find_change(self) -> str | None:
        """Return the name of a shared object that has changed since it was first seen, or None."""
        for node, old in self._snapshots.values():
            new = _take_snapshot(node.value, self._names) or []
            if len(new) != len(old) or not all(map(_is_unchanged, old, new, strict=True)):
                return node.name
        if self._may_grow:  # a memoized function or an import may have created an object since
            self._add_snapshots()
        return None

    def _add_snapshots(self) -> None:
        first, second = (_walk([root], self._names) for root in self._roots)
        for key, node in first.items():
            imports = _is_user_function(node.value) and bool(_scan(node.value.__code__).imports)
            self._may_grow |= imports or isinstance(node.value, _lru_cache_wrapper)
            if (
                key in second
                and key not in self._snapshots
                and (snapshot := _take_snapshot(node.value, self._names)) is not None
            ):
                self._snapshots[key] = (node, snapshot)


def reaches_external(code: object) -> bool:
    """Return True if `code` refers, directly or through the user's other code, to a function that is external."""
    return any(is_external(node.value) for node in _walk([code], _collect_read_names([code])).values())


class _Globals(NamedTuple):
    """Those of the global `variables` that `code` assigns."""

    variables: dict[str, Any]
    code: CodeType


def _collect_read_names(roots: list[object]) -> set[str]:
    """Each name that is read may lead to a method that reads further names, so repeat until none is new."""
    names: set[str] = set()
    while True:
        functions = (node.value for node in _walk(roots, names).values() if _is_user_function(node.value))
        if (found := {name for function in functions for name in _scan(function.__code__).read}) <= names:
            return names
        names |= found


def _walk(roots: list[object], names: set[str]) -> dict[int, _Node]:
    nodes, pending = dict[int, _Node](), deque(_Node(root, "its object") for root in roots)
    while pending and len(nodes) < _MAX_OBJECTS:
        node = pending.popleft()
        if (key := id(node.value.code if isinstance(node.value, _Globals) else node.value)) not in nodes:
            nodes[key] = node
            children = itertools.islice(_list_children(node, names), _MAX_OBJECTS)
            pending += (_Node(value, name) for name, value in children if not is_constant(value))
    return nodes


def _list_children(node: _Node, names: set[str]) -> Iterator[tuple[str, Any]]:
    match value := node.value:
        case _ if is_external(value):
            items = []
        case MethodType() | staticmethod() | classmethod():
            items = [value.__func__, getattr(value, "__self__", None)]
        case partial():
            items = [value.func, *value.args, *value.keywords.values()]
        case property():
            items = [value.fget]
        case _lru_cache_wrapper():
            referents = gc.get_referents(value)  # the cache is reachable in no other way
            items = [item for part in referents for item in (part.values() if type(part) is dict else [part])]
        case FunctionType() if is_user_defined(value):
            yield from _list_variables(value, names)
            items = [*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()]
        case FunctionType():
            items = [getattr(value, "__wrapped__", None)]
        case dict():
            items = list(value.values())
        case list() | set() | deque() | tuple() if not isinstance(value, _Globals):
            items = list(value)
        case _:
            items = []
    if _is_namespace(value):
        yield from _list_attributes(value, names).items()
        bases = () if isinstance(value, ModuleType) else value.__mro__[1:] if isinstance(value, type) else [type(value)]
        items += bases
    yield from ((node.name, item) for item in items)


def _list_variables(function: FunctionType, names: set[str]) -> Iterator[tuple[str, Any]]:
    scan = _scan(function.__code__)
    yield from ((name, function.__globals__.get(name)) for name in scan.loaded if name in names)
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        if name in names:
            yield from ((name, item) for item in (cell, *gc.get_referents(cell)))
    for module_name in scan.imports:  # a relative name lacks its package
        candidates = (module_name, f"{function.__globals__.get('__package__')}.{module_name}".rstrip("."))
        yield from ((module_name, sys.modules.get(candidate)) for candidate in candidates)
    if assigned := sorted(scan.assigned_globals & names):
        yield assigned[0], _Globals(function.__globals__, function.__code__)


def _is_user_function(value: object) -> bool:
    return isinstance(value, FunctionType) and is_user_defined(value)


def _is_namespace(value: object) -> bool:
    definition = value if isinstance(value, type | ModuleType) else type(value)
    return isinstance(value, SimpleNamespace) or (definition not in _COLLECTION_TYPES and is_user_defined(definition))


def _list_attributes(value: Any, names: set[str]) -> dict[str, Any]:
    """Return the attributes that code reads by name, and the methods that Python or a framework calls."""
    attributes = getattr(value, "__dict__", None)
    if attributes is None:
        attributes = {name: getattr(value, name, None) for name in getattr(value, "__slots__", ())}
    return {
        name: item
        for name, item in attributes.items()
        if name in names or (isinstance(item, FunctionType) and name in ("run", "call_tool", "__call__"))
    }


def _take_snapshot(value: Any, names: set[str]) -> list[Any] | None:
    """Return what `value` holds directly, or None if it is immutable or opaque."""
    match value:
        case _Globals(variables=variables, code=code):
            return [variables.get(name) for name in sorted(_scan(code).assigned_globals & names)]
        case dict():
            return [*value, *value.values()]
        case list() | set() | deque() | bytearray():
            return list(value)
        case CellType():
            return gc.get_referents(value)
        case sqlite3.Connection():
            return [value.total_changes]
    return list(_list_attributes(value, names).values()) if _is_namespace(value) else None


def _is_unchanged(old: object, new: object) -> bool:
    """Creating a library's object on first use, such as an HTTP client, is no change of state."""
    is_initialized = old is None and not is_constant(new) and _take_snapshot(new, set()) is None
    return old is new or is_initialized or (is_constant(old) and is_constant(new) and old == new)


class _Scan(NamedTuple):
    loaded: list[str]
    read: set[str]
    assigned_globals: set[str]
    imports: list[str]


@lru_cache(maxsize=1_024)
def _scan(root: CodeType) -> _Scan:
    """A name is not read by `name.append(x)`, `name += 1` or `name[key] += 1`."""
    instructions = [item for code in iterate_code(root) for item in dis.get_instructions(code)]
    scan = _Scan([], set(), {item.argval for item in instructions if item.opname == "STORE_GLOBAL"}, [])
    scan.imports.extend(item.argval for item in instructions if item.opname == "IMPORT_NAME")
    scan.read.update(item.argval for item in instructions if item.opname == "IMPORT_FROM")
    for index, item in enumerate(instructions):
        if item.opname in ("LOAD_GLOBAL", "LOAD_DEREF", "LOAD_ATTR"):
            scan.loaded.append(item.argval)
            first, second = (*instructions[index + 1 : index + 3], item, item)[:2]
            is_method = first.opname == "LOAD_ATTR" and first.argval in _WRITE_METHODS
            is_increment = first.opname.startswith("LOAD_") and (
                second.argrepr == "+=" or (second.opname, second.arg) == ("COPY", 2)
            )
            if not (is_increment or is_method):
                scan.read.add(item.argval)
    return scan
