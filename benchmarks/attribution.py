"""Scores `attribute` and two baselines on failures of teams and programs whose causes were injected.

    python benchmarks/attribution.py run test --methods attribute last equal > results.jsonl
    python benchmarks/attribution.py report results.jsonl

last: names the last step. equal_K: runs K forks from every step, and names the step of the most probable drop.
A case counts for "agent" or "step" only if the named set equals the injected set, so naming nothing is a miss.
"""

import argparse
import json
import os
import sys
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from statistics import fmean

import attribution_cases as cases
import uvloop
from mocks import MODEL, MockProvider

from fabula import BadInput, aio, testing
from fabula.agents.members import get_acting_role, get_role_stem
from fabula.agents.registry import get_kind
from fabula.agents.tools.records import get_tool_name, list_tool_calls
from fabula.bus.log.history import History
from fabula.engine.batch_runner import BatchRunner
from fabula.engine.config import load_config
from fabula.engine.cut_point import CutPoint, cut_before_event
from fabula.engine.fork_plan import ForkRequest, plan_fork
from fabula.engine.logs import load_log
from fabula.engine.measure_resolver import resolve_measure
from fabula.engine.role_resolver import load_fork_code
from fabula.engine.runtime import open_runtime
from fabula.policies.credit.turning_point import locate_fault
from fabula.replay.effect import derive_sample_number

SEEDS = {"validation": range(216), "test": range(36_000, 36_216)}
EQUAL_FORK_COUNTS = (1, 2, 3, 4)
TOOL_ACTIONS = ("stale", "error", "always_stale", "always_error")


async def record_failure(case):
    """Record the case's earlier, passing episodes and then its failure. Return the failure's log and the code."""
    cases.active_cases[:] = [case]
    code = cases.build_team if case.kind == "team" else cases.run_program

    async def record_order(order):
        task = f"Order: {', '.join(order)}."
        return await (aio.run_team(code, task, model=MODEL) if case.kind == "team" else aio.record(code, task))

    for order in case.earlier_orders:
        await record_order(order)
    case.phase = "failure"
    log, _ = await load_log((await record_order(case.order)).episode)
    case.phase = "replay"
    return log, code


def list_steps(history: History):
    return sorted(history.calls.values(), key=lambda event: event.turn)


def get_agent_name(event):
    return get_role_stem(get_acting_role(event)).removesuffix("_agent")


def find_faulty_events(case, log, fault):
    """Return the ids of the events that count as `fault`: one, except for the repeated calls of a failing tool."""
    steps = [event for event in list_steps(log.history) if get_agent_name(event) == fault.agent]
    if fault.index is None or fault.action == "guess":
        return [steps[-1].id]
    calls = list_tool_calls(steps, log.paragraphs)
    item = case.order[fault.index]
    if fault.action in TOOL_ACTIONS:
        ids = [call.id for call in calls if call.arguments["item"] == item]
        return ids if fault.action == "always_error" else ids[:1]
    agent = next(agent for agent in case.agents if agent.name == fault.agent)
    first_attempts = [
        call for call, before in zip(calls, [None, *calls], strict=False) if not (before and before.is_error)
    ]
    step_ids = [event.id for event in steps]
    return [step_ids[step_ids.index(first_attempts[agent.indexes.index(fault.index)].id) - 1]]


async def resample_equally(log, code):
    """Yield the method's name, the id of the step that it names and its model calls, for each number of forks."""
    config, history, steps = load_config(None), log.history, list_steps(log.history)
    user_code, kind = load_fork_code(history, [code], None), get_kind(history.start.cast)
    points = [
        CutPoint(step.turn) if kind.runs_program and not get_tool_name(step) else cut_before_event(history, step)
        for step in steps
    ]
    plans = [plan_fork(log, ForkRequest(at=point, is_measured=True), config, user_code) for point in points]
    measure, observations = resolve_measure(cases.is_correct, kind, config), []
    async with open_runtime() as runtime:
        runner = BatchRunner(runtime, config, user_code)
        for fork_count in range(1, max(EQUAL_FORK_COUNTS) + 1):
            observations.append((len(steps), 0.0))  # keeping every step repeats the failure, at no cost
            for index, plan in enumerate(plans):
                sample = derive_sample_number(history, fork_count * len(steps) + index, seed=1)
                with suppress(BadInput):  # the program did not repeat the log
                    arm = await runner.evaluate(await runner.run_fork(plan, sample=sample), measure)
                    observations += [(index, arm.utility)] * (arm.utility is not None)
            step = steps[int(locate_fault(len(steps), observations).probabilities.argmax())]
            yield f"equal_{fork_count}", step.id, runner.model_calls


async def run_attribution(log, code):
    """Return the ids of the culprits, and other facts about the finding. A refusal counts as no answer."""
    try:
        finding = await aio.attribute(log.episode, on=cases.is_correct, allow=[code])
    except BadInput as error:
        return [], {"refusal": str(error)}
    return [culprit.event for culprit in finding.culprits], {
        "kinds": [culprit.kind for culprit in finding.culprits],
        "candidates": [candidate.event for candidate in finding.candidates],
        "forks": finding.replays,
        "failed_forks": finding.failed_replays,
        "needs_review": finding.needs_human_review,
        "note": finding.note,
    }


async def run_case(seed, methods, provider):
    case = cases.generate_case(seed)
    log, code = await record_failure(case)
    steps = {event.id: event for event in list_steps(log.history)}
    truth = [find_faulty_events(case, log, fault) for fault in case.faults]

    def print_result(method, event_ids, model_calls, **details):
        agents = {get_agent_name(steps[event_id]) for event_id in event_ids if event_id in steps}
        found_count = sum(not set(ids).isdisjoint(event_ids) for ids in truth)
        extra_count = len(set(event_ids).difference(*truth))
        result = {
            "seed": seed,
            "method": method,
            "fault_type": case.fault_type,
            "kind": case.kind,
            "shape": case.shape,
            "has_history": bool(case.earlier_orders),
            "step_count": len(steps),
            "calls": model_calls,
            "agent": agents == {fault.agent for fault in case.faults},
            "step": found_count == len(truth) and not extra_count,
            "any_step": found_count > 0,
            "wrong_cause": extra_count > 0,
            "no_answer": not event_ids,
            "faults": [fault.action for fault in case.faults],
            "truth": truth,
            "named": event_ids,
            **details,
        }
        print(json.dumps(result), flush=True)

    if "last" in methods:
        print_result("last", [*steps][-1:], 0)
    if "attribute" in methods:
        request_count = len(provider.requests)
        event_ids, details = await run_attribution(log, code)
        print_result("attribute", event_ids, len(provider.requests) - request_count, **details)
    if "equal" in methods:
        async for method, event_id, model_calls in resample_equally(log, code):
            print_result(method, [event_id], model_calls)
    for episode in await aio.ls():  # the next case is another program, whose store has only its own episodes
        await aio.delete(episode.episode, with_forks=True)


async def run_cases(seeds, methods):
    provider = MockProvider()
    provider.respond = cases.respond
    provider.delay_s = lambda _: 0.005 * (cases.active_cases[-1].shape == "branches")  # so that branches overlap
    os.environ |= provider.get_environment() | {"OPENAI_API_KEY": "none"}
    for seed in seeds:
        await run_case(seed, methods, provider)
        provider.requests.clear()


def print_report(paths):
    groups = defaultdict(list)
    for result in (json.loads(line) for path in paths for line in path.read_text().splitlines()):
        names = ["all", result["fault_type"], result["kind"], result["shape"]]
        if result["fault_type"] in ("response", "tool_transient"):
            names.append("one transient cause")
        if result["fault_type"] in ("prompt", "tool_persistent"):
            names.append(f"persistent, {'with' if result['has_history'] else 'no'} history")
        for name in names:
            groups[name, result["method"]].append(result)
    columns = ("agent", "step", "any_step", "wrong_cause", "no_answer")
    print(f"| cases | method | count | {' | '.join(columns)} | calls |\n{'|---' * (len(columns) + 4)}|")
    for (name, method), results in sorted(groups.items()):
        rates = " | ".join(f"{fmean(result[column] for result in results):.0%}" for column in columns)
        print(f"| {name} | {method} | {len(results)} | {rates} | {fmean(result['calls'] for result in results):.0f} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(dest="command", required=True)
    run = commands.add_parser("run")
    run.add_argument("split", choices=SEEDS)
    run.add_argument("--methods", nargs="+", choices=("attribute", "last", "equal"), default=["attribute"])
    run.add_argument("--slice", default=":", help="the cases to run, as START:STOP:STEP")
    commands.add_parser("report").add_argument("paths", nargs="+", type=Path)
    arguments = parser.parse_args()
    if arguments.command == "report":
        return print_report(arguments.paths)
    selection = slice(*(int(part) if part else None for part in arguments.slice.split(":")))
    with testing.temporary_home():
        return uvloop.run(run_cases(SEEDS[arguments.split][selection], arguments.methods))


if __name__ == "__main__":
    sys.exit(main())
