"""The posterior over the sets of suspects that may have caused a failure.

A hypothesis is a set of suspects, with the rule that a fork fails if it keeps *any* of them, or only if it keeps *all*.
Other forks pass at an unknown rate. The hypothesis of no cause has one pass rate for every fork.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import special

from fabula.policies.credit.finding import MIN_CONFIDENCE
from fabula.policies.credit.probes import StepComparison
from fabula.policies.credit.step_graph import MAX_CAUSES, StepGraph

NO_PIN = -1
_BEAM_WIDTH = 6  # the hypotheses of each size and rule that are extended by another suspect
_MAX_PREDICTING_HYPOTHESES = 2_000
_MIN_FURTHER_CAUSE_PROBABILITY = 0.65
_NO_CAUSE_PRIOR, _SINGLE_CAUSE_PRIOR, _PAIR_PRIOR, _PRIOR_DECAY = 0.4, 0.45, 0.07, 0.3
_ERROR_WEIGHT = 2.0  # the prior weight of a tool's error, relative to another result
_REPAIR_SHARE = 0.3  # of the prior weight of all suspects
_ERROR_REPLY_ODDS = 3.0  # that a wrong response to a tool's error needed that error

# Discrete priors, as {rate: probability}.
_PASS_RATES = {0.95: 0.45, 0.8: 0.3, 0.55: 0.17, 0.25: 0.08}  # of a fork without the cause
_RESULT_LEAK_RATES = {0.005: 0.9, 0.1: 0.1}  # of a fork that passes although it keeps a wrong result
_REPAIR_LEAK_RATES = {0.005: 0.6, 0.2: 0.4}  # or a wrong prompt or tool
_NO_CAUSE_RATES = {0.005: 0.3, 0.2: 0.2, 0.5: 0.3, 0.8: 0.2}
_CAUSE_REPEAT_RATES = {0.03: 0.65, 0.3: 0.3, 0.7: 0.05}  # of the same result for the same request
_RESPONSE_REPEAT_RATES = {0.03: 0.45, 0.5: 0.1, 0.97: 0.45}
_TOOL_REPEAT_RATES = {0.03: 0.25, 0.5: 0.05, 0.97: 0.7}


class Evidence(NamedTuple):
    """One run: which suspects it `kept`, and whether it was better than the episode. See `predict_failures`."""

    kept: np.ndarray
    has_passed: bool
    comparison: StepComparison = StepComparison()
    unproven_pin: int = NO_PIN


class Hypotheses(NamedTuple):
    """One row each. `members` is padded to `MAX_CAUSES` columns by repeating a suspect."""

    members: np.ndarray
    needs_all: np.ndarray  # a fork fails only if it keeps all the members
    log_weights: np.ndarray
    pass_rates: np.ndarray  # the posterior means, without the cause and with it
    leak_rates: np.ndarray

    def select(self, rows: np.ndarray | np.intp) -> Hypotheses:
        return Hypotheses(*(column[rows] for column in self))


class Causes(NamedTuple):
    """`suspects` is in the order of the steps, and is empty if no step is probably a cause."""

    suspects: list[int]
    confidence: float
    needs_all: bool = False


def predict_failures(
    kept: np.ndarray, unproven_pins: np.ndarray, members: np.ndarray, needs_all: np.ndarray
) -> np.ndarray:
    """Return whether each run (a row of `kept`) has the cause of each hypothesis.

    A pinned response may merely repeat an earlier mistake. So until a fork has passed with it, the pin is *unproven*,
    and only the hypotheses in which that response needs other causes expect such a fork to pass.
    """
    has_member = kept[:, members]
    has_cause: np.ndarray = np.where(needs_all, has_member.all(axis=2), has_member.any(axis=2))
    pins = unproven_pins[rows := unproven_pins != NO_PIN]
    has_cause[rows] |= ~(needs_all & (members == pins[:, None, None]).any(axis=2))
    return has_cause


class CausePosterior:
    """`hypotheses` are sorted by their `probabilities`, which sum to 1 with `no_cause_probability`."""

    def __init__(self, graph: StepGraph, evidence: Sequence[Evidence], max_causes: int = MAX_CAUSES) -> None:
        self._graph, self._kept = graph, np.array([item.kept for item in evidence])
        self._has_passed = np.array([item.has_passed for item in evidence])
        self._unproven_pins = np.array([item.unproven_pin for item in evidence])
        self._prior_weights = _compute_prior_weights(graph)
        self._repeat_evidence = _compute_repeat_evidence(graph, [item.comparison for item in evidence])
        hypotheses = self._enumerate_hypotheses(max_causes)
        pass_count = self._has_passed.sum(keepdims=True)
        failure_count = len(evidence) - 1 - pass_count  # the episode was selected for failing, so it does not count
        no_cause_evidence, no_cause_rates = _fit_rate(_NO_CAUSE_RATES, pass_count, failure_count)
        self.hypotheses = hypotheses.select(np.argsort(-hypotheses.log_weights, kind="stable"))
        weights = special.softmax([*self.hypotheses.log_weights, math.log(_NO_CAUSE_PRIOR) + no_cause_evidence[0]])
        self.probabilities, self.no_cause_probability = weights[:-1], float(weights[-1])
        self._no_cause_rate = float(no_cause_rates[0])

    def compute_step_probabilities(self) -> np.ndarray:
        """Return the probability that each step is a cause, by its result, its prompt or its tool."""
        steps = np.sort(self._graph.suspect_steps[self.hypotheses.members], axis=1)
        weights = (np.diff(steps, axis=1, prepend=-1) > 0) * self.probabilities[:, None]
        return np.bincount(steps.ravel(), weights.ravel(), len(self._graph.steps))

    def select_causes(self) -> Causes:
        """Return the probable steps, as the suspects of the most probable hypothesis that includes all of them."""
        probabilities, suspect_steps = self.compute_step_probabilities(), self._graph.suspect_steps
        threshold = np.clip(probabilities.max(), MIN_CONFIDENCE, _MIN_FURTHER_CAUSE_PROBABILITY)
        steps, member_steps = np.flatnonzero(probabilities >= threshold), suspect_steps[self.hypotheses.members]
        rows = (member_steps[:, :, None] == steps).any(axis=1).all(axis=1)
        if not (steps.size and self._has_passed.any() and rows.any()):
            return Causes([], self.no_cause_probability)
        best = self.hypotheses.select(rows.argmax())
        suspects = {item for item in best.members.tolist() if suspect_steps[item] in steps}
        confidence = float(self.probabilities[rows].sum())
        return Causes(sorted(suspects, key=suspect_steps.item), confidence, bool(best.needs_all))

    def compute_information(self, kept: np.ndarray, unproven_pins: np.ndarray) -> np.ndarray:
        """Return the bits that a fork's outcome is expected to give about the hypothesis, for each row of `kept`."""
        top = self.hypotheses.select(np.arange(min(_MAX_PREDICTING_HYPOTHESES, len(self.probabilities))))
        has_cause = predict_failures(kept, unproven_pins, top.members, top.needs_all)
        rates = np.where(has_cause, top.leak_rates, top.pass_rates)
        rates = np.column_stack([rates, np.full(len(kept), self._no_cause_rate)])
        weights = np.append(self.probabilities[:_MAX_PREDICTING_HYPOTHESES], self.no_cause_probability)
        weights /= weights.sum()
        return _compute_entropy(rates @ weights) - _compute_entropy(rates) @ weights  # type: ignore[no-any-return]

    def _enumerate_hypotheses(self, max_causes: int) -> Hypotheses:
        suspect_steps = self._graph.suspect_steps
        singles = self._score(np.arange(len(suspect_steps))[:, None], needs_all=False)
        groups = [singles]
        for needs_all in (False, True):
            smaller = singles
            for size in range(2, max_causes + 1):
                beam = smaller.members[np.argsort(-smaller.log_weights, kind="stable")[:_BEAM_WIDTH], : size - 1]
                additions = np.tile(np.arange(len(suspect_steps)), len(beam))
                members = np.sort(np.column_stack([beam.repeat(len(suspect_steps), axis=0), additions]), axis=1)
                has_distinct_steps = np.diff(np.sort(suspect_steps[members], axis=1), axis=1).all(axis=1)
                if not has_distinct_steps.any():
                    break
                groups.append(
                    smaller := self._score(np.unique(members[has_distinct_steps], axis=0), needs_all=needs_all)
                )
        return Hypotheses(*map(np.concatenate, zip(*groups, strict=True)))

    def _score(self, members: np.ndarray, *, needs_all: bool) -> Hypotheses:
        rules, size = np.full(len(members), needs_all), members.shape[1]
        has_cause = predict_failures(self._kept, self._unproven_pins, members, rules)
        leak_counts, failure_counts = has_cause[self._has_passed].sum(axis=0), has_cause[~self._has_passed].sum(axis=0)
        pass_evidence, pass_rates = _fit_rate(
            _PASS_RATES, self._has_passed.sum() - leak_counts, (~self._has_passed).sum() - failure_counts
        )
        leak_evidence, leak_rates = np.where(
            (members >= len(self._graph.steps)).any(axis=1),
            _fit_rate(_REPAIR_LEAK_RATES, leak_counts, failure_counts),
            _fit_rate(_RESULT_LEAK_RATES, leak_counts, failure_counts),
        )
        log_weights = np.log(self._compute_priors(members, needs_all=needs_all)) + pass_evidence + leak_evidence
        log_weights += self._repeat_evidence[members].sum(axis=1)
        padded = np.pad(members, ((0, 0), (0, MAX_CAUSES - size)), mode="edge")
        return Hypotheses(padded, rules, log_weights, pass_rates, leak_rates)

    def _compute_priors(self, members: np.ndarray, *, needs_all: bool) -> np.ndarray:
        size, weights, steps = members.shape[1], self._prior_weights, self._graph.steps
        mass = _SINGLE_CAUSE_PRIOR if size == 1 else _PAIR_PRIOR * _PRIOR_DECAY ** (size - 2)
        priors: np.ndarray = mass * math.factorial(size) * weights[members].prod(axis=1)
        for row, (first, second) in enumerate(members.tolist() if needs_all and size == 2 else ()):
            # No fork can keep the response without the error, so only the prior separates these two hypotheses.
            if second < len(steps) and steps[first].is_error and first in steps[second].inputs:
                priors[row] = _ERROR_REPLY_ODDS * _SINGLE_CAUSE_PRIOR * weights[second]
        return priors


def _compute_prior_weights(graph: StepGraph) -> np.ndarray:
    """Each repair has the same weight, which the steps that it applies to share."""
    results = np.array([_ERROR_WEIGHT if step.is_error else 1 for step in graph.steps])
    if not graph.repairable:
        return results / results.sum()
    repairs = np.array([graph.steps[index].repair for index in graph.repairable])
    shares = 1 / np.bincount(repairs)[repairs]
    return np.concatenate([(1 - _REPAIR_SHARE) * results / results.sum(), _REPAIR_SHARE * shares / shares.sum()])


def _compute_repeat_evidence(graph: StepGraph, comparisons: Sequence[StepComparison]) -> np.ndarray:
    """Return each suspect's log Bayes factor. A result that its request always gets only passes an error on."""
    counts: dict[bool, np.ndarray] = defaultdict(lambda: np.zeros(len(graph.steps)))
    for comparison in comparisons:
        counts[True][list(comparison.repeated)] += 1
        counts[False][list(comparison.changed)] += 1
    as_cause, as_tool, as_response = (
        _fit_rate(prior, counts[True], counts[False])[0]
        for prior in (_CAUSE_REPEAT_RATES, _TOOL_REPEAT_RATES, _RESPONSE_REPEAT_RATES)
    )
    return np.pad(as_cause - np.where(graph.is_tool, as_tool, as_response), (0, len(graph.repairable)))


def _fit_rate(prior: dict[float, float], hits: np.ndarray, misses: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the log marginal likelihood of each pair of counts, and the posterior mean of its rate."""
    rates = np.array(list(prior))
    logits = np.log(list(prior.values())) + np.outer(hits, np.log(rates)) + np.outer(misses, np.log1p(-rates))
    totals = np.logaddexp.reduce(logits, axis=1)
    return totals, np.exp(logits - totals[:, None]) @ rates


def _compute_entropy(rates: np.ndarray) -> np.ndarray:
    return (special.entr(rates) + special.entr(1 - rates)) / math.log(2)  # type: ignore[no-any-return]
