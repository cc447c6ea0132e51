"""The search for causes, against simulated forks."""

import random

import pytest
from hypothesis import given, strategies as st

from fabula.policies.credit.cause_search import ProbeResult, SearchResult, search_causes
from fabula.policies.credit.conclusions import clip_intervals
from fabula.policies.credit.finding import Culprit, Finding
from fabula.policies.credit.gain_estimate import estimate_gain
from fabula.policies.credit.probes import Probe, Step, StepComparison
from fabula.policies.credit.step_conclusions import attribute_to_steps
from fabula.policies.credit.step_graph import StepGraph


def build_chain(step_count):
    return [Step(inputs=(index - 1,) if index else (), can_pin=True) for index in range(step_count)]


def run_search(steps, compute_gain, budget=48, compute_answer_key=lambda _: ""):
    """The functions receive the indexes of the steps that a fork keeps. Return the finding and the fork count."""
    search, result = search_causes(steps, budget), None
    try:
        while True:
            probe = search.send(result)
            kept = {*range(probe.cut), *probe.shared, probe.pinned}
            absent = tuple(index for index in range(len(steps)) if index not in kept)
            result = ProbeResult(probe, compute_gain(kept), StepComparison(absent, answer_key=compute_answer_key(kept)))
    except StopIteration as stop:
        suspects = [Culprit(f"agent{index}", index, str(index)) for index in range(len(steps))]
        return attribute_to_steps(stop.value, suspects), len(stop.value.results)


def list_turns(finding):
    return [culprit.turn for culprit in finding.culprits]


@pytest.mark.parametrize(("step_count", "cause"), [(1, 0), (9, 0), (9, 8), (200, 123)])
def test_single_cause_is_found_in_few_forks(step_count, cause):
    finding, fork_count = run_search(build_chain(step_count), lambda kept: float(cause not in kept))
    assert (list_turns(finding), finding.culprit.effect, finding.needs_human_review) == ([cause], 1, False)
    assert fork_count <= 24


@pytest.mark.parametrize("causes", [{1, 4}, {0, 2, 5}])
def test_independent_causes_that_each_suffice_are_all_found(causes):
    finding, _ = run_search([Step()] * 6, lambda kept: float(causes.isdisjoint(kept)))
    assert (list_turns(finding), finding.needs_all_corrections) == (sorted(causes), True)


def test_causes_that_fail_only_together_are_both_found():
    finding, _ = run_search(build_chain(8), lambda kept: float(not {2, 6} <= kept))
    assert (list_turns(finding), finding.needs_all_corrections) == ([2, 6], False)


def test_step_that_repeats_an_earlier_mistake_is_not_a_cause():
    finding, _ = run_search(build_chain(8), lambda kept: float(kept.isdisjoint(range(3, 8))))
    assert list_turns(finding) == [3]


@pytest.mark.parametrize("has_repair", [True, False])
def test_chance_passes_of_a_step_that_usually_fails_do_not_hide_its_prompt(has_repair):
    graph = StepGraph([Step(), Step(inputs=(0,), repair=0 if has_repair else None), Step(inputs=(1,))])
    changed, repeated = StepComparison(absent=(1, 2), changed=(1,)), StepComparison(absent=(2,), repeated=(1,))
    results = [*[ProbeResult(Probe(1), 0, repeated)] * 7, *[ProbeResult(Probe(1), 1, changed)] * 3]
    results += [ProbeResult(Probe(2), 0, StepComparison(absent=(2,)))] * 3
    results += [ProbeResult(Probe(1, repairs=(0,)), 1, changed)] * 3 * has_repair
    suspects = [Culprit("agent", index, name) for index, name in enumerate(["first", "response", "last", "prompt"])]
    finding = attribute_to_steps(SearchResult(graph, results, "settled"), suspects[: len(graph.suspect_steps)])
    assert (finding.culprit.event, finding.needs_human_review) == (
        ("prompt", False) if has_repair else ("response", True)
    )
    assert ("only 3 of 10 replays" in finding.note) != has_repair


def run_search_with_answers(compute_answer_key):
    """Step 2 causes the failure, and every later step has it in its request."""
    return run_search(build_chain(8), lambda kept: float(kept.isdisjoint(range(2, 8))), 48, compute_answer_key)[0]


@pytest.mark.parametrize("outlier", [3, 5, 7])
def test_later_outlier_that_changed_the_wrong_answer_is_named_for_review(outlier):
    finding = run_search_with_answers(lambda kept: "" if outlier in kept else "usual answer")
    assert (list_turns(finding), finding.needs_all_corrections) == ([2, outlier], True)
    assert finding.needs_human_review and finding.note.startswith(f"{outlier} is named because")
    assert finding.culprits[1].effect is None and finding.chances[f"agent{outlier}"] > 0.5


def test_answer_that_differs_in_every_sample_gives_no_outlier():
    rng = random.Random(0)
    finding = run_search_with_answers(lambda kept: "" if 7 in kept else str(rng.random()))
    assert (list_turns(finding), finding.needs_human_review) == ([2], False)


def test_answer_that_is_as_common_as_another_is_rarely_an_outlier():
    rng, answer_keys = random.Random(0), ["", "other answer"]
    findings = [run_search_with_answers(lambda kept: "" if 7 in kept else rng.choice(answer_keys)) for _ in range(10)]
    assert sum(len(finding.culprits) > 1 for finding in findings) <= 2


def test_noisy_continuous_measure_gives_the_true_effect():
    rng = random.Random(0)
    finding, _ = run_search(build_chain(8), lambda kept: 3 * (5 not in kept) + rng.gauss(0, 0.4))
    low, high = finding.culprit.interval
    assert list_turns(finding) == [5] and 2 < low < 3 < high < 4


def test_coin_flip_outcomes_rarely_give_a_confident_cause():
    rng = random.Random(0)
    findings = [run_search(build_chain(6), lambda _: float(rng.random() < 0.5))[0] for _ in range(10)]
    assert sum(not finding.needs_human_review for finding in findings) <= 2


def test_failed_replays_that_could_change_the_answer_need_review():
    finding, _ = run_search(build_chain(8), lambda kept: None if 3 in kept and 6 not in kept else float(3 not in kept))
    assert finding.needs_human_review and 3 in [item.turn for item in finding.culprits + finding.candidates]


def test_search_stops_if_every_replay_fails():
    finding, fork_count = run_search(build_chain(8), lambda _: None)
    assert (finding.culprits, fork_count, "kept failing" in finding.note) == ([], 8, True)


@given(st.lists(st.booleans(), min_size=1, max_size=30), st.lists(st.booleans(), max_size=30))
def test_interval_of_binary_gain_contains_the_effect_and_stays_in_range(corrected, faulty):
    effect, (low, high) = estimate_gain([1.0, *map(float, corrected)], [0.0, *map(float, faulty)])
    assert -1 <= low <= effect <= high <= 1 and low < high


def test_intervals_are_clipped_to_the_range_of_the_measure():
    finding = Finding(culprits=[Culprit("a", 1, "e", interval=(0.2, 1.6))], preventability_intervals={"a": (-1.5, 0.5)})
    clipped = clip_intervals(finding, 1)
    assert (clipped.culprit.interval, clipped.preventability_intervals) == ((0.2, 1), {"a": (-1, 0.5)})
