"""The methods that the power benchmarks compare with."""

import math
from statistics import fmean

import numpy as np
from scipy import stats

ALPHA, POWER, LOOK_INTERVAL = 0.05, 0.8, 8


def compute_anytime_interval(differences, step=0):
    """Return the interval of the previous release, a Gaussian-mixture confidence sequence, unchanged."""
    count = len(differences)
    shrink = (ALPHA**2 / (count + 1)) ** (1 / count) if count else 0
    if (denominator := shrink * (count + 1) - 1) <= 0:
        return -math.inf, math.inf
    mean = fmean(differences)
    deviations = [abs(difference - mean) for difference in differences]
    extra_deviation = max(step, *deviations) or abs(mean) or 1
    variance = (math.fsum(deviation**2 for deviation in deviations) + extra_deviation**2) / count
    radius = math.sqrt(variance * (count + 1) * (1 - shrink) / denominator)
    return mean - radius, mean + radius


def is_significant_as_released(differences, step):
    low, high = compute_anytime_interval(differences, step)
    return low > 0 or high < 0


def find_released_stop(differences, step):
    """Return the count of the first look at which the previous release is significant, or infinity."""
    looks = range(LOOK_INTERVAL, len(differences) + 1, LOOK_INTERVAL)
    return next((count for count in looks if is_significant_as_released(differences[:count], step)), math.inf)


def plan_released(control, treated, step):
    """Return the fewest planned pairs that give the previous release 80% power, and the mean number that it runs.

    Here and below, `control` and `treated` have a row per trial and a column per run.
    """
    rows = (treated - control).tolist()
    stops = np.array([find_released_stop(row, step) for row in rows])
    last_look = int(np.quantile(stops, POWER, method="inverted_cdf"))
    for count in range(last_look - LOOK_INTERVAL + 1, last_look + 1):
        pairs = zip(rows, stops, strict=True)
        if fmean(stop < count or is_significant_as_released(row[:count], step) for row, stop in pairs) >= POWER:
            break
    return count, float(np.minimum(stops, count).mean())


def plan_t_test(control, treated, *, is_paired):
    """Return the fewest runs per arm that give a fixed-sample t-test 80% power."""
    run_test = stats.ttest_rel if is_paired else stats.ttest_ind
    for count in range(2, control.shape[1] + 1):
        if np.mean(run_test(control[:, :count], treated[:, :count], axis=1).pvalue < ALPHA) >= POWER:
            return count
    raise ValueError(f"{control.shape[1]} runs per arm give less than {POWER:.0%} power")
