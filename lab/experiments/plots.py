"""The data of interval plots, which `plots.html.j2` draws as inline SVG."""

import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from fabula.lab.experiments import wording
from fabula.lab.pages import render_page
from fabula.lab.statistics.estimates import EffectEstimate

MeasureRange = tuple[float, float] | None
_MARGIN_PERCENT = 6  # for the labels of the outer ticks


class Axis(NamedTuple):
    minimum: float
    maximum: float

    def get_position(self, value: float) -> float:
        """Return the x coordinate of `value` in percent. A value beyond the axis is at its end."""
        share = min(max((value - self.minimum) / (self.maximum - self.minimum), 0), 1)
        return round(_MARGIN_PERCENT + share * (100 - 2 * _MARGIN_PERCENT), 1)

    def list_ticks(self) -> list[tuple[float, str]]:
        """Return the position and label of each tick."""
        values = [self.minimum + index * (self.maximum - self.minimum) / 4 for index in range(5)]
        return [(self.get_position(value), f"{value:z.5g}") for value in values]


def build_effect_axis(estimates: Iterable[EffectEstimate], measure_range: MeasureRange) -> Axis:
    """Return an axis that is centred on zero, and covers every possible difference if `measure_range` is known."""
    values = [
        value
        for item in estimates
        for value in (item.effect, item.low, item.high, item.detectable_effect, *(item.failure_bounds or ()))
    ]
    span = measure_range[1] - measure_range[0] if measure_range else math.inf
    limit = span if 0 < span < math.inf else _round_up(max(map(abs, _select_finite(values)), default=0))
    return Axis(-limit, limit)


def build_value_axis(values: Iterable[float | None], measure_range: MeasureRange) -> Axis:
    """Return an axis for `measure_range`, or if that is unknown, for `values`."""
    if measure_range and 0 < measure_range[1] - measure_range[0] < math.inf:
        return Axis(*measure_range)
    lowest, highest = min(finite := _select_finite(values) or [0]), max(finite)
    step = _round_up((highest - lowest) / 3 or abs(highest))
    minimum = math.floor(lowest / step) * step
    return Axis(minimum, minimum + 4 * step)


def _select_finite(values: Iterable[float | None]) -> list[float]:
    return [value for value in values if value is not None and math.isfinite(value)]


def _round_up(value: float) -> float:
    """Return the smallest of 1, 2 or 5 times a power of ten that is at least `value`, or 1 for zero."""
    power = 10.0 ** math.floor(math.log10(value or 1))
    return next(factor * power for factor in (1, 2, 5, 10) if factor * power >= value)


def render_effects(
    answer: str,
    estimates: Mapping[str, EffectEstimate],
    notes: Iterable[str],
    measure_range: MeasureRange,
    *,
    lower_is_better: bool,
) -> str:
    """Return an HTML fragment with `answer`, `notes` and a plot of `estimates` by label. It needs no style sheet."""
    return render_page(
        "experiments/effects",
        answer=answer,
        estimates=estimates,
        notes=notes,
        axis=build_effect_axis(estimates.values(), measure_range),
        lower_is_better=lower_is_better,
        wording=wording,
    )
