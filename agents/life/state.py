"""The state and the base class of the actors of a life episode."""

from collections.abc import Iterable
from functools import reduce
from random import Random
from typing import Any, ClassVar

from msgspec import Struct
from msgspec.structs import replace

from fabula.agents.life import messages as m
from fabula.agents.life.settings import LifeSettings
from fabula.agents.story_actor import StoryActor
from fabula.bus.log.events import Event, Message
from fabula.bus.runtime.actor import MessageTypes
from fabula.policies.life.beliefs import Belief
from fabula.policies.life.feedback_parser import infer_user_model
from fabula.policies.life.habits import Advice
from fabula.policies.life.simulated_user import UserModel
from fabula.policies.life.view import View
from fabula.scenarios.life import worlds
from fabula.scenarios.life.domain import Plan
from fabula.scenarios.life.issue import Counterfactual

CONVERSATION: MessageTypes = (m.ViewAssigned, m.WorldChanged, m.UserReply, m.AgentReply)
HIDDEN_STATE_MESSAGES: MessageTypes = (m.HiddenStateAssigned, m.HiddenStateInferred)


class LifeState(Struct, frozen=True):
    """`client` and `bundle` stay empty for an actor that does not receive HIDDEN_STATE_MESSAGES."""

    view: View | None = None
    advice: Advice = Advice()
    belief: Belief | None = None
    accepts: bool = False
    first_plan: Plan = ()
    first_world: dict[str, Any] = {}
    rating: int | None = None
    client: UserModel | None = None
    bundle: tuple[Counterfactual, ...] = ()

    @property
    def current_view(self) -> View:
        assert self.view, "ViewAssigned has not been received"
        return self.view

    @property
    def current_belief(self) -> Belief:
        assert self.belief, "BeliefUpdated has not been received"
        return self.belief

    @classmethod
    def from_events(cls, events: Iterable[Event[Any]], message_types: MessageTypes = CONVERSATION) -> LifeState:
        return reduce(cls.apply_message, (event.body for event in events if type(event.body) in message_types), cls())

    def apply_message(self, message: Message) -> LifeState:
        match message:
            case m.UserReply(text=text, topic=topic, accepts=accepts):
                is_informative = text != self.current_view.goal and not accepts
                view = self.current_view.add_exchange(text, topic) if is_informative else self.current_view
                return replace(self, view=view, accepts=accepts)
            case m.BeliefUpdated(belief=belief):
                return replace(self, belief=belief)
            case m.AgentReply(action=action) if action.plan:
                view = self.current_view.record_proposal(action.plan)
                return replace(self, view=view, first_plan=self.first_plan or action.plan)
            case m.ViewAssigned(view=view):
                return replace(self, view=view, first_world=view.world)
            case m.WorldChanged(variables=variables):
                world = worlds.apply_changes(self.current_view.domain, self.current_view.world, variables)
                first_world = self.first_world if self.first_plan else world
                return replace(self, view=replace(self.current_view, world=world), first_world=first_world)
            case m.AdviceGiven(advice=advice):
                return replace(self, advice=self.advice | advice)
            case m.HiddenStateAssigned(client=user_model, bundle=bundle):
                return replace(self, client=user_model, bundle=bundle)
            case m.HiddenStateInferred(client=user_model):
                return replace(self, client=user_model)
            case m.PlanRated(rating=rating):
                return replace(self, rating=rating)
        return self


class LifeActor(StoryActor[LifeState]):
    calls_model: ClassVar[bool] = False
    temperature = 0.2
    settings: LifeSettings
    initial = LifeState()

    def remember(self, state: LifeState, message: Message) -> LifeState:
        return state.apply_message(message)

    def get_user_model(self, state: LifeState) -> UserModel:
        assert state.client, "only the user and the Oracle receive the hidden state"
        if self.settings.person_plays:
            return infer_user_model(state.current_view)
        seed = self.settings.misjudged
        return state.client.perturb(state.current_view.domain, Random(seed)) if seed else state.client
