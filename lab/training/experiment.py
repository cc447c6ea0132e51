"""Trains methods on the same data, scorer, steps and tuning budget, and compares them on held-out issues."""

import time
from collections.abc import Callable, Sequence
from functools import cache, partial
from itertools import chain, count
from pathlib import Path
from typing import NamedTuple

import numpy as np
from msgspec import Struct
from msgspec.structs import asdict, replace

from fabula.agents.life.scorers import checkpoint
from fabula.agents.life.scorers.checkpoint import NETWORK, CheckpointMetadata, TrainedScorers, create_scorer
from fabula.agents.life.trained_policy import FILE_NAME
from fabula.bus.display import ShortRepr
from fabula.bus.errors import BadInput
from fabula.bus.log.requests import compute_key
from fabula.lab.life.scoring import METRICS, IssueResult, IssueScorer, Metrics, compute_metric_totals, compute_metrics
from fabula.lab.life.suite import randomize_bundle
from fabula.lab.statistics.bootstrap import compute_bootstrap_interval, resample_indexes
from fabula.lab.training.bundles import PLAIN, Bundle, build_bundle
from fabula.lab.training.methods import COMPARED_METHODS, METHODS, Hyperparameters, sample_hyperparameters
from fabula.lab.training.trainer import TrainingData, TrainingRun, train_policy
from fabula.scenarios.life.issue import Issue

UNTRAINED = "untrained"
type _ResultsBySeed = list[list[IssueResult]]


class ScorerLimits(NamedTuple):
    """A scorer's default step count, the size of one step, and its default learning rate."""

    steps: int
    batch_size: int
    plan_count: int
    max_changes: int | None
    learning_rate: float


_NETWORK_LIMITS, _LANGUAGE_MODEL_LIMITS = ScorerLimits(500, 16, 48, None, 0.005), ScorerLimits(60, 1, 5, 2, 0.0003)


class TrainingDesign(NamedTuple):
    """`corrections` are added to the issues' bundles. `start` is the checkpoint with the initial weights."""

    methods: Sequence[str]
    scorer: str
    training: Sequence[Issue]
    validation: Sequence[Issue]
    test: Sequence[Issue]
    steps: int | None
    trials: int
    seeds: int
    out: Path | None
    start: Path | None = None
    corrections: Sequence[Bundle] = ()


class MethodResult(Metrics, frozen=True):
    """Means over seeds, with intervals over issues and seeds. `folder` contains the first seed's policy."""

    knobs: Hyperparameters
    CRS_by_seed: list[float | None]
    folder: str | None


class Ratio(Struct, frozen=True):
    value: float
    low: float
    high: float


class TrainingResult(ShortRepr, Struct, frozen=True):
    """`failure_ratio` is ECPO's 1 - CRS divided by counterfactual DPO's, on the same issues."""

    methods: dict[str, MethodResult]
    failure_ratio: Ratio | None
    scorer: str
    bundles: int
    corrections: int
    test_issues: int
    steps: int
    trials: int
    seeds: int
    seconds: float


def compare_methods(design: TrainingDesign, on_progress: Callable[[int, int], None]) -> TrainingResult:
    start_time, limits = time.monotonic(), _NETWORK_LIMITS if design.scorer == NETWORK else _LANGUAGE_MODEL_LIMITS
    limits = limits._replace(steps=design.steps or limits.steps)
    tuning_runs = design.trials if design.trials > 1 else 0
    steps, total_steps = count(1), len(design.methods) * (tuning_runs + design.seeds) * limits.steps
    encoder = create_scorer(design.scorer)
    validation, test = list(map(IssueScorer, design.validation)), list(map(IssueScorer, design.test))

    @cache
    def build_data(changes: str, by_oracle: bool) -> TrainingData:
        return TrainingData.from_bundles(_build_bundles(design, limits, changes, by_oracle=by_oracle), encoder)

    def train(run: TrainingRun, hyperparameters: Hyperparameters) -> TrainedScorers:
        run = run._replace(metadata=replace(run.metadata, knobs=hyperparameters))
        data = build_data(run.method.changes, run.method.by_oracle)
        return train_policy(run, data, lambda: on_progress(next(steps), total_steps))

    def validate(run: TrainingRun, hyperparameters: Hyperparameters) -> float:
        metrics = compute_metrics(_score_policy(train(run._replace(path=None), hyperparameters), validation))
        return (metrics.CRS or 0) + (metrics.utility or 0)

    plans = {name: _plan_runs(design, name, limits) for name in design.methods}
    results, methods = dict[str, _ResultsBySeed](), dict[str, MethodResult]()
    for name, (stored, runs) in plans.items():
        candidates = sample_hyperparameters(METHODS[name], design.trials, limits.learning_rate)
        best = stored or (max(candidates, key=partial(validate, runs[0])) if tuning_runs else candidates[0])
        results[name] = [_score_policy(train(run, best), test) for run in runs]
        methods[name] = _summarize_method(results[name], best, runs[0].path)
    if design.scorer != NETWORK:
        methods[UNTRAINED] = _summarize_method([_score_policy(TrainedScorers(encoder), test)], {}, None)
    is_compared = results.keys() >= set(COMPARED_METHODS)
    ratio = _compute_failure_ratio(*(results[name] for name in COMPARED_METHODS)) if is_compared else None
    sizes = (len(design.training), len(design.corrections), len(test), limits.steps, design.trials, design.seeds)
    return TrainingResult(methods, ratio, design.scorer, *sizes, round(time.monotonic() - start_time, 1))


def _plan_runs(design: TrainingDesign, name: str, limits: ScorerLimits) -> tuple[Hyperparameters, list[TrainingRun]]:
    """Return the hyperparameters of the stored checkpoints, which are empty if there are none, and a run per seed."""
    corrections = [(decision.view, decision.actions) for bundle in design.corrections for decision in bundle]
    key = compute_key(name, design.scorer, design.training, limits, design.trials, str(design.start), corrections)
    metadata = CheckpointMetadata(design.scorer, name, key, limits.steps, {}, METHODS[name].reward == "reranks")
    runs = []
    for seed in range(design.seeds):
        path = design.out and design.out / name / (f"seed-{seed}" if seed else "") / FILE_NAME
        runs.append(TrainingRun(metadata, METHODS[name], seed, limits.batch_size, path, design.start))
    stored = [checkpoint.read_checkpoint(run.path)[0] for run in runs if run.path and run.path.exists()]
    if any(previous.run != key for previous in stored):
        raise BadInput(f"{design.out} holds {name} from other data or settings; give another `out=`, or remove it")
    return stored[0].knobs if stored else {}, runs


def _build_bundles(design: TrainingDesign, limits: ScorerLimits, changes: str, *, by_oracle: bool) -> list[Bundle]:
    bundles = []
    for issue in map(randomize_bundle, design.training) if changes == "random" else design.training:
        bundle = build_bundle(issue, limits.plan_count, by_oracle=by_oracle, max_changes=limits.max_changes)
        bundles.append([decision for decision in bundle if changes != "none" or decision.kind == PLAIN])
    return [*bundles, *design.corrections]


def _score_policy(policy: TrainedScorers, scorers: Sequence[IssueScorer]) -> list[IssueResult]:
    return [scorer.score_policy(policy.decide) for scorer in scorers]


def _resample_means(by_seed: _ResultsBySeed) -> np.ndarray:
    """Resample the issues, then the seeds."""
    draws = np.array([compute_metric_totals(results).resample_means() for results in by_seed])
    seed_indexes = resample_indexes(len(by_seed), (len(by_seed), draws.shape[1]), seed=1)
    return np.asarray(draws[seed_indexes, np.arange(draws.shape[1])].mean(axis=0))


def _summarize_method(by_seed: _ResultsBySeed, hyperparameters: Hyperparameters, path: Path | None) -> MethodResult:
    pooled, draws = compute_metrics(list(chain(*by_seed))), _resample_means(by_seed)
    intervals = {name: compute_bootstrap_interval(draws[:, METRICS.index(name)]) for name in pooled.intervals}
    fields, crs = asdict(replace(pooled, intervals=intervals)), [compute_metrics(results).CRS for results in by_seed]
    return MethodResult(**fields, knobs=hyperparameters, CRS_by_seed=crs, folder=str(path.parent) if path else None)


def _compute_failure_ratio(method: _ResultsBySeed, baseline: _ResultsBySeed) -> Ratio | None:
    numerators, denominators = (1 - _resample_means(side)[:, METRICS.index("CRS")] for side in (method, baseline))
    if not denominators.all():
        return None
    rate, baseline_rate = (1 - (compute_metrics(list(chain(*side))).CRS or 0) for side in (method, baseline))
    return Ratio(round(rate / baseline_rate, 3), *compute_bootstrap_interval(numerators / denominators))
