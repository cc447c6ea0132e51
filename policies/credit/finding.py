"""The Critic's result."""

from typing import Literal

from msgspec import Struct

Interval = tuple[float, float]
CulpritKind = Literal["response", "tool_result", "prompt"]
NO_SINGLE_CAUSE = "no_single_cause"
HUMAN_USER, NO_SIGNAL = "by_a_person", "no_signal"  # features of a case that never occur in the Critic's training data
MIN_CONFIDENCE = 0.5
_MIN_REPORTED_PROBABILITY = 0.1


class Interaction(Struct, frozen=True):
    factors: tuple[str, str]
    kind: Literal["either_will_do", "both_are_needed"]
    size: float
    interval: Interval


class Culprit(Struct, frozen=True):
    """The act at fault, by the first event that it sent, and what would have prevented the harm.

    In a team or a program, `event` is a model call or a call of the tool `tool`, and `excerpt` quotes its result. The
    `kind` is "prompt" if the role answers wrongly in every sample, and `excerpt` then quotes its system prompt.
    `effect` is the gain in the measure from correcting it, and `interval` is a 95% interval for that gain.
    """

    role: str
    turn: int
    event: str
    remedy: str = ""
    kind: CulpritKind = "response"
    tool: str | None = None
    excerpt: str = ""
    effect: float | None = None
    interval: Interval | None = None


class Finding(Struct, frozen=True, kw_only=True):
    causes: list[str] = []
    responsibility: dict[str, float] = {}  # sums to 1
    chances: dict[str, float] = {}  # each factor's marginal probability of being a cause
    preventability: dict[str, float] = {}  # the gain from each intervention alone
    preventability_intervals: dict[str, Interval] = {}  # 95%
    shapley: dict[str, float] = {}  # each intervention's share of the gain from all of them together
    shapley_intervals: dict[str, Interval] = {}  # 95%
    interactions: list[Interaction] = []
    culprit: Culprit | None = None  # the first of `culprits`
    culprits: list[Culprit] = []  # every act at fault; `causes` has the names of their roles
    needs_all_corrections: bool = False  # with several culprits; otherwise, correcting any one is enough
    candidates: list[Culprit] = []  # acts that may be at fault, if the evidence does not single one out
    controllability: float = 0  # the agent's share of the responsibility
    confidence: float = 0  # the probability that `causes` is correct
    needs_human_review: bool = True
    note: str = ""  # why a review is needed

    @property
    def review_summary(self) -> str:
        """`note`, followed by the most probable causes."""
        top_three = sorted(self.chances.items(), key=lambda item: -item[1])[:3]
        likeliest = ", ".join(f"{name} {value:.2f}" for name, value in top_three if value >= _MIN_REPORTED_PROBABILITY)
        return self.note + (f". The best chances: {likeliest}" if likeliest else "")
