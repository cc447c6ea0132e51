"""Opens a new or stored episode for running: on a fleet if one meets its requirements, and otherwise locally."""

import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from functools import partial
from typing import Any

from msgspec.structs import replace

from fabula.agents.models.choice import ModelChoice
from fabula.agents.registry import get_kind
from fabula.agents.roles import get_model
from fabula.agents.user_code import UserCode
from fabula.bus.errors import BadInput, Blocked, Mismatch, StoreUnavailable, ToolRefused, UndeclaredTools
from fabula.bus.fleet.assignment import EpisodeAssignment
from fabula.bus.fleet.episode_handle import FleetEpisode
from fabula.bus.fleet.jobs import Job
from fabula.bus.fleet.quarantine import Quarantine
from fabula.bus.fleet.worker_registry import WorkerRegistry
from fabula.bus.log.codec import Codec
from fabula.bus.log.events import Event, Message, Start
from fabula.bus.log.history import History
from fabula.bus.runtime import lifecycle
from fabula.bus.runtime.budget import Budget
from fabula.bus.runtime.cast import Cast, MakeCast
from fabula.bus.runtime.episode import Episode
from fabula.engine.config import Config
from fabula.engine.fork_plan import ForkPlan
from fabula.engine.host import Host
from fabula.engine.results import Result, build_result
from fabula.engine.runtime import Runtime, is_env_flag_set, open_runtime
from fabula.engine.tool_checks import check_start

OnEvent = Callable[[str, Event[Any]], None]
RunningEpisode = Episode | FleetEpisode
type _Opener = Callable[[MakeCast, Sequence[Budget]], Awaitable[Episode]]
_LOCAL = "FABULA_LOCAL"


class Launcher:
    """`is_live` means that a person is waiting. `detach` requires a fleet. `lazy_models` are opened on first use."""

    def __init__(
        self,
        runtime: Runtime,
        config: Config,
        user_code: Mapping[str, UserCode],
        *,
        lazy_models: Collection[ModelChoice | None] = (),
        is_live: bool = False,
        detach: bool = False,
    ) -> None:
        self._runtime, self._store, self._host = runtime, runtime.store, Host(runtime, config, user_code)
        self._make_local_cast = partial(self._host.make_validated_cast, lazy_models=lazy_models)
        self._user_code, self._is_live, self._detach = user_code, is_live, detach

    async def check_casts(self, starts: Sequence[Start]) -> None:
        """Raise BadInput for a missing key or module in `starts`, before any call is made."""
        make_cast = self._host.make_cast if await self._build_job(starts, ()) else self._make_local_cast
        for start in starts:
            await (await make_cast(start)).close_unused_teams()

    async def begin(
        self, start: Start, inputs: Sequence[Message], budgets: Sequence[Budget] = (), episode_id: str = ""
    ) -> RunningEpisode:
        opener = partial(lifecycle.begin_episode, self._store, start, inputs, name=episode_id)
        job = await self._build_job([start], budgets)
        has_own_tools = start.tools and not start.tools.is_counterfactual  # an experiment has checked its own
        if job or (has_own_tools and not get_kind(start.cast).runs_program):
            await check_start(start, self._user_code)
        return await self._open(job, opener, budgets)

    async def fork(
        self, parent: History, history: History, budgets: Sequence[Budget] = (), episode_id: str = ""
    ) -> RunningEpisode:
        if len(starts := history.list_remaining_starts()) > 1:
            await self.check_casts(starts)
        opener = partial(lifecycle.fork_episode, self._store, parent, history, name=episode_id)
        return await self._open(await self._build_job(starts, budgets), opener, budgets)

    async def resume(self, episode: str, budgets: Sequence[Budget] = ()) -> RunningEpisode:
        """Open the stored `episode`. If a fleet is already running it, only attach to it."""
        store, job = self._store, None
        if self._detach or (await self.read_registry()).workers:
            history = await store.read_history(episode, Codec())
            job = await self._build_job(history.list_remaining_starts(), budgets)
            if job and (head := await store.read_head(episode)) and head.job:
                cast = await self._host.make_cast(history.get_start())
                return self._create_handle(episode, history.decode_with(cast.codec), cast, job)
        return await self._open(job, partial(lifecycle.resume_episode, store, episode), budgets)

    async def read_registry(self) -> WorkerRegistry:
        return WorkerRegistry() if is_env_flag_set(_LOCAL) else await self._runtime.read_registry()

    async def create_local_assignment(self, episode: FleetEpisode, *, is_suspect: bool) -> EpisodeAssignment:
        try:
            if is_suspect:
                raise BadInput("this episode may have crashed its workers")
            await self._make_local_cast(episode.cast.start)
        except BadInput as error:
            self._warn_once(f"Waiting for a worker, since the fleet has gone and {error}.")
            raise
        self._warn_once("Running here, since the fleet has gone.")
        return EpisodeAssignment(self._store, episode.id, self._host, Quarantine())

    async def _build_job(self, starts: Sequence[Start], budgets: Sequence[Budget]) -> Job | None:
        """Return the fleet job for `starts`, or None to run locally."""
        if any(get_kind(start.cast).runs_program for start in starts):
            if self._detach:
                raise BadInput("`detach=True` does not apply to a program, which runs only where it is given")
            return None
        registry = await self.read_registry()
        cause = f"{_LOCAL} is set" if is_env_flag_set(_LOCAL) else "no worker is running"
        if registry.workers:
            requirements = self._host.get_requirements(*starts)
            if registry.list_eligible_owners(requirements):
                return Job(requirements, (*self._host.budgets, *budgets), self._is_live)
            missing = "; ".join(sorted(registry.get_fewest_missing(requirements)))
            cause = f"the fleet lacks {missing}" if missing else "the fleet is stopping"
        if self._detach:
            raise BadInput(
                f"`detach=True` needs a fleet that can run the episode, and {cause}; `fabula fleet` starts one"
            )
        if registry.workers:
            self._warn_once(f"Running here, since {cause}. `fabula worker` can start a worker with that code or model.")
        return None

    async def _open(self, job: Job | None, opener: _Opener, budgets: Sequence[Budget]) -> RunningEpisode:
        if job:
            episode = await opener(self._host.make_cast, ())
            await episode.journal.close()
            return self._create_handle(episode.id, episode.history, episode.cast, job)
        episode = await opener(self._make_local_cast, (*self._host.budgets, *budgets))
        episode.is_live = self._is_live
        return episode

    def _create_handle(self, episode: str, history: History, cast: Cast, job: Job) -> FleetEpisode:
        handle = FleetEpisode(self._store, episode, history, cast, job, self)
        handle.detached = self._detach
        return handle

    def _warn_once(self, message: str) -> None:
        if message not in self._runtime.logged_warnings:
            self._runtime.logged_warnings.add(message)
            logging.getLogger("fabula").warning("".join(filter(str.isprintable, message)))


async def launch_fork(
    runtime: Runtime, plan: ForkPlan, history: History, budgets: Sequence[Budget] = (), episode_id: str = ""
) -> RunningEpisode:
    """Store and open the fork whose `history` came from `plan`. The parent's models need no key until called."""
    parent, treatment = plan.parent.history, plan.treatment
    models = {get_model(spec) for turn in {0, parent.last_turn} for spec in parent.get_start(turn).roles.values()}
    launcher = Launcher(runtime, treatment.config, treatment.user_code, lazy_models=models)
    return await launcher.fork(parent, history, budgets, episode_id)


@asynccontextmanager
async def open_new_episode(
    start: Start,
    inputs: Sequence[Message],
    user_code: Mapping[str, UserCode],
    config: Config,
    on_event: OnEvent | None,
    *,
    episode_id: str = "",
    **launcher_options: Any,
) -> AsyncIterator[RunningEpisode]:
    async with open_runtime() as runtime:
        launcher = Launcher(runtime, config, user_code, **launcher_options)
        async with observe_episode(await launcher.begin(start, inputs, (), episode_id), on_event) as episode:
            yield episode


@asynccontextmanager
async def open_stored_episode(
    name: str, user_code: Mapping[str, UserCode], config: Config, on_event: OnEvent | None, **launcher_options: Any
) -> AsyncIterator[RunningEpisode]:
    async with open_runtime() as runtime:
        launcher = Launcher(runtime, config, user_code, **launcher_options)
        async with observe_episode(await launcher.resume(await runtime.store.resolve(name)), on_event) as episode:
            yield episode


@asynccontextmanager
async def observe_episode(episode: RunningEpisode, on_event: OnEvent | None) -> AsyncIterator[RunningEpisode]:
    """Enter `episode`, and pass `on_event` its logged events, then each new one."""
    async with episode:
        if on_event:
            episode.on_event = lambda event: on_event(episode.id, event)
            for event in episode.history.events:
                episode.on_event(event)
        yield episode


async def run_until_idle(context_manager: AbstractAsyncContextManager[RunningEpisode]) -> Result:
    """Run the episode until it ends, halts or needs input. Raise BadInput if it is blocked."""
    async with context_manager as episode:
        await episode.wait_until_idle()
    if isinstance(episode.halt, Mismatch):
        raise BadInput(
            f"the program does not repeat the log of episode {episode.id}: {episode.halt}. Give the recorded program "
            '(`fabula replay` shows the difference), or fork the edited one with `use={"program": NEW_CODE}`'
        )
    if isinstance(episode.halt, UndeclaredTools):
        raise UndeclaredTools(f"{episode.halt} (episode {episode.id} is kept, and can be resumed)", episode.halt.tools)
    if isinstance(episode.halt, ToolRefused) or (isinstance(episode.halt, Blocked) and episode.cast.spans_turns):
        raise BadInput(f"{episode.halt} (episode {episode.id} is kept, and can be resumed)")
    if isinstance(episode.halt, Blocked):
        raise BadInput(
            f"{episode.halt} (episode {episode.id} is kept, and can be resumed; to change its model, "
            f'`fabula.fork("{episode.id}", at={episode.turn}, model=MODEL)`)'
        )
    return get_current_result(episode)


def get_current_result(episode: RunningEpisode) -> Result:
    summary = episode.summary
    on_fleet = isinstance(episode, FleetEpisode)
    if halt := episode.halt:  # the log cannot record a halt that a lost Redis connection caused
        suffix = "; the fleet will continue it when Redis is available" * (
            on_fleet and isinstance(halt, StoreUnavailable)
        )
        summary = replace(summary, status=halt.status, reason=f"{halt}{suffix}")
    return build_result(episode.id, summary, episode.requests_sent, on_fleet=on_fleet)
