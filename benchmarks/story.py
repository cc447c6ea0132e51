"""Measures the latency that Fabula adds to a story's model calls, log and prompt growth, and startup time.

Every metric is a ratio within this run. The model is a mock on loopback, in a separate process, that has the same
latency L for every call and requests an artifact whenever allowed. Redis is a new embedded server.

    .venv/bin/python benchmarks/story.py --latency 0.5
"""

import argparse
import asyncio
import io
import json
import statistics
import subprocess
import sys
import time
from pathlib import Path

from mocks import MODEL, start_provider_process

from fabula import aio, testing


async def measure_reply_latency(latency_s, turns):
    """Measure the time from a player's message to the reply and choices, for a reading time of exactly L."""
    latencies = []
    async with aio.play("A walk by the sea", model=MODEL, turns=turns) as story:
        await story.reply()
        for _ in range(turns):
            await asyncio.sleep(latency_s)
            start_time = time.perf_counter()
            await story.say("1")
            latencies.append((time.perf_counter() - start_time) / latency_s)
    return {"mean_wait_in_L": statistics.fmean(latencies), "longest_wait_in_L": max(latencies)}


async def measure_simulated_turn(latency_s, turns):
    reply_times = []
    await aio.run(
        model=MODEL,
        turns=turns,
        on_event=lambda _, event: event.type == "reply" and reply_times.append(time.perf_counter()),
    )
    return {"simulated_turn_in_L": (reply_times[-1] - reply_times[0]) / turns / latency_s}


async def measure_growth():
    sizes = []
    for turns in (14, 140):
        result, log = await aio.run(model=MODEL, turns=turns), io.BytesIO()
        await aio.export_log(result.episode, log)
        prompt = (await aio.call(result.episode, f"{turns - 1}.narrator.call1")).prompt
        sizes.append((len(log.getvalue()), len(prompt["system"] + prompt["user"])))
    (short_log, short_prompt), (long_log, long_prompt) = sizes
    return {"log_140_over_14": long_log / short_log, "prompt_140_over_14": long_prompt / short_prompt}


def measure_startup(repeats=15):
    fabula = str(Path(sys.executable).with_name("fabula"))
    commands = {"asyncio": [sys.executable, "-c", "import asyncio"], "help": [fabula, "--help"], "ls": [fabula, "ls"]}
    times = {name: [] for name in commands}
    for _ in range(repeats):
        for name, command in commands.items():
            start_time = time.perf_counter()
            subprocess.run(command, check=True, capture_output=True)
            times[name].append(time.perf_counter() - start_time)
    baseline_s = statistics.median(times.pop("asyncio"))
    return {
        f"{name}_over_import_asyncio": statistics.median(durations) / baseline_s for name, durations in times.items()
    }


async def measure_story(latency_s, turns):
    metrics = await measure_reply_latency(latency_s.value, turns) | await measure_simulated_turn(latency_s.value, turns)
    latency_s.value = 0
    return metrics | await measure_growth()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--latency", type=float, default=0.5, help="L, in seconds")
    parser.add_argument("--turns", type=int, default=14)
    args = parser.parse_args()
    with testing.temporary_home(), start_provider_process(args.latency) as latency:
        metrics = asyncio.run(measure_story(latency, args.turns)) | measure_startup()
    print(json.dumps(vars(args) | {name: round(value, 3) for name, value in metrics.items()}))
