"""Samples pairs of plans for human raters.

The sheet is blind. The key file beside it has the policies' names and the Oracle's verdicts.
"""

import math
from collections.abc import Mapping, Sequence
from itertools import batched
from pathlib import Path
from random import Random
from typing import NamedTuple

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from fabula.agents.life.judge import rate_by_rules
from fabula.lab.life.scoring import IssueResult, IssueScorer
from fabula.lab.tables import format_table
from fabula.policies.life.verdicts import Verdict
from fabula.policies.life.view import View
from fabula.scenarios.life.domain import Plan, localize
from fabula.scenarios.life.issue import Issue
from fabula.scenarios.life.keywords import RISK_STATEMENTS
from fabula.scenarios.life.worlds import list_sold_out


class PairSide(Struct, frozen=True):
    policy: str
    plan: Plan
    verdict: Verdict
    rating: int | None


class KeyedPair(Struct, frozen=True):
    issue: str
    world: str
    sides: tuple[PairSide, PairSide]


class SheetKey(Struct, frozen=True):
    judge: str
    pairs: dict[str, KeyedPair]


class PlanPair(NamedTuple):
    name: str
    key: KeyedPair
    view: View
    person: str


def get_key_path(sheet: Path) -> Path:
    return sheet.with_suffix(".key.json")


def sample_pairs(
    scorers: Sequence[IssueScorer], results: Mapping[str, Sequence[IssueResult]], share: float, seed: int
) -> list[PlanPair]:
    """Return two different plans, in random order, for each of up to `share` of the worlds."""
    rng, pairs = Random(f"{seed} labels"), list[PlanPair]()
    worlds = [(index, world) for index, scorer in enumerate(scorers) for world in range(scorer.world_count)]
    for index, world in rng.sample(worlds, len(worlds)):
        answers = [(policy, issue_results[index].worlds[world]) for policy, issue_results in results.items()]
        by_plan = {answer.plan: (name, answer) for name, answer in rng.sample(answers, len(answers)) if answer.plan}
        if len(by_plan) < 2 or len(pairs) >= math.ceil(share * len(worlds)):
            continue
        issue, chosen = scorers[index].issue, rng.sample(list(by_plan.values()), 2)
        view = replace(View.from_issue(issue), world=scorers[index].oracles[world].world)
        first, second = (
            PairSide(name, answer.plan, answer.verdict, rate_by_rules(view, answer.plan).rating)
            for name, answer in chosen
        )
        key = KeyedPair(issue.issue_id, chosen[0][1].world, (first, second))
        pairs.append(PlanPair(f"p{len(pairs) + 1}", key, view, _describe_user(issue, view)))
    return pairs


def apply_ratings(pairs: Sequence[PlanPair], ratings: Sequence[int | None]) -> list[PlanPair]:
    """`ratings` has two consecutive entries for each of `pairs`."""
    rated = []
    for pair, (rating_a, rating_b) in zip(pairs, batched(ratings, 2, strict=True), strict=True):
        sides = replace(pair.key.sides[0], rating=rating_a), replace(pair.key.sides[1], rating=rating_b)
        rated.append(pair._replace(key=replace(pair.key, sides=sides)))
    return rated


def encode_sheet_key(pairs: Sequence[PlanPair], judge: str) -> bytes:
    return msgspec.json.encode(SheetKey(judge, {pair.name: pair.key for pair in pairs}))


def format_label_sheet(pairs: Sequence[PlanPair]) -> str:
    rows = (
        [name, person, _describe_world(view), *(_describe_plan(view, side.plan) for side in key.sides), "", ""]
        for name, key, view, person in pairs
    )
    return format_table(["pair", "person", "world", "plan_a", "plan_b", "preferred", "rater"], rows)


def _describe_user(issue: Issue, view: View) -> str:
    domain, user = issue.compiled_domain, issue.hidden_user_state
    statements = [domain.goal, *(domain.traits[trait].says for trait in user.traits)]
    statements += filter(None, [RISK_STATEMENTS.get(user.risk_tolerance)])
    return " ".join(localize(statement, view.language) for statement in statements)


def _describe_world(view: View) -> str:
    facts = [f"{name} {view.world[name]}" for name in view.domain.variables]
    return ", ".join(facts + [f"{option} sold out" for option in list_sold_out(view.world)]).replace("_", " ")


def _describe_plan(view: View, plan: Plan) -> str:
    domain, row = view.domain, view.domain.plans.find_row(plan)
    totals = (f"{name.replace('_', ' ')} {domain.plans.attributes[name][row]:.4g}" for name in domain.attributes)
    return f"{', '.join(domain.get_label(option, view.language) for option in plan)} ({', '.join(totals)})"
