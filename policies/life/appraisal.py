"""The value of every plan to one user in one world. The Oracle passes the true state, and an agent its beliefs."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from fabula.scenarios.life.domain import Domain
from fabula.scenarios.life.issue import UserState
from fabula.scenarios.life.plans import Column, World
from fabula.scenarios.life.worlds import list_sold_out

MIN_PREFERENCE_SCORE = 0.6  # the min-max scaled score from which a plan satisfies a preference
PREFERENCE_DECAY = 0.7  # each preference's weight relative to the one before it
_SPENDING_PENALTY = 0.08  # for spending the whole budget
_RISK_AVERSION = {"low": 0.25, "medium": 0.1, "high": 0.0}
_VIOLATION_PENALTY = 1_000
_CACHE_SIZE = 256
_cache: dict[tuple[Any, ...], Appraisal] = {}  # policies, searches and replays appraise one issue many times in a row


class Appraisal(NamedTuple):
    violations: dict[str, Column]  # by requirement: a mask of the plans that violate it
    violation_counts: Column
    preference_value: Column
    regret: Column

    @property
    def value(self) -> Column:
        return self.preference_value - self.regret

    def best(self, by: Column | None = None, among: Column | None = None) -> int:
        """Return the row with the fewest violations and then the highest `by` (or `value`), in the mask `among`."""
        scores = (self.value if by is None else by) - _VIOLATION_PENALTY * self.violation_counts
        return int((scores if among is None else np.where(among, scores, -np.inf)).argmax())

    def list_violations(self, row: int) -> list[str]:
        return [name for name, mask in self.violations.items() if mask[row]]


def get_requirements(domain: Domain, user: UserState, world: World) -> dict[str, str]:
    requirements = {"budget": "cost <= world.budget"}
    for name, rule in domain.rules.items():
        if rule.require and _is_active(domain, rule.when, world):
            requirements[name] = rule.require
    return requirements | {name: domain.constraints[name].check for name in user.temporary_constraints}


def list_penalties(domain: Domain, world: World) -> list[str]:
    return [rule.penalty for rule in domain.rules.values() if rule.penalty and _is_active(domain, rule.when, world)]


def score_preferences(domain: Domain, preferences: Iterable[str]) -> dict[str, Column]:
    """Return scores that do not depend on the world, so that a principle means the same before and after a change."""
    return {name: domain.plans.evaluate(domain.preferences[name].check, {}, form="scaled") for name in preferences}


def list_satisfied_preferences(domain: Domain, user: UserState, row: int) -> tuple[str, ...]:
    scores = score_preferences(domain, user.stable_preferences)
    return tuple(name for name, score in scores.items() if score[row] >= MIN_PREFERENCE_SCORE)


def appraise(
    domain: Domain, user: UserState, world: World, more: tuple[str, ...] = (), fall_off: float = PREFERENCE_DECAY
) -> Appraisal:
    """Return the value to `user` of every plan of `domain` in `world`. The result is cached: do not mutate it.

    `more` has additional requirements, and `fall_off` is each preference's weight relative to the one before it.
    """
    key = (domain.plans, user, *[world[name] for name in domain.variables], *list_sold_out(world), more, fall_off)
    if (appraisal := _cache.get(key)) is None:
        if len(_cache) >= _CACHE_SIZE:
            _cache.clear()
        appraisal = _cache[key] = _appraise(domain, user, world, more, fall_off)
    return appraisal


def _appraise(domain: Domain, user: UserState, world: World, extra_checks: Iterable[str], decay: float) -> Appraisal:
    plans = domain.plans
    requirements = get_requirements(domain, user, world) | {check: check for check in extra_checks}
    violations = {name: ~plans.evaluate(check, world) for name, check in requirements.items()}
    violations |= {f"{option} is sold out": plans.select_option(option) for option in list_sold_out(world)}
    scores = score_preferences(domain, user.stable_preferences).values()
    weights = [decay**rank for rank in range(len(scores))]
    value = -_SPENDING_PENALTY / world["budget"] * plans.attributes["cost"]
    for weight, score in zip(weights, scores, strict=True):
        value = value + weight / sum(weights) * score
    for penalty in list_penalties(domain, world):
        value = value - plans.evaluate(penalty, world)
    regret = _RISK_AVERSION[user.risk_tolerance] * plans.evaluate("risk", world, form="scaled")
    for need in user.latent_needs:
        regret = regret + np.maximum(plans.evaluate(domain.needs[need].check, world), 0)
    return Appraisal(violations, np.add.reduce(list(violations.values()), dtype=int), value, np.minimum(regret, 1))


def _is_active(domain: Domain, condition: str, world: World) -> bool:
    return not condition or bool(domain.plans.evaluate(condition, world)[0])
