"""The result of `life bench`, and its page."""

from collections.abc import Mapping, Sequence

from msgspec import Struct

from fabula.agents.models.choice import OFFLINE
from fabula.bus.display import ShortRepr
from fabula.lab.life.scoring import METRICS, IssueResult, IssueScorer, Metrics, WorldResult, compute_metrics
from fabula.lab.pages import render_page
from fabula.scenarios.life.domain import Plan
from fabula.scenarios.life.issue import UserState
from fabula.scenarios.life.worlds import describe_changes


class WorldColumn(Struct, frozen=True):
    news: str
    answered: WorldResult
    best: Plan


class FailedBundle(Struct, frozen=True):
    issue: str
    goal: str
    hidden: UserState
    worlds: list[WorldColumn]


class BenchmarkResult(ShortRepr, Struct, frozen=True):
    """`models` maps each policy that uses a model to its id, and `left_out` a skipped baseline to the reason."""

    issues: int
    worlds: int
    domains: list[str]
    synthetic: bool
    policies: dict[str, Metrics]
    left_out: dict[str, str]
    models: dict[str, str]
    stand_in: bool
    model_calls: int
    failed_bundles: dict[str, FailedBundle]


def build_benchmark_result(
    scorers: Sequence[IssueScorer],
    results: Mapping[str, Sequence[IssueResult]],
    left_out: dict[str, str],
    models: dict[str, str],
    model_calls: int,
) -> BenchmarkResult:
    return BenchmarkResult(
        issues=len(scorers),
        worlds=sum(scorer.world_count for scorer in scorers),
        domains=list(dict.fromkeys(scorer.issue.domain for scorer in scorers)),
        synthetic=any(scorer.issue.synthetic for scorer in scorers),
        policies={name: compute_metrics(results[name]) for name in results},
        left_out=left_out,
        models=models,
        stand_in=OFFLINE in models.values(),
        model_calls=model_calls,
        failed_bundles={name: bundle for name in results if (bundle := _select_failure(scorers, results[name]))},
    )


def render_benchmark_page(bench: BenchmarkResult) -> str:
    return render_page("life/bench", bench=bench, metrics=METRICS)


def _select_failure(scorers: Sequence[IssueScorer], results: Sequence[IssueResult]) -> FailedBundle | None:
    """Return the issue with the most failed worlds, preferring one whose original world passed."""

    def count_failures(result: IssueResult) -> int:
        return sum(not world.verdict.passes or world.verdict.responds is False for world in result.worlds)

    failed = [(scorer, result) for scorer, result in zip(scorers, results, strict=True) if count_failures(result)]
    if not failed:
        return None
    scorer, result = max(failed, key=lambda pair: (pair[1].worlds[0].verdict.passes, count_failures(pair[1])))
    issue, domain = scorer.issue, scorer.issue.compiled_domain
    columns = [
        WorldColumn(describe_changes(domain, issue.world_state, oracle.world, "en"), world, best.plan)
        for oracle, world, best in zip(scorer.oracles, result.worlds, scorer.score_upper_bound().worlds, strict=True)
    ]
    return FailedBundle(issue.issue_id, issue.visible_goal, issue.hidden_user_state, columns)
