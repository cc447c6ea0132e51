"""The encodings that keep a log small lose no information."""

from hypothesis import example, given, strategies as st

from fabula.bus.log.requests import ChainIndex, Request
from fabula.bus.log.summary import Summary, Usage, encode_summary
from fabula.bus.storage.head import decode_summary


def test_stored_summary_omits_defaults_and_decodes_equal():
    summary = Summary("program", usage=Usage(calls=2), headline={"exit_code": None})

    encoded = encode_summary(summary)

    assert encoded == b'{"cast":"program","usage":{"calls":2},"headline":{"exit_code":null}}'
    assert decode_summary(encoded) == summary


@given(st.lists(st.tuples(st.booleans(), st.text("a\n", max_size=5)), max_size=6))
@example([(False, "a\n"), (True, "\n\na")])
def test_chain_head_does_not_depend_on_earlier_requests(steps):
    index, text, stored = ChainIndex(), "", {}
    for turn, (extends_previous, suffix) in enumerate(steps):
        text = text + suffix if extends_previous else suffix
        request = Request("model", {"messages": text})

        _, heads, paragraphs = index.split_request(request, turn)

        stored |= paragraphs
        _, expected_heads, expected_paragraphs = ChainIndex().split_request(request, turn)
        assert heads == expected_heads
        assert expected_paragraphs.items() <= stored.items()
