"""Starts workers and fleets, reports their status, and pauses their episodes."""

import asyncio
import importlib.util
import sys
from collections.abc import AsyncIterator, Iterable, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager, nullcontext
from pathlib import Path

from fabula.bus.errors import BadInput
from fabula.bus.fleet import jobs, status
from fabula.bus.fleet.status import FleetStatus
from fabula.bus.storage import lease
from fabula.bus.storage.episode_names import EpisodeName
from fabula.bus.storage.store import Store
from fabula.engine import defaults
from fabula.engine.results import Result, build_result
from fabula.engine.runtime import open_runtime
lazy from fabula.agents.registry import list_role_names
lazy from fabula.agents.validation import check_counts, ensure_list, split_names
lazy from fabula.bus.fleet.metrics import serve_metrics
lazy from fabula.bus.fleet.tracing import EventTracer
lazy from fabula.bus.fleet.worker import Worker
lazy from fabula.bus.fleet.worker_pool import WorkerPool
lazy from fabula.bus.fleet.worker_registry import WorkerInfo
lazy from fabula.engine.config import load_config, validate_role
lazy from fabula.engine.host import WorkerHost
lazy from fabula.engine.role_resolver import AllowedCode, load_user_code

MAX_WORKERS, MAX_CAPACITY = 256, 100_000


@asynccontextmanager
async def worker(
    *,
    roles: Iterable[str] = (),
    allow: AllowedCode = (),
    models: Iterable[str] = (),
    capacity: int | None = None,
    config: str | Path | None = None,
    metrics: int | str | None = None,
    otel: bool = False,
) -> AsyncIterator[Worker]:
    """Serve episodes in this process, and yield the `Worker`. Exiting the block drains it.

    With `roles`, run those roles for other workers. `allow` lists the user code that it may run, and `models` the local
    and Ollama models that it offers. `capacity` is the maximum number of active episodes, and `config` the path of the
    configuration file. `metrics` is the [host:]port of a Prometheus endpoint, and `otel` enables OpenTelemetry spans.
    Raise BadInput if an argument is invalid.
    """
    user_code = load_user_code(allow)
    capacity = defaults.WORKER_CAPACITY if capacity is None else capacity
    role_names = _validate_options(roles, capacity, otel, has_user_code=bool(user_code))
    async with open_runtime() as runtime, AsyncExitStack() as stack:
        runtime.store.require_safe()
        host = WorkerHost(runtime, load_config(config), user_code, ensure_list(models))
        info, observer = WorkerInfo(lease.generate_token(), host.capabilities, capacity, role_names), None
        await stack.enter_async_context(_open_metrics(runtime.store, metrics, info.id))
        await host.warm_up()
        if otel:
            stack.push_async_callback(asyncio.to_thread, (tracer := EventTracer()).close)
            observer = tracer.trace_event
        async with Worker(runtime.store, host, info, observer, runtime.restart_server) as running_worker:
            runtime.invalidate_registry()
            yield running_worker
        runtime.invalidate_registry()


@asynccontextmanager
async def fleet(
    workers: int = 1,
    *,
    roles: Sequence[str] = (),
    allow: Iterable[str] = (),
    models: Iterable[str] = (),
    capacity: int | None = None,
    config: str | Path | None = None,
    metrics: int | str | None = None,
    otel: bool = False,
) -> AsyncIterator[WorkerPool]:
    """Start `workers` worker processes, and yield their pool once all are ready. Exiting the block stops them.

    Each entry of `roles`, such as "narrator,judge", adds one worker for those roles. `allow` takes only names,
    not objects. The other parameters and the exceptions are those of `worker`.
    """
    role_groups, references, model_names = ensure_list(roles), ensure_list(allow), ensure_list(models)
    if not (workers >= 0 and 1 <= workers + len(role_groups) <= MAX_WORKERS):
        raise BadInput(f"`workers=` is {workers}; give 1 to {MAX_WORKERS}")
    if not all(isinstance(name, str) for name in references):
        raise BadInput("workers import user code by name; give `allow=module:object`")
    user_code = load_user_code(references)
    capacity = defaults.WORKER_CAPACITY if capacity is None else capacity
    _validate_options(role_groups, capacity, otel, has_user_code=bool(user_code))
    # Workers inherit this process's import path, so that they import the same code.
    bootstrap = f"import sys; sys.path[:] = {sys.path!r}; from fabula.cli.main import main; main()"
    command = [sys.executable, "-c", bootstrap, "worker", "--in-fleet", f"--capacity={capacity}"]
    command += [*(f"--allow={name}" for name in references), *(f"--model={name}" for name in model_names)]
    command += [*([f"--config={config}"] if config else []), *(["--otel"] if otel else [])]
    async with open_runtime() as runtime, _open_metrics(runtime.store, metrics, None):
        runtime.store.require_safe()
        WorkerHost(runtime, load_config(config), user_code, model_names)  # report a bad option once, not per worker
        role_commands = [[*command, f"--roles={group}"] for group in role_groups]
        pool = WorkerPool(runtime.store, [command] * workers + role_commands)
        try:
            await pool.start()
            runtime.invalidate_registry()
            yield pool
        finally:
            await pool.stop()
            runtime.invalidate_registry()


def _validate_options(roles: Iterable[str], capacity: int, otel: bool, *, has_user_code: bool) -> tuple[str, ...]:
    """Return the normalized names in `roles`. Raise BadInput if a role, `capacity` or `otel` is invalid."""
    check_counts(MAX_CAPACITY, capacity=capacity)
    if otel and not importlib.util.find_spec("opentelemetry.exporter"):
        raise BadInput("`otel=True` needs the `otel` extra; in Fabula's directory, run `pip install '.[otel]'`")
    names = [name.lower() for name in split_names(roles)]
    valid_names = [*list_role_names(), *(filter(str.isidentifier, names) if has_user_code else ())]
    return tuple(validate_role(name, "`roles=`", valid_names) for name in names)


def _open_metrics(store: Store, address: int | str | None, worker_id: str | None) -> AbstractAsyncContextManager[None]:
    """Return a context manager that serves the metrics of `worker_id`, or of all workers, on `address` if set."""
    return nullcontext() if address is None else serve_metrics(store, str(address), worker_id)


async def fleet_status() -> FleetStatus:
    """Return the workers on this Redis, the queue lengths, today's spending and the set-aside episodes."""
    async with open_runtime() as runtime:
        return await status.read_fleet_status(runtime.store)


async def pause(episode: EpisodeName) -> Result:
    """Pause `episode` on the fleet that runs it, cancelling its in-flight calls, and return its result.

    `resume` continues it. An episode that has already stopped is unchanged. Raise BadInput if it does not exist.
    """
    async with open_runtime() as runtime:
        episode_id, summary = await runtime.store.find(episode)
        if summary.status in ("running", "queued", "waiting", "interrupted"):
            await jobs.pause_job(runtime.store, episode_id)
        return build_result(*await runtime.store.find(episode_id))
