"""The credit benchmark: compares the Critic, which uses real forks, with baselines that use none."""

import asyncio
import tempfile
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from contextlib import asynccontextmanager
from itertools import count
from pathlib import Path
from statistics import fmean

import msgspec

from fabula.agents.kind import CUSTOM, LIFE, StartRequest
from fabula.agents.life.kind import build_life_start
from fabula.agents.life.messages import IssueGiven
from fabula.agents.life.outcomes import build_critic_record
from fabula.agents.life.settings import NO_CHANGE
from fabula.agents.models.choice import OFFLINE
from fabula.agents.registry import get_codec, get_kind
from fabula.agents.validation import check_counts
from fabula.bus.concurrency import gather_bounded
from fabula.bus.storage import deletion
from fabula.bus.storage.export_file import ExportedLog
from fabula.engine import defaults
from fabula.engine.batch_runner import BatchRunner, OnProgress
from fabula.engine.config import Config, ConfigSource, load_config
from fabula.engine.role_resolver import RoleResolver
from fabula.engine.runtime import Runtime, open_runtime
from fabula.lab.experiments.attribution_runner import Attribution, AttributionRunner
from fabula.lab.life.policy_evaluator import PolicyEvaluator
from fabula.policies.credit.finding import Finding
lazy from fabula.lab.life import credit_baselines, credit_report, simulated_replays
lazy from fabula.lab.life.credit_baselines import CreditPrediction
lazy from fabula.lab.life.credit_report import CreditResult, compute_credit_metrics
lazy from fabula.lab.life.credit_updates import UpdateEffects, UpdateEvaluator
lazy from fabula.lab.life.explainer import Explainer, build_failure_message
lazy from fabula.lab.life.simulated_replays import CRITIC_TRAINING_DOMAINS, TRAINING_SIZE, CreditExample
lazy from fabula.lab.life.trajectories import TEST_SEED, Trajectory, generate_trajectories
lazy from fabula.policies.life.critic_model import CriticModel, predict_finding

MIN_TRAJECTORIES, MAX_TRAJECTORIES = 20, 20_000
_UNSEEN_DOMAINS = ("health", "renovation")
_GATED_METHODS = ("dfca", "dfca_matched_simulator", "dfca_no_replay")
_TRAINING_RATIO, _MIN_TRAINING_SIZE = 3, 300
_CONCURRENCY = 16
type _Case = tuple[CreditExample, list[Attribution]]


async def life_credit(
    trajectories: int = defaults.CREDIT_TRAJECTORIES,
    *,
    model: str | None = None,
    config: ConfigSource = None,
    on_progress: OnProgress | None = None,
) -> CreditResult:
    """Attribute `trajectories` synthetic failures with known causes, then apply and test each method's updates.

    Learned methods train on three times as many other failures, and are also tested on half as many from unseen
    domains. Forks are stored in a temporary Redis. A `model`, given here or in `config`, adds the `llm_explanation`
    baseline. `on_progress` receives the completed and total counts of steps.

    Return each method's metrics. Raise BadInput if `trajectories` is not from 20 to 20,000.
    """
    check_counts(MAX_TRAJECTORIES, minimum=MIN_TRAJECTORIES, trajectories=trajectories)
    resolver, steps = RoleResolver(load_config(config), model), count(1)

    def advance_progress() -> None:
        if on_progress:
            on_progress(next(steps), trajectories * 5 // 2)

    training_size = min(max(_TRAINING_RATIO * trajectories, _MIN_TRAINING_SIZE), TRAINING_SIZE)
    training = await asyncio.to_thread(simulated_replays.generate_training_examples, training_size)
    critic = await asyncio.to_thread(simulated_replays.train_critic, training)
    baselines = await asyncio.to_thread(credit_baselines.fit_baselines, training)

    async def attribute_failures(domains: Sequence[str], size: int, *extra_seeds: int) -> list[_Case]:
        failures = await asyncio.to_thread(generate_trajectories, domains, size, TEST_SEED)
        jobs = (_attribute_failure(runtime, failure, critic, extra_seeds, advance_progress) for failure in failures)
        return await gather_bounded(jobs, _CONCURRENCY)

    async with _open_temporary_runtime() as runtime:
        cases = await attribute_failures(CRITIC_TRAINING_DOMAINS, trajectories, 0)  # seed 0 is the matched simulator
        unseen_cases = await attribute_failures(_UNSEEN_DOMAINS, trajectories // 2)

    def predict_all(cases: Sequence[_Case]) -> dict[str, list[CreditPrediction]]:
        examples, attributions = zip(*cases, strict=True)
        findings = dict[str, Iterable[Finding]](zip(_GATED_METHODS, zip(*attributions, strict=True), strict=False))
        features = (example.record.extract_features() for example in examples)
        findings["dfca_no_replay"] = (predict_finding(row, None, critic) for row in features)
        by_critic = {name: list(map(_convert_finding, findings[name])) for name in findings}
        return by_critic | {name: method(examples) for name, method in baselines.items()}

    examples, unseen_examples = [example for example, _ in cases], [example for example, _ in unseen_cases]
    predictions = await asyncio.to_thread(predict_all, cases)
    explainer, calls = resolver.resolve_model("judge", resolver.default_model).id, 0
    if explainer != OFFLINE:
        predictions["llm_explanation"], calls = await _run_explainer(resolver, examples)
    predictions |= {"dfca_no_gate": predictions["dfca"], "upper_bound": credit_baselines.predict_ground_truth(examples)}
    effects: dict[str, list[UpdateEffects]] = {name: [] for name in predictions}

    def evaluate_updates(index: int) -> None:
        evaluator = UpdateEvaluator(examples[index])
        for name, rows in predictions.items():
            causes = () if rows[index].needs_human_review else rows[index].causes
            effects[name].append(evaluator.evaluate_updates(causes, gated=name in _GATED_METHODS))

    for index in range(len(examples)):
        await asyncio.to_thread(evaluate_updates, index)
        advance_progress()
    unseen = await asyncio.to_thread(predict_all, unseen_cases)
    return await asyncio.to_thread(
        lambda: CreditResult(
            trajectories=trajectories,
            unseen_trajectories=len(unseen_cases),
            trained_on=len(training),
            methods={name: compute_credit_metrics(examples, rows, effects[name]) for name, rows in predictions.items()},
            unseen_domains={name: compute_credit_metrics(unseen_examples, rows) for name, rows in unseen.items()},
            replays=fmean(attributions[0].replays for _, attributions in cases),
            review_share=fmean(attributions[0].needs_human_review for _, attributions in cases),
            confusion=credit_report.compute_confusion_matrix(examples, predictions["dfca"]),
            reliability=credit_report.compute_reliability_bins(examples, predictions["dfca"]),
            left_out={"llm_explanation": "it needs a model; give `model=`"} if explainer == OFFLINE else {},
            model=None if explainer == OFFLINE else explainer,
            model_calls=calls,
        )
    )


@asynccontextmanager
async def _open_temporary_runtime() -> AsyncIterator[Runtime]:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home:  # deleting it stops its server
        runtime = Runtime("", Path(home))
        try:
            await runtime.connect()
            yield runtime
        finally:
            await runtime.close()


async def _attribute_failure(
    runtime: Runtime, failure: Trajectory, critic: CriticModel, extra_seeds: Sequence[int], on_done: Callable[[], None]
) -> _Case:
    """Run `failure` as an episode, and attribute it with its own mismatch seed and then each of `extra_seeds`."""
    config, attributions = Config(), []
    start = build_life_start(RoleResolver(config, OFFLINE), {}, failure.seed, habits=failure.habits, change=NO_CHANGE)
    result = (await BatchRunner(runtime, config, {}).run_episode(start, [IssueGiven(*failure.scenario)])).result
    log = await ExportedLog.load(runtime.store, result.episode, get_codec(LIFE))
    for seed in (failure.mismatch_seed, *extra_seeds):
        runner = AttributionRunner(runtime, log, config, {}, mismatch_seed=seed)
        attributions.append(await runner.run_case(*runner.build_life_case(defaults.ATTRIBUTION_BUDGET), critic))
    await deletion.delete_episode(runtime.store, log.episode, with_forks=True)
    on_done()
    return CreditExample(failure, build_critic_record(log.history)), attributions


def _convert_finding(finding: Finding) -> CreditPrediction:
    ranking = finding.shapley or finding.chances
    return CreditPrediction(
        finding.causes, finding.responsibility, finding.chances, ranking, needs_human_review=finding.needs_human_review
    )


async def _run_explainer(resolver: RoleResolver, examples: list[CreditExample]) -> tuple[list[CreditPrediction], int]:
    messages = [build_failure_message(example.record) for example in examples]
    start, _ = get_kind(CUSTOM).build_start(resolver, StartRequest(messages[:1], use={"judge": Explainer}))
    async with open_runtime() as runtime:
        evaluator = PolicyEvaluator(runtime, resolver.config, resolver.user_code, None)
        jobs = (evaluator.run_episode(start, [message]) for message in messages)
        runs = await gather_bounded(jobs, _CONCURRENCY)
    bodies = (next((event.body for event in run.events if event.type == "explained"), None) for run in runs)
    causes = (() if body is None else msgspec.to_builtins(body)["causes"] for body in bodies)
    return [CreditPrediction.from_causes(*names) for names in causes], evaluator.runner.model_calls
