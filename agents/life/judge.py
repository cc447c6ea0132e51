"""The Judge: rates the committed plan from the agent's view, without hidden state."""

from collections.abc import Sequence
from typing import Annotated

from msgspec import Meta, Struct

from fabula.agents.life import messages as m
from fabula.agents.life.state import CONVERSATION, LifeActor, LifeState
from fabula.agents.models.schema import hint_length
from fabula.bus.log.events import Message
from fabula.bus.runtime.context import Context
from fabula.policies.life.appraisal import score_preferences
from fabula.policies.life.beliefs import believe
from fabula.policies.life.view import View
from fabula.scenarios.life.domain import Plan


def rate_by_rules(view: View, plan: Plan) -> m.PlanRated:
    """Rate how well `plan` satisfies the stated preferences. Requirements are not checked."""
    row = view.domain.plans.find_row(plan)
    columns = score_preferences(view.domain, believe(view).user.stable_preferences)
    scores = {name: float(column[row]) for name, column in columns.items()}
    mean = sum(scores.values()) / len(scores) if scores else 0.5
    reason = ", ".join(f"{name} {score:.2f}" for name, score in scores.items()) or "no preference was voiced"
    return m.PlanRated(round(1 + 4 * mean), reason, "rules")


class Judge(LifeActor):
    hears = CONVERSATION
    acts_on = (m.ActionDecided,)
    sends = (m.PlanRated,)

    async def act(self, state: LifeState, message: Message, context: Context) -> Sequence[Message]:
        assert isinstance(message, m.ActionDecided)
        if message.action.kind != "commit":
            return ()
        return [await self.rate_plan(state.current_view, message.action.plan, context)]

    async def rate_plan(self, view: View, plan: Plan, context: Context) -> m.PlanRated:
        return rate_by_rules(view, plan)


class Rating(Struct):
    reason: Annotated[str, hint_length(300)]
    rating: Annotated[int, Meta(ge=1, le=5)]


class ModelJudge(Judge):
    calls_model, template, temperature = True, "life/judge", 0

    async def rate_plan(self, view: View, plan: Plan, context: Context) -> m.PlanRated:
        answer = await self.ask(context, "rate", Rating, view=view, plan=plan)
        return m.PlanRated(answer.rating, answer.reason, self.model.name)
