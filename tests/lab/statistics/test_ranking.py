import numpy as np
import pytest
from hypothesis import given, settings, strategies as st

from fabula import BadInput
from fabula.lab.statistics.ranking import rank
from fabula.lab.statistics.score_files import Rating


def build_ratings(*groups):
    return [
        Rating(f"r{index}", "", model, value) for index, group in enumerate(groups) for model, value in group.items()
    ]


def get_worths(ranking):
    return {estimate.model: estimate.worth for estimate in ranking.models}


def test_three_wins_in_four_give_worth_of_three_quarters():
    ranking = rank(build_ratings(*[{"a": 5, "b": 1}] * 30, *[{"a": 2, "b": 3}] * 10))
    assert get_worths(ranking) == pytest.approx({"a": 0.75, "b": 0.25}, abs=0.001)
    assert (ranking.models[0].low, ranking.models[0].high) == pytest.approx((0.615, 0.875), abs=0.03)


def test_known_worths_are_recovered_from_partial_rankings():
    rng, true_worths = np.random.default_rng(0), dict(zip("abcde", (0.4, 0.25, 0.2, 0.1, 0.05), strict=True))
    groups = [
        {model: np.log(true_worths[model]) + rng.gumbel() for model in rng.choice(list(true_worths), 3, replace=False)}
        for _ in range(1_500)
    ]
    assert get_worths(rank(build_ratings(*groups))) == pytest.approx(true_worths, abs=0.025)


@settings(max_examples=10)
@given(st.lists(st.tuples(st.integers(1, 3), st.integers(1, 3)), min_size=1, max_size=5), st.randoms())
def test_tied_models_have_equal_worth_regardless_of_row_order(scores, rng):
    ratings = build_ratings(
        *({"a": tied_score, "m": other_score, "z": tied_score} for tied_score, other_score in scores)
    )
    ranking = rank(ratings)
    assert get_worths(ranking)["a"] == pytest.approx(get_worths(ranking)["z"]) and sum(
        get_worths(ranking).values()
    ) == pytest.approx(1)
    assert rank(rng.sample(ratings, len(ratings))) == ranking


def test_undefeated_model_gets_own_tier_and_single_rater_gives_no_interval():
    ranking = rank(build_ratings({"a": 3, "b": 2, "c": 2}))
    assert ranking.tiers == [["a"], ["b", "c"]] and 0.9 < ranking.models[0].worth < 1 and ranking.models[0].low is None


def test_disconnected_comparison_graph_is_rejected():
    with pytest.raises(BadInput, match=r"nobody compared \(a, b\) and \(c, d\)"):
        rank(build_ratings({"a": 1, "b": 2}, {"c": 1, "d": 2}))
    with pytest.raises(BadInput, match="nothing to rank"):
        rank(build_ratings({"a": 1}, {"b": 2}))
