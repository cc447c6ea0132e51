"""Runs the pairs of `compare` and `effect`, with planned looks at the data, and summarizes them."""

import math
import random
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from functools import partial
from statistics import fmean
from typing import Any, NamedTuple

from msgspec.structs import asdict

from fabula.agents.measures import Measure
from fabula.agents.models.choice import OFFLINE
from fabula.engine.batch_runner import BatchRunner
from fabula.engine.forecast import Forecast
from fabula.lab.experiments.results import Estimate, StopReason, TaskEffect
from fabula.lab.experiments.scheduling import JobScheduler, OnForecast
from fabula.lab.statistics.paired import estimate_difference
from fabula.lab.statistics.sequential import compute_nominal_alpha, plan_looks
from fabula.replay.effect import ALPHA, Pair, Scale, count_failures, count_fallbacks, count_program_errors

MAX_PAIRS = 10_000
_MIN_LOOK_INTERVAL = 8


class PairedTask(NamedTuple):
    """`run_pair` takes the index of the repeat."""

    label: str
    run_pair: Callable[[int], Awaitable[Pair]]


class SamplingPlan(NamedTuple):
    """Each of `tasks` has `repeats` pairs. `forecast` covers them all, whatever the budget."""

    tasks: Sequence[PairedTask]
    repeats: int
    forecast: Forecast
    has_pilot: bool = False
    arm_names: tuple[str, str] = ("control", "treated")


def shuffle_indexes(count: int, seed: int) -> list[int]:
    """Tasks run in a random order, so that those that ran before an early stop are a random sample."""
    return random.Random(seed).sample(range(count), count)


async def run_pairs(
    runner: BatchRunner,
    plan: SamplingPlan,
    measure: Measure,
    *,
    concurrency: int,
    stop_early: bool,
    seed: int,
    dry_run: bool,
    on_forecast: OnForecast | None,
    on_estimate: Callable[[Estimate], None] | None = None,
) -> dict[str, Any]:
    """Run `plan`, and return the fields of a `PairedExperiment`. `on_estimate` receives the estimate at each look.

    A look waits for all its pairs, so that fast runs do not outweigh slow ones.
    """

    async def run_pair(task_index: int, repeat: int) -> tuple[int, Pair]:
        return task_index, await plan.tasks[task_index].run_pair(repeat)

    order, repeats = shuffle_indexes(len(plan.tasks), seed), range(plan.repeats)
    if stop_early:  # a look takes whole tasks
        jobs = [partial(run_pair, index, repeat) for index in order for repeat in repeats]
    else:
        jobs = [partial(run_pair, index, repeat) for repeat in repeats for index in order]
    scheduler = JobScheduler[tuple[int, Pair]](
        runner,
        lambda result: (result[1].control, result[1].treated),
        plan.forecast,
        job_count=len(jobs),
        concurrency=concurrency,
        has_pilot=plan.has_pilot,
        on_forecast=on_forecast,
    )
    unit_size = plan.repeats if len(plan.tasks) > 1 else 1
    unit_count, look_interval = len(jobs) // unit_size, max(_MIN_LOOK_INTERVAL, math.ceil(concurrency / unit_size))
    planned_looks = plan_looks(unit_count, look_interval) if stop_early or on_estimate else (unit_count,)
    estimate, looks = summarize_pairs(plan, [], measure.scale, ALPHA, "pairs"), list[int]()
    for look in () if dry_run else planned_looks:
        await scheduler.run_jobs(jobs[len(scheduler.results) : look * unit_size])
        stopped = scheduler.stop_reason or ("pairs" if look == unit_count else "clear")
        if (count := math.ceil(len(scheduler.results) / unit_size)) not in looks:
            looks.append(count)
        is_spending = stop_early and count
        alpha = compute_nominal_alpha(looks, unit_count, is_final=stopped != "clear") if is_spending else ALPHA
        estimate = summarize_pairs(plan, scheduler.results, measure.scale, alpha, stopped)
        if on_estimate:
            on_estimate(estimate)
        if stopped != "clear" or (stop_early and estimate.significant):
            break
    usages = runner.usages
    return asdict(estimate) | {
        "experiment": runner.experiment,
        "on": measure.name,
        "lower_is_better": measure.scale.lower_is_better,
        "measure_range": measure.scale.limits,
        "task_count": len(plan.tasks),
        "forecast": scheduler.forecast,
        "model_calls": runner.model_calls,
        "calls_reused": sum(usage.reused_calls for usage in usages),
        "cost_usd": None if any(usage.unpriced_calls for usage in usages) else sum(usage.cost_usd for usage in usages),
        "user_stand_in": runner.has_substitute_user,
    }


def has_stand_in(model_ids: Iterable[str], measure: Measure) -> bool:
    return OFFLINE in (*model_ids, measure.model_id)


def summarize_pairs(
    plan: SamplingPlan, results: Sequence[tuple[int, Pair]], scale: Scale, alpha: float, stopped: StopReason
) -> Estimate:
    """`results` has each pair with the index of its task. The interval is over tasks, or over the only task's pairs."""
    pairs, pairs_by_task = [pair for _, pair in results], defaultdict[int, list[Pair]](list)
    for index, pair in results:
        pairs_by_task[index].append(pair)
    clusters = list(pairs_by_task.values()) if len(plan.tasks) > 1 else [[pair] for pair in pairs]
    difference = estimate_difference([[pair.utilities for pair in cluster] for cluster in clusters], scale, alpha)
    arms = [item for pair in pairs for item in zip(plan.arm_names, (pair.control, pair.treated), strict=True)]
    sign = -1 if scale.lower_is_better else 1
    tasks = {index: _summarize_task(plan.tasks[index].label, items, sign) for index, items in pairs_by_task.items()}
    samples = sum(task.samples for task in tasks.values())
    return Estimate(
        **difference._asdict(),
        samples=samples,
        failed_samples=len(pairs) - samples,
        failures=count_failures(arms),
        fallbacks=count_fallbacks(arms),
        program_errors=count_program_errors(arms),
        stopped=stopped,
        pairs=pairs,
        tasks=[tasks[index] for index in sorted(tasks)],
        regressions=_list_regressions(tasks, pairs_by_task, sign),
    )


def _compute_gain(pair: Pair, sign: int) -> float:
    """Return how much better the treated run is. It is the worst if only that run failed."""
    control, treated = pair.utilities
    return math.inf if control is None else -math.inf if treated is None else sign * (treated - control)


def _summarize_task(label: str, pairs: Sequence[Pair], sign: int) -> TaskEffect:
    values = [(a, b) for a, b in (pair.utilities for pair in pairs) if a is not None and b is not None]
    worst = min(pairs, key=lambda pair: _compute_gain(pair, sign))
    return TaskEffect(
        task=label,
        effect=round(fmean(treated - control for control, treated in values), 12) if values else None,
        baseline_mean=fmean(control for control, _ in values) if values else None,
        candidate_mean=fmean(treated for _, treated in values) if values else None,
        samples=len(values),
        failed_samples=len(pairs) - len(values),
        baseline_episode=worst.control.episode,
        candidate_episode=worst.treated.episode,
    )


def _list_regressions(
    tasks: Mapping[int, TaskEffect], pairs_by_task: Mapping[int, Sequence[Pair]], sign: int
) -> list[TaskEffect]:
    def has_more_failures(pairs: Sequence[Pair]) -> bool:
        return sum(pair.treated.has_failed - pair.control.has_failed for pair in pairs) > 0

    gains = {index: sign * (task.effect or 0) for index, task in tasks.items()}
    indexes = (index for index in sorted(tasks) if gains[index] < 0 or has_more_failures(pairs_by_task[index]))
    return [tasks[index] for index in sorted(indexes, key=lambda index: min(gains[index], 0))]
