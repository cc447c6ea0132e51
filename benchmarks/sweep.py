"""Runs the 72 stories and 216 verdicts of the paper's design on a mock provider.

One run is timed against its critical path: the sequential calls of the longest story and its judging, times the
latency. A second run is killed halfway and resumed.
"""

import argparse
import json
import subprocess
import sys
import time
from pathlib import Path

from mocks import start_provider_process

import fabula
from fabula import testing

SWEEP_FILE = Path(__file__).parents[1] / "examples" / "narra-gym-sweep.yaml"
COMMAND = [sys.executable, "-m", "fabula", "sweep", SWEEP_FILE, "--at-once=72", "--yes", "--json"]


def run_sweep():
    result = json.loads(subprocess.run(COMMAND, check=True, capture_output=True).stdout)
    assert (result["episodes_done"], result["verdicts_done"]) == (72, 216)
    return result["model_calls"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--latency", type=float, default=1.0)
    args = parser.parse_args()
    with start_provider_process(args.latency):
        with testing.temporary_home():
            start_time, call_count = time.perf_counter(), run_sweep()
            seconds = time.perf_counter() - start_time
            # Sequential calls: seven to build the world, two per turn (user, then Narrator), and one for the Judge.
            longest_s = (7 + 2 * max(summary.turns for summary in fabula.ls()) + 1) * args.latency
        with testing.temporary_home():
            with subprocess.Popen(COMMAND, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
                time.sleep(seconds / 2)
                process.kill()
            calls_before_kill = sum(summary.model_calls for summary in fabula.ls())
            calls_after_kill = run_sweep()
    timing = {"seconds": round(seconds, 1), "over_longest_story": round(seconds / longest_s, 2)}
    print(
        json.dumps(
            vars(args)
            | timing
            | {"calls": call_count, "logged_before_kill": calls_before_kill, "sent_after_kill": calls_after_kill}
        )
    )
