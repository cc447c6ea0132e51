"""Builds a Finding from the results of replays."""

import math
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

import numpy as np
from msgspec.structs import replace
from scipy import special

from fabula.policies.credit.finding import MIN_CONFIDENCE, NO_SINGLE_CAUSE, Culprit, Finding, Interaction, Interval
from fabula.policies.credit.replay_order import BisectionResult, ShapleyResult
from fabula.policies.credit.shapley import IntervalEstimate, Posterior

INSUFFICIENT_REPLAYS = Finding(note="the budget ended, or the replays failed, before every suspect had been tried once")
_INCONCLUSIVE_NOTE = "the replays left the answer unclear; raise the budget, or have a person look"
_NO_FAULTY_ACT_NOTE = "doing the acts anew does not help, so look at the models, prompts or inputs"
_MIN_INTERACTION = 0.05  # as a fraction of the range of utilities


def build_finding(
    probabilities: Mapping[str, float], shares: Mapping[str, float], causes: list[str], uncontrollable: Collection[str]
) -> Finding:
    confidence = math.prod(value if name in causes else 1 - value for name, value in probabilities.items())
    return Finding(
        causes=causes,
        responsibility=_round_values(dict(sorted(shares.items(), key=lambda item: -item[1]))),
        chances=_round_values(probabilities),
        controllability=round(sum(share for name, share in shares.items() if name not in uncontrollable), 4),
        confidence=round(confidence, 4),
        needs_human_review=confidence < MIN_CONFIDENCE,
        note=_INCONCLUSIVE_NOTE if confidence < MIN_CONFIDENCE else "",
    )


def add_estimates(finding: Finding, posterior: Posterior) -> Finding:
    effects = {name: posterior.estimate_effect((name,)) for name in posterior.game.players}
    values, threshold = posterior.estimate_shapley_values(), _MIN_INTERACTION * float(np.ptp(posterior.utilities))
    interactions = [
        Interaction(pair, "both_are_needed" if size.low > 0 else "either_will_do", round(size.mean, 4), _round_ci(size))
        for pair, size in posterior.estimate_interactions().items()
        if size.low > threshold or size.high < -threshold
    ]
    return replace(
        finding,
        preventability={name: round(effect.mean, 4) for name, effect in effects.items()},
        preventability_intervals={name: _round_ci(effect) for name, effect in effects.items()},
        shapley={name: round(value.mean, 4) for name, value in values.items()},
        shapley_intervals={name: _round_ci(value) for name, value in values.items()},
        interactions=interactions,
    )


def attribute_to_factors(result: ShapleyResult) -> Finding:
    """Attribute to user-defined factors. No model is trained on them, so probabilities come from the posterior."""
    if not (posterior := result.posterior):
        return INSUFFICIENT_REPLAYS
    values, threshold = posterior.estimate_shapley_values(), 0.1 * float(np.ptp(posterior.utilities)) or 1
    t_scores = {name: (value.mean - threshold) / (value.standard_error or 1e-9) for name, value in values.items()}
    probabilities = {name: float(special.stdtr(posterior.degrees_of_freedom, t)) for name, t in t_scores.items()}
    weights = {name: probabilities[name] * max(value.mean, 0) for name, value in values.items()}
    no_cause = math.prod(1 - probability for probability in probabilities.values())
    shares = {name: (1 - no_cause) * weight / (sum(weights.values()) or 1) for name, weight in weights.items()}
    causes = sorted((name for name in probabilities if probabilities[name] >= 0.5), key=lambda name: -weights[name])
    shares[NO_SINGLE_CAUSE] = 1 - sum(shares.values())
    finding = add_estimates(build_finding(probabilities, shares, causes, [NO_SINGLE_CAUSE]), posterior)
    return finding if result.is_conclusive else replace(finding, needs_human_review=True, note=_INCONCLUSIVE_NOTE)


def attribute_to_acts(result: BisectionResult, acts: Sequence[Culprit], uncontrollable: Collection[str]) -> Finding:
    if not (posterior := result.posterior):
        return INSUFFICIENT_REPLAYS
    by_role: dict[str, float] = defaultdict(float)
    for act, probability in zip(acts, posterior.probabilities.tolist(), strict=True):
        by_role[act.role] += probability
    likeliest, no_cause = int(posterior.probabilities.argmax()), 1 - float(posterior.probabilities.sum())
    culprit, drop = acts[likeliest], posterior.drops[likeliest]
    finding = build_finding(by_role, by_role | {NO_SINGLE_CAUSE: no_cause}, [], [NO_SINGLE_CAUSE, *uncontrollable])
    if posterior.probabilities[likeliest] < max(no_cause, MIN_CONFIDENCE):
        note = _NO_FAULTY_ACT_NOTE if result.is_conclusive else _INCONCLUSIVE_NOTE
        return replace(finding, confidence=round(no_cause, 4), needs_human_review=True, note=note)
    culprit = replace(culprit, effect=round(drop.mean, 4), interval=_round_ci(drop))
    return replace(
        finding,
        causes=[culprit.role],
        culprit=culprit,
        culprits=[culprit],
        preventability={culprit.role: round(drop.mean, 4)},
        preventability_intervals={culprit.role: _round_ci(drop)},
        confidence=round(float(posterior.probabilities[likeliest]), 4),
        needs_human_review=not result.is_conclusive,
        note="" if result.is_conclusive else _INCONCLUSIVE_NOTE,
    )


def clip_intervals(finding: Finding, span: float) -> Finding:
    """Limit the intervals of gains to those that a measure whose range has the width `span` allows."""

    def clip(interval: Interval) -> Interval:
        low, high = np.clip(interval, -span, span).tolist()
        return low, high

    culprits = [replace(culprit, interval=culprit.interval and clip(culprit.interval)) for culprit in finding.culprits]
    return replace(
        finding,
        culprit=next(iter(culprits), None),
        culprits=culprits,
        preventability_intervals={name: clip(interval) for name, interval in finding.preventability_intervals.items()},
        shapley_intervals={name: clip(interval) for name, interval in finding.shapley_intervals.items()},
    )


def _round_values(values: Mapping[str, float]) -> dict[str, float]:
    return {name: round(value, 4) for name, value in values.items()}


def _round_ci(estimate: IntervalEstimate) -> tuple[float, float]:
    return round(estimate.low, 4), round(estimate.high, 4)
