"""LifeIssueBench: scores policies in counterfactual worlds, and reads human preference labels."""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Literal, get_args

from msgspec.structs import replace

from fabula.agents.cast import Resources, build_cast
from fabula.agents.kind import LIFE
from fabula.agents.life.issues import resolve_issue
from fabula.agents.life.kind import build_life_start
from fabula.agents.life.settings import NO_CHANGE
from fabula.agents.models.choice import OFFLINE
from fabula.agents.registry import get_kind
from fabula.agents.roles import OFF, get_model
from fabula.agents.tools.policy import ToolKinds, parse_declarations
from fabula.agents.user_code import UserCode, get_code_name
from fabula.agents.validation import MAX_CONCURRENCY, check_counts, ensure_list, reraise_as_bad_input, validate_name
from fabula.bus.concurrency import gather_bounded
from fabula.bus.errors import BadInput
from fabula.bus.log.events import Start
from fabula.bus.runtime.supervisor import describe_exception
from fabula.engine import defaults
from fabula.engine.batch_runner import OnProgress
from fabula.engine.config import ConfigSource, load_config
from fabula.engine.files import check_new_sheet_path, write_private_file
from fabula.engine.forecast import CallEstimate, Forecast, forecast_from_estimates
from fabula.engine.role_resolver import RoleResolver
from fabula.engine.runtime import open_runtime
from fabula.engine.sample_checks import build_sample_policies
from fabula.lab.life.policy_evaluator import PolicyEvaluator
from fabula.policies.life.verdicts import Standard
from fabula.scenarios import documents
from fabula.scenarios.life.issue import Issue
lazy from fabula.agents.life.planning import BASELINE_POLICIES, Policy
lazy from fabula.agents.life.roles import PROMPTED_POLICIES
lazy from fabula.lab.life import bench_report, labels
lazy from fabula.lab.life.bench_report import BenchmarkResult
lazy from fabula.lab.life.label_findings import LabelResults, read_label_results
lazy from fabula.lab.life.scoring import IssueResult, IssueScorer
lazy from fabula.lab.life.suite import Split, suite
lazy from fabula.policies.life.view import Decide
lazy from fabula.scenarios.life import loading

UPPER_BOUND = "upper_bound"
MAX_ISSUES_PER_DOMAIN = 2_000
_RULE_BASED_ROLES = ("architect", "narrator", "user", "memory", "pacing", "oracle")
_FIXED_ROLES = dict.fromkeys(_RULE_BASED_ROLES, "rules") | {"judge": OFF, "artifact": OFF}
_INPUT_TOKENS, _OUTPUT_TOKENS, _TOOL_ROUNDS, _QUESTIONS_PER_ISSUE = 1_500, 100, 4, 2


async def life_bench(
    policies: Iterable[str | UserCode] = (),
    *,
    model: str | None = None,
    domains: Iterable[str | Path] = (),
    files: Iterable[str | Path | Issue] = (),
    issues: int | None = None,
    split: Literal["all", "train", "validation", "test"] = "all",
    seed: int = 0,
    standard: str | Path | None = None,
    export_labels: str | Path | None = None,
    label_share: float = defaults.LABEL_SHARE,
    at_once: int = defaults.LIFE_BENCH_CONCURRENCY,
    max_calls: int | None = None,
    tools: ToolKinds | None = None,
    allow_side_effects: Iterable[str] = (),
    config: ConfigSource = None,
    on_forecast: Callable[[Forecast], None] | None = None,
    on_progress: OnProgress | None = None,
) -> BenchmarkResult:
    """Score `policies` on the first `issues` of each of `domains` in `split`, or on the issues in `files`.

    A policy is a built-in name, a model, `trained/DIRECTORY`, a `Policy` or an AgentChat agent. The default is every
    baseline that can run with `model` and `config`. The upper bound always runs. `seed` selects the issues, and
    `standard` is a file from `life_labels`. `export_labels` is a new CSV that receives plan pairs for human labelling,
    from `label_share` of the worlds. Every episode is a sample, so `tools` and `allow_side_effects` apply as in `fork`.

    `at_once` limits concurrent issues, and `max_calls` limits model calls. For policies that run as episodes,
    `on_forecast` is called before any call, and `on_progress` receives the completed and total counts of issues.

    Return each policy's metrics. Raise BadInput if an argument is invalid or a policy function raises, and FabulaError
    if an episode is interrupted; another run resumes it.
    """
    check_counts(MAX_CONCURRENCY, at_once=at_once)
    check_counts(max_calls=max_calls)
    if not 0 < label_share <= 1:
        raise BadInput(f"`label_share=` is {label_share}; give a share above 0 and up to 1")
    for path in (Path(export_labels), labels.get_key_path(Path(export_labels))) if export_labels else ():
        check_new_sheet_path(path)
    settings = load_config(config)
    resolver = RoleResolver(settings, model)
    starts, left_out = _build_starts(resolver, ensure_list(policies), seed)
    with reraise_as_bad_input():
        pass_standard = documents.load_document(Path(standard), Standard) if standard else Standard()
    issue_list = await asyncio.to_thread(_load_issues, ensure_list(domains), ensure_list(files), issues, split, seed)
    scorers = [IssueScorer(issue, pass_standard) for issue in issue_list]
    functions = {name: _get_decide_function(start, resolver) for name, start in starts.items()}
    declared = parse_declarations(tools, allow_side_effects)
    tool_policies, checked_tools = await build_sample_policies(list(starts.values()), resolver.user_code, declared)
    starts = {name: replace(starts[name], tools=policy) for name, policy in zip(starts, tool_policies, strict=True)}
    results = await _score_functions(functions, scorers)
    actor_starts = {name: start for name, start in starts.items() if name not in results}
    judge, calls, completed = get_kind(LIFE).resolve_role(resolver, "judge", None), 0, 0
    if actor_starts or (export_labels and judge.settings):
        async with open_runtime() as runtime:
            evaluator = PolicyEvaluator(runtime, settings, resolver.user_code, max_calls)
            evaluator.runner.watched_tools = checked_tools
            await evaluator.runner.launcher.check_casts(list(actor_starts.values()))
            if on_forecast:
                on_forecast(_compute_forecast(resolver, actor_starts.values(), scorers, max_calls))

            async def run_issue(name: str, scorer: IssueScorer) -> IssueResult:
                nonlocal completed
                views = await evaluator.run_issue(starts[name], scorer.issue)
                result = await asyncio.to_thread(scorer.score_views, views)
                if on_progress:
                    on_progress(completed := completed + 1, len(actor_starts) * len(scorers))
                return result

            for name in actor_starts:
                results[name] = await gather_bounded((run_issue(name, scorer) for scorer in scorers), at_once)
            calls = evaluator.runner.model_calls
    results = {name: results[name] for name in (*starts, UPPER_BOUND)}
    if export_labels:
        pairs = await asyncio.to_thread(labels.sample_pairs, scorers, results, label_share, seed)
        if judge.settings:
            async with open_runtime() as runtime:
                evaluator = PolicyEvaluator(runtime, settings, {}, max_calls and max(max_calls - calls, 1))
                jobs = (evaluator.rate_plan(judge, pair.view, side.plan) for pair in pairs for side in pair.key.sides)
                pairs = labels.apply_ratings(pairs, await gather_bounded(jobs, at_once))
                calls += evaluator.runner.model_calls
        judge_name = choice.id if (choice := get_model(judge)) else judge.actor
        write_private_file(labels.get_key_path(Path(export_labels)), [labels.encode_sheet_key(pairs, judge_name)])
        write_private_file(export_labels, [labels.format_label_sheet(pairs).encode("utf-8-sig")])
    models = {name: choice.id for name, start in starts.items() if (choice := get_model(start.roles["planning"]))}
    return await asyncio.to_thread(bench_report.build_benchmark_result, scorers, results, left_out, models, calls)


async def life_labels(path: str | Path) -> LabelResults:
    """Return each policy's HPWR, a fitted standard and each oracle's accuracy, from the labelled sheet `path`.

    Raise BadInput if the sheet has no valid labels, or the key file that `life_bench` wrote beside it is missing.
    """
    with reraise_as_bad_input():
        return await asyncio.to_thread(read_label_results, Path(path))


def _build_starts(
    resolver: RoleResolver, policies: Sequence[str | UserCode], seed: int
) -> tuple[dict[str, Start], dict[str, str]]:
    left_out: dict[str, str] = {}
    if not policies:
        model = resolver.resolve_model("planning", resolver.default_model).id
        if model == OFFLINE:
            left_out = dict.fromkeys(PROMPTED_POLICIES, "it needs a model; give `model=`")
        elif model.startswith("local/"):
            left_out = {"react": "a local model cannot call tools; serve it with Ollama or vLLM"}
        policies = [name for name in (*BASELINE_POLICIES, *PROMPTED_POLICIES) if name not in left_out]
    by_name = {policy.strip() if isinstance(policy, str) else get_code_name(policy): policy for policy in policies}
    starts = {
        name: build_life_start(resolver, _FIXED_ROLES | {"planning": policy}, seed, change=NO_CHANGE)
        for name, policy in by_name.items()
        if name != UPPER_BOUND
    }
    return starts, left_out


def _load_issues(
    domains: Sequence[str | Path], files: Sequence[str | Path | Issue], count: int | None, split: str, seed: int
) -> list[Issue]:
    check_counts(MAX_ISSUES_PER_DOMAIN, issues=count)
    split = validate_name(split, get_args(Split), "split", "`split=`")
    with reraise_as_bad_input():
        loaded = list(map(loading.load_domain, domains or (() if files else loading.TRAINING_DOMAINS)))
        issues = [*suite(loaded, seed, split, count), *map(resolve_issue, files)]  # type: ignore[arg-type]
    if len({issue.issue_id for issue in issues}) < len(issues):
        raise BadInput("two issues or two domains have the same name; keep one, or rename it")
    return issues


def _get_decide_function(start: Start, resolver: RoleResolver) -> Decide | None:
    """Return the policy's `decide` if it calls no model, since it can then run without a log."""
    policy = build_cast(start, Resources(resolver.user_code)).actors["planning"]
    if start.roles["planning"].actor == "rules":
        policy = BASELINE_POLICIES["rules"](policy.model, policy.settings)  # type: ignore[attr-defined]
    return policy.decide if isinstance(policy, Policy) and not policy.calls_model else None


async def _score_functions(
    policies: Mapping[str, Decide | None], scorers: Sequence[IssueScorer]
) -> dict[str, list[IssueResult]]:
    """Score one issue at a time, because the policies share its cached plans and Oracles."""
    results: dict[str, list[IssueResult]] = defaultdict(list)

    def score_issue(scorer: IssueScorer) -> None:
        for name, decide in policies.items():
            try:
                if decide:
                    results[name].append(scorer.score_policy(decide))
            except BadInput:
                raise
            except Exception as error:  # the user's policy may raise anything
                raise BadInput(f"the policy {name} raised {describe_exception(error)}; correct it") from None
        results[UPPER_BOUND].append(scorer.score_upper_bound())
        scorer.clear_cache()

    for scorer in scorers:
        await asyncio.to_thread(score_issue, scorer)
    return results


def _compute_forecast(
    resolver: RoleResolver, starts: Iterable[Start], scorers: Sequence[IssueScorer], max_calls: int | None
) -> Forecast:
    world_count, estimates = sum(scorer.world_count for scorer in scorers), []
    for spec in (start.roles["planning"] for start in starts):
        calls = (world_count + _QUESTIONS_PER_ISSUE * len(scorers)) * (_TOOL_ROUNDS if spec.actor == "react" else 1)
        estimates.append(CallEstimate(get_model(spec), calls, _INPUT_TOKENS, _OUTPUT_TOKENS))
    return forecast_from_estimates(world_count * len(estimates), estimates, resolver.config, max_calls)
