"""Pairs of runs on new tasks: the baseline, and a fork of it at turn 0 that is the candidate."""

from collections.abc import Sequence
from functools import partial

from msgspec.structs import replace

from fabula.agents.measures import Measure
from fabula.agents.members import get_role_stem, list_member_roles
from fabula.agents.program.messages import PROGRAM
from fabula.agents.registry import get_codec
from fabula.bus.errors import BadInput
from fabula.bus.log.events import Start, ToolsDeclared
from fabula.bus.storage.export_file import ExportedLog
from fabula.engine.batch_runner import BatchRunner, EpisodeRun
from fabula.engine.change_builder import describe_intervention
from fabula.engine.fork_plan import ForkPlan
from fabula.engine.member_changes import has_prompt_text
from fabula.engine.portable_changes import add_intervention, find_portable_role, split_settings
from fabula.engine.role_resolver import RoleResolver
from fabula.engine.role_states import select_roles
from fabula.engine.sample_checks import build_sample_policies
from fabula.lab.experiments.sampling import PairedTask, SamplingPlan
from fabula.lab.experiments.scenarios import Scenario, forecast_scenarios, plan_recast
from fabula.lab.experiments.scheduling import needs_pilot
from fabula.replay.effect import Pair
from fabula.replay.interventions import Intervention, Off, Prompt, Setting, TargetedIntervention, Use
from fabula.scenarios.errors import suggest_choices


class TaskPairs:
    """The candidate of each task has the cast in `candidate_starts`, and then `interventions`.

    An intervention may name a role or a text that the runs of some tasks lack, and it does not change those.
    """

    def __init__(
        self,
        runner: BatchRunner,
        measure: Measure,
        declared: ToolsDeclared,
        interventions: Sequence[Intervention],
        arm_names: tuple[str, str],
    ) -> None:
        self.starts: list[Start] = []
        self._runner, self._measure, self._declared, self._arm_names = runner, measure, declared, arm_names
        self._interventions = [part for item in interventions for part in split_settings(item)]
        self._roles: set[str] = set()  # of all runs so far
        self._errors: dict[int, str] = {}  # by the index of an intervention
        self._applied_indexes: set[int] = set()

    async def build_plan(
        self, resolver: RoleResolver, scenarios: Sequence[Scenario], candidate_starts: Sequence[Start], repeats: int
    ) -> SamplingPlan:
        """Raise BadInput for whatever can be known to be wrong without a run."""
        runner = self._runner
        if any(isinstance(item, TargetedIntervention) and item.event for item in self._interventions):
            raise BadInput("an event id belongs to one episode, so it cannot apply to other tasks; use `effect` on it")
        plan = scenarios[0]._replace(start=candidate_starts[0]).plan_changes(resolver, ())
        for item in self._interventions:
            plan = add_intervention(plan, item, ()) if _needs_no_run(candidate_starts[0], item) else plan
        treatment = plan.treatment
        resolver.user_code |= treatment.user_code
        self.starts = [scenarios[0].start, treatment.final_start]
        (policy, _), runner.watched_tools = await build_sample_policies(self.starts, runner.user_code, self._declared)
        await runner.check_experiment(self.starts, self._measure)
        scenarios = [scenario.with_policy(policy) for scenario in scenarios]
        tasks = [
            PairedTask(scenario.task.label, partial(self._run_pair, scenario, start))
            for scenario, start in zip(scenarios, candidate_starts, strict=True)
        ]
        runner.add_steps(2 * repeats * len(tasks))
        forecast = await forecast_scenarios(runner, scenarios, self.starts, repeats, self._measure)
        return SamplingPlan(tasks, repeats, forecast, needs_pilot(forecast, self._measure), self._arm_names)

    def check_interventions_applied(self) -> None:
        """Raise BadInput if runs have completed, and one of the interventions applied to none of them."""
        for index in sorted(self._errors.keys() - self._applied_indexes):
            raise BadInput(f"an intervention applies to none of the runs, whose calls are kept: {self._errors[index]}")

    async def _run_pair(self, scenario: Scenario, candidate_start: Start, repeat: int) -> Pair:
        runner = self._runner
        baseline = await scenario.run_sample(runner, repeat, self._declared, self._arm_names[0])
        control = await runner.evaluate(baseline, self._measure)
        runner.advance_progress()
        plan, skipped = await self._plan_fork(baseline, candidate_start)
        candidate = await runner.run_fork(plan, arm=self._arm_names[1])
        treated = await runner.evaluate(candidate, self._measure)
        if skipped or len(self._applied_indexes) < len(self._interventions):
            _, still_skipped = await self._plan_fork(candidate, candidate_start)
            if missed := next((item for item in skipped if item not in still_skipped), None):
                failure = f"not applied, since the other run had no such step: {describe_intervention(missed)}"
                treated = replace(treated, utility=None, failure=failure)
        runner.advance_progress()
        return Pair(control, treated)

    async def _plan_fork(self, run: EpisodeRun, start: Start) -> tuple[ForkPlan, list[Intervention]]:
        """Return the plan of a fork of `run` with `start`, and the interventions that it cannot take."""
        log = await ExportedLog.load(self._runner.store, run.result.episode, get_codec(start.cast))
        plan, skipped = plan_recast(self._runner, log, start, self._declared), []
        self._roles.update(list_member_roles(log.history.events))
        for index, item in enumerate(self._interventions):
            try:
                plan = add_intervention(plan, item, self._roles)
            except BadInput as error:
                skipped.append(item)
                problem = str(error)
            else:
                problem = self._find_absence(log, item)
            if not problem:
                self._applied_indexes.add(index)
            elif run.result.status == "completed":
                self._errors[index] = problem
        return plan, skipped

    def _find_absence(self, log: ExportedLog, intervention: Intervention) -> str:
        """Return what `log` lacks for `intervention` to have an effect. Raise BadInput if its role is ambiguous."""
        if not (name := find_portable_role(log.history.start, intervention)):
            return ""
        roles = [name] if name == PROGRAM or log.history.start.cast != PROGRAM else select_roles(name, self._roles)
        if not roles:
            return (
                f"the role {name!r} is unknown; {suggest_choices(name, sorted(set(map(get_role_stem, self._roles))))}"
            )
        text = intervention.find if isinstance(intervention, Prompt) else ""
        return f"{text!r} is in no prompt of {name}" if text and not has_prompt_text(log, text, roles) else ""


def _needs_no_run(start: Start, intervention: Intervention) -> bool:
    is_addition = isinstance(intervention, Prompt) and not intervention.find
    return is_addition or isinstance(intervention, Use | Off | Setting) or bool(find_portable_role(start, intervention))
