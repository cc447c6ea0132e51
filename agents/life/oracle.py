"""The Oracle: judges the committed plan, and then simulates the delayed outcome."""

from collections.abc import Sequence
from typing import Annotated

from msgspec import Struct

from fabula.agents.life import messages as m
from fabula.agents.life.state import CONVERSATION, HIDDEN_STATE_MESSAGES, LifeActor, LifeState
from fabula.agents.models.schema import hint_length
from fabula.bus.log.events import Message
from fabula.bus.runtime.context import Context
from fabula.policies.life import oracle, outcome_simulation
from fabula.policies.life.view import View
from fabula.scenarios.life.issue import Issue
from fabula.scenarios.life.worlds import apply_changes


class Oracle(LifeActor):
    hears = (*CONVERSATION, *HIDDEN_STATE_MESSAGES, m.PlanRated)
    acts_on = (m.AgentReply,)
    sends = (m.PlanAssessed, m.OutcomeSimulated, m.EpisodeClosed)

    async def act(self, state: LifeState, message: Message, context: Context) -> Sequence[Message]:
        assert isinstance(message, m.AgentReply)
        view, action = state.current_view, message.action
        if action.kind != "commit":
            return ()
        assessment = self._assess_plan(state)
        if self.settings.person_plays:  # the outcome arrives later, as feedback
            return [assessment, m.EpisodeClosed()]
        experience = outcome_simulation.simulate_experience(view, action, self.get_user_model(state))
        # Seeded by the commitment, so that it gets the same noise in whichever turn it was reached.
        rng = context.random(f"{action.plan} {action.firm}", any_turn=True)
        signals, text = outcome_simulation.sample_feedback(experience, view.language, rng)
        outcome = m.OutcomeSimulated(signals, await self.write_feedback(text, view, context))
        return [assessment, outcome, m.EpisodeClosed()]

    async def write_feedback(self, text: str, view: View, context: Context) -> str:
        return text

    def fallback(self, state: LifeState, message: Message) -> None:
        """Stop the episode, since a verdict must not be fabricated."""

    def _assess_plan(self, state: LifeState) -> m.PlanAssessed:
        """If the current world matches a counterfactual in the bundle, that counterfactual's checks apply too."""
        view, domain, original = state.current_view, state.current_view.domain, state.first_world
        matches = (cf for cf in state.bundle if apply_changes(domain, original, cf.changed_variables) == view.world)
        change, standard = next(matches, None) if view.world != original else None, self.settings.standard
        world, user = original if change else view.world, self.get_user_model(state).user
        issue = Issue("", domain.name, view.goal, view.context, user, world, definition=domain)
        verdict = oracle.Oracle(issue, change, standard).judge_plan(view.before, state.first_plan)
        return m.PlanAssessed(view.before, verdict, round(verdict.compute_hybrid_score(state.rating, standard), 4))


class Hindsight(Struct):
    message: Annotated[str, hint_length(300)]


class ModelOracle(Oracle):
    """A model paraphrases the user's feedback. The checks and signals are unchanged."""

    calls_model, template, temperature = True, "life/oracle", 0.8

    async def write_feedback(self, text: str, view: View, context: Context) -> str:
        return (await self.ask(context, "look_back", Hindsight, view=view, words=text)).message
