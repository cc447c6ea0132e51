"""The ablation table: each variant's paired effect over scenarios."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean

from msgspec import Struct

from fabula.bus.log.summary import Usage
from fabula.lab.statistics.estimates import EffectEstimate
from fabula.lab.statistics.paired import estimate_difference
from fabula.replay.effect import ALPHA, Arm, Scale, count_failures, count_fallbacks


class AblationRun(Struct, frozen=True):
    """`full` counts every call of the episode, and `paid` only the calls that were not reused."""

    scenario: int
    arm: Arm
    full: Usage
    paid: Usage


class AblationRow(EffectEstimate, frozen=True, kw_only=True):
    """`effect` is the variant minus the full cast, so it is negative when a useful role is switched off.

    The intervals of all rows hold together with 95% confidence. `calls_per_episode` and `cost_usd_per_episode` are also
    differences from the full cast. `model_calls` and `cost_usd` are the cost of measuring this row. A cost is None if a
    price is unknown.
    """

    repr_fields = ("variant", *EffectEstimate.repr_fields)

    variant: str
    scenarios: int
    calls_per_episode: float | None
    cost_usd_per_episode: float | None
    model_calls: int
    cost_usd: float | None
    episodes: list[str]


def build_ablation_row(
    variant: str, pairs: Sequence[tuple[AblationRun, AblationRun]], scale: Scale, row_count: int
) -> AblationRow:
    """Repeats of one scenario are not independent, so the interval is over the means of scenarios.

    It has the Bonferroni correction for a table of `row_count` rows.
    """
    clusters = defaultdict(list)
    for base, treated in pairs:
        clusters[base.scenario].append((base.arm.utility, treated.arm.utility))
    difference = estimate_difference(list(clusters.values()), scale, ALPHA / row_count)
    difference = difference if len(clusters) > 1 else difference._replace(low=None, high=None)
    scored = [(base, treated) for base, treated in pairs if None not in (base.arm.utility, treated.arm.utility)]
    usages = [(base.full, treated.full) for base, treated in scored]
    arms = [arm for base, treated in pairs for arm in (("full cast", base.arm), ("variant", treated.arm))]
    is_priced = usages and not any(usage.unpriced_calls for pair in usages for usage in pair)
    paid = [treated.paid for _, treated in pairs]
    return AblationRow(
        variant=variant,
        effect=difference.effect,
        low=difference.low,
        high=difference.high,
        significant=difference.significant,
        detectable_effect=difference.detectable_effect,
        failure_bounds=difference.failure_bounds,
        samples=len(usages),
        scenarios=len({base.scenario for base, _ in scored}),
        failed_samples=len(pairs) - len(usages),
        failures=count_failures(arms),
        fallbacks=count_fallbacks(arms),
        calls_per_episode=fmean(treated.calls - base.calls for base, treated in usages) if usages else None,
        cost_usd_per_episode=fmean(treated.cost_usd - base.cost_usd for base, treated in usages) if is_priced else None,
        model_calls=sum(usage.calls for usage in paid),
        cost_usd=None if any(usage.unpriced_calls for usage in paid) else sum(usage.cost_usd for usage in paid),
        episodes=[treated.arm.episode for _, treated in pairs if treated.arm.episode],
    )
