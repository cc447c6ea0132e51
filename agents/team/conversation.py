"""Intercepts the messages of a team's agents and its requests for a person's input, and runs the team on its task."""

import asyncio
import threading
from collections.abc import AsyncGenerator, Callable, Sequence
from concurrent.futures import Future
from contextvars import copy_context
from functools import partial
from typing import Any

from autogen_agentchat.agents import AssistantAgent, UserProxyAgent
from autogen_agentchat.agents._user_proxy_agent import cancellable_input
from autogen_agentchat.base import ChatAgent, Response, TaskResult
from autogen_agentchat.messages import HandoffMessage, MessageFactory, TextMessage
from autogen_agentchat.teams import BaseGroupChat, Swarm
from autogen_core.models import AssistantMessage
from pydantic import BaseModel

from fabula.agents.team.fan_out import FanOut
from fabula.agents.team.instrumentation import InstrumentedTeam
from fabula.agents.team.invalid_calls import record_invalid_calls
from fabula.agents.team.managers import ManagerHooks, remove_references
from fabula.agents.team.messages import TeamTask
from fabula.agents.team.request_queue import RequestQueue
from fabula.agents.team.requests import PendingInput, PendingMessage
from fabula.agents.team.structure import Runnable, iterate_conversation, iterate_members


class Conversation:
    """If `has_people` is False, a user proxy is an ordinary agent, and a handoff to the user ends the run."""

    def __init__(self, team: InstrumentedTeam, queue: RequestQueue, *, has_people: bool) -> None:
        self._team, self._queue = team, queue
        self._is_current = team.run_state.is_current
        self._has_people = has_people and self._is_current
        self._fan_outs: dict[int, FanOut] = {}  # by the id of an agent that is about to run
        self._hooks: list[ManagerHooks] = []
        visible_ids = set(map(id, iterate_conversation(team.root)))
        for role, members in team.members.items():
            for member in members:
                self._intercept(member, role, is_visible=id(member) in visible_ids)

    def switch_off(self, role: str) -> None:
        for member in self._team.members[role]:
            for hooks in self._hooks:
                hooks.switch_off(member)
            for agents in self._team.members.values():
                for agent in agents:
                    remove_references(agent, member)

    async def run(self, team_task: TeamTask) -> TaskResult:
        root = self._team.root
        task = _build_task(team_task, getattr(root, "_message_factory", None) or MessageFactory())
        while True:
            # A single agent's `run` bypasses `on_messages_stream`, where its messages are intercepted.
            result = [item async for item in root.run_stream(task=task) if isinstance(item, TaskResult)][-1]
            if not (handoff := self._find_handoff_to_person(result)):
                return result
            text = await self._queue.ask(PendingInput(handoff.target, None))
            fields: dict[str, Any] = {"source": handoff.target, "content": text}
            task = HandoffMessage(target=handoff.source, **fields) if isinstance(root, Swarm) else TextMessage(**fields)

    def _find_handoff_to_person(self, result: TaskResult) -> HandoffMessage | None:
        message = result.messages[-1] if result.messages else None
        if not (self._has_people and isinstance(message, HandoffMessage)):
            return None
        is_agent = any(member.name == message.target for members in self._team.members.values() for member in members)
        stopped_for_it = message.target.lower() == "user" or f"Handoff to {message.target} " in (
            result.stop_reason or ""
        )
        return message if stopped_for_it and not is_agent else None

    def _intercept(self, member: Runnable, role: str, *, is_visible: bool) -> None:
        if isinstance(member, BaseGroupChat):
            on_message = partial(self._deliver_in_place, role) if is_visible and self._is_current else None
            self._hooks.append(ManagerHooks(member, partial(self._start_fan_out, is_visible=is_visible), on_message))
        elif isinstance(member, ChatAgent):
            if self._has_people and isinstance(member, UserProxyAgent):
                self._intercept_input(member)
                is_visible = False  # the person's answer is logged instead of the proxy's message
            stream: Callable[..., Any] = member.on_messages_stream
            if self._is_current and isinstance(member, AssistantAgent):
                stream = partial(record_invalid_calls, self._team.run_state, member.name, role, stream)
            stream = partial(self._stream_messages, member, role, is_visible, stream)
            member.on_messages_stream = stream  # type: ignore[method-assign]

    def _intercept_input(self, proxy: UserProxyAgent) -> None:
        get_input, has_function = proxy._get_input, proxy.input_func not in (cancellable_input, input)

        async def wait_for_input(prompt: str, cancellation_token: Any) -> str:
            request_id = UserProxyAgent.InputRequestContext.request_id()

            async def ask() -> str:
                with UserProxyAgent.InputRequestContext.populate_context(request_id):
                    if proxy._is_async:
                        return await get_input(prompt, cancellation_token)
                    return await _run_in_daemon_thread(partial(proxy.input_func, prompt))

            return str(await self._queue.ask(PendingInput(proxy.name, ask if has_function else None)))

        proxy._get_input = wait_for_input  # type: ignore[method-assign]

    def _start_fan_out(self, participants: Sequence[Runnable], *, is_visible: bool) -> None:
        if self._is_current:
            members = (member for participant in participants for member in iterate_members(participant))
            is_serial = self._has_people and any(isinstance(member, UserProxyAgent) for member in members)
            names = [participant.name for participant in participants]
            fan_out = FanOut(names, self._queue.put if is_visible else release_messages, is_serial=is_serial)
            self._fan_outs |= dict.fromkeys(map(id, participants), fan_out)

    async def _stream_messages(
        self,
        agent: ChatAgent,
        role: str,
        is_visible: bool,
        stream: Callable[..., Any],
        *arguments: Any,
        **keywords: Any,
    ) -> AsyncGenerator[Any]:
        fan_out, response = self._fan_outs.pop(id(agent), None), None
        try:
            if fan_out:
                await fan_out.wait_to_start(agent.name)
            async for item in stream(*arguments, **keywords):
                if isinstance(item, Response) and fan_out and not fan_out.is_serial:
                    response = item  # the agent must finish first, or its remaining work would decide the order
                    continue
                if isinstance(item, Response) and is_visible:
                    await self._deliver(agent, role, item, lambda pending: self._queue.put([pending]))
                yield item
            if fan_out and not fan_out.is_serial:
                if not response:
                    raise RuntimeError(f"the agent {agent.name} produced no response")
                await self._deliver(agent, role, response, partial(fan_out.add_message, agent.name))
                yield response
        except Exception:
            if fan_out:
                fan_out.fail()
            raise
        finally:
            if fan_out:
                fan_out.finish(agent.name)

    async def _deliver(
        self, agent: ChatAgent, role: str, response: Response, put: Callable[[PendingMessage], None]
    ) -> None:
        put(pending := PendingMessage(agent.name, role, response.chat_message.to_text()))
        if (text := await self._queue.wait_for(pending.answer)) != pending.text:
            response.chat_message = _replace_text(response.chat_message, text)
            history = getattr(getattr(agent, "model_context", None), "_messages", None)
            # A plain message is a call's text, through which an edit has reached the agent's own history already.
            if self._is_current and isinstance(response.chat_message.content, BaseModel) and history:
                history[-1] = AssistantMessage(content=text, source=agent.name)

    async def _deliver_in_place(self, role: str, message: TextMessage) -> None:
        self._queue.put([pending := PendingMessage(message.source, role, message.content)])
        message.content = await self._queue.wait_for(pending.answer)


async def _run_in_daemon_thread(function: Callable[[], Any]) -> str:
    """An input function may never return, and a thread of the loop's executor would keep the process from exiting."""
    future: Future[str] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(function())
        except Exception as error:
            future.set_exception(RuntimeError(f"Failed to get user input: {error}"))

    threading.Thread(target=run, daemon=True, context=copy_context()).start()
    return await asyncio.wrap_future(future)


def release_messages(messages: Sequence[PendingMessage]) -> None:
    for message in messages:
        if not message.answer.done():
            message.answer.set_result(message.text)


def dump_task(task: Any) -> TeamTask | None:
    """Return the logged form of an AgentChat message or a list of them, or None if `task` is neither."""
    messages = task if isinstance(task, list | tuple) else [task]
    if not (messages and all(hasattr(message, "to_model_message") for message in messages)):
        return None
    dumps = (
        {key: value for key, value in message.dump().items() if key not in ("id", "created_at")} for message in messages
    )
    return TeamTask(messages[-1].to_text(), tuple(dumps))


def _build_task(task: TeamTask, factory: MessageFactory) -> Any:
    if not task.messages:
        return task.text
    *earlier, last = (factory.create(fields) for fields in task.messages)
    return [*earlier, last if last.to_text() == task.text else _replace_text(last, task.text)]


def _replace_text(message: Any, text: str) -> Any:
    if isinstance(message.content, BaseModel):
        return message.model_copy(update={"content": message.content.model_validate_json(text)})
    return message.model_copy(update={"content": text if isinstance(message.content, str) else [text]})
