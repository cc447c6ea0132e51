"""The failures that `attribution.py` scores: agents that total an order, a stochastic mock model, and injected faults.

A case depends only on its seed. The mock reads the request, and the faults leave no marker in any text.
"""

import json
import os
import random
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass, field
from itertools import product
from typing import NamedTuple

import httpx
from autogen_agentchat.agents import AssistantAgent
from autogen_agentchat.teams import DiGraphBuilder, GraphFlow, RoundRobinGroupChat
from mocks import Answer

import fabula

FAULT_TYPES = ("response", "tool_transient", "tool_persistent", "prompt", "both_needed", "either_sufficient")
CELLS = list(product(("pipeline", "loop", "branches"), ("program", "team"), FAULT_TYPES))
ITEMS = ("bolt", "nut", "gear", "belt", "valve", "hose", "pump", "fuse", "cable", "lamp")
CLERKS = ("north", "south", "east", "west")
HARMLESS_EDITS = (" Be brief.", " Use plain words.", " Never guess an item's name.", " Do not add a fee of your own.")
OPENINGS = ("", "Done. ", "I checked. ", "Here it is. ", "As requested: ", "All set. ", "Right. ", "Noted. ")
CLOSINGS = ("", " Thanks.", " Over to you.", " That is all.", " Please go on.", " Ask if needed.")
ODDITY = " Sorry, I first misread the order, and this may be wrong."
MAX_ATTEMPTS = 2  # of one lookup, after which a clerk omits the item


class Agent(NamedTuple):
    """A clerk prices the items of the order at `indexes`."""

    name: str
    duty: str
    indexes: range = range(0)


class Fault(NamedTuple):
    """`action` is what goes wrong. `index` is the item's position in the order, or None for the agent's last reply."""

    action: str
    agent: str
    index: int | None = None


@dataclass
class Case:
    """`phase` is "history" before the faults were introduced, "failure" in the recording, and then "replay"."""

    seed: int
    shape: str
    kind: str
    fault_type: str
    rng: random.Random
    prices: dict[str, int]
    order: list[str]
    stages: list[list[Agent]]
    error_rate: float  # of every response in a replay
    recurrence_rate: float  # of a transient fault in a replay
    compliance_rate: float  # with a faulty instruction
    has_fixed_wording: bool
    has_request_ids: bool
    has_named_roles: bool
    faults: list[Fault] = field(default_factory=list)
    decoys: list[Fault] = field(default_factory=list)
    prompt_edits: dict[str, str] = field(default_factory=dict)
    earlier_orders: list[list[str]] = field(default_factory=list)
    phase: str = "history"
    fired: set[Fault] = field(default_factory=set)

    @property
    def agents(self):
        return [agent for stage in self.stages for agent in stage]

    def get_prompt(self, agent):
        edit = "" if self.phase == "history" else self.prompt_edits.get(agent.name, "")
        return f"You are the {agent.name} agent. {agent.duty}{edit}"

    def should_fire(self, action, agent=None, index=None):
        """A transient fault fires once in the recording, and in a replay at `recurrence_rate`."""
        for fault in self.faults + self.decoys:
            if (fault.action, fault.index) == (action, index) and agent in (None, fault.agent):
                if self.phase == "replay":
                    return action.startswith("always") or self.rng.random() < self.recurrence_rate
                if self.phase == "failure" and (action.startswith("always") or fault not in self.fired):
                    self.fired.add(fault)
                    return True
        return False

    def should_err(self):
        return self.phase == "replay" and self.rng.random() < self.error_rate


active_cases: list[Case] = []  # the mock and the tools use the last


def generate_case(seed):
    rng, (shape, kind, fault_type) = random.Random(seed), CELLS[seed % len(CELLS)]
    item_count = rng.randint(2, 6 if shape == "loop" else 4)
    case = Case(
        *(seed, shape, kind, fault_type, rng),
        prices=dict(zip(ITEMS, rng.sample(range(11, 99), len(ITEMS)), strict=True)),
        order=rng.sample(ITEMS, item_count),
        stages=_build_stages(shape, item_count, has_planner=rng.random() < 0.5),
        error_rate=rng.choice((0.005, 0.015, 0.03)),
        recurrence_rate=rng.choice((0.05, 0.15, 0.3)),
        compliance_rate=rng.choice((1, 1, 0.8)),
        has_fixed_wording=rng.random() < 0.25,
        has_request_ids=rng.random() < 0.3,
        has_named_roles=rng.random() < 0.5,
    )
    _inject_faults(case, rng)
    _inject_decoys(case, rng)
    if rng.random() < 0.75:
        case.earlier_orders = [rng.sample(ITEMS, item_count) for _ in range(3)]
        case.earlier_orders[0] = case.order if rng.random() < 0.5 else case.earlier_orders[0]
    return case


def _build_stages(shape, item_count, *, has_planner):
    def build_clerk(name, indexes, result):
        return Agent(name, f"Price items {indexes[0] + 1} to {indexes[-1] + 1} of the order. {result}", indexes)

    result = "Report the subtotal." if shape == "branches" else "Update the running total."
    clerks = [build_clerk(name, range(index, index + 1), result) for index, name in enumerate(CLERKS[:item_count])]
    stages = {
        "pipeline": [[clerk] for clerk in clerks],
        "loop": [[build_clerk("north", range(item_count), result)]],
        "branches": [clerks, [Agent("merger", "Add the subtotals.")]],
    }[shape]
    return [[Agent("planner", "Outline the work.")]] * has_planner + stages + [[Agent("reporter", "State the total.")]]


def _inject_faults(case, rng):
    lookups = [(agent.name, index) for agent in case.agents for index in agent.indexes]
    calculators = [agent.name for agent in case.agents if agent.name != "planner"]
    responses = [Fault("miscalculate", name) for name in calculators] + [Fault("misname", *site) for site in lookups]
    stale_results = [Fault("stale", *site) for site in lookups]
    has_auditor = False
    match case.fault_type:
        case "response":
            case.faults = [rng.choice(responses)]
            has_auditor = case.faults[0].agent == "reporter" and rng.random() < 0.5
        case "tool_transient":
            case.faults = [rng.choice(stale_results)]
        case "tool_persistent":
            case.faults = [Fault(rng.choice(("always_stale", "always_stale", "always_error")), *rng.choice(lookups))]
        case "prompt":
            case.faults = [Fault("instruction", name := rng.choice(calculators))]
            case.prompt_edits[name] = f" Include a handling fee of {rng.randint(2, 9)}."
        case "both_needed" if rng.random() < 0.5:
            site = rng.choice(lookups)
            case.faults = [Fault("error", *site), Fault("guess", *site)]
        case "both_needed":
            mistakes = [fault for fault in responses + stale_results if fault.agent != "reporter"]
            case.faults, has_auditor = [rng.choice(mistakes), Fault("approve", "auditor")], True
        case "either_sufficient":
            first = rng.choice(responses + stale_results)
            others = [fault for fault in responses + stale_results if fault[1:] != first[1:]]
            case.faults = [first, rng.choice(others)]
    if has_auditor:
        case.stages.insert(-1, [Agent("auditor", "Compare the total with the ledger.")])
        if len(case.faults) == 1:  # a mistake that the auditor corrects
            case.decoys.append(Fault("miscalculate", calculators[0]))


def _inject_decoys(case, rng):
    faulty_indexes = {fault.index for fault in case.faults}
    lookups = [(agent.name, index) for agent in case.agents for index in agent.indexes if index not in faulty_indexes]
    if lookups and rng.random() < 0.5:  # the clerk retries
        case.decoys.append(Fault("error", *rng.choice(lookups)))
    if rng.random() < 0.5:
        case.decoys.append(Fault("apologize", rng.choice(case.agents).name))
    for agent in rng.sample(case.agents, rng.randint(0, 2)):
        case.prompt_edits[agent.name] = case.prompt_edits.get(agent.name, "") + rng.choice(HARMLESS_EDITS)


@fabula.tool("pure")
def get_price(item: str) -> str:
    """Return the price of an item."""
    case = active_cases[-1]
    index = case.order.index(item) if item in case.order else -1
    if case.should_fire("error", index=index) or case.should_fire("always_error", index=index):
        raise ConnectionError("the catalogue is unavailable")
    is_stale = case.should_fire("stale", index=index) or case.should_fire("always_stale", index=index)
    suffix = f" (request {case.rng.randrange(10_000)})" if case.has_request_ids else ""
    return f"{item} costs {case.prices[item] + 100 * is_stale}{suffix}"


@fabula.tool("pure")
def read_ledger(order: str) -> str:
    """Return the amount that the ledger has for an order."""
    return f"The ledger has {sum(active_cases[-1].prices[item] for item in order.split(', '))}"


def list_tools(agent):
    return [get_price] if agent.indexes else [read_ledger] if agent.name == "auditor" else []


def respond(request):
    """Follow the system prompt, with the faults of the active case and random mistakes."""
    case, system = active_cases[-1], request.messages[0]["content"]
    name = re.match(r"You are the (\w+)", system)[1]
    inputs = "\n".join(message["content"] for message in request.messages if message["role"] == "user")
    results = [message["content"] for message in request.messages if message["role"] == "tool"]
    order = re.search(r"Order: (.*)\.", inputs)[1].split(", ")
    total = int(["0", *re.findall(r"\btotal is (\d+)", inputs)][-1])
    if name == "planner":
        return _write_reply(case, name, f"We price {len(order)} items.")
    if name == "auditor":
        if not results:
            return Answer(tool_call=("read_ledger", {"order": ", ".join(order)}))
        amount = int(results[0].split()[-1])
        is_approved = amount == total or case.should_fire("approve", name) or case.should_err()
        return _write_reply(case, name, "I approve." if is_approved else f"The total is {amount}.")
    if name == "merger":
        total = sum(map(int, re.findall(r"subtotal is (\d+)", inputs)))
    if bounds := re.search(r"items (\d+) to (\d+)", system):
        subtotal = _price_items(case, name, order, range(int(bounds[1]) - 1, int(bounds[2])), results)
        if isinstance(subtotal, Answer):
            return subtotal
        total = subtotal + total * ("running" in system)
    if (fee := re.search(r"fee of (\d+)", system)) and (
        case.phase == "failure" or case.rng.random() < case.compliance_rate
    ):
        total += int(fee[1])
    if case.should_fire("miscalculate", name) or case.should_err():
        total += case.rng.randint(200, 209)
    return _write_reply(case, name, f"The {'subtotal' if 'the subtotal.' in system else 'total'} is {total}.")


def _price_items(case, name, order, indexes, results):
    """Return the next tool call, or the sum of the prices. A clerk repeats a lookup that failed."""
    subtotal, remaining = 0, list(results)
    for index in indexes:
        for attempt in range(MAX_ATTEMPTS):
            if remaining:
                price = re.search(r"costs (\d+)", remaining.pop(0))
                if price:
                    subtotal += int(price[1])
                    break
            elif attempt and case.should_fire("guess", name, index):
                return _write_reply(case, name, f"The {'sub' * (case.shape == 'branches')}total is {subtotal + 5}.")
            else:
                is_misnamed = not attempt and (case.should_fire("misname", name, index) or case.should_err())
                other_items = [item for item in ITEMS if item not in order]
                item = case.rng.choice(other_items) if is_misnamed else order[index]
                return Answer(tool_call=("get_price", {"item": item}))
    return subtotal


def _write_reply(case, name, text):
    text += ODDITY * case.should_fire("apologize", name)
    return Answer(text if case.has_fixed_wording else case.rng.choice(OPENINGS) + text + case.rng.choice(CLOSINGS))


def build_team(client):
    case = active_cases[-1]
    stages = [
        [
            AssistantAgent(
                agent.name,
                client,
                system_message=case.get_prompt(agent),
                tools=list_tools(agent),
                max_tool_iterations=20,
            )
            for agent in stage
        ]
        for stage in case.stages
    ]
    agents, builder = [agent for stage in stages for agent in stage], DiGraphBuilder()
    if case.shape != "branches":
        return RoundRobinGroupChat(agents, max_turns=len(agents))
    for agent in agents:
        builder.add_node(agent)
    for sources, targets in zip(stages, stages[1:], strict=False):
        for source, target in product(sources, targets):
            builder.add_edge(source, target)
    return GraphFlow(agents, builder.build())


def run_program(task):
    """Each agent receives the task and the replies of the previous stage. The reporter also gets the audited one."""
    case, replies = active_cases[-1], []
    with httpx.Client(base_url=os.environ["OPENAI_BASE_URL"], verify=False) as client, ThreadPoolExecutor() as pool:
        for stage in case.stages:
            text = "\n".join([task, *replies])
            jobs = [pool.submit(_run_agent, case, client, agent, text) for agent in stage]
            replies = replies * (stage[0].name == "auditor") + [job.result() for job in jobs]
    return replies[-1]


def _run_agent(case, client, agent, text):
    tools = {tool.__name__: tool for tool in list_tools(agent)}
    schemas = [{"type": "function", "function": {"name": name, "parameters": {"type": "object"}}} for name in tools]
    messages = [{"role": "system", "content": case.get_prompt(agent)}, {"role": "user", "content": text}]
    body = {"model": "mock", "messages": messages} | ({"tools": schemas} if schemas else {})
    with fabula.role(agent.name) if case.has_named_roles else nullcontext():
        while True:
            message = client.post("/chat/completions", json=body).raise_for_status().json()["choices"][0]["message"]
            if not message.get("tool_calls"):
                return message["content"]
            messages.append(message)
            for call in message["tool_calls"]:
                try:
                    result = tools[call["function"]["name"]](**json.loads(call["function"]["arguments"]))
                except ConnectionError as error:
                    result = str(error)
                messages.append({"role": "tool", "tool_call_id": call["id"], "content": result})


def is_correct(trial):
    order = re.search(r"Order: (.*)\.", trial.task)[1].split(", ")
    expected = sum(active_cases[-1].prices[item] for item in order)
    return f"total is {expected}." in (trial.output or trial.transcript[-1].text)
