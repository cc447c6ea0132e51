"""Measures the error rates and the power of the test in `compare`, `effect` and `ablate`, on simulated outcomes.

Each trial calls the product's statistics with a look every 8 units, and stops at the first significant one.

    .venv/bin/python benchmarks/power.py                # every table
    .venv/bin/python benchmarks/power.py main --trials 20000
"""

import argparse
import warnings
import zlib
from dataclasses import replace
from statistics import fmean, median

import numpy as np
from power_baselines import LOOK_INTERVAL, POWER, find_released_stop, plan_released, plan_t_test
from power_scenarios import Scenario, calibrate_shift

from fabula.lab.statistics.paired import estimate_difference
from fabula.lab.statistics.sequential import compute_nominal_alpha, plan_looks

OUTCOMES = ("normal", "skewed", "0/1", "five-point")
MAX_RUNS = 200
# The label of each group of rows, its scenarios, and the effect in standard deviations of a unit's difference.
MAIN_CASES = [
    ("one task", [Scenario(outcome) for outcome in (*OUTCOMES, "log-normal")], 0.5),
    ("tasks differ in level", [Scenario(outcome, level_deviation=1) for outcome in OUTCOMES], 0.5),
    (
        "tasks differ in level and effect, 3 repeats",
        [Scenario(outcome, repeats=3, level_deviation=1, shift_deviation=0.7) for outcome in OUTCOMES],
        0.5,
    ),
]
HARD_CASES = [
    ("one task", [Scenario("skewed in one arm"), Scenario("negative skew in one arm")], 0.5),
    *(
        (
            f"{fraction:.0%} of pairs are identical",
            [Scenario(outcome, level_deviation=1, shared_fraction=fraction) for outcome in OUTCOMES],
            effect_size,
        )
        for fraction, effect_size in ((0.5, 0.5), (0.75, 0.3), (0.9, 0.2))
    ),
    *(
        (
            f"{count} tasks, 4 repeats",
            [Scenario(outcome, count, repeats=4, level_deviation=1, shift_deviation=1.5) for outcome in OUTCOMES],
            1,
        )
        for count in (2, 3, 4, 6)
    ),
    ("30% of worse treated runs fail", [Scenario(outcome, failure_rate=0.3) for outcome in OUTCOMES], 0.5),
    ("160 pairs, 20 looks", [Scenario("normal", 160)], 0.25),
]


def run_sequential_test(clusters, scale):
    """Return the estimate at the first significant look or else the last, and the number of units up to it."""
    looks = plan_looks(len(clusters), LOOK_INTERVAL)
    for index, count in enumerate(looks):
        estimate = estimate_difference(clusters[:count], scale, compute_nominal_alpha(looks[: index + 1], looks[-1]))
        if estimate.significant:
            break
    return estimate, count


def plan_sequential_test(control, treated, scale, initial_count):
    """Return the fewest planned pairs, from `initial_count` up, that give 80% power, and the mean number that run."""
    for count in range(initial_count, control.shape[1] + 1):
        trials = np.stack([control[:, :count], treated[:, :count]], axis=-1)[:, :, None].tolist()
        results = [run_sequential_test(clusters, scale) for clusters in trials]
        if fmean(estimate.significant for estimate, _ in results) >= POWER:
            return count, fmean(used_count for _, used_count in results)
    raise ValueError(f"{control.shape[1]} pairs give less than {POWER:.0%} power")


def create_rng(args, *labels):
    return np.random.default_rng([args.seed, zlib.crc32(repr(labels).encode())])


def run_trials(args, scenario, shift):
    rng = create_rng(args, scenario, bool(shift))
    return [run_sequential_test(scenario.draw_clusters(rng, shift), scenario.scale)[0] for _ in range(args.trials)]


def draw_runs(args, scenario, shift, label=""):
    """Return the values of both arms of a scenario without repeats, each with a row per trial."""
    population = replace(scenario, unit_count=args.trials * scenario.unit_count)
    arms = population.draw_values(create_rng(args, scenario, label), shift)
    return [values.reshape(args.trials, -1) for values in arms]


def get_released_step(scenario):
    return 1 if scenario.outcome == "0/1" else scenario.scale.step


def compute_rate(flags):
    return f"{fmean(flags):.1%}"


def is_covered(estimate, effect):
    return (estimate.low is None or estimate.low <= effect) and (estimate.high is None or effect <= estimate.high)


def print_row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_error_rates(args, cases):
    print_row("Design", "Outcome", "Effect size", "False alarms", "Coverage", "Power", "Power, previous release")
    for label, scenarios, effect_size in cases:
        for scenario in scenarios:
            shift, effect = calibrate_shift(scenario, effect_size)
            null_estimates = run_trials(args, scenario, calibrate_shift(scenario, 0)[0])
            estimates, released_power = run_trials(args, scenario, shift), ""
            if cases is MAIN_CASES and scenario.repeats == 1:
                control, treated = draw_runs(args, scenario, shift)
                stops = [find_released_stop(row, get_released_step(scenario)) for row in (treated - control).tolist()]
                released_power = compute_rate(np.isfinite(stops))
            print_row(
                label,
                scenario.outcome,
                effect_size,
                compute_rate(estimate.significant for estimate in null_estimates),
                compute_rate(is_covered(estimate, effect) for estimate in estimates),
                compute_rate(estimate.significant and estimate.effect > 0 for estimate in estimates),
                released_power,
            )


def print_runs_needed(args):
    """Print the runs of both arms for 80% power, at half a standard deviation. No call is shared between the arms."""
    print_row("Design", "Outcome", "Independent t", "Paired t", "Previous release (limit)", "Now (limit)", "Ratio")
    for label, scenarios, effect_size in MAIN_CASES[:2]:
        for scenario in scenarios[: len(OUTCOMES)]:
            shift, _ = calibrate_shift(scenario, effect_size)
            control, treated = draw_runs(args, replace(scenario, unit_count=MAX_RUNS), shift)
            _, unpaired = draw_runs(args, replace(scenario, unit_count=MAX_RUNS), shift, "other tasks")
            independent_count = plan_t_test(control, unpaired, is_paired=False)
            paired_count = plan_t_test(control, treated, is_paired=True)
            released_limit, released_mean = plan_released(control, treated, get_released_step(scenario))
            limit, mean = plan_sequential_test(control, treated, scenario.scale, paired_count)
            print_row(
                label,
                scenario.outcome,
                2 * independent_count,
                2 * paired_count,
                f"{2 * released_mean:.0f} ({2 * released_limit})",
                f"{2 * mean:.0f} ({2 * limit})",
                f"{mean / independent_count:.2f}",
            )


def print_detectable_effects(args):
    """Print the power at the median `detectable_effect` of trials with no effect."""
    print_row("Identical pairs", "Outcome", "Detectable effect", "Power")
    for fraction in (0, 0.5):
        for scenario in (Scenario(outcome, shared_fraction=fraction) for outcome in OUTCOMES):
            effect = median(estimate.detectable_effect or np.inf for estimate in run_trials(args, scenario, 0))
            estimates = run_trials(args, scenario, calibrate_shift(scenario, effect, is_standardized=False)[0])
            power = compute_rate(estimate.significant for estimate in estimates)
            print_row(f"{fraction:.0%}", scenario.outcome, f"{effect:.2f}", power)


TABLES = {
    "main": lambda args: print_error_rates(args, MAIN_CASES),
    "hard": lambda args: print_error_rates(args, HARD_CASES),
    "runs": print_runs_needed,
    "detectable": print_detectable_effects,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tables", nargs="*", choices=TABLES)
    parser.add_argument("--trials", type=int, default=2_000)
    parser.add_argument("--seed", type=int, default=1)
    arguments = parser.parse_args()
    warnings.filterwarnings("ignore", "Precision loss", RuntimeWarning)  # SciPy's t-test, on equal discrete values
    for name in arguments.tables or TABLES:
        TABLES[name](arguments)
        print()
