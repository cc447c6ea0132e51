"""The result of `compare`, `effect` or `ablate` as one self-contained HTML page."""

import os
import shlex
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from fabula.bus.display import pluralize, truncate_text
from fabula.bus.errors import BadInput
from fabula.engine.episode_diff import Diff, build_diff
from fabula.engine.files import check_output_paths, write_private_file
from fabula.engine.html_tables import count_common_prefix
from fabula.engine.logs import load_log
from fabula.lab.experiments import wording
from fabula.lab.experiments.plots import build_value_axis
from fabula.lab.experiments.results import Ablation, Comparison, Effect, TaskEffect
from fabula.lab.pages import render_page

MAX_DIFFS = 10
_VISIBLE_TASK_COUNT, _TASKS_PER_SECTION = 50, 250  # a browser does not lay out a closed section
_MAX_EXCERPT_LENGTH = 160
_MARKER, _MAX_MARKER_OFFSET = '<meta name="generator" content="Fabula experiment report">', 16_384


def check_report_path(path: str | Path | None) -> None:
    """Raise BadInput if a report cannot be written to `path`. It may replace an earlier report, but no other file."""
    if path is None:
        return
    if not isinstance(path, str | Path) or not str(path) or "\0" in str(path):
        raise BadInput(f"`html=`: expected the path of a file, not {path!r}")
    try:
        check_output_paths(path := Path(path), force=True)
        with suppress(FileNotFoundError):
            path.stat()  # unlike `exists`, it raises if the name is too long
        if not os.access(path if path.exists() and not path.is_file() else path.parent, os.W_OK):
            raise BadInput(f"`html=`: cannot write {path}: permission denied; give another path")
        if path.is_file() and path.stat().st_size:
            with path.open("rb") as file:
                if _MARKER.encode() not in file.read(_MAX_MARKER_OFFSET):
                    raise BadInput(f"`html=`: {path} exists, and is not an experiment's report; give another path")
    except OSError as error:
        raise BadInput(f"`html=`: cannot write {path}: {error.strerror}; give another path") from None


async def write_report(result: Comparison | Effect | Ablation, path: str | Path) -> None:
    """Write the report of `result` to `path`, with the diffs of the `MAX_DIFFS` worst regressions."""
    check_report_path(path)
    diffs = {}
    for task in [] if isinstance(result, Ablation) else result.regressions[:MAX_DIFFS]:
        with suppress(BadInput):  # a run that could not start has no episode
            episodes = [await load_log(task.baseline_episode), await load_log(task.candidate_episode)]
            diffs[task.candidate_episode] = build_diff(episodes, None, {})
    write_private_file(path, [render_report(result, diffs).encode(errors="replace")], force=True)


def render_report(result: Comparison | Effect | Ablation, diffs: Mapping[str, Diff]) -> str:
    """Return the page of `result`. The key of each of `diffs` is the `candidate_episode` of a regression."""
    return render_page(
        "experiments/report",
        title=f"{type(result).__name__} on {truncate_text(result.on, _MAX_EXCERPT_LENGTH)}",
        marker=_MARKER,
        summary=result._repr_html_(),
        facts=list(_iterate_facts(result)),
        wording=wording,
        **{"rows": result.rows} if isinstance(result, Ablation) else _build_task_context(result, diffs),
    )


def _iterate_facts(result: Comparison | Effect | Ablation) -> Iterator[tuple[str, str]]:
    limits = ", from {:g} to {:g}".format(*result.measure_range) if result.measure_range else ""
    yield "Measure", f"{result.on}{limits}; {'lower' if result.lower_is_better else 'higher'} is better"
    if isinstance(result, Ablation):
        yield "Full cast's mean", wording.format_value(result.full_cast_mean)
        costs = [row.cost_usd for row in result.rows]
        cost = wording.format_cost(None if None in costs else sum(filter(None, costs)))
        yield "Used", f"{pluralize(result.model_calls, 'model call')} in all; for the variants, {cost}"
    else:
        if isinstance(result, Comparison):
            yield from (("Baseline", result.baseline), ("Candidate", result.candidate))
        else:
            yield from (("Intervention", description) for description in result.interventions)
            yield "Cut", f"turn {result.at} of {result.episode}{', the first episode' * (result.task_count > 1)}"
        means = map(wording.format_value, (result.control_mean, result.treated_mean))
        yield "Means", ", ".join(f"{arm.lower()} {mean}" for arm, mean in zip(result.arm_names, means, strict=True))
        task_count = f"{len(result.tasks):,} of {pluralize(result.task_count, 'task')} ran."
        yield "Runs", f"{task_count} {wording.describe_stop(result, result.stopped) if result.pairs else ''}"
        yield "Used", wording.describe_usage(result.model_calls, result.calls_reused, result.cost_usd)
    yield "Experiment", result.experiment


def _build_task_context(result: Comparison | Effect, diffs: Mapping[str, Diff]) -> dict[str, Any]:
    sign = -1 if result.lower_is_better else 1
    ranks = {task.task: rank for rank, task in enumerate(result.regressions)}
    tasks = sorted(result.tasks, key=lambda task: (ranks.get(task.task, len(ranks)), sign * (task.effect or 0)))
    # Tasks from one template can share a long prefix, which would make their excerpts equal.
    texts = [task.task for task in tasks]
    prefix_length = count_common_prefix(min(texts), max(texts)) if len(texts) > 1 else 0
    excerpt_start = prefix_length - _MAX_EXCERPT_LENGTH // 4 if prefix_length > _MAX_EXCERPT_LENGTH // 2 else 0

    def excerpt_task(task: TaskEffect) -> str:
        text = " ".join(task.task[excerpt_start : excerpt_start + 4 * _MAX_EXCERPT_LENGTH].split())
        return f"{'…' * bool(excerpt_start)}{truncate_text(text, _MAX_EXCERPT_LENGTH)}"

    def get_direction(task: TaskEffect) -> wording.Verdict:
        change = sign * round(task.effect or 0, 12)
        return "better" if change > 0 else "worse" if change < 0 else "not shown"

    counts = Counter("failed" if task.effect is None else get_direction(task) for task in tasks)
    labels = {"worse": "worse", "not shown": "unchanged", "better": "better", "failed": "with no value"}
    means = (mean for task in tasks for mean in (task.baseline_mean, task.candidate_mean))
    return {
        "arms": result.arm_names,
        "tasks": tasks,
        "task_counts": ", ".join(f"{counts[key]:,} {label}" for key, label in labels.items() if counts[key]),
        "regressions": result.regressions,
        "shown_regressions": [(task, diffs.get(task.candidate_episode)) for task in result.regressions[:MAX_DIFFS]],
        "value_axis": build_value_axis(means, result.measure_range),
        "visible_task_count": _VISIBLE_TASK_COUNT,
        "tasks_per_section": _TASKS_PER_SECTION,
        "excerpt_task": excerpt_task,
        "format_diff_command": _format_diff_command,
        "get_direction": get_direction,
        "pluralize": pluralize,
    }


def _format_diff_command(task: TaskEffect) -> str:
    episodes = [task.baseline_episode, task.candidate_episode]
    return shlex.join(["fabula", "diff", *episodes]) if all(episodes) else ""
