"""Requests from a running team. Each blocks its sender until the driving act resolves its `answer`."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any

from fabula.agents.team.branches import Branch, current_branches
from fabula.agents.tools.policy import ToolInfo
from fabula.bus.log.events import Outcome
from fabula.bus.log.requests import Request
from fabula.bus.runtime.context import TOOL_PREFIX, Gate, Reuse, Send, UsageEstimator


@dataclass
class _PendingCall:
    purpose: str
    member: str
    answer: asyncio.Future[Outcome] = field(default_factory=asyncio.Future, kw_only=True)
    branches: tuple[Branch, ...] = field(default_factory=current_branches.get, kw_only=True)


@dataclass
class PendingModelCall(_PendingCall):
    request: Request
    send: Send
    gate: Gate | None = None
    scope: str = ""
    reuse: Reuse = "tree"
    estimate: UsageEstimator | None = None


@dataclass
class PendingToolCall(_PendingCall):
    """`execute(use_stub)` runs the tool. It is never retried, since it may have side effects.

    `origin` names the factory or object that the tool came from.
    """

    tool: ToolInfo
    arguments: Any
    execute: Callable[[bool], Awaitable[Outcome]]
    target_prefix: str = TOOL_PREFIX
    origin: str = ""


@dataclass
class PendingMessage:
    """An agent's message, not yet delivered. `answer` is the text that the other agents receive."""

    source: str
    member: str
    text: str
    answer: asyncio.Future[str] = field(default_factory=asyncio.Future)


@dataclass
class PendingInput:
    """The team needs an answer from the person `source`. `ask` is the input function of their proxy, if it has one."""

    source: str
    ask: Callable[[], Awaitable[str]] | None
    answer: asyncio.Future[str] = field(default_factory=asyncio.Future)


class RunClosed(Exception):
    """Raised inside a team whose run was closed, to shut it down."""


PendingCall = PendingModelCall | PendingToolCall
Submit = Callable[[PendingCall], Awaitable[Outcome]]
