"""The fields that every estimate of a paired effect has."""

from typing import ClassVar

from msgspec import Struct

from fabula.bus.display import ShortRepr


class EffectEstimate(ShortRepr, Struct, frozen=True, kw_only=True):
    """A mean difference, treated minus control, with its 95% confidence interval. A bound of None is not yet finite.

    `samples` counts the pairs in which both runs have a value, and `effect` comes from those. If runs failed,
    `failure_bounds` has the lowest and highest effect that their values could give, and the interval allows for that.
    A true effect of `detectable_effect` would be significant in 80% of such experiments.
    """

    repr_fields: ClassVar[tuple[str, ...]] = (
        "effect",
        "low",
        "high",
        "significant",
        "detectable_effect",
        "failure_bounds",
        "samples",
    )

    effect: float | None
    low: float | None
    high: float | None
    significant: bool
    detectable_effect: float | None
    failure_bounds: tuple[float, float] | None
    samples: int
    failed_samples: int
    failures: dict[str, int]
    fallbacks: dict[str, int]
