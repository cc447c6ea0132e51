"""Runs the unfinished part of a sweep."""

from collections import Counter
from collections.abc import Callable, Mapping

from msgspec import Struct
from msgspec.structs import replace

from fabula.agents.cast import find_outdated_roles
from fabula.agents.kind import STORY
from fabula.agents.registry import get_codec
from fabula.agents.story.personas import build_persona_inputs
from fabula.agents.validation import MAX_CONCURRENCY, check_counts
from fabula.bus.concurrency import gather_bounded, gather_or_cancel
from fabula.bus.display import ShortRepr
from fabula.bus.errors import BadInput
from fabula.bus.log.events import Start
from fabula.bus.log.summary import Summary
from fabula.bus.storage.export_file import ExportedLog
from fabula.engine import defaults
from fabula.engine.batch_runner import BatchRunner, OnProgress
from fabula.engine.config import ConfigSource, load_config
from fabula.engine.forecast import CallEstimate, Forecast, estimate_story_calls, forecast_from_estimates
from fabula.engine.fork_plan import ForkRequest, plan_fork
from fabula.engine.runtime import Runtime, open_runtime
from fabula.replay.interventions import Use
lazy from fabula.lab.experiments.sweep_plan import PlannedStory, SweepPlan, SweepSource

_CONCURRENT_CALLS_PER_STORY = 4


class SweepResult(ShortRepr, Struct, frozen=True, kw_only=True):
    """`unfinished` counts the incomplete stories and verdicts by cause. The next run resumes them."""

    name: str
    episodes: int
    episodes_done: int
    verdicts: int
    verdicts_done: int
    unfinished: dict[str, int]
    model_calls: int
    forecast: Forecast


async def sweep(
    path: SweepSource,
    *,
    at_once: int = defaults.SWEEP_CONCURRENCY,
    max_calls: int | None = None,
    dry_run: bool = False,
    same_servers: bool = False,
    config: ConfigSource = None,
    on_forecast: Callable[[Forecast], None] | None = None,
    on_progress: OnProgress | None = None,
) -> SweepResult:
    """Run every incomplete story and verdict of the sweep file `path`, which may also be a mapping of its fields.

    `at_once` limits concurrent stories, and `max_calls` limits this run's model calls. `config` is the configuration.
    `same_servers` confirms that episodes stored by Fabula 0.1, which did not record servers, used the current ones.
    `dry_run` only computes the forecast, which `on_forecast` receives before any call. `on_progress` receives the
    completed and total counts of stories and verdicts.

    Return those counts. Raise BadInput if the file is invalid, or stored episodes are not comparable with new ones.
    """
    check_counts(MAX_CONCURRENCY, at_once=at_once)
    check_counts(max_calls=max_calls)
    settings = load_config(config)
    limits = replace(settings.limits, concurrency=settings.limits.concurrency or _CONCURRENT_CALLS_PER_STORY * at_once)
    plan = SweepPlan(path, replace(settings, limits=limits))
    async with open_runtime() as runtime:
        plan = await plan.match_stored(runtime.store)
        if plan.ids_without_servers and not same_servers:
            raise BadInput(
                f"Fabula 0.1 stored {len(plan.ids_without_servers)} episodes of {plan.name} and did not record their "
                "servers; if the base URLs are unchanged, give `same_servers=True`, and otherwise set seed to "
                f"{plan.design.seed + plan.design.repeats}"
            )
        stories = [story.cell.episode for story in plan.all_stories]
        verdicts = [fork for story in plan.all_stories for fork in story.verdicts.values()]
        stored = await runtime.store.read_summaries([*stories, *verdicts])
        runner = _SweepRunner(runtime, plan, stored, max_calls, on_progress)
        await runner.check_prompt_versions()
        forecast = runner.compute_forecast()
        if not dry_run:
            await runner.check_casts()
        if on_forecast:
            on_forecast(forecast)
        if not dry_run:
            await runner.run(at_once)
    not_run = dict.fromkeys(stories, "a story not begun") | dict.fromkeys(verdicts, "a verdict not begun")
    causes = (cause for episode, cause in (not_run | runner.causes).items() if episode not in runner.completed)
    return SweepResult(
        name=plan.name,
        episodes=len(stories),
        episodes_done=len(runner.completed.intersection(stories)),
        verdicts=len(verdicts),
        verdicts_done=len(runner.completed.intersection(verdicts)),
        unfinished=dict(Counter(causes).most_common()),
        model_calls=runner.batch.model_calls,
        forecast=forecast,
    )


class _SweepRunner:
    def __init__(
        self,
        runtime: Runtime,
        plan: SweepPlan,
        stored: Mapping[str, Summary],
        max_calls: int | None,
        on_progress: OnProgress | None,
    ) -> None:
        self.completed = {episode for episode, summary in stored.items() if summary.status == "completed"}
        self.causes, self._plan, self._stored = dict[str, str](), plan, stored
        total = len(plan.all_stories) * (1 + len(plan.design.judges))
        self.batch = BatchRunner(runtime, plan.config, {}, max_calls, on_progress=on_progress, total_steps=total)
        self._max_calls = max_calls

    def compute_forecast(self) -> Forecast:
        """A partly run story counts in full."""
        run_count, estimates = 0, list[CallEstimate]()
        for story in self._plan.all_stories:
            starts = [*map(self._plan.build_judge_start, self._list_pending_judges(story))]
            starts += [story.start] * (story.cell.episode not in self.completed)
            run_count += len(starts)
            for start in starts:
                estimates += estimate_story_calls(start, story.start.settings["turns"])
        return forecast_from_estimates(run_count, estimates, self._plan.config, self._max_calls)

    async def check_prompt_versions(self) -> None:
        """Raise BadInput if stories remain to be run and the oldest stored one used earlier built-in prompts."""
        episodes = [story.cell.episode for story in self._plan.all_stories]
        started = [episode for episode in episodes if episode in self._stored and self._stored[episode].usage.calls]
        if not started or self.completed.issuperset(episodes):
            return
        oldest = min(started, key=lambda episode: self._stored[episode].created)
        history = await self.batch.store.read_history(oldest, get_codec(STORY))
        if roles := find_outdated_roles(history.start, history.events):
            next_seed = self._plan.design.seed + self._plan.design.repeats
            raise BadInput(
                f"the stored stories of {self._plan.name} used an earlier version's prompts for {' and '.join(roles)}, "
                f"so new ones would not be comparable; set seed to {next_seed} to run all of them again"
            )

    async def check_casts(self) -> None:
        """Check only the casts that have work left, so that the others need no API key."""
        starts: dict[tuple[str, str], Start] = {}
        for story in self._plan.all_stories:
            starts |= {("", judge): self._plan.build_judge_start(judge) for judge in self._list_pending_judges(story)}
            if story.cell.episode not in self.completed:
                starts[story.cell.model, story.cell.variant] = story.start
        await self.batch.launcher.check_casts(list(starts.values()))

    async def run(self, concurrency: int) -> None:
        self.batch.advance_progress(len(self.completed))
        await gather_bounded((self._run_story(story, None) for story in self._plan.stories), concurrency)

    def _list_pending_judges(self, story: PlannedStory) -> list[str]:
        return [judge for judge, fork in story.verdicts.items() if fork not in self.completed]

    async def _run_story(self, story: PlannedStory, parent: ExportedLog | None) -> None:
        """Complete `story`, then its verdicts and variants."""
        episode, uses = story.cell.episode, [Use(role, actor) for role, actor in story.use.items()]
        await self._complete_episode(episode, story, parent, uses, at=0)
        variants = [variant for variant in story.variants if self._has_work(variant)]
        if episode in self.completed and (variants or self._list_pending_judges(story)):
            log = await ExportedLog.load(self.batch.store, episode, get_codec(STORY))
            forks = story.verdicts.items()
            verdicts = (self._complete_episode(fork, story, log, [Use("judge", judge)]) for judge, fork in forks)
            await gather_or_cancel(*verdicts, *(self._run_story(variant, log) for variant in variants))

    def _has_work(self, story: PlannedStory) -> bool:
        return not self.completed.issuperset([story.cell.episode, *story.verdicts.values()])

    async def _complete_episode(
        self, episode: str, story: PlannedStory, parent: ExportedLog | None, uses: list[Use], at: int | None = None
    ) -> None:
        batch = self.batch
        if episode in self.completed or batch.is_exhausted:
            return
        if not parent:
            run = await batch.run_episode(story.start, build_persona_inputs(story.persona), episode)
        else:
            run = await batch.reuse_episode(episode) or await batch.run_fork(
                plan_fork(parent, ForkRequest(uses, at), batch.config, {}), episode_id=episode
            )
        if is_completed := run.result.status == "completed":
            self.completed.add(episode)
        else:
            judge = next((name for name, fork in story.verdicts.items() if fork == episode), None)
            self.causes[episode] = f"{judge or story.cell.model}: {run.result.reason or run.result.status}"
        batch.advance_progress(is_completed)
