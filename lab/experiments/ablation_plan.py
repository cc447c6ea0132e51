"""Plans an ablation over new scenarios or recorded episodes, for any kind of episode. Planning calls no model."""

from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import NamedTuple

from fabula.agents.measures import Measure
from fabula.agents.program.messages import PROGRAM
from fabula.bus.errors import BadInput
from fabula.bus.log.events import Start, ToolsDeclared
from fabula.engine.batch_runner import BatchRunner, EpisodeRun
from fabula.engine.forecast import Forecast, forecast_fork, forecast_measure, sum_forecasts
from fabula.engine.fork_checks import check_fork
from fabula.engine.fork_plan import ForkPlan, ForkRequest, plan_fork
from fabula.engine.member_changes import change_member
from fabula.engine.role_resolver import RoleResolver
from fabula.engine.sample_checks import build_sample_policies
from fabula.lab.experiments import ablation_variants
from fabula.lab.experiments.parents import check_parents
from fabula.lab.experiments.scenarios import Scenario, forecast_scenarios
from fabula.replay.effect import derive_sample_number
from fabula.replay.interventions import Use

FULL_CAST = "full cast"


class AblationPlan(NamedTuple):
    """Each of `launchers` runs one scenario with the full cast, given the index of the repeat.

    `starts` are the casts. Without `variants`, each role of a program is switched off.
    """

    launchers: Sequence[Callable[[int], Awaitable[EpisodeRun]]]
    variants: Sequence[Use]
    starts: Sequence[Start]
    forecast: Forecast


class AblationPlanner(NamedTuple):
    runner: BatchRunner
    resolver: RoleResolver
    measure: Measure
    declared: ToolsDeclared
    repeats: int

    async def plan_scenarios(self, scenarios: Sequence[Scenario], variants: Sequence[Use]) -> AblationPlan:
        runner = self.runner
        starts = [scenarios[0].start, *(self._build_variant_start(scenarios[0], variant) for variant in variants)]
        (policy, *_), runner.watched_tools = await build_sample_policies(starts, runner.user_code, self.declared)
        await runner.check_experiment(starts, self.measure)
        scenarios = [scenario.with_policy(policy) for scenario in scenarios]
        forecast = await forecast_scenarios(runner, scenarios, starts, self.repeats, self.measure)
        if not variants:  # their number is not known yet
            forecast = Forecast(forecast.runs, runs_per_role=forecast.runs)
        launchers = [partial(item.run_sample, runner, declared=self.declared, arm=FULL_CAST) for item in scenarios]
        return AblationPlan(launchers, variants, starts, forecast)

    async def plan_episodes(self, controls: Sequence[ForkPlan], variants: Sequence[Use], seed: int) -> AblationPlan:
        """An episode may have been selected for its outcome, so the full cast is a fork with a fresh sample number."""
        if controls[0].parent.history.start.cast == PROGRAM:
            roles = (role for plan in controls for role in ablation_variants.list_chat_roles(plan.parent.history))
            ablation_variants.check_roles_exist(variants, roles)
        variant_plans = [self._plan_variants(plan, variants) for plan in controls]
        await check_parents(self.runner, controls, self.measure)
        for plan in variant_plans[0]:
            if plan.adds_user_code:
                await check_fork(plan, is_measured=False)
        arms = [*controls, *(plan for plans in variant_plans for plan in plans)]
        starts = [plan.treatment.final_start for plan in (controls[0], *variant_plans[0])]
        await self.runner.check_experiment(starts, self.measure)
        forecasts = [forecast_fork(plan, self.repeats, None) for plan in arms]
        forecasts.append(forecast_measure(self.measure, self.repeats * len(arms), self.runner.config))

        async def run_full_cast(plan: ForkPlan, repeat: int) -> EpisodeRun:
            sample = derive_sample_number(plan.parent.history, repeat, seed)
            return await self.runner.run_fork(plan, sample=sample, arm=FULL_CAST)

        launchers = [partial(run_full_cast, plan) for plan in controls]
        return AblationPlan(launchers, variants, starts, sum_forecasts(forecasts, None))

    def _plan_variants(self, control: ForkPlan, variants: Sequence[Use]) -> list[ForkPlan]:
        history, plans = control.parent.history, []
        for variant in ablation_variants.select_variants(history, variants).values():
            request = ForkRequest(ablation_variants.list_variant_changes(history, variant), 0, declared=self.declared)
            plans.append(
                _check_change(plan_fork(control.parent, request, self.runner.config, self.runner.user_code), variant)
            )
        return plans

    def _build_variant_start(self, scenario: Scenario, variant: Use) -> Start:
        if scenario.start.cast == PROGRAM and variant.role != PROGRAM:
            return change_member(scenario.start, variant.role, variant.actor, self.resolver)
        return _check_change(scenario.plan_changes(self.resolver, [variant]), variant).treatment.final_start


def _check_change(plan: ForkPlan, variant: Use) -> ForkPlan:
    if plan.changes_nothing:
        actor = variant.actor if isinstance(variant.actor, str) else plan.control.final_start.roles[variant.role].actor
        raise BadInput(f"{variant.role} is already {actor} in the full cast; change something else")
    return plan
