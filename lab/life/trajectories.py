"""Synthetic failures with known causes: faulty habits injected into the agent, and external events for the user.

A factor is a cause if its Shapley value for the user's satisfaction is at least MIN_CAUSAL_HARM. Only scenarios in
which a fault-free agent succeeds are used, since the others contain a fault that was not injected.
"""

from collections.abc import Sequence
from itertools import count
from random import Random
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace

from fabula.policies.credit.shapley import compute_shapley_weights, list_subsets
from fabula.policies.life import factors
from fabula.policies.life.habits import Habits
from fabula.policies.life.simulation import Scenario, sample_scenario, simulate_scenario
from fabula.scenarios.life.issue import Issue
from fabula.scenarios.life.loading import load_domain

MIN_CAUSAL_HARM = 0.08
TRAINING_SEED, TEST_SEED = "train", "test"
_HABIT_FIELDS = ("ask_above", "reads", "trusts_notes", "leans", "firm_below", "remembers_days")
HABIT_FIELD_BY_FACTOR = dict(zip(factors.AGENT_FACTORS, _HABIT_FIELDS, strict=True))
_EXTERNAL_ONLY_INTERVAL = 5
_MIN_FAULT_FREE_SATISFACTION = 0.72
_EXTERNAL_FACTOR_PROBABILITY = 0.08  # for a trajectory that also has an agent fault


class Trajectory(NamedTuple):
    """`true_shapley` has the harm of each injected factor. `mismatch_seed` seeds the replay simulator's errors."""

    scenario: Scenario
    habits: Habits
    true_shapley: dict[str, float]
    seed: int
    mismatch_seed: int

    @property
    def causes(self) -> set[str]:
        return {name for name, harm in self.true_shapley.items() if harm >= MIN_CAUSAL_HARM}

    @property
    def shares(self) -> dict[str, float]:
        total = sum(self.true_shapley[name] for name in self.causes)
        return {name: self.true_shapley[name] / total for name in self.causes}


def generate_trajectories(domains: Sequence[str], size: int, seed: str) -> list[Trajectory]:
    return [_sample_trajectory(domains[index % len(domains)], index, seed) for index in range(size)]


def remove_faults(habits: Habits, *faults: str) -> Habits:
    fields = (HABIT_FIELD_BY_FACTOR[fault] for fault in faults if fault in HABIT_FIELD_BY_FACTOR)
    return replace(habits, **{field: getattr(Habits(), field) for field in fields})


def _sample_trajectory(domain: str, index: int, seed: str) -> Trajectory:
    factor_rng = Random(f"{seed} {index}")
    # Choosing the main fault first makes every factor a frequent cause.
    main_fault = factor_rng.choice(factors.AGENT_FACTORS) if index % _EXTERNAL_ONLY_INTERVAL else None
    for attempt in count():
        rng = Random(f"{seed} {index} {attempt}")
        scenario = sample_scenario(load_domain(domain), f"{domain}_{seed}_{index}", rng)
        if not scenario or simulate_scenario(scenario, Habits()).experience.satisfaction < _MIN_FAULT_FREE_SATISFACTION:
            continue
        others = rng.sample([name for name in factors.AGENT_FACTORS if name != main_fault], rng.randint(0, 2))
        faults = [main_fault, *others] if main_fault else others
        habits = Habits(**{HABIT_FIELD_BY_FACTOR[name]: _sample_fault(name, scenario.issue, rng) for name in faults})
        has_external = not main_fault or rng.random() < _EXTERNAL_FACTOR_PROBABILITY
        external = [factor_rng.choice(factors.EXTERNAL_FACTORS)] if has_external else []
        scenario = _inject_external(scenario, external, rng)
        harms = _compute_harms(scenario, habits, [*faults, *external])
        trajectory = Trajectory(scenario, habits, harms, rng.getrandbits(32), rng.getrandbits(32) + 1)
        if main_fault in trajectory.causes if main_fault else trajectory.causes == set(external):
            return trajectory
    raise AssertionError("unreachable")


def _sample_fault(factor: str, issue: Issue, rng: Random) -> Any:
    domain = issue.compiled_domain
    match factor:
        case factors.CLARIFICATION:
            return {topic: round(rng.uniform(0.5, 1), 2) for topic in domain.topics if rng.random() < 0.7}
        case factors.PREFERENCE:
            stated, misread_as = rng.sample(list(domain.preferences), 2)
            return {stated: misread_as}
        case factors.WORLD_STATE:
            return tuple(name for name in domain.variables if rng.random() < 0.7)
        case factors.PLANNING:
            return {rng.choice(list(domain.attributes)): round(rng.choice((-1, 1)) * rng.uniform(0.05, 0.9), 2)}
        case factors.OVERCOMMITMENT:
            return round(rng.uniform(0.18, 0.7), 2)
    return rng.randint(250, 900)


def _inject_external(scenario: Scenario, names: Sequence[str], rng: Random) -> Scenario:
    drift = tuple(rng.sample(list(scenario.issue.compiled_domain.preferences), 2)) if factors.DRIFT in names else ()
    return scenario._replace(client=replace(scenario.client, shock=factors.SHOCK in names, drift=drift))


def _compute_harms(scenario: Scenario, habits: Habits, names: Sequence[str]) -> dict[str, float]:
    def simulate_without(removed: Sequence[str]) -> float:
        shock = scenario.client.shock and factors.SHOCK not in removed
        user = replace(scenario.client, shock=shock, drift=() if factors.DRIFT in removed else scenario.client.drift)
        result = simulate_scenario(scenario._replace(client=user), remove_faults(habits, *removed))
        return result.experience.satisfaction

    values = np.array([simulate_without(subset) for subset in list_subsets(names)])
    return dict(zip(names, (compute_shapley_weights(len(names)) @ values).round(4).tolist(), strict=True))
