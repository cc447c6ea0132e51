"""Measures how much tails slow writers running at full speed: stories on `offline`, or the relay workload with --relay.

The tails run in another local process, distributed evenly over the episodes. The script asserts that each tail
received every event of its episode.
"""

import asyncio
import json
import multiprocessing
from statistics import median

import uvloop
from relay_cast import ACTORS, Begin
from relay_workload import ROLES, Stopwatch, build_parser, build_text

from fabula import aio, testing


def run_tails(tails, episodes, pipe):
    async def count_events(episode):
        return episode, sum([1 async for _ in aio.tail(episode)])

    async def tail_episodes():
        pipe.send("ready")
        while len(summaries := await aio.ls()) < episodes:
            await asyncio.sleep(0.05)
        event_counts = set(
            await asyncio.gather(*(count_events(summaries[index % episodes].episode) for index in range(tails)))
        )
        pipe.send(event_counts == {await count_events(summary.episode) for summary in summaries[:tails]})

    uvloop.run(tail_episodes())


async def run_writers(args):
    def run_episode(index):
        if args.relay:
            return aio.run_cast(ACTORS, [Begin(index, 0, args.turns * len(ROLES) - 1, build_text(index, 0))])
        return aio.run(turns=args.turns, seed=index)

    with Stopwatch() as stopwatch:
        results = await asyncio.gather(*map(run_episode, range(args.episodes)))
    assert {result.status for result in results} == {"completed"}
    return stopwatch.metrics["seconds"]


def time_writers(tails, args):
    spawn_context = multiprocessing.get_context("spawn")
    with testing.temporary_home():
        uvloop.run(aio.ls())
        parent_pipe, child_pipe = spawn_context.Pipe()
        spawn_context.Process(target=run_tails, args=(tails, args.episodes, child_pipe)).start()
        parent_pipe.recv()
        seconds = uvloop.run(run_writers(args))
        assert parent_pipe.recv()
    return seconds


if __name__ == "__main__":
    parser = build_parser(__doc__)
    parser.add_argument("--relay", action="store_true")
    parser.add_argument("--tails", type=int, default=500)
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args()
    rounds = [(time_writers(0, args), time_writers(args.tails, args)) for _ in range(args.repeats)]
    alone_s, tailed_s = (median(times) for times in zip(*rounds, strict=True))
    metrics = {"alone_s": alone_s, "tailed_s": tailed_s, "rate_lowered_by": 1 - alone_s / tailed_s}
    print(json.dumps(vars(args) | {name: round(value, 3) for name, value in metrics.items()}))
