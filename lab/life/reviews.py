"""The sheet on which humans label the causes of failures, and the labels' agreement with the Critic."""

import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from msgspec import Struct
lazy from sklearn.metrics import cohen_kappa_score

from fabula.agents.transcript import Entry
from fabula.bus.display import ShortRepr
from fabula.bus.errors import BadInput
from fabula.lab.tables import TableRow, format_table, read_table
from fabula.policies.credit.finding import Finding
from fabula.policies.life.factors import FACTORS
from fabula.policies.story.similarity import compute_f1
from fabula.scenarios.errors import suggest_choices

_ANSWERS = dict.fromkeys(("yes", "y", "true", "1", "是"), True) | dict.fromkeys(("no", "n", "false", "0", "否"), False)
_SHORT_NAMES = dict(
    zip(("question", "preference", "world", "planning", "commitment", "memory", "drift", "shock"), FACTORS, strict=True)
)


class Review(NamedTuple):
    episode: str
    causes: set[str]
    avoidable: bool | None
    better_action: str


class Disagreement(Struct, frozen=True):
    episode: str
    person: list[str]
    critic: list[str]
    better_action: str


class Agreement(ShortRepr, Struct, frozen=True):
    """`kappa` is Cohen's, per factor and failure. Controllability of 0.5 or more counts as avoidable."""

    labels: int
    first_cause_agrees: float | None
    CauseF1: float | None
    kappa: float | None
    avoidable_agrees: float | None
    disagreements: list[Disagreement]
    unattributed: list[str]


def format_review_sheet(failures: Iterable[tuple[str, Sequence[Entry], Sequence[str], Mapping[str, float]]]) -> str:
    """The sheet omits the Critic's findings."""
    rows = (
        [
            f"episode {episode}",  # a spreadsheet would parse some ids as numbers
            " | ".join(f"{entry.speaker}: {entry.text}" for entry in transcript if entry.kind != "artifact"),
            " ".join([*feedback_texts, *(f"({name} {value:g})" for name, value in signals.items())]),
            ", ".join(_SHORT_NAMES),
            *[""] * 3,
        ]
        for episode, transcript, feedback_texts, signals in failures
    )
    return format_table(["episode", "conversation", "feedback", "choices", "cause", "avoidable", "better_action"], rows)


def read_reviews(sheet: Path) -> list[Review]:
    rows = read_table(sheet, ["episode", "cause"], ["avoidable", "better_action"])
    reviews = [review for review in map(_parse_review, rows) if review.causes or review.avoidable is not None]
    if not reviews:
        raise BadInput(f"{sheet} has no label yet; fill in `cause` and `avoidable`")
    return reviews


def compute_agreement(reviews: Sequence[Review], findings: Mapping[str, Finding]) -> Agreement:
    pairs = [(review, findings[review.episode]) for review in reviews if review.episode in findings]
    causes = [(review, finding.causes) for review, finding in pairs if review.causes and finding.causes]
    answered = [(review.avoidable, finding) for review, finding in pairs if review.avoidable is not None]
    matches = [avoidable == (finding.controllability >= 0.5) for avoidable, finding in answered]
    labels = [(factor in review.causes, factor in predicted) for review, predicted in causes for factor in FACTORS]
    return Agreement(
        labels=len(reviews),
        first_cause_agrees=fmean(predicted[0] in review.causes for review, predicted in causes) if causes else None,
        CauseF1=fmean(compute_f1(review.causes, set(predicted)) for review, predicted in causes) if causes else None,
        kappa=float(cohen_kappa_score(*zip(*labels, strict=True))) if len(set(labels)) > 1 else None,
        avoidable_agrees=fmean(matches) if matches else None,
        disagreements=[
            Disagreement(review.episode, sorted(review.causes), predicted, review.better_action)
            for review, predicted in causes
            if review.causes != set(predicted)
        ],
        unattributed=sorted({review.episode for review in reviews} - findings.keys()),
    )


def _parse_review(row: TableRow) -> Review:
    parts = re.split(r"[,;+/|、]| and ", row.get_keyword("cause"))
    names = [part.strip().replace(" ", "_") for part in parts if part.strip()]
    for name in names:
        if name not in (*_SHORT_NAMES, *FACTORS):
            raise row.build_error(f"unknown cause {name[:40]!r}; {suggest_choices(name, _SHORT_NAMES)}")
    if (answer := row.get_keyword("avoidable")) and answer not in _ANSWERS:
        raise row.build_error(f"avoidable is {answer[:40]!r}; write yes or no")
    episode = row.get_text("episode").lower().removeprefix("episode").strip()
    causes = {_SHORT_NAMES.get(name, name) for name in names}
    return Review(episode, causes, _ANSWERS.get(answer), row.cells.get("better_action", ""))
