"""Builds an agent or team for one run, which shares no conversation state with the user's object or another run."""

import asyncio
import copy
import inspect
from contextvars import ContextVar
from functools import cache
from typing import Any, NamedTuple

from autogen_agentchat.base import TerminationCondition
from autogen_agentchat.teams import BaseGroupChat
from autogen_core import AgentRuntime, ComponentBase, SingleThreadedAgentRuntime
from autogen_core.code_executor import CodeExecutor
from autogen_core.memory import Memory
from autogen_core.model_context import ChatCompletionContext
from autogen_core.models import ChatCompletionClient
from autogen_core.tools import BaseTool, Workbench

from fabula.agents.team.structure import (
    Runnable,
    holds_runnable,
    iterate_attributes,
    iterate_members,
    iterate_nested_attributes,
    map_attributes,
)
from fabula.agents.user_code import get_code_name, requires_client
from fabula.bus.errors import BadInput
from fabula.bus.runtime.supervisor import describe_exception

_UNCOPIED_TYPES = (ChatCompletionClient, Workbench, BaseTool, CodeExecutor, Memory)  # they may hold connections
_created: ContextVar[dict[int, Any] | None] = ContextVar("created_components", default=None)


class Built(NamedTuple):
    """`created` has the AutoGen components, by id, that a factory created for this run."""

    runnable: Runnable
    created: dict[int, Any]


async def build_runnable(source: Any, client: ChatCompletionClient) -> Built:
    """Call `source` if it is a factory, with `client` if it takes one. Raise BadInput if that yields no agent or team.

    What a factory creates is used as it is, since a copy would no longer share objects with its tools' closures.
    """
    created: dict[int, Any] = {}
    runnable = await _call_factory(source, client, created) if callable(source) else source
    if not isinstance(runnable, Runnable):
        raise BadInput(f"the factory returned a {type(runnable).__name__}; it must return an AgentChat agent or team")
    if hasattr(source, "cache_info"):  # a memoized factory will return these objects again
        created.clear()
    members = list(iterate_members(runnable))
    if any(id(member) not in created for member in members):
        return Built(_copy_runnable(runnable), created)
    for member in members:
        map_attributes(member, lambda value: _copy_if_shared(value, created))
    return Built(runnable, created)


async def _call_factory(factory: Any, client: ChatCompletionClient, created: dict[int, Any]) -> Any:
    _observe_creation()
    try:
        with _created.set(created):
            result = factory(client) if requires_client(factory) else factory()
            return await result if inspect.isawaitable(result) else result
    except Exception as error:  # the user's code may raise anything
        raise BadInput(f"{get_code_name(factory)} raised {describe_exception(error)}; correct it") from None


@cache
def _observe_creation() -> None:
    def create_component(component_type: type[Any], *_arguments: Any, **_keywords: Any) -> Any:
        component = object.__new__(component_type)
        if (created := _created.get()) is not None:
            created[id(component)] = component
        return component

    ComponentBase.__new__ = staticmethod(create_component)  # type: ignore[assignment, method-assign]


def _copy_if_shared(value: Any, created: dict[int, Any]) -> Any:
    """Copy a termination condition or a model context that existed before the factory was called."""
    if not isinstance(value, TerminationCondition | ChatCompletionContext):
        return value
    if id(value) not in created:
        return copy.deepcopy(
            value, {id(item): item for item in iterate_attributes(value) if isinstance(item, _UNCOPIED_TYPES)}
        )
    map_attributes(value, lambda item: _copy_if_shared(item, created))
    return value


def _copy_runnable(original: Runnable) -> Runnable:
    memo: dict[int, Any] = {}
    for member in iterate_members(original):
        for value in iterate_nested_attributes(member):
            if isinstance(value, _UNCOPIED_TYPES) and not holds_runnable(value):
                memo[id(value)] = value
            elif isinstance(value, AgentRuntime):  # one that has run holds tasks, and the original agents
                memo[id(value)] = SingleThreadedAgentRuntime(ignore_unhandled_exceptions=False)
            elif isinstance(value, asyncio.Queue):
                memo[id(value)] = asyncio.Queue()
    try:
        copied = copy.deepcopy(original, memo)
    except Exception as error:
        raise BadInput(f"{original.name} cannot be copied ({error}); name a function that creates it") from None
    for member in iterate_members(copied):
        if isinstance(member, BaseGroupChat):
            member._initialized, member._embedded_runtime = False, True  # it now has the new runtime
    return copied
