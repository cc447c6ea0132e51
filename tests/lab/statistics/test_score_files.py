from pathlib import Path

import pytest

from fabula import BadInput
from fabula.lab.statistics.score_files import read_ratings, read_scores
from support.commands import run_cli, run_cli_error, run_cli_json

HEADER = "episode,model,judge,dimension,score\n"
CANONICAL_CSV = f"{HEADER}e1,模型,human,character_shaping,3.5\ne2,b,j,relevance,2\n"


def write_csv(text, encoding="utf-8"):
    Path("scores.csv").write_bytes(text.encode(encoding))
    return Path("scores.csv")


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CANONICAL_CSV.replace("\n", "\r\n"),
        "sep=;\n" + CANONICAL_CSV.replace(",", ";").replace(".", ","),
        CANONICAL_CSV.replace(",", "\t"),
        CANONICAL_CSV.replace("score", "Scores?").replace("e2", f"\ufeff{HEADER}e2").replace(",b,", ",b\u200b,"),
        CANONICAL_CSV.replace("3.5", '"3,5"').replace(",b,", ", b ,"),
        "Our scores, March\n,,,,\n\n" + CANONICAL_CSV.replace("e2", ",,,,\ne2") + HEADER,
        "Score,Notes,JUDGE,Dimension,Model,Episode\n2,,j,story_relevance,b,e2\n3.5,x,Human,Character Shaping,模型,e1\n",
    ],
)
def test_spreadsheet_variants_parse_like_canonical_csv(text):
    assert read_scores(write_csv(text))[0] == read_scores(write_csv(CANONICAL_CSV))[0]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ('r,a,1,"the best\nr,b,2,\n', "from line 2: .* a quote that is never closed"),
        ('r,a,"1,200",\n', "could be 1200 or 1.2"),
        ("r,a,4,5\nr,b,3\n", "line 2: the score 4 is followed by 5"),
        ("r,a,4,5,\n", "more cells than the header"),
        ("\n" * 1_000_000, "over the limit of 1,000,000 lines"),
    ],
    ids=range(5),
)
def test_ambiguous_or_oversized_ratings_are_rejected(rows, message):
    with pytest.raises(BadInput, match=message):
        read_ratings(write_csv(f"rater,model,score,comment\n{rows}"))


def test_skipped_rows_are_reported_by_line_number():
    extra_rows = "e2,B,J,relevance,2.0\ne3,b,j,relevance,0\ne4,b,j,relevance,\ne2,b,j,wit,3\n"
    calibration = run_cli_json("calibrate", write_csv(CANONICAL_CSV + extra_rows))
    assert calibration["left_out"] == {
        "repeated": [4],
        "off_scale": [5],
        "empty": [6],
        "unknown_dimensions": {"wit": [7]},
    }
    assert calibration["unscored"] == ["e3", "e4"]
    assert "unknown dimension 'wit': 1 (line 7)" in run_cli("calibrate", "scores.csv").stderr


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CANONICAL_CSV + "e2,b,j,relevance,4\n", "line 4: line 3 gives another score"),
        (CANONICAL_CSV + "e2,c,k,relevance,4\n", "has another model or persona on line 3"),
        (CANONICAL_CSV + "e3,b,j,relevance,3,5\n", "more cells than the header"),
        (CANONICAL_CSV + "e3,b,j,relevance,good\n", "'good' is not a number"),
        (CANONICAL_CSV + "e3,,j,relevance,3\n", "the model is empty"),
        (CANONICAL_CSV.replace("judge", "rater"), "has no header with the columns"),
        (HEADER + "e1,a,j,wit,3\n", "has no score from 1 to 5"),
    ],
)
def test_invalid_scores_are_rejected_with_cause(text, message):
    with pytest.raises(BadInput, match=message):
        read_scores(write_csv(text))


def test_unsupported_encoding_gives_single_line_error():
    assert "save it as CSV UTF-8" in run_cli_error("calibrate", write_csv(CANONICAL_CSV, "gbk"))


def test_utf_16_parses_like_utf_8():
    assert (
        read_scores(write_csv(CANONICAL_CSV.replace(",", "\t"), "utf-16"))[0]
        == read_scores(write_csv(CANONICAL_CSV))[0]
    )


def test_decimal_comma_is_distinguished_from_numeric_column():
    with pytest.raises(BadInput, match="line 3: the score 4 is followed by 5"):
        read_ratings(write_csv("rater,model,score,why\nr,b,3,dull\nr,a,4,5\n"))
    assert len(read_ratings(write_csv("rater,model,score,seconds\nr,b,3,\nr,a,4,5\n"))[0]) == 2


def test_group_column_partitions_rows_of_one_rater():
    rows = ["r,a,5,1", "r,b,1,1", "r,a,2,2", "r,b,3,2"]
    ranking = run_cli_json("rank", write_csv("\n".join(["rater,model,score,group", *rows])))
    assert [estimate["worth"] for estimate in ranking["models"]] == pytest.approx([0.5, 0.5]) and ranking["groups"] == 2
    with pytest.raises(BadInput, match="a column named group"):
        read_ratings(write_csv("\n".join(["rater,model,score,round", *rows])))
