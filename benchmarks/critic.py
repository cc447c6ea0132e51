"""Checks of the Critic that complement `fabula life credit`.

stories: accuracy on a fault injected into Memory, Planning or the Narrator, at one of six turns, on a mock provider.
shapley: how often the intervals cover the known Shapley values of a small cast.
budget: CauseF1 by number of simulated replays, for the Critic's adaptive order and for uniformly sampled subsets.
"""

import argparse
import json
import os
import random
import sys
from collections import Counter
from pathlib import Path
from statistics import fmean

import uvloop

from fabula import aio, testing
from fabula.lab.life import simulated_replays, trajectories
from fabula.policies.credit.replay_order import ShapleyResult
from fabula.policies.credit.shapley import CoalitionGame
from fabula.policies.life.critic_model import predict_finding

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support import known_shapley, planted
from support.provider import MockProvider


async def check_stories(count):
    os.environ.update((provider := MockProvider()).get_environment())
    totals = Counter()
    for index in range(count):
        kind, role = planted.KINDS[index % 3], list(planted.FIELDS)[index // 3 % 3]
        turn = random.Random(index).randint(1, 5)
        episode, allowed_code = await planted.run_faulty_story(provider, kind, role, turn, turns=6, seed=index)
        attribution = await aio.attribute(episode, allow=allowed_code)
        culprit = attribution.culprit and (attribution.culprit.role, attribution.culprit.turn)
        totals.update(
            actor=attribution.causes == [role],
            turn=culprit == (role, turn),
            replays=attribution.replays,
            calls=attribution.model_calls,
        )
    return {name: total / count for name, total in totals.items()}


async def check_shapley(count):
    covered, pairs_identified, replays = [], [], []
    for seed in range(count):
        episode = (await aio.run_cast(known_shapley.ACTORS, [known_shapley.Begun(0.15)], seed=seed)).episode
        attribution = await aio.attribute(
            episode, factors=known_shapley.FACTORS, on=known_shapley.score, allow=known_shapley.ACTORS.values()
        )
        covered += [
            low <= known_shapley.SHAPLEY[name] <= high for name, (low, high) in attribution.shapley_intervals.items()
        ]
        pairs = {(interaction.factors, interaction.kind) for interaction in attribution.interactions}
        pairs_identified.append(
            pairs >= {(("either", "or"), "either_will_do"), (("both", "needed"), "both_are_needed")}
        )
        replays.append(attribution.replays)
    return {"coverage": fmean(covered), "both_pairs_named": fmean(pairs_identified), "replays": fmean(replays)}


async def check_budget(count):
    training_examples = simulated_replays.generate_training_examples()
    test_examples = list(
        map(
            simulated_replays.simulate_example,
            trajectories.generate_trajectories(
                simulated_replays.CRITIC_TRAINING_DOMAINS, count, trajectories.TEST_SEED
            ),
        )
    )

    def estimate_uniformly(replayer, replays):
        game, rng = CoalitionGame(list(replayer.interventions)), random.Random(0)
        for subset in (rng.sample(game.coalitions, len(game.coalitions)) * replays)[:replays]:
            game.observe(subset, *replayer.run_replay(subset))
        return ShapleyResult(game.compute_posterior(), True)

    def evaluate_estimator(estimator):
        critic_model = simulated_replays.train_critic(
            training_examples,
            [estimator(simulated_replays.SimulatedReplayer(example)) for example in training_examples],
        )
        replayers = list(map(simulated_replays.SimulatedReplayer, test_examples))
        findings = (
            predict_finding(example.record.extract_features(), estimator(replayer), critic_model)
            for example, replayer in zip(test_examples, replayers, strict=True)
        )
        pairs = [
            (set(finding.causes), example.trajectory.causes)
            for finding, example in zip(findings, test_examples, strict=True)
        ]
        f1 = fmean(2 * len(predicted & expected) / (len(predicted) + len(expected)) for predicted, expected in pairs)
        return {"CauseF1": round(f1, 3), "replays": round(fmean(replayer.replay_count for replayer in replayers), 1)}

    rows = {
        f"uniform, {budget}": evaluate_estimator(lambda replayer, budget=budget: estimate_uniformly(replayer, budget))
        for budget in (8, 16, 32, 56)
    }
    return rows | {
        f"adaptive, at most {budget}": evaluate_estimator(
            lambda replayer, budget=budget: replayer.estimate_shapley(budget)
        )
        for budget in (12, 48)
    }


CHECKS = {"stories": check_stories, "shapley": check_shapley, "budget": check_budget}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("check", choices=CHECKS)
    parser.add_argument("count", type=int)
    args = parser.parse_args()
    with testing.temporary_home():
        print(json.dumps(uvloop.run(CHECKS[args.check](args.count))))
