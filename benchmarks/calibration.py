"""Checks calibration against ground truth.

simulated: sweeps of 9 models and 8 personas with missing verdicts. Reports ranking accuracy and interval coverage.
held-out FILE: a score file with a human score for every episode, such as one derived from HANNA. Each episode keeps
    two random judges, and a tenth keep their human score. Reports the error against the held-out human scores.
"""

import argparse
import json
import random
from collections import defaultdict
from itertools import combinations
from pathlib import Path
from statistics import fmean

from mocks import judges

from fabula.lab.statistics.calibration import calibrate
from fabula.lab.statistics.score_files import HUMAN, read_scores


def check_simulated(trials):
    true_scores, rows = judges.draw_true_scores(), []
    for seed in range(trials):
        estimates = calibrate(scores := judges.simulate_sweep(seed)).models
        row = {"covered": fmean(estimate.low <= true_scores[estimate.model] <= estimate.high for estimate in estimates)}
        for name, means in (
            ("calibrated", {estimate.model: estimate.score for estimate in estimates}),
            ("plain", judges.compute_plain_means(scores)),
        ):
            in_order = [means[better] > means[worse] for better, worse in combinations(judges.MODELS, 2)]
            row |= {f"{name}_whole_order": all(in_order), f"{name}_pairs_in_order": fmean(in_order)}
        rows.append(row)
    print(json.dumps({"trials": trials} | {name: round(fmean(row[name] for row in rows), 3) for name in rows[0]}))


def check_held_out(path, trials):
    scores, errors = [score for score in read_scores(path)[0] if score.value], defaultdict(lambda: defaultdict(list))
    episodes, model_judges = (
        sorted({score.episode for score in scores}),
        sorted({score.judge for score in scores} - {HUMAN}),
    )
    for seed in range(trials):
        rng = random.Random(seed)
        anchors = set(rng.sample(episodes, len(episodes) // 10))
        judges_by_episode = {
            episode: {*rng.sample(model_judges, 2), *[HUMAN] * (episode in anchors)} for episode in episodes
        }
        visible_scores, by_unit = (
            [score for score in scores if score.judge in judges_by_episode[score.episode]],
            defaultdict(list),
        )
        for score in visible_scores:
            by_unit[HUMAN if score.judge == HUMAN else score.episode, score.dimension].append(score.value)
        fitted = {(row.episode, row.dimension): row.score for row in calibrate(visible_scores).episodes}
        for score in scores:
            if (
                score.judge == HUMAN
                and score.episode not in anchors
                and (unit := (score.episode, score.dimension)) in fitted
            ):
                predictions = {
                    "calibrated": fitted[unit],
                    "plain_mean": fmean(by_unit[unit]),
                    "constant": fmean(by_unit[HUMAN, score.dimension]),
                }
                for name, prediction in predictions.items():
                    errors[score.dimension][name, seed].append(abs(prediction - score.value))
    for dimension, dimension_errors in errors.items():
        by_seed = {name: [fmean(dimension_errors[name, seed]) for seed in range(trials)] for name in predictions}
        win_count = sum(calibrated < min(baselines) for calibrated, *baselines in zip(*by_seed.values(), strict=True))
        print(
            json.dumps(
                {"dimension": dimension, "best_in": f"{win_count} of {trials}"}
                | {name: round(fmean(means), 3) for name, means in by_seed.items()}
            )
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("check", choices=["simulated", "held-out"])
    parser.add_argument("file", nargs="?", type=Path)
    parser.add_argument("--trials", type=int)
    args = parser.parse_args()
    if args.check == "simulated":
        check_simulated(args.trials or 500)
    else:
        check_held_out(args.file, args.trials or 10)
