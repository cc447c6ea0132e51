"""Ranks candidate fixes by successive halving: each round doubles the forks of the better half."""

import math
from collections.abc import Awaitable, Callable, Iterator, Sequence
from statistics import fmean

from fabula.bus.concurrency import gather_bounded
from fabula.engine import defaults
from fabula.replay.effect import Arm

_INITIAL_FORKS, _MIN_ROUNDS = 2, 2


def plan_rounds(candidate_count: int) -> Iterator[tuple[int, range]]:
    """Yield the number of candidates in each round, and the indexes of the samples that each of them adds."""
    start, stop, round_count = 0, _INITIAL_FORKS, 0
    while candidate_count > 1 or (candidate_count and round_count < _MIN_ROUNDS):
        yield candidate_count, range(start, stop)
        candidate_count, start, stop, round_count = math.ceil(candidate_count / 2), stop, 2 * stop, round_count + 1


def count_screening_forks(candidate_count: int) -> int:
    return sum(count * len(indexes) for count, indexes in plan_rounds(candidate_count))


async def screen_candidates(
    candidates: Sequence[int],
    run_sample: Callable[[int, int], Awaitable[Arm | None]],
    compute_gain: Callable[[Arm], float],
) -> tuple[list[int], dict[int, list[Arm]]]:
    """Return those of `candidates` whose mean gain is positive, best first, and the runs of each.

    `run_sample(candidate, sample_index)` returns None if the budget is exhausted. A tie keeps the given order.
    """
    ranking, arms = list(candidates), {candidate: list[Arm]() for candidate in candidates}

    def compute_mean_gain(candidate: int) -> float:
        return fmean(map(compute_gain, arms[candidate])) if arms[candidate] else 0

    for count, indexes in plan_rounds(len(candidates)):
        jobs = [(candidate, index) for candidate in ranking[:count] for index in indexes]
        results = await gather_bounded((run_sample(*job) for job in jobs), defaults.EFFECT_CONCURRENCY)
        for (candidate, _), arm in zip(jobs, results, strict=True):
            arms[candidate] += [arm] if arm else []
        ranking[:count] = sorted(ranking[:count], key=compute_mean_gain, reverse=True)
    return [candidate for candidate in ranking if compute_mean_gain(candidate) > 0], arms
