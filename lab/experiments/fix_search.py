"""Searches for a fix of a failed episode: proposes, screens, confirms, and checks on episodes that passed."""

import os
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from msgspec.structs import replace

from fabula.agents.fix_proposer import FixesProposed, FixesRequested, FixProposer
from fabula.agents.models.choice import OFFLINE
from fabula.agents.models.model import Model, Prompt
from fabula.agents.registry import get_codec
from fabula.agents.roles import Role
from fabula.agents.validation import check_counts
from fabula.bus.errors import BadInput, BudgetExhausted
from fabula.bus.runtime.budget import Budget
from fabula.bus.runtime.epilogue import open_epilogue
from fabula.engine import defaults
from fabula.engine.episode_filter import EpisodeSelection
from fabula.engine.files import check_document_path, encode_document, write_private_file
from fabula.engine.forecast import CallEstimate, Forecast, forecast_fork, forecast_from_estimates, forecast_measure
from fabula.engine.fork_checks import check_fork
from fabula.engine.host import Host
from fabula.engine.logs import load_stored_log
from fabula.engine.role_resolver import RoleResolver
from fabula.lab.experiments.attribution_runner import Attribution
from fabula.lab.experiments.fix_candidates import CandidatePlanner, PlannedCandidate
from fabula.lab.experiments.fix_evidence import Evidence, build_evidence, collect_requests
from fabula.lab.experiments.fix_passing import PAIRS_PER_EPISODE, PassingChecker
from fabula.lab.experiments.fix_results import Fix, FixCandidate, PassingCheck
from fabula.lab.experiments.fix_screening import count_screening_forks, screen_candidates
from fabula.lab.experiments.fix_trials import FixTrials
from fabula.lab.experiments.results import Effect
from fabula.replay.effect import Arm, derive_sample_number

MAX_CANDIDATES, MIN_PAIRS, MAX_PAIRS = 8, 4, 1_000
_MAX_CONFIRMATIONS = 2  # each confirms a useless candidate with probability 2.5% at most
_PROPOSER_ROLE, _SCOPES = "proposer", ("general", "episode")
_BYTES_PER_TOKEN, _PROPOSAL_TOKENS = 4, 1_000


class FixOptions(NamedTuple):
    """The arguments of `attribute` that only the search takes."""

    model: str | None
    candidate_count: int
    pairs: int
    passing: EpisodeSelection | None
    out: str | Path | None
    force: bool

    def find_given_parameter(self) -> str | None:
        """Return the name of a parameter whose value is not its default."""
        values = {
            "fix_model": self.model is not None,
            "fix_out": self.out is not None,
            "fix_candidates": self.candidate_count != defaults.FIX_CANDIDATES,
            "fix_pairs": self.pairs != defaults.EFFECT_PAIRS,
            "passing": self.passing is not None,
        }
        return next((name for name, is_given in values.items() if is_given), None)


class FixSearch:
    """Call `prepare`, which makes no model call, then `measure_failure`, and after the attribution `find_fix`."""

    _checker: PassingChecker
    _failed_value: float

    def __init__(self, trials: FixTrials, options: FixOptions) -> None:
        """Raise BadInput if an option is invalid, or no model is selected."""
        check_counts(MAX_CANDIDATES, fix_candidates=options.candidate_count)
        check_counts(MAX_PAIRS, minimum=MIN_PAIRS, fix_pairs=options.pairs)
        check_document_path(options.out, force=options.force)
        self._trials, self._options, config = trials, options, trials.options.config
        resolver = RoleResolver(config)
        _, endpoint = config.resolve_endpoint(name := options.model or resolver.default_model, "`fix_model=`")
        choice = resolver.resolve_model(_PROPOSER_ROLE, name)
        if choice.id == OFFLINE and not options.model:
            raise BadInput("`fix=True` needs a model to propose fixes; give `fix_model=PROVIDER/NAME`, or FABULA_MODEL")
        self._model = Model(choice, Host(trials.runtime, config, {}).get_client(choice))
        self._supervision = resolver.resolve_supervision(Role({}), _PROPOSER_ROLE, endpoint)

    async def prepare(self) -> list[Forecast]:
        """Return the forecast of each stage. Raise BadInput if the search cannot run."""
        trials, options = self._trials, self._options
        if not collect_requests(trials.log):
            raise BadInput(
                f"no role of episode {trials.log.episode} calls a model, so `fix=True` has nothing to change"
            )
        if self._model.client:
            try:
                await self._model.client.open()
            except BadInput as error:
                raise BadInput(f"`fix_model=`: cannot use {self._model.name}: {error}") from None
        self._checker = await PassingChecker.create(trials, options.passing)
        await check_fork(plan := trials.plan_fix(trials.log, []), is_measured=True)
        count, episode_count = options.candidate_count, self._checker.episode_count
        screening_runs = max(count_screening_forks(n) + count_screening_forks(count - n) for n in range(count + 1))
        check_pairs = PAIRS_PER_EPISODE * episode_count + options.pairs if episode_count else 0
        runs = screening_runs + 2 * (options.pairs + check_pairs) * min(count, _MAX_CONFIRMATIONS)
        prompt = build_evidence(trials.log, trials.measure, 0, (), trials.log, count).prompt
        proposal = CallEstimate(self._model.choice, 1, sum(map(len, prompt)) // _BYTES_PER_TOKEN, _PROPOSAL_TOKENS)
        return [
            forecast_from_estimates(0, [proposal], trials.options.config, None),
            forecast_fork(plan, runs, None),
            forecast_measure(trials.measure, runs + 1 + len(self._checker.logs), trials.options.config),
        ]

    async def measure_failure(self) -> None:
        """Measure the episode. Raise BadInput if it has no value, or the best possible one."""
        trials, scale = self._trials, self._trials.measure.scale
        arm = await trials.measure_recording(trials.log)
        if arm.utility is None:
            raise BadInput(f"`fix=True` needs the value of episode {trials.log.episode}, which has none: {arm.failure}")
        if arm.utility == (scale.minimum if scale.lower_is_better else scale.maximum):
            raise BadInput(f"episode {trials.log.episode} has the best value, {arm.utility:g}; there is nothing to fix")
        self._failed_value = arm.utility

    async def find_fix(self, attribution: Attribution) -> Fix:
        """Run the search, and write the file if it confirms a fix."""
        trials, options = self._trials, self._options
        trials.model_calls += attribution.model_calls
        evidence = await self._collect_evidence(attribution)
        planner = CandidatePlanner(trials.log, evidence.roles, evidence.call_ids)
        proposed = await self._propose_fixes(evidence.prompt, list(planner.actions))
        planned = planner.plan_candidates(proposed.proposals, trials.plan_fix)
        candidates, ranking = await self._screen_candidates(planned)
        finalists = list[FixCandidate]()
        while ranking and len(finalists) < _MAX_CONFIRMATIONS and not trials.is_over_budget:
            index = ranking.pop(0)
            candidates[index] = finalist = await self._confirm_candidate(candidates[index], f"candidate {index + 1}")
            finalists.append(finalist)
            if finalist.status == "confirmed":
                break
            if finalist.status == "not_confirmed":  # a rival of its scope did no better in screening
                ranking.sort(key=lambda other: candidates[other].scope == finalist.scope)
        fix = Fix(
            status="none_found",
            note=_explain_absence(proposed, candidates),
            candidates=candidates,
            recorded_value=self._failed_value,
            diagnosis=proposed.diagnosis,
            model=self._model.name,
            stand_in=self._model.is_offline,
            model_calls=trials.model_calls - attribution.model_calls,
            is_over_budget=trials.is_over_budget,
        )
        if finalists:
            fix = self._add_finalist(fix, finalists[-1 if finalists[-1].status == "confirmed" else 0])
        if fix.status == "confirmed" and options.out:
            write_private_file(options.out, [encode_document(options.out, fix.interventions)], force=options.force)
            fix = replace(fix, file=os.fspath(options.out))
        is_unfinished = fix.is_over_budget and fix.status in ("none_found", "not_confirmed")
        return (
            replace(fix, note="the budget ended the search; raise it and run again to continue")
            if is_unfinished
            else fix
        )

    async def _collect_evidence(self, attribution: Attribution) -> Evidence:
        trials = self._trials
        forks = (Arm(fork.episode, fork.utility) for fork in attribution.forks)
        best = max(forks, key=self._compute_gain, default=None)
        sample = await load_stored_log(trials.runtime, best.episode) if best and self._compute_gain(best) > 0 else None
        causes = attribution.culprits or attribution.candidates or attribution.causes
        return build_evidence(
            trials.log, trials.measure, self._failed_value, causes, sample, self._options.candidate_count
        )

    async def _propose_fixes(self, prompt: Prompt, actions: Sequence[str]) -> FixesProposed:
        trials = self._trials
        if trials.remaining_calls == 0:
            trials.is_over_budget = True
            return FixesProposed()
        trials.report_progress("Proposing fixes", 0, 1)
        actor = FixProposer(self._model, prompt, actions)
        budgets = (*trials.options.config.limits.budgets, *Budget.create_shared(trials.remaining_calls))
        log, sample = trials.log, trials.derive_seed("proposal")
        arguments = (log.episode, get_codec(log.history.start.cast), self._supervision, budgets, sample)
        async with open_epilogue(trials.runtime.store, *arguments) as epilogue:
            try:
                (proposed,) = await epilogue.run_actor(actor, FixesRequested(self._options.candidate_count))
            except BudgetExhausted:
                proposed, trials.is_over_budget = FixesProposed(), True
        trials.model_calls += epilogue.usage.calls
        assert isinstance(proposed, FixesProposed)
        return proposed

    async def _screen_candidates(self, planned: Sequence[PlannedCandidate]) -> tuple[list[FixCandidate], list[int]]:
        """Return the scored candidates, and the indexes of the promising ones: the general ones first, by rank.

        The scopes are ranked separately, because a replaced result would usually win, and repairs no other episode.
        """
        trials, candidates = self._trials, [item.candidate for item in planned]
        plans = {index: item.plan for index, item in enumerate(planned) if item.plan}
        runner, completed = trials.create_runner(trials.plan_fix(trials.log, [])), list[Arm]()
        for index, plan in list(plans.items()):
            try:
                runner.watched_tools = await check_fork(plan, is_measured=True)
            except BadInput as error:
                candidates[index] = replace(candidates[index], status="invalid", reason=str(error))
                del plans[index]
        groups = [[index for index in plans if candidates[index].scope == scope] for scope in _SCOPES]
        fork_count, seed = sum(count_screening_forks(len(group)) for group in groups), trials.derive_seed("screening")

        async def run_sample(index: int, sample_index: int) -> Arm | None:
            if runner.is_exhausted or trials.remaining_calls == 0:
                return None
            trials.report_progress("Screening candidates", len(completed), fork_count)
            sample = derive_sample_number(trials.log.history, sample_index, seed)
            run = await runner.run_fork(plans[index], sample=sample, arm=f"candidate {index + 1}")
            completed.append(arm := await runner.evaluate(run, trials.measure))
            return arm

        ranking = list[int]()
        for group in groups:
            group_ranking, arms_by_index = await screen_candidates(group, run_sample, self._compute_gain)
            ranking += group_ranking
            for index, arms in arms_by_index.items():
                candidates[index] = _add_score(candidates[index], arms)
        trials.model_calls += runner.model_calls
        trials.is_over_budget |= bool(plans) and trials.remaining_calls == 0
        return candidates, ranking

    def _compute_gain(self, arm: Arm) -> float:
        """A crash is no gain, although it may satisfy a measure that only forbids an action."""
        gain = 0 if arm.utility is None else self._trials.compute_gain(arm.utility - self._failed_value)
        return min(gain, 0) if arm.program_error else gain

    async def _confirm_candidate(self, candidate: FixCandidate, label: str) -> FixCandidate:
        trials, pairs = self._trials, self._options.pairs
        result = await trials.measure_effect(
            f"Confirming {label}", [trials.log.episode], candidate.interventions, pairs
        )
        if not result or trials.get_verdict(result) != "better" or _count_added_crashes(result) > 0:
            return replace(candidate, status="not_confirmed", confirmation=result)
        check = PassingCheck(status="not_applicable", note="it replaces a result, so it applies to no other episode")
        if candidate.scope == "general":
            check = await self._checker.check_fix(candidate.interventions, self._failed_value, pairs, label)
        candidate = replace(candidate, confirmation=result, passing=check)
        return replace(candidate, status="harms_others" if check.status == "harmed" else "confirmed")

    def _add_finalist(self, fix: Fix, finalist: FixCandidate) -> Fix:
        fix = replace(fix, status=finalist.status, interventions=finalist.interventions, scope=finalist.scope)
        if not (result := finalist.confirmation):
            return fix
        note = finalist.passing.note if finalist.passing else self._explain_rejection(result)
        return replace(fix, note=note, effect=result.effect, low=result.low, high=result.high, passing=finalist.passing)

    def _explain_rejection(self, result: Effect) -> str:
        note = f"on {result.samples} fresh pairs, the best candidate was not significantly better than the control"
        if (crash_count := _count_added_crashes(result)) > 0:
            return f"the best candidate crashed the program in {crash_count} more of its fresh runs than the control"
        if result.failures:
            return f"{note}, and {result.failed_samples} more pairs failed ({next(iter(result.failures))})"
        if result.treated_mean is None or result.control_mean is None:
            return note
        note += f" (a mean of {result.treated_mean:.2f} against {result.control_mean:.2f})"
        arms = (pair.control for pair in result.pairs)
        is_rare = 2 * sum(self._compute_gain(arm) > 0 for arm in arms) > len(result.pairs)
        return note + "; most runs do better than this episode even without a change" * is_rare


def _count_added_crashes(result: Effect) -> int:
    return sum(bool(pair.treated.program_error) - bool(pair.control.program_error) for pair in result.pairs)


def _add_score(candidate: FixCandidate, arms: Sequence[Arm]) -> FixCandidate:
    values = [arm.utility for arm in arms if arm.utility is not None]
    problems = (arm.failure or (arm.program_error and f"the program crashed: {arm.program_error}") for arm in arms)
    return replace(
        candidate,
        score=fmean(values) if values else None,
        forks=[arm.episode for arm in arms],
        failed_forks=len(arms) - len(values),
        reason=next(filter(None, problems), ""),
    )


def _explain_absence(proposed: FixesProposed, candidates: Sequence[FixCandidate]) -> str:
    if proposed.failure:
        return f"the model gave no usable answer ({proposed.failure[:200]})"
    if all(candidate.status == "invalid" for candidate in candidates):
        return "every proposal was invalid" if candidates else "the model proposed nothing"
    if all(candidate.score is None for candidate in candidates):
        return "no screening fork gave a value"
    return "no candidate scored better than the failed episode"
