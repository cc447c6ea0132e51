"""Simulates how often `assert_no_worse` passes, for a 0/1 measure with one independent pair of runs for each task."""

import random

from fabula.lab.statistics.paired import estimate_difference
from fabula.replay.effect import Scale

SUCCESS_RATE, TRIAL_COUNT = 0.9, 1_000


def estimate_pass_rate(task_count: int, margin: float, loss: float) -> float:
    rng, pass_count = random.Random(0), 0
    for _ in range(TRIAL_COUNT):
        pairs = [(rng.random() < SUCCESS_RATE, rng.random() < SUCCESS_RATE - loss) for _ in range(task_count)]
        low = estimate_difference([[pair] for pair in pairs], Scale(1, 0, 1)).low
        pass_count += low is not None and low >= -margin
    return pass_count / TRIAL_COUNT


if __name__ == "__main__":
    for task_count in (25, 50, 100, 200, 400):
        for margin in (0.1, 0.2):
            equal, worse = (estimate_pass_rate(task_count, margin, loss) for loss in (0, margin))
            print(f"{task_count} tasks, margin {margin}: equal {equal:.1%}, worse by the margin {worse:.1%}")
