"""Runs Fabula and its peers on the relay workload, interleaved and repeated, and prints medians and ratios.

Run `make peers` first. AutoGen's gRPC runtime pins a grpcio with no Python 3.15 wheel, so it has its own environment.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from relay_workload import build_parser

RUNS = {"fabula": ["relay.py"], "fabula-remote": ["relay.py", "--remote"]}
RUNS |= {peer: ["relay_peers.py", peer] for peer in ("autogen-memory", "autogen-grpc", "langgraph-sqlite", "floor")}
GRPC_PYTHON = Path(__file__).parents[1] / ".venv-grpc" / "bin" / "python"


def measure_sync_ms():
    """Return the median time to append 4 kB to a file and sync it, in the temporary directory that the runs use."""
    times = []
    with tempfile.TemporaryFile(buffering=0) as file:
        for _ in range(200):
            start_time = time.perf_counter()
            file.write(os.urandom(4_096))
            os.fdatasync(file.fileno())
            times.append(1_000 * (time.perf_counter() - start_time))
    return round(median(times), 2)


def run_script(script, *arguments):
    command = [
        GRPC_PYTHON if "autogen-grpc" in arguments else sys.executable,
        Path(__file__).with_name(script),
        *arguments,
    ]
    return json.loads(subprocess.run(command, check=True, capture_output=True).stdout)


if __name__ == "__main__":
    parser = build_parser(__doc__)
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args()
    size_flags = [f"--episodes={args.episodes}", f"--turns={args.turns}"]
    rounds = [{name: run_script(*command, *size_flags) for name, command in RUNS.items()} for _ in range(args.repeats)]
    rates = {name: [results[name]["messages_per_second"] for results in rounds] for name in RUNS}
    for name in RUNS:
        fabula_run = "fabula-remote" if name == "autogen-grpc" else "fabula"
        metric_names = [
            key for key in ("messages_per_second", "cpu_seconds", "bytes_per_episode") if key in rounds[0][name]
        ]
        row = {"peer": name} | {key: median(results[name][key] for results in rounds) for key in metric_names}
        row |= {"slowest": min(rates[name]), "fastest": max(rates[name])}
        print(json.dumps(row | {f"{fabula_run}_over_this": round(median(rates[fabula_run]) / median(rates[name]), 2)}))
    print(json.dumps(vars(args) | {"disk_sync_ms": measure_sync_ms()}))
