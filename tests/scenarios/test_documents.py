from pathlib import Path

import pytest
from hypothesis import given, strategies as st

from fabula.engine.config import Config
from fabula.policies.life.outcomes import Signals
from fabula.policies.story.boundaries import find_boundary_terms, normalize_boundary
from fabula.scenarios import documents
from fabula.scenarios.errors import DocumentError
from fabula.scenarios.life import loading
from fabula.scenarios.numbers import parse_number
from fabula.scenarios.persona import Persona

TRAVEL_PATH = Path(loading.__file__).with_name("domains") / "travel.yaml"


def load_text(text, document_type, file_name="file.yaml"):
    Path(file_name).write_text(text, encoding="utf-8")
    return documents.load_document(Path(file_name), document_type)


@given(st.integers(-(10**9), 10**9), st.integers(0, 99), st.sampled_from(".,"))
def test_number_is_parsed_exactly_or_rejected_as_ambiguous(integer, cents, separator):
    assert parse_number(f"{integer}{separator}{cents:02}") == float(f"{integer}.{cents:02}")
    grouped = f"{integer:,}".replace(",", separator)
    if 1_000 <= abs(integer) < 10**6:
        with pytest.raises(ValueError, match=f"could be {integer} or"):
            parse_number(grouped, "")
    else:
        assert parse_number(grouped, "") == integer


@pytest.mark.parametrize("literal", [".7", "0,7", "+0.70", "70%", "０.７"])
def test_proportion_accepts_common_notations(literal):
    assert load_text(f"Regret: {literal}\n---\n", Signals).regret == pytest.approx(0.7)


def test_integer_accepts_thousands_comma_and_rejects_ambiguous_point():
    assert load_text("limits:\n  tokens: 500,000", Config).limits.tokens == 500_000
    with pytest.raises(DocumentError, match=r"limits\.tokens: '500\.000' could be 500000 or 500"):
        load_text("limits.tokens = 500.000", Config, "file.toml")


@pytest.mark.parametrize("terms", ["divorce, ex-wife", "[divorce，ex-wife]", "divorce; ex-wife"])
def test_delimited_boundary_terms_are_split(terms):
    (boundary,) = load_text(f"emotional_need: x\nboundaries:\n- text: No\n  terms: {terms}", Persona).boundaries
    assert find_boundary_terms("After the divorce", [normalize_boundary(boundary)]) == ["divorce"]


def test_domain_names_are_normalized_and_comma_does_not_create_chinese_text():
    text = TRAVEL_PATH.read_text(encoding="utf-8")
    Path("capitals.yaml").write_text(text.replace("hill_lodge:", "Hill Lodge:").replace("cost: sum", "Cost: Sum"))
    assert loading.load_domain("capitals.yaml") == loading.load_domain("travel")
    Path("comma.yaml").write_text(text.replace("[Plan a trip for me., 帮我规划一次旅行。]", "[Plan a trip, please]"))
    with pytest.raises(DocumentError, match="goal: a second wording is the Chinese one"):
        loading.load_domain("comma.yaml")


@pytest.mark.parametrize(
    ("text", "file_name", "message"),
    [
        ("script: [{turn: 1, does: say, text: I go down, slowly}]", "a.yaml", "line 1: 'slowly' has no value"),
        ("seed: Room #4 scares me", "a.yaml", "line 1: .* leaving 'Room'"),
        ("keywords:\n- sea\n- #metoo", "a.yaml", "line 3: YAML reads all from ` #` on"),
        ("seed: Press the # key", "a.yaml", "leaving 'Press the'"),
        ("Seed: the # key", "a.yaml", "leaving 'the'"),
        ("boundaries:\n- no # signs", "a.yaml", "leaving 'no'"),
        ("seed: I am in room\n  #4 and scared", "a.yaml", "leaving 'I am in room'"),
        ("seed: !important day", "a.yaml", "reads '!important' as a tag"),
        ("seed: &then it rained", "a.yaml", "reads `&then` as an anchor"),
        ("seed: one\vtwo", "a.yaml", r"control character U\+000B"),
        (f"seed: [&a {'x' * 100_000}{', *a' * 19_000}]", "a.yaml", "with what its aliases repeat"),
        ("a." * 100_000 + "a = 1", "a.toml", "nested over 20 deep"),
    ],
    ids=range(12),
)
def test_invalid_document_is_rejected_with_cause(text, file_name, message):
    with pytest.raises(DocumentError, match=message):
        load_text(text, Persona, file_name)


@pytest.mark.parametrize("line", ["'Room #4'", "'Room #4' #mine", "Room#4", "Room#4  # a comment", "Room#4  # 1st"])
def test_comment_is_distinguished_from_literal_number_sign(line):
    assert load_text(f"emotional_need: x\nseed: {line}", Persona).seed.replace(" ", "") == "Room#4"


def test_comment_after_a_single_word_is_accepted_outside_prose_fields():
    assert load_text("emotional_need: x\nlanguage: English # default", Persona).language == "English"


def test_amount_with_ambiguous_thousands_point_is_rejected():
    text = TRAVEL_PATH.read_text(encoding="utf-8")
    Path("points.yaml").write_text(text.replace("usual: 1200", "usual: 1.455"))
    with pytest.raises(DocumentError, match=r"could be 1455 or 1\.455; write 1455 or 1\.4550"):
        loading.load_domain("points.yaml")
    Path("points.yaml").write_text(text.replace("usual: 1200", "usual: 1200.455"))
    assert loading.load_domain("points.yaml").variables["budget"].usual == 1200.455
