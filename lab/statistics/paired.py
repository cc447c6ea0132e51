"""The mean difference of paired runs, clustered by unit, with an interval that allows for failed runs."""

import math
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

from fabula.lab.statistics.mean_interval import UnitDifferences
from fabula.replay.effect import Scale

type Cluster = Sequence[tuple[float | None, float | None]]

_MIN_PAIRS_FOR_INFERENCE = 5  # with fewer, a count often looks binary, so the interval is the whole range
_ROUNDING_ERROR = 1e-14  # relative to the values


class Difference(NamedTuple):
    """Treated minus control. `effect` and the means cover the complete pairs. A value of None is unknown.

    `failure_bounds` has the lowest and highest effect that the failed runs could have given, and `low`, `high` and
    `significant` allow for both. A true effect of `detectable_effect` would be significant with 80% probability.
    """

    effect: float | None
    low: float | None
    high: float | None
    significant: bool
    control_mean: float | None
    treated_mean: float | None
    detectable_effect: float | None
    failure_bounds: tuple[float, float] | None


def estimate_difference(clusters: Sequence[Cluster], scale: Scale, alpha: float = 0.05) -> Difference:
    """Return the mean difference over `clusters`, with a two-sided interval at level 1 - `alpha`.

    A cluster has the `(control, treated)` values of one independent unit, with None for a failed run. Clusters have
    equal weight. A failed run could have had any value in `scale`, or in the observed range where `scale` is unbounded.
    """
    if not 0 < alpha < 1:
        raise ValueError(f"alpha={alpha} must be between 0 and 1")
    clusters = [cluster for cluster in clusters if cluster]
    values = {value for cluster in clusters for pair in cluster for value in pair if value is not None}
    complete = [pairs for cluster in clusters if (pairs := _select_complete_pairs(cluster))]
    complete_count = sum(map(len, complete))
    declared_scale, scale = scale, _infer_scale(scale, values)
    minimum = scale.minimum if math.isfinite(scale.minimum) else min(values, default=-math.inf)
    maximum = scale.maximum if math.isfinite(scale.maximum) else max(values, default=math.inf)

    def summarize_units(units: Sequence[Cluster], failed_control: float, failed_treated: float) -> UnitDifferences:
        differences = [_compute_unit_difference(unit, failed_control, failed_treated) for unit in units]
        return UnitDifferences(differences, scale, maximum - minimum)

    extremes = failure_bounds = None
    if complete_count < sum(map(len, clusters)) and math.isfinite(maximum - minimum):
        extremes = summarize_units(clusters, maximum, minimum), summarize_units(clusters, minimum, maximum)
        failure_bounds = extremes[0].mean, extremes[1].mean
    if not complete:
        return Difference(None, None, None, False, None, None, None, failure_bounds)

    observed = summarize_units(complete, math.nan, math.nan)
    if extremes:
        lowest, highest = extremes
        low, high = lowest.compute_interval(alpha)[0], highest.compute_interval(alpha)[1]
        failure_margin = max(observed.mean - lowest.mean, highest.mean - observed.mean)
    else:
        (low, high), failure_margin = observed.compute_interval(alpha), 0
    if scale != declared_scale and complete_count < _MIN_PAIRS_FOR_INFERENCE:
        low, high = -math.inf, math.inf
    low, high = max(min(low, observed.mean), -scale.span), min(max(high, observed.mean), scale.span)
    detectable_effect = observed.compute_detectable_effect(alpha) + failure_margin
    return Difference(
        effect=observed.mean,
        low=_get_if_finite(low),
        high=_get_if_finite(high),
        significant=low > 0 or high < 0,
        control_mean=fmean([fmean([control for control, _ in pairs]) for pairs in complete]),
        treated_mean=fmean([fmean([treated for _, treated in pairs]) for pairs in complete]),
        detectable_effect=_get_if_finite(detectable_effect) if detectable_effect <= scale.span else None,
        failure_bounds=failure_bounds,
    )


def _select_complete_pairs(cluster: Cluster) -> list[tuple[float, float]]:
    return [(control, treated) for control, treated in cluster if control is not None and treated is not None]


def _infer_scale(scale: Scale, values: set[float]) -> Scale:
    """Return the binary scale if `scale` does not contradict it and `values` are all 0 or 1, else `scale`."""
    may_be_binary = not scale.step and scale.minimum in (-math.inf, 0) and scale.maximum in (1, math.inf)
    is_binary = may_be_binary and values and values <= {0, 1}
    return Scale(1, 0, 1) if is_binary else scale


def _compute_unit_difference(cluster: Cluster, failed_control: float, failed_treated: float) -> float:
    """Return the mean difference, with the given values for failed runs. A rounding error counts as 0."""
    terms = [failed_treated if treated is None else treated for _, treated in cluster]
    terms += [-(failed_control if control is None else control) for control, _ in cluster]
    total = math.fsum(terms)
    return total / len(cluster) if abs(total) > _ROUNDING_ERROR * max(map(abs, terms)) else 0.0


def _get_if_finite(value: float) -> float | None:
    return float(value) if math.isfinite(value) else None
