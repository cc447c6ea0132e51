"""`worker`, `fleet` and `pause`."""

import asyncio
import os
import signal
import threading
from collections.abc import Awaitable
from contextlib import nullcontext
from typing import Annotated, Any

from typer import Option

from fabula.bus.errors import BadInput
from fabula.cli import options
from fabula.cli.process import run_async, tune_for_serving
from fabula.cli.terminal import print_json, print_note
from fabula.engine.defaults import WORKER_CAPACITY
lazy from fabula.api.fleet import fleet, fleet_status, pause, worker
lazy from fabula.cli import dashboard

_MAX_DEFAULT_WORKERS = 4
_WORKERS_HELP = f"The number of worker processes. Default: one per CPU core, up to {_MAX_DEFAULT_WORKERS}."
Models = Annotated[list[str] | None, Option("--model", "-m", metavar="MODEL", help="A local or Ollama model to offer.")]
Capacity = Annotated[int | None, Option(help=f"The maximum active episodes per worker. Default: {WORKER_CAPACITY:,}.")]
Metrics = Annotated[str | None, Option(metavar="[HOST:]PORT", help="Serve Prometheus metrics. Default host: loopback.")]
Otel = Annotated[bool, Option("--otel", help="Send OpenTelemetry spans to OTEL_EXPORTER_OTLP_ENDPOINT.")]


def run_worker(
    roles: Annotated[list[str] | None, Option(metavar="ROLE,…", help="Run these roles for other workers.")] = None,
    allow: options.Allow = None,
    models: Models = None,
    capacity: Capacity = None,
    config: options.Config = None,
    metrics: Metrics = None,
    otel: Otel = False,
    in_fleet: Annotated[bool, Option("--in-fleet", hidden=True)] = False,
    json: options.Json = False,
) -> None:
    """Run one worker process for queued episodes. On SIGTERM or Ctrl-C, it hands them over to other workers."""
    lists: dict[str, Any] = {"roles": roles or (), "allow": allow or (), "models": models or ()}

    async def serve_episodes() -> object:
        async with worker(**lists, capacity=capacity, config=config, metrics=metrics, otel=otel) as running_worker:
            tune_for_serving()
            if in_fleet:
                threading.Thread(target=_terminate_on_stdin_close, daemon=True).start()
            else:
                print_note(f"Worker {running_worker.info.id} is serving. Ctrl-C drains it.")
            await _run_until_signal(running_worker.serve(), quiet=in_fleet)
        return running_worker.info

    worker_info = run_async(serve_episodes(), graceful_shutdown=True)
    if json:
        print_json(worker_info)


def run_fleet(
    workers: Annotated[int | None, Option("--workers", "-n", help=_WORKERS_HELP)] = None,
    roles: Annotated[list[str] | None, Option(metavar="ROLE,…", help="Add a worker for these roles.")] = None,
    allow: options.Allow = None,
    models: Models = None,
    capacity: Capacity = None,
    config: options.Config = None,
    metrics: Metrics = None,
    otel: Otel = False,
    status: Annotated[bool, Option("--status", help="Print the fleet's status, without starting workers.")] = False,
    watch: Annotated[bool, Option("--watch", help="Show the live status, without starting workers.")] = False,
    json: options.Json = False,
) -> None:
    """Run and monitor a pool of workers. Workers that exit are restarted."""
    if (status or watch) and (workers is not None or roles or allow or models or config or metrics or otel):
        raise BadInput("--status and --watch start no workers, so they take no options for them")
    if status:
        (print_json if json else dashboard.print_status)(run_async(fleet_status()))
        return
    worker_count = min(os.cpu_count() or 1, _MAX_DEFAULT_WORKERS) if workers is None else workers
    lists: dict[str, Any] = {"roles": roles or (), "allow": allow or (), "models": models or ()}

    async def supervise_workers() -> object:
        pool = fleet(worker_count, **lists, capacity=capacity, config=config, metrics=metrics, otel=otel)
        async with nullcontext() if watch else pool:
            await _run_until_signal(dashboard.watch_status(), quiet=watch)
            return await fleet_status() if json else None

    if final_status := run_async(supervise_workers(), graceful_shutdown=True):
        print_json(final_status)


def pause_episode(episode: options.Episode, json: options.Json = False) -> None:
    """Pause an episode that is running on a fleet. `resume` continues it."""
    result = run_async(pause(episode))
    suffix = "" if result.status == "paused" else ", so there was nothing to pause"
    print_json(result) if json else print(f"Episode {result.episode} is {result.status}{suffix}.")


async def _run_until_signal(job: Awaitable[None], *, quiet: bool) -> None:
    """Await `job`, and treat the first cancellation as success, because a signal is the normal way to stop."""
    task = asyncio.current_task()
    assert task
    try:
        await job
    except asyncio.CancelledError:
        task.uncancel()
        if not quiet:
            print_note("Draining: calls in flight may finish. Ctrl-C again cancels them.")


def _terminate_on_stdin_close() -> None:
    """Send SIGTERM to this process when stdin closes, which means that the parent `fleet` process has exited."""
    os.read(0, 1)
    os.kill(os.getpid(), signal.SIGTERM)
