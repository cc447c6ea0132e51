"""AgentChat teams that ask a person, on a deterministic client that needs no provider."""

import zlib

from autogen_agentchat.agents import AssistantAgent, UserProxyAgent
from autogen_agentchat.conditions import HandoffTermination, TextMentionTermination
from autogen_agentchat.teams import DiGraphBuilder, GraphFlow, RoundRobinGroupChat, SelectorGroupChat, Swarm
from autogen_agentchat.tools import AgentTool
from autogen_core import FunctionCall
from autogen_core.models import CreateResult, ModelFamily, RequestUsage
from autogen_ext.models.replay import ReplayChatCompletionClient

MODEL_INFO = {"vision": False, "function_calling": True, "json_output": False, "family": ModelFamily.UNKNOWN}


class DigestClient(ReplayChatCompletionClient):
    """Answers with a digest of the messages. If it has a tool, it calls that until the person says goodbye."""

    def __init__(self, arguments="{}"):
        super().__init__([], MODEL_INFO | {"structured_output": False})
        self._arguments = arguments

    async def create(self, messages, *, tools=(), **_):
        text = repr([message.content for message in messages if isinstance(message.content, str)])
        text += repr([result.content for message in messages[-1:] for result in _list_results(message)])
        digest, usage = f"note {zlib.crc32(text.encode())}", RequestUsage(1, 1)
        content = "DONE" if "goodbye" in text else digest
        if tools and content != "DONE" and not _list_results(messages[-1]):
            name = getattr(tools[0], "name", None) or tools[0]["name"]
            content = [FunctionCall(digest, self._arguments, name)]
        return CreateResult(finish_reason="stop", content=content, usage=usage, cached=False)


def _list_results(message):
    return message.content if message.type == "FunctionExecutionResultMessage" else []


def build_chat(input_func=None):
    participants = [AssistantAgent("clerk", DigestClient()), UserProxyAgent("user", input_func=input_func)]
    return RoundRobinGroupChat(participants, termination_condition=TextMentionTermination("DONE"))


def build_swarm(input_func=None):
    clerk = AssistantAgent("clerk", DigestClient(), handoffs=["user"])
    return Swarm([clerk], termination_condition=HandoffTermination("user") | TextMentionTermination("DONE"))


def build_selector(input_func=None):
    participants = [AssistantAgent("clerk", DigestClient()), UserProxyAgent("user", input_func=input_func)]
    return SelectorGroupChat(
        participants,
        DigestClient(),
        termination_condition=TextMentionTermination("DONE"),
        selector_func=lambda messages: "user" if messages[-1].source == "clerk" else "clerk",
    )


def build_graph(input_func=None):
    first, left, right, last = (AssistantAgent(name, DigestClient()) for name in ("first", "left", "right", "last"))
    proxy, builder = UserProxyAgent("user", input_func=input_func), DiGraphBuilder()
    for agent in (first, left, proxy, right, last):
        builder.add_node(agent)
    for agent in (left, proxy, right):
        builder.add_edge(first, agent).add_edge(agent, last)
    return GraphFlow(builder.get_participants(), builder.build())


def build_agent_tool(input_func=None):
    ask = AgentTool(UserProxyAgent("user", input_func=input_func), return_value_as_last_message=True)
    clerk = AssistantAgent("clerk", DigestClient('{"task": "Which city?"}'), tools=[ask], reflect_on_tool_use=True)
    return RoundRobinGroupChat([clerk], termination_condition=TextMentionTermination("DONE"), max_turns=5)


def look_up() -> str:
    """Look up the price."""
    return "12 euros"


def build_with_tool():
    clerk, critic = AssistantAgent("clerk", DigestClient(), tools=[look_up]), AssistantAgent("critic", DigestClient())
    return RoundRobinGroupChat([clerk, critic], max_turns=2)
