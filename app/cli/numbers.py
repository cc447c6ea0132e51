"""Formats numbers and confidence intervals."""

from collections.abc import Mapping
from typing import Any

from fabula.bus.display import pluralize as pluralize
from fabula.cli.terminal import print_table
from fabula.lab.experiments.wording import STAND_IN_CAVEAT as STAND_IN_CAVEAT

LIFE_METRICS = ("OWS", "CRS", "IA", "AA", "CVR", "RRS", "utility")


def format_number(value: float | None, digits: int = 2) -> str:
    return "-" if value is None else f"{value:z.{digits}f}"


def format_with_interval(value: float | None, interval: tuple[float | None, ...] | None, digits: int = 2) -> str:
    """Return `value`, followed by `interval` if both of its bounds are known."""
    if not interval or None in interval:
        return format_number(value, digits)
    return f"{format_number(value, digits)} [{', '.join(format_number(bound, digits) for bound in interval)}]"


def format_counts(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{name} {count}" for name, count in counts.items())


def format_signals(signals: Mapping[str, float]) -> str:
    return ", ".join(f"{name} {value:g}" for name, value in signals.items())


def print_metrics(heading: str, rows: Mapping[str, Any], metrics: tuple[str, ...] = LIFE_METRICS) -> None:
    cells = [
        [name, *(format_with_interval(getattr(row, metric), row.intervals.get(metric)) for metric in metrics)]
        for name, row in rows.items()
    ]
    print_table([heading, *map(str.upper, metrics)], cells)
