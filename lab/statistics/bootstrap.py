"""The nonparametric bootstrap: resamples of cases, such as issues or raters, and percentile intervals."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

_RESAMPLE_COUNT = 2_000


class MetricTotals(NamedTuple):
    """The sum and the count of the values of each metric (column) in each case (row)."""

    sums: np.ndarray
    counts: np.ndarray

    @classmethod
    def from_cases(cls, cases: Sequence[Iterable[Sequence[float]]]) -> MetricTotals:
        """Each of `cases` has a sequence of values per metric."""
        return cls(*(np.array([list(map(total, case)) for case in cases], dtype=float) for total in (sum, len)))

    def estimate(self, names: Sequence[str]) -> tuple[dict[str, float | None], dict[str, tuple[float, float]]]:
        """Return the means and the intervals by name. A metric with no values has the mean None and no interval."""
        sums, counts = self.sums.sum(axis=0).tolist(), self.counts.sum(axis=0).tolist()
        columns = list(zip(names, sums, counts, self.resample_means().T, strict=True))
        means = {name: round(total / count, 4) if count else None for name, total, count, _ in columns}
        return means, {name: compute_bootstrap_interval(draws) for name, _, count, draws in columns if count}

    def resample_means(self) -> np.ndarray:
        """The seed is fixed, so every policy gets the same resamples and their differences are paired."""
        weights = np.array(list(resample_weights(len(self.sums), _RESAMPLE_COUNT)))
        with np.errstate(invalid="ignore"):
            return np.asarray((weights @ self.sums) / (weights @ self.counts))


def resample_weights(case_count: int, resample_count: int, seed: int = 0) -> Iterator[np.ndarray]:
    """Yield, for each resample, how often each case is drawn."""
    rng, probabilities = np.random.default_rng(seed), np.full(case_count, 1 / case_count)
    return (rng.multinomial(case_count, probabilities) for _ in range(resample_count))


def resample_indexes(case_count: int, shape: tuple[int, int], seed: int = 0) -> np.ndarray:
    """Return case indexes drawn with replacement, for a statistic that takes no weights."""
    return np.random.default_rng(seed).integers(case_count, size=shape)


def compute_bounds(draws: np.ndarray) -> np.ndarray:
    """Return the lower and upper bounds of the 95% percentile interval along axis 0, ignoring NaN."""
    return np.asarray(np.nanquantile(draws, (0.025, 0.975), axis=0))


def compute_bootstrap_interval(draws: np.ndarray) -> tuple[float, float]:
    low, high = compute_bounds(draws).round(4).tolist()
    return low, high
