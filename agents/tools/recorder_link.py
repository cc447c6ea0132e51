"""Lets a decorated tool inside a recorded program ask the recorder whether to run. It imports almost nothing.

Each call has one connection, on which both sides send JSON lines: the tool describes the call, and the recorder replies
with an action. After "run" or "stub", the tool reports its result, and waits until that is logged.
"""

import os
import sys
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from contextvars import ContextVar
from functools import cache
from typing import Any, NamedTuple
lazy import asyncio
lazy import inspect
lazy import json
lazy import socket
lazy from io import BufferedRWPair

lazy from fabula.agents.tools import tool_values
lazy from fabula.bus.code.versions import compute_code_version
lazy from fabula.bus.errors import ToolRefused
lazy from fabula.bus.log.events import ToolPolicy
lazy from fabula.bus.thread_context import pass_to_executor_jobs
lazy from fabula.bus.tool_guard import ToolGuard

RECORDER_VARIABLE = "FABULA_RECORDER"  # holds the fields of a `RecorderLink`, separated by a space
LOOPBACK = "127.0.0.1"
MAX_LINE_BYTES = 16 * 1024**2
_RUN_HAS_ENDED = "the run that started this thread has ended; a recorded function must not keep a thread between runs"
type Line = dict[str, Any]


class ProgramStopped(BaseException):
    """The run has ended, so the program must not continue. Like KeyboardInterrupt, it is no `Exception`."""


class DecoratedFunction(NamedTuple):
    function: Callable[..., Any]
    kind: str
    stub: Callable[..., Any] | None

    def describe(self) -> Line:
        return {"name": self.function.__name__, "kind": self.kind, "has_stub": self.stub is not None}


class RecorderLink:
    """The address of one run: the `url` of its endpoint, which ends in its token, and the port for its tools.

    For a function in the recorder's process, `origins` has the providers that it has addressed, by their name in `url`.
    """

    origins: dict[str, str] | None = None
    on_bypass: Callable[[str, bool], object] | None = None  # see `report_bypass`
    recorder_thread = 0  # its id
    is_closed = is_original = False

    def __init__(self, url: str, tool_port: int | str) -> None:
        self.url, self._address = url, (LOOPBACK, int(tool_port))

    def format(self) -> str:
        return f"{self.url} {self._address[1]}"

    def add_origin(self, origin: str) -> str:
        """Let the endpoint forward to `origin`, and return its name."""
        if self.is_closed or self.origins is None:
            raise ProgramStopped(_RUN_HAS_ENDED)
        self.origins[name := origin.encode().hex()] = origin
        return name

    def report_bypass(self, action: str) -> None:
        """Report that the function is about to do `action` past the recorder. Only a recording may continue."""
        if self.on_bypass and not self.is_closed:
            self.on_bypass(action, True)
            if not self.is_original:
                raise ProgramStopped

    def declare_tool(self, tool: DecoratedFunction) -> None:
        with self._connect() as stream:
            self._exchange(stream, tool.describe())

    def call_tool(self, tool: DecoratedFunction, wrapper: object, arguments: Any, keywords: Any) -> Any:
        call = _ToolCall(tool, wrapper, arguments, keywords)
        with self._connect() as stream:
            reply = self._exchange(stream, call.describe())
            try:
                with call.enter(reply):
                    value = call.perform(reply)
            except Exception as error:
                if substitute := self._exchange(stream, _describe_error(error)):
                    return call.perform(substitute)
                raise
            substitute = self._exchange(stream, tool_values.describe_value(value))
            return call.perform(substitute) if substitute else value

    async def call_tool_async(self, tool: DecoratedFunction, wrapper: object, arguments: Any, keywords: Any) -> Any:
        call = _ToolCall(tool, wrapper, arguments, keywords)
        try:
            reader, writer = await asyncio.open_connection(*self._address, limit=4 * MAX_LINE_BYTES)
        except ConnectionError:
            raise ProgramStopped from None

        async def exchange(line: Line) -> Line:
            writer.write(self._encode(line))
            try:
                return _decode(await reader.readline())
            except ConnectionError:
                raise ProgramStopped from None

        try:
            reply = await exchange(call.describe())
            try:
                with call.enter(reply):
                    value = call.perform(reply)
                    value = await value if inspect.isawaitable(value) else value
            except Exception as error:
                if substitute := await exchange(_describe_error(error)):
                    return call.perform(substitute)
                raise
            substitute = await exchange(tool_values.describe_value(value))
            return call.perform(substitute) if substitute else value
        finally:
            writer.close()

    def _connect(self) -> BufferedRWPair:
        if self.is_closed:
            raise ProgramStopped(_RUN_HAS_ENDED)
        try:
            with socket.create_connection(self._address, timeout=None) as connection:
                return connection.makefile("rwb")  # the socket closes with it
        except ConnectionError:
            raise ProgramStopped from None

    def _exchange(self, stream: BufferedRWPair, line: Line) -> Line:
        try:
            stream.write(self._encode(line))
            stream.flush()
            return _decode(stream.readline())
        except ConnectionError:
            raise ProgramStopped from None

    def _encode(self, line: Line) -> bytes:
        return json.dumps(line | {"token": self.url.rpartition("/")[2]}).encode() + b"\n"


function_links: set[RecorderLink] = set()  # of the functions that are running in this process
current_link: ContextVar[RecorderLink | None] = ContextVar("recorder_link", default=None)
is_unrecorded: ContextVar[bool | None] = ContextVar("is_unrecorded", default=None)  # set while a measure runs
_outer_call: ContextVar[tuple[int, str] | None] = ContextVar("outer_tool_call", default=None)  # its id and its kind


def get_link() -> RecorderLink | None:
    """Return the link of the run that is calling: a function's, or else this process's."""
    address = os.environ.get(RECORDER_VARIABLE)
    return current_link.get() or (RecorderLink(*address.split()) if address else None)


def get_tool_link(tool: DecoratedFunction) -> RecorderLink | None:
    """An external tool that really runs is recorded as a whole, so the tools that it calls are not."""
    if is_inside_tool("external"):
        return None
    if not (link := get_link()) and tool.kind == "external":
        report_unattributed_call(f"the tool {tool.function.__name__}")
    return link


def is_inside_tool(kind: str | None = None) -> bool:
    return (outer := _outer_call.get()) is not None and kind in (None, outer[1])


def report_unattributed_call(target: str) -> None:
    """Report a call that belongs to no run. A running function may have passed it to a thread that already existed."""
    for link in [] if is_unrecorded.get() else list(function_links):
        if link.on_bypass and link.recorder_thread != threading.get_ident():
            link.on_bypass(f"may be calling {target} on a thread that it did not start", False)


class _ToolCall(NamedTuple):
    tool: DecoratedFunction
    wrapper: object
    arguments: Any
    keywords: Any

    def describe(self) -> Line:
        values, is_complete = tool_values.encode_arguments(self.tool.function, self.arguments, self.keywords)
        version = _get_version(self.wrapper) if is_complete and self.tool.kind != "external" else ""
        outer = _outer_call.get()
        return self.tool.describe() | {"arguments": values, "version": version, "outer_id": outer and outer[0]}

    def enter(self, reply: Line) -> AbstractContextManager[Any]:
        pass_to_executor_jobs(_outer_call)
        return _outer_call.set((reply["id"], reply["kind"] if reply["action"] == "run" else ""))

    def perform(self, reply: Line) -> Any:
        function, _, stub = self.tool
        if reply["action"] == "run":
            return function(*self.arguments, **self.keywords)
        if reply["action"] == "stub" and stub:
            guard = ToolGuard(ToolPolicy(), is_repeating=False)
            return guard.call_stub_of(function, stub, *self.arguments, **self.keywords)
        return tool_values.restore_result(function, reply)


@cache
def _get_module_level_version(wrapper: Any) -> str:
    return compute_code_version(wrapper, wrapper)


def _get_version(wrapper: Any) -> str:
    """A closure or a method may hold any data, so its results are never shared."""
    is_module_level = getattr(sys.modules.get(wrapper.__module__), wrapper.__qualname__, None) is not None
    return _get_module_level_version(wrapper) if is_module_level else ""


def _describe_error(error: Exception) -> Line:
    return {"refusal": str(error)} if isinstance(error, ToolRefused) else tool_values.describe_error(error)


def _decode(data: bytes) -> Line:
    if not data:
        raise ProgramStopped
    return json.loads(data)  # type: ignore[no-any-return]
