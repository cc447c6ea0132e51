"""Runs `attribute` with `fix=True` on the first failures of a small tool-using agent, on a real model.

The agent in `returns_desk.py` runs its tasks in order until --failures of them have failed. The same model proposes the
fixes. Each step appends one JSON line to the file RESULTS, so that the same command resumes an interrupted run.

FABULA_HOME=fixes OPENAI_BASE_URL=http://127.0.0.1:11434/v1 OPENAI_API_KEY=none \\
    .venv/bin/python benchmarks/real_fixes.py fixes.jsonl
"""

import argparse
import json
import os
import time
from collections import Counter
from pathlib import Path

from returns_desk import TASKS, handle_request, has_correct_decision, is_correct

import fabula
from fabula.agents.models.choice import Endpoint
from fabula.engine.config import Config

TIMEOUT_S = 1_800


def read_rows(path, step):
    rows = map(json.loads, path.read_text().splitlines()) if path.exists() else ()
    return {row["task"]: row for row in rows if row["step"] == step}


def append_row(path, row):
    with path.open("a") as file:
        print(line := json.dumps(row, ensure_ascii=False), file=file)
    print(line, flush=True)
    return row


def record_task(task):
    started_at = time.perf_counter()
    report = fabula.show(fabula.record(handle_request, task, timeout_s=TIMEOUT_S).episode)
    if report.status != "completed":
        raise SystemExit(f"episode {report.episode} is {report.status}: {report.reason}")
    return {
        "step": "record",
        "task": task,
        "episode": report.episode,
        "tool_results": [call.result for call in report.tool_calls],
        "output": report.output,
        "passed": has_correct_decision(task, report.tool_calls, report.output),
        "seconds": round(time.perf_counter() - started_at),
    }


def record_failures(path, failure_count):
    """Return the rows of the first `failure_count` tasks that fail."""
    rows, failures = read_rows(path, "record"), []
    for task in TASKS:
        row = rows.get(task) or append_row(path, record_task(task))
        failures += [] if row["passed"] else [row]
        if len(failures) == failure_count:
            break
    return failures


def summarize_effect(result):
    names = ("samples", "control_mean", "treated_mean", "effect", "low", "high", "failures")
    return result and {name: getattr(result, name) for name in names}


def summarize_candidate(candidate):
    row = {name: getattr(candidate, name) for name in ("description", "scope", "status", "reason", "score")}
    row |= {"forks": len(candidate.forks), "confirmation": summarize_effect(candidate.confirmation)}
    if check := candidate.passing:
        row["passing"] = {"status": check.status, "episodes": check.episodes}
        row["passing"] |= {"pooled": summarize_effect(check.pooled), "follow_up": summarize_effect(check.follow_up)}
    return row


def fix_failure(failure, options):
    started_at = time.perf_counter()
    result = fabula.attribute(
        failure["episode"],
        on=is_correct,
        budget=options.budget,
        fix=True,
        fix_model="proposer",
        fix_candidates=options.candidates,
        fix_pairs=options.pairs,
        allow=[handle_request],
        config=Config(models={"proposer": Endpoint(f"openai/{options.model}", timeout_s=TIMEOUT_S)}),
    )
    return {
        "step": "fix",
        "task": failure["task"],
        "causes": [f"{culprit.kind} {culprit.event}" for culprit in result.culprits],
        **{name: getattr(result.fix, name) for name in ("status", "scope", "note", "diagnosis")},
        "candidates": [summarize_candidate(candidate) for candidate in result.fix.candidates],
        "model_calls": result.model_calls,
        "seconds": round(time.perf_counter() - started_at),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("results", metavar="RESULTS", type=Path)
    parser.add_argument("--model", default="smollm3-3b")
    parser.add_argument("--failures", type=int, default=5)
    parser.add_argument("--skip", type=int, default=0, help="the number of earlier failures to leave out")
    parser.add_argument("--budget", type=int, default=8, help="the forks of each attribution")
    parser.add_argument("--candidates", type=int, default=3)
    parser.add_argument("--pairs", type=int, default=8, help="of each confirmation")
    parser.add_argument("--record-only", action="store_true")
    options = parser.parse_args()
    os.environ["MODEL"] = options.model
    failures = record_failures(options.results, options.skip + options.failures)[options.skip :]
    rows = read_rows(options.results, "fix")
    if not options.record_only:
        fixes = [rows.get(row["task"]) or append_row(options.results, fix_failure(row, options)) for row in failures]
        print(json.dumps(Counter(" ".join(filter(None, (row["status"], row["scope"]))) for row in fixes)))


if __name__ == "__main__":
    main()
