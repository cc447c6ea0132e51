"""Builds the results of experiments from given values, without running an episode."""

from fabula.engine.forecast import Forecast
from fabula.lab.experiments.results import Ablation, AblationRow, Comparison, TaskEffect
from fabula.replay.effect import Arm, Pair

ESTIMATE = {
    "effect": 0.25,
    "low": 0.1,
    "high": 0.4,
    "significant": True,
    "detectable_effect": 0.2,
    "failure_bounds": None,
    "samples": 24,
    "failed_samples": 0,
    "failures": {},
    "fallbacks": {},
}
_EXPERIMENT = {"experiment": "e1", "on": "success", "forecast": Forecast(2, 8, 0.1, False), "stand_in": False}


def build_task(task, baseline, candidate, episodes=("aaaaaaaaaaaa", "bbbbbbbbbbbb")):
    has_failed = None in (baseline, candidate)
    return TaskEffect(
        task=task,
        effect=None if has_failed else candidate - baseline,
        baseline_mean=None if has_failed else baseline,
        candidate_mean=None if has_failed else candidate,
        samples=int(not has_failed),
        failed_samples=int(has_failed),
        baseline_episode=episodes[0],
        candidate_episode=episodes[1],
    )


def build_comparison(tasks, **fields):
    regressions = [task for task in tasks if task.effect is None or task.effect < 0]
    defaults = {
        "control_mean": 0.5,
        "treated_mean": 0.75,
        "stopped": "pairs",
        "pairs": [
            Pair(Arm(task.baseline_episode, task.baseline_mean), Arm(task.candidate_episode, task.candidate_mean))
            for task in tasks
        ],
        "regressions": sorted(regressions, key=lambda task: task.effect or 0),
        "task_count": len(tasks),
        "model_calls": 8,
        "calls_reused": 2,
        "cost_usd": 0.0123,
        "baseline": "bot:old",
        "candidate": "bot:new",
        "measure_range": (0, 1),
    }
    return Comparison(tasks=tasks, **ESTIMATE | _EXPERIMENT | defaults | fields)


def build_row(variant, **fields):
    costs = {"calls_per_episode": -3.0, "cost_usd_per_episode": -0.001, "model_calls": 40, "cost_usd": 0.02}
    return AblationRow(variant=variant, scenarios=12, episodes=["cccccccccccc"], **ESTIMATE | costs | fields)


def build_ablation(rows, **fields):
    return Ablation(rows=rows, full_cast_mean=0.5, episodes=[], model_calls=160, **_EXPERIMENT | fields)
