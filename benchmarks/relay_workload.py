"""The relay workload, which measures a runtime without any model calls.

In each turn a message passes through six actors. Each appends the received text to its state and sends 600 characters
of new text. A runtime that stores messages makes each turn durable before that episode's next turn begins.
"""

import argparse
import json
import os
import random
import time
from pathlib import Path

ROLES = ("user", "memory", "pacing", "planning", "narrator", "artifact")
TEXT_CHARACTERS = 600

_random = random.Random(1)
_VOCABULARY = ["".join(_random.choices("etaoinshrdlu", k=_random.randint(2, 9))) for _ in range(3_000)]
_CORPUS = " ".join(_random.choices(_VOCABULARY, k=400_000))


def build_text(episode, hop):
    """Return a different text for every `episode` and `hop`, so that deduplication gives no advantage."""
    offset = (episode * 999_983 + hop * 104_729) % (len(_CORPUS) - TEXT_CHARACTERS)
    return _CORPUS[offset : offset + TEXT_CHARACTERS]


def get_cpu_seconds():
    """Return the busy CPU seconds of the whole machine, which includes servers and workers. Linux only."""
    ticks = Path("/proc/stat").read_text().split()[1:9]
    return (sum(map(int, ticks)) - int(ticks[3]) - int(ticks[4])) / os.sysconf("SC_CLK_TCK")


class Stopwatch:
    def __enter__(self):
        self._start = (time.perf_counter(), get_cpu_seconds())
        return self

    def __exit__(self, *_):
        start_time, start_cpu_s = self._start
        self.metrics = {
            "seconds": time.perf_counter() - start_time,
            "cpu_seconds": round(get_cpu_seconds() - start_cpu_s, 2),
        }


def build_parser(description):
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--episodes", type=int, default=100)
    parser.add_argument("--turns", type=int, default=14)
    return parser


def print_result(peer, args, metrics):
    rate = round(args.episodes * args.turns * len(ROLES) / metrics["seconds"])
    size = {"episodes": args.episodes, "turns": args.turns}
    print(json.dumps({"peer": peer} | size | metrics | {"messages_per_second": rate}))


def count_bytes(directory):
    return sum(path.stat().st_size for path in Path(directory).rglob("*") if path.is_file())
