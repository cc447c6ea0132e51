import random
from itertools import combinations
from statistics import fmean

import numpy as np
import pytest

from fabula import BadInput
from fabula.lab.statistics.agreement import compute_krippendorff_alpha, get_model_family
from fabula.lab.statistics.calibration import calibrate
from fabula.lab.statistics.score_files import Score
from support import judges


def build_scores(judge, compute_score, episodes):
    """Return `compute_score(quality)` for each episode n in `episodes`, where quality is 2 + n % 5 / 2."""
    return [Score(f"e{n}", f"m{n % 2}", judge, "coherence", compute_score(2 + n % 5 / 2)) for n in episodes]


def test_judges_with_different_episodes_are_calibrated_to_human_scale():
    harsh_scores = build_scores("harsh", lambda quality: quality - 1, range(200))
    lenient_scores = build_scores("kind", lambda quality: 3 + quality / 2, range(100, 300))
    calibration = calibrate(harsh_scores + lenient_scores + build_scores("human", float, range(0, 300, 3)))
    assert [(judge.offset, judge.scale) for judge in calibration.judges] == [
        pytest.approx(expected, abs=0.05) for expected in ((-1, 1), (0, 1), (1.5, 0.5))
    ]
    assert all(
        estimate.score == pytest.approx(2 + int(estimate.episode[1:]) % 5 / 2, abs=0.1)
        for estimate in calibration.episodes
    )
    assert calibration.anchored == ["coherence"] and calibration.alpha < 0.3 < 0.8 < calibration.alpha_without_offsets


def test_ranking_with_missing_verdicts_beats_plain_means_and_intervals_cover_truth():
    true_scores, calibrated_correct, plain_correct, covered = judges.draw_true_scores(), 0, 0, []
    for seed in range(40):
        estimates = calibrate(scores := judges.simulate_sweep(seed)).models
        means, averages = {estimate.model: estimate.score for estimate in estimates}, judges.compute_plain_means(scores)
        for better, worse in combinations(judges.MODELS, 2):
            calibrated_correct += means[better] > means[worse]
            plain_correct += averages[better] > averages[worse]
        covered += [estimate.low <= true_scores[estimate.model] <= estimate.high for estimate in estimates]
    assert calibrated_correct > plain_correct and 0.9 <= fmean(covered) <= 0.99


def test_calibration_is_independent_of_score_order():
    scores = judges.simulate_sweep(0)
    first, second = calibrate(scores), calibrate(random.Random(0).sample(scores, len(scores)))
    assert (first.models, first.judges, first.episodes) == (second.models, second.judges, second.episodes)
    best, *_, worst = first.models
    assert first.clustered_by == "persona" and worst.model not in best.level_with


def test_unscored_episodes_are_counted_and_not_imputed():
    missing_scores = [
        Score("lost", "m0", "only", "coherence", None),
        Score("all lost", "m9", "only", "coherence", None),
    ]
    calibration = calibrate(build_scores("only", float, range(10)) + missing_scores)
    assert sorted(calibration.unscored) == ["all lost", "lost"] and len(calibration.episodes) == 10
    assert {estimate.episode: estimate.score for estimate in calibration.episodes} == {
        f"e{n}": 2 + n % 5 / 2 for n in range(10)
    }
    assert {estimate.model: (estimate.episodes, estimate.unscored) for estimate in calibration.models} == {
        "m0": (5, 1),
        "m1": (5, 0),
        "m9": (0, 1),
    }
    assert calibration.models[-1].score is None and calibration.alpha is None


def test_single_episode_per_model_gives_no_interval_or_significant_difference():
    calibration = calibrate([Score("a", "good", "j", "empathy", 5), Score("b", "bad", "j", "empathy", 1)])
    assert [(estimate.score, estimate.low, estimate.level_with) for estimate in calibration.models] == [
        (5, None, ["bad"]),
        (1, None, ["good"]),
    ]


def test_judges_with_no_model_in_common_are_rejected():
    with pytest.raises(BadInput, match=r"\(harsh\) and \(kind\) have scored no model in common"):
        calibrate(build_scores("harsh", float, range(0, 10, 2)) + build_scores("kind", float, range(1, 10, 2)))


def test_judge_from_same_model_family_is_flagged():
    models = ["openrouter/openai/gpt-5", "anthropic/claude-haiku", "openai/o3"]
    calibration = calibrate([Score(model, model, "openai/GPT-4o", "empathy", 3) for model in models])
    assert calibration.judges[0].same_family == ["openai/o3", "openrouter/openai/gpt-5"]
    assert (
        get_model_family("Meta-Llama-3") == get_model_family("ollama/llama3:8b") == "llama"
        and get_model_family("m1") is None
    )


def test_krippendorff_alpha_matches_closed_form():
    # Within units the pairs differ by 1 and 0, so 0.5 squared on average. All 6 pairs differ by 1, 4, 4, 1, 1, 0.
    assert compute_krippendorff_alpha(np.array([0, 0, 1, 1, 2]), np.array([1.0, 2, 3, 3, 5])) == pytest.approx(
        1 - 0.5 / (11 / 6), abs=1e-4
    )
