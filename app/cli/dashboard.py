"""Prints the status of a fleet."""

import asyncio

from rich.live import Live
from rich.text import Text

from fabula.bus.errors import StoreUnavailable
from fabula.bus.fleet.counters import BOUNDS_S, Histogram, sum_counts
from fabula.bus.fleet.status import FleetStatus, read_fleet_status
from fabula.bus.fleet.worker_registry import WorkerInfo
from fabula.cli.terminal import format_line, format_message, format_table, get_console, print_note
from fabula.engine.runtime import open_runtime

_REFRESH_INTERVAL_S = 1.0
_MAX_SET_ASIDE = 10


def print_status(status: FleetStatus) -> None:
    print("\n".join(_format_status(status)))


async def watch_status() -> None:
    """Redraw the status every second on a terminal. Otherwise, print its first line whenever that changes."""
    console, headline = get_console(stderr=True), ""
    async with open_runtime() as runtime:
        with Live(console=console, auto_refresh=False, redirect_stdout=False, transient=True) as live:
            while True:
                try:
                    lines = _format_status(await read_fleet_status(runtime.store))
                except StoreUnavailable as error:
                    lines = [format_message(str(error))]
                if console.is_terminal:
                    live.update(Text("\n".join(lines), no_wrap=True), refresh=True)
                elif lines[0] != headline:
                    print_note(headline := lines[0])
                await asyncio.sleep(_REFRESH_INTERVAL_S)


def _format_status(status: FleetStatus) -> list[str]:
    workers, spent = status.workers, status.spent_today
    tallies = [worker.tally for worker in workers]
    lines = [
        f"Workers: {len(workers)}. Active episodes: {sum(worker.episodes for worker in workers):,}. "
        f"Queued: {status.queued_live:,} live, {status.queued_batch:,} batch.",
        f"Spent today: {spent.calls:,} calls, {spent.tokens:,} tokens, ${spent.cost_usd:.4f} where the price is known",
    ]
    if workers:
        lines += [
            f"Episodes stopped on these workers: {_format_counts(sum_counts(tally.stops for tally in tallies))}",
            f"Taken over from workers that died: {sum(tally.takeovers for tally in tallies):,}",
            f"Fallbacks: {_format_counts(sum_counts(tally.fallbacks for tally in tallies))}",
            f"Call latency: {_format_latency(Histogram.merge(tally.call_time for tally in tallies))}",
            f"Queue wait: {_format_latency(Histogram.merge(tally.queue_time for tally in tallies))}",
            "",
        ]
        headings = ["HOST/PID", "ROLES", "EPISODES", "LIVE", "CALLS", "FAILED", "HELD BY LIMITS", "ACTS FOR OTHERS"]
        lines += format_table(headings, list(map(_format_row, workers)))
    set_aside = list(status.set_aside.items())
    lines += [format_message(f"Set aside: {episode} ({reason})") for episode, reason in set_aside[:_MAX_SET_ASIDE]]
    hidden_count = len(set_aside) - _MAX_SET_ASIDE
    return [*lines, f"and {hidden_count} more"] if hidden_count > 0 else lines


def _format_row(worker: WorkerInfo) -> list[str]:
    calls = worker.tally.calls
    failed = sum(count for name, count in calls.items() if not name.endswith(" ok"))
    counts = [worker.episodes, worker.live_episodes, sum(calls.values()), failed]
    counts += [worker.waiting_calls, worker.tally.acts_for_others]
    roles = (", ".join(worker.roles) or "all") + (" (draining)" if worker.draining else "")
    return [worker.id.rpartition("/")[0], roles, *(f"{count:,}" for count in counts)]


def _format_counts(counts: dict[str, int]) -> str:
    return format_line(", ".join(f"{name} {count:,}" for name, count in sorted(counts.items()))) or "none"


def _format_latency(histogram: Histogram) -> str:
    if not any(histogram.counts):
        return "none yet"
    bounds = {quantile: histogram.get_quantile_bound(quantile) for quantile in (0.5, 0.99)}
    return ", ".join(
        f"{quantile:.0%} within {bound:g} s" if bound else f"{1 - quantile:.0%} over {BOUNDS_S[-1]} s"
        for quantile, bound in bounds.items()
    )
