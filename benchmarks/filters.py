"""Times filtered `ls` commands against an unfiltered one, in Redis and in the archive.

The episodes are copies of one story, with different tags. A filter that matches nothing is the worst case, because it
reads every summary. `cpu_s` is the CPU time of the command and of Redis, and `ratio` compares it with plain `ls`.
"""

import argparse
import asyncio
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from itertools import batched
from pathlib import Path
from statistics import median

from mocks import RedisServer
from msgspec.structs import replace

import fabula
from fabula import aio, testing
from fabula.bus.log.history import History
from fabula.bus.storage.keys import generate_episode_id
from fabula.engine.logs import load_log
from fabula.engine.runtime import open_runtime

RARE_TAG_INTERVAL = 1_000
# The arguments of `ls`, by case.
CASES = {
    "no filter": [],
    "common tag": ["--tag", "version=3"],
    "rare tag": ["--tag", "batch=7"],
    "no match: tag": ["--tag", "version=99"],
    "no match: status": ["--status", "failed"],
    "no match: model": ["--model", "gpt-4o"],
    "no match: score": ["--score", ">5"],
    "no match: date": ["--until", "2020-01-01"],
    "no match: experiment": ["--experiment", "0123456789ab"],
}


async def store_episodes(episode_count):
    original, _ = await load_log((await aio.run(turns=1)).episode)
    start_event, *other_events = original.history.events

    async def store_copy(store, index):
        tags = {"version": index % 5, "batch": index % RARE_TAG_INTERVAL, "suite": "regression"}
        history = History([replace(start_event, body=replace(start_event.body, tags=tags)), *other_events])
        await (await store.create(generate_episode_id(), history, original.paragraphs)).close()

    async with open_runtime() as runtime:
        for indexes in batched(range(1, episode_count), 500, strict=False):
            await asyncio.gather(*(store_copy(runtime.store, index) for index in indexes))


def remove_models(client):
    """Make each summary like those of the versions that stored no `models`."""
    for key in client.scan_iter("fabula:*:head", count=1_000):
        summary = json.loads(client.hget(key, "summary"))
        del summary["models"]
        client.hset(key, "summary", json.dumps(summary, separators=(",", ":")))


def read_cpu_seconds(client):
    usage, server = resource.getrusage(resource.RUSAGE_CHILDREN), client.info("cpu")
    return usage.ru_utime + usage.ru_stime + server["used_cpu_user"] + server["used_cpu_sys"]


def time_command(client, arguments):
    """Return the CPU seconds, the wall seconds and the number of episodes listed."""
    start_cpu_s, start_time = read_cpu_seconds(client), time.perf_counter()
    command = [sys.executable, "-m", "fabula", "ls", *arguments]
    output = subprocess.run(command, check=True, capture_output=True).stdout
    return read_cpu_seconds(client) - start_cpu_s, time.perf_counter() - start_time, len(output.splitlines()[1:])


def time_cases(client, cases, repeats):
    """The cases are interleaved, so that a change in the machine's load affects them alike."""
    rounds = [{name: time_command(client, arguments) for name, arguments in cases.items()} for _ in range(repeats)]
    medians = {name: list(map(median, zip(*(timings[name] for timings in rounds), strict=True))) for name in cases}
    base_s = medians["no filter"][0]
    return {
        name: {"cpu_s": round(cpu_s, 2), "wall_s": round(wall_s, 2), "ratio": round(cpu_s / base_s, 1), "rows": rows}
        for name, (cpu_s, wall_s, rows) in medians.items()
    }


def measure_filters(episode_count, repeats, *, has_models):
    cases = CASES if has_models else {name: CASES[name] for name in ("no filter", "no match: model")}
    with testing.temporary_home(), tempfile.TemporaryDirectory() as directory:
        server = RedisServer(Path(directory))
        os.environ["FABULA_REDIS_URL"] = server.url
        try:
            asyncio.run(store_episodes(episode_count))
            if not has_models:
                remove_models(server.client)
            yield {"in Redis": time_cases(server.client, cases, repeats)}
            assert fabula.archive().episodes == episode_count
            yield {"archived": time_cases(server.client, cases, repeats)}
        finally:
            server.kill()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--episodes", type=int, default=20_000)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--without-models", action="store_true", help="Store summaries as earlier versions did")
    args = parser.parse_args()
    for timings in measure_filters(args.episodes, args.repeats, has_models=not args.without_models):
        print(json.dumps(vars(args) | timings), flush=True)
