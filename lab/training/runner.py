"""Trains life policies, and exports their training data."""

import asyncio
import threading
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from fabula.agents.life.outcomes import build_critic_record, get_latest_finding
from fabula.agents.validation import check_counts, ensure_list, reraise_as_bad_input, validate_names
from fabula.bus.errors import BadInput, FabulaError
from fabula.engine import defaults
from fabula.engine.files import check_output_paths, write_private_file
from fabula.engine.logs import LogSource, load_log
from fabula.scenarios.life.issue import Issue
lazy from fabula.agents.life.trained_policy import FILE_NAME, find_checkpoint, require_train_extra
lazy from fabula.lab.life import suite
lazy from fabula.lab.training.bundles import Bundle, build_corrections
lazy from fabula.lab.training.experiment import TrainingDesign, TrainingResult, compare_methods
lazy from fabula.lab.training.export import encode_preference_pairs
lazy from fabula.lab.training.methods import COMPARED_METHODS, METHOD_GROUPS, METHODS
lazy from fabula.scenarios.life.loading import TRAINING_DOMAINS, load_domain

MAX_STEPS, MAX_RUNS, MAX_BUNDLES, MAX_TEST_ISSUES = 1_000_000, 100, 10_000, 500


async def life_train(
    methods: Iterable[str] = (),
    *,
    scorer: str = defaults.TRAINING_SCORER,
    out: str | Path | None = None,
    train_on: Iterable[str | Path] = (),
    test_on: Iterable[str | Path] = (),
    bundles: int | None = None,
    test_issues: int = defaults.TRAINING_TEST_ISSUES,
    steps: int | None = None,
    trials: int | None = None,
    seeds: int | None = None,
    start_from: str | Path | None = None,
    episodes: Iterable[LogSource] = (),
    on_progress: Callable[[int, int], None] | None = None,
) -> TrainingResult:
    """Train each of `methods` on `bundles` issues of the domains `train_on`, and compare them on the test split.

    `methods` default to ECPO and counterfactual DPO; `main` and `ablations` name groups. `scorer` is `network`, or
    `local/` followed by a Hugging Face model. Each method is tuned in `trials` runs on the validation split, trained
    for `steps` steps with each of `seeds` seeds, and tested on `test_issues` issues of each domain in `test_on`.

    Checkpoints are written to `out`, from which another run resumes. `start_from` gives the initial weights. Attributed
    `episodes` add targeted examples. `on_progress` receives the completed and total counts of steps.

    Return each method's metrics. Raise BadInput if an argument is invalid, and FabulaError if the loss is not finite.
    """
    names = validate_names(methods or COMPARED_METHODS, [*METHODS, *METHOD_GROUPS], "method", "`methods=`")
    check_counts(MAX_STEPS, steps=steps)
    check_counts(MAX_RUNS, trials=trials, seeds=seeds)
    check_counts(MAX_BUNDLES, bundles=bundles)
    check_counts(MAX_TEST_ISSUES, test_issues=test_issues)
    require_train_extra()
    default_count, domains = 3 if scorer == "network" else 1, ensure_list(train_on)
    design = TrainingDesign(
        methods=list(dict.fromkeys(method for name in names for method in METHOD_GROUPS.get(name, [name]))),
        scorer=scorer,
        training=await asyncio.to_thread(_load_issues, domains, "train", total=bundles),
        validation=await asyncio.to_thread(_load_issues, domains, "validation"),
        test=await asyncio.to_thread(_load_issues, ensure_list(test_on) or domains, "test", size=test_issues),
        steps=steps,
        trials=trials or default_count,
        seeds=seeds or default_count,
        out=Path(out) if out else None,
        start=Path(find_checkpoint(start_from).folder, FILE_NAME) if start_from else None,
        corrections=[bundle for episode in ensure_list(episodes) for bundle in await _load_corrections(episode)],
    )
    cancelled = threading.Event()

    def on_step(completed: int, total: int) -> None:
        if cancelled.is_set():
            raise FabulaError("training was cancelled")
        if on_progress:
            on_progress(completed, total)

    try:
        return await asyncio.to_thread(compare_methods, design, on_step)
    finally:
        cancelled.set()


async def life_export(
    out: str | Path, *, domains: Iterable[str | Path] = (), bundles: int | None = None, force: bool = False
) -> int:
    """Write `bundles` training issues of `domains` to `out` as JSON Lines of preference pairs; return their count.

    Raise BadInput if an argument is invalid, or if `out` exists and `force` is not set.
    """
    check_counts(MAX_BUNDLES, bundles=bundles)
    check_output_paths(out, force=force)
    issues = await asyncio.to_thread(_load_issues, ensure_list(domains), "train", total=bundles)
    return await asyncio.to_thread(write_private_file, out, encode_preference_pairs(issues), force=force)


def _load_issues(
    domains: Sequence[str | Path], split: str, *, size: int | None = None, total: int | None = None
) -> list[Issue]:
    """Interleave `size` issues per domain, or `total` in all. More are generated if the benchmark has too few."""
    with reraise_as_bad_input():
        loaded = list(map(load_domain, dict.fromkeys(domains or TRAINING_DOMAINS)))
        count = -(-total // len(loaded)) if total else size
        by_domain = [suite.suite([domain], 0, split, count) for domain in loaded]  # type: ignore[arg-type]
    return [issue for row in zip(*by_domain, strict=True) for issue in row][:total]


async def _load_corrections(episode: LogSource) -> list[Bundle]:
    log, _ = await load_log(episode)
    if not (finding := get_latest_finding(log.history)) or not finding.shapley:
        raise BadInput(f"episode {log.episode} has no finding by replay; run `fabula attribute` on it")
    if finding.needs_human_review:
        return []
    return build_corrections(build_critic_record(log.history), finding.causes, finding.shapley)
