"""Pacing: decides whether to ask, recommend, revise or commit."""

from collections.abc import Sequence

from msgspec import Struct

from fabula.agents.life import messages as m
from fabula.agents.life.state import CONVERSATION, LifeActor, LifeState
from fabula.agents.models.schema import build_literal_type, extend_struct
from fabula.bus.log.events import Message
from fabula.bus.runtime.context import Context
from fabula.policies.life import agent


class Pacing(LifeActor):
    hears = (*CONVERSATION, m.AdviceGiven, m.BeliefUpdated)
    acts_on = (m.PlanProposed,)
    sends = (m.ActionDecided,)

    async def act(self, state: LifeState, message: Message, context: Context) -> Sequence[Message]:
        return self.fallback(state, message)

    def fallback(self, state: LifeState, message: Message) -> Sequence[Message]:
        assert isinstance(message, m.PlanProposed)
        habits, belief = self.settings.habits, state.current_belief
        topic = agent.select_question(belief, habits, state.advice) if message.question is None else message.question
        firm = agent.is_firm(state.current_view.domain, belief, message.plan, habits)
        return [_build_decision(state, message, topic, firm=firm)]


class Move(Struct, kw_only=True):
    question: str = "none"
    firm: bool


class ModelPacing(Pacing):
    calls_model, template = True, "life/pacing"

    async def act(self, state: LifeState, message: Message, context: Context) -> Sequence[Message]:
        assert isinstance(message, m.PlanProposed)
        if not message.plan:
            return self.fallback(state, message)
        view = state.current_view
        topics = view.open_topics if message.question is None else []
        answer_type = extend_struct(Move, question=build_literal_type(["none", *topics]))
        mishap = agent.estimate_mishap_probability(view.domain, state.current_belief, message.plan)
        answer = await self.ask(context, "move", answer_type, view=view, plan=message.plan, mishap=mishap)
        topic = None if answer.question == "none" else answer.question
        return [_build_decision(state, message, topic, firm=answer.firm)]


def _build_decision(state: LifeState, proposal: m.PlanProposed, topic: str | None, *, firm: bool) -> m.ActionDecided:
    action = agent.select_action(state.current_view, state.advice, topic, proposal.plan, firm=firm)
    return m.ActionDecided(agent.classify_action(action, state.current_view, is_accepted=state.accepts))
