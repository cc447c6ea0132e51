"""Runs the relay workload on Fabula, with a new embedded Redis server and default settings, and prints one JSON line.

The time runs from the first call to the last result, so it includes creating and closing the episodes.
With --remote, two worker processes host alternate roles, and every hop is made durable and goes through Redis.
"""

import asyncio
import os
from contextlib import nullcontext
from pathlib import Path

import uvloop
from relay_cast import ACTORS, Begin
from relay_workload import ROLES, Stopwatch, build_parser, build_text, count_bytes, print_result

from fabula import aio, testing


async def run_relay(episodes, turns, remote):
    hop_count = turns * len(ROLES)
    await aio.ls()  # starts the embedded server
    fleet = aio.fleet(0, roles=[",".join(ROLES[0::2]), ",".join(ROLES[1::2])], allow=ACTORS.values())
    async with fleet if remote else nullcontext():
        with Stopwatch() as stopwatch:
            results = await asyncio.gather(
                *(
                    aio.run_cast(ACTORS, [Begin(index, 0, hop_count - 1, build_text(index, 0))])
                    for index in range(episodes)
                )
            )
        stored_bytes = count_bytes(Path(os.environ["FABULA_HOME"], "redis"))
        assert {(result.status, result.on_fleet, result.turns) for result in results} == {
            ("completed", remote, turns - 1)
        }
        assert [event.body["seen"] async for _, event in aio.tail(results[-1].episode, types="finish")] == [turns]
        if remote:  # an episode's owner runs half of its acts, alternating with the other worker
            await asyncio.sleep(1.5)
            remote_act_count = sum(worker.tally.acts_for_others for worker in (await aio.fleet_status()).workers)
            assert remote_act_count == episodes * hop_count // 2, remote_act_count
    return stopwatch.metrics | {"bytes_per_episode": stored_bytes // episodes}


if __name__ == "__main__":
    parser = build_parser(__doc__)
    parser.add_argument("--remote", action="store_true")
    args = parser.parse_args()
    with testing.temporary_home():
        metrics = uvloop.run(run_relay(args.episodes, args.turns, args.remote))
    print_result("fabula-remote" if args.remote else "fabula", args, metrics)
