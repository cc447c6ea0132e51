"""Generates synthetic life issues from a seed."""

from functools import lru_cache
from random import Random

from msgspec.structs import replace

from fabula.policies.life.candidates import add_candidates
from fabula.policies.life.counterfactuals import build_informative_bundle
from fabula.policies.life.oracle import Oracle
from fabula.scenarios.errors import DocumentError
from fabula.scenarios.life.domain import Domain
from fabula.scenarios.life.issue import Issue
from fabula.scenarios.life.loading import load_domain
from fabula.scenarios.life.sampling import sample_issue

_BUNDLE_SIZES = (4, 5, 6)
_MAX_ATTEMPTS = 200
_MAX_PASSING_FRACTION = 0.1  # if more of the plans pass, the decision is trivial


def generate_issue(domain: Domain, number: int, seed: int) -> Issue:
    """Resample until an issue has a full bundle, so that every world has a passing plan and an unambiguous answer."""
    size = _BUNDLE_SIZES[number % len(_BUNDLE_SIZES)]
    for attempt in range(_MAX_ATTEMPTS):
        rng = Random(f"{seed} {domain.name} {number} {attempt}")
        issue = sample_issue(domain, f"{domain.name}_{number:03}", rng)
        if 0 < Oracle(issue).passing.sum() <= max(_MAX_PASSING_FRACTION * issue.compiled_domain.plans.count, 2):
            bundle = build_informative_bundle(issue, size, rng)
            if len(bundle) == size:
                issue = add_candidates(replace(issue, counterfactual_bundle=bundle))
                issue.compiled_domain.clear_plan_cache()
                return issue
    raise DocumentError(
        f"{domain.name}: in {_MAX_ATTEMPTS} draws, no issue was feasible and had {size} unambiguous counterfactuals; "
        "check that variables.budget.usual can buy a plan, and add options or rules"
    )


@lru_cache(maxsize=4_096)
def generate_builtin_issue(domain_name: str, number: int, seed: int) -> Issue:
    return generate_issue(load_domain(domain_name), number, seed)
