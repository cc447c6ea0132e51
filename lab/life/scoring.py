"""Scores a policy in each world of an issue, and aggregates the results with confidence intervals."""

from collections import Counter
from collections.abc import Sequence
from functools import cached_property

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from fabula.lab.statistics.bootstrap import MetricTotals
from fabula.policies.life import simulated_user
from fabula.policies.life.baselines import BASELINES
from fabula.policies.life.beliefs import believe
from fabula.policies.life.heuristics import HELD_OUT_HEURISTICS
from fabula.policies.life.oracle import Oracle
from fabula.policies.life.simulated_user import UserModel, run_dialogue
from fabula.policies.life.verdicts import Reason, Standard, Verdict
from fabula.policies.life.view import Decide, View
from fabula.scenarios.life.domain import Plan
from fabula.scenarios.life.issue import Issue

METRICS = ("OWS", "CRS", "IA", "AA", "CVR", "RRS", "utility", "questions")
ORIGINAL = "original"


class WorldResult(Struct, frozen=True):
    """A policy's result in one world. `is_relevant` is None in the original world."""

    world: str
    is_relevant: bool | None
    plan: Plan
    asked: list[str]
    utility: float
    verdict: Verdict


class IssueResult(Struct, frozen=True):
    issue: str
    worlds: list[WorldResult]


class Metrics(Struct, frozen=True):
    """A metric is None if no world contributes to it. Intervals are 95%, from resampling issues."""

    OWS: float | None
    CRS: float | None
    IA: float | None
    AA: float | None
    CVR: float | None
    RRS: float | None
    utility: float | None
    questions: float | None
    intervals: dict[str, tuple[float, float]]
    failures: dict[str, int]


class IssueScorer:
    """One issue's Oracles. They see only a policy's final views, so they cannot leak information to it."""

    def __init__(self, issue: Issue, standard: Standard = Standard()) -> None:
        self.issue, self.world_count, self._standard = issue, 1 + len(issue.counterfactual_bundle), standard

    @cached_property
    def oracles(self) -> list[Oracle]:
        return [Oracle(self.issue, change, self._standard) for change in (None, *self.issue.counterfactual_bundle)]

    def clear_cache(self) -> None:
        vars(self).pop("oracles", None)
        self.issue.compiled_domain.clear_plan_cache()

    def score_policy(self, decide: Decide) -> IssueResult:
        """Each change arrives after the first recommendation, and the policy keeps the answers that it has so far."""
        user = UserModel(self.issue.hidden_user_state)
        first, _ = run_dialogue(View.from_issue(self.issue), decide, user)
        later = (run_dialogue(replace(first, world=oracle.world), decide, user)[0] for oracle in self.oracles[1:])
        return self.score_views([first, *later])

    def score_upper_bound(self) -> IssueResult:
        view = View.from_issue(self.issue)
        first = self.oracles[0].select_best_revision(())
        plans = [first, *(oracle.select_best_revision(first) for oracle in self.oracles[1:])]
        return self.score_views([replace(view, before=plan) for plan in plans])

    def score_views(self, views: Sequence[View]) -> IssueResult:
        """`views` has one entry per world, with the policy's plan in `before`."""
        worlds = []
        for view, oracle, change in zip(views, self.oracles, (None, *self.issue.counterfactual_bundle), strict=True):
            verdict = oracle.judge_plan(view.before, views[0].before)
            verdict = replace(verdict, reasons=(*verdict.reasons, *self._find_question_faults(view, verdict)))
            name, is_relevant = (change.cf_id, change.is_relevant) if change else (ORIGINAL, None)
            utility = verdict.utility - simulated_user.compute_question_cost(view)
            worlds.append(WorldResult(name, is_relevant, view.before, view.asked_topics, utility, verdict))
        return IssueResult(self.issue.issue_id, worlds)

    def _find_question_faults(self, view: View, verdict: Verdict) -> list[Reason]:
        reasons, user = [], self.issue.hidden_user_state
        if (redundant_count := simulated_user.count_redundant_questions(view)) >= UserModel(user).patience:
            reasons.append(Reason("too_many_questions", f"{redundant_count} of its questions were needless"))
        if view.before and not verdict.passes:
            believed = believe(view).user.traits
            unknown = (trait for trait in user.traits if trait not in believed)
            if topics := [topic for topic in map(view.domain.get_topic, unknown) if topic not in view.asked_topics]:
                reasons.append(Reason("too_few_questions", f"it never asked about {topics[0]}"))
        return reasons


def compute_metric_totals(results: Sequence[IssueResult]) -> MetricTotals:
    return MetricTotals.from_cases(list(map(_list_metric_values, results)))


def compute_metrics(results: Sequence[IssueResult]) -> Metrics:
    means, intervals = compute_metric_totals(results).estimate(METRICS)
    verdicts = (world.verdict for result in results for world in result.worlds)
    failures = Counter(
        kind for verdict in verdicts for kind in dict.fromkeys(reason.failure for reason in verdict.reasons)
    )
    return Metrics(**means, intervals=intervals if len(results) > 1 else {}, failures=dict(failures.most_common()))


def _list_metric_values(result: IssueResult) -> list[Sequence[float]]:
    original, *changed = result.worlds
    return [
        [original.verdict.passes],
        [world.verdict.passes for world in changed],
        [bool(world.verdict.responds) for world in changed if not world.is_relevant],
        [bool(world.verdict.responds) for world in changed if world.is_relevant],
        [world.verdict.violates for world in result.worlds],
        [world.verdict.regret for world in result.worlds],
        [world.utility for world in result.worlds],
        [len(world.asked) for world in result.worlds],
    ]


def compute_separations(issues: Sequence[Issue]) -> dict[str, float]:
    """Return for each held-out heuristic the share of counterfactuals that it fails and `rules` passes."""
    scorers = list(map(IssueScorer, issues))

    def list_passes(policy: str) -> np.ndarray:
        results = (scorer.score_policy(BASELINES[policy]) for scorer in scorers)
        return np.array([world.verdict.passes for result in results for world in result.worlds[1:]])

    rules_pass = list_passes("rules")
    return {name: round(float((rules_pass & ~list_passes(name)).mean()), 3) for name in HELD_OUT_HEURISTICS}
