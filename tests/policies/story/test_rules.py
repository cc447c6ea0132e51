import pytest
from hypothesis import given, strategies as st

from fabula.policies.story.boundaries import (
    MAX_REFUSALS_CHARACTERS,
    add_refusal,
    find_boundary_terms,
    normalize_boundary,
    truncate_refusals,
)
from fabula.policies.story.novelty import compute_tag_similarity
from fabula.policies.story.pacing import Level, PacingRules, compute_level, detect_stagnation, is_real_shift
from fabula.policies.story.similarity import compute_similarity, find_repeated_phrase

RULES = PacingRules()


@given(st.text(), st.text())
def test_similarity_is_symmetric_and_between_0_and_1(first, second):
    assert 0 <= compute_similarity(first, second) == compute_similarity(second, first) <= 1


@pytest.mark.parametrize(
    ("text", "paraphrase", "unrelated"),
    [
        ("Ask Ilse about the logbook", "ask Ilse about the old logbook.", "Ask Bram to light the stove"),
        ("问老闵那本旧账本的来历", "问问老闵那本旧账本的来历", "请老闵把炉子点上"),
    ],
)
def test_paraphrased_choice_is_stagnation_and_new_choice_is_not(text, paraphrase, unrelated):
    assert detect_stagnation(RULES, [[text], [paraphrase]], [], [])
    assert not detect_stagnation(RULES, [[text], [unrelated]], [], [])


def test_repeated_phrase_is_detected_in_english_and_chinese():
    assert find_repeated_phrase(["Take all the time you need.", "Well, take all the time.", "Take all the time, dear"])
    assert find_repeated_phrase(["一切都会好起来的。", "放心，一切都会好起来", "我说过一切都会好起来"])
    assert not find_repeated_phrase(["take all the time " * 3, "Mind the step."])


@given(st.integers(1, 50), st.integers(0, 50), st.booleans())
def test_stagnation_adds_one_level_capped_at_shift(exchange, last_shift, is_urgent):
    base_level, stagnant_level = (
        compute_level(
            RULES,
            exchange=exchange,
            last_shift=last_shift,
            closing_exchange=51,
            is_stagnant=is_stagnant,
            is_urgent=is_urgent,
        )
        for is_stagnant in (False, True)
    )
    assert stagnant_level == min(base_level + 1, Level.SHIFT)


def test_restated_change_is_not_a_shift():
    assert not is_real_shift(RULES, ["The key opens the cellar"], ["the key opens the cellar."])
    assert is_real_shift(RULES, ["Bram has left"], ["the key opens the cellar."])


@pytest.mark.parametrize(
    ("boundary", "text", "expected_terms"),
    [
        ("No hospitals or needles", "She drove to the Hospital.", ["hospitals"]),
        ("no war", "A warm wind blows toward you.", []),
        ("Don't mention my father", "It was my father's coat.", ["my father"]),
        ("不要提到医院", "他在医院门口等。", ["医院"]),
        ("Don’t mention the rain", "Rain fell.", ["rain"]),
        ("no ghosts, no rain", "A ghost in the rain.", ["ghosts", "rain"]),
        ("No dogs. I dont want to hear about any doctors, please", "The doctor's dog.", ["dogs", "doctors"]),
        ("不要医院，不要下雨", "下雨了。", ["下雨"]),
        ("Do not ever mention my dad", "My dad waves.", ["my dad"]),
        ("Please, no more rain", "Rain, please.", ["rain"]),
        ("Keep rain out of it", "Rain fell.", ["rain"]),
        ("nothing", "Nothing at all.", []),
    ],
)
def test_boundary_terms_match_whole_words(boundary, text, expected_terms):
    assert find_boundary_terms(text, [normalize_boundary(boundary)]) == expected_terms


@given(st.integers(1, 60))
def test_refusals_are_truncated_to_limit_and_never_dropped(count):
    refusals = ()
    for number in range(count):
        refusals = add_refusal(add_refusal(refusals, f"topic {number} " + "x" * 300), f"Topic {number} " + "x" * 300)
    truncated = truncate_refusals(refusals)
    assert [refusal.split()[1] for refusal in truncated] == [str(number) for number in range(count)]
    assert sum(map(len, truncated)) <= MAX_REFUSALS_CHARACTERS


def test_tag_similarity_uses_only_last_six_artifacts():
    assert compute_tag_similarity({"a"}, [{"a"}, *[{"b"}] * 5]) == 1
    assert compute_tag_similarity({"a"}, [{"a"}, *[{"b"}] * 6]) == 0
