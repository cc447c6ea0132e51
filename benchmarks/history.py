"""Times `ls` and `show` by number of stored episodes, in Redis and in the archive. All are copies of one story."""

import argparse
import io
import json
import os
import secrets
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from mocks import RedisServer

import fabula
from fabula import testing


def measure_median_seconds(operation, repeats=15):
    times = []
    for _ in range(repeats):
        start_time = time.perf_counter()
        operation()
        times.append(time.perf_counter() - start_time)
    return median(times)


def time_operations(episode):
    def build_command(*arguments):
        return lambda: subprocess.run([sys.executable, "-m", "fabula", *arguments], check=True, capture_output=True)

    operations = {"ls": build_command("ls"), "show": build_command("show", episode[:8])}
    operations |= {"ls()": lambda: fabula.ls(50), "show()": lambda: fabula.show(episode[:8])}
    return {name: measure_median_seconds(operation) for name, operation in operations.items()}


def measure_history(episode_count):
    with testing.temporary_home(), tempfile.TemporaryDirectory() as directory:
        server = RedisServer(Path(directory))
        os.environ["FABULA_REDIS_URL"] = server.url
        original, log, copies_path = fabula.run(turns=1).episode, io.BytesIO(), Path(directory, "copies.jsonl")
        fabula.export_log(original, log)
        for created_count in range(1, episode_count, 1_000):
            ids = (secrets.token_hex(6).encode() for _ in range(min(1_000, episode_count - created_count)))
            copies_path.write_bytes(b"".join(log.getvalue().replace(original.encode(), copy_id) for copy_id in ids))
            fabula.import_log(copies_path)
        timings, redis_bytes = {"in Redis": time_operations(original)}, server.client.info()["used_memory"]
        start_time, archive_result = time.perf_counter(), fabula.archive()
        sizes = {
            "archived_per_second": round(archive_result.episodes / (time.perf_counter() - start_time)),
            "redis_kb_each": round(redis_bytes / episode_count / 1_000, 1),
            "archive_kb_each": round(
                sum(path.stat().st_size for path in Path(archive_result.folder).rglob("*.*")) / episode_count / 1_000, 1
            ),
            "redis_mb_after": round(server.client.info()["used_memory"] / 1e6, 1),
        }
        assert archive_result.episodes == episode_count
        timings["archived"] = time_operations(original)
        server.kill()
    return timings, sizes


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--few", type=int, default=200)
    parser.add_argument("--many", type=int, default=20_000)
    args = parser.parse_args()
    (few_timings, _), (many_timings, sizes) = measure_history(args.few), measure_history(args.many)
    ratios = {
        location: {
            name: round(many_timings[location][name] / base_s, 2) for name, base_s in few_timings[location].items()
        }
        for location in few_timings
    }
    print(json.dumps(vars(args) | {"many_over_few": ratios} | sizes))
