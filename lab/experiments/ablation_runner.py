"""Runs the scenarios of an ablation with the full cast and with each variant, and pairs the results."""

from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from fabula.agents.measures import Measure
from fabula.agents.program.messages import PROGRAM
from fabula.agents.registry import get_codec
from fabula.agents.team.messages import InputRequested
from fabula.bus.concurrency import gather_bounded, gather_or_cancel
from fabula.bus.log.events import Fallback, ToolsDeclared
from fabula.bus.log.history import History
from fabula.bus.log.summary import Usage
from fabula.bus.storage.export_file import ExportedLog
from fabula.engine.batch_runner import BatchRunner, EpisodeRun
from fabula.engine.fork_plan import ForkRequest, plan_fork
from fabula.engine.portable_changes import add_intervention
from fabula.engine.usage import sum_uncached_usage
from fabula.lab.experiments import ablation_variants
from fabula.lab.experiments.ablation_plan import AblationPlan
from fabula.lab.experiments.ablation_variants import VariantKey
from fabula.lab.experiments.sampling import shuffle_indexes
from fabula.lab.statistics.ablation_table import AblationRow, AblationRun, build_ablation_row
from fabula.replay.effect import Arm
from fabula.replay.interventions import Use

_MAX_TAG_CHARACTERS = 200


class ScenarioRuns(NamedTuple):
    """The run with the full cast, and those of the variants."""

    control: AblationRun
    variants: dict[VariantKey, AblationRun]

    def list_arms(self) -> list[Arm]:
        return [run.arm for run in (self.control, *self.variants.values())]

    def get_pair(self, key: VariantKey) -> tuple[AblationRun, AblationRun]:
        return self.control, self.variants.get(key) or _build_skipped_run(self.control.scenario, "not run")


class AblationRunner:
    def __init__(self, runner: BatchRunner, plan: AblationPlan, measure: Measure, declared: ToolsDeclared) -> None:
        self._runner, self._plan, self._measure, self._declared = runner, plan, measure, declared
        self._cast, self._variants = plan.starts[0].cast, ablation_variants.index_variants(plan.variants)
        self._roles: dict[str, None] = {}  # those of a program, in all runs so far

    def list_jobs(self, repeats: int, seed: int) -> list[Callable[[], Awaitable[ScenarioRuns]]]:
        indexes = shuffle_indexes(len(self._plan.launchers), seed)
        self._runner.add_steps(repeats * len(indexes) * (1 + len(self._plan.variants)))
        return [partial(self._run_scenario, index, repeat) for repeat in range(repeats) for index in indexes]

    async def complete_results(self, results: Sequence[ScenarioRuns], concurrency: int) -> None:
        """Run the variants of the roles that a program first showed after their scenario had run."""
        await gather_bounded(map(self._run_variants, results), concurrency)

    def build_rows(self, results: Sequence[ScenarioRuns]) -> list[AblationRow]:
        """If there is one scenario, the interval is over its repeats, and describes only that scenario."""
        unknown_keys = [key for key, item in self._variants.items() if not self._has_role(item)]
        is_scored = results and all(result.control.arm.utility is not None for result in results)
        if self._cast == PROGRAM and is_scored and len(unknown_keys) == len(self._variants):
            ablation_variants.check_roles_exist(self._plan.variants, self._roles)
        rows, over_repeats = [], len(self._plan.launchers) == 1
        for key in self._variants:
            pairs = [result.get_pair(key) for result in results]
            if key in unknown_keys and is_scored:
                pairs = [
                    (control, _build_skipped_run(control.scenario, "no run called this role")) for control, _ in pairs
                ]
            if over_repeats:
                pairs = [(replace(control, scenario=index), run) for index, (control, run) in enumerate(pairs)]
            row = build_ablation_row(key.label, pairs, self._measure.scale, len(self._variants))
            rows.append(replace(row, scenarios=min(row.scenarios, 1)) if over_repeats else row)
        return rows

    def _has_role(self, variant: Use) -> bool:
        return self._cast != PROGRAM or ablation_variants.has_role(variant, self._roles)

    async def _run_scenario(self, index: int, repeat: int) -> ScenarioRuns:
        result = ScenarioRuns(await self._evaluate(index, partial(self._plan.launchers[index], repeat)), {})
        if result.control.arm.utility is None:
            self._runner.advance_progress(len(self._plan.variants))
        await self._run_variants(result)
        return result

    async def _run_variants(self, result: ScenarioRuns) -> None:
        """Add the missing variants to `result`, even of a role that its run lacks, since another run may call it.

        The full cast's run was not selected by its outcome, so it is an unbiased control.
        """
        runner, control = self._runner, result.control
        if control.arm.utility is None or (result.variants and len(result.variants) == len(self._variants)):
            return
        log = await ExportedLog.load(runner.store, control.arm.episode, get_codec(self._cast))
        if self._cast == PROGRAM:
            self._roles.update(dict.fromkeys(ablation_variants.list_chat_roles(log.history)))
            self._variants |= ablation_variants.select_variants(log.history, self._plan.variants)
        keys = [key for key in self._variants if key not in result.variants]
        runner.add_steps(0 if self._plan.variants else len(keys))
        plan = plan_fork(log, ForkRequest((), 0, declared=self._declared), runner.config, runner.user_code)

        async def run_variant(key: VariantKey) -> AblationRun:
            variant_plan = add_intervention(plan, variant := self._variants[key], self._roles)
            launch = partial(runner.run_fork, variant_plan, arm=key.label[:_MAX_TAG_CHARACTERS])
            return await self._evaluate(control.scenario, launch, variant.role)

        result.variants.update(zip(keys, await gather_or_cancel(*map(run_variant, keys)), strict=True))

    async def _evaluate(
        self, index: int, launch: Callable[[], Awaitable[EpisodeRun]], changed_role: str = ""
    ) -> AblationRun:
        ablation_run = _build_skipped_run(index, "not run")
        if not self._runner.is_exhausted:
            run = await launch()
            arm = _check_arm(await self._runner.evaluate(run, self._measure), run, changed_role)
            ablation_run = AblationRun(index, arm, sum_uncached_usage(run.events), run.result.usage)
        self._runner.advance_progress()
        return ablation_run


def _build_skipped_run(scenario: int, reason: str) -> AblationRun:
    return AblationRun(scenario, Arm("", None, reason), Usage(), Usage())


def _check_arm(arm: Arm, run: EpisodeRun, changed_role: str) -> Arm:
    history = History(run.events)
    if arm.utility is not None and _always_fell_back(changed_role, history):
        return replace(arm, utility=None, failure=f"{changed_role} failed in every act")
    if history.messages and isinstance(request := history.messages[-1].body, InputRequested):
        return replace(arm, failure=f"the team waits for a person ({request.source}), and an ablation has none")
    return arm


def _always_fell_back(role: str, history: History) -> bool:
    """Return True if `role` fell back and never completed an act, which is equivalent to switching it off."""
    results = [events[0] for (actor, _), events in history.results.items() if actor == role]
    return any(isinstance(event.body, Fallback) for event in results) and not any(event.is_message for event in results)
