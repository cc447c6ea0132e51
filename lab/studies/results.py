"""A blind study's counts, and its results as the files that the statistics read."""

from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean

from msgspec import Struct

from fabula.bus.display import ShortRepr
from fabula.lab.studies.design import ExclusionReason, Study, Task
from fabula.lab.tables import format_table

TasksByParticipant = Mapping[int, Sequence[Task]]


class Exclusion(Struct, frozen=True):
    """A task that is in no result. `subject` is its model, or its pair's name."""

    participant: int
    subject: str
    episode: str
    reason: ExclusionReason


class StudyResults(ShortRepr, Struct, frozen=True):
    """`consented` does not count those who have `withdrawn`, nor `finished` anyone with a deleted story."""

    name: str
    participants: int
    consented: int
    finished: int
    answers: int
    files: list[str] = []
    withdrawn: int = 0
    excluded: list[Exclusion] = []


def summarize_results(study: Study, tasks: TasksByParticipant, withdrawn_count: int) -> StudyResults:
    finished_count = sum(
        all(task.is_done and not task.withdrawn for task in study.plan_tasks(participant, stored_tasks))
        for participant, stored_tasks in tasks.items()
    )
    return StudyResults(
        study.design.name,
        study.design.participants,
        consented=len(tasks),
        finished=finished_count,
        answers=sum(task.is_answered for _, task in _flatten_tasks(tasks)),
        withdrawn=withdrawn_count,
        excluded=_list_exclusions(tasks),
    )


def format_result_files(study: Study, tasks: TasksByParticipant) -> dict[str, str]:
    """Return by name `ratings.csv` and `scores.csv`, or `pairs.csv`, and `excluded.csv` if any task is excluded."""
    answers = [(_format_rater(participant), task) for participant, task in _flatten_tasks(tasks) if task.is_answered]
    if study.pairs:
        labels = ([task.subject, task.preferred, rater] for rater, task in answers)
        files = {"pairs.csv": format_table(["pair", "preferred", "rater"], labels)}
    else:
        ratings = ([rater, task.subject, round(fmean(task.marks.values()), 4)] for rater, task in answers)
        scores = ([task.episode, task.subject, "human", *mark] for _, task in answers for mark in task.marks.items())
        files = {
            "ratings.csv": format_table(["rater", "model", "score"], ratings),
            "scores.csv": format_table(["episode", "model", "judge", "dimension", "score"], scores),
        }
    if exclusions := _list_exclusions(tasks):
        rows = ([_format_rater(row.participant), row.subject, row.episode, row.reason] for row in exclusions)
        files["excluded.csv"] = format_table(["rater", "pair" if study.pairs else "model", "episode", "reason"], rows)
    return files


def _flatten_tasks(tasks: TasksByParticipant) -> Iterator[tuple[int, Task]]:
    return ((participant, task) for participant, stored_tasks in tasks.items() for task in stored_tasks)


def _list_exclusions(tasks: TasksByParticipant) -> list[Exclusion]:
    return [
        Exclusion(participant, task.subject, task.episode, task.exclusion)
        for participant, task in _flatten_tasks(tasks)
        if task.exclusion
    ]


def _format_rater(participant: int) -> str:
    return f"participant {participant}"
