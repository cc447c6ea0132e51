"""Finds the values that a function refers to: its closure, defaults and globals, and those of its callees."""

import dis
import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import suppress
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from fabula.bus.code.fingerprints import is_library_file

_CONSTANT_TYPES = (type(None), bool, int, float, complex, str, bytes)


def is_constant(value: object) -> bool:
    return type(value) in _CONSTANT_TYPES or (type(value) is tuple and all(map(is_constant, value)))


def iterate_references(root: object, is_leaf: Callable[[object], bool] = lambda _: False) -> Iterator[object]:
    """Yield `root` and each value that its code names, following only the user's functions, classes and modules.

    A variable that the code assigns is also yielded as its container: a closure cell, or the module's globals.
    """
    pending, visited = [root], dict[int, object]()
    while pending:
        if id(value := pending.pop()) not in visited:
            visited[id(value)] = value
            yield value
            pending += () if value is not root and is_leaf(value) else _list_direct_references(value)


def iterate_code(code: CodeType) -> Iterator[CodeType]:
    """Yield `code` and that of the functions and generator expressions that are nested in it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from iterate_code(constant)


def is_user_defined(definition: object) -> bool:
    """Return True for a function, class or module that belongs neither to an installed library nor to Fabula."""
    module = inspect.getmodule(definition)
    if module and module.__name__.partition(".")[0] == "fabula":
        return False
    if isinstance(definition, FunctionType):
        return not is_library_file(definition.__code__.co_filename)
    file_name = getattr(module, "__file__", None)
    return not is_library_file(file_name) if file_name else getattr(module, "__name__", "") == "__main__"


def _list_direct_references(value: object) -> list[Any]:
    match value:
        case MethodType():
            return [value.__self__, value.__func__]
        case functools.partial():
            return [value.func, *value.args, *value.keywords.values()]
        case FunctionType() if is_user_defined(value):
            return _list_function_references(value)
    return [value.__wrapped__] if callable(value) and hasattr(value, "__wrapped__") else []


def _list_function_references(function: FunctionType) -> list[Any]:
    names, assigned_cells, assigns_globals = _read_names(function.__code__)
    references = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    references += (function.__globals__[name] for name in names if name in function.__globals__)
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # the cell is empty
            references += [cell.cell_contents, cell] if name in assigned_cells else [cell.cell_contents]
    namespaces = [value for value in references if isinstance(value, ModuleType | type) and is_user_defined(value)]
    references += (vars(namespace)[name] for namespace in namespaces for name in names if name in vars(namespace))
    return [*references, function.__globals__] if assigns_globals else references


@functools.lru_cache(maxsize=1_024)
def _read_names(root: CodeType) -> tuple[list[str], set[str], bool]:
    """Return the global and attribute names in `root`, the cells that it assigns, and whether it assigns a global."""
    instructions = [instruction for code in iterate_code(root) for instruction in dis.get_instructions(code)]
    return (
        sorted({name for code in iterate_code(root) for name in code.co_names}),
        {instruction.argval for instruction in instructions if instruction.opname == "STORE_DEREF"},
        any(instruction.opname == "STORE_GLOBAL" for instruction in instructions),
    )
