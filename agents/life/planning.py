"""Planning: selects the plan. A complete policy also fills this role, and then selects the questions too."""

from collections.abc import Sequence

from fabula.agents.life import messages as m
from fabula.agents.life.state import CONVERSATION, LifeActor, LifeState
from fabula.bus.log.events import Message
from fabula.bus.runtime.context import Context
from fabula.policies.life import agent
from fabula.policies.life.baselines import BASELINES
from fabula.policies.life.view import Action, View, validate_action


class Planning(LifeActor):
    hears = (*CONVERSATION, m.AdviceGiven)
    acts_on = (m.BeliefUpdated,)
    sends = (m.PlanProposed,)

    async def act(self, state: LifeState, message: Message, context: Context) -> Sequence[Message]:
        view = state.current_view
        if state.accepts and view.world == view.earlier_world:
            return [m.PlanProposed(view.before, "")]
        if state.advice.replan:  # the rule-based planner follows this advice in place of any subclass
            return [await Planning.propose_plan(self, state, context)]
        return [await self.propose_plan(state, context)]

    async def propose_plan(self, state: LifeState, context: Context) -> m.PlanProposed:
        plan = agent.select_plan(state.current_view, state.current_belief, self.settings.habits, state.advice)
        return m.PlanProposed(plan)

    def fallback(self, state: LifeState, message: Message) -> None:
        """Stop the episode, since a fallback plan would be scored as this policy's."""


class Policy(Planning):
    """The base class of user-defined policies, which override `decide`."""

    def decide(self, view: View) -> Action:
        """Return `ask(topic)` or `propose(plan)`. The result must depend on `view` alone."""
        raise NotImplementedError

    async def propose_plan(self, state: LifeState, context: Context) -> m.PlanProposed:
        return build_proposal(self.decide(state.current_view), state.current_view)


def build_proposal(action: Action, view: View) -> m.PlanProposed:
    action = validate_action(action, view)
    return m.PlanProposed(action.plan, action.topic if action.kind == "ask" else "")


BASELINE_POLICIES: dict[str, type[Policy]] = {
    name: type(name, (Policy,), {"decide": staticmethod(decide)}) for name, decide in BASELINES.items()
}
