"""Lets one name be both a package and a function."""

from collections.abc import Callable
from types import ModuleType
from typing import Any


def make_callable(module: ModuleType, get_function: Callable[[], Callable[..., Any]]) -> None:
    """Make a call of `module` call `get_function()`, whose signature it then has. Its imports are not affected."""

    class CallableModule(ModuleType):
        def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
            return get_function()(*args, **kwargs)

        @property
        def __wrapped__(self) -> Callable[..., Any]:
            return get_function()

    module.__class__ = CallableModule
