"""Reads and validates CSV files of judges' scores and of human ratings."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from msgspec import Struct

from fabula.bus.errors import BadInput
from fabula.lab.tables import TableRow, map_canonical_spellings, read_table
from fabula.policies.story import rubric
from fabula.scenarios.conversion import normalize_name

HUMAN = "human"
MAX_MODELS = MAX_JUDGES = 200
MAX_RATINGS_TIMES_MODELS = 2_000_000
_NARRA_GYM_NAMES = {f"story_{name}": name for name in rubric.STORY_DIMENSIONS} | {
    "ux_story_satisfaction": "satisfaction",
    "ux_perceived_story_quality": "perceived_quality",
    "ux_process_engagement": "process_helpfulness",
    "ux_use_again_intent": "reuse_intent",
}


class Score(NamedTuple):
    """`persona` is empty if it is unknown. `value` is None if the judge gave no score."""

    episode: str
    model: str
    judge: str
    dimension: str
    value: float | None
    persona: str = ""


class SkippedLines(Struct):
    """The numbers of the lines that were not used, by reason."""

    repeated: list[int] = []
    empty: list[int] = []
    off_scale: list[int] = []
    unknown_dimensions: dict[str, list[int]] = {}


class Rating(NamedTuple):
    rater: str
    group: str
    model: str
    value: float


def read_scores(path: Path) -> tuple[list[Score], SkippedLines]:
    rows = read_table(path, ("episode", "model", "judge", "dimension", "score"), ["persona"])
    names, skipped = _map_spellings(rows, "episode", "model", "judge", "persona"), SkippedLines()
    _check_count(path, "models", names["model"].values(), MAX_MODELS)
    _check_count(path, "judges", names["judge"].values(), MAX_JUDGES)
    scores: dict[tuple[str, ...], tuple[TableRow, Score]] = {}
    first_by_episode: dict[str, tuple[TableRow, Score]] = {}
    for row in rows:
        episode, model, judge = (names[column][row.get_text(column)] for column in ("episode", "model", "judge"))
        dimension = normalize_name(row.get_text("dimension"))
        if (dimension := _NARRA_GYM_NAMES.get(dimension, dimension)) not in rubric.DIMENSIONS:
            skipped.unknown_dimensions.setdefault(dimension, []).append(row.line)
            continue
        if (value := row.parse_number("score", is_small=True)) is None or not 1 <= value <= 5:
            (skipped.empty if value is None else skipped.off_scale).append(row.line)
            value = None
        persona = names["persona"][row.get_text("persona")] if "persona" in row.cells else ""
        score = Score(episode, model, HUMAN if judge.lower() == HUMAN else judge, dimension, value, persona)
        first_row, first = first_by_episode.setdefault(episode, (row, score))
        if (first.model, first.persona) != (model, persona):
            raise row.build_error(
                f"the episode {episode!r} has another model or persona on line {first_row.line}; give each its own id"
            )
        earlier_row, earlier = scores.get(key := (episode, score.judge, dimension), (row, score))
        if earlier_row is row or earlier.value is None:
            scores[key] = (row, score)
        elif earlier.value == value:
            skipped.repeated.append(row.line)
        elif value is not None:
            raise row.build_error(
                f"line {earlier_row.line} gives another score for the same episode, judge and dimension; keep one"
            )
    if not any(score.value for _, score in scores.values()):
        raise BadInput(f"{path} has no score from 1 to 5 on any of {', '.join(rubric.DIMENSIONS)}")
    return [score for _, (_, score) in sorted(scores.items())], skipped


def read_ratings(path: Path) -> tuple[list[Rating], SkippedLines]:
    rows = read_table(path, ("rater", "model", "score"), ["group"])
    names, skipped = _map_spellings(rows, "rater", "model", "group"), SkippedLines()
    _check_count(path, "models", names["model"].values(), MAX_MODELS)
    if len(rows) * len(set(names["model"].values())) > MAX_RATINGS_TIMES_MODELS:
        raise BadInput(
            f"{path}: ratings × models is over the limit of {MAX_RATINGS_TIMES_MODELS:,}; rank fewer at a time"
        )
    ratings: dict[tuple[str, str, str], tuple[TableRow, float]] = {}
    for row in rows:
        group = names["group"][row.get_text("group")] if "group" in row.cells else ""
        key = (names["rater"][row.get_text("rater")], group, names["model"][row.get_text("model")])
        if (value := row.parse_number("score")) is None:
            skipped.empty.append(row.line)
            continue
        earlier_row, earlier = ratings.setdefault(key, (row, value))
        if earlier != value:
            raise row.build_error(
                f"on line {earlier_row.line} this rater gives {key[2]!r} another score; "
                "keep one, or distinguish their rounds in a column named group"
            )
        if earlier_row is not row:
            skipped.repeated.append(row.line)
    return [Rating(*key, value) for key, (_, value) in sorted(ratings.items())], skipped


def _map_spellings(rows: Sequence[TableRow], *columns: str) -> dict[str, dict[str, str]]:
    return {column: map_canonical_spellings(row.cells.get(column, "") for row in rows) for column in columns}


def _check_count(path: Path, noun: str, names: Iterable[str], maximum: int) -> None:
    if (count := len(set(names))) > maximum:
        raise BadInput(f"{path} names {count:,} {noun}, and the limit is {maximum}; check that column")
