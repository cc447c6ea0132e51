"""Searches for the steps that caused a failure. Each fork is the one with the most information per model call."""

from collections import Counter
from collections.abc import Generator, Sequence
from typing import Literal, NamedTuple

import numpy as np

from fabula.policies.credit.cause_posterior import NO_PIN, CausePosterior, Causes, Evidence
from fabula.policies.credit.probes import Probe, Step, StepComparison
from fabula.policies.credit.recurring_causes import Recurrence, find_recurrence
from fabula.policies.credit.step_graph import MAX_CAUSES, StepGraph

StopReason = Literal["settled", "budget", "failures"]
_MIN_INFORMATION_BITS, _MAX_REQUIRED_BITS = 0.1, 0.2  # of the next fork, in a short search and in a long one
_SHORT_SEARCH_BISECTIONS = 3  # a search is short until it has the forks of this many bisections of the steps
_FORK_OVERHEAD_CALLS = 3  # forks are limited too, so even one without a model call has a cost
_FOCUS_STEP_COUNT = 8
_UNUSABLE_DISCOUNT = 0.3  # on the information of a probe, for each of its forks that was not evidence
_MAX_CONSECUTIVE_FAILURES = 8
_MIN_AGREEING_FORKS, _MAX_OUTLIER_SAMPLES, _MIN_OUTLIER_CONFIDENCE = 4, 8, 0.8
_MIN_OBSERVED_FORKS = 2  # of a probe, after which they predict the steps that it keeps
_MAX_NET_MISSES = 2  # after which a step is no longer expected to survive sharing or pinning


class ProbeResult(NamedTuple):
    """`gain` is the fork's improvement on the episode in the measure, or None if it has no value."""

    probe: Probe
    gain: float | None
    comparison: StepComparison = StepComparison()
    is_over_budget: bool = False

    @property
    def is_evidence(self) -> bool:
        return self.gain is not None and not self.comparison.is_void


class SearchResult(NamedTuple):
    graph: StepGraph
    results: Sequence[ProbeResult]
    stopped: StopReason


class OutlierSearch:
    """Searches for a later step without which the forks that keep `causes` agree on another wrong answer.

    Such a step may have a cause in its request. No fork can then keep it without that cause, so the measure cannot
    test it. In this search, a fork passes if it changes the answer.
    """

    def __init__(self, graph: StepGraph, results: Sequence[ProbeResult], causes: Causes) -> None:
        self._graph, self._results, self._causes = graph, results, causes.suspects
        threshold, last_cause = _compute_pass_threshold(results), max(causes.suspects, default=len(graph.steps))
        failures = [
            result._replace(gain=float(bool(result.comparison.answer_key)))
            for result in (results if last_cause < len(graph.steps) and not causes.needs_all else ())
            if result.is_evidence and (result.gain or 0) <= threshold and result.probe.pinned is None
            if set(causes.suspects).isdisjoint(result.comparison.absent)
        ]
        counts = Counter(result.comparison.answer_key for result in failures if result.gain)
        # A less frequent answer comes from a new mistake, which is not evidence about the episode's steps.
        usable_keys = {"", *(key for key, count in counts.items() if count == max(counts.values()))}
        self._usable = [result for result in failures if result.comparison.answer_key in usable_keys]
        self._posterior = CausePosterior(graph, list_evidence(graph, self._usable), max_causes=1)
        self._index = int(self._posterior.compute_step_probabilities().argmax())
        comparisons = [result.comparison for result in failures if self._index > last_cause]
        self._answer_counts = Counter(item.answer_key for item in comparisons if self._index in item.absent)

    def get_outlier(self) -> Causes:
        """`suspects` has one step, or none."""
        outlier = self._posterior.select_causes()
        is_located = outlier.suspects == [self._index] and outlier.confidence >= _MIN_OUTLIER_CONFIDENCE
        return outlier if is_located and self._count_missing_forks() <= 0 else Causes([], 1)

    def select_probe(self) -> Probe | None:
        """Locate the step, and then sample it. Return None once the forks agree, or are unlikely to."""
        probe, missing_count = Probe(self._index), self._count_missing_forks()
        sample_count = max(self._answer_counts.total(), sum(result.probe == probe for result in self._results))
        if not any(self._answer_counts) or missing_count > max(_MAX_OUTLIER_SAMPLES - sample_count, 0):
            return None
        locating_probe = _select_probe(self._graph, self._results, self._usable, self._posterior, self._causes)
        return locating_probe or (probe if missing_count > 0 else None)

    def _count_missing_forks(self) -> int:
        """Return how many more must agree, for another answer to have a majority and far outnumber the episode's."""
        counts = self._answer_counts
        agreeing_count = max((count for key, count in counts.items() if key), default=0)
        return max(_MIN_AGREEING_FORKS + 2 * counts[""], counts.total() - agreeing_count + 1) - agreeing_count


def search_causes(steps: Sequence[Step], budget: int) -> Generator[Probe, ProbeResult, SearchResult]:
    """Yield up to `budget` probes, and receive the result of each."""
    graph, results = StepGraph(steps), list[ProbeResult]()
    while probe := _select_next_probe(graph, results):
        if len(results) == budget:
            return SearchResult(graph, results, "budget")
        results.append((yield probe))
        if results[-1].is_over_budget:
            return SearchResult(graph, results[:-1], "budget")
        if sum(result.gain is None for result in results[-_MAX_CONSECUTIVE_FAILURES:]) == _MAX_CONSECUTIVE_FAILURES:
            return SearchResult(graph, results, "failures")
    return SearchResult(graph, results, "settled")


def list_evidence(
    graph: StepGraph, results: Sequence[ProbeResult], *, failed_as_passed: bool | None = None
) -> list[Evidence]:
    """Return the episode itself, and then each usable fork. `failed_as_passed` imputes those without a value."""
    usable = [result for result in results if result.is_evidence]
    threshold, proven_pins = _compute_pass_threshold(results), _list_proven_pins(results)
    evidence = [Evidence(graph.mark_kept(Probe(len(graph.steps))), has_passed=False)]
    for probe, gain, comparison, _ in usable:
        pin = NO_PIN if probe.pinned in comparison.absent else _get_unproven_pin(probe, proven_pins)
        evidence.append(Evidence(graph.mark_kept(probe, comparison.absent), (gain or 0) > threshold, comparison, pin))
    for probe in (result.probe for result in results if result.gain is None):
        if failed_as_passed is not None:
            pin = NO_PIN if failed_as_passed else _get_unproven_pin(probe, proven_pins)
            evidence.append(Evidence(graph.mark_kept(probe), failed_as_passed, unproven_pin=pin))
    return evidence


def find_recurring_cause(graph: StepGraph, results: Sequence[ProbeResult], causes: Causes) -> Recurrence | None:
    threshold = _compute_pass_threshold(results)
    usable = (result for result in results if result.is_evidence and result.probe.pinned is None)
    return find_recurrence(graph, causes.suspects, [(item.probe, (item.gain or 0) > threshold) for item in usable])


def _list_proven_pins(results: Sequence[ProbeResult]) -> set[int | None]:
    threshold = _compute_pass_threshold(results)
    passed = (result for result in results if result.is_evidence and (result.gain or 0) > threshold)
    return {result.probe.pinned for result in passed if result.probe.pinned not in result.comparison.absent}


def _get_unproven_pin(probe: Probe, proven_pins: set[int | None]) -> int:
    return NO_PIN if probe.pinned is None or probe.pinned in proven_pins else probe.pinned


def _compute_pass_threshold(results: Sequence[ProbeResult]) -> float:
    """Return the gain that best separates the forks from the episode, whose gain is 0, by Otsu's method."""
    values = np.sort([0, *(max(result.gain or 0, 0) for result in results if result.is_evidence)])
    if not values[-1]:
        return 0
    low_counts = np.arange(1, len(values))
    separations = np.cumsum(values - values.mean())[:-1] ** 2 / (low_counts * (len(values) - low_counts))
    return float(values[separations.argmax()])


def _select_next_probe(graph: StepGraph, results: Sequence[ProbeResult]) -> Probe | None:
    posterior = CausePosterior(graph, list_evidence(graph, results))
    usable = [result for result in results if result.is_evidence]
    if probe := _select_probe(graph, results, usable, posterior):
        return probe
    causes = posterior.select_causes()
    if recurrence := find_recurring_cause(graph, results, causes):
        return recurrence.select_probe(graph)
    return OutlierSearch(graph, results, causes).select_probe()


def _select_probe(
    graph: StepGraph,
    results: Sequence[ProbeResult],
    usable: Sequence[ProbeResult],
    posterior: CausePosterior,
    kept_causes: Sequence[int] = (),
) -> Probe | None:
    """Return None once no fork that keeps `kept_causes` is expected to inform `posterior`, which is from `usable`."""
    likeliest = np.argsort(-posterior.compute_step_probabilities(), kind="stable")[:_FOCUS_STEP_COUNT]
    probes, unreliable = graph.list_probes(likeliest.tolist()), _list_unreliable_steps(graph, results)
    probes = [probe for probe in probes if probe.pinned not in unreliable and _keeps_causes(graph, probe, kept_causes)]
    proven_pins = _list_proven_pins(results)
    kept = np.array([graph.mark_kept(probe) for probe in probes])
    pins = np.array([_get_unproven_pin(probe, proven_pins) for probe in probes])
    # A cut in a concurrent program also drops the earlier tool calls that were still running.
    dropped = {
        probe.cut: [index for index in comparison.absent if index < probe.cut] for probe, _, comparison, _ in results
    }
    for row, probe in zip(kept, probes, strict=True):
        row[dropped.get(probe.cut, [])] = False
        row[[index for index in unreliable if index >= probe.cut]] = False
        # A step may come out the same in every fork, or never survive its sharing.
        observed = [graph.mark_kept(probe, result.comparison.absent) for result in usable if result.probe == probe]
        if len(observed) >= _MIN_OBSERVED_FORKS:
            row[:] = (row | np.all(observed, axis=0)) & np.any(observed, axis=0)
    unusable_counts = Counter(result.probe for result in results) - Counter(result.probe for result in usable)
    discounts = [_UNUSABLE_DISCOUNT ** unusable_counts[probe] for probe in probes]
    information = posterior.compute_information(kept, pins) * discounts
    costs = _FORK_OVERHEAD_CALLS + (~kept[:, : len(graph.steps)] & ~graph.is_tool).sum(axis=1)
    relative_length = len(usable) / (_SHORT_SEARCH_BISECTIONS * np.log2(len(graph.steps) + MAX_CAUSES))
    required_bits = np.clip(_MIN_INFORMATION_BITS * relative_length, _MIN_INFORMATION_BITS, _MAX_REQUIRED_BITS)
    scores = np.where(information >= required_bits, information / costs, 0)
    return probes[int(scores.argmax())] if scores.any() else None


def _keeps_causes(graph: StepGraph, probe: Probe, causes: Sequence[int]) -> bool:
    return not causes or (probe.pinned is None and not probe.repairs and all(graph.mark_kept(probe)[list(causes)]))


def _list_unreliable_steps(graph: StepGraph, results: Sequence[ProbeResult]) -> list[int]:
    """Return the steps that forks have failed to keep, such as those with a dependency that the log does not show."""
    net_misses = np.zeros(len(graph.steps))
    for probe, _, comparison, _ in results:
        absent = set(comparison.absent)
        for index in (*probe.shared, *([] if probe.pinned is None else [probe.pinned])):
            net_misses[index] += 1 if index in absent or (comparison.is_void and index == probe.pinned) else -0.5
    return np.flatnonzero(net_misses >= _MAX_NET_MISSES).tolist()
