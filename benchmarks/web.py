"""Measures the web app, on one machine with its clients and the mock provider.

players: N players read each reply for 10 s on average and answer it, against a mock that takes 2 s per call. Latency
runs from sending a message to receiving the reply on the stream.
timeline: the load time of a long episode's page in Chromium, divided by that of a short episode's page.
"""

import argparse
import asyncio
import json
import random
import shutil
import time
from itertools import chain
from statistics import median, quantiles

import aiohttp
import uvloop
from mocks import Web, start_provider_process

import fabula

CALL_S, READING_S, ROUNDS = 2.0, 10, 4


async def measure_players(web, player_count):
    async def run_player(session, index):
        rng, latencies = random.Random(index), []
        await asyncio.sleep(rng.uniform(0, 2 * READING_S))
        async with session.post("/api/plays", json={"about": f"A lighthouse, number {index}"}) as response:
            play_path = f"/api/plays/{(await response.json())['episode']}"
        async with session.get(f"{play_path}/stream") as stream:

            async def wait_for_reply():
                while b'"kind":"reply"' not in (line := await stream.content.readline()):
                    assert line, "the stream ended"

            await wait_for_reply()
            for turn in range(ROUNDS):
                await asyncio.sleep(rng.uniform(0.5, 1.5) * READING_S)
                start_time = time.perf_counter()
                async with session.post(f"{play_path}/say", json={"after": turn, "text": "I go on"}) as response:
                    assert response.status == 200
                await wait_for_reply()
                latencies.append(time.perf_counter() - start_time)
        return latencies

    headers, connector = {"Authorization": f"Bearer {web.token}"}, aiohttp.TCPConnector(limit=0)
    async with aiohttp.ClientSession(web.url, headers=headers, connector=connector) as session:
        latencies = list(
            chain.from_iterable(await asyncio.gather(*(run_player(session, index) for index in range(player_count))))
        )
    percentiles = {"median": median(latencies), "p95": quantiles(latencies, n=20)[-1]}
    return {"players": player_count, "replies": len(latencies)} | {
        name: round(latency_s / CALL_S - 1, 3) for name, latency_s in percentiles.items()
    }


def measure_timeline(web):
    from playwright.sync_api import sync_playwright

    episodes = {turns: fabula.run(turns=turns).episode for turns in (6, 800)}
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        page.goto(web.link)

        def time_page_load(episode):
            page.goto("about:blank")
            start_time = time.perf_counter()
            page.goto(f"{web.url}/#/episode/{episode}")
            page.wait_for_function("() => document.querySelector('.event')", polling=5)
            return time.perf_counter() - start_time

        short_s, long_s = (
            median(times) for times in zip(*([*map(time_page_load, episodes.values())] for _ in range(9)), strict=True)
        )
    event_counts = [sum(1 for _ in fabula.tail(episode)) for episode in episodes.values()]
    return {
        "events": event_counts,
        "seconds": [round(short_s, 3), round(long_s, 3)],
        "ratio": round(long_s / short_s, 2),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("load", choices=["players", "timeline"])
    parser.add_argument("--players", type=int, default=200)
    args = parser.parse_args()
    with fabula.testing.temporary_home(), start_provider_process(CALL_S):
        web = Web("--model", "openai/mock")
        try:
            print(
                json.dumps(
                    uvloop.run(measure_players(web, args.players)) if args.load == "players" else measure_timeline(web)
                )
            )
        finally:
            web.stop()
