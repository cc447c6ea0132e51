"""Plans, runs and measures the forks of a search for a fix, within one budget of calls."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from fabula.agents.kind import RoleChoices, UserMode
from fabula.agents.measures import Utility
from fabula.agents.registry import get_kind
from fabula.agents.tools.policy import ToolKinds, parse_declarations
from fabula.agents.user_code import UserCode
from fabula.bus.errors import BadInput
from fabula.bus.log.requests import compute_key
from fabula.bus.log.summary import Summary
from fabula.bus.storage.export_file import ExportedLog
from fabula.engine.batch_runner import BatchRunner, EpisodeRun
from fabula.engine.config import Config
from fabula.engine.fork_plan import ForkPlan, ForkRequest, plan_fork
from fabula.engine.intervention_parser import collect_interventions
from fabula.engine.measure_resolver import resolve_measure
from fabula.engine.results import build_result
from fabula.engine.role_resolver import load_fork_code
from fabula.engine.runtime import Runtime
from fabula.lab.experiments.effect import effect
from fabula.lab.experiments.fix_candidates import Interventions
from fabula.lab.experiments.results import Effect, Estimate
from fabula.lab.experiments.wording import Verdict, get_verdict
from fabula.replay.effect import Arm

OnFixProgress = Callable[[str, int, int], None]


class ForkOptions(NamedTuple):
    """The arguments of `attribute` that `effect` takes too."""

    on: str | Utility | None
    user: UserMode
    tools: ToolKinds | None
    allow_side_effects: Iterable[str]
    control: RoleChoices | None
    allow: Iterable[str | UserCode]
    config: Config


class FixTrials:
    """Each stage runs after the previous one, with the calls that remain of `max_calls`."""

    def __init__(
        self,
        runtime: Runtime,
        log: ExportedLog,
        options: ForkOptions,
        seed: int,
        max_calls: int | None,
        on_progress: OnFixProgress | None,
    ) -> None:
        self.runtime, self.log, self.options = runtime, log, options
        self.measure = resolve_measure(options.on, get_kind(log.history.start.cast), options.config)
        self.model_calls, self.is_over_budget = 0, False
        self.report_progress: OnFixProgress = on_progress or (lambda *_: None)
        self._seed, self._max_calls = seed, max_calls

    @property
    def remaining_calls(self) -> int | None:
        return None if self._max_calls is None else max(self._max_calls - self.model_calls, 0)

    def derive_seed(self, stage: str) -> int:
        """Return a seed whose sample numbers neither the attribution nor another stage uses."""
        return int(compute_key("fix", self._seed, stage)[:7], 16)

    def compute_gain(self, difference: float) -> float:
        return -difference if self.measure.scale.lower_is_better else difference

    def get_verdict(self, result: Effect | None) -> Verdict:
        return get_verdict(result, lower_is_better=self.measure.scale.lower_is_better) if result else "not shown"

    def plan_fix(self, log: ExportedLog, interventions: Interventions) -> ForkPlan:
        """Plan as `effect` does, or from turn 0 without `interventions`. Raise BadInput if they cannot apply."""
        options = self.options
        changes = collect_interventions(log.history, interventions, None, None, None)
        declared = parse_declarations(options.tools, options.allow_side_effects)
        request = ForkRequest(changes, None if changes else 0, options.user, is_measured=True, declared=declared)
        plan = plan_fork(log, request, options.config, load_fork_code(log.history, options.allow, options.control))
        if changes and plan.changes_nothing:
            raise BadInput("it changes nothing")
        return plan

    def create_runner(self, plan: ForkPlan) -> BatchRunner:
        """The caller adds the runner's calls to `model_calls`."""
        return BatchRunner(self.runtime, self.options.config, plan.treatment.user_code, self.remaining_calls)

    async def measure_recording(self, log: ExportedLog) -> Arm:
        """Return the measure of the recorded episode `log`."""
        if self.measure.calls_per_run and self.remaining_calls == 0:
            self.is_over_budget = True
            return Arm(log.episode, None, "`max_calls=` is exhausted")
        plan = self.plan_fix(log, [])
        events = log.history.decode_with(plan.control.build_cast(0).codec).events
        run = EpisodeRun(build_result(log.episode, Summary.from_events(events)), events, log.paragraphs)
        arm = await (runner := self.create_runner(plan)).evaluate(run, self.measure)
        self.model_calls += runner.model_calls
        return arm

    async def measure_effect(
        self, stage: str, episodes: Sequence[str], interventions: Interventions, pairs: int, *, stop_early: bool = True
    ) -> Effect | None:
        """Return the effect of `interventions` on sample numbers of `stage` alone, or None if no pair is affordable."""

        def report_estimate(estimate: Estimate) -> None:
            self.report_progress(stage, len(estimate.pairs), pairs)

        arguments: dict[str, Any] = self.options._asdict() | {"seed": self.derive_seed(stage), "pairs": pairs}
        self.report_progress(stage, 0, pairs)
        try:
            result = await effect(
                episodes,
                interventions,
                max_calls=self.remaining_calls,
                stop_early=stop_early,
                on_progress=report_estimate,
                **arguments,
            )
        except BadInput as error:
            if "max_calls" not in error.parameters:
                raise
            self.is_over_budget = True
            return None
        self.model_calls += result.model_calls
        self.is_over_budget |= result.stopped == "budget"
        return result
