"""Counts the model calls that `fabula.compare` sends for 80% power, end to end, on a stochastic mock.

The program is a chain of six calls. Each adds normal noise of deviation 1 to the previous response, starting from the
task's level, and the last response is the score. Levels vary as much as one task's score does. The candidate changes
one call's system prompt, which raises the score by half a standard deviation of the difference between two whole
re-runs of a task. Every later request then differs, so only the calls before the change can be shared.

The number of tasks that gives 80% power comes from a simulation of that chain, as do the baselines, whose runs always
take six calls. `compare` then runs with that number, and the mock counts its requests.

    .venv/bin/python benchmarks/power_calls.py [early] [middle] [late] --trials 50
"""

import argparse
import math
import os
import random
from collections import Counter, deque
from statistics import fmean

import numpy as np
from mocks import Answer, MockProvider, programs
from power import MAX_RUNS, plan_sequential_test, print_row
from power_baselines import plan_released, plan_t_test

import fabula
from fabula import testing
from fabula.replay.effect import Scale

STEP_COUNT = 6
CHANGED_STEPS = {"early": 1, "middle": 4, "late": 6}
LEVEL_DEVIATION = math.sqrt(STEP_COUNT)
EFFECT = 0.5 * math.sqrt(2 * STEP_COUNT)
INSTRUCTION = " Be careful."
SIMULATED_TRIALS = 4_000
request_counts = Counter()


def respond(request):
    """Return the input plus noise that is seeded, but independent even for a repeated request."""
    request_counts[request.prompt] += 1
    noise = random.Random(f"{request.prompt} {request_counts[request.prompt]}").gauss()
    system, user = (message["content"] for message in request.messages)
    return Answer(repr(float(user) + noise + EFFECT * (INSTRUCTION in system)))


def build_program(changed_step=None):
    def run_chain(task):
        text = task
        for step in range(1, STEP_COUNT + 1):
            text = programs.ask(text, system=f"You do step {step}.{INSTRUCTION * (step == changed_step)}")
        return text

    return run_chain


def read_score(trial):
    return float(trial.output)


def simulate_scores(rng, shared_count, shares_tasks=True):
    """Return the scores of both arms, with a row per trial, if they share their first `shared_count` calls."""

    def draw_noise(deviation):
        return deviation * rng.standard_normal((SIMULATED_TRIALS, MAX_RUNS))

    common = draw_noise(math.hypot(LEVEL_DEVIATION * shares_tasks, math.sqrt(shared_count)))
    own_deviation = math.hypot(LEVEL_DEVIATION * (not shares_tasks), math.sqrt(STEP_COUNT - shared_count))
    return common + draw_noise(own_deviation), common + draw_noise(own_deviation) + EFFECT


def run_comparison(position, task_count, trial_index):
    rng = random.Random(f"{position} {trial_index}")
    tasks = [repr(rng.gauss(0, LEVEL_DEVIATION)) for _ in range(task_count)]
    candidate = build_program(CHANGED_STEPS[position])
    request_counts.clear()
    with testing.temporary_home():
        result = fabula.compare(build_program(), candidate, tasks=tasks, on=read_score, repeats=1, stop_early=True)
    if result.failed_samples or result.model_calls != request_counts.total():
        raise RuntimeError(f"{result.failures=}, {result.model_calls=}, {request_counts.total()=}")
    return result


def print_calls(positions, trial_count):
    rng, calls_per_pair = np.random.default_rng(1), 2 * STEP_COUNT
    unpaired_calls = calls_per_pair * plan_t_test(*simulate_scores(rng, 0, shares_tasks=False), is_paired=False)
    paired_calls = calls_per_pair * plan_t_test(*simulate_scores(rng, 0), is_paired=True)
    print(f"Whole re-runs with a t-test: {unpaired_calls} calls on other tasks, {paired_calls} paired by task")
    print_row(
        *("Change", "Tasks", "Previous test", "Calls a pair", "Calls, all tasks", "Calls, simulated"),
        *("Calls, measured", "Over independent", "Over paired", "Power", "Coverage"),
    )
    for position in positions:
        shared_count = CHANGED_STEPS[position] - 1
        scores = simulate_scores(np.random.default_rng([1, shared_count]), shared_count)
        task_count, mean_count = plan_sequential_test(*scores, Scale(), plan_t_test(*scores, is_paired=True))
        results = [run_comparison(position, task_count, index) for index in range(trial_count)]
        mean_calls = fmean(result.model_calls for result in results)
        pair_calls = mean_calls / fmean(result.samples for result in results)
        print_row(
            position,
            task_count,
            f"{plan_released(*scores, step=0)[1] * pair_calls:.0f}",
            f"{pair_calls:.1f}",
            f"{task_count * pair_calls:.0f}",
            f"{mean_count * pair_calls:.0f}",
            f"{mean_calls:.0f}",
            f"{mean_calls / unpaired_calls:.2f}",
            f"{mean_calls / paired_calls:.2f}",
            f"{fmean(result.significant for result in results):.0%}",
            f"{fmean(result.low <= EFFECT <= result.high for result in results):.0%}",
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("positions", nargs="*", choices=CHANGED_STEPS)
    parser.add_argument("--trials", type=int, default=50)
    args, provider = parser.parse_args(), MockProvider()
    provider.respond, provider.requests = respond, deque(maxlen=1)
    os.environ |= provider.get_environment() | {"OPENAI_API_KEY": "none"}
    print_calls(args.positions or CHANGED_STEPS, args.trials)
