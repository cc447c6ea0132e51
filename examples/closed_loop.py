"""Train a policy on a small data set, run it, attribute its failures, retrain it on them, and evaluate it again."""

import argparse
import json
import tempfile
from collections import Counter

import fabula
from fabula.lab.life.suite import suite

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--episodes", type=int, default=60)
TRAINING = {"train_on": ["travel"], "bundles": 3, "steps": 200, "trials": 1, "seeds": 1, "test_issues": 80}

with tempfile.TemporaryDirectory() as output_directory, fabula.testing.temporary_home():
    initial = fabula.life_train("ecpo", out=f"{output_directory}/first", **TRAINING).methods["ecpo"]
    print(f"Trained on {TRAINING['bundles']} bundles: CRS {initial.CRS:.2f}, CVR {initial.CVR:.2f}")

    # These users are in neither the training set nor the test set. Each gives feedback some days after the episode.
    issues = suite(["travel"], seed=1, count=parser.parse_args().episodes)
    results = [fabula.run(issue, use={"planning": f"trained/{initial.folder}"}, change="none") for issue in issues]
    regretted = [result.episode for result in results if result.outcome["regret"] > 0.3]
    findings = [fabula.attribute(episode) for episode in regretted]
    cause_counts = Counter(cause for finding in findings for cause in finding.causes)
    print(f"{len(regretted)} of {len(results)} were regretted:", dict(cause_counts))

    updated = fabula.life_train("ecpo", start_from=initial.folder, episodes=regretted, **TRAINING)
    control = fabula.life_train("ecpo", start_from=initial.folder, **TRAINING)
    rows = {"first": initial, "as long again": control.methods["ecpo"], "with corrections": updated.methods["ecpo"]}
    metrics = {name: {"CRS": row.CRS, "CVR": row.CVR, "utility": row.utility} for name, row in rows.items()}
    print(json.dumps(metrics | {"corrections": updated.corrections}))
