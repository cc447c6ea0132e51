"""Simulated paired outcomes for `power.py`: a latent score, and a transform that turns it into a measure."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
from scipy.optimize import brentq

from fabula.replay.effect import Scale

_CALIBRATION_PAIRS = 400_000


@dataclass(frozen=True)
class Outcome:
    transform: Callable
    scale: Scale
    control_noise: str = "normal"
    treated_noise: str = "normal"


NOISES = {
    "normal": lambda rng, shape: rng.standard_normal(shape),
    "exponential": lambda rng, shape: rng.exponential(size=shape) - 1,
    "none": lambda rng, shape: np.zeros(shape),
}
OUTCOMES = {
    "normal": Outcome(lambda latent: latent, Scale()),
    "skewed": Outcome(lambda latent: latent, Scale(), "exponential", "exponential"),
    "log-normal": Outcome(lambda latent: np.exp(latent / 2), Scale()),
    "0/1": Outcome(lambda latent: (latent > 0.5) * 1.0, Scale()),  # the scale is inferred, as for a user's function
    "five-point": Outcome(lambda latent: np.clip(np.round(latent + 3), 1, 5), Scale(1, 1, 5)),
    "skewed in one arm": Outcome(lambda latent: latent, Scale(), "none", "exponential"),
    "negative skew in one arm": Outcome(lambda latent: latent, Scale(), "exponential", "none"),
}


@dataclass(frozen=True)
class Scenario:
    """The latent score is a task's level, plus noise of deviation 1, plus a shift in the treated arm.

    Levels and shifts vary over tasks by `level_deviation` and `shift_deviation`. In a `shared_fraction` of pairs the
    treated run equals the control. `failure_rate` is the fraction of treated runs that fail, of those that would have
    scored less than their control.
    """

    outcome: str
    unit_count: int = 24
    repeats: int = 1
    level_deviation: float = 0
    shift_deviation: float = 0
    shared_fraction: float = 0
    failure_rate: float = 0

    @property
    def scale(self):
        return OUTCOMES[self.outcome].scale

    def draw_values(self, rng, shift):
        """Return the control's and the treated arm's values, each with a row per unit and a column per repeat."""
        outcome, shape = OUTCOMES[self.outcome], (self.unit_count, self.repeats)
        levels = self.level_deviation * rng.standard_normal((self.unit_count, 1))
        shifts = shift + self.shift_deviation * rng.standard_normal((self.unit_count, 1))
        control = outcome.transform(levels + NOISES[outcome.control_noise](rng, shape))
        treated = outcome.transform(levels + shifts + NOISES[outcome.treated_noise](rng, shape))
        return control, np.where(rng.random(shape) < self.shared_fraction, control, treated)

    def draw_clusters(self, rng, shift):
        control, treated = self.draw_values(rng, shift)
        has_failed = (treated < control) & (rng.random(control.shape) < self.failure_rate)
        rows = zip(control.tolist(), np.where(has_failed, None, treated).tolist(), strict=True)
        return [list(zip(*row, strict=True)) for row in rows]


@cache
def calibrate_shift(scenario, target, *, is_standardized=True):
    """Return the latent shift that gives the effect `target`, and that effect in the units of the measure.

    If `is_standardized`, `target` is in standard deviations of a unit's difference.
    """
    if not target and not (scenario.shift_deviation and scenario.outcome in ("0/1", "log-normal")):
        return 0.0, 0.0  # exact, unless shifts vary under an asymmetric transform
    population = replace(scenario, unit_count=_CALIBRATION_PAIRS // scenario.repeats)

    def draw_differences(shift):
        control, treated = population.draw_values(np.random.default_rng(0), shift)
        return (treated - control).mean(axis=1)

    def compute_error(shift):
        differences = draw_differences(shift)
        return differences.mean() - target * (differences.std() if is_standardized else 1)

    shift = brentq(compute_error, -2, 6, xtol=1e-3)
    return shift, float(draw_differences(shift).mean()) if target else 0.0
