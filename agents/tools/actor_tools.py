"""Finds the tools of the user's actor in its source, so that they can be checked before it runs."""

import ast
import inspect
import textwrap
from collections.abc import Iterator
from contextlib import suppress
from functools import reduce
from types import FunctionType

from fabula.agents.tools.actor_calls import call_tool
from fabula.agents.tools.declaration import get_declaration
from fabula.agents.tools.policy import ToolInfo
from fabula.agents.user_code import UserCode
from fabula.bus.code.references import is_user_defined, iterate_references


def find_actor_tools(actor: UserCode) -> Iterator[ToolInfo]:
    """Yield the module-level functions that the source of `actor`, or of a function it uses, passes to `call_tool`.

    A function that is selected at run time is not found. It is checked when it is called.
    """
    classes = filter(is_user_defined, (actor if isinstance(actor, type) else type(actor)).__mro__)
    methods = (value for actor_class in classes for value in vars(actor_class).values())
    references = (value for method in methods for value in iterate_references(getattr(method, "__func__", method)))
    functions = (value for value in references if isinstance(value, FunctionType) and is_user_defined(value))
    for function in dict.fromkeys(functions):
        with suppress(OSError, SyntaxError):  # its source may be unavailable
            for node in ast.walk(ast.parse(textwrap.dedent(inspect.getsource(function.__code__)))):
                match node:
                    case ast.Call(func=callee, args=[_, argument]) if _resolve_name(callee, function) is call_tool:
                        if callable(tool := _resolve_name(argument, function)):
                            yield ToolInfo(getattr(tool, "__name__", type(tool).__name__), get_declaration(tool))


def _resolve_name(node: ast.expr, function: FunctionType) -> object:
    """Return the value of the dotted name `node` in the globals of `function`, or None if it has none."""
    name, *attributes = ast.unparse(node).split(".")
    is_local = name in (*function.__code__.co_varnames, *function.__code__.co_freevars)
    root = None if is_local else function.__globals__.get(name)
    return reduce(lambda parent, attribute: getattr(parent, attribute, None), attributes, root)
