"""Sequential designs for replays. Each is a generator that yields a batch of replays and is sent their results."""

from collections.abc import Generator, Hashable, Sequence
from typing import NamedTuple

import numpy as np

from fabula.policies.credit.shapley import CoalitionGame, Posterior
from fabula.policies.credit.turning_point import FaultPosterior, locate_fault

MAX_ERROR_PROBABILITY = 0.1  # a factor gets no more replays once its probability of misclassification is below this
LOCATED_PROBABILITY, NO_FAULT_PROBABILITY = 0.95, 0.6
_MAX_STANDARD_ERROR = 0.02  # as a fraction of the range of utilities
_SHAPLEY_BATCH_SIZE, _BISECTION_BATCH_SIZE = 2, 4
_MIN_REPEATS = 2  # replays beyond the initial coalitions, without which noise and effect cannot be separated
_MIN_REPLAYS_FOR_NO_FAULT = 20


class ReplayObservation(NamedTuple):
    utility: float | None  # None if the replay produced none
    signature: Hashable = None


class ShapleyResult(NamedTuple):
    posterior: Posterior | None  # None if the budget did not cover the initial coalitions
    is_conclusive: bool


def estimate_shapley(
    players: Sequence[str], budget: int, material_effect: float | None
) -> Generator[list[tuple[str, ...]], list[ReplayObservation], ShapleyResult]:
    """If `material_effect` is None, use a tenth of the utilities' range, and also bound each value's standard error."""
    game, replay_count = CoalitionGame(players), 0
    initial = game.initial_coalitions
    batch, missing = initial + initial[:_MIN_REPEATS], set(initial)
    posterior, is_conclusive = None, False
    while batch := batch[: budget - replay_count]:
        for coalition, observation in zip(batch, (yield batch), strict=True):
            if observation.utility is not None:
                game.observe(coalition, observation.utility, observation.signature)
                missing.discard(coalition)
        replay_count += len(batch)
        if missing:
            batch = sorted(missing)
            continue
        posterior = game.compute_posterior()
        span, values = float(np.ptp(posterior.utilities)) or 1, posterior.estimate_shapley_values().values()
        errors = posterior.compute_error_probabilities(material_effect or 0.1 * span)
        is_conclusive = bool(errors.max() < MAX_ERROR_PROBABILITY and replay_count >= len(initial) + _MIN_REPEATS)
        imprecise = [not material_effect and value.standard_error > _MAX_STANDARD_ERROR * span for value in values]
        if is_conclusive and not any(imprecise):
            break
        batch = posterior.select_coalitions(errors + MAX_ERROR_PROBABILITY * np.array(imprecise), _SHAPLEY_BATCH_SIZE)
    return ShapleyResult(posterior, is_conclusive)


class BisectionResult(NamedTuple):
    posterior: FaultPosterior | None
    is_conclusive: bool


def bisect_acts(act_count: int, budget: int) -> Generator[list[int], list[ReplayObservation], BisectionResult]:
    replays, replay_count = list[tuple[int, float]](), 0
    batch, posterior = [0, act_count, 0, act_count, act_count // 3, 2 * act_count // 3], None
    while batch := batch[: budget - replay_count]:
        results = zip(batch, (yield batch), strict=True)
        replays += [(index, result.utility) for index, result in results if result.utility is not None]
        replay_count += len(batch)
        indexes = [index for index, _ in replays]
        if missing := sorted({0, act_count} - set(indexes)):
            batch = missing
            continue
        posterior = locate_fault(act_count, replays)
        likeliest, any_fault = int(posterior.probabilities.argmax()), posterior.probabilities.sum()
        is_bracketed = min(indexes.count(likeliest), indexes.count(likeliest + 1)) >= 2
        is_located = posterior.probabilities[likeliest] >= LOCATED_PROBABILITY and is_bracketed
        if is_located or (any_fault <= 1 - NO_FAULT_PROBABILITY and len(replays) >= _MIN_REPLAYS_FOR_NO_FAULT):
            return BisectionResult(posterior, True)
        batch = posterior.select_indexes(_BISECTION_BATCH_SIZE)
        if any_fault < 0.5:  # the endpoints best show whether utility drops at all
            batch[:2] = 0, act_count
    return BisectionResult(posterior, False)
