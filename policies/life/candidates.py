"""Candidate actions for each world, ranked by the Oracle: the best one, and the most plausible mistakes."""

import numpy as np
from msgspec.structs import replace

from fabula.policies.life.baselines import decide_from_goal_only, decide_without_asking
from fabula.policies.life.oracle import Oracle
from fabula.policies.life.simulated_user import UserModel, compute_question_cost
from fabula.policies.life.view import Action, View, ask, propose
from fabula.scenarios.life.issue import Candidate, Issue

_MAX_PLANS = 4


def compute_question_gains(view: View, user_model: UserModel, oracle: Oracle) -> dict[str, float]:
    """Return, by open topic, the utility that asking adds for an agent that then asks no more, net of its cost."""
    utilities, plans = oracle.utilities, view.domain.plans

    def compute_net_utility(view: View) -> float:
        return float(utilities[plans.find_row(decide_without_asking(view).plan)]) - compute_question_cost(view)

    baseline = compute_net_utility(view)
    views = {topic: view.add_exchange(user_model.answer(view, topic), topic) for topic in view.open_topics}
    return {topic: compute_net_utility(updated) - baseline for topic, updated in views.items()}


def add_candidates(issue: Issue) -> Issue:
    original, view, plans = Oracle(issue), View.from_issue(issue), issue.compiled_domain.plans
    actions = [propose(plans[row]) for row in _select_rows(original, plans.find_row(decide_from_goal_only(view).plan))]
    gains = compute_question_gains(view, UserModel(issue.hidden_user_state), original)
    topic = max(gains, key=gains.__getitem__)
    actions.insert(0 if gains[topic] > 0 else 1, ask(topic))
    bundle = []
    for change in issue.counterfactual_bundle:
        rows = _select_rows(Oracle(issue, change), original.best_row)
        revisions = [Action("commit" if row == original.best_row else "revise", plan=plans[row]) for row in rows]
        bundle.append(replace(change, candidate_actions=_build_candidates(revisions)))
    return replace(issue, counterfactual_bundle=tuple(bundle), candidate_actions=_build_candidates(actions))


def _select_rows(oracle: Oracle, distractor_row: int) -> list[int]:
    """Return the best plan, the distractor, and the most preferred that is infeasible, fails, or has more regret."""
    appraisal, utilities = oracle.appraisal, oracle.utilities
    is_feasible, has_more_regret = appraisal.violation_counts == 0, appraisal.regret > appraisal.regret[oracle.best_row]
    masks = (~is_feasible, is_feasible & ~oracle.passing, is_feasible & has_more_regret)
    preferred = [int(np.where(mask, appraisal.preference_value, -np.inf).argmax()) for mask in masks if mask.any()]
    rows = dict.fromkeys([oracle.best_row, distractor_row, *preferred, *np.argsort(utilities)[:_MAX_PLANS].tolist()])
    return sorted(list(rows)[:_MAX_PLANS], key=lambda row: -utilities[row])


def _build_candidates(actions: list[Action]) -> tuple[Candidate, ...]:
    ranked = enumerate(actions, 1)
    return tuple(Candidate(f"a{rank}", action.kind, rank, action.plan, action.topic) for rank, action in ranked)
