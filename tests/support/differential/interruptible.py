"""A team that stops in one call until its process is interrupted. Its task names that call's tool, or "model"."""

import asyncio
from pathlib import Path

from autogen_agentchat.agents import AssistantAgent
from autogen_agentchat.teams import RoundRobinGroupChat

from fabula import aio, tool
from support.differential.teams import get_client
from support.provider import Answer

TASKS = ("model", "external", "undeclared", "stateful")
CALLS = [(name, number) for number in (1, 2) for name in TASKS[1:]]
EXECUTIONS, BLOCKING_MARKER = Path("executions.log"), Path("blocking")


def read_executions():
    return [tuple(line.split()) for line in EXECUTIONS.read_text().splitlines()] if EXECUTIONS.exists() else []


def answer_request(request):
    """Make each of `CALLS` in a turn of its own, and then one more stateful call."""
    name, number = [*CALLS, ("stateful", 3)][count_tool_results(request)]
    return Answer(tool_call=(name, {"task": request.messages[1]["content"], "number": number}))


def count_tool_results(request):
    return sum(message["role"] == "tool" for message in request.messages)


def is_blocking_request(request):
    return BLOCKING_MARKER.exists() and request.messages[1]["content"] == "model" and count_tool_results(request) == 4


async def _log_execution(name, task, number):
    with EXECUTIONS.open("a") as file:
        print(task, name, number, file=file)
    if (name, number) == (task, 2) and BLOCKING_MARKER.exists():
        await asyncio.Event().wait()


def build_team():
    numbers = []

    @tool("external")
    async def external(task: str, number: int) -> str:
        await _log_execution("external", task, number)
        return "done"

    async def undeclared(task: str, number: int) -> str:
        await _log_execution("undeclared", task, number)
        return "done"

    @tool("stateful")
    async def stateful(task: str, number: int) -> str:
        numbers.append(number)
        await _log_execution("stateful", task, number)
        return str(numbers)

    agent = AssistantAgent("ann", get_client(), tools=[external, undeclared, stateful])
    return RoundRobinGroupChat([agent], max_turns=len(CALLS) + 1)


async def run_all_tasks():
    await asyncio.gather(*(aio.run_team(build_team, task) for task in TASKS), return_exceptions=True)
