"""The user role of a life episode: a simulated user with hidden state, or a person."""

from collections.abc import Sequence
from typing import Annotated, Any

from msgspec import Struct

from fabula.agents.life import messages as m
from fabula.agents.life.settings import FIRST_RELEVANT
from fabula.agents.life.state import CONVERSATION, HIDDEN_STATE_MESSAGES, LifeActor, LifeState
from fabula.agents.models.schema import hint_length
from fabula.bus.log.events import Message
from fabula.bus.runtime.context import Context
from fabula.policies.life.reply_parser import is_assent
from fabula.policies.life.view import Action, View
from fabula.scenarios.life import worlds
from fabula.scenarios.life.domain import localize

_ACCEPTANCE = ("That sounds good. Go ahead.", "好，就这样吧。")
_FOLLOW_UP = ("Does the plan still work?", "计划还行吗？")


class Person(LifeActor):
    """Sends the goal as the first message. The person's later messages are logged under this role."""

    hears = CONVERSATION
    acts_on: tuple[type[Message], ...] = (m.HiddenStateAssigned,)
    sends: tuple[type[Message], ...] = (m.UserReply,)

    async def act(self, state: LifeState, message: Message, context: Context) -> Sequence[Message]:
        return [m.UserReply(state.current_view.goal)]

    def fallback(self, state: LifeState, message: Message) -> None:
        """Stop the episode, since fabricated text would be attributed to the user."""


class SimulatedUser(Person):
    """Accepts any plan, and discovers its quality only in the delayed outcome."""

    hears = (*CONVERSATION, *HIDDEN_STATE_MESSAGES)
    acts_on = (m.HiddenStateAssigned, m.AgentReply)
    sends = (m.UserReply, m.WorldChanged)

    async def act(self, state: LifeState, message: Message, context: Context) -> Sequence[Message]:
        if not isinstance(message, m.AgentReply):
            return await super().act(state, message, context)
        view, action = state.current_view, message.action
        if action.kind == "ask":
            truth = self.get_user_model(state).answer(view, action.topic)
            return [m.UserReply(await self.write_answer(truth, message.text, view, context), action.topic)]
        name = self.settings.change
        changes = (cf for cf in state.bundle if cf.cf_id == name or (name == FIRST_RELEVANT and cf.is_relevant))
        if action.kind == "recommend" and (change := next(changes, None)):
            world = worlds.apply_changes(view.domain, view.world, change.changed_variables)
            news = worlds.describe_changes(view.domain, view.world, world, view.language)
            return [m.WorldChanged(change.changed_variables, news), m.UserReply(localize(_FOLLOW_UP, view.language))]
        return () if action.kind == "commit" else [m.UserReply(localize(_ACCEPTANCE, view.language), accepts=True)]

    async def write_answer(self, truth: str, question: str, view: View, context: Context) -> str:
        return truth


class Voiced(Struct):
    message: Annotated[str, hint_length(240)]


class ModelUser(SimulatedUser):
    """A model paraphrases the simulated user's answers. The hidden state is unchanged."""

    calls_model, template, temperature = True, "life/user", 0.8

    async def write_answer(self, truth: str, question: str, view: View, context: Context) -> str:
        return (await self.ask(context, "answer", Voiced, view=view, question=question, truth=truth)).message

    def from_prose(self, answer: Any, prose: str) -> Any:
        return Voiced(prose)


def build_user_reply(text: str, last_action: Action) -> m.UserReply:
    return m.UserReply(text, last_action.topic, bool(last_action.plan) and is_assent(text))
