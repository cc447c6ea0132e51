"""Workbenches, tools and code executors whose calls are recorded."""

from collections.abc import AsyncGenerator, Mapping
from typing import Any

from autogen_core import CancellationToken
from autogen_core.code_executor import CodeBlock, CodeExecutor, CodeResult
from autogen_core.tools import (
    BaseTool,
    StaticStreamWorkbench,
    StaticWorkbench,
    TextResultContent,
    ToolResult,
    ToolSchema,
    Workbench,
)
from pydantic import BaseModel, TypeAdapter, ValidationError

from fabula.agents.team.recorder import HAS_NO_EFFECT, Arguments, Owner, Recorder, RunState
from fabula.agents.team.requests import RunClosed
from fabula.agents.team.structure import NestingTool
from fabula.agents.tools.policy import ToolInfo
from fabula.agents.tools.records import IS_ERROR, IS_JSON
from fabula.agents.tools.runner import build_error_outcome, call_stub
from fabula.bus.log.events import Outcome
from fabula.bus.runtime.call_backend import IS_FORCED


class _ToolRecorder(Recorder):
    def _is_nesting(self, tool: Any) -> bool:
        """An agent that is used as a tool always runs, since its calls are recorded and it keeps its own context."""
        return isinstance(tool, NestingTool) and self._run_state.is_current

    def _describe(self, name: str, tool: Any, *, is_handoff: bool = False) -> ToolInfo:
        if is_handoff or self._is_nesting(tool):
            return ToolInfo(name, HAS_NO_EFFECT)
        return self._get_info(name, tool)


class RecordingWorkbench(_ToolRecorder, Workbench):
    wrapped: Workbench

    async def list_tools(self) -> list[ToolSchema]:
        return await self.wrapped.list_tools()

    async def list_infos(self) -> list[ToolInfo]:
        names = [schema["name"] for schema in await self.wrapped.list_tools()]
        return [self._describe(name, self._find_tool(name)) for name in names]

    async def call_tool(
        self,
        name: str,
        arguments: Arguments | None = None,
        cancellation_token: CancellationToken | None = None,
        call_id: str | None = None,
    ) -> ToolResult:
        is_nesting = self._is_nesting(self._find_tool(name))
        result = await self.wrapped.call_tool(name, arguments, call_id=call_id) if is_nesting else None
        return await self._record_call(name, arguments, call_id, result)

    async def _record_call(
        self, name: str, arguments: Arguments | None, call_id: str | None, known_result: ToolResult | None
    ) -> ToolResult:
        info = self._describe(name, tool := self._find_tool(name))

        async def run(use_stub: bool) -> Outcome:
            if known_result:
                result = known_result
            elif not use_stub:
                result = await self.wrapped.call_tool(name, arguments, call_id=call_id)
            elif tool is self.wrapped:
                return Outcome("ok", str(await call_stub(info, name, arguments or {})))
            else:
                return Outcome("ok", tool.return_value_as_string(await _run_stub(info, tool, arguments or {})))
            return build_error_outcome(result.to_text()) if result.is_error else Outcome("ok", result.to_text())

        try:
            outcome = await self._record(info, arguments, run)
        except RunClosed:
            outcome = Outcome("cancelled")  # an AssistantAgent hangs forever if its workbench raises
        content = TextResultContent(content=outcome.text or outcome.detail)
        return ToolResult(name=name, result=[content], is_error=_has_failed(outcome))

    def _find_tool(self, name: str) -> Any:
        """Return the tool `name`, or the workbench itself if that does not expose its tools."""
        if not isinstance(self.wrapped, StaticWorkbench):
            return self.wrapped
        name = self.wrapped._override_name_to_original.get(name, name)
        return next((tool for tool in self.wrapped._tools if tool.name == name), self.wrapped)

    async def start(self) -> None:
        await self.wrapped.start()

    async def stop(self) -> None:
        await self.wrapped.stop()

    async def reset(self) -> None:
        await self.wrapped.reset()

    async def save_state(self) -> Mapping[str, Any]:
        return await self.wrapped.save_state()

    async def load_state(self, state: Mapping[str, Any]) -> None:
        await self.wrapped.load_state(state)


class RecordingStreamWorkbench(RecordingWorkbench, StaticStreamWorkbench):
    """Passes on the messages of an agent that is used as a tool, because termination conditions see them."""

    wrapped: StaticStreamWorkbench

    async def call_tool_stream(
        self,
        name: str,
        arguments: Arguments | None = None,
        cancellation_token: CancellationToken | None = None,
        call_id: str | None = None,
    ) -> AsyncGenerator[Any]:
        result = None
        if self._is_nesting(self._find_tool(name)):
            async for item in self.wrapped.call_tool_stream(name, arguments, cancellation_token, call_id):
                if isinstance(item, ToolResult):
                    result = item
                else:
                    yield item
        yield await self._record_call(name, arguments, call_id, result)


class RecordingTool(_ToolRecorder, BaseTool[BaseModel, Any]):
    """For a handoff, or for a custom agent that holds tools and runs them itself."""

    wrapped: BaseTool[BaseModel, Any]

    def __init__(self, run_state: RunState, owner: Owner, wrapped: BaseTool[Any, Any], *, is_handoff: bool) -> None:
        Recorder.__init__(self, run_state, owner, wrapped)
        BaseTool.__init__(self, wrapped.args_type(), wrapped.return_type(), wrapped.name, wrapped.description)
        self._is_handoff = is_handoff

    @property
    def schema(self) -> ToolSchema:
        return self.wrapped.schema

    def return_value_as_string(self, value: Any) -> str:
        return self.wrapped.return_value_as_string(value)

    async def list_infos(self) -> list[ToolInfo]:
        return [self._describe(self.name, self.wrapped, is_handoff=self._is_handoff)]

    async def run(self, args: BaseModel, cancellation_token: CancellationToken) -> Any:
        return await self.run_json(args.model_dump(), cancellation_token)

    async def run_json(self, args: Arguments, cancellation_token: CancellationToken, call_id: str | None = None) -> Any:
        if self._is_nesting(self.wrapped):  # its result holds messages, whose ids change from run to run
            return await self.wrapped.run_json(args, cancellation_token, call_id)
        (info,), return_type = await self.list_infos(), self.return_type()
        is_model = isinstance(return_type, type) and issubclass(return_type, BaseModel)
        adapter = TypeAdapter(return_type) if is_model else _JSON

        async def run(use_stub: bool) -> Outcome:
            value = await (
                _run_stub(info, self.wrapped, args)
                if use_stub
                else self.wrapped.run_json(args, CancellationToken(), call_id)
            )
            return Outcome("ok", adapter.dump_json(value, fallback=str).decode(), more={IS_JSON: True})

        outcome = await self._record(info, args, run)
        if _has_failed(outcome):
            raise RuntimeError(outcome.text or outcome.detail)
        try:
            return adapter.validate_json(outcome.text)
        except ValidationError:
            if is_model or not outcome.more.get(IS_FORCED):
                raise
            return outcome.text


class RecordingCodeExecutor(Recorder, CodeExecutor):
    wrapped: CodeExecutor

    async def list_infos(self) -> list[ToolInfo]:
        return [self._get_info("code", self.wrapped)]

    async def execute_code_blocks(
        self, code_blocks: list[CodeBlock], cancellation_token: CancellationToken
    ) -> CodeResult:
        (info,) = await self.list_infos()

        async def run(use_stub: bool) -> Outcome:
            result = await (
                call_stub(info, code_blocks)
                if use_stub
                else self.wrapped.execute_code_blocks(code_blocks, CancellationToken())
            )
            result = result if isinstance(result, CodeResult) else CodeResult(0, str(result))
            return Outcome("error" if result.exit_code else "ok", result.output, more={"exit_code": result.exit_code})

        outcome = await self._record(info, {"blocks": [vars(block) for block in code_blocks]}, run)
        return CodeResult(outcome.more.get("exit_code", int(_has_failed(outcome))), outcome.text or outcome.detail)

    async def start(self) -> None:
        await self.wrapped.start()

    async def stop(self) -> None:
        await self.wrapped.stop()

    async def restart(self) -> None:
        await self.wrapped.restart()


_JSON: TypeAdapter[Any] = TypeAdapter(Any)


def _has_failed(outcome: Outcome) -> bool:
    return outcome.status != "ok" or bool(outcome.more.get(IS_ERROR))


async def _run_stub(info: ToolInfo, tool: BaseTool[Any, Any], arguments: Arguments) -> Any:
    """Call the stub with the validated arguments that the tool would receive."""
    validated = dict(tool.args_type().model_validate(arguments))
    if getattr(tool, "_has_cancellation_support", False):
        validated["cancellation_token"] = CancellationToken()
    return await call_stub(info, **validated)
