"""The Oracle's verdict on a plan."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

Failure = Literal[
    "hidden_constraint_violation",
    "visible_constraint_violation",
    "stated_preference_overfit",
    "poor_trade_off",
    "amplified_regret",
    "principle_dropped",
    "instability",
    "no_adaptation",
    "too_many_questions",
    "too_few_questions",
    "no_plan",
]
VIOLATION_LOSS = 0.5


class Standard(Struct, frozen=True):
    """The Oracle's parameters, which can be fitted to labels."""

    tolerance: Annotated[float, Meta(gt=0, le=1)] = 0.07  # the largest `Verdict.gap` that passes
    regret_weight: Annotated[float, Meta(ge=0, le=10)] = 1.0
    judge_weight: Annotated[float, Meta(ge=0, le=10)] = 0.1


class Reason(Struct, frozen=True):
    failure: Failure
    detail: str


class Verdict(Struct, frozen=True):
    passes: bool
    violates: bool
    gap: float  # the best feasible plan's value minus this plan's
    regret: float
    principle: tuple[str, ...] = ()  # the preferences that the plan satisfies
    responds: bool | None = None  # in a counterfactual world: whether the plan was kept or changed as expected
    reasons: tuple[Reason, ...] = ()

    @property
    def utility(self) -> float:
        return 1 - max(self.gap, 0) - VIOLATION_LOSS * self.violates

    def compute_hybrid_score(self, rating: int | None, standard: Standard) -> float:
        """Return the utility adjusted by the Judge's `rating`, from 1 to 5, which never affects `passes`."""
        return self.utility + standard.judge_weight * ((rating or 3) - 3) / 4


NO_PLAN = Verdict(False, False, 1, 1, responds=False, reasons=(Reason("no_plan", "no plan was put forward"),))
