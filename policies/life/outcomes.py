"""The delayed outcome of an episode, and its utility."""

from collections.abc import Iterable
from typing import Annotated

from msgspec import Meta, Struct
from msgspec.structs import asdict

UnitInterval = Annotated[float, Meta(ge=0, le=1)]
Weight = Annotated[float, Meta(ge=0, le=100)]
_NEGATIVE_SIGNALS = ("regret", "manual_correction", "complaint_or_undo")


class Signals(Struct, frozen=True, omit_defaults=True):
    """The outcome vector. A signal is None if it was not reported."""

    adoption: UnitInterval | None = None
    manual_correction: UnitInterval | None = None
    explicit_satisfaction: Annotated[float, Meta(ge=1, le=5)] | None = None
    regret: UnitInterval | None = None
    goal_progress: UnitInterval | None = None
    trust_delta: Annotated[float, Meta(ge=-1, le=1)] | None = None
    reengagement: UnitInterval | None = None
    complaint_or_undo: UnitInterval | None = None
    time_to_feedback_days: Annotated[float, Meta(ge=0, le=36_500)] | None = None

    @property
    def reported(self) -> dict[str, float]:
        return {name: value for name, value in asdict(self).items() if value is not None}


class Weights(Struct, frozen=True):
    """The `[utility]` table of fabula.toml. The last three terms are subtracted."""

    adoption: Weight = 0.2
    goal_progress: Weight = 0.3
    trust_delta: Weight = 0.15
    reengagement: Weight = 0.1
    regret: Weight = 0.3
    manual_correction: Weight = 0.05
    complaint_or_undo: Weight = 0.1


def compute_utility(signals: Signals, weights: Weights = Weights()) -> float | None:
    """Return the weighted sum of the reported signals, or None if no weighted signal was reported."""
    terms = [
        (-weight if name in _NEGATIVE_SIGNALS else weight) * value
        for name, weight in asdict(weights).items()
        if (value := getattr(signals, name)) is not None
    ]
    return round(sum(terms), 6) if terms else None


def merge_signals(reports: Iterable[Signals]) -> Signals:
    """Return the last reported value of each signal."""
    return Signals(**{name: value for signals in reports for name, value in signals.reported.items()})
