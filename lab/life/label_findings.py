"""Evaluates the policies and the Oracle against human preferences between plans."""

import math
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

import msgspec
import numpy as np
from msgspec import Struct
lazy from sklearn.linear_model import LogisticRegression
lazy from sklearn.model_selection import GroupKFold, cross_val_predict

from fabula.bus.display import ShortRepr
from fabula.bus.errors import BadInput
from fabula.lab.life.labels import KeyedPair, PairSide, SheetKey, get_key_path
from fabula.lab.statistics.bootstrap import MetricTotals, compute_bootstrap_interval
from fabula.lab.tables import read_table
from fabula.policies.life.verdicts import Standard

MIN_LABELS_TO_CALIBRATE = 20
_TIES = ("tie", "same", "equal", "平", "平局")
_CHOICES = {"a": 1.0, "plan a": 1.0, "b": 0.0, "plan b": 0.0} | dict.fromkeys(_TIES, 0.5)
_FOLD_COUNT = 5


class Proportion(Struct, frozen=True):
    """A proportion with a 95% interval over issues. A tie counts as 0.5."""

    share: float
    low: float
    high: float
    labels: int


class LabelResults(ShortRepr, Struct, frozen=True):
    """`oracles` has each oracle's agreement with the raters. The calibrated one is scored on held-out issues."""

    labels: int
    unlabelled: int
    HPWR: dict[str, Proportion]
    oracles: dict[str, Proportion]
    judge: str
    standard: Standard | None
    note: str


def read_label_results(sheet: Path) -> LabelResults:
    rows, key_path = read_table(sheet, ["pair", "preferred"], ["rater"]), get_key_path(sheet)
    try:
        key = msgspec.json.decode(key_path.read_bytes(), type=SheetKey)
    except OSError, msgspec.DecodeError:
        raise BadInput(f"{key_path} is missing or damaged; keep it beside the sheet, under that name") from None
    choices: dict[tuple[str, str], float] = {}
    for row in rows:
        name, answer = row.get_text("pair").lower(), row.get_keyword("preferred").replace("_", " ")
        rater = row.cells.get("rater", "").casefold()
        if name not in key.pairs:
            raise row.build_error(f"the pair {name!r} is not in {key_path}; use the key that came with the sheet")
        if answer and answer not in _CHOICES:
            raise row.build_error(f"preferred is {answer[:40]!r}; write A, B or tie")
        if answer and choices.setdefault((name, rater), _CHOICES[answer]) != _CHOICES[answer]:
            raise row.build_error(f"one rater has two answers for {name}; keep one, or name each rater")
    if not choices:
        raise BadInput(f"{sheet} has no label yet; write A, B or tie under `preferred`")
    labels = [(key.pairs[name], choice) for (name, _), choice in choices.items()]
    return _summarize_labels(labels, len(key.pairs.keys() - {name for name, _ in choices}), key.judge)


def _summarize_labels(labels: list[tuple[KeyedPair, float]], unlabelled_count: int, judge: str) -> LabelResults:
    wins = defaultdict(list)
    for pair, choice in labels:
        wins[pair.sides[0].policy].append((pair.issue, choice))
        wins[pair.sides[1].policy].append((pair.issue, 1 - choice))
    decisive = [(pair, choice) for pair, choice in labels if choice != 0.5]

    def compute_margins(score: Callable[[PairSide], float]) -> list[float]:
        return [score(pair.sides[0]) - score(pair.sides[1]) for pair, _ in decisive]

    margins = {
        "hybrid": compute_margins(lambda side: side.verdict.compute_hybrid_score(side.rating, Standard())),
        "hard_only": compute_margins(lambda side: -side.verdict.violates),
        "judge_only": compute_margins(lambda side: side.rating or 3),
    }
    standard, oracles = None, {}
    note = f"{MIN_LABELS_TO_CALIBRATE} labels other than ties, on {_FOLD_COUNT} issues, are needed to fit a standard"
    if len(decisive) >= MIN_LABELS_TO_CALIBRATE and len({pair.issue for pair, _ in decisive}) >= _FOLD_COUNT:
        standard, margins["calibrated_hybrid"] = _fit_standard(decisive)
        note = "" if standard else "people did not prefer the plans that the Oracle values more, so no standard fits"
    for name in margins if decisive else ():
        rows = zip(decisive, np.sign(margins[name]), strict=True)
        oracles[name] = _estimate_share([(pair.issue, 0.5 + sign * (choice - 0.5)) for (pair, choice), sign in rows])
    hpwr = {policy: _estimate_share(wins[policy]) for policy in sorted(wins)}
    return LabelResults(len(labels), unlabelled_count, hpwr, oracles, judge, standard, note)


def _fit_standard(labels: list[tuple[KeyedPair, float]]) -> tuple[Standard | None, list[float]]:
    """Return a Bradley-Terry fit and its held-out margins. The tolerance is the gap at which the odds are 3 to 1."""

    def extract_features(side: PairSide) -> np.ndarray:
        verdict = side.verdict
        return np.array([verdict.regret - verdict.gap, -verdict.regret, -verdict.violates / 4, (side.rating or 3) / 16])

    gaps = np.array([extract_features(pair.sides[0]) - extract_features(pair.sides[1]) for pair, _ in labels])
    choices, groups = np.array([choice for _, choice in labels]), [pair.issue for pair, _ in labels] * 2
    features, targets = np.vstack([gaps, -gaps]), np.concatenate([choices, 1 - choices])
    model, folds = LogisticRegression(alpha=1 / 30, fit_intercept=False), GroupKFold(_FOLD_COUNT)
    margins = cross_val_predict(model, features, targets, groups=groups, cv=folds, method="decision_function")
    preference, regret, _, judge = model.fit(features, targets).coef_[0].tolist()
    if preference <= math.log(3):
        return None, margins[: len(labels)].tolist()
    weights = np.clip([regret / preference, judge / preference / 4], 0, 10).round(3).tolist()
    return Standard(round(math.log(3) / preference, 3), *weights), margins[: len(labels)].tolist()


def _estimate_share(values: list[tuple[str, float]]) -> Proportion:
    by_issue = defaultdict(list)
    for issue, value in values:
        by_issue[issue].append(value)
    totals = MetricTotals.from_cases([[issue_values] for issue_values in by_issue.values()])
    low, high = compute_bootstrap_interval(totals.resample_means()[:, 0]) if len(by_issue) >= _FOLD_COUNT else (0, 1)
    return Proportion(round(float(totals.sums.sum() / len(values)), 4), low, high, len(values))
