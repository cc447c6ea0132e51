import json

import pytest
from hypothesis import given, strategies as st
from msgspec import Struct

from fabula.agents.models.answers import InvalidAnswer, parse_answer, parse_partial_answer


class Note(Struct):
    text: str
    tags: tuple[str, ...] = ()


@pytest.mark.parametrize(
    "response",
    [
        '{"text": "hi"}',
        '```json\n{"text": "hi"}\n```',
        'Sure! Here is {the answer}:\n{"text": "hi"}\nHope that {helps}.',
        '<think>Perhaps {"text": "secret"}</think>\n{"text": "hi"}',
        'Perhaps {"text": "secret"}</think>{"text": "hi"}',
        '{"text": "secret"} is one way.</think>{"text": "hi"}',
        '{"text": "hi",}',
        "{'text': 'hi'}",
        '{"text": " hi\n", "extra": 1}',
    ],
)
def test_answer_is_extracted_from_surrounding_text(response):
    assert parse_answer(response, Note) == Note("hi")


@pytest.mark.parametrize("response", ["", "No.", '<think>{"text": "secret"}', '{"tags": []}', "[1]", "[" * 100_000])
def test_text_without_a_valid_answer_raises_invalid_answer(response):
    with pytest.raises(InvalidAnswer):
        parse_answer(response, Note)


def test_lone_surrogate_is_replaced():
    assert parse_answer(r'{"text": "a\ud83d"}', Note).text == "a?"


PLAIN_TEXT = st.text(st.characters(codec="utf-8", exclude_characters="{}[]"), max_size=30)


@given(PLAIN_TEXT, st.lists(PLAIN_TEXT, max_size=3), st.data())
def test_truncated_answer_is_never_repaired(text, tags, data):
    response = json.dumps({"text": text, "tags": tags})
    assert parse_answer(response, Note).text == text.strip()
    with pytest.raises(InvalidAnswer):
        parse_answer(response[: data.draw(st.integers(0, len(response) - 1))], Note)


@given(PLAIN_TEXT, st.booleans())
def test_partial_text_is_always_a_prefix_of_the_full_text(text, ascii_only):
    response = "```json\n" + json.dumps({"text": text}, ensure_ascii=ascii_only) + "\n```"
    assert all(text.startswith(parse_partial_answer(response[:end]).get("text", "")) for end in range(len(response)))
    assert parse_partial_answer(response[:-4]) == {"text": text}


@pytest.mark.parametrize("prefix", ["<think>", "Let me think. "])
def test_reasoning_is_never_streamed(prefix):
    response = prefix + '{"text": "secret"}</think>{"text": "hi"}'
    assert {parse_partial_answer(response[:end]).get("text", "") for end in range(len(response) + 1)} == {"", "h", "hi"}
