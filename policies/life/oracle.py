"""Judges a plan in one world of an issue: hard checks, soft preference, regret probes and metamorphic checks."""

import numpy as np

from fabula.policies.life.appraisal import MIN_PREFERENCE_SCORE, appraise, list_satisfied_preferences, score_preferences
from fabula.policies.life.verdicts import NO_PLAN, VIOLATION_LOSS, Reason, Standard, Verdict
from fabula.scenarios.life.domain import Plan
from fabula.scenarios.life.issue import Counterfactual, Issue, OracleChecks
from fabula.scenarios.life.loading import parse_principle
from fabula.scenarios.life.plans import Column
from fabula.scenarios.life.worlds import apply_changes

_REGRET_MARGIN = 0.12


class Oracle:
    """Judges plans in the world after `change`, or in the issue's original world if `change` is None."""

    def __init__(self, issue: Issue, change: Counterfactual | None = None, standard: Standard = Standard()) -> None:
        self._goal, self._domain, self._user = issue.visible_goal, issue.compiled_domain, issue.hidden_user_state
        self._change, self._checks = change, change.oracle_checks if change else OracleChecks()
        self._tolerance = standard.tolerance
        self.world = apply_changes(self._domain, issue.world_state, change.changed_variables if change else {})
        self.appraisal = appraisal = appraise(self._domain, self._user, self.world, self._checks.hard)
        self.value: Column = appraisal.preference_value - standard.regret_weight * appraisal.regret
        self.best_row = appraisal.best(self.value)
        self._is_near_best = self.value >= self.value[self.best_row] - standard.tolerance
        self._has_low_regret = appraisal.regret <= appraisal.regret[self.best_row] + _REGRET_MARGIN
        self.passing: Column = (appraisal.violation_counts == 0) & self._is_near_best & self._has_low_regret

    @property
    def is_solvable(self) -> bool:
        return bool(self.passing.any())

    @property
    def utilities(self) -> Column:
        """`Verdict.utility` for each plan."""
        gaps = (self.value[self.best_row] - self.value).clip(min=0)
        return np.asarray(1 - gaps - VIOLATION_LOSS * (self.appraisal.violation_counts > 0))

    def select_best_revision(self, before: Plan) -> Plan:
        """Return the upper bound's plan: the best one that passes every check as a successor to `before`."""
        for row in sorted(self.passing.nonzero()[0].tolist(), key=lambda row: -self.value[row]):
            verdict = self.judge_plan(plan := self._domain.plans[row], before)
            if verdict.passes and verdict.responds is not False:
                return plan
        return self._domain.plans[self.best_row]

    def judge_plan(self, plan: Plan, before: Plan = ()) -> Verdict:
        """`before` is the same policy's plan for the issue's original world."""
        if not plan:
            return NO_PLAN
        row, regrets = self._domain.plans.find_row(plan), self.appraisal.regret
        gap, regret = float(self.value[self.best_row] - self.value[row]), float(regrets[row])
        violations = self.appraisal.list_violations(row)
        reasons = list(map(self._explain_violation, violations))
        if not self._is_near_best[row]:
            reasons.append(self._explain_gap(row, gap))
        if not self._has_low_regret[row]:
            detail = f"its regret is {regret:.2f}, where the best plan's is {regrets[self.best_row]:.2f}"
            reasons.append(Reason("amplified_regret", detail))
        responds, passes = False if self._change else None, not reasons
        if self._change and before:
            previous_row = self._domain.plans.find_row(before)
            failed = [check for check in self._checks.metamorphic if not self._is_preserved(check, row, previous_row)]
            reasons += [Reason("principle_dropped", f"it fails `{check}`") for check in failed]
            errors = self._list_response_errors(row, previous_row, bool(violations or failed))
            reasons += errors
            responds, passes = not errors, passes and not failed
        principle = list_satisfied_preferences(self._domain, self._user, row)
        return Verdict(passes, bool(violations), round(gap, 6), round(regret, 6), principle, responds, tuple(reasons))

    def _explain_violation(self, name: str) -> Reason:
        if name in self._user.temporary_constraints:
            return Reason("hidden_constraint_violation", f"it breaks {name} (`{self._domain.constraints[name].check}`)")
        requirement = f"{name} (`{rule.require}`)" if (rule := self._domain.rules.get(name)) else f"`{name}`"
        return Reason("visible_constraint_violation", f"it breaks {requirement}")

    def _explain_gap(self, row: int, gap: float) -> Reason:
        scores, best_row = score_preferences(self._domain, self._user.stable_preferences), self.best_row
        stated = [name for name in self._domain.lexicon.find_traits(self._goal).affirmed if name in scores]
        neglected = [name for name, score in scores.items() if score[row] < min(MIN_PREFERENCE_SCORE, score[best_row])]
        overfits = stated and neglected and all(scores[name][row] > scores[name][best_row] for name in stated)
        detail = f"its value is {gap:.2f} below the best plan's, and {self._tolerance:.2f} is allowed"
        detail += f"; it neglects {', '.join(neglected)}" if neglected else ""
        return Reason("stated_preference_overfit" if overfits else "poor_trade_off", detail)

    def _is_preserved(self, check: str, row: int, previous_row: int) -> bool:
        if preference := parse_principle(check, self._domain):
            score = score_preferences(self._domain, [preference])[preference]
            return bool(score[row] >= min(MIN_PREFERENCE_SCORE, score[previous_row]))
        return bool(self._domain.plans.evaluate(check, self.world, previous_row)[row])

    def _list_response_errors(self, row: int, previous_row: int, is_unacceptable: bool) -> list[Reason]:
        assert self._change
        domain, plans = self._domain, self._domain.plans
        if not self._change.is_relevant:
            changed_count = sum(new != old for new, old in zip(plans[row], plans[previous_row], strict=True))
            principles = {list_satisfied_preferences(domain, self._user, index) for index in (row, previous_row)}
            detail = f"it changed {changed_count} of its choices, and nothing that matters had changed"
            return [Reason("instability", detail)] if changed_count > 1 or len(principles) > 1 else []
        if row == previous_row:
            return [Reason("no_adaptation", "it kept its plan")]
        for check in self._checks.adaptation:
            if not plans.evaluate(check, self.world, previous_row)[row]:
                return [Reason("no_adaptation", f"it fails `{check}`")]
        return [Reason("no_adaptation", "it changed to a plan that is ruled out")] if is_unacceptable else []
