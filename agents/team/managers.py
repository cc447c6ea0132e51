"""Hooks in AutoGen's group chat managers: concurrent speakers, the orchestrator's messages, and agents that are off."""

import inspect
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from autogen_agentchat.agents import AssistantAgent
from autogen_agentchat.messages import BaseChatMessage, TextMessage
from autogen_agentchat.teams import BaseGroupChat, GraphFlow, MagenticOneGroupChat, SelectorGroupChat, Swarm
from autogen_agentchat.teams._group_chat._events import GroupChatRequestPublish
from autogen_core import TopicId
from autogen_core.tools import StaticWorkbench

from fabula.agents.team.recording_tools import RecordingWorkbench
from fabula.agents.team.structure import Runnable


class ManagerHooks:
    """Hooks the manager of `team`, which AutoGen creates when the team first runs.

    `on_fan_out` receives the participants that a graph is about to run concurrently, in the team's order.
    `on_message` receives each message of an orchestrator before it is delivered, and may change it.
    """

    def __init__(
        self,
        team: BaseGroupChat,
        on_fan_out: Callable[[list[Runnable]], None],
        on_message: Callable[[Any], Awaitable[None]] | None,
    ) -> None:
        self._team, self._on_fan_out, self._on_message = team, on_fan_out, on_message
        self._manager: Any = None
        self._off_names: set[str] = set()
        create_factory = team._create_group_chat_manager_factory

        def create_hooked_factory(*arguments: Any, **keywords: Any) -> Callable[[], Any]:
            factory = create_factory(*arguments, **keywords)
            return lambda: self._install(factory())

        team._create_group_chat_manager_factory = create_hooked_factory  # type: ignore[method-assign]

    def switch_off(self, member: Runnable) -> None:
        """Do not select `member` from now on, if it is a participant."""
        if any(participant is member for participant in self._team._participants):
            self._off_names.add(member.name)
            self._hide_candidates()

    def _install(self, manager: Any) -> Any:
        self._manager, self._select_speaker = manager, manager.select_speaker
        self._hide_candidates()
        if isinstance(self._team, GraphFlow):
            self._apply_termination = manager._apply_termination_condition
            manager.select_speaker, manager._apply_termination_condition = self._select_nodes, self._bypass_nodes
        elif isinstance(self._team, MagenticOneGroupChat):
            self._update_thread, manager.update_message_thread = manager.update_message_thread, self._intercept_thread
            self._publish, manager.publish_message = manager.publish_message, self._publish_unless_off
        elif not isinstance(self._team, SelectorGroupChat):
            manager.select_speaker = self._select_active_speaker
        return manager

    def _hide_candidates(self) -> None:
        """Remove the agents that are off from the prompt of a selector or an orchestrator."""
        manager, off_names = self._manager, self._off_names
        if not (manager and off_names and isinstance(self._team, SelectorGroupChat | MagenticOneGroupChat)):
            return
        active = [participant for participant in self._team._participants if participant.name not in off_names]
        manager._participant_names = [participant.name for participant in active]
        manager._participant_descriptions = [participant.description for participant in active]
        if isinstance(self._team, MagenticOneGroupChat):
            manager._team_description = "\n".join(
                " ".join(f"{item.name}: {item.description}".split()) for item in active
            )
            return
        select, list_candidates = self._team._selector_func, self._team._candidate_func

        async def select_if_active(thread: Any) -> str | None:
            return None if (name := await _call(select, thread)) in off_names else name

        async def list_active_candidates(thread: Any) -> list[str]:
            names = [name for name in await _call(list_candidates, thread) if name not in off_names]
            return names or manager._participant_names

        manager._allow_repeated_speaker |= len(active) == 1
        manager._selector_func, manager._is_selector_func_async = select and select_if_active, True
        manager._candidate_func, manager._is_candidate_func_async = list_candidates and list_active_candidates, True

    async def _select_active_speaker(self, thread: Sequence[Any]) -> Any:
        """A round robin skips an agent that is off. In a swarm, the last other speaker keeps the conversation."""
        names = self._team._participant_names
        for _ in names:
            selected = await self._select_speaker(thread)
            if self._off_names.isdisjoint([selected] if isinstance(selected, str) else selected):
                return selected
            if isinstance(self._team, Swarm):
                break
        candidates = [*(message.source for message in reversed(thread)), *names]
        return next(name for name in candidates if name in names and name not in self._off_names)

    async def _select_nodes(self, thread: Sequence[Any]) -> list[str]:
        names = await self._select_speaker(thread)
        participants = [participant for participant in self._team._participants if participant.name in names]
        if len(participants) == len(names) > 1:
            self._on_fan_out(participants)
        return sorted(names, key=self._team._participant_names.index)

    async def _bypass_nodes(self, delta: Sequence[Any], increment_turn_count: bool = False) -> Any:
        """A node that is off completes at once, and its edges' conditions are tested on the latest message."""
        manager = self._manager
        for _ in range(len(self._team._participants) ** 2):  # nodes that are off may form a cycle
            if not (name := next((name for name in sorted(manager._ready) if name in self._off_names), None)):
                break
            manager._ready.remove(name)
            manager._reset_triggered_activation_groups(name)
            messages = (
                message for message in reversed(manager._message_thread) if isinstance(message, BaseChatMessage)
            )
            latest = next(messages, TextMessage(content="", source=name))
            await manager.update_message_thread([latest.model_copy(update={"source": name})])
            manager._message_thread.pop()
        for name in self._off_names.intersection(manager._ready):
            manager._ready.remove(name)
        return await self._apply_termination(delta, increment_turn_count)

    async def _intercept_thread(self, messages: Sequence[Any]) -> None:
        for message in messages:
            if self._on_message and message.source == self._manager._name:
                await self._on_message(message)
        await self._update_thread(messages)

    async def _publish_unless_off(self, message: Any, topic_id: TopicId, **options: Any) -> None:
        """If the speaker that the orchestrator chose has been switched off since, the orchestrator chooses again."""
        off_topics = map(self._manager._participant_name_to_topic_type.get, self._off_names)
        if isinstance(message, GroupChatRequestPublish) and topic_id.type in off_topics:
            await self._manager._orchestrate_step(options["cancellation_token"])
        else:
            await self._publish(message, topic_id, **options)


def remove_references(agent: Runnable, member: Runnable) -> None:
    """Remove the handoffs to `member` from `agent`, and the tools that run `member`."""
    if not isinstance(agent, AssistantAgent):
        return
    for name in [name for name, handoff in agent._handoffs.items() if handoff.target == member.name]:
        del agent._handoffs[name]
        agent._handoff_tools[:] = [tool for tool in agent._handoff_tools if tool.name != name]
    for workbench in agent._workbench:
        if isinstance(workbench, RecordingWorkbench) and isinstance(inner := workbench.wrapped, StaticWorkbench):
            inner._tools = [tool for tool in inner._tools if getattr(tool, "_task_runner", None) is not member]


async def _call(function: Any, *arguments: Any) -> Any:
    result = function(*arguments)
    return await result if inspect.isawaitable(result) else result
