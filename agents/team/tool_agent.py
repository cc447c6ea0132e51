"""A role's model as an AgentChat agent that may call tools before it answers."""

from collections.abc import Callable, Sequence
from typing import Any

from autogen_agentchat.agents import AssistantAgent
from autogen_core.models import ChatCompletionClient

from fabula.agents.models.model import Model
from fabula.agents.team.agent_model import AgentModel
from fabula.agents.team.instrumentation import Implementation, Instrumenter

MAX_TOOL_ITERATIONS = 8


def build_tool_calling_model(name: str, tools: Sequence[Callable[..., Any]], model: Model) -> Model:
    def build_agent(client: ChatCompletionClient) -> AssistantAgent:
        return AssistantAgent(
            name,
            client,
            tools=list(tools),
            system_message="Work in steps: think, call a tool, and read its result. Answer once you know enough.",
            reflect_on_tool_use=True,
            max_tool_iterations=MAX_TOOL_ITERATIONS,
        )

    return AgentModel(model.name, Instrumenter(Implementation(build_agent, model)), is_offline=model.is_offline)
