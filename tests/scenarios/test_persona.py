import json
from pathlib import Path

import pytest
from hypothesis import given, strategies as st

from fabula import aio
from fabula.scenarios.conversion import convert
from fabula.scenarios.errors import DocumentError
from fabula.scenarios.persona import Persona, list_builtin_personas, load_persona

CANONICAL_YAML = "id: p\nemotional_need: 安静 🌊\nboundaries:\n  - no\nend_condition:\n  max_user_turns: 4\n"
NARRA_GYM_YAML = """
id: night_baker
display_name: The night baker
language: en
demographics: {age: 41, occupation: baker}
emotional_need: >
  To be less alone at four in the morning.
big_five: {openness: 0.7, neuroticism: high}
conversation_style: {verbosity: low, habits: [trails off, jokes]}
goals: [find a regular]
resistance_patterns: [changes the subject]
end_condition: {type: max_turns_or_satisfied, max_user_turns: 2, satisfaction_signal: says thanks}
clarifying_question_style: brief
"""


def write_and_load_persona(content, file_name="p.yaml"):
    Path(file_name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return load_persona(file_name)


def test_builtin_personas_are_24_and_include_scripted_resistance():
    personas = list(map(load_persona, list_builtin_personas()))
    assert len({persona.emotional_need for persona in personas}) == 24
    assert {action.does for persona in personas for action in persona.script} >= {"refusal", "slow", "danger", "leave"}


async def test_narra_gym_persona_runs_unmodified():
    write_and_load_persona(NARRA_GYM_YAML)
    result = await aio.run("p.yaml")
    assert (result.persona, result.turns) == ("night_baker", 2)


@pytest.mark.parametrize(
    ("content", "file_name"),
    [
        (CANONICAL_YAML.encode("utf-8-sig"), "p.yaml"),
        (CANONICAL_YAML.encode("utf-16"), "p.yaml"),
        (CANONICAL_YAML.replace("\n", "\r\n\r\n"), "p.YML"),
        ("# My persona\n---\n" + CANONICAL_YAML.replace("emotional_need", "Emotional Need") + "keywords:\n", "p.yaml"),
        (CANONICAL_YAML.replace("\n  - no", " no").replace("4", "'4'"), "p.yaml"),
        (CANONICAL_YAML.replace("  - no", "  - no\n  -"), "p.yaml"),
        (
            json.dumps({"emotional_need": "安静 🌊", "boundaries": ["no"], "end_condition": {"max_user_turns": 4}}),
            "p.json",
        ),
        ('\ufeffemotional_need = "安静 🌊"\nboundaries = ["no"]\n[end_condition]\nmax_user_turns = 4', "p.toml"),
    ],
)
def test_format_variants_parse_like_canonical_yaml(content, file_name):
    assert write_and_load_persona(content, file_name) == write_and_load_persona(CANONICAL_YAML)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "'emotional_need' is missing; add it"),
        (CANONICAL_YAML + "boundries: [x]", "unknown field 'boundries'; did you mean 'boundaries'"),
        (CANONICAL_YAML + "boundaries: [x]", "'boundaries' is given twice"),
        (CANONICAL_YAML.replace("4", "many"), r"end_condition\.max_user_turns: 'many' is not a number"),
        (CANONICAL_YAML + "script: [{turn: 1, does: shout}]", r"script\[0\]\.does: unknown value 'shout'"),
        (CANONICAL_YAML + "seed: a: b", "line 7: .* quote text that has a colon"),
        (CANONICAL_YAML.encode("gbk", errors="ignore"), "save it as UTF-8"),
        ("a: " + "[" * 5_000, "nested over 20 deep"),
        ("a: &a [*a]", "nested over 20 deep"),
        ("a0: &a0 x\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(9)), "over 20,000 values"),
        ("a: " + "x" * 2_000_000, "over the limit of 1,000,000 bytes"),
    ],
    ids=range(11),
)
def test_invalid_file_gives_single_line_error_with_file_field_and_fix(content, message):
    with pytest.raises(DocumentError, match=rf"^p\.yaml: [^\n]*{message}"):
        write_and_load_persona(content)


def test_yaml_tag_does_not_execute_code():
    assert write_and_load_persona("emotional_need: !!python/object/apply:os.mkdir [made]").emotional_need == ["made"]
    assert not Path("made").exists()


DOCUMENT_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["text", "turn", "x"]), inner),
)


@given(st.dictionaries(st.sampled_from(Persona.__struct_fields__), DOCUMENT_VALUES))
def test_arbitrary_content_converts_or_raises_document_error(content):
    try:
        assert convert({"emotional_need": "rest"} | content, Persona, "source").emotional_need is not None
    except DocumentError as error:
        assert str(error).startswith("source: ")
