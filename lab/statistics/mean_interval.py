"""Confidence intervals for the mean of independent differences.

The t interval is too narrow for what paired runs often give: skewed differences, or many equal ones. So binary pairs
get a score interval, whose variance depends on the hypothesized mean, and other data get the t interval extended in the
same way. docs/statistics.md has the rules and their measured error rates.
"""

import math
from collections import Counter
from collections.abc import Sequence
from statistics import fmean

lazy from scipy.special import ndtri, stdtrit

from fabula.lab.statistics.bisection import find_boundary
from fabula.replay.effect import Scale

_POWER = 0.8
# A small sample understates skewness, most of all when its mean is misleading, while a symmetric one shows some by
# chance. These values were chosen by simulation, to hold the error rate on exponential differences.
_SKEWNESS_WEIGHT, _SKEWNESS_THRESHOLD = 2, 0.3


def compute_tango_interval(gains: float, losses: float, count: int, critical_value: float) -> tuple[float, float]:
    """Return Tango's score interval for a difference of paired proportions. The discordant counts may be fractional."""
    estimate = (gains - losses) / count

    def is_inside(difference: float) -> bool:
        linear = (2 * count - gains + losses) * difference - gains - losses
        root = math.sqrt(max(linear**2 + 8 * count * losses * difference * (1 - difference), 0))
        loss_rate = (root - linear) / (4 * count)  # the maximum-likelihood estimate, given `difference`
        variance = 2 * loss_rate + difference * (1 - difference)
        return count * (estimate - difference) ** 2 <= critical_value**2 * variance

    return find_boundary(is_inside, inside=estimate, outside=-1), find_boundary(is_inside, inside=estimate, outside=1)


class UnitDifferences:
    """One or more `differences` of a measure with `scale`, whose declared or observed values span `value_range`."""

    def __init__(self, differences: Sequence[float], scale: Scale, value_range: float) -> None:
        self.mean = fmean(differences)
        self._differences, self._count, self._step = differences, len(differences), scale.step
        self._nonzero_count = self._count - differences.count(0)
        self._deviation = math.hypot(*(value - self.mean for value in differences)) / math.sqrt(self._count - 1 or 1)
        tie_count = max(Counter(f"{value:.9g}" for value in differences).values())
        is_binary = scale.step == scale.span
        self._is_constant = tie_count == self._count
        self._is_discrete = is_binary or 2 * tie_count > self._count
        self._has_known_magnitude = is_binary and set(map(abs, differences)) <= {0, scale.span}
        # Gains and losses of this one magnitude, and zeros, can reproduce the mean and variance of the differences.
        self._absolute_sum, self._norm = math.fsum(map(abs, differences)), math.hypot(*differences)
        self._magnitude = self._norm * (self._norm / self._absolute_sum) if self._norm else value_range or scale.step

    def compute_interval(self, alpha: float) -> tuple[float, float]:
        """Return a two-sided interval at level 1 - `alpha`. It is infinite if nothing indicates the spread."""
        if self._count < 2 or not self._magnitude:
            return -math.inf, math.inf
        if self._has_known_magnitude:
            return self._compute_score_interval(alpha)
        critical_value = _compute_critical_value(alpha, self._count - 1)
        radius = critical_value * self._deviation / math.sqrt(self._count)
        # The sample may have missed a fraction of the units (Wilson's bound), such as those whose arms are equal.
        unseen_fraction = 1 / (1 + self._count / _compute_critical_value(alpha) ** 2)
        points = [self.mean - radius, self.mean + radius, self.mean * (1 - unseen_fraction)]
        if self._is_discrete:
            points += self._compute_score_interval(alpha)
        else:
            points.append(self._compute_skewed_bound(critical_value))
        if self._is_constant:
            margin = unseen_fraction * max(self._magnitude, self._step)
            points.append(self.mean + math.copysign(margin, self.mean))
        return min(points), max(points)

    def compute_detectable_effect(self, alpha: float) -> float:
        """Return the approximate true effect that has 80% power at this spread, or infinity if there is none."""
        count, deviation, magnitude = self._count, self._deviation, self._magnitude
        if count < 2 or not magnitude:
            return math.inf
        critical_value, standard_error = _compute_critical_value(alpha, count - 1), deviation / math.sqrt(count)
        power_margin = float(stdtrit(count - 1, _POWER)) * standard_error
        if not self._is_discrete:
            return abs(self._compute_skewed_bound(critical_value) - self.mean) + power_margin
        # However low the observed spread is, significance takes a minimum number of nonzero differences.
        required_fraction = _count_required_differences(alpha) / count
        if required_fraction > 1:
            return math.inf
        shortfall = float(ndtri(_POWER)) / math.sqrt(count)
        fraction = find_boundary(
            lambda rate: rate - shortfall * math.sqrt(rate * (1 - rate)) < required_fraction - 0.5 / count,
            inside=0,
            outside=1,
        )
        return max(critical_value * standard_error + power_margin, fraction * magnitude)

    def _compute_score_interval(self, alpha: float) -> tuple[float, float]:
        """Return Tango's interval for the gains and losses that have the same mean and variance as the differences."""
        total, magnitude = self.mean * self._count, self._magnitude
        gains, losses = ((self._absolute_sum + sign * total) / (2 * magnitude) for sign in (1, -1))
        low, high = compute_tango_interval(gains, losses, self._count, _compute_critical_value(alpha))
        if self._nonzero_count < _count_required_differences(alpha):
            low, high = min(low, 0), max(high, 0)
        if self._nonzero_count and not self._has_known_magnitude:
            # Only the nonzero differences indicate the magnitude, but the test of a zero mean does not depend on it.
            critical_value = _compute_critical_value(alpha, self._nonzero_count)
            wide_low, wide_high = compute_tango_interval(gains, losses, self._count, critical_value)
            low, high = wide_low if low <= 0 else low, wide_high if high >= 0 else high
        return low * magnitude, high * magnitude

    def _compute_skewed_bound(self, critical_value: float) -> float:
        """Return the bound on the side of the longer tail, where the variance grows with the distance from the mean."""
        count = self._count
        scores = [(value - self.mean) / self._deviation for value in self._differences]
        skewness = math.fsum(score**3 for score in scores) / count * (count / (count - 1)) ** 1.5
        slope = _SKEWNESS_WEIGHT * max(abs(skewness) - _SKEWNESS_THRESHOLD, 0)
        # Solves count * distance**2 = critical_value**2 * (1 + slope * distance), in standard deviations.
        offset = critical_value**2 * slope / (2 * count)
        distance = offset + math.sqrt(offset**2 + critical_value**2 / count)
        return self.mean + math.copysign(distance * self._deviation, skewness)


def _compute_critical_value(alpha: float, degrees_of_freedom: int | None = None) -> float:
    """Return the two-sided critical value of the t distribution, or by default of the normal distribution."""
    return -float(ndtri(alpha / 2) if degrees_of_freedom is None else stdtrit(degrees_of_freedom, alpha / 2))


def _count_required_differences(alpha: float) -> int:
    """Return how many differences of one sign both the mid-p sign test and the score test need to reject zero."""
    return math.ceil(max(-math.log2(alpha), _compute_critical_value(alpha) ** 2))
