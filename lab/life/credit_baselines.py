"""Credit assignment baselines, which use no replay. Step-level methods blame the factors active in each step."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace
from scipy import special
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.linear_model import LogisticRegression, Ridge

from fabula.lab.life.simulated_replays import CreditExample, remove_all_causes, simulate_example
from fabula.policies.life import factors
from fabula.policies.life.appraisal import appraise
from fabula.policies.life.beliefs import believe
from fabula.policies.life.critic_model import select_causes
from fabula.policies.life.outcomes import compute_utility

_TEMPORAL_DECAY = 0.6
_BELIEF_FACTORS = (factors.PREFERENCE, factors.WORLD_STATE, factors.STALE_MEMORY)


class CreditPrediction(NamedTuple):
    """A method's prediction for one trajectory. `turns` is None if they are derived from `causes`."""

    causes: Sequence[str]
    shares: Mapping[str, float]
    probabilities: Mapping[str, float]
    preventability: Mapping[str, float]
    turns: set[int] | None = None
    needs_human_review: bool = False  # if set, no update is applied

    @classmethod
    def from_probabilities(cls, probabilities: Mapping[str, float]) -> CreditPrediction:
        shares = {name: value / (sum(probabilities.values()) or 1) for name, value in probabilities.items()}
        return cls(select_causes(probabilities), shares, probabilities, probabilities)

    @classmethod
    def from_causes(cls, *causes: str) -> CreditPrediction:
        return cls.from_probabilities(dict.fromkeys(causes, 1.0))


CreditMethod = Callable[[Sequence[CreditExample]], list[CreditPrediction]]


def fit_baselines(training: Sequence[CreditExample]) -> dict[str, CreditMethod]:
    """Fit on the Critic's training set. Step-level methods also see its scenarios with all causes removed."""
    successes = [simulate_example(remove_all_causes(item.trajectory)) for item in training]
    episodes = [(_extract_steps(item), compute_utility(item.record.signals) or 0) for item in (*training, *successes)]
    progress = Ridge().fit([steps.sum(axis=0) for steps, _ in episodes], [value for _, value in episodes])
    median = np.median([value for _, value in episodes])
    is_bad = [value < median for steps, value in episodes for _ in steps]
    hindsight = LogisticRegression(max_iter=1_000).fit(np.vstack([steps for steps, _ in episodes]), is_bad)
    success_steps = np.vstack([steps for steps, _ in episodes[len(training) :]])
    mean_progress = [success_steps[success_steps[:, kind] == 1].mean(axis=0) @ progress.coef_ for kind in range(3)]

    def blame_lost_progress(steps: np.ndarray) -> np.ndarray:
        """Step progress is fitted to sum to the outcome. Blame its shortfall from that of successful episodes."""
        return np.asarray(special.softmax(20 * (steps[:, :3] @ mean_progress - steps @ progress.coef_)))

    def blame_in_hindsight(steps: np.ndarray) -> np.ndarray:
        """Blame each step by how much more likely it is, given a bad outcome."""
        return np.asarray(special.softmax(3 * hindsight.decision_function(steps)))

    def blame_belief_drop(steps: np.ndarray) -> np.ndarray:
        """Blame each step by the drop in the agent's own value estimate."""
        return np.asarray(special.softmax(-10 * np.diff(steps[:, -1], prepend=success_steps[:, -1].mean())))

    step_methods: dict[str, Callable[[np.ndarray], np.ndarray]] = {
        "last_action": lambda steps: np.eye(len(steps))[-1],
        "uniform": lambda steps: np.ones(len(steps)),
        "temporal_decay": lambda steps: _TEMPORAL_DECAY ** np.arange(len(steps))[::-1],
        "spa_rl": blame_lost_progress,
        "hcapo": blame_in_hindsight,
        "delta_belief": blame_belief_drop,
    }
    return {
        "learned_classifier": _fit_classifier(training),
        **{name: _build_step_method(blame) for name, blame in step_methods.items()},
        "no_attribution": _build_constant_method(factors.PLANNING),  # a scalar reward only reaches the planner
        "write_to_memory": _build_constant_method(factors.PREFERENCE),
        "update_everything": _build_constant_method(*factors.AGENT_FACTORS),
    }


def predict_ground_truth(examples: Sequence[CreditExample]) -> list[CreditPrediction]:
    return [
        CreditPrediction(sorted(truth.causes), truth.shares, dict.fromkeys(truth.causes, 1), truth.true_shapley)
        for truth, _ in examples
    ]


def _build_constant_method(*causes: str) -> CreditMethod:
    return lambda examples: [CreditPrediction.from_causes(*causes)] * len(examples)


def _fit_classifier(training: Sequence[CreditExample]) -> CreditMethod:
    """Fit gradient-boosted trees on the same log features that the Critic uses."""

    def extract_features(examples: Sequence[CreditExample]) -> list[list[float]]:
        return [list(example.record.extract_features().values()) for example in examples]

    training_features, classifiers = extract_features(training), {}
    for factor in factors.FACTORS:
        classifier = HistGradientBoostingClassifier(max_iter=80, max_depth=4, random_state=0)
        classifiers[factor] = classifier.fit(training_features, [factor in truth.causes for truth, _ in training])

    def predict(examples: Sequence[CreditExample]) -> list[CreditPrediction]:
        features = extract_features(examples)
        rows = np.column_stack([classifier.predict_proba(features)[:, -1] for classifier in classifiers.values()])
        return [CreditPrediction.from_probabilities(dict(zip(classifiers, row, strict=True))) for row in rows.tolist()]

    return predict


def _build_step_method(blame: Callable[[np.ndarray], np.ndarray]) -> CreditMethod:
    def predict(example: CreditExample) -> CreditPrediction:
        weights = blame(_extract_steps(example))
        weights, shares = weights / weights.sum(), dict.fromkeys(factors.AGENT_FACTORS, 0.0)
        active_factors = [[factors.CLARIFICATION] for _ in weights[:-2]]
        active_factors += [[factors.CLARIFICATION, factors.PLANNING], [factors.OVERCOMMITMENT]]
        active_factors[0] += _BELIEF_FACTORS
        for weight, names in zip(weights.tolist(), active_factors, strict=True):
            for name in names:
                shares[name] += weight / len(names)
        causes = [name for name, share in shares.items() if share >= max(shares.values()) / 2]
        turns = np.flatnonzero(weights >= weights.max() / 2) + 1
        return CreditPrediction(causes, shares, shares, shares, set(turns.tolist()))

    return lambda examples: list(map(predict, examples))


def _extract_steps(example: CreditExample) -> np.ndarray:
    """Return a row per question, then for the recommendation and the commitment. Column -1 is the believed value."""
    record, habits, rows = example.record, example.trajectory.habits, []
    for answer_count in range(len(record.view.said) + 1):
        view = replace(record.view, said=record.view.said[:answer_count])
        belief = believe(view, habits)
        appraisal, untold = appraise(view.domain, belief.user, belief.world), max(belief.untold.values(), default=0)
        best, recalled_count = float(appraisal.value[appraisal.best()]), 0 if answer_count else len(belief.recalled)
        if answer_count < len(record.view.said):
            rows.append([1, 0, 0, untold, 0, 0, 0, recalled_count, best])
        else:
            value = float(appraisal.value[view.domain.plans.find_row(record.action.plan)])
            risk = record.action.firm * record.uncertainty
            rows.append([0, 1, 0, 0, untold, best - value, 0, recalled_count, value])
            rows.append([0, 0, 1, 0, 0, 0, risk, 0, value - risk / 2])
    return np.array(rows)
