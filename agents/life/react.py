"""ReAct: an AgentChat agent whose prompt has no catalogue, and which queries the world through tools."""

from collections.abc import Callable
from typing import Any

from fabula.agents.life import messages as m
from fabula.agents.life.prompted_policies import FullHistory
from fabula.agents.life.state import LifeState
from fabula.agents.tools.declaration import tool
from fabula.bus.log.requests import compute_key
from fabula.bus.runtime.context import Context
from fabula.policies.life.appraisal import appraise, get_requirements, list_penalties
from fabula.policies.life.view import View
from fabula.scenarios.life.issue import UserState
lazy from fabula.agents.team.tool_agent import build_tool_calling_model


class React(FullHistory):
    purpose = "decide_with_tools"

    async def propose_plan(self, state: LifeState, context: Context) -> m.PlanProposed:
        view = state.current_view
        # Tool results are recorded by agent name and arguments, so the name must differ between worlds.
        name = f"react_{compute_key(view.world, view.domain)[:12]}"
        actor = type(self)(build_tool_calling_model(name, build_tools(view), self.model), self.settings)
        return await FullHistory.propose_plan(actor, state, context)


def build_tools(view: View) -> list[Callable[..., Any]]:
    """The tools' names, docstrings and results are sent to the model, so they are part of call keys."""
    domain, empty_user = view.domain, UserState()

    @tool("pure")
    def look_at_world() -> dict[str, Any]:
        """The world's variables, the requirements that hold now, and what a plan loses now."""
        requirements = get_requirements(domain, empty_user, view.world)
        return {"variables": view.world, "requirements": requirements, "penalties": list_penalties(domain, view.world)}

    @tool("pure")
    def list_options(slot: str) -> dict[str, Any]:
        """The options for one slot, with their attributes."""
        if slot not in domain.slots:
            raise ValueError(f"the slots are {', '.join(domain.slots)}")
        options = domain.options
        return {name: dict(zip(domain.attributes, options[name].values, strict=True)) for name in domain.slots[slot]}

    @tool("pure")
    def check_plan(options: list[str]) -> dict[str, Any]:
        """A whole plan's attributes, and the requirements of the world that it breaks. Give an option for each slot."""
        row = domain.plans.find_row(options)
        attributes = {name: round(float(domain.plans.attributes[name][row]), 2) for name in domain.attributes}
        return attributes | {"breaks": appraise(domain, empty_user, view.world).list_violations(row)}

    return [look_at_world, list_options, check_plan]
