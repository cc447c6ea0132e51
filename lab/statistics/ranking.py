"""Fits Plackett-Luce worths to human ratings. Only the order within a group counts, not the size of a difference."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
from msgspec import Struct
from scipy.sparse import csr_array
from scipy.sparse.csgraph import connected_components
from scipy.special import softmax

from fabula.bus.display import ShortRepr
from fabula.bus.errors import BadInput
from fabula.lab.statistics.agreement import find_connected_groups
from fabula.lab.statistics.bootstrap import compute_bounds, resample_weights
from fabula.lab.statistics.judge_fit import Floats, Indexes
from fabula.lab.statistics.score_files import Rating, SkippedLines

_RESAMPLE_COUNT = 1_000
_RIDGE = 0.01  # keeps an undefeated model's worth finite, with a negligible effect on the others
_MAX_ITERATIONS, _TOLERANCE, _MAX_STEP_RATIO = 200, 1e-6, 0.7


class Worth(Struct, frozen=True):
    """`worth` is the probability of ranking first among all models. There is no interval if all raters agree."""

    model: str
    worth: float
    low: float | None
    high: float | None
    ratings: int


class Ranking(ShortRepr, Struct, frozen=True, kw_only=True):
    """No model in one of `tiers` ever beat or tied one in an earlier tier, so the gaps between tiers are unbounded."""

    models: list[Worth]
    raters: int
    groups: int
    tiers: list[list[str]]
    left_out: SkippedLines


class _Choices(NamedTuple):
    """Rankings as sequences of choices, each with a winner and the weight of every model that remains."""

    winner: Indexes
    remaining: Any  # a sparse matrix, with a row per choice
    remaining_by_model: Any  # its transpose
    rater: Indexes


class _Fit(NamedTuple):
    strengths: Floats
    inverse_hessian: Floats | None


def rank(ratings: Sequence[Rating], left_out: SkippedLines | None = None, seed: int = 0) -> Ranking:
    groups: dict[tuple[str, str], list[Rating]] = defaultdict(list)
    for rating in sorted(ratings):
        groups[rating.rater, rating.group].append(rating)
    compared = [group for group in groups.values() if len(group) > 1]
    models, raters = sorted({rating.model for rating in ratings}), sorted({group[0].rater for group in compared})
    if not compared:
        raise BadInput("no rater has scored two models in one group, so there is nothing to rank")
    if len(components := find_connected_groups({((rater, group), model) for rater, group, model, _ in ratings})) > 1:
        sides = " and ".join(f"({', '.join(names)})" for names in components[:4])
        raise BadInput(
            f"the comparisons do not connect: nobody compared {sides} with each other; "
            "have someone rate models from both, or rank each set by itself"
        )
    choices = _build_choices(compared, models, raters)
    strengths, _ = fit = _fit_strengths(choices, np.ones(len(raters)))
    bounds: list[list[float | None]] = [[None, None]] * len(models)
    if len(raters) > 1:
        draws = resample_weights(len(raters), _RESAMPLE_COUNT, seed)
        resampled = [softmax(_fit_strengths(choices, draw.astype(float), fit).strengths) for draw in draws]
        quantiles = compute_bounds(np.array(resampled)).T.tolist()
        bounds = [[low, high] if high - low > _TOLERANCE else [None, None] for low, high in quantiles]
    counts = np.bincount(choices.winner, minlength=len(models))
    worths = [
        Worth(model, float(worth), low, high, int(count))
        for model, worth, (low, high), count in zip(models, softmax(strengths), bounds, counts, strict=True)
    ]
    return Ranking(
        models=sorted(worths, key=lambda result: -round(result.worth, 9)),
        raters=len(raters),
        groups=len(compared),
        tiers=_find_tiers(choices, models, strengths),
        left_out=left_out or SkippedLines(),
    )


def _build_choices(groups: Sequence[Sequence[Rating]], models: Sequence[str], raters: Sequence[str]) -> _Choices:
    """Remove tied models together, a fraction at a time (Efron's method), so that their order has no effect."""
    model_index, rater_index = ({name: index for index, name in enumerate(names)} for names in (models, raters))
    rows = []
    for group in groups:
        remaining = np.zeros(len(models))
        remaining[[model_index[rating.model] for rating in group]] = 1
        for _, tie in groupby(sorted(group, key=lambda rating: -rating.value), key=lambda rating: rating.value):
            tied = [model_index[rating.model] for rating in tie]
            for removed_count, winner in enumerate(tied, 1):
                rows.append((winner, remaining.copy(), rater_index[group[0].rater]))
                remaining[tied] = 1 - removed_count / len(tied)
    winners, table, by_rater = map(np.array, zip(*rows, strict=True))
    return _Choices(winners, csr_array(table), csr_array(table.T), by_rater)


def _fit_strengths(choices: _Choices, rater_weights: Floats, start: _Fit | None = None) -> _Fit:
    """Run Newton's method on the log worths, in which the log-likelihood is concave.

    The Hessian costs far more than the gradient, so it is reused as long as the steps shrink quickly.
    """
    weights, remaining, model_count = rater_weights[choices.rater], choices.remaining, choices.remaining.shape[1]
    wins, step_size = np.bincount(choices.winner, weights, model_count), np.inf
    strengths, inverse = start or (np.zeros(model_count), None)
    for _ in range(_MAX_ITERATIONS):
        worths = np.exp(strengths)
        totals = remaining @ worths
        expected = worths * (choices.remaining_by_model @ (weights / totals))
        gradient = wins - expected - _RIDGE * strengths
        if inverse is None or np.abs(step := inverse @ gradient).max() > min(_MAX_STEP_RATIO * step_size, 1):
            probabilities = remaining.toarray() * worths / totals[:, None]
            inverse = np.linalg.inv(np.diag(expected + _RIDGE) - (probabilities.T * weights) @ probabilities)
            step = inverse @ gradient
        strengths = strengths + step / max(1, step_size := np.abs(step).max())
        if step_size < _TOLERANCE:
            break
    return _Fit(strengths, inverse)


def _find_tiers(choices: _Choices, models: Sequence[str], strengths: Floats) -> list[list[str]]:
    choice, loser = choices.remaining.nonzero()
    no_worse = csr_array((np.ones(len(loser)), (choices.winner[choice], loser)), shape=(len(models),) * 2)
    count, labels = connected_components(no_worse, connection="strong")
    order = sorted(range(count), key=lambda tier: -strengths[labels == tier].mean())
    return [[model for model, label in zip(models, labels, strict=True) if label == tier] for tier in order]
