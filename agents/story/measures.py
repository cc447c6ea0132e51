"""The built-in measures of a story: the Judge's scores and the Oracle's checks."""

from collections.abc import Callable
from operator import itemgetter
from typing import get_args

from fabula.agents.measures import Measure, Trial
from fabula.agents.messages import Check, Checked, Judged
from fabula.policies.story import rubric
from fabula.replay.effect import Scale


def _build_score_measure(name: str, get_score: Callable[[dict[str, int]], float], step: float) -> Measure:
    def measure(trial: Trial) -> float | None:
        return get_score(judged.dimensions) if (judged := trial.last(Judged)) else None

    return Measure(name, measure, Scale(step, 1, 5), "judge")


def _build_check_measure(name: str) -> Measure:
    def measure(trial: Trial) -> float | None:
        return checked.failures.get(name) if (checked := trial.last(Checked)) else None

    return Measure(name, measure, Scale(step=1, lower_is_better=True), "oracle")


STORY_MEASURES = [
    _build_score_measure("story_q", rubric.compute_story_q, 1 / len(rubric.STORY_DIMENSIONS)),
    _build_score_measure("ux", rubric.compute_ux, 1 / len(rubric.UX_DIMENSIONS)),
    *(_build_score_measure(name, itemgetter(name), 1) for name in rubric.DIMENSIONS),
    *map(_build_check_measure, get_args(Check)),
]
