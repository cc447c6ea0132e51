"""Times AutoGen teams with and without recording, against a mock provider in another process.

Both arms use the team's own OpenAI client. Recording uses the embedded Redis, which syncs every write to disk. Runs
alternate between the arms, and each figure is a median.

    .venv/bin/python benchmarks/teams.py
"""

import argparse
import asyncio
import json
import time
from functools import partial
from statistics import median

import uvloop
from autogen_agentchat.agents import AssistantAgent
from autogen_agentchat.teams import DiGraphBuilder, GraphFlow, RoundRobinGroupChat
from autogen_core.models import ModelInfo
from autogen_ext.models.openai import OpenAIChatCompletionClient
from mocks import start_provider_process

from fabula import aio, testing
from fabula.engine.runtime import open_runtime

TASK = "Plan a trip."
MODEL_INFO = ModelInfo(vision=False, function_calling=True, json_output=True, structured_output=True, family="unknown")


def build_round_robin(client, turn_count):
    return RoundRobinGroupChat([AssistantAgent(name, client) for name in ("a", "b", "c")], max_turns=turn_count)


def build_fan_out(client, branch_count):
    source, sink = AssistantAgent("source", client), AssistantAgent("sink", client)
    builder = DiGraphBuilder().add_node(source).add_node(sink)
    for branch in (AssistantAgent(f"branch{index}", client) for index in range(branch_count)):
        builder.add_node(branch).add_edge(source, branch).add_edge(branch, sink)
    return GraphFlow(builder.get_participants(), builder.build())


async def time_arms(build_team, call_count, repeats):
    """Return the median seconds of a plain run and of a recorded one. The first run of each is a warm-up."""

    def factory():
        return build_team()

    plain_times, recorded_times = [], []
    for _ in range(repeats + 1):
        started_at = time.perf_counter()
        messages = (await build_team().run(task=TASK)).messages
        plain_times.append(time.perf_counter() - started_at)
        started_at = time.perf_counter()
        result = await aio.run_team(factory, TASK, turns=call_count + 1)
        recorded_times.append(time.perf_counter() - started_at)
        assert (result.status, result.model_calls, len(messages) - 1) == ("completed", call_count, call_count)
    return median(plain_times[1:]), median(recorded_times[1:])


async def run_benchmark(latency, repeats):
    client = OpenAIChatCompletionClient(model="mock", model_info=MODEL_INFO)
    async with open_runtime():
        for call_count in (10, 50, 200):
            plain_s, recorded_s = await time_arms(partial(build_round_robin, client, call_count), call_count, repeats)
            figures = {"plain_ms_per_call": plain_s, "added_ms_per_call": recorded_s - plain_s}
            figures = {name: round(1_000 * seconds / call_count, 2) for name, seconds in figures.items()}
            print(json.dumps({"calls": call_count, **figures, "ratio": round(recorded_s / plain_s, 2)}))
        latency.value = 0.4
        for branch_count in (3, 16):
            plain_s, recorded_s = await time_arms(partial(build_fan_out, client, branch_count), branch_count + 2, 3)
            figures = {"plain_s": round(plain_s, 3), "ratio": round(recorded_s / plain_s, 3)}
            print(json.dumps({"branches": branch_count, **figures}))
    await client.close()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=9)
    with testing.temporary_home(), start_provider_process(0) as provider_latency:
        asyncio.run(run_benchmark(provider_latency, parser.parse_args().repeats), loop_factory=uvloop.new_event_loop)
