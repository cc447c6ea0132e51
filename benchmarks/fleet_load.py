"""Measures the capacity of one worker. The worker, Redis, the mock provider and the users are four local processes.

live:    the latency that Fabula adds to a reply, with players who read for 30 s and a provider that takes 2 s per call.
memory:  the worker's memory as stories start waiting for user input, and then as they finish. The model is `offline`.
"""

import argparse
import asyncio
import gc
import json
import os
import random
import time
from contextlib import AsyncExitStack
from pathlib import Path
from statistics import median, quantiles

import redis
import uvloop
from mocks import MODEL, start_provider_process

from fabula import aio, testing

CALL_S, READING_S = 2.0, 30.0


def read_process_usage(pid):
    """Return the CPU seconds and resident megabytes of the process `pid`. Linux only."""
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    cpu_s = (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")
    return cpu_s, round(int(fields[21]) * os.sysconf("SC_PAGE_SIZE") / 1e6, 1)


def read_server_info():
    return redis.Redis(unix_socket_path=f"{os.environ['FABULA_HOME']}/redis/socket").info()


async def measure_live(episodes, worker_pid, rounds=4):
    """Start the players over two minutes, and time replies only after all of them have started."""
    overheads_s, started_players, stop_event = [], [], asyncio.Event()

    async def run_player(index):
        rng = random.Random(index)
        await asyncio.sleep(4 * READING_S * index / episodes)
        async with aio.play(f"Story {index}", model=MODEL, turns=100, on_text=lambda text: None) as story:
            await story.reply()
            started_players.append(index)
            while not stop_event.is_set():
                await asyncio.sleep(READING_S * rng.uniform(0.8, 1.2))
                start_time, is_measured = (
                    time.perf_counter(),
                    len(started_players) == episodes and not stop_event.is_set(),
                )
                await story.say("1")
                overheads_s.extend([time.perf_counter() - start_time - CALL_S] * is_measured)
            assert story.result.on_fleet and not story.result.fallbacks

    players = asyncio.gather(*map(run_player, range(episodes)))
    while len(started_players) < episodes and not players.done():
        await asyncio.sleep(0.5)
    gc.freeze()  # a collection in this process would pause every simulated player at once
    gc.disable()
    usage_before, server_before = read_process_usage(worker_pid), read_server_info()
    await asyncio.sleep(seconds := rounds * (READING_S + CALL_S))
    usage_after, server_after, turn_count = read_process_usage(worker_pid), read_server_info(), len(overheads_s)
    stop_event.set()
    await players
    redis_cpu_s = sum(server_after[name] - server_before[name] for name in ("used_cpu_sys", "used_cpu_user"))
    return {
        "replies": len(overheads_s),
        "added_ms_median": round(1_000 * median(overheads_s), 1),
        "added_ms_p99": round(1_000 * quantiles(overheads_s, n=100)[-1], 1),
        "p99_share_of_a_call": round(quantiles(overheads_s, n=100)[-1] / CALL_S, 3),
        "worker_cores": round((usage_after[0] - usage_before[0]) / seconds, 2),
        "worker_mb": usage_after[1],
        "redis_cores": round(redis_cpu_s / seconds, 3),
        "redis_kb_per_turn": round(
            (server_after["used_memory"] - server_before["used_memory"]) / turn_count / 1_000, 1
        ),
    }


async def measure_memory(episodes, worker_pid):
    stories, metrics, batch_size = [], {"worker_mb_waiting": {}, "worker_mb_finished": {}}, episodes // 100

    async def start_story(index):
        story = await stack.enter_async_context(aio.play(f"Story {index}"))
        await story.reply()
        return story

    async def record_memory(name, count):
        if count % (episodes // 5) == 0 or count == episodes // 20:
            while any(worker.episodes for worker in (await aio.fleet_status()).workers):
                await asyncio.sleep(0.2)
            metrics[name][count] = read_process_usage(worker_pid)[1]

    async with AsyncExitStack() as stack:
        for start in range(0, episodes, batch_size):
            stories += await asyncio.gather(*map(start_story, range(start, start + batch_size)))
            await record_memory("worker_mb_waiting", len(stories))
        assert [summary.status for summary in await aio.ls()] == ["waiting"] * episodes
        metrics["redis_kb_per_waiting"] = round(read_server_info()["used_memory"] / episodes / 1_000, 1)
        for start in range(0, episodes, batch_size):
            await asyncio.gather(*(story.say("The end", finish=True) for story in stories[start : start + batch_size]))
            await record_memory("worker_mb_finished", start + batch_size)
    assert {story.result.status for story in stories} == {"completed"}
    return metrics


async def run_on_fleet(measure, episodes):
    async with aio.fleet(1) as pool:
        metrics = await measure(episodes, pool.pids[0])
        assert not pool.restarts
    return metrics


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("load", choices=["live", "memory"])
    parser.add_argument("--episodes", type=int, help="default: 1,000 live, or 10,000 for memory")
    args = parser.parse_args()
    measure, default_episodes = (measure_live, 1_000) if args.load == "live" else (measure_memory, 10_000)
    args.episodes = args.episodes or default_episodes
    with testing.temporary_home(), start_provider_process(CALL_S):
        print(json.dumps(vars(args) | uvloop.run(run_on_fleet(measure, args.episodes))))
