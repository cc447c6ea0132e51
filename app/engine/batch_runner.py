"""Runs the episodes of one experiment, with a shared call budget, reuse by id, and progress reports."""

import secrets
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from msgspec.structs import replace

from fabula.agents.measures import Measure
from fabula.agents.registry import get_codec
from fabula.agents.tools.policy import ToolInfo, check_shared_state
from fabula.agents.tools.records import get_tool_name
from fabula.agents.user_code import UserCode
from fabula.bus.errors import LeaseLost
from fabula.bus.log.events import Event, Intervened, Message, Start, Tags
from fabula.bus.log.requests import collect_call_digests
from fabula.bus.log.summary import Usage
from fabula.bus.runtime.budget import Budget
from fabula.bus.storage.export_file import ExportedLog
from fabula.engine.config import Config
from fabula.engine.evaluation import EpisodeRun as EpisodeRun, Evaluator
from fabula.engine.fork_plan import ForkPlan
from fabula.engine.launcher import Launcher, RunningEpisode, launch_fork, observe_episode, run_until_idle
from fabula.engine.results import Result, build_result
from fabula.engine.runtime import Runtime
from fabula.engine.tags import ARM_TAG, EXPERIMENT_TAG
from fabula.engine.usage import sum_uncached_usage
from fabula.replay.effect import Arm

OnProgress = Callable[[int, int], None]


class BatchRunner:
    """An episode whose `episode_id` is stored already is reused if `is_final`, and is otherwise resumed.

    Cancelling a run pauses its episode. `max_calls` limits the requests of all runs together. A run that is
    given an `arm` is tagged with it and with `experiment`.
    """

    def __init__(
        self,
        runtime: Runtime,
        config: Config,
        user_code: Mapping[str, UserCode],
        max_calls: int | None = None,
        *,
        is_final: Callable[[EpisodeRun], bool] = lambda run: run.result.status == "completed",
        on_progress: OnProgress | None = None,
        total_steps: int = 0,
    ) -> None:
        self.store, self.config, self.user_code = runtime.store, config, user_code
        self.launcher = Launcher(runtime, config, user_code)
        self.model_calls, self.usages = 0, list[Usage]()
        self.watched_tools: Sequence[ToolInfo] = ()  # if a run changes state that they share, the experiment fails
        self.uncached_usages: list[Usage] = []  # as if no call had been reused
        self.experiment, self.has_substitute_user = f"x{secrets.token_hex(4)}", False
        self._runtime, self.max_calls, self._budgets = runtime, max_calls, Budget.create_shared(max_calls)
        self._evaluator = Evaluator(runtime, config, self._budgets)
        self._is_final, self._on_progress = is_final, on_progress
        self._completed_steps, self._total_steps = 0, total_steps

    @property
    def is_exhausted(self) -> bool:
        return bool(self.max_calls and self.model_calls >= self.max_calls)

    def add_steps(self, step_count: int) -> None:
        self._total_steps += step_count

    def advance_progress(self, step_count: int = 1) -> None:
        self._completed_steps += step_count
        if self._on_progress:
            self._on_progress(self._completed_steps, self._total_steps)

    async def check_experiment(self, starts: Sequence[Start], measure: Measure) -> None:
        """Raise BadInput, without a model call, if new episodes with `starts` cannot run or be measured."""
        for start in starts:
            measure.check_cast(start)
        await self.launcher.check_casts(starts)
        await self.check_measure(measure)

    async def check_measure(self, measure: Measure, log: ExportedLog | None = None) -> None:
        """Raise BadInput, without a model call, if `measure` cannot work, or fails on the recorded `log`."""
        await self._evaluator.check_measure(measure, log)

    async def evaluate(self, run: EpisodeRun, measure: Measure) -> Arm:
        """Return the value of `measure`, or the reason why there is none. A judge's calls count like a run's."""
        arm, usage = await self._evaluator.evaluate(run, measure)
        if usage != Usage():
            self.model_calls += usage.calls
            self.usages.append(usage)
            self.uncached_usages.append(replace(usage, calls=usage.calls + usage.reused_calls))
        return arm

    async def run_episode(self, start: Start, inputs: Sequence[Message], episode_id: str = "") -> EpisodeRun:
        stored_run = await self.reuse_episode(episode_id)
        return stored_run or await self._run(await self.launcher.begin(start, inputs, self._budgets, episode_id))

    async def run_if_absent(
        self, start: Start, inputs: Sequence[Message], episode_id: str, arm: str
    ) -> EpisodeRun | None:
        """Run a new episode, or return None if `episode_id` is stored, even by another experiment just now."""
        if await self.store.read_summaries([episode_id]):
            return None
        start = replace(start, tags=self._build_tags(arm))
        try:
            episode = await self.launcher.begin(start, inputs, self._budgets, episode_id)
        except LeaseLost:
            return None
        return await self._run(episode)

    async def run_fork(
        self,
        plan: ForkPlan,
        records: Sequence[Intervened] | None = None,
        sample: int | None = None,
        episode_id: str = "",
        arm: str = "",
    ) -> EpisodeRun:
        """Run `plan` as a sample, with the changes in `records`, which default to the treatment's."""
        history = plan.build_history(records, sample, is_sample=True, tags=self._build_tags(arm))
        return await self._run(await launch_fork(self._runtime, plan, history, self._budgets, episode_id))

    async def reuse_episode(self, episode_id: str) -> EpisodeRun | None:
        """Return the run of `episode_id`, after resuming it if necessary, or None if it is not stored."""
        if not (episode_id and (summary := (await self.store.read_summaries([episode_id])).get(episode_id))):
            return None
        history = await self.store.read_history(episode_id, get_codec(summary.cast))
        run = await self._build_run(build_result(episode_id, summary, 0), history.events)
        return run if self._is_final(run) else await self._run(await self.launcher.resume(episode_id, self._budgets))

    def _build_tags(self, arm: str) -> Tags:
        return {EXPERIMENT_TAG: self.experiment, ARM_TAG: arm} if arm else {}

    async def _run(self, episode: RunningEpisode) -> EpisodeRun:
        events: list[Event[Any]] = []
        result = await run_until_idle(observe_episode(episode, lambda _, event: events.append(event)))
        check_shared_state(self.watched_tools)
        self.model_calls += result.model_calls
        self.usages.append(result.usage)
        self.uncached_usages.append(sum_uncached_usage(events))
        self.has_substitute_user |= result.user_stand_in
        return await self._build_run(result, events)

    async def _build_run(self, result: Result, events: Sequence[Event[Any]]) -> EpisodeRun:
        digests = collect_call_digests(filter(get_tool_name, events))
        return EpisodeRun(result, events, await self.store.read_paragraphs(result.episode, digests) if digests else {})
