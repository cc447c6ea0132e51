"""One plain AutoGen team of each type. In each, `ann` has the stateful tools, and `bob` is the one to change."""

import os
import sys
import tempfile
from functools import cache
from pathlib import Path
from typing import NamedTuple

from autogen_agentchat.agents import AssistantAgent, BaseChatAgent, CodeExecutorAgent, SocietyOfMindAgent
from autogen_agentchat.base import Response
from autogen_agentchat.conditions import MaxMessageTermination
from autogen_agentchat.messages import StructuredMessage, TextMessage
from autogen_agentchat.teams import (
    DiGraphBuilder,
    GraphFlow,
    MagenticOneGroupChat,
    RoundRobinGroupChat,
    SelectorGroupChat,
    Swarm,
)
from autogen_agentchat.tools import AgentTool, TeamTool
from autogen_core.memory import ListMemory, MemoryContent
from autogen_ext.code_executors.local import LocalCommandLineCodeExecutor
from autogen_ext.models.openai import OpenAIChatCompletionClient
from pydantic import BaseModel
lazy from autogen_ext.tools.mcp import McpWorkbench, StdioServerParams

from fabula import tool
from fabula.agents.team.recording_client import MODEL_INFO

SELECTOR, ORCHESTRATOR = "SelectorGroupChat", "MagenticOneGroupChat"
OUTBOX = Path("outbox.log")
TOOL_NAMES = ("look_up", "reject_input", "add_item", "add_item_and_raise", "send_email")
DECLARATIONS = {"code_executor": {"code": "stateful"}, "mcp": {"append_note": "stateful"}}
builders = []  # of each team that a factory has built


class TeamSpec(NamedTuple):
    """Each agent that has tools calls `parallel_count` of them at once."""

    type: str
    ann_tools: tuple[str, ...] = ("add_item",)
    bob_tools: tuple[str, ...] = ("send_email",)
    parallel_count: int = 1
    reflects: bool = False
    makes_invalid_calls: bool = False


class Report(BaseModel):
    finding: str


class Archivist(BaseChatAgent):
    """A custom agent that adds the last message to a memory."""

    produced_message_types = (TextMessage,)

    def __init__(self, memory):
        super().__init__("archivist", "Does the archiving.")
        self.memory = memory

    async def on_messages(self, messages, cancellation_token):
        await self.memory.add(MemoryContent(content=messages[-1].to_text(), mime_type="text/plain"))
        count = len((await self.memory.query("")).results)
        return Response(chat_message=TextMessage(content=f"{count} memories", source=self.name))

    async def on_reset(self, cancellation_token):
        pass


@cache
def get_client():
    """The tests close this client, and clear the cache."""
    url = os.environ["OPENAI_BASE_URL"]
    return OpenAIChatCompletionClient(
        model="own", base_url=url, api_key="sk-own-0123456789", model_info=MODEL_INFO, max_retries=0, temperature=0
    )


async def skip_email(task: str) -> str:
    return f"Skipped {task}"


def build_tools(items, version):
    @tool("pure")
    async def look_up(task: str) -> str:
        return f"Version {version} of {task}"

    @tool("pure")
    def reject_input(task: str) -> str:
        raise ValueError(f"{task} is invalid")

    @tool("stateful")
    async def add_item(task: str) -> str:
        items.append(task)
        return f"The items are {items}"

    @tool("stateful")
    async def add_item_and_raise(task: str) -> str:
        items.append(task.upper())
        raise RuntimeError(f"There are now {len(items)} items")

    @tool("external", stub=skip_email)
    async def send_email(task: str) -> str:
        with OUTBOX.open("a") as file:
            print(task, file=file)
        return f"Sent {task}"

    return dict(zip(TOOL_NAMES, (look_up, reject_input, add_item, add_item_and_raise, send_email), strict=True))


class TeamBuilder:
    """Builds one team and holds the state of its tools. The oracle overrides the methods above `read_state`."""

    assistant_type, limit_type = AssistantAgent, MaxMessageTermination

    def __init__(self, spec, version=1):
        self.spec, self.version, self.agents = spec, version, {}
        self.items, self.memory, self.directory, self.workbench = [], ListMemory(), None, None

    def get_client(self, name):
        return get_client()

    def register_agent(self, agent, *, is_visible=True):
        self.agents[agent.name] = agent
        return agent

    def filter_speaker(self, name):
        return name

    def build_executor(self):
        return LocalCommandLineCodeExecutor(work_dir=self._create_directory())

    def build_team(self):
        return getattr(self, f"build_{self.spec.type}")()

    def read_state(self):
        files = [path.read_text() for path in self.directory.glob("state.log")] if self.directory else []
        return self.items, [content.content for content in self.memory.content], files

    def build_assistant(self, name, instruction="", *, is_visible=True, **options):
        spec, tools = self.spec, build_tools(self.items, self.version)
        defaults = {"tools": [tools[key] for key in {"ann": spec.ann_tools, "bob": spec.bob_tools}.get(name, ())]}
        instruction += " Make invalid calls." * (spec.makes_invalid_calls and name == "ann")
        agent = self.assistant_type(
            name,
            self.get_client(name),
            description=f"Does the work of {name}.",
            system_message=f"Version {self.version} of {name}. Call {spec.parallel_count} tools. {instruction}",
            **defaults | {"reflect_on_tool_use": spec.reflects} | options,
        )
        return self.register_agent(agent, is_visible=is_visible)

    def _build_assistants(self, *names, **options):
        return [self.build_assistant(name, **options) for name in names]

    def _build_rotation(self, participants, message_count, **options):
        return RoundRobinGroupChat(participants, termination_condition=self.limit_type(message_count + 1), **options)

    def _create_directory(self):
        self.directory = Path(tempfile.mkdtemp(dir=".")).resolve()
        return self.directory

    def build_round_robin(self):
        return self._build_rotation(self._build_assistants("ann", "bob"), 3)

    def build_selector(self, **options):
        agents, client = self._build_assistants("ann", "bob", "cid"), self.get_client(SELECTOR)
        return SelectorGroupChat(agents, client, max_turns=3, allow_repeated_speaker=True, **options)

    def build_selector_func(self):
        def select_speaker(thread):
            return self.filter_speaker({"user": "ann", "ann": "bob"}.get(thread[-1].source))

        return self.build_selector(selector_func=select_speaker)

    def build_swarm(self):
        agents = [self.build_assistant("ann", handoffs=["bob"]), self.build_assistant("bob", handoffs=["ann"])]
        return Swarm(agents, termination_condition=self.limit_type(4))

    def build_graph(self):
        """`cid` fans out to `ann` and `bob`. `dan` joins them, loops back once, and then passes to `eve`."""
        cid, ann, bob, eve = self._build_assistants("cid", "ann", "bob", "eve")
        dan, graph = self.build_assistant("dan", "Review."), DiGraphBuilder()
        for agent in (cid, ann, bob, dan, eve):
            graph.add_node(agent)
        graph.add_edge(cid, ann).add_edge(cid, bob).add_edge(ann, dan).add_edge(bob, dan).set_entry_point(cid)
        graph.add_edge(dan, cid, condition=lambda message: "AGAIN" in message.to_text())
        graph.add_edge(dan, eve, condition=lambda message: "AGAIN" not in message.to_text())
        return GraphFlow(graph.get_participants(), graph.build(), termination_condition=self.limit_type(20))

    def build_magentic_one(self):
        return MagenticOneGroupChat(self._build_assistants("ann", "bob"), self.get_client(ORCHESTRATOR))

    def build_nested(self):
        inner = self._build_rotation(self._build_assistants("ann", "bob"), 2, name="inner")
        return RoundRobinGroupChat([inner, self.build_assistant("cid")], max_turns=3)

    def build_society_of_mind(self):
        inner = self._build_rotation(self._build_assistants("ann", "bob", is_visible=False), 2, name="inner")
        society = self.register_agent(SocietyOfMindAgent("society", inner, self.get_client("society")))
        return RoundRobinGroupChat([society, self.build_assistant("cid")], max_turns=3)

    def build_agent_tool(self):
        expert = AgentTool(self.build_assistant("bob", is_visible=False), return_value_as_last_message=True)
        ann = self.build_assistant("ann")
        return RoundRobinGroupChat([self.build_assistant("cid", tools=[expert]), ann], max_turns=3)

    def build_team_tool(self):
        inner = self._build_rotation(self._build_assistants("ann", "bob", is_visible=False), 2, name="inner")
        panel = TeamTool(inner, "panel", "Asks the panel.")
        return RoundRobinGroupChat(
            [self.build_assistant("cid", tools=[panel]), self.build_assistant("dan")], max_turns=3
        )

    def build_memory(self):
        memory = self.memory

        @tool("stateful")
        async def remember(task: str) -> str:
            await memory.add(MemoryContent(content=task, mime_type="text/plain"))
            return f"Remembered {task}"

        ann = self.build_assistant("ann", tools=[remember], memory=[memory])
        return self._build_rotation([ann, self.register_agent(Archivist(memory)), self.build_assistant("bob")], 4)

    def build_code_executor(self):
        coders = [self.build_assistant(name, "Write code.", tools=[]) for name in ("ann", "bob")]
        runner = self.register_agent(CodeExecutorAgent("runner", self.build_executor(), approval_func=None))
        return self._build_rotation([coders[0], runner, coders[1]], 5)

    def build_mcp(self):
        arguments = ["-I", "-S", str(Path(__file__).with_name("mcp_server.py"))]
        self.workbench = McpWorkbench(
            StdioServerParams(command=sys.executable, args=arguments, cwd=self._create_directory())
        )
        ann = self.build_assistant("ann", tools=None, workbench=self.workbench)
        return self._build_rotation([ann, self.build_assistant("bob")], 3)

    def build_structured(self):
        agents = [self.build_assistant("ann"), self.build_assistant("bob", tools=[], output_content_type=Report)]
        return self._build_rotation(agents, 4, custom_message_types=[StructuredMessage[Report]])

    def build_streaming(self):
        return self._build_rotation(self._build_assistants("ann", "bob", model_client_stream=True), 3)


TEAM_SPECS = [
    TeamSpec("round_robin", ("add_item", "add_item_and_raise"), ("look_up", "send_email"), 2, makes_invalid_calls=True),
    TeamSpec("selector"),
    TeamSpec("selector_func", bob_tools=("look_up",)),
    TeamSpec("swarm"),
    TeamSpec("graph"),
    TeamSpec("magentic_one"),
    TeamSpec("nested"),
    TeamSpec("society_of_mind"),
    TeamSpec("agent_tool"),
    TeamSpec("team_tool"),
    TeamSpec("memory"),
    TeamSpec("code_executor"),
    TeamSpec("mcp"),
    TeamSpec("structured"),
    TeamSpec("streaming", reflects=True),
]


def create_factories(spec):
    """Return the factories of the team, of its second version, and of the second version of `bob`."""

    def build_first_team():
        builders.append(builder := TeamBuilder(spec))
        return builder.build_team()

    def build_second_team():
        builders.append(builder := TeamBuilder(spec, version=2))
        return builder.build_team()

    def build_second_bob():
        (builder := TeamBuilder(spec, version=2)).build_team()
        return builder.agents["bob"]

    return build_first_team, build_second_team, build_second_bob
