"""Fleet metrics for Prometheus. Labels hold workers, roles and statuses, never episode ids or text."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, suppress
from itertools import accumulate
from urllib.parse import urlsplit

from prometheus_client import CollectorRegistry, Metric, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector

from fabula.bus.errors import BadInput, StoreUnavailable
from fabula.bus.fleet.counters import BOUNDS_S
from fabula.bus.fleet.status import FleetStatus, read_fleet_status
from fabula.bus.fleet.worker_registry import WorkerInfo
from fabula.bus.storage.store import Store

_SCRAPE_TIMEOUT_S = 5.0
_GAUGES = {
    "episodes": "Episodes that the worker owns",
    "live_episodes": "Owned episodes that a person is waiting for",
    "capacity": "The maximum number of episodes that the worker owns",
    "waiting_calls": "Calls waiting on a concurrency or rate limit",
}
_COUNTERS = {
    "events": "Events logged",
    "acts_for_others": "Acts run for episodes that other workers own",
    "takeovers": "Episodes taken over from a dead worker",
    "input_tokens": "Tokens sent to models",
    "output_tokens": "Tokens written by models",
    "cost_usd": "The known cost of calls",
}
_LABELLED_COUNTERS = {
    "calls": ("Calls sent", ["role", "outcome"]),
    "fallbacks": ("Acts that fell back", ["role"]),
    "stops": ("Episodes that stopped", ["status"]),
}
_HISTOGRAMS = {"call_time": "Time from a request to its complete response", "queue_time": "Time in the queue"}


@asynccontextmanager
async def serve_metrics(store: Store, address: str, worker: str | None = None) -> AsyncIterator[None]:
    """Serve metrics at `address`: PORT, on loopback, or HOST:PORT. With `worker`, omit the other workers."""
    registry = CollectorRegistry()
    registry.register(_Collector(store, worker))
    try:
        parts = urlsplit(f"//{address}" if ":" in address else f"//127.0.0.1:{address}")
        server, _ = start_http_server(parts.port or -1, parts.hostname or "127.0.0.1", registry)
    except (OSError, ValueError, OverflowError) as error:
        raise BadInput(f"`metrics=`: cannot listen on {address} ({error}); give a free PORT or HOST:PORT") from None
    try:
        yield
    finally:
        await asyncio.to_thread(server.shutdown)
        server.server_close()


class _Collector(Collector):
    def __init__(self, store: Store, worker: str | None) -> None:
        self._store, self._worker, self._loop = store, worker, asyncio.get_running_loop()

    def collect(self) -> Iterator[Metric]:
        status = None
        with suppress(StoreUnavailable, TimeoutError):
            future = asyncio.run_coroutine_threadsafe(read_fleet_status(self._store), self._loop)
            status = future.result(_SCRAPE_TIMEOUT_S)
        yield GaugeMetricFamily("fabula_redis_up", "Whether Redis answered", float(status is not None))
        if status:
            yield from _collect_fleet_metrics(status)
            yield from _collect_worker_metrics([info for info in status.workers if self._worker in (None, info.id)])


def _collect_fleet_metrics(status: FleetStatus) -> Iterator[Metric]:
    queued = GaugeMetricFamily("fabula_queued_episodes", "Episodes that wait for a worker", labels=["priority"])
    queued.add_metric(["live"], status.queued_live)
    queued.add_metric(["batch"], status.queued_batch)
    yield queued
    yield GaugeMetricFamily("fabula_workers", "Workers that are alive", len(status.workers))
    yield GaugeMetricFamily("fabula_set_aside_episodes", "Episodes that kept crashing workers", len(status.set_aside))
    for name in ("calls", "tokens", "cost_usd"):
        yield GaugeMetricFamily(f"fabula_today_{name}", "Spent since midnight UTC", getattr(status.spent_today, name))


def _collect_worker_metrics(workers: list[WorkerInfo]) -> Iterator[Metric]:
    for name, description in _GAUGES.items():
        gauge = GaugeMetricFamily(f"fabula_{name}", description, labels=["worker"])
        for info in workers:
            gauge.add_metric([info.id], getattr(info, name))
        yield gauge
    for name, description in _COUNTERS.items():
        counter = CounterMetricFamily(f"fabula_{name}", description, labels=["worker"])
        for info in workers:
            counter.add_metric([info.id], getattr(info.tally, name))
        yield counter
    for name, (description, labels) in _LABELLED_COUNTERS.items():
        counter = CounterMetricFamily(f"fabula_{name}", description, labels=["worker", *labels])
        for info in workers:
            for values, count in getattr(info.tally, name).items():
                counter.add_metric([info.id, *values.split(" ")], count)
        yield counter
    for name, description in _HISTOGRAMS.items():
        family = HistogramMetricFamily(f"fabula_{name}_seconds", description, labels=["worker"])
        for info in workers:
            histogram = getattr(info.tally, name)
            buckets = list(zip([*map(str, BOUNDS_S), "+Inf"], accumulate(histogram.counts), strict=True))
            family.add_metric([info.id], buckets, histogram.total_s)
        yield family
