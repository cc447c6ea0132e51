"""Fits each judge's scores on one dimension as a linear function of an episode's latent quality.

    score = level[judge] + slope[judge] * quality[episode] + noise[judge]
    quality = mean[model] + spread

This one-factor model is fitted by EM, which tolerates missing scores. Weak priors shrink the slopes towards 1 and the
variances towards _PRIOR_VARIANCE, so that a judge with few scores is not overfitted.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Indexes = NDArray[np.intp]
Mask = NDArray[np.bool_]
_SLOPE_PRIOR_SD = 0.5
_PRIOR_VARIANCE, _PRIOR_SAMPLE_SIZE = 0.3, 2
_MAX_ITERATIONS, _TOLERANCE = 500, 2e-4


class Observations(NamedTuple):
    """`episode`, `judge` and `value` have an entry per score, and `model_by_episode` one per episode."""

    episode: Indexes
    judge: Indexes
    value: Floats
    model_by_episode: Indexes
    judge_count: int
    model_count: int

    def select(self, mask: Mask) -> Observations:
        return self._replace(episode=self.episode[mask], judge=self.judge[mask], value=self.value[mask])


class JudgeFit(NamedTuple):
    """`quality` is NaN for an episode with no score, and `mean` for a model with none."""

    level: Floats
    slope: Floats
    noise: Floats
    mean: Floats
    spread: float
    quality: Floats


def fit_judges(data: Observations, start: JudgeFit | None = None) -> JudgeFit:
    episode, judge, value, model_by_episode, judge_count, model_count = data

    def sum_by_judge(weights: Floats) -> Floats:
        return np.bincount(judge, weights, judge_count).astype(float)

    def sum_by_episode(weights: Floats) -> Floats:
        return np.bincount(episode, weights, len(model_by_episode)).astype(float)

    def sum_by_model(weights: Floats) -> Floats:
        return np.bincount(model_by_episode[is_scored], weights[is_scored], model_count).astype(float)

    counts, is_scored = sum_by_judge(np.ones_like(value)), sum_by_episode(np.ones_like(value)) > 0
    divisors, quality = np.maximum(counts, 1), np.zeros(len(is_scored))
    average, ones = sum_by_judge(value) / divisors, np.ones(judge_count)
    start = start or JudgeFit(average, ones, ones * _PRIOR_VARIANCE, np.zeros(model_count), _PRIOR_VARIANCE, quality)
    level, slope, noise, mean, spread, _ = start
    for _ in range(_MAX_ITERATIONS):
        # Solve for each model's mean in closed form, since EM alone converges to it slowly.
        precision = sum_by_episode((slope**2 / noise)[judge])
        evidence = sum_by_episode((slope / noise)[judge] * (value - level[judge]))
        variance = 1 / (1 / spread + precision)
        model_weights = sum_by_model(precision * variance)
        mean = sum_by_model(evidence * variance) / np.maximum(model_weights, 1e-12)
        previous, quality = quality, variance * (mean[model_by_episode] / spread + evidence)
        if np.abs(quality - previous).max() < _TOLERANCE:
            break
        deviations = (quality - mean[model_by_episode]) ** 2 + variance
        spread = _estimate_variance(deviations[is_scored].sum(), is_scored.sum())
        mean_quality = sum_by_judge(quality[episode]) / divisors
        centred, prior_weight = quality[episode] - mean_quality[judge], noise / _SLOPE_PRIOR_SD**2
        covariance = sum_by_judge(centred * (value - average[judge]))
        slope = (covariance + prior_weight) / (sum_by_judge(centred**2 + variance[episode]) + prior_weight)
        level = average - slope * mean_quality
        errors = (value - level[judge] - slope[judge] * quality[episode]) ** 2 + slope[judge] ** 2 * variance[episode]
        noise = _estimate_variance(sum_by_judge(errors), counts)
    mean, quality = np.where(model_weights > 0, mean, np.nan), np.where(is_scored, quality, np.nan)
    return JudgeFit(level, slope, noise, mean, spread, quality)


def _estimate_variance(sum_of_squares: Any, count: Any) -> Any:
    return (sum_of_squares + _PRIOR_SAMPLE_SIZE * _PRIOR_VARIANCE) / (count + _PRIOR_SAMPLE_SIZE)
