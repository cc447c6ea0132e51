"""The Narrator: turns the agent's action into a reply."""

from collections.abc import Sequence
from typing import Annotated, Any

from msgspec import Struct

from fabula.agents.life import messages as m
from fabula.agents.life.state import CONVERSATION, LifeActor, LifeState
from fabula.agents.models.schema import hint_length
from fabula.bus.log.events import Message
from fabula.bus.runtime.context import Context
from fabula.policies.life.view import Action, View
from fabula.scenarios.life.domain import LocalizedText, localize

_TEMPLATES: dict[str, LocalizedText] = {
    "recommend": (
        "I suggest {plan}. It costs {cost} of your {budget}.",
        "我建议：{plan}。花费{cost}，预算是{budget}。",
    ),
    "revise": (
        "I would change to {plan}. It costs {cost} of your {budget}.",
        "我建议改为：{plan}。花费{cost}，预算是{budget}。",
    ),
    "keep": (
        "I would keep to {plan}. Say yes, or tell me which part will not do.",
        "我建议不变：{plan}。同意的话请说好，或者告诉我哪一项不行。",
    ),
    "firm": ("It is settled, and cannot be refunded: {plan}.", "已确定，不可退款：{plan}。"),
    "hedged": (
        "It is settled, and for a small fee you can still undo it: {plan}.",
        "已确定，加了少量费用，可以取消：{plan}。",
    ),
}


def format_action(action: Action, view: View) -> str:
    domain, language = view.domain, view.language
    if action.kind == "ask":
        return localize(domain.topics[action.topic].question, language)
    kind = ("firm" if action.firm else "hedged") if action.kind == "commit" else action.kind
    return localize(_TEMPLATES["keep" if kind == "revise" and action.plan == view.before else kind], language).format(
        plan=("、" if language == "zh" else ", ").join(domain.get_label(option, language) for option in action.plan),
        cost=f"{domain.plans.attributes['cost'][domain.plans.find_row(action.plan)]:,.0f}",
        budget=f"{view.world['budget']:,.0f}",
    )


class Narrator(LifeActor):
    hears = tuple(message_type for message_type in CONVERSATION if message_type is not m.AgentReply)
    acts_on = (m.ActionDecided,)
    sends = (m.AgentReply,)

    async def act(self, state: LifeState, message: Message, context: Context) -> Sequence[Message]:
        return self.fallback(state, message)

    def fallback(self, state: LifeState, message: Message) -> Sequence[Message]:
        assert isinstance(message, m.ActionDecided)
        return [m.AgentReply(format_action(message.action, state.current_view), message.action)]


class Spoken(Struct):
    reply: Annotated[str, hint_length(500)]


class ModelNarrator(Narrator):
    calls_model, template, temperature = True, "life/narrator", 0.4

    async def act(self, state: LifeState, message: Message, context: Context) -> Sequence[Message]:
        assert isinstance(message, m.ActionDecided)
        view, action = state.current_view, message.action
        values: dict[str, Any] = {"view": view, "action": action, "gist": format_action(action, view)}
        answer = await self.ask(context, "word", Spoken, lambda partial: str(partial.get("reply", "")), **values)
        return [m.AgentReply(answer.reply, action)]

    def from_prose(self, answer: Any, prose: str) -> Any:
        return Spoken(prose)
