"""Checks that a fix does not harm the episodes that passed: those that score better than the failed one."""

from functools import partial

from fabula.agents.roles import get_role_settings
from fabula.bus.display import pluralize
from fabula.bus.errors import BadInput
from fabula.bus.storage.export_file import ExportedLog
from fabula.engine.episode_filter import EpisodeSelection, Filter, select_episodes
from fabula.engine.forecast import forecast_fork
from fabula.engine.fork_checks import check_fork
from fabula.engine.transfer import load_parent
from fabula.lab.experiments.fix_candidates import Interventions
from fabula.lab.experiments.fix_results import PassingCheck
from fabula.lab.experiments.fix_trials import FixTrials
from fabula.lab.experiments.related_logs import load_related_logs
from fabula.lab.experiments.results import Effect

MAX_PASSING_EPISODES, PAIRS_PER_EPISODE = 100, 2
_DEFAULT_EPISODE_COUNT = 4


class PassingChecker:
    """`logs` are the episodes to consider, in order, of which at most `episode_count` are used."""

    def __init__(self, trials: FixTrials, logs: list[ExportedLog], *, is_default: bool) -> None:
        self.logs, self._trials, self._is_default = logs, trials, is_default
        self.episode_count = min(len(logs), _DEFAULT_EPISODE_COUNT) if is_default else len(logs)

    @classmethod
    async def create(cls, trials: FixTrials, passing: EpisodeSelection | None) -> PassingChecker:
        """Load `passing`, or else recent episodes of the same code. Raise BadInput if `passing` is invalid."""
        if passing is None:
            recent_logs = await load_related_logs(
                trials.runtime, trials.log, _identify_version, prefers_same_task=False
            )
            return cls(trials, recent_logs, is_default=True)
        try:
            is_filter_text = isinstance(passing, str) and not set(passing).isdisjoint("=<>")
            sources = await select_episodes(trials.runtime, Filter.parse(str(passing)) if is_filter_text else passing)
            if len(sources) > MAX_PASSING_EPISODES:
                raise BadInput(f"{len(sources):,} episodes are selected; select at most {MAX_PASSING_EPISODES}")
            logs = {log.episode: log for log in [await load_parent(trials.runtime, source) for source in sources]}
        except BadInput as error:
            raise BadInput(f"`passing=`: {error}") from None
        logs.pop(trials.log.episode, None)
        return cls(trials, list(logs.values()), is_default=False)

    async def check_fix(
        self, interventions: Interventions, failed_value: float, pairs: int, label: str
    ) -> PassingCheck:
        """Compare with fresh control runs, since an episode may have passed by chance. `label` names the candidate."""
        trials = self._trials
        episodes, skipped = await self._select_episodes(interventions, failed_value)
        build_check = partial(PassingCheck, episodes=episodes, skipped=skipped)
        if not (episodes or trials.is_over_budget):
            problem = (
                "none of the other episodes could be used" if skipped else "there is no other episode of this code"
            )
            return build_check(status="no_episodes", note=f"not checked on episodes that passed: {problem}")
        stage, pair_count = f"Checking {label} on episodes that passed", PAIRS_PER_EPISODE * len(episodes)
        pooled = follow_up = None
        if episodes:
            pooled = await trials.measure_effect(stage, episodes, interventions, pair_count, stop_early=False)
        if pooled and pooled.regressions and not self._is_harm(pooled):
            stage = f"Checking {label} again on the worst regression"
            follow_up = await trials.measure_effect(stage, [pooled.regressions[0].task], interventions, pairs)
        build_check = partial(build_check, pooled=pooled, follow_up=follow_up)
        if self._is_harm(pooled):
            return build_check(status="harmed", note="it is significantly worse on the episodes that passed")
        if follow_up and self._is_harm(follow_up):
            note = f"it is significantly worse on episode {follow_up.episode}, which passed"
            return build_check(status="harmed", note=note)
        if follow_up and follow_up.regressions:
            note = f"it was twice worse on episode {follow_up.episode}, which passed, but not significantly"
            return build_check(status="possible_harm", note=note)
        if trials.is_over_budget:
            return build_check(status="over_budget", note="the budget ended before the check on episodes that passed")
        if not (pooled and pooled.samples):
            return build_check(status="no_episodes", note="not checked on episodes that passed: all their runs failed")
        count = pluralize(len(episodes), "episode")
        return build_check(status="no_harm_found", note=f"no harm was found on {count} that passed")

    def _is_harm(self, result: Effect | None) -> bool:
        return self._trials.get_verdict(result) == "worse"

    async def _select_episodes(
        self, interventions: Interventions, failed_value: float
    ) -> tuple[list[str], dict[str, str]]:
        episodes, skipped = list[str](), dict[str, str]()
        for log in self.logs:
            if len(episodes) == self.episode_count:
                break
            try:
                await self._check_episode(log, interventions, failed_value)
            except BadInput as error:
                skipped[log.episode] = str(error)
            else:
                episodes.append(log.episode)
        return episodes, skipped

    async def _check_episode(self, log: ExportedLog, interventions: Interventions, failed_value: float) -> None:
        """Raise BadInput unless `log` passed, and can be forked with `interventions`."""
        trials, cast = self._trials, log.history.start.cast
        if cast != trials.log.history.start.cast:
            raise BadInput(f"it is a {cast} episode")
        plan = trials.plan_fix(log, interventions)
        if self._is_default and (plan.declared.allowed or forecast_fork(plan, 1, None).side_effect_tools):
            raise BadInput("its forks may have real side effects, so it is used only if `passing=` names it")
        arm = await trials.measure_recording(log)
        if arm.utility is None:
            raise BadInput(f"it has no value: {arm.failure}")
        if trials.compute_gain(arm.utility - failed_value) <= 0:
            raise BadInput(f"its value, {arm.utility:g}, is no better than that of the failed episode")
        await check_fork(plan, is_measured=True)


def _identify_version(log: ExportedLog) -> object:
    """The arms of an experiment have the same root, and differ in their code or in the changes to their roles."""
    settings = {role: (spec.actor, get_role_settings(spec)) for role, spec in log.history.get_start().roles.items()}
    return {role: (actor, item.prompt, item.sampling, item.off) for role, (actor, item) in settings.items()}
