"""Counts the model calls of a fork, for each kind of intervention at each turn, against two baselines.

`whole` reruns the changed episode from its beginning. `from_cut` reruns it from the start of the turn with no reuse,
as LangGraph's time travel does by default. Both are counted from the fork's own log, so all three counts describe
the same episode. The mock's responses to different requests are independent, and each fork has a separate parent,
so that no call is reused from a sibling.

    .venv/bin/python benchmarks/fork_cost.py --turns 14
"""

import argparse
import asyncio
import json
import os
from statistics import fmean

from mocks import MODEL, MockProvider

from fabula import aio, do, testing

PLAN = {"tensions": [], "interests": [], "strategy": "Let it rain.", "pacing": "steady"}
INTERVENTIONS = {
    "none": lambda turn: (),
    "say": lambda turn: do.Say("I walk out."),
    "edit": lambda turn: do.Edit({"narration": "It rains."}, event=f"{turn}.narrator.1"),
    "drop": lambda turn: do.Drop(role="planning", type="plan"),
    "insert": lambda turn: do.Insert("plan", PLAN),
    "patch": lambda turn: do.Patch("narrator", {"memory.story.goal": "Get dry."}),
    "world": lambda turn: do.World({"setting.period": "A wet spring"}),
    "setting": lambda turn: do.Setting({"narrator.temperature": 0.3}),
    "prompt": lambda turn: do.Prompt("narrator", "Be brief."),
    "force": lambda turn: do.Force(event=f"{turn}.narrator.call1", set={"narration": "It rains."}),
    "resample": lambda turn: do.Resample(event=f"{turn}.narrator.call1"),
    "swap narrator's model": lambda turn: do.Use("narrator", "openai/other"),
    "swap pacing's actor": lambda turn: do.Use("pacing", "model"),
    "swap judge's model": lambda turn: do.Use("judge", "openai/other"),
    "memory off": lambda turn: do.Off("memory"),
    "artifact off": lambda turn: do.Off("artifact"),
}


async def count_calls(kind, turn, turns, provider):
    parent = await aio.run(model=MODEL, turns=turns)
    initial_request_count = len(provider.requests)
    fork = await aio.fork(parent.episode, INTERVENTIONS[kind](turn), at=turn)
    assert (fork.status, fork.model_calls) == ("completed", len(provider.requests) - initial_request_count)
    calls = [(int(row.id.split(".")[0]), row) for row in (await aio.show(fork.episode)).calls if row.source != "forced"]
    provider.requests.clear()
    return {"fork": fork.model_calls, "from_cut": sum(call_turn >= turn for call_turn, _ in calls), "whole": len(calls)}


async def main(turns):
    provider = MockProvider()
    provider.never_repeats = True
    os.environ |= provider.get_environment() | {"OPENAI_API_KEY": "none"}
    for kind in INTERVENTIONS:
        rows = [await count_calls(kind, turn, turns, provider) for turn in range(1, turns + 1)]
        means = {name: fmean(row[name] for row in rows) for name in rows[0]}
        ratios = {f"over_{name}": means["fork"] / means[name] for name in ("whole", "from_cut")}
        metrics = {name: round(value, 3) for name, value in (means | ratios).items()}
        print(json.dumps({"kind": kind} | metrics | {"by_turn": {name: [row[name] for row in rows] for name in means}}))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--turns", type=int, default=14)
    with testing.temporary_home():
        asyncio.run(main(parser.parse_args().turns))
