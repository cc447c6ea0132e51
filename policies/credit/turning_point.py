"""Finds the act after which an episode could no longer succeed, by noisy bisection.

A replay from index i keeps the acts before i and reruns the rest. If act j is at fault, the replays from indexes up to
j are good, and those from later indexes are as bad as the episode was.
"""

from typing import NamedTuple

import numpy as np
from scipy import special

from fabula.policies.credit.shapley import IntervalEstimate

_NO_FAULT_PRIOR = 0.3
_MIN_NOISE = 0.15  # relative to the standard deviation of all replays, so that a few equal ones are not decisive


class FaultPosterior(NamedTuple):
    probabilities: np.ndarray  # one per act; the remainder is the probability that no act is at fault
    drops: list[IntervalEstimate]

    def select_indexes(self, count: int) -> list[int]:
        """Return `count` evenly spaced quantiles of the posterior, or the two sides of an act that dominates it."""
        shares = self.probabilities / (self.probabilities.sum() or 1)
        if shares.max() >= 0.5:
            return [int(shares.argmax()) + number % 2 for number in range(count)]
        cumulative = np.concatenate([[0], np.cumsum(shares)])
        return [int(np.abs(cumulative - (number + 1) / (count + 1)).argmin()) for number in range(count)]


def locate_fault(act_count: int, replays: list[tuple[int, float]]) -> FaultPosterior:
    """`replays` are (index, utility) pairs, and must include the indexes 0 and `act_count`."""
    indexes, utilities = map(np.array, zip(*replays, strict=True))
    total, centred, dof = len(replays), utilities - utilities.mean(), max(len(replays) - 2, 1)
    is_good = indexes[None, :] <= np.arange(act_count)[:, None]
    good_counts, sums = is_good.sum(axis=1), is_good @ centred
    effective_size = good_counts * (total - good_counts) / total
    drop, sum_of_squares = sums / effective_size, float(centred @ centred)
    noise_floor = _MIN_NOISE**2 * sum_of_squares / total + 1e-12
    residual = np.maximum(sum_of_squares - effective_size * drop**2, 0) + noise_floor
    standard_error = np.sqrt(residual / dof / effective_size)
    # The log Bayes factor of a downward step against no step, by the Schwarz approximation.
    evidence = total / 2 * np.log((sum_of_squares + noise_floor) / residual) - np.log(1 + 4 * effective_size) / 2
    evidence += np.log(2 * special.stdtr(dof, drop / standard_error) + 1e-12)
    logits = [*(evidence + np.log((1 - _NO_FAULT_PRIOR) / act_count)), np.log(_NO_FAULT_PRIOR)]
    margin = special.stdtrit(dof, 0.975) * standard_error
    estimates = np.column_stack([drop, standard_error, drop - margin, drop + margin]).tolist()
    return FaultPosterior(special.softmax(logits)[:-1], [IntervalEstimate(*row) for row in estimates])
