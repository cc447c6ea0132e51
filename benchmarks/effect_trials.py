"""Checks `fabula.effect` end to end, including forks and Redis, on a cast whose true effects are known.

Each trial runs four episodes and takes the one with the worst score as its parent. It then estimates, with the default
24 pairs and early stopping, either an effect of half a standard deviation of the paired difference, or a placebo that
changes the request but not the expected score. Trials cycle through four noise distributions.

    .venv/bin/python benchmarks/effect_trials.py half --trials 200
    .venv/bin/python benchmarks/effect_trials.py placebo --trials 200
"""

import argparse
import asyncio
import json
from statistics import fmean

from mocks import known_effects
from power import is_covered

from fabula import aio, do, testing

HALF_DEVIATION = 0.5 * 2**0.5  # each arm's noise has a deviation of 1
CHANGES = {
    "half": ({"problem.worth": HALF_DEVIATION}, HALF_DEVIATION),
    "placebo": ({"problem.hint": "another hint"}, 0),
}
CANDIDATE_COUNT = 4


async def run_trial(case, index):
    noise, (changes, true_effect) = list(known_effects.NOISES)[index % len(known_effects.NOISES)], CHANGES[case]
    scores = {}

    def record_score(episode, event):
        if event.type == "score":
            scores[episode] = event.body.value

    for seed in range(CANDIDATE_COUNT * index, CANDIDATE_COUNT * (index + 1)):
        await aio.run_cast(known_effects.ACTORS, [known_effects.Problem(noise)], seed=seed, on_event=record_score)
    edit = do.Edit(changes, event="1.helper.1")
    estimate = await aio.effect(
        min(scores, key=scores.get), edit, on=known_effects.score, allow=known_effects.ACTORS.values()
    )
    return {
        "noise": noise,
        "covered": is_covered(estimate, true_effect),
        "significant": estimate.significant,
        "pairs": estimate.samples,
    }


async def run_batch(case, indices):
    return await asyncio.gather(*(run_trial(case, index) for index in indices))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("case", choices=CHANGES)
    parser.add_argument("--trials", type=int, default=200)
    args, results = parser.parse_args(), []
    for start in range(0, args.trials, 20):
        with testing.temporary_home():  # a new Redis for each batch, so that forks do not accumulate
            results += asyncio.run(run_batch(args.case, range(start, min(start + 20, args.trials))))
    for noise in ("all", *known_effects.NOISES):
        rows = [row for row in results if noise in ("all", row["noise"])]
        means = {name: round(fmean(row[name] for row in rows), 4) for name in ("covered", "significant", "pairs")}
        print(json.dumps({"case": args.case, "noise": noise, "trials": len(rows)} | means))
