"""User code that the logs in tests/stored name. They record `module:name`, so do not move, rename or change it."""

from typing import ClassVar

from msgspec import Struct

from fabula import Actor, Message, Prompt, StoryActor
from fabula.agents.messages import Plan, Reply
from fabula.lab.life.explainer import Explainer
from support.provider import Answer


class Twist(Struct):
    twist: str


class TwistPlanner(StoryActor[None]):
    acts_on, sends = (Reply,), (Plan,)

    async def act(self, state, message, context):
        answer = await self.model.ask(context, "twist", Prompt("Suggest a twist.", message.narration), Twist)
        return [Plan((), (), answer.twist, "quicken")]


class Roll(Message, frozen=True):
    opens_turn: ClassVar[bool] = True

    value: int
    timestamp: str = ""


class Total(Message, frozen=True):
    ends_episode: ClassVar[bool] = True

    values: tuple[int, ...]


class DiceRoller(Actor[tuple[int, ...]]):
    """Uses the recorded clock and the seeded random generator. Ends the episode after three `Roll` messages."""

    initial = ()
    acts_on, sends = (Roll,), (Roll, Total)

    def remember(self, state, message):
        return (*state, message.value) if isinstance(message, Roll) else state

    async def act(self, state, message, context):
        if len(state) >= 3:
            return [Total(state)]
        return [Roll(context.random().randint(1, 1_000), str(await context.now()))]


def book_room(city: str) -> str:
    """Book a room."""
    return f"Booked in {city}"


def build_team(model_client):
    from autogen_agentchat.agents import AssistantAgent
    from autogen_agentchat.conditions import MaxMessageTermination
    from autogen_agentchat.teams import RoundRobinGroupChat

    planner = AssistantAgent("planner", model_client, tools=[book_room], reflect_on_tool_use=True)
    reviewer = AssistantAgent("reviewer", model_client, system_message="Review the plan.")
    return RoundRobinGroupChat([planner, reviewer], termination_condition=MaxMessageTermination(4))


def build_poet(model_client):
    from autogen_agentchat.agents import AssistantAgent

    return AssistantAgent("poet", model_client, system_message="You write spare, exact prose.")


def respond_with_tool_call(request):
    """A `MockProvider.respond` that calls `book_room` when the request offers tools and has no tool result last."""
    if request.body.get("tools") and request.body["messages"][-1]["role"] != "tool":
        return Answer(tool_call=("book_room", {"city": "Kyoto"}))


ALLOWED_CODE = (TwistPlanner, DiceRoller, build_team, build_poet, Explainer)
