"""Group-sequential boundaries by alpha spending (Lan and DeMets), for a two-sided test.

After a fraction t of the planned units, the looks so far may have spent `alpha * (0.27 * t + 0.73 * t**4)`. The quartic
term keeps most of alpha, and so of the power, for the last look. The linear term lets a large effect stop at the first.

Intervals at the nominal alpha of each look are repeated confidence intervals: they hold together with probability
1 - `alpha`, so the one at the stopping look does too. The boundaries come from recursive numerical integration of a
running sum of standard normal values, over the paths that have crossed no earlier boundary.
"""

import math
from collections.abc import Sequence
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

lazy import numpy as np
lazy from numpy.typing import NDArray
lazy from scipy.special import ndtr

from fabula.lab.statistics.bisection import find_boundary

MAX_LOOKS = 20
_LINEAR_WEIGHT = 0.27  # about the least at which 8 gains in the first 8 of 24 binary pairs are significant
_CELL_COUNT = 400
_MAX_CRITICAL_VALUE = 12


class _Paths(NamedTuple):
    """The distribution of the running sum over the paths that have not stopped: `masses` at the points `sums`."""

    sums: NDArray[np.float64]
    masses: NDArray[np.float64]


def plan_looks(unit_count: int, min_interval: int) -> tuple[int, ...]:
    """Return the cumulative unit counts of at most `MAX_LOOKS` looks. The last is `unit_count`.

    The others are multiples of `min_interval`, and consecutive looks are at least `min_interval` apart.
    """
    if unit_count < 1 or min_interval < 1:
        raise ValueError(f"unit_count={unit_count} and min_interval={min_interval} must be at least 1")
    interval = min_interval * math.ceil(unit_count / (MAX_LOOKS * min_interval))
    return (*range(interval, unit_count - min_interval + 1, interval), unit_count)


def compute_nominal_alpha(
    looks_so_far: Sequence[int], planned_count: int, *, is_final: bool = False, alpha: float = 0.05
) -> float:
    """Return the two-sided alpha for the last of `looks_so_far`, which are cumulative unit counts.

    `is_final` spends the remainder of `alpha` before `planned_count` is reached. That is valid only if the reason for
    stopping, such as a budget, does not depend on the observed effect.
    """
    looks = tuple(looks_so_far)
    if not looks or any(previous >= count for previous, count in pairwise((0, *looks))) or looks[-1] > planned_count:
        raise ValueError(f"looks_so_far={looks} must increase strictly, from 1 to planned_count={planned_count}")
    if not 0 < alpha < 1:
        raise ValueError(f"alpha={alpha} must be between 0 and 1")
    if len(looks) == 1:
        return _compute_spent_alpha(looks[0], planned_count, alpha, is_final)
    return math.erfc(_compute_boundary(looks, planned_count, alpha, is_final) / math.sqrt(2 * looks[-1]))


def _compute_spent_alpha(count: int, planned_count: int, alpha: float, is_final: bool = False) -> float:
    fraction = count / planned_count
    if is_final or fraction == 1:
        return alpha
    return alpha * (_LINEAR_WEIGHT * fraction + (1 - _LINEAR_WEIGHT) * fraction**4)


@lru_cache(maxsize=1024)
def _compute_boundary(looks: tuple[int, ...], planned_count: int, alpha: float, is_final: bool) -> float:
    """Return the absolute running sum at which the last of `looks` stops."""
    previous_count, count = (0, *looks)[-2:]
    sums, masses = _compute_continuing_paths(looks[:-1], planned_count, alpha)
    deviation = math.sqrt(count - previous_count)
    spent_before = _compute_spent_alpha(previous_count, planned_count, alpha)
    increment = _compute_spent_alpha(count, planned_count, alpha, is_final) - spent_before
    return find_boundary(
        lambda boundary: 2 * float(masses @ ndtr((sums - boundary) / deviation)) > increment,
        inside=0,
        outside=_MAX_CRITICAL_VALUE * math.sqrt(count),
    )


@lru_cache(maxsize=1024)
def _compute_continuing_paths(looks: tuple[int, ...], planned_count: int, alpha: float) -> _Paths:
    if not looks:
        return _Paths(np.zeros(1), np.ones(1))
    previous_count, count = (0, *looks)[-2:]
    sums, masses = _compute_continuing_paths(looks[:-1], planned_count, alpha)
    boundary = _compute_boundary(looks, planned_count, alpha, False)
    edges = np.linspace(-boundary, boundary, _CELL_COUNT + 1)
    cumulative_masses = ndtr((edges[:, None] - sums) / math.sqrt(count - previous_count)) @ masses
    return _Paths((edges[:-1] + edges[1:]) / 2, np.diff(cumulative_masses))
