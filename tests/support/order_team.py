"""A team whose clerk calls three tools: one that is undeclared, one that raises, and an external one with a stub."""

import fabula
from support.provider import Answer

MARKUP = "<img src=x onerror=alert(1)>"
TEAM_REFERENCE = "support.order_team:build_team"
_TOOL_CALLS = [("look_up", {"order": 17}), ("refund", {"order": 17}), ("notify", {"text": "Sorry"})]


def look_up(order: int) -> str:
    """Look up an order."""
    return f"Order {order}: {MARKUP}"


@fabula.tool("pure")
def refund(order: int) -> str:
    """Refund an order."""
    raise ValueError(f"order {order} is locked")


@fabula.tool("external", stub=lambda text: "queued")
def notify(text: str) -> str:
    """Send an email."""
    return "sent"


def build_team(model_client):
    from autogen_agentchat.agents import AssistantAgent
    from autogen_agentchat.conditions import MaxMessageTermination
    from autogen_agentchat.teams import RoundRobinGroupChat
    from autogen_core.memory import ListMemory

    clerk = AssistantAgent("clerk", model_client, tools=[look_up, refund, notify], max_tool_iterations=4)
    reviewer = AssistantAgent("Reviewer", model_client, system_message="Review it.", memory=[ListMemory()])
    return RoundRobinGroupChat([clerk, reviewer], termination_condition=MaxMessageTermination(3))


def respond(request):
    """A `MockProvider.respond` that calls each tool once. No answer depends on a tool's result."""
    result_count = sum(message["role"] == "tool" for message in request.messages)
    if not request.body.get("tools"):
        return Answer("Approved")
    return Answer(tool_call=_TOOL_CALLS[result_count]) if result_count < len(_TOOL_CALLS) else Answer("Not refunded")


def count_errors(trial):
    return sum(call.is_error for call in trial.tool_calls)
