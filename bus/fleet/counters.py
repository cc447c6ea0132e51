"""Counters and histograms of a worker's activity since it started. They contain no text."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable
from itertools import accumulate
from typing import Any

from msgspec import Struct, field

from fabula.bus.log.events import Call, Event, Fallback, Status

BOUNDS_S = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 180, 600)


class Histogram(Struct):
    """`counts` has one bucket for each upper bound in `BOUNDS_S`, and one for larger values."""

    counts: list[int] = field(default_factory=lambda: [0] * (len(BOUNDS_S) + 1))
    total_s: float = 0

    def add(self, seconds: float) -> None:
        self.counts[bisect_left(BOUNDS_S, seconds)] += 1
        self.total_s += seconds

    def get_quantile_bound(self, quantile: float) -> float | None:
        """Return the lowest bound at or above `quantile`, or None if there are no values or it exceeds all bounds."""
        min_count = quantile * sum(self.counts)
        bounds = zip(BOUNDS_S, accumulate(self.counts), strict=False)
        return next((bound for bound, count in bounds if count >= min_count), None) if min_count else None

    @classmethod
    def merge(cls, histograms: Iterable[Histogram]) -> Histogram:
        operands = [cls(), *histograms]
        counts = zip(*(histogram.counts for histogram in operands), strict=True)
        return cls(list(map(sum, counts)), sum(histogram.total_s for histogram in operands))


class WorkerCounters(Struct):
    """`calls` is keyed by "ROLE STATUS", `fallbacks` by role, and `stops` by the status that episodes stopped with."""

    calls: dict[str, int] = {}
    fallbacks: dict[str, int] = {}
    stops: dict[str, int] = {}
    events: int = 0
    acts_for_others: int = 0
    takeovers: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    cost_usd: float = 0
    call_time: Histogram = field(default_factory=Histogram)
    queue_time: Histogram = field(default_factory=Histogram)

    def add(self, event: Event[Any]) -> None:
        self.events += 1
        body = event.body
        if type(body) is Call and body.source == "sent" and body.outcome.requests:
            _increment(self.calls, f"{event.role} {body.outcome.status}")
            self.input_tokens += body.outcome.input_tokens or 0
            self.output_tokens += body.outcome.output_tokens or 0
            self.cost_usd += body.outcome.cost_usd or 0
            self.call_time.add(body.latency_s)
        elif type(body) is Fallback:
            _increment(self.fallbacks, event.role)
        elif type(body) is Status and body.state != "running":
            _increment(self.stops, body.state)


def sum_counts(counts: Iterable[dict[str, int]]) -> dict[str, int]:
    return dict(sum(map(Counter[str], counts), Counter[str]()))


def _increment(counts: dict[str, int], name: str) -> None:
    counts[name] = counts.get(name, 0) + 1
