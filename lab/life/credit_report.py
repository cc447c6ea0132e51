"""The metrics of the credit benchmark, and its page."""

from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import starmap, zip_longest

import numpy as np
from msgspec import Struct
from sklearn.metrics import roc_auc_score

from fabula.bus.display import ShortRepr
from fabula.lab.life.credit_baselines import CreditPrediction
from fabula.lab.life.credit_updates import UpdateEffects
from fabula.lab.life.simulated_replays import CreditExample
from fabula.lab.pages import render_page
from fabula.lab.statistics.bootstrap import MetricTotals, compute_bootstrap_interval, resample_indexes
from fabula.policies.life.factors import AGENT_FACTORS, FACTORS, get_fault_turn
from fabula.policies.story.similarity import compute_f1

METRICS = ("CauseF1", "StepF1", "Brier", "ECE", "AUC", "MUR", "no_blame_blamed", "HUR", "preserved", "TUG", "DOI")
_BIN_COUNT, _RESAMPLE_COUNT = 10, 100


class CreditMetrics(Struct, frozen=True, kw_only=True):
    """Intervals are 95%, over trajectories. A metric is None if no trajectory or update contributes to it."""

    CauseF1: float | None
    StepF1: float | None
    Brier: float | None
    ECE: float | None
    AUC: float | None
    MUR: float | None
    no_blame_blamed: float | None
    HUR: float | None
    preserved: float | None
    TUG: float | None
    DOI: float | None
    intervals: dict[str, tuple[float, float]]


class ReliabilityBin(Struct, frozen=True):
    predicted: float
    observed: float
    count: int


class CreditResult(ShortRepr, Struct, frozen=True):
    """`confusion` counts the Critic's top cause by top true cause. `replays` is the mean per trajectory."""

    trajectories: int
    unseen_trajectories: int
    trained_on: int
    methods: dict[str, CreditMetrics]
    unseen_domains: dict[str, CreditMetrics]
    replays: float
    review_share: float
    confusion: dict[str, dict[str, int]]
    reliability: list[ReliabilityBin]
    left_out: dict[str, str]
    model: str | None
    model_calls: int


def compute_credit_metrics(
    examples: Sequence[CreditExample], predictions: Sequence[CreditPrediction], effects: Sequence[UpdateEffects] = ()
) -> CreditMetrics:
    cases = list(starmap(_list_metric_values, zip_longest(examples, predictions, effects)))
    values, intervals = MetricTotals.from_cases([case.values() for case in cases]).estimate(list(cases[0]))
    is_cause, probabilities = _tabulate_causes(examples), _tabulate([row.probabilities for row in predictions])
    preventability = _tabulate([row.preventability for row in predictions])
    resamples = resample_indexes(len(examples), (_RESAMPLE_COUNT, len(examples)))
    for name, metric, scores in (("ECE", _compute_ece, probabilities), ("AUC", _compute_auc, preventability)):
        values[name] = round(metric(is_cause, scores), 4)
        intervals[name] = compute_bootstrap_interval(
            np.array([metric(is_cause[rows], scores[rows]) for rows in resamples])
        )
    return CreditMetrics(**values, intervals=intervals)


def compute_confusion_matrix(
    examples: Sequence[CreditExample], predictions: Sequence[CreditPrediction]
) -> dict[str, dict[str, int]]:
    def get_top_cause(shares: Mapping[str, float]) -> str:
        return max(shares, key=shares.__getitem__, default="")

    pairs = zip(examples, predictions, strict=True)
    counts = Counter((get_top_cause(truth.shares), get_top_cause(row.shares)) for (truth, _), row in pairs)
    return {actual: {predicted: counts[actual, predicted] for predicted in FACTORS} for actual in FACTORS}


def compute_reliability_bins(
    examples: Sequence[CreditExample], predictions: Sequence[CreditPrediction]
) -> list[ReliabilityBin]:
    return _build_bins(_tabulate_causes(examples), _tabulate([row.probabilities for row in predictions]))


def render_credit_page(credit: CreditResult) -> str:
    return render_page("life/credit", credit=credit, metrics=METRICS)


def _list_metric_values(
    example: CreditExample, prediction: CreditPrediction, effects: UpdateEffects | None
) -> dict[str, Sequence[float]]:
    actual, predicted, shares = example.trajectory.causes, set(prediction.causes), example.trajectory.shares
    plan_turn = len(example.record.view.said) + 1
    actual_turns, predicted_turns = (
        {get_fault_turn(name, plan_turn + 1, plan_turn) for name in causes} - {None} for causes in (actual, predicted)
    )
    retests = effects.retests if effects else []
    return {
        "CauseF1": [compute_f1(actual, predicted)],
        "StepF1": [compute_f1(actual_turns, predicted_turns if prediction.turns is None else set(prediction.turns))],
        "Brier": [np.mean([(prediction.shares.get(name, 0) - shares.get(name, 0)) ** 2 for name in FACTORS]).item()],
        "MUR": [bool(predicted.intersection(AGENT_FACTORS) - actual)],
        "no_blame_blamed": [bool(predicted.intersection(AGENT_FACTORS))] * actual.isdisjoint(AGENT_FACTORS),
        "HUR": [retest.is_harmful for retest in retests],
        "preserved": [1 - retest.broken / retest.passed for retest in retests if retest.passed],
        "TUG": effects.gains if effects else [],
        "DOI": [effects.utility_change] if effects else [],
    }


def _tabulate(scores: Sequence[Mapping[str, float]]) -> np.ndarray:
    return np.array([[row.get(name, 0) for name in FACTORS] for row in scores], dtype=float)


def _tabulate_causes(examples: Sequence[CreditExample]) -> np.ndarray:
    return np.array([[name in example.trajectory.causes for name in FACTORS] for example in examples])


def _build_bins(is_cause: np.ndarray, probabilities: np.ndarray) -> list[ReliabilityBin]:
    bin_indexes, bins = np.minimum((probabilities * _BIN_COUNT).astype(int), _BIN_COUNT - 1), []
    for index in range(_BIN_COUNT):
        if (mask := bin_indexes == index).any():
            predicted, observed = (round(float(table[mask].mean()), 4) for table in (probabilities, is_cause))
            bins.append(ReliabilityBin(predicted, observed, int(mask.sum())))
    return bins


def _compute_ece(is_cause: np.ndarray, probabilities: np.ndarray) -> float:
    bins = _build_bins(is_cause, probabilities)
    return sum(abs(row.predicted - row.observed) * row.count for row in bins) / is_cause.size


def _compute_auc(is_cause: np.ndarray, scores: np.ndarray) -> float:
    """Return the ROC AUC over the agent's factors, which are the preventable ones."""
    labels = is_cause[:, : len(AGENT_FACTORS)].ravel()
    return float(roc_auc_score(labels, scores[:, : len(AGENT_FACTORS)].ravel())) if labels.any() else 0.5
