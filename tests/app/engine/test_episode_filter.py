"""The text form of a filter, and its predicates. No test here needs a stored episode."""

import time
from datetime import UTC, date, datetime, timedelta

import pytest
from hypothesis import given, strategies

from fabula import BadInput, Filter
from fabula.agents.registry import KINDS
from fabula.bus.log.summary import Summary
from fabula.engine.conditions import BUILT_IN_KINDS
from fabula.engine.tags import parse_tag_value

TAG_VALUES = strategies.one_of(
    strategies.text(max_size=8),
    strategies.text("\"'\\ ,=!<>a1\n", max_size=6),
    strategies.booleans(),
    strategies.integers(-(2**63), 2**63 - 1),
    strategies.floats(allow_nan=False, allow_infinity=False),
)
TAG_KEYS = strategies.text("\"'\\ ,.=!<>aé\n", min_size=1, max_size=6)
TAGS = {"version": 3, "id": "007", "city": "Paris, France", "ok": True, "reward": 0.5, "order": 2**53 + 1}
SUMMARY = Summary("program", status="failed", tags=TAGS, models=["openrouter/meta/Llama-3", "gpt-4o-2024-08-06"])


def is_match(episode_filter, summary):
    return episode_filter.build_query().matches(summary)


@pytest.fixture
def new_york_time(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "EST5EDT,M3.2.0,M11.1.0")
        time.tzset()
        yield
    time.tzset()


def test_conditions_match():
    conditions = """
        tag.version=3 | tag.version=3.0 | tag.version = 3 | tag.version==3 | tag.version=2,3 | tag.version!=4
        tag.version>=3 tag.version<10 | tag.version | !tag.other | tag.other!=1 | tag.id=007 | tag.id>6 | tag.ok=True
        tag.city="Paris, France" | tag.city='Paris, France',Rome | tag.order=9007199254740993 | status=FAILED
        status=failed,set-aside | status!=completed | kind=program | score=0.5 | score < 1 | score | model=llama-3
        model=meta/llama-3 | model=gpt-4o* | model=openrouter/* | model!=gpt-4o | model=openai/gpt-4o* | !experiment
    """
    texts = conditions.strip().replace("\n", "|").split("|")
    assert [text for text in texts if not is_match(Filter.parse(text), SUMMARY)] == []


def test_conditions_do_not_match():
    conditions = """
        tag.version=30 | tag.version>3 | tag.version!=3 | tag.Version=3 | tag.other | !tag.version | tag.other<1
        tag.id=7 | tag.ok=1 | tag.ok>0 | tag.city=Paris | tag.city>0 | tag.order=9007199254740992 | kind=story
        tag.version=3 status=completed | score>0.5 | !score | model=llama | model=gpt-4o | model=4o* | experiment=a
        model=ollama/* | model=ollama/llama-3
    """
    texts = conditions.strip().replace("\n", "|").split("|")
    assert [text for text in texts if is_match(Filter.parse(text), SUMMARY)] == []


def test_model_may_be_an_alias(tmp_path):
    (tmp_path / "fabula.toml").write_text('[models.fast]\nmodel = "openrouter/meta/llama-3"')
    assert is_match(Filter(model="fast"), SUMMARY) and not is_match(Filter(model="fast"), Summary(models=["offline"]))


def test_unscored_episode_satisfies_no_comparison_of_scores():
    texts = ("score<1", "score>=0", "score!=1", "!score")
    assert [is_match(Filter(text), Summary(tags={"reward": "high"})) for text in texts] == [False, False, False, True]


def test_built_in_scores_take_priority_over_tags():
    story = Summary(headline={"scores": {"story_q": 4.0}}, tags={"score": 1})
    life = Summary(headline={"verdict": {"score": 0.0}}, tags={"score": 1})
    assert is_match(Filter(score=4), story) and is_match(Filter(score=0), life)
    assert is_match(Filter(score=0), Summary(tags={"reward": 1, "score": False}))


@given(strategies.dictionaries(TAG_KEYS, TAG_VALUES, min_size=1, max_size=3))
def test_filter_on_any_tags_matches_them_and_round_trips_as_text(tags):
    episode_filter = Filter(tags=tags)
    assert Filter.parse(str(episode_filter)) == episode_filter
    assert is_match(episode_filter, Summary(tags=tags)) and not is_match(episode_filter, Summary())


@given(strategies.from_regex(r"-?[0-9]{1,22}(\.[0-9]{1,3})?(e[0-9]{1,3})?|true|false|True|nan", fullmatch=True))
def test_text_that_sets_a_tag_in_a_shell_also_finds_it(text):
    assert is_match(Filter(f"tag.key={text}"), Summary(tags={"key": parse_tag_value(text)}))


@given(strategies.lists(strategies.sampled_from(["tag.", "score", "since", "a", "3", *"\"'\\ ,=!<>"]), max_size=9))
def test_any_text_round_trips_or_is_bad_input(tokens):
    try:
        episode_filter = Filter("".join(tokens))
    except BadInput as error:
        assert "filter" in str(error)
    else:
        assert Filter(str(episode_filter)) == episode_filter


def test_keywords_equal_their_text():
    episode_filter = Filter("kind=team", tags={"a": None}, score=">= 1 <2", status=["failed", "paused"], since="7d")
    assert repr(episode_filter) == "Filter('kind=team !tag.a score>=1 score<2 status=failed,paused since=7d')"


@pytest.mark.parametrize(
    ("value", "start", "end"),
    [
        ("2027-01-10", "2027-01-10T05:00", "2027-01-11T05:00"),
        ("2027/1/5", "2027-01-05T05:00", "2027-01-06T05:00"),
        ("20270110", "2027-01-10T05:00", "2027-01-11T05:00"),
        ("2027-02", "2027-02-01T05:00", "2027-03-01T05:00"),
        ("2027-01-10 9:30", "2027-01-10T14:30", "2027-01-10T14:31"),
        ("2027-01-10T09:30:05Z", "2027-01-10T09:30:05", "2027-01-10T09:30:06"),
        ("2027-01-10T09:30+02:00", "2027-01-10T07:30", "2027-01-10T07:31"),
        (date(2027, 3, 14), "2027-03-14T05:00", "2027-03-15T04:00"),  # daylight saving time begins
        (datetime(2027, 1, 10, 9, tzinfo=UTC), "2027-01-10T09:00", "2027-01-10T09:00:01"),
    ],
)
def test_since_and_until_include_the_whole_local_period(new_york_time, value, start, end):
    start_time, end_time = (datetime.fromisoformat(f"{text}Z").timestamp() for text in (start, end))
    times = (start_time - 0.5, start_time, end_time - 0.5, end_time)
    for episode_filter in (Filter(since=value, until=value), Filter(f"since={value} until={value}")):
        assert [is_match(episode_filter, Summary(created=created)) for created in times] == [False, True, True, False]


@pytest.mark.parametrize("value", ["7d", "1w", "168h", "7 days", "1 week ago", timedelta(days=7)])
def test_duration_counts_back_from_now(value):
    recent, old = (Summary(created=time.time() - days * 86_400) for days in (6.9, 7.1))
    assert [is_match(Filter(since=value), summary) for summary in (recent, old)] == [True, False]
    assert [is_match(Filter(until=value), summary) for summary in (recent, old)] == [False, True]


def test_invalid_text_names_the_cause_and_the_choices():
    expected_messages = {
        "status=faild": "did you mean 'failed'. the choices are running, .*interrupted",
        "kind=agent": "the choices are story, life, team, program, custom",
        "version=3": "unknown field 'version'; the choices are tag.KEY, status",
        "tag.a= status=failed": "malformed at 'tag.a= status",
        'tag.a="open': "malformed",
        "tag.a=>3": "malformed.*the operators are",
        "tag.a>b": "needs one number",
        "score=high": "needs one number",
        "score>nan": "needs one number",
        "status>failed": "needs = or !=",
        "since=01/02/2027": "not a date or a duration; the forms are",
        "since=2027-02-30": "not a date",
        "until=3mo": "not a date",
        " ": "is empty",
        "tag.a " * 101: "the limit is 100",
        "a" * 10_001: "the limit is 10,000",
    }
    for text, message in expected_messages.items():
        with pytest.raises(BadInput, match=message):
            Filter.parse(text)


@pytest.mark.parametrize(
    "arguments", [{"where": 3}, {"tags": "a=1"}, {"tags": {"a": []}}, {"status": []}, {"model": 1}]
)
def test_invalid_keyword_is_named(arguments):
    with pytest.raises(BadInput, match=f"`{next(iter(arguments))}=`"):
        Filter(**arguments)


def test_built_in_kinds_are_registered():
    assert tuple(KINDS)[: len(BUILT_IN_KINDS)] == BUILT_IN_KINDS
