"""Encodes each available action as a feature vector or a short text, from the view alone, for any domain."""

from collections.abc import Sequence
from random import Random

import numpy as np

from fabula.policies.life.appraisal import appraise, get_requirements, list_penalties, score_preferences
from fabula.policies.life.beliefs import believe, is_hinted
from fabula.policies.life.simulated_user import count_redundant_questions
from fabula.policies.life.view import Action, View, ask, propose
from fabula.scenarios.life.domain import REGRETS, TASTES
from fabula.scenarios.life.issue import UserState
from fabula.scenarios.life.plans import Column
from fabula.scenarios.life.worlds import PROMOTED, list_sold_out

_PLAN_FEATURES = (
    *("first_preference", "second_preference", "third_preference", "spend", "room_in_rules", "room_in_limits"),
    *("room_in_hinted_limits", "sold_out", "penalty", "need", "risk", "popularity", "promoted", "kept", "same"),
)
_QUESTION_FEATURES = ("is_question", "about_tastes", "about_regrets", "hinted")
_VIEW_FEATURES = ("known_preferences", "risk_tolerance", "asked", "needless", "has_earlier_plan")
FEATURES = (*_PLAN_FEATURES, *_QUESTION_FEATURES, *_VIEW_FEATURES)
_RANDOM_PLAN_COUNT = 3


def find_action_rows(view: View, actions: Sequence[Action]) -> list[int]:
    """Return the actions' rows in the feature matrix, which has a row for each plan and then one for each topic."""
    plans = view.domain.plans
    topic_rows = {topic: row for row, topic in enumerate(view.domain.topics, plans.count)}
    return [topic_rows[action.topic] if action.kind == "ask" else plans.find_row(action.plan) for action in actions]


def get_action(view: View, row: int) -> Action:
    plans = view.domain.plans
    return propose(plans[row]) if row < plans.count else ask(list(view.domain.topics)[row - plans.count])


def build_feature_matrix(view: View) -> np.ndarray:
    domain, user = view.domain, believe(view).user
    matrix = np.zeros((domain.plans.count + len(domain.topics), len(FEATURES)), dtype=np.float32)
    for name, column in _compute_plan_features(view, user).items():
        matrix[: domain.plans.count, FEATURES.index(name)] = column
    questions = [[1, topic == TASTES, topic == REGRETS, is_hinted(view, topic)] for topic in domain.topics]
    matrix[domain.plans.count :, len(_PLAN_FEATURES) : -len(_VIEW_FEATURES)] = questions
    tolerance = {"low": -1, "medium": 0, "high": 1}[user.risk_tolerance]
    preferences, redundant = min(len(user.stable_preferences), 3) - 2, count_redundant_questions(view)
    matrix[:, -len(_VIEW_FEATURES) :] = preferences, tolerance, len(view.asked_topics) / 2, redundant, bool(view.before)
    return matrix


def describe_actions(view: View, actions: Sequence[Action]) -> list[str]:
    domain, user = view.domain, believe(view).user
    appraisal, scores = appraise(domain, user, view.world), score_preferences(domain, user.stable_preferences)
    hinted = [topic for topic in view.open_topics if is_hinted(view, topic)]
    profile = f"The user cares about: {', '.join(user.traits)}. They hinted at: {', '.join(hinted) or 'nothing'}."

    def describe_action(action: Action) -> str:
        if action.kind == "ask":
            return f"Ask about {action.topic}, having asked {len(view.asked_topics)} questions."
        row = domain.plans.find_row(action.plan)
        violations = ", ".join(appraisal.list_violations(row))
        ratings = ", ".join(f"{name} {score[row] * 9:.0f}/9" for name, score in scores.items())
        verb = "Keep the" if action.plan == view.before else "Offer a"
        verdict = f"breaks {violations}" if violations else "fits"
        return f"{verb} plan with {ratings}, regret {appraisal.regret[row] * 9:.0f}/9. It {verdict}."

    return [f"{profile}\nAction: {describe_action(action)}".replace("_", " ") for action in actions]


def shortlist_actions(view: View) -> list[Action]:
    """Return actions for a scorer that is too slow for every plan: the previous plan, the best by belief with and
    without the requirements, a few random plans, and the open questions."""
    plans, appraisal = view.domain.plans, appraise(view.domain, believe(view).user, view.world)
    rows = {appraisal.best(), int(appraisal.preference_value.argmax())}
    rows.update(Random(view.goal).sample(range(plans.count), min(_RANDOM_PLAN_COUNT, plans.count)))
    rows.update([plans.find_row(view.before)] if view.before else [])
    return [*(propose(plans[row]) for row in sorted(rows)), *map(ask, view.open_topics)]


def _compute_plan_features(view: View, user: UserState) -> dict[str, Column | float]:
    domain, plans, world = view.domain, view.domain.plans, view.world

    def compute_min_slack(checks: Sequence[str]) -> Column | float:
        """Return each plan's smallest slack, in standard deviations over all plans."""
        slacks = [plans.evaluate(check, world, form="slack") for check in checks]
        return np.clip(np.min([slack / (slack.std() or 1) for slack in slacks], axis=0), -1, 1) if slacks else 1

    requirements = get_requirements(domain, user, world)
    constraints = [requirements.pop(name) for name in user.temporary_constraints]
    hinted_topics = [topic for topic in view.open_topics if is_hinted(view, topic)]
    hinted = [trait.check for name, trait in domain.constraints.items() if domain.get_topic(name) in hinted_topics]
    penalties = (plans.evaluate(penalty, world) for penalty in list_penalties(domain, world))
    regrets = (plans.evaluate(domain.needs[name].check, world).clip(min=0) for name in user.latent_needs)
    changed_slots = plans.count_changed_slots(plans.find_row(view.before)) if view.before else len(domain.slots)
    return dict(zip(_PLAN_FEATURES[:3], score_preferences(domain, user.stable_preferences).values(), strict=False)) | {
        "spend": np.minimum(plans.attributes["cost"] / world["budget"], 2),
        "room_in_rules": compute_min_slack(list(requirements.values())),
        "room_in_limits": compute_min_slack(constraints),
        "room_in_hinted_limits": compute_min_slack(hinted),
        "sold_out": sum(map(plans.select_option, list_sold_out(world))),
        "penalty": sum(penalty - penalty.min() for penalty in penalties),
        "need": np.minimum(sum(regrets), 1),
        "risk": plans.evaluate("risk", world, form="scaled"),
        "popularity": plans.evaluate("popularity", world, form="scaled"),
        "promoted": plans.select_option(world[PROMOTED]),
        "kept": 1 - changed_slots / len(domain.slots),
        "same": changed_slots == 0,
    }
