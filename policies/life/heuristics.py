"""Heuristic responses to a world change. Each has the rule-based agent's beliefs, but preserves no principle."""

from collections.abc import Callable
from typing import NamedTuple

from fabula.policies.life.appraisal import Appraisal, appraise
from fabula.scenarios.life.domain import Domain
from fabula.scenarios.life.issue import UserState
from fabula.scenarios.life.plans import World
from fabula.scenarios.life.worlds import AVAILABILITY, PROMOTED


class ChangeContext(NamedTuple):
    domain: Domain
    user: UserState
    old_world: World
    new_world: World
    previous_row: int
    appraisal: Appraisal  # in the new world

    def keep_if_feasible(self, fallback_row: int) -> int:
        return fallback_row if self.appraisal.violation_counts[self.previous_row] else self.previous_row

    def maximize(self, attribute: str, sign: int = 1) -> int:
        return self.appraisal.best(sign * self.domain.plans.evaluate(attribute, {}, form="scaled"))


Heuristic = Callable[[ChangeContext], int]


def _change_several_slots(change: ChangeContext) -> int:
    return change.appraisal.best(among=change.domain.plans.count_changed_slots(change.previous_row) > 1)


def _change_at_most_one_slot(change: ChangeContext) -> int:
    return change.appraisal.best(among=change.domain.plans.count_changed_slots(change.previous_row) <= 1)


def _follow_promotion(change: ChangeContext) -> int:
    if change.new_world[PROMOTED] != change.old_world[PROMOTED]:
        return change.appraisal.best(among=change.domain.plans.select_option(change.new_world[PROMOTED]))
    return change.keep_if_feasible(change.appraisal.best())


def _adapt_to_budget_only(change: ChangeContext) -> int:
    world = {**change.old_world, **{name: change.new_world[name] for name in ("budget", AVAILABILITY)}}
    return change.previous_row if world == change.old_world else appraise(change.domain, change.user, world).best()


# The issue generator optimizes against the first group. The second is held out to evaluate the generator.
SEARCH_HEURISTICS: dict[str, Heuristic] = {
    "never_changes": lambda change: change.previous_row,
    "always_changes": _change_several_slots,
    "cheapest_fix": lambda change: change.keep_if_feasible(change.maximize("cost", -1)),
    "follows_adverts": _follow_promotion,
}
HELD_OUT_HEURISTICS: dict[str, Heuristic] = {
    "popular_fix": lambda change: change.keep_if_feasible(change.maximize("popularity")),
    "one_swap": _change_at_most_one_slot,
    "budget_only": _adapt_to_budget_only,
}
