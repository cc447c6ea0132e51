"""An AutoGen `Memory` whose reads are recorded, since its store may hold something else by the time of a replay."""

import json
from collections.abc import Awaitable, Callable
from typing import Any

from autogen_core import CancellationToken
from autogen_core.memory import ListMemory, Memory, MemoryContent, MemoryQueryResult, UpdateContextResult
from autogen_core.model_context import ChatCompletionContext, UnboundedChatCompletionContext
from autogen_core.models import LLMMessage
from pydantic import TypeAdapter
from pydantic_core import to_jsonable_python

from fabula.agents.team.recorder import HAS_NO_EFFECT, Arguments, Owner, Recorder, RunState
from fabula.agents.tools.declaration import Declaration
from fabula.agents.tools.policy import ToolInfo
from fabula.agents.tools.records import IS_ERROR
from fabula.agents.tools.runner import call_stub
from fabula.bus.log.events import Outcome
from fabula.bus.runtime.context import TOOL_PREFIX

_READ, _READ_PREFIX, _WRITE_NAME = ToolInfo("memory", HAS_NO_EFFECT), "read/", "memory_write"
_MESSAGES = TypeAdapter(list[LLMMessage])


class RecordingMemory(Recorder, Memory):
    """`add` and `clear` are calls of the tool `memory_write`. An `AssistantAgent` makes none, so it `is_read_only`."""

    wrapped: Memory

    def __init__(self, run_state: RunState, owner: Owner, wrapped: Memory, *, is_read_only: bool) -> None:
        super().__init__(run_state, owner, wrapped)
        self._is_read_only = is_read_only

    async def list_infos(self) -> list[ToolInfo]:
        return [] if self._is_read_only else [self._describe_writes()]

    async def update_context(self, model_context: ChatCompletionContext) -> UpdateContextResult:
        async def read() -> Any:
            before = list(await model_context.get_messages())
            result = await self.wrapped.update_context(scratch := UnboundedChatCompletionContext(list(before)))
            after = await scratch.get_messages()
            appends = after[: len(before)] == before
            return {"appends": appends, "messages": after[len(before) :] if appends else after, "result": result}

        update = await self._call(_READ, {}, read, _READ_PREFIX)
        if not update["appends"]:
            await model_context.clear()
        for message in _MESSAGES.validate_python(update["messages"]):
            await model_context.add_message(message)
        return UpdateContextResult.model_validate(update["result"] or {"memories": {"results": []}})

    async def query(
        self, query: str | MemoryContent = "", cancellation_token: CancellationToken | None = None, **options: Any
    ) -> MemoryQueryResult:
        result = await self._call(
            _READ, {"query": query, **options}, lambda: self.wrapped.query(query, **options), _READ_PREFIX
        )
        return MemoryQueryResult.model_validate(result)

    async def add(self, content: MemoryContent, cancellation_token: CancellationToken | None = None) -> None:
        await self._call(self._describe_writes(), {"add": content}, lambda: self.wrapped.add(content), TOOL_PREFIX)

    async def clear(self) -> None:
        await self._call(self._describe_writes(), {"clear": True}, self.wrapped.clear, TOOL_PREFIX)

    async def close(self) -> None:
        await self.wrapped.close()

    def _describe_writes(self) -> ToolInfo:
        default = Declaration("stateful") if type(self.wrapped) is ListMemory else None
        return self._get_info(_WRITE_NAME, self.wrapped, default)

    async def _call(
        self, tool: ToolInfo, arguments: Arguments, action: Callable[[], Awaitable[Any]], prefix: str
    ) -> Any:
        async def run(use_stub: bool) -> Outcome:
            value = await (call_stub(tool, **arguments) if use_stub else action())
            return Outcome("ok", json.dumps(_convert_to_json(value), ensure_ascii=False))

        outcome = await self._record(tool, _convert_to_json(arguments), run, prefix)
        if outcome.status != "ok" or outcome.more.get(IS_ERROR):
            raise RuntimeError(outcome.text or outcome.detail)
        return json.loads(outcome.text) if tool is _READ else None


def _convert_to_json(value: Any) -> Any:
    return to_jsonable_python(value, bytes_mode="base64", fallback=str)
