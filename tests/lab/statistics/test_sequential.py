from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given, strategies as st
from scipy import stats

from fabula.lab.statistics.sequential import MAX_LOOKS, compute_nominal_alpha, plan_looks


def compute_critical_values(looks, planned_count, alpha):
    """Return the critical value of each of `looks`, where the last spends the remainder of `alpha`."""
    alphas = [
        compute_nominal_alpha(looks[: index + 1], planned_count, is_final=count == looks[-1], alpha=alpha)
        for index, count in enumerate(looks)
    ]
    return stats.norm.isf(np.array(alphas) / 2)


@pytest.mark.parametrize(
    ("unit_count", "expected"), [(1, (1,)), (15, (15,)), (24, (8, 16, 24)), (50, (8, 16, 24, 32, 40, 50))]
)
def test_looks_follow_the_minimum_interval(unit_count, expected):
    assert plan_looks(unit_count, 8) == expected


@given(st.integers(1, 10_000), st.integers(1, 200))
def test_looks_are_few_spaced_and_end_at_the_unit_count(unit_count, min_interval):
    looks = plan_looks(unit_count, min_interval)
    assert looks[-1] == unit_count and len(looks) <= MAX_LOOKS
    assert all(later - earlier >= min_interval for earlier, later in pairwise(looks))
    assert all(count % min_interval == 0 for count in looks[:-1])


def test_single_look_has_the_whole_alpha():
    assert compute_nominal_alpha([24], 24) == compute_nominal_alpha([8], 24, is_final=True) == 0.05


@pytest.mark.parametrize(
    ("looks", "planned_count", "alpha"),
    [((8, 16, 24), 24, 0.05), ((8, 16, 24), 24, 0.005), ((8, 13), 50, 0.05), ((5_040, 5_041), 10_000, 0.05)],
)
def test_crossing_probability_equals_alpha_by_multivariate_normal_integration(looks, planned_count, alpha):
    critical_values = compute_critical_values(looks, planned_count, alpha)
    correlation = np.sqrt(np.minimum.outer(looks, looks) / np.maximum.outer(looks, looks))
    distribution = stats.multivariate_normal(cov=correlation, seed=0)
    assert 1 - distribution.cdf(critical_values, lower_limit=-critical_values) == pytest.approx(alpha, abs=1e-4)


def test_twenty_looks_keep_the_error_rate_of_random_walks():
    looks = plan_looks(10_000, 8)
    increments = np.random.default_rng(0).standard_normal((100_000, len(looks))) * np.sqrt(np.diff((0, *looks)))
    scores = np.abs(increments.cumsum(axis=1)) / np.sqrt(looks)
    has_crossed = (scores > compute_critical_values(looks, 10_000, 0.05)).any(axis=1)
    assert has_crossed.mean() == pytest.approx(0.05, abs=0.002)


def test_final_look_before_the_planned_count_has_more_alpha():
    assert compute_nominal_alpha([8, 16], 24) < compute_nominal_alpha([8, 16], 24, is_final=True) < 0.05


@pytest.mark.parametrize("looks", [[], [0], [8, 8], [16, 8], [8, 25]])
def test_invalid_looks_are_rejected(looks):
    with pytest.raises(ValueError, match="looks_so_far"):
        compute_nominal_alpha(looks, 24)
