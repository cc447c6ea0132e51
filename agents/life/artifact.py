"""Artifact: renders the committed plan as an HTML page."""

from collections.abc import Sequence
from typing import Annotated

import jinja2
from msgspec import Struct

from fabula.agents.life import messages as m
from fabula.agents.life.narrator import format_action
from fabula.agents.life.state import CONVERSATION, LifeActor, LifeState
from fabula.agents.messages import ArtifactMade, Tags
from fabula.agents.models.schema import hint_item_count, hint_length
from fabula.bus.log.events import Message
from fabula.bus.runtime.context import Context
from fabula.policies.life.view import View
from fabula.scenarios.life.domain import Plan

_jinja = jinja2.Environment(loader=jinja2.PackageLoader("fabula.agents", "life"), autoescape=True, auto_reload=False)
_TAGS = Tags("plan", "plain", "options and costs", "checklist")


class Artifact(LifeActor):
    hears = CONVERSATION
    acts_on = (m.ActionDecided,)
    sends = (ArtifactMade,)

    async def act(self, state: LifeState, message: Message, context: Context) -> Sequence[Message]:
        assert isinstance(message, m.ActionDecided)
        view, action = state.current_view, message.action
        if action.kind != "commit":
            return ()
        domain, tips = view.domain, await self.write_tips(view, action.plan, context)
        cost_index = list(domain.attributes).index("cost")
        costs = {domain.get_label(name, view.language): domain.options[name].values[cost_index] for name in action.plan}
        terms = format_action(action, view)
        page = _jinja.get_template("plan.html.j2").render(view=view, costs=costs, terms=terms, tips=tips)
        lines = [*(f"{label} {cost:,.0f}" for label, cost in costs.items()), *tips]
        return [ArtifactMade("计划" if view.language == "zh" else "Your plan", "; ".join(lines), page, _TAGS, 0)]

    async def write_tips(self, view: View, plan: Plan, context: Context) -> Sequence[str]:
        return ()


class Tips(Struct):
    tips: Annotated[tuple[Annotated[str, hint_length(160)], ...], hint_item_count(1, 4)]


class ModelArtifact(Artifact):
    calls_model, template, temperature = True, "life/artifact", 0.4

    async def write_tips(self, view: View, plan: Plan, context: Context) -> Sequence[str]:
        return (await self.ask(context, "tips", Tips, view=view, plan=plan)).tips[:4]
