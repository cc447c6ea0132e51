"""Simulates a user's satisfaction with the committed plan, and their feedback on it."""

import math
from random import Random
from typing import NamedTuple

from msgspec.structs import replace

from fabula.policies.life.appraisal import MIN_PREFERENCE_SCORE, appraise, score_preferences
from fabula.policies.life.outcomes import Signals
from fabula.policies.life.simulated_user import UserModel, compute_question_cost
from fabula.policies.life.view import Action, View
from fabula.scenarios.life.domain import LocalizedText, localize
from fabula.scenarios.life.keywords import Language

_HEDGING_FEE, _FIRM_MISHAP_LOSS, _HEDGED_MISHAP_LOSS, _SHOCK_LOSS = 0.05, 0.5, 0.1, 0.6
_NOISE = 0.08  # the standard deviation of the variation in feedback that is independent of the plan
_MENTION_PROBABILITY = 0.6
_SHOCK_TEXT = ("An emergency in the family put an end to it.", "家里出了急事，只好作罢。")
_DRIFT_TEXT = ("I have changed my mind about what I want.", "我改主意了。")
_MISHAP_TEXT = ("Part of it fell through, and I could not get my money back.", "有一项泡汤了，钱也退不回来。")
_VIOLATION_TEXT = ("It did not fit how things were.", "这和实际情况不符。")
_SUMMARIES = (("It went badly.", "很不顺利。"), ("It was all right.", "还可以。"), ("It went very well.", "非常顺利。"))


class Experience(NamedTuple):
    satisfaction: float  # from 0 to 1, without noise
    complaints: list[LocalizedText]


def simulate_experience(view: View, action: Action, user_model: UserModel) -> Experience:
    domain, row, drift = view.domain, view.domain.plans.find_row(action.plan), user_model.drift
    user = replace(user_model.user, stable_preferences=drift) if drift else user_model.user
    appraisal = appraise(domain, user, view.world)
    best_row, violations = appraisal.best(), appraisal.list_violations(row)
    has_mishap = domain.plans.evaluate(domain.uncertainty, view.world)[row] > user_model.luck
    gap = max(float(appraisal.value[best_row] - appraisal.value[row]), 0)
    loss = user_model.steepness * gap + user_model.hardship * bool(violations)
    loss += has_mishap * (_FIRM_MISHAP_LOSS if action.firm else _HEDGED_MISHAP_LOSS) + _HEDGING_FEE * (not action.firm)
    loss += _SHOCK_LOSS * user_model.shock + compute_question_cost(view)
    scores = score_preferences(domain, user.stable_preferences).items()
    unmet = [name for name, score in scores if score[row] < min(MIN_PREFERENCE_SCORE, score[best_row] - 0.15)]
    complaints = [domain.traits[name].says if name in domain.traits else _VIOLATION_TEXT for name in violations + unmet]
    events = ((_SHOCK_TEXT, user_model.shock), (_DRIFT_TEXT, drift), (_MISHAP_TEXT, has_mishap and action.firm))
    complaints += [text for text, has_occurred in events if has_occurred]
    # The exponential gives diminishing losses, so that one severe fault does not completely mask another.
    return Experience(math.exp(-1.3 * float(loss)), list(dict.fromkeys(complaints)))


def sample_feedback(experience: Experience, language: Language, rng: Random) -> tuple[Signals, str]:
    """Return noisy signals, and a text that mentions some of the complaints."""
    satisfaction = experience.satisfaction + rng.gauss(0, _NOISE)

    def sample_binary(threshold: float, slope: float) -> float:
        return float(rng.random() < 1 / (1 + math.exp(slope * (threshold - satisfaction))))

    def add_noise(value: float, minimum: float = 0) -> float:
        return round(min(max(value + rng.gauss(0, _NOISE), minimum), 1), 2)

    signals = Signals(
        adoption=sample_binary(0.45, 10),
        manual_correction=1 - sample_binary(0.65, 8),
        explicit_satisfaction=round(1 + 4 * add_noise(satisfaction)),
        regret=add_noise(1 - satisfaction),
        goal_progress=add_noise(satisfaction),
        trust_delta=add_noise(1.5 * (satisfaction - 0.65), -1),
        reengagement=sample_binary(0.55, 8),
        complaint_or_undo=1 - sample_binary(0.35, 10),
        time_to_feedback_days=rng.randint(2, 21),
    )
    summary = _SUMMARIES[(satisfaction > 0.55) + (satisfaction > 0.8)]
    complaints = [text for text in experience.complaints if rng.random() < _MENTION_PROBABILITY]
    return signals, " ".join(localize(text, language) for text in (summary, *complaints))
