"""Records a three-agent team with a stateful tool on a real model, then replays it, forks it and swaps one agent.

.venv/bin/python benchmarks/real_team.py --model ollama/smollm3-3b
"""

import argparse
import json
import os
import time
from pathlib import Path

from autogen_agentchat.agents import AssistantAgent
from autogen_agentchat.teams import RoundRobinGroupChat

import fabula
from fabula import do, testing

TASK = "A customer orders a lamp, and then asks for a refund of that order."
CONFIG = """[models.real]\nmodel = "{model}"\ntemperature = 0.3\nmax_tokens = 200\n"""
tables = []  # the order table of each run, for the report


def build_team(client):
    tables.append(orders := {})

    @fabula.tool("stateful")
    def create_order(item: str) -> str:
        """Create an order for an item."""
        orders[len(orders) + 1] = "paid"
        return f"Created order {len(orders)} for {item}."

    @fabula.tool("stateful")
    def refund(order_id: int) -> str:
        """Refund the order with this id."""
        if order_id not in orders:
            raise ValueError(f"no such order: {order_id}")
        orders[order_id] = "refunded"
        return f"Refunded order {order_id}."

    agents = [
        AssistantAgent("seller", client, tools=[create_order], system_message="Call create_order for the item."),
        AssistantAgent("desk", client, tools=[refund], system_message="Call refund for the order that was created."),
        AssistantAgent("writer", client, system_message="Tell the customer what happened, in one sentence."),
    ]
    return RoundRobinGroupChat(agents, max_turns=3)


def build_french_writer(client):
    return AssistantAgent("writer", client, system_message="Tell the customer what happened, in one French sentence.")


def report_step(name, action):
    started_at = time.perf_counter()
    result = action()
    figures = {"step": name, "seconds": round(time.perf_counter() - started_at, 1), "model_calls": result.model_calls}
    if isinstance(result, fabula.Result):
        transcript = [f"{entry.speaker}: {entry.text}" for entry in fabula.show(result.episode).transcript[1:]]
        figures |= {
            "status": result.status,
            "orders": tables[-1],
            "warnings": result.warnings,
            "transcript": transcript,
        }
    else:
        figures |= {"identical": result.identical, "checked_tool_calls": result.checked_tool_calls}
    print(json.dumps(figures, ensure_ascii=False), flush=True)
    return result


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="ollama/smollm3-3b")
    model, allow = parser.parse_args().model, [build_team]
    with testing.temporary_home():
        Path(os.environ["FABULA_CONFIG"]).write_text(CONFIG.format(model=model))
        parent = report_step("record", lambda: fabula.run_team(build_team, TASK, model="real")).episode
        report_step("replay", lambda: fabula.verify(parent, allow=allow, check_tools=True))
        report_step("fork", lambda: fabula.fork(parent, do.Setting({"desk.temperature": 0}), at=2, allow=allow))
        report_step("swap", lambda: fabula.fork(parent, use={"writer": build_french_writer}, allow=allow))
