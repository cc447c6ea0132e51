"""The policies that prompt a model. They differ in how much of the user's history the prompt includes."""

from typing import Annotated, Any, ClassVar

from msgspec import Struct
from msgspec.structs import astuple

from fabula.agents.life import messages as m
from fabula.agents.life.planning import Planning, build_proposal
from fabula.agents.life.state import LifeState
from fabula.agents.models.schema import Fields, build_literal_type, extend_struct, hint_length
from fabula.bus.runtime.context import Context
from fabula.policies.life.habits import Advice
from fabula.policies.life.view import View, ask, propose
from fabula.policies.story.similarity import compute_similarity
from fabula.scenarios.life.worlds import describe_changes

_RETRIEVED_LINE_COUNT = 3


class Choice(Struct, kw_only=True):
    reason: Annotated[str, hint_length(200)]
    question: str = "none"
    plan: Any = None


class ZeroShot(Planning):
    calls_model, template, max_tokens = True, "life/planning", 1_000
    purpose: ClassVar[str] = "decide"

    @classmethod
    def select_history(cls, view: View) -> list[str]:
        return []

    async def propose_plan(self, state: LifeState, context: Context) -> m.PlanProposed:
        view = state.current_view
        slot_types = {slot: build_literal_type(options) for slot, options in view.domain.slots.items()}
        plan_type = extend_struct(Fields, **slot_types)
        answer_type = extend_struct(Choice, question=build_literal_type(["none", *view.open_topics]), plan=plan_type)
        values = build_prompt_values(view, self.select_history(view), state.advice)
        answer = await self.ask(context, self.purpose, answer_type, **values)
        action = propose(astuple(answer.plan)) if answer.question == "none" else ask(answer.question)
        return build_proposal(action, view)


class StaticProfile(ZeroShot):
    @classmethod
    def select_history(cls, view: View) -> list[str]:
        return [f"({entry.days_ago} days ago) {entry.text}" for entry in view.context.profile]


class FullHistory(StaticProfile):
    @classmethod
    def select_history(cls, view: View) -> list[str]:
        return [*super().select_history(view), *view.context.conversation_history]


class RetrievalMemory(FullHistory):
    """Retrieves by word overlap. The queries are the goal, the user's answers and the domain's trait statements."""

    @classmethod
    def select_history(cls, view: View) -> list[str]:
        statements = (text for trait in view.domain.traits.values() for text in trait.says)
        queries = [view.goal, *(exchange.text for exchange in view.said), *statements]
        lines = super().select_history(view)
        lines.sort(key=lambda line: -max(compute_similarity(line, query) for query in queries))
        return lines[:_RETRIEVED_LINE_COUNT]


class Metamorphic(FullHistory):
    purpose = "decide_by_principle"


def build_prompt_values(view: View, history: list[str], advice: Advice) -> dict[str, Any]:
    news = describe_changes(view.domain, view.earlier_world, view.world, "en") if view.before else ""
    return {"view": view, "past": history, "news": news, "advice": advice}
