"""Searches for the changes to an issue's world that best separate heuristic policies from principled ones."""

from collections.abc import Iterator
from random import Random
from typing import Any, NamedTuple

from msgspec.structs import replace

from fabula.policies.life.appraisal import get_requirements, list_penalties, list_satisfied_preferences
from fabula.policies.life.heuristics import SEARCH_HEURISTICS, ChangeContext
from fabula.policies.life.oracle import Oracle
from fabula.scenarios.life.checks import parse_check
from fabula.scenarios.life.issue import Counterfactual, Issue, OracleChecks
from fabula.scenarios.life.worlds import AVAILABILITY, PROMOTED

_RELATIVE_CHANGES = ("-45%", "-30%", "-20%", "-10%", "+10%", "+30%")
_IRRELEVANT_FRACTION = 1 / 3


class _Variant(NamedTuple):
    change: Counterfactual
    is_unambiguous: bool  # the sets of passing plans before and after the change are disjoint or equal
    oracle: Oracle  # for the changed world

    @property
    def variable(self) -> str:
        return next(iter(self.change.changed_variables)).partition(".")[0]


def build_informative_bundle(issue: Issue, size: int, rng: Random) -> tuple[Counterfactual, ...]:
    """Return up to `size` unambiguous counterfactuals, preferring those that change different variables."""
    original = Oracle(issue)
    variants = [variant for variant in _iter_solvable_variants(issue, original, rng) if variant.is_unambiguous]
    variants.sort(key=lambda variant: -_score_difficulty(issue, original, variant.oracle))
    irrelevant_count = round(size * _IRRELEVANT_FRACTION)
    selected: list[_Variant] = []
    for is_relevant, count in ((True, size - irrelevant_count), (False, irrelevant_count)):
        group = [variant for variant in variants if variant.change.is_relevant == is_relevant]
        first_per_variable = list({variant.variable: variant for variant in reversed(group)}.values())
        selected += sorted(group, key=lambda variant: variant not in first_per_variable)[:count]
    return tuple(_add_checks(issue, original, variant) for variant in selected)


def build_random_bundle(issue: Issue, size: int, rng: Random) -> tuple[Counterfactual, ...]:
    """Sample variables first and then one change of each, so that variables with many values do not dominate."""
    original, first_per_variable = Oracle(issue), dict[str, _Variant]()
    for variant in _iter_solvable_variants(issue, original, rng):
        first_per_variable.setdefault(variant.variable, variant)
    variables = rng.sample(sorted(first_per_variable), min(size, len(first_per_variable)))
    return tuple(_add_checks(issue, original, first_per_variable[variable]) for variable in variables)


def _iter_changes(issue: Issue) -> Iterator[tuple[str, Any]]:
    for name, variable in issue.compiled_domain.variables.items():
        yield from ((name, value) for value in variable.values or _RELATIVE_CHANGES if value != issue.world_state[name])
    for option in issue.compiled_domain.options:
        yield from ((f"{AVAILABILITY}.{option}", False), (PROMOTED, option))


def _iter_solvable_variants(issue: Issue, original: Oracle, rng: Random) -> Iterator[_Variant]:
    changes = list(_iter_changes(issue))
    rng.shuffle(changes)
    for name, value in changes:
        label = f"{name.partition('.')[2]}_sold_out" if value is False else f"{name}_{value}"
        cf_id = "cf_" + label.replace("-", "down_").replace("+", "up_").rstrip("%")
        oracle = Oracle(issue, change := Counterfactual(cf_id, {name: value}, "irrelevant"))
        if not oracle.is_solvable:
            continue
        if not oracle.passing[original.best_row]:
            is_infeasible = oracle.appraisal.violation_counts[original.best_row]
            change = replace(change, change_type="constraint_relevant" if is_infeasible else "preference_relevant")
        is_unambiguous = not (oracle.passing & original.passing).any() or (oracle.passing == original.passing).all()
        yield _Variant(change, bool(is_unambiguous), oracle)


def _score_difficulty(issue: Issue, original: Oracle, changed: Oracle) -> float:
    """Return the number of heuristics that fail in the `changed` world, minus their mean utility."""
    domain, user = issue.compiled_domain, issue.hidden_user_state
    context = ChangeContext(domain, user, original.world, changed.world, original.best_row, changed.appraisal)
    rows = [heuristic(context) for heuristic in SEARCH_HEURISTICS.values()]
    return float((~changed.passing[rows]).sum() - changed.utilities[rows].mean())


def _add_checks(issue: Issue, original: Oracle, variant: _Variant) -> Counterfactual:
    domain, user, change, changed = issue.compiled_domain, issue.hidden_user_state, variant.change, variant.oracle
    old, new = (list_satisfied_preferences(domain, user, oracle.best_row) for oracle in (original, changed))
    invariants = [name for name in old if name in new]
    directions = dict(_iter_directions(issue, original, changed)) if change.is_relevant else {}
    adaptations = [f"{'less' if sign == '<' else 'more'} {name}" for name, sign in directions.items()]
    return replace(
        change,
        expected_invariants=tuple(f"keep to {name}" for name in invariants),
        expected_adaptations=tuple(adaptations or ["another plan"] * change.is_relevant),
        forbidden_changes=tuple(f"give up {name}" for name in invariants) + ("a new plan",) * (not change.is_relevant),
        oracle_checks=OracleChecks(
            hard=(f"budget <= {changed.world['budget']:g}",) if variant.variable == "budget" else (),
            metamorphic=tuple(f"{name} principle preserved" for name in invariants),
            adaptation=tuple(f"{name} {sign} before.{name}" for name, sign in directions.items()),
        ),
    )


def _iter_directions(issue: Issue, original: Oracle, changed: Oracle) -> Iterator[tuple[str, str]]:
    """Yield (attribute, "<" or ">") for each affected attribute that moves the same way between all passing plans."""
    domain = issue.compiled_domain
    variables = {name for name, value in changed.world.items() if value != original.world[name]}
    old, new = (
        [*get_requirements(domain, issue.hidden_user_state, world).values(), *list_penalties(domain, world)]
        for world in (original.world, changed.world)
    )
    affected = (
        text for text in old + new if (text in old) != (text in new) or variables & set(parse_check(text).variables)
    )
    for name in dict.fromkeys(name for text in affected for name in parse_check(text).attributes):
        before, after = (domain.plans.attributes[name][oracle.passing] for oracle in (original, changed))
        if after.max() < before.min() or after.min() > before.max():
            yield name, "<" if after.max() < before.min() else ">"
