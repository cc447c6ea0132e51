"""The issues of LifeIssueBench, generated from a seed and split by issue."""

from collections.abc import Iterable
from random import Random
from typing import Literal

from msgspec.structs import replace

from fabula.policies.life.candidates import add_candidates
from fabula.policies.life.counterfactuals import build_random_bundle
from fabula.policies.life.issue_generator import generate_builtin_issue, generate_issue
from fabula.scenarios.life.domain import Domain
from fabula.scenarios.life.issue import Issue
from fabula.scenarios.life.loading import is_builtin_domain, load_domain

ISSUES_PER_DOMAIN = 80
Split = Literal["all", "train", "validation", "test"]
_SPLITS: tuple[Split, ...] = ("train", "test", "train", "validation", "train", "test", "train", "train")


def get_split(number: int) -> Split:
    return _SPLITS[number % len(_SPLITS)]


def suite(
    domains: Iterable[str | Domain], seed: int = 0, split: Split = "all", count: int | None = None
) -> list[Issue]:
    """Return the first `count` issues in `split` of each of `domains`, generated from `seed`.

    Without `count`, return those among each domain's first ISSUES_PER_DOMAIN issues.
    """
    candidates = range(len(_SPLITS) * count if count else ISSUES_PER_DOMAIN)
    numbers = [number for number in candidates if split in ("all", get_split(number))][:count]
    return [
        generate_builtin_issue(domain.name, number, seed)
        if is_builtin_domain(domain)
        else generate_issue(domain, number, seed)
        for domain in (load_domain(source) if isinstance(source, str) else source for source in domains)
        for number in numbers
    ]


def randomize_bundle(issue: Issue, seed: int = 0) -> Issue:
    """Return `issue` with its counterfactuals replaced by as many random ones."""
    bundle = build_random_bundle(issue, len(issue.counterfactual_bundle), Random(f"{seed} {issue.issue_id} at random"))
    return add_candidates(replace(issue, counterfactual_bundle=bundle))
