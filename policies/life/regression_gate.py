"""The regression gate: an update is tested on other users' issues before it is accepted."""

from collections.abc import Sequence
from itertools import islice
from random import Random
from statistics import fmean

from msgspec import Struct

from fabula.policies.life.habits import Habits
from fabula.policies.life.simulation import PASSING_SATISFACTION, Scenario, sample_scenario, simulate_scenario
from fabula.scenarios.life.domain import Domain

GATE_SCENARIO_COUNT = 40
_MAX_BROKEN_FRACTION = 0.05  # of the scenarios that passed
_MIN_CHANGE = 0.1  # in satisfaction, for a scenario to count as broken or mended
_MAX_ATTEMPTS = 2_000


class RegressionResult(Struct, frozen=True):
    passed: int  # before the update
    broken: int
    mended: int
    gain: float  # in mean satisfaction

    @property
    def is_harmful(self) -> bool:
        return self.broken > max(_MAX_BROKEN_FRACTION * self.passed, 1)

    @property
    def passes_gate(self) -> bool:
        """Stricter than `not is_harmful`, since other scenarios may regress more than this sample."""
        return not self.is_harmful and self.broken <= self.mended and self.gain > -0.02


def sample_scenarios(domain: Domain, count: int, seed: str) -> list[Scenario]:
    samples = (sample_scenario(domain, f"{seed}_{index}", Random(f"{seed} {index}")) for index in range(_MAX_ATTEMPTS))
    return list(islice(filter(None, samples), count))


def simulate_satisfaction(scenarios: Sequence[Scenario], habits: Habits) -> list[float]:
    return [simulate_scenario(scenario, habits).experience.satisfaction for scenario in scenarios]


def compare_satisfaction(before: Sequence[float], after: Sequence[float]) -> RegressionResult:
    pairs = list(zip(before, after, strict=True))
    return RegressionResult(
        passed=sum(old >= PASSING_SATISFACTION for old, _ in pairs),
        broken=sum(new < PASSING_SATISFACTION <= old and old - new > _MIN_CHANGE for old, new in pairs),
        mended=sum(old < PASSING_SATISFACTION <= new and new - old > _MIN_CHANGE for old, new in pairs),
        gain=round(fmean(new - old for old, new in pairs), 4) if pairs else 0,
    )
