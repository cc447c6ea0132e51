"""Memory: beliefs about the user and the world."""

from collections.abc import Sequence
from typing import Any, Literal

from msgspec import Struct

from fabula.agents.life import messages as m
from fabula.agents.life.state import CONVERSATION, LifeActor, LifeState
from fabula.agents.models.schema import build_literal_type, extend_struct
from fabula.bus.log.events import Message
from fabula.bus.runtime.context import Context
from fabula.policies.life.beliefs import believe, build_belief, build_user_state


class Memory(LifeActor):
    hears = (*CONVERSATION, m.AdviceGiven)
    acts_on = (m.UserReply,)
    sends = (m.BeliefUpdated,)

    async def act(self, state: LifeState, message: Message, context: Context) -> Sequence[Message]:
        return self.fallback(state, message)

    def fallback(self, state: LifeState, message: Message) -> Sequence[Message]:
        return [m.BeliefUpdated(believe(state.current_view, self.settings.habits, state.advice))]


class Traits(Struct, kw_only=True):
    traits: tuple[str, ...] = ()
    risk_tolerance: Literal["low", "medium", "high"]


class ModelMemory(Memory):
    """A model extracts traits from this conversation. Traits from earlier conversations are recalled by the rules."""

    calls_model, template = True, "life/memory"

    async def act(self, state: LifeState, message: Message, context: Context) -> Sequence[Message]:
        view, habits = state.current_view, self.settings.habits
        traits: Any = tuple[build_literal_type(view.domain.traits), ...]  # type: ignore[misc]
        answer = await self.ask(context, "read", extend_struct(Traits, traits=traits), view=view)
        recalled = {trait: age for trait, age in believe(view, habits).recalled.items() if trait not in answer.traits}
        user = build_user_state(view.domain, answer.traits, answer.risk_tolerance)
        return [m.BeliefUpdated(build_belief(view, user, recalled, habits, state.advice))]
