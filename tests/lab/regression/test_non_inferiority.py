import pytest

from fabula.lab.regression.non_inferiority import find_failure, is_near_margin
from support.experiment_results import build_comparison, build_task


@pytest.mark.parametrize(
    ("low", "high", "expected"),
    [
        (-0.1, 0.1, None),
        (-0.08, -0.02, None),
        (-0.11, 0.5, "too little evidence: it may be worse by up to 0.110"),
        (-0.3, -0.05, "The candidate is worse, perhaps by up to 0.300"),
        (-0.3, -0.2, "worse than the baseline by more than the margin"),
    ],
)
def test_whole_interval_must_be_within_the_margin_in_either_direction(low, high, expected):
    failure = find_failure(build_comparison([], low=low, high=high), 0.1)
    assert failure is None if expected is None else expected in failure
    assert failure == find_failure(build_comparison([], low=-high, high=-low, lower_is_better=True), 0.1)


@pytest.mark.parametrize("fields", [{"low": None, "high": None}, {"stopped": "budget"}, {"stopped": "failures"}])
def test_unbounded_or_unfinished_comparison_fails(fields):
    assert "too little evidence" in find_failure(build_comparison([], **fields), 0.1)


def test_result_is_near_the_margin_only_if_its_samples_vary():
    constant, noisy = (
        [build_task(str(index), 0.5, 0.5 + noise * (-1) ** index) for index in range(20)] for noise in (0, 0.3)
    )
    assert [is_near_margin(build_comparison(tasks, low=-0.14), 0.15) for tasks in (constant, noisy)] == [False, True]
    assert not is_near_margin(build_comparison(noisy, low=-0.14), 0.5)
