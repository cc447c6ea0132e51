"""The sentences about an experiment that the terminal, the HTML report and a notebook share.

They contain the user's text unescaped, and a failure's reason may name a parameter as `name=`.
"""

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Literal

from fabula.bus.display import pluralize, truncate_text
from fabula.lab.statistics.estimates import EffectEstimate

Verdict = Literal["better", "worse", "not shown"]

STAND_IN_CAVEAT = "The offline stand-in took part, so this says nothing about any real model."
USER_STAND_IN_CAVEAT = "A simulated stand-in spoke for the person after the cut, in both arms."
OBSERVED_RANGE_CAVEAT = (
    "The measure declares no range, so failed runs are assumed to score within the range of the others. "
    "@fabula.measure declares one."
)
NO_CALLS_CAVEAT = (
    "The {} made no model call through the recorder. If its client has a fixed URL, its calls were not counted, "
    "limited or changed."
)
STOP_REASONS = {
    "clear": "the interval excluded zero",
    "pairs": "all pairs were run",
    "budget": "the budget allows no further pair",
    "failures": "every pair failed",
}
_PRECISIONS = ((0.001, ".2g"), (10, ".3f"), (1_000, ".1f"), (1e12, ",.0f"))  # for magnitudes below each limit
_MAX_REASONS, _MAX_REASON_LENGTH, _MAX_NAMED_VARIANTS = 4, 200, 3


def format_value(value: float | None, *, signed: bool = False) -> str:
    """Return `value` with three decimals, or with as many as its magnitude needs."""
    if value is None:
        return "-"
    magnitude = abs(value := round(value, 12))  # a difference of equal means has a rounding error
    precision = next((precision for limit, precision in _PRECISIONS if magnitude < limit), ".2g") if value else ".3f"
    return format(value, f"{'+' * signed}z{precision}")


def format_cost(cost_usd: float | None) -> str:
    return "cost unknown" if cost_usd is None else f"${cost_usd:,.4f}"


def format_estimate(estimate: EffectEstimate) -> str:
    if estimate.effect is None:
        return "no estimate"
    effect, low, high = (format_value(value, signed=True) for value in (estimate.effect, estimate.low, estimate.high))
    if estimate.low is None or estimate.high is None:
        return f"{effect} (too few samples for an interval)"
    return f"{effect} [{low}, {high}]"


def get_verdict(estimate: EffectEstimate, *, lower_is_better: bool = False) -> Verdict:
    if not (estimate.significant and estimate.effect):
        return "not shown"
    return "better" if (estimate.effect < 0) == lower_is_better else "worse"


def describe_answer(estimate: EffectEstimate, treated: str, control: str, on: str, *, lower_is_better: bool) -> str:
    """Return one sentence on whether `treated` is better than `control` in the measure `on`."""
    if estimate.effect is None:
        return f"There is no answer, because {'every pair failed' if estimate.failed_samples else 'no pair has run'}."
    verdict = get_verdict(estimate, lower_is_better=lower_is_better)
    conclusion = "is not shown to be better or worse" if verdict == "not shown" else f"is {verdict}"
    effect, low, high = (format_value(value, signed=True) for value in (estimate.effect, estimate.low, estimate.high))
    has_interval = estimate.low is not None and estimate.high is not None
    interval = f"95% interval {low} to {high}" if has_interval else "too few samples for an interval"
    change = f"{on}{', where lower is better,' * lower_is_better} changes by {effect} ({interval})"
    return f"{treated} {conclusion} than {control}: {change}{_describe_power(estimate.detectable_effect)}."


def describe_ablation_answer(rows: Mapping[str, EffectEstimate], on: str, *, lower_is_better: bool) -> str:
    """Return one sentence on which variants in `rows`, by name, differ from the full cast in the measure `on`."""
    if all(row.effect is None for row in rows.values()):
        return "There is no answer, because no pair gave a value."
    variants: dict[Verdict, list[str]] = {"worse": [], "better": [], "not shown": []}
    for name, row in sorted(rows.items(), key=lambda item: -abs(item[1].effect or 0)):
        variants[get_verdict(row, lower_is_better=lower_is_better)].append(name)
    unresolved, clauses = variants.pop("not shown"), []
    for verdict, names in variants.items():
        if names:
            listed = [f"“{name}”" for name in names[:_MAX_NAMED_VARIANTS]]
            listed += [f"{len(names) - len(listed)} more"] * (len(names) > len(listed))
            subject = " and ".join(filter(None, (", ".join(listed[:-1]), listed[-1])))
            clauses.append(f"{subject} {'is' if len(names) == 1 else 'are'} {verdict} than the full cast")
    if unresolved:
        sizes = [rows[name].detectable_effect for name in unresolved]
        power = _describe_power(None if None in sizes else max(size or 0 for size in sizes))
        clauses.append(f"no {'other ' * bool(clauses)}variant is shown to be better or worse{power}")
    return f"On {on}, {'; '.join(clauses)}."


def _describe_power(detectable_effect: float | None) -> str:
    if detectable_effect is None or not math.isfinite(detectable_effect):
        return ""
    return f", and this run could detect a change of about {format_value(detectable_effect)}"


def describe_stop(estimate: EffectEstimate, stopped: str) -> str:
    return f"{pluralize(estimate.samples, 'pair')} gave a value, and it stopped because {STOP_REASONS[stopped]}."


def describe_usage(model_calls: int, calls_reused: int, cost_usd: float | None) -> str:
    return f"{pluralize(model_calls, 'model call')}, {calls_reused:,} reused, {format_cost(cost_usd)}"


def describe_failures(estimate: EffectEstimate) -> Iterator[str]:
    """Yield a note on the failed runs of `estimate` and one on its fallbacks, if it has any."""
    if estimate.failed_samples:
        pairs = pluralize(estimate.failed_samples, "pair")
        yield f"Left out, as failed: {pairs}, with {format_reasons(estimate.failures)}. {_describe_bounds(estimate)}"
    if estimate.fallbacks:
        fallbacks = pluralize(sum(estimate.fallbacks.values()), "fallback")
        yield f"The runs include {fallbacks}: {format_reasons(estimate.fallbacks)}."


def _describe_bounds(estimate: EffectEstimate) -> str:
    if not (estimate.failure_bounds and all(map(math.isfinite, estimate.failure_bounds))):
        return "If failing depends on the change, the effect is biased."
    lowest, highest = (format_value(bound, signed=True) for bound in estimate.failure_bounds)
    return f"Depending on what they would have scored, the effect is between {lowest} and {highest}."


def format_reasons(counts: Mapping[str, int]) -> str:
    """Return the most frequent reasons in `counts`, each with its count."""
    most_common = Counter(counts).most_common(_MAX_REASONS)
    parts = [f"{count:,} × {truncate_text(reason.rstrip('.'), _MAX_REASON_LENGTH)}" for reason, count in most_common]
    return "; ".join(parts + [pluralize(len(counts) - len(parts), "other reason")] * (len(counts) > len(parts)))
