"""Runs a team directly with `team.run()`, and mirrors interventions in its agents and its model's answers.

No part of the bridge is used. An agent that is off sends a placeholder, which no model or termination condition sees.
"""

import asyncio
import json
import re
from collections import Counter
from typing import NamedTuple

from autogen_agentchat.agents import AssistantAgent
from autogen_agentchat.base import Response
from autogen_agentchat.conditions import MaxMessageTermination
from autogen_agentchat.messages import BaseChatMessage, HandoffMessage, TextMessage, ToolCallSummaryMessage
from autogen_agentchat.teams import MagenticOneGroupChat
from autogen_core.code_executor import CodeResult
from autogen_core.models import AssistantMessage, FunctionExecutionResult, SystemMessage
from pydantic import BaseModel

from support.differential.model import FORCE_PREFIX, RESAMPLE
from support.differential.teams import ORCHESTRATOR, TeamBuilder, get_client, skip_email

TASK, OTHER_MODEL, OTHER_TEMPERATURE = "Plan a trip", "other", 0.5
_PLACEHOLDER, _ORCHESTRATOR_SOURCE = "<off>", "MagenticOneOrchestrator"


class Position(NamedTuple):
    """A call, whose `purpose` is AGENT or AGENT.TOOL, or a message, whose `purpose` is its source."""

    turn: int
    purpose: str
    occurrence: int = 0


class Change(NamedTuple):
    """An intervention of `kind`. It holds from `turn` on, except for the calls at the `kept` positions."""

    kind: str
    turn: int
    kept: frozenset[Position] = frozenset()
    target: Position | None = None
    text: str = ""


async def run_directly(spec, changes=(), *, is_fork=True):
    """Return the transcript and the final state of the tools. If `is_fork`, stubs answer after the first change."""
    builder = _MirroringBuilder(spec, changes, is_fork)
    task = next((change.text for change in changes if change.kind == "say"), TASK)
    try:
        result = await builder.build_team().run(task=task)
    finally:
        if builder.workbench and builder.workbench._actor:
            await builder.workbench.stop()
    messages = (message for message in result.messages if isinstance(message, BaseChatMessage))
    visible = (message for message in messages if message.source in builder.visible_names)
    return [
        ("User", task),
        *((item.source, item.to_text()) for item in _remove_placeholders(visible)),
    ], builder.read_state()


def _remove_placeholders(messages):
    return [message for message in messages if getattr(message, "content", None) != _PLACEHOLDER]


class _VisibleMessageLimit(MaxMessageTermination):
    async def __call__(self, messages):
        return await super().__call__(_remove_placeholders(messages))


class _MirroringBuilder(TeamBuilder):
    limit_type = _VisibleMessageLimit

    def __init__(self, spec, changes, is_fork):
        super().__init__(spec)
        self._is_fork = is_fork
        self.visible_names = [_ORCHESTRATOR_SOURCE]
        self._changes, self._turn, self._counts, self._running_names = changes, 1, Counter(), set()

        class MirroringAssistant(AssistantAgent):
            _execute_tool_call = staticmethod(self._execute_tool_call)

        self.assistant_type = MirroringAssistant

    def start_call(self, purpose):
        """Return the changes that apply to the next call for `purpose`, by kind. The result is empty before the cut."""
        self._counts[self._turn, purpose] += 1
        position = Position(self._turn, purpose, self._counts[self._turn, purpose])
        changes = (change for change in self._changes if change.turn <= self._turn and position not in change.kept)
        return {change.kind if change.target in (None, position) else "none": change for change in changes}

    def filter_speaker(self, name):
        is_off = name == "bob" and any(change.kind == "off" and change.turn <= self._turn for change in self._changes)
        return None if is_off else name

    def get_client(self, name):
        return _MirroringClient(self, name)

    def build_executor(self):
        executor = super().build_executor()
        execute = executor.execute_code_blocks

        async def execute_unless_forced(*arguments, **keywords):
            force = self.start_call("runner.code").get("force_tool")
            return CodeResult(0, force.text) if force else await execute(*arguments, **keywords)

        executor.execute_code_blocks = execute_unless_forced
        return executor

    def build_magentic_one(self):
        """The orchestrator's first message lists the team, so an agent that is off from the start is left out."""
        agents = self._build_assistants(*filter(self.filter_speaker, ("ann", "bob")))
        team = MagenticOneGroupChat(agents, self.get_client(ORCHESTRATOR))
        put_message = team._output_message_queue.put

        async def end_turn_and_put(message):
            if getattr(message, "source", None) == _ORCHESTRATOR_SOURCE:
                message.content = self._find_edit(message.source) or message.content
                self._turn += 1
            await put_message(message)

        team._output_message_queue.put = end_turn_and_put
        return team

    def register_agent(self, agent, *, is_visible=True):
        stream = agent.on_messages_stream

        async def stream_messages(*arguments):
            if not self.filter_speaker(agent.name):
                fields = {"content": _PLACEHOLDER, "source": agent.name}
                is_swarm = self.spec.type == "swarm"
                yield Response(
                    chat_message=HandoffMessage(target="ann", **fields) if is_swarm else TextMessage(**fields)
                )
                return
            self._running_names |= {agent.name} if is_visible else set()
            async for item in stream(*arguments):
                if isinstance(item, Response) and is_visible:
                    await self._end_message(agent, item)
                yield item

        agent.on_messages_stream = stream_messages
        self.visible_names += [agent.name] * is_visible
        return super().register_agent(agent)

    async def _end_message(self, agent, response):
        """In a fan-out, plain AutoGen orders messages by timing. This selects the timing in which `ann` is first."""
        while agent.name != min(self._running_names):
            await asyncio.sleep(0.001)
        if text := self._find_edit(agent.name):
            _edit_message(agent, response, text)
        self._running_names.remove(agent.name)
        self._turn += not self._running_names

    def _find_edit(self, source):
        target = Position(self._turn, source)
        return next((change.text for change in self._changes if change.target == target), None)

    async def _execute_tool_call(self, tool_call, agent_name, **arguments):
        is_invalid = tool_call.name == "no_such_tool" or not tool_call.arguments.endswith("}")
        changes = self.start_call(f"{agent_name}.{'invalid_call' if is_invalid else tool_call.name}")
        force, is_nesting = changes.get("force_tool"), tool_call.name in ("bob", "panel")
        result = FunctionExecutionResult(content="", call_id=tool_call.id, name=tool_call.name, is_error=False)
        if self._is_fork and changes and tool_call.name == "send_email" and not is_invalid:
            result.content = await skip_email(**json.loads(tool_call.arguments))
        elif is_nesting or not force:
            _, result = await AssistantAgent._execute_tool_call(tool_call, agent_name=agent_name, **arguments)
        if force:
            result.content, result.is_error = force.text, False
        elif tool_call.name == "look_up" and _is_second_version(changes, agent_name):
            result.content = result.content.replace("Version 1", "Version 2")
        elif is_nesting:
            result.content = "\n\n".join(part for part in result.content.split("\n\n") if _PLACEHOLDER not in part)
        return tool_call, result


def _is_second_version(changes, name):
    return "swap_team" in changes or ("swap_agent" in changes and name == "bob")


def _edit_message(agent, response, text):
    """Change the message, and the model's answer or the tool's result that it repeats in the agent's own context."""
    message, history = response.chat_message, getattr(getattr(agent, "_model_context", None), "_messages", None)
    is_structured = isinstance(message.content, BaseModel)
    content = message.content.model_validate_json(text) if is_structured else text
    response.chat_message = message.model_copy(update={"content": content})
    if isinstance(message, ToolCallSummaryMessage):
        for result in history[-1].content:
            result.content = text if result.content == message.content else result.content
    elif history and isinstance(agent, AssistantAgent) and not isinstance(message, HandoffMessage):
        history[-1] = AssistantMessage(content=text, source=agent.name)


class _MirroringClient:
    def __init__(self, builder, name):
        self._builder, self._name, self.model_info = builder, name, get_client().model_info

    def create(self, messages, **arguments):
        return get_client().create(**self._build_arguments(messages, arguments))

    def create_stream(self, messages, **arguments):
        return get_client().create_stream(**self._build_arguments(messages, arguments))

    def _build_arguments(self, messages, arguments):
        changes, settings, messages = self._builder.start_call(self._name), {}, _remove_placeholders(messages)
        if _is_second_version(changes, self._name) and isinstance(messages[0], SystemMessage):
            messages[0] = SystemMessage(content=messages[0].content.replace("Version 1", "Version 2"))
        if self._name == "bob":
            if prompt := changes.get("prompt"):
                messages[0] = SystemMessage(content=f"{messages[0].content}\n\n{prompt.text}")
            settings |= {"model": OTHER_MODEL} if "swap_model" in changes else {}
            settings |= {"temperature": OTHER_TEMPERATURE} if "setting" in changes else {}
        if "off" in changes:
            if self._name.endswith("GroupChat"):
                pattern = r"\nbob: Does the work of bob\.|, 'bob'|, bob"
                messages[-1] = messages[-1].model_copy(update={"content": re.sub(pattern, "", messages[-1].content)})
            schemas = (getattr(tool, "schema", tool) for tool in arguments.get("tools", ()))
            arguments["tools"] = [schema for schema in schemas if schema["name"] not in ("bob", "transfer_to_bob")]
        settings |= {"user": RESAMPLE} if "resample" in changes else {}
        settings |= {"user": FORCE_PREFIX + changes["force_model"].text} if "force_model" in changes else {}
        return arguments | {"messages": messages, "extra_create_args": settings}
