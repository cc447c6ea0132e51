"""Measures how often a change separates a shallow policy from the rule-based agent: generated against random changes.

A change separates them if the agent's plan passes and the shallow policy's plan fails. The generator does not use
these shallow policies.
"""

import argparse
import json

from fabula.lab.life.scoring import compute_separations
from fabula.lab.life.suite import randomize_bundle, suite
from fabula.scenarios.life.loading import TRAINING_DOMAINS

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=1)
    issues = suite(TRAINING_DOMAINS, parser.parse_args().seed)
    informative_rates, random_rates = (
        compute_separations(issues),
        compute_separations(list(map(randomize_bundle, issues))),
    )
    ratio = sum(informative_rates.values()) / sum(random_rates.values())
    print(json.dumps({"informative": informative_rates, "random": random_rates, "ratio": round(ratio, 2)}))
