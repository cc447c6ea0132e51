"""Walks the agents and teams that are nested in the user's team, and replaces one of them."""

from collections.abc import Callable, Iterator
from typing import Any

from autogen_agentchat.base import ChatAgent, Team
from autogen_agentchat.messages import StructuredMessage
from autogen_agentchat.teams import BaseGroupChat, MagenticOneGroupChat, SelectorGroupChat
from autogen_agentchat.tools import AgentTool, TeamTool
from autogen_core.tools import StaticWorkbench

from fabula.agents.members import ORCHESTRATOR, SELECTOR, TEAM, get_member_role

Runnable = ChatAgent | Team
NestingTool = AgentTool | TeamTool
_SCALAR_TYPES = (str, bool, int, float, type(None))  # skipped, because testing for AutoGen's abstract classes is slow


def get_role(member: Runnable, root: Runnable) -> str:
    """The outermost team is no member, so its own calls are those of its selector or orchestrator."""
    if member is not root or isinstance(member, ChatAgent):
        return get_member_role(member.name)
    if isinstance(member, SelectorGroupChat):
        return SELECTOR
    return ORCHESTRATOR if isinstance(member, MagenticOneGroupChat) else TEAM


def iterate_members(runnable: Runnable) -> Iterator[Runnable]:
    """Yield `runnable` and every agent and team nested in it, including those that are used as tools."""
    members = [runnable]
    for member in members:
        for value in iterate_nested_attributes(member):
            if isinstance(value, Runnable) and id(value) not in map(id, members):
                members.append(value)
        yield member


def iterate_conversation(runnable: Runnable) -> Iterator[Runnable]:
    """Yield the teams and agents whose messages form the conversation. Those inside an agent or a tool do not."""
    yield runnable
    if not isinstance(runnable, ChatAgent):
        participants = {id(value): value for value in iterate_attributes(runnable) if isinstance(value, Runnable)}
        for participant in participants.values():
            yield from iterate_conversation(participant)


def holds_runnable(value: Any) -> bool:
    if isinstance(value, StaticWorkbench):
        return any(map(holds_runnable, iterate_attributes(value)))
    return isinstance(value, NestingTool)


def iterate_nested_attributes(member: Any) -> Iterator[Any]:
    for value in iterate_attributes(member):
        yield value
        if holds_runnable(value):
            yield from iterate_nested_attributes(value)


def iterate_attributes(member: Any) -> Iterator[Any]:
    for value in vars(member).values():
        if type(value) not in _SCALAR_TYPES:
            yield from value.values() if type(value) is dict else value if type(value) in (list, tuple) else [value]


def map_attributes(holder: Any, function: Callable[[Any], Any]) -> None:
    """Apply `function` to what `iterate_attributes` yields. A container is replaced only if an item changes."""
    for name, value in list(vars(holder).items()):
        if type(value) in _SCALAR_TYPES:
            continue
        if type(value) not in (dict, list, tuple):
            vars(holder)[name] = function(value)
            continue
        old_items = list(value.values() if type(value) is dict else value)
        items = list(map(function, old_items))
        if any(new is not old for new, old in zip(items, old_items, strict=True)):
            vars(holder)[name] = dict(zip(value, items, strict=True)) if type(value) is dict else type(value)(items)


def replace_member(root: Runnable, old: Runnable, new: Any) -> Runnable:
    """Put `new` wherever `old` is in `root`, under the name of `old`, and return the resulting root."""
    new._name = old.name
    members = list(iterate_members(root))
    tools = [
        value for member in members for value in iterate_nested_attributes(member) if isinstance(value, NestingTool)
    ]
    for tool in tools:
        if isinstance(tool, AgentTool) and tool._task_runner is old:
            tool._description = new.description
    holders: list[Any] = [*members, *tools]
    for holder in holders:
        map_attributes(holder, lambda value: new if value is old else value)
    for team in members:
        if isinstance(team, BaseGroupChat) and any(participant is new for participant in team._participants):
            team._participant_descriptions = [participant.description for participant in team._participants]
            for message_type in getattr(new, "produced_message_types", ()):
                if issubclass(message_type, StructuredMessage) and not team._message_factory.is_registered(
                    message_type
                ):
                    team._message_factory.register(message_type)
    return new if root is old else root
