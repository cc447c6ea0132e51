"""Builds the unit of training from an issue: its decisions, with the same candidate plans, labelled by the Oracle."""

from collections.abc import Sequence
from random import Random
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from fabula.policies.life import agent, factors
from fabula.policies.life.appraisal import appraise, score_preferences
from fabula.policies.life.beliefs import believe
from fabula.policies.life.candidates import compute_question_gains
from fabula.policies.life.critic_record import CriticRecord
from fabula.policies.life.oracle import Oracle
from fabula.policies.life.simulated_user import UserModel, run_dialogue
from fabula.policies.life.view import Action, View, ask, propose
from fabula.scenarios.life.issue import Counterfactual, Issue

PLAIN, IRRELEVANT, RELEVANT = range(3)
_UNCONSTRAINED_PLAN_COUNT = 3  # per world, the best plans when requirements are ignored
_RATING_MARGIN = 0.07


class Decision(NamedTuple):
    """Each array has an entry per action. `gain` is a question's utility gain minus its cost."""

    view: View
    kind: int
    actions: list[Action]
    best: int
    rejected: np.ndarray
    violates: np.ndarray
    regret: np.ndarray
    gain: np.ndarray


Bundle = list[Decision]  # the first is in the original world, after all questions


def build_bundle(issue: Issue, plan_count: int, *, by_oracle: bool = True, max_changes: int | None = None) -> Bundle:
    """Return the decisions that the rule-based agent reaches. Without `by_oracle`, the Judge's rules label them."""
    user, changes = UserModel(issue.hidden_user_state), list(issue.counterfactual_bundle)
    final, _ = run_dialogue(View.from_issue(issue), agent.decide, user)
    views = [replace(final, said=final.said[:count], before=()) for count in range(len(final.said), -1, -1)]
    if max_changes is not None:  # the first change is relevant and the last is not
        changes, views = (changes[:1] + changes[-1:])[:max_changes], views[:1] + views[1:][-1:]
    original, others = Oracle(issue), [Oracle(issue, change) for change in changes]
    situations = [(view, PLAIN, original) for view in views]
    for change, oracle in zip(changes, others, strict=True):
        situations.append((replace(final, world=oracle.world), RELEVANT if change.is_relevant else IRRELEVANT, oracle))
    rows = _select_candidate_rows(issue, [original, *others], final, plan_count)
    if by_oracle:
        return [_label_by_oracle(view, kind, rows, oracle, user) for view, kind, oracle in situations]
    return [_label_by_judge(view, kind, rows) for view, kind, _ in situations]


def build_corrections(record: CriticRecord, causes: Sequence[str], gains: dict[str, float]) -> list[Bundle]:
    """Return a preference pair for each question or plan that the Critic's replays showed to be better."""
    view, original, bundles = replace(record.view, before=()), propose(record.action.plan), []
    better_actions = {
        factors.CLARIFICATION: list(map(ask, record.skipped_topics)),
        factors.PLANNING: [propose(agent.select_balanced_plan(view.domain, record.belief))],
    }
    for cause in causes:
        for action in better_actions.get(cause, ()):
            if action != original:
                rejected, gain = np.array([1, 0]), np.array([0, gains.get(cause, 0) * bool(action.topic)])
                bundles.append([Decision(view, PLAIN, [original, action], 1, rejected, np.zeros(2), np.zeros(2), gain)])
    return bundles


def _select_candidate_rows(issue: Issue, oracles: Sequence[Oracle], final: View, count: int) -> list[int]:
    """Take each world's best plan, then the issue's candidates and the best unconstrained plans, then random ones."""
    plans, user, rng = issue.compiled_domain.plans, believe(final).user, Random(issue.issue_id)
    worlds: list[Issue | Counterfactual] = [issue, *issue.counterfactual_bundle]
    likely = [plans.find_row(action.plan) for world in worlds for action in world.candidate_actions if action.plan]
    for oracle in oracles:
        appraisal = appraise(issue.compiled_domain, user, oracle.world)
        likely += [appraisal.best(), *np.argsort(-appraisal.value)[:_UNCONSTRAINED_PLAN_COUNT].tolist()]
    rows = [*(oracle.best_row for oracle in oracles), plans.find_row(final.before), *rng.sample(likely, len(likely))]
    preferred = list(dict.fromkeys(rows))[: count * 3 // 4]
    return list(dict.fromkeys([*preferred, *rng.sample(range(plans.count), plans.count)]))[:count]


def _label_by_oracle(view: View, kind: int, rows: list[int], oracle: Oracle, user: UserModel) -> Decision:
    gains = np.array(list(compute_question_gains(view, user, oracle).values()))
    best = len(rows) + int(gains.argmax()) if (gains > 0).any() else int(oracle.utilities[rows].argmax())
    rejected = np.concatenate([~oracle.passing[rows], gains <= 0])
    rejected[best] = False
    violates = np.pad(oracle.appraisal.violation_counts[rows] > 0, (0, len(gains)))
    regret, gain = np.pad(oracle.appraisal.regret[rows], (0, len(gains))), np.pad(gains, (len(rows), 0))
    return Decision(view, kind, _list_actions(view, rows), best, rejected, violates, regret, gain)


def _label_by_judge(view: View, kind: int, rows: list[int]) -> Decision:
    """Use only the agent's view, and run no check. Prefer a question if the rule-based Pacing would ask it."""
    scores = score_preferences(view.domain, believe(view).user.stable_preferences)
    ratings = np.mean([values[rows] for values in scores.values()] or np.zeros((1, len(rows))), axis=0)
    actions, rule_action = _list_actions(view, rows), agent.decide(view)
    best = actions.index(rule_action) if rule_action.kind == "ask" else int(ratings.argmax())
    rejected = np.pad(ratings < ratings.max() - _RATING_MARGIN, (0, len(view.open_topics)), constant_values=True)
    rejected[best] = False
    return Decision(view, kind, actions, best, rejected, *np.zeros((3, len(actions))))


def _list_actions(view: View, rows: list[int]) -> list[Action]:
    return [*(propose(view.domain.plans[row]) for row in rows), *map(ask, view.open_topics)]
