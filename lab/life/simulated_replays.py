"""Simulates trajectories and their replays without a log, as training data for the Critic and the baselines."""

from collections.abc import Iterator, Sequence
from functools import cache, reduce
from itertools import cycle, islice
from operator import or_
from random import Random
from typing import NamedTuple, cast

from msgspec.structs import replace

from fabula.engine import defaults
from fabula.lab.life.trajectories import MIN_CAUSAL_HARM, TRAINING_SEED, Trajectory, generate_trajectories
from fabula.policies.credit import replay_order
from fabula.policies.life import critic_model, outcome_simulation
from fabula.policies.life.beliefs import believe
from fabula.policies.life.critic_model import CriticModel, extract_replay_features, fit_network
from fabula.policies.life.critic_record import CriticRecord, compute_ending_signature
from fabula.policies.life.factors import CLARIFICATION
from fabula.policies.life.habits import Advice, Habits
from fabula.policies.life.outcomes import compute_utility
from fabula.policies.life.simulation import Scenario, SimulationResult, sample_scenario, simulate_scenario
from fabula.scenarios.life.loading import load_domain

CRITIC_TRAINING_DOMAINS = ("travel", "shopping")
TRAINING_SIZE = 3_000
_FAILURES_PER_EXTRA_EXAMPLE = 10


class CreditExample(NamedTuple):
    trajectory: Trajectory
    record: CriticRecord


def simulate_example(trajectory: Trajectory) -> CreditExample:
    view, action, experience = simulate_scenario(trajectory.scenario, trajectory.habits)
    signals, text = outcome_simulation.sample_feedback(experience, view.language, Random(trajectory.seed))
    belief = believe(view, trajectory.habits)
    return CreditExample(trajectory, CriticRecord(view, belief, replace(action, kind="commit"), signals, (text,)))


def generate_training_examples(size: int = TRAINING_SIZE) -> list[CreditExample]:
    """Return `size` failures with injected faults, plus some successes and unforeseeable failures, as in real use."""
    failures = generate_trajectories(CRITIC_TRAINING_DOMAINS, size, TRAINING_SEED)
    successes = map(remove_all_causes, failures[::_FAILURES_PER_EXTRA_EXAMPLE])
    unforeseeable = islice(_generate_unforeseeable_failures(), size // _FAILURES_PER_EXTRA_EXAMPLE)
    return list(map(simulate_example, [*failures, *successes, *unforeseeable]))


def _generate_unforeseeable_failures() -> Iterator[Trajectory]:
    """Yield failures of a fault-free agent, caused by a constraint that the user gave no hint of."""
    for index, name in enumerate(cycle(CRITIC_TRAINING_DOMAINS)):
        domain = load_domain(name)
        if scenario := sample_scenario(domain, str(index), Random(f"{TRAINING_SEED} unforeseen {index}")):
            advice = Advice(ask=tuple(map(domain.get_topic, scenario.client.user.temporary_constraints)))
            before = simulate_scenario(scenario, Habits(), Advice()).experience.satisfaction
            harm = simulate_scenario(scenario, Habits(), advice).experience.satisfaction - before
            if harm >= 2 * MIN_CAUSAL_HARM:
                yield Trajectory(scenario, Habits(), {CLARIFICATION: harm}, index, index + 1)


def remove_all_causes(failure: Trajectory) -> Trajectory:
    issue, user = failure.scenario
    scenario = Scenario(issue, replace(user, shock=False, drift=()))
    return Trajectory(scenario, Habits(), {}, failure.seed + 1, failure.mismatch_seed)


class SimulatedReplayer:
    """Replays an example with a perturbed model of its user."""

    def __init__(self, example: CreditExample) -> None:
        self.interventions, self.replay_count = example.record.build_interventions(), 0
        scenario, self._habits, _, _, mismatch_seed = example.trajectory
        user = scenario.client.perturb(scenario.issue.compiled_domain, Random(mismatch_seed))
        self._scenario, self._rng = scenario._replace(client=user), Random(mismatch_seed)
        self._simulate_cached = cache(self._simulate)

    def run_replay(self, subset: tuple[str, ...]) -> replay_order.ReplayObservation:
        view, action, experience = self._simulate_cached(subset)
        self.replay_count += 1
        signals, _ = outcome_simulation.sample_feedback(experience, "en", self._rng)
        return replay_order.ReplayObservation(compute_utility(signals), compute_ending_signature(view, action))

    def estimate_shapley(self, budget: int = defaults.ATTRIBUTION_BUDGET) -> replay_order.ShapleyResult:
        steps = replay_order.estimate_shapley(list(self.interventions), budget, critic_model.MATERIAL_EFFECT)
        subsets = next(steps)
        try:
            while True:
                subsets = steps.send(list(map(self.run_replay, subsets)))
        except StopIteration as stop:
            return cast(replay_order.ShapleyResult, stop.value)

    def _simulate(self, subset: tuple[str, ...]) -> SimulationResult:
        advice = reduce(or_, (self.interventions[name] for name in subset), Advice())
        return simulate_scenario(self._scenario, self._habits, advice)


def train_critic(examples: Sequence[CreditExample], replays: Sequence[replay_order.ShapleyResult] = ()) -> CriticModel:
    features, causes = [record.extract_features() for _, record in examples], [truth.causes for truth, _ in examples]
    results = replays or (SimulatedReplayer(example).estimate_shapley() for example in examples)
    rows = zip(features, (result.posterior for result in results), strict=True)
    replay_features = [row | extract_replay_features(posterior) for row, posterior in rows if posterior]
    return CriticModel(fit_network(replay_features, causes), fit_network(features, causes))
