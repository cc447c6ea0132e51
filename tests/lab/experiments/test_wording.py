"""The sentences that describe an experiment's result."""

import pytest

from fabula.lab.experiments import wording
from support.experiment_results import build_ablation, build_comparison, build_row

NO_INTERVAL = {"low": None, "high": None, "detectable_effect": None, "significant": False}


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, "is better than the baseline: success changes by +0.250 (95% interval +0.100 to +0.400), and this run"),
        ({"effect": -0.25}, "is worse than"),
        ({"lower_is_better": True}, "is worse than the baseline: success, where lower is better, changes"),
        ({"lower_is_better": True, "effect": -0.25}, "is better than"),
        ({"significant": False}, "is not shown to be better or worse"),
        ({"significant": False}, "could detect a change of about 0.200."),
        (NO_INTERVAL, "+0.250 (too few samples for an interval)."),
        ({"effect": None, "failed_samples": 2}, "There is no answer, because every pair failed."),
        ({"effect": None}, "no pair has run"),
    ],
)
def test_answer_states_the_direction_and_the_detectable_effect(fields, expected):
    assert expected in build_comparison([], **fields).answer


def test_ablation_answer_names_the_largest_effects():
    rows = [build_row(f"no {name}", effect=-size) for size, name in enumerate("abcd", 1)]
    rows += [build_row("new judge"), build_row("no e", significant=False, detectable_effect=0.5)]
    assert build_ablation(rows).answer == (
        "On success, “no d”, “no c”, “no b” and 1 more are worse than the full cast; “new judge” is better than the "
        "full cast; no other variant is shown to be better or worse, and this run could detect a change of about 0.500."
    )


def test_values_keep_their_significant_digits():
    values = [0.1 + 0.2 - 0.3, -0.00042, 0.25, -12_345.6, None]
    expected = ["+0.000", "-0.00042", "+0.250", "-12,346", "-"]
    assert [wording.format_value(value, signed=True) for value in values] == expected


def test_failure_note_has_the_most_frequent_reasons():
    failures = {f"treated: error {count}": count for count in range(1, 7)}
    (note,) = wording.describe_failures(build_row("no memory", failed_samples=21, failures=failures))
    assert "21 pairs, with 6 × treated: error 6; 5 ×" in note and "; 2 other reasons. If failing depends" in note
