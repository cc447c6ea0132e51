"""Applies the updates for a method's predicted causes, and tests them on scenarios that the gate does not use."""

from collections.abc import Sequence
from functools import cache
from random import Random
from typing import NamedTuple

import msgspec
import numpy as np

from fabula.lab.life.simulated_replays import CreditExample
from fabula.lab.life.trajectories import MIN_CAUSAL_HARM, remove_faults
from fabula.policies.life import factors, regression_gate, updates
from fabula.policies.life.habits import Habits
from fabula.policies.life.outcome_simulation import Experience, sample_feedback
from fabula.policies.life.outcomes import compute_utility
from fabula.policies.life.simulation import Scenario
from fabula.scenarios.life.loading import load_domain

_RETEST_SCENARIO_COUNT = 30
_SATISFACTION_LEVELS = np.linspace(0, 1, 21)


class UpdateEffects(NamedTuple):
    """`retests` has an entry per update that changed a habit, and `gains` one per true agent factor."""

    retests: list[regression_gate.RegressionResult]
    gains: list[float]
    utility_change: float


class UpdateEvaluator:
    def __init__(self, example: CreditExample) -> None:
        self._trajectory = example.trajectory
        self._satisfaction_cache: dict[tuple[str, bytes], list[float]] = {}
        habits = self._trajectory.habits
        self._examples = {name: updates.build_examples(name, example.record, habits) for name in factors.AGENT_FACTORS}

    def evaluate_updates(self, causes: Sequence[str], *, gated: bool) -> UpdateEffects:
        old = new = self._trajectory.habits
        retests = []
        for examples in (self._examples[cause] for cause in causes if cause in self._examples):
            candidate = updates.apply_examples(old, examples)
            if candidate != old and (not gated or self._retest(candidate, "gate").passes_gate):
                new = updates.apply_examples(new, examples)
                retests.append(self._retest(candidate, "retest"))
        faults = (cause for cause in self._trajectory.causes if cause in factors.AGENT_FACTORS)
        gains = [self._compute_error_rate(old, fault) - self._compute_error_rate(new, fault) for fault in faults]
        utilities = _compute_expected_utilities()
        before, after = (np.interp(self._simulate(habits), _SATISFACTION_LEVELS, utilities) for habits in (old, new))
        return UpdateEffects(retests, gains, float((after - before).mean()))

    def _retest(self, habits: Habits, pool: str) -> regression_gate.RegressionResult:
        baseline = self._simulate(self._trajectory.habits, pool)
        return regression_gate.compare_satisfaction(baseline, self._simulate(habits, pool))

    def _compute_error_rate(self, habits: Habits, factor: str) -> float:
        """Return the share of scenarios in which `factor` still costs at least MIN_CAUSAL_HARM."""
        harms = np.subtract(self._simulate(remove_faults(habits, factor)), self._simulate(habits))
        return float((harms >= MIN_CAUSAL_HARM).mean())

    def _simulate(self, habits: Habits, pool: str = "retest") -> list[float]:
        if (key := (pool, msgspec.json.encode(habits))) not in self._satisfaction_cache:
            scenarios = _sample_pool(self._trajectory.scenario.issue.domain, pool)
            self._satisfaction_cache[key] = regression_gate.simulate_satisfaction(scenarios, habits)
        return self._satisfaction_cache[key]


@cache
def _sample_pool(domain: str, name: str) -> list[Scenario]:
    count = regression_gate.GATE_SCENARIO_COUNT if name == "gate" else _RETEST_SCENARIO_COUNT
    return regression_gate.sample_scenarios(load_domain(domain), count, name)


@cache
def _compute_expected_utilities() -> list[float]:
    """Return the mean utility of the noisy feedback at each satisfaction level."""
    means = []
    for level in _SATISFACTION_LEVELS.tolist():
        samples = (sample_feedback(Experience(level, []), "en", Random(seed)) for seed in range(300))
        means.append(float(np.mean([compute_utility(signals) or 0 for signals, _ in samples])))
    return means
