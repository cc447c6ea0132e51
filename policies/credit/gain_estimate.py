"""A 95% interval for the difference between the mean gains of two independent groups of runs."""

import math
from collections.abc import Sequence
from statistics import fmean

from scipy import special

from fabula.policies.credit.finding import Interval

_Z = 1.96


def estimate_gain(corrected: Sequence[float], faulty: Sequence[float]) -> tuple[float, Interval]:
    """Return the difference and its interval.

    Runs with two distinct values get Newcombe's interval for proportions, and others a pooled Student's t interval.
    """
    effect, values = fmean(corrected) - fmean(faulty), sorted({*corrected, *faulty})
    if len(values) == 2:
        width = values[1] - values[0]
        (below, above), (faulty_below, faulty_above) = (
            _compute_wilson_margins(group.count(values[1]), len(group)) for group in (corrected, faulty)
        )
        margins = width * math.hypot(below, faulty_above), width * math.hypot(above, faulty_below)
    else:
        dof = max(len(corrected) + len(faulty) - 2, 1)
        squares = sum((value - fmean(group)) ** 2 for group in (corrected, faulty) for value in group)
        standard_error = math.sqrt(squares / dof * (1 / len(corrected) + 1 / len(faulty)))
        margins = (margin := float(special.stdtrit(dof, 0.975)) * standard_error), margin
    return round(effect, 4), (round(effect - margins[0], 4), round(effect + margins[1], 4))


def _compute_wilson_margins(hits: int, count: int) -> tuple[float, float]:
    """Return the distances from the proportion to the two bounds of its Wilson interval."""
    rate, scale = hits / count, 1 + _Z**2 / count
    centre = (rate + _Z**2 / (2 * count)) / scale
    radius = _Z * math.sqrt(rate * (1 - rate) / count + (_Z / (2 * count)) ** 2) / scale
    return rate - centre + radius, centre + radius - rate
