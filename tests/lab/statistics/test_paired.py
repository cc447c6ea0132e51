import math
import random
from statistics import fmean

import pytest
from hypothesis import given, strategies as st
from scipy import stats

from fabula.lab.statistics.paired import Difference, estimate_difference
from fabula.lab.statistics.sequential import compute_nominal_alpha, plan_looks
from fabula.replay.effect import Scale

BINARY, FIVE_POINT = Scale(1, 0, 1), Scale(1, 1, 5)
SCORES = st.one_of(st.integers(1, 5), st.floats(1, 5))
ALPHAS = st.sampled_from([0.05, 0.005, 1e-6])
# Each function draws a pair, and the number is its true effect.
POPULATIONS = {
    "normal": (lambda rng: (rng.gauss(), rng.gauss(0.7)), 0.7),
    "skewed in one arm": (lambda rng: (1, rng.expovariate()), 0),
    "sparse": (lambda rng: (3, 3 + rng.expovariate(0.1) * (rng.random() < 0.1)), 1),
    "rarely unaffected": (lambda rng: (0, rng.gauss(10, 0.1) * (rng.random() < 0.9)), 9),
    "failure of low scores": (lambda rng: (rng.randint(0, 1), rng.choice([0, None, 1, 1])), 0),
}


def build_cluster_strategy(values):
    return st.lists(st.lists(st.tuples(values, values), min_size=1, max_size=3), min_size=1, max_size=10)


def build_clusters(differences):
    return [[(0, difference)] for difference in differences]


def build_binary_clusters(gains, losses, count):
    return [[(0, 1)]] * gains + [[(1, 0)]] * losses + [[(0, 0)]] * (count - gains - losses)


def run_sequential_test(clusters, scale):
    looks = plan_looks(len(clusters), 8)
    for index, count in enumerate(looks):
        estimate = estimate_difference(clusters[:count], scale, compute_nominal_alpha(looks[: index + 1], looks[-1]))
        if estimate.significant:
            break
    return estimate


def test_symmetric_differences_give_the_t_interval():
    differences = [-1.5, -0.6, 0.1, 0.5, 0.9, 1.6, 2.5]
    estimate = estimate_difference(build_clusters(differences), Scale())
    assert (estimate.low, estimate.high) == pytest.approx(
        tuple(stats.ttest_1samp(differences, 0).confidence_interval())
    )


def test_skewed_differences_extend_the_side_of_the_long_tail():
    differences = [-0.9, -0.8, -0.6, -0.5, -0.2, 0.1, 0.7, 3.1]
    low, high = stats.ttest_1samp(differences, 0).confidence_interval()
    estimate = estimate_difference(build_clusters(differences), Scale())
    assert estimate.low == pytest.approx(low) and estimate.high > high + 0.5


def test_binary_pairs_give_the_published_tango_interval():
    """The counts and the interval are those of `cavo_2012` in the R package `contingencytables`."""
    estimate = estimate_difference(build_binary_clusters(gains=6, losses=16, count=161), BINARY)
    assert (estimate.low, estimate.high) == pytest.approx((-0.1240, -0.0054), abs=5e-5)


def test_binary_false_alarm_rate_is_below_six_percent_by_exact_enumeration():
    for discordant_rate in (0.3, 0.5, 0.9):
        states, false_alarm_rate = {(0, 0): 1.0}, 0
        steps = {(1, 0): discordant_rate / 2, (0, 1): discordant_rate / 2, (0, 0): 1 - discordant_rate}
        for count in range(1, 25):
            previous_states, states = states, {}
            for (gains, losses), probability in previous_states.items():
                for (gain, loss), step_probability in steps.items():
                    state = gains + gain, losses + loss
                    states[state] = states.get(state, 0) + probability * step_probability
            if count % 8 == 0:
                alpha = compute_nominal_alpha(range(8, count + 1, 8), 24)
                for state in list(states):
                    if estimate_difference(build_binary_clusters(*state, count), BINARY, alpha).significant:
                        false_alarm_rate += states.pop(state)
        assert false_alarm_rate <= 0.06, discordant_rate


@pytest.mark.parametrize("population", POPULATIONS)
def test_interval_keeps_coverage_under_early_stopping(population):
    (draw_pair, effect), rng = POPULATIONS[population], random.Random(population)
    estimates = [run_sequential_test([[draw_pair(rng)] for _ in range(24)], Scale()) for _ in range(400)]
    assert fmean(estimate.low is None or estimate.low <= effect <= estimate.high for estimate in estimates) >= 0.92


@pytest.mark.parametrize("treated", [1, 2.5])
def test_eight_equal_gains_are_significant_at_the_first_of_three_looks(treated):
    estimate = estimate_difference([[(0, treated)]] * 8, Scale(), compute_nominal_alpha([8], 24))
    assert estimate.significant and 0 < estimate.low < estimate.effect == treated <= estimate.high


@pytest.mark.parametrize("scale", [BINARY, Scale()])
def test_four_equal_tasks_are_not_significant_however_many_repeats_they_have(scale):
    assert not estimate_difference([[(0, 1)] * 50] * 4, scale).significant


def test_zero_differences_take_their_width_from_the_range():
    wilson_bound = stats.binomtest(0, 20).proportion_ci(method="wilson").high
    assert estimate_difference([[(3, 3)]] * 20, FIVE_POINT).high == pytest.approx(4 * wilson_bound)
    assert estimate_difference([[(3, 3)], [(13, 13)]] * 10, Scale()).low == pytest.approx(-10 * wilson_bound)
    assert estimate_difference([[(3, 3)]] * 20, Scale()) == Difference(0, None, None, False, 3, 3, None, None)


def test_rounding_error_is_not_an_effect():
    estimate = estimate_difference([[(0.3, 0.1 + 0.2)]] * 24, Scale())
    assert (estimate.effect, estimate.significant) == (0, False)


def test_one_unit_gives_the_whole_range_or_no_bounds():
    assert estimate_difference([[(1, 3)]], FIVE_POINT)[:4] == (2, -4, 4, False)
    assert estimate_difference([[(1, 3)]], Scale())[:4] == (2, None, None, False)


def test_binary_scale_is_inferred_unless_the_scale_contradicts_it():
    assert estimate_difference([[(0, 0)]] * 4, Scale())[1:3] == (-1, 1)
    assert estimate_difference([[(0, 1)]] * 5, Scale(lower_is_better=True)).high == 1
    assert estimate_difference([[(0, 1)]] * 5, Scale(step=1)).high > 1


@pytest.mark.parametrize("count", [6, 10, 24])
def test_binary_bounds_rise_with_the_number_of_gains(count):
    estimates = [estimate_difference(build_binary_clusters(gains, 0, count), BINARY) for gains in range(count + 1)]
    for bounds in ([estimate.low for estimate in estimates], [estimate.high for estimate in estimates]):
        assert bounds == sorted(bounds)


def test_tasks_have_equal_weight():
    estimate = estimate_difference([[(1, 2), (1, 4), (1, 3)], [(5, 5)], []], FIVE_POINT)
    assert (estimate.effect, estimate.control_mean, estimate.treated_mean) == (1, 3, 4)


@pytest.mark.parametrize(("scale", "expected"), [(FIVE_POINT, (-6 / 4, 10 / 4)), (Scale(), (-2 / 4, 6 / 4))])
def test_failure_bounds_use_the_declared_or_observed_range_and_keep_the_scored_arm(scale, expected):
    estimate = estimate_difference([[(2, 4)], [(3, None)], [(None, 3)], [(None, None)]], scale)
    assert (estimate.effect, estimate.control_mean, estimate.treated_mean) == (2, 2, 4)
    assert estimate.failure_bounds == expected


def test_failures_that_could_reverse_the_effect_prevent_significance():
    complete = [[(0, 1)]] * 10
    assert estimate_difference(complete, BINARY).significant
    assert not estimate_difference(complete + [[(1, None)]] * 10, BINARY).significant
    assert estimate_difference(complete + [[(0, None)]] * 10, BINARY).significant


def test_no_complete_pair_gives_no_estimate():
    unknown = Difference(None, None, None, False, None, None, None, None)
    assert estimate_difference([], BINARY) == estimate_difference([[(None, None)]], Scale()) == unknown
    assert estimate_difference([[(1, None)]], BINARY) == unknown._replace(failure_bounds=(-1, 0))


def test_detectable_effect_has_eighty_percent_power_by_the_noncentral_t_distribution():
    differences = stats.norm.ppf([(index + 0.5) / 24 for index in range(24)]).tolist()
    for alpha in (0.05, 0.01):
        effect = estimate_difference(build_clusters(differences), Scale(), alpha).detectable_effect
        power = stats.nct.sf(stats.t.isf(alpha / 2, 23), 23, effect / stats.sem(differences))
        assert power == pytest.approx(0.8, abs=0.01)


def test_detectable_effect_of_identical_binary_arms_gives_enough_gains():
    effect = estimate_difference([[(1, 1)]] * 24, BINARY).detectable_effect
    gains = next(
        gains for gains in range(24) if estimate_difference(build_binary_clusters(gains, 0, 24), BINARY).significant
    )
    assert stats.binom.sf(gains - 1, 24, effect) == pytest.approx(0.8, abs=0.03)
    assert estimate_difference([[(1, 1)]] * 3, BINARY).detectable_effect is None


@given(build_cluster_strategy(st.one_of(st.none(), SCORES, SCORES)), ALPHAS)
def test_interval_has_width_contains_the_effect_and_mirrors_when_arms_swap(clusters, alpha):
    estimate = estimate_difference(clusters, FIVE_POINT, alpha)
    swapped = estimate_difference([[pair[::-1] for pair in cluster] for cluster in clusters], FIVE_POINT, alpha)
    if estimate.effect is None:
        assert not estimate.significant
        return
    assert -4 <= estimate.low <= estimate.effect <= estimate.high <= 4 and estimate.low < estimate.high
    assert estimate.significant == (not estimate.low <= 0 <= estimate.high)
    assert (swapped.low, swapped.high) == pytest.approx((-estimate.high, -estimate.low), abs=1e-6)


@given(build_cluster_strategy(SCORES), st.randoms())
def test_failure_bounds_contain_the_effect_without_failures(clusters, rng):
    masked = [[tuple(rng.choice([value, None]) for value in pair) for pair in cluster] for cluster in clusters]
    estimate = estimate_difference(masked, FIVE_POINT)
    lowest, highest = estimate.failure_bounds or (estimate.effect, estimate.effect)
    assert lowest - 1e-9 <= estimate_difference(clusters, FIVE_POINT).effect <= highest + 1e-9


@given(st.lists(st.integers(-3, 3), min_size=2, max_size=24), st.sampled_from([-600, 10, 600]))
def test_interval_does_not_depend_on_the_unit_of_measurement(differences, exponent):
    expected = estimate_difference(build_clusters(differences), Scale(step=1))
    scaled = [math.ldexp(difference, exponent) for difference in differences]
    estimate = estimate_difference(build_clusters(scaled), Scale(step=math.ldexp(1, exponent)))
    bounds = math.ldexp(estimate.low, -exponent), math.ldexp(estimate.high, -exponent)
    assert bounds == pytest.approx((expected.low, expected.high), abs=1e-6)
