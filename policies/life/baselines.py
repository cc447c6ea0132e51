"""The policies that need neither a model nor training."""

from functools import partial

from msgspec.structs import replace

from fabula.policies.life import agent
from fabula.policies.life.appraisal import appraise
from fabula.policies.life.beliefs import believe
from fabula.policies.life.habits import Habits
from fabula.policies.life.heuristics import HELD_OUT_HEURISTICS, SEARCH_HEURISTICS, ChangeContext, Heuristic
from fabula.policies.life.view import Action, Decide, View, ask, propose
from fabula.scenarios.life.issue import VisibleContext


def decide_without_asking(view: View) -> Action:
    return propose(agent.select_best_plan(view.domain, believe(view), Habits(), view.before))


def decide_after_asking_all(view: View) -> Action:
    return ask(view.open_topics[0]) if view.open_topics else decide_without_asking(view)


def decide_from_goal_only(view: View) -> Action:
    return decide_without_asking(replace(view, context=VisibleContext()))


def _decide_by(heuristic: Heuristic, view: View) -> Action:
    if not view.before:
        return agent.decide(view)
    domain, user = view.domain, believe(view).user
    appraisal, row = appraise(domain, user, view.world), domain.plans.find_row(view.before)
    return propose(domain.plans[heuristic(ChangeContext(domain, user, view.earlier_world, view.world, row, appraisal))])


BASELINES: dict[str, Decide] = {
    "rules": agent.decide,
    "never_asks": decide_without_asking,
    "always_asks": decide_after_asking_all,
    "stated_only": decide_from_goal_only,
    **{name: partial(_decide_by, heuristic) for name, heuristic in (SEARCH_HEURISTICS | HELD_OUT_HEURISTICS).items()},
}
