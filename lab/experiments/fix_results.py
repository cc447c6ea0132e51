"""The result of a search for a fix, which `attribute` returns as `fix`."""

from typing import Any, Literal

from msgspec import Struct

from fabula.bus.display import ShortRepr
from fabula.lab.experiments.results import Effect

FixScope = Literal["general", "episode"]
FixStatus = Literal["confirmed", "not_confirmed", "harms_others", "none_found"]
CandidateStatus = Literal["invalid", "not_selected", "confirmed", "not_confirmed", "harms_others"]
PassingStatus = Literal["no_harm_found", "possible_harm", "harmed", "no_episodes", "not_applicable", "over_budget"]


class PassingCheck(ShortRepr, Struct, frozen=True, kw_only=True):
    """A fix's effect on `episodes` that passed. `skipped` has the reason for each one that could not be used.

    `pooled` covers them all. `follow_up` measures its worst regression again, on fresh samples. The status is "harmed"
    if either is significantly worse, and "possible_harm" if the regression recurs but is not significant.
    """

    repr_fields = ("status", "note", "episodes")

    status: PassingStatus
    note: str
    episodes: list[str] = []
    skipped: dict[str, str] = {}
    pooled: Effect | None = None
    follow_up: Effect | None = None


class FixCandidate(ShortRepr, Struct, frozen=True, kw_only=True):
    """One proposal. `interventions` are in the form that `do=` takes.

    The scope is "episode" if it replaces a response or a tool result. `score` is the mean of the measure over its
    screening `forks`, of which `failed_forks` have no value. Selection biases it, unlike `confirmation`. `reason` says
    why it is invalid, or why one of those forks failed or crashed.
    """

    repr_fields = ("description", "scope", "status", "reason", "score")

    description: str
    interventions: list[dict[str, Any]] = []
    scope: FixScope = "general"
    status: CandidateStatus = "not_selected"
    reason: str = ""
    score: float | None = None
    forks: list[str] = []
    failed_forks: int = 0
    confirmation: Effect | None = None
    passing: PassingCheck | None = None


class Fix(ShortRepr, Struct, frozen=True, kw_only=True):
    """The outcome of the search, which `note` explains. The fields from `interventions` to `passing` describe one
    candidate: the confirmed one, or else the first that reached confirmation.

    `effect`, `low` and `high` compare it with the control on fresh samples. `recorded_value` is the measure of the
    episode itself. `diagnosis` is the unverified opinion of `model`, which proposed the candidates. If `stand_in`, that
    was `offline`. `file` is the path that was written. `is_over_budget` means that a budget ended the search early.
    """

    repr_fields = ("status", "scope", "effect", "low", "high", "interventions", "note")

    status: FixStatus
    note: str
    interventions: list[dict[str, Any]] = []
    scope: FixScope | None = None
    effect: float | None = None
    low: float | None = None
    high: float | None = None
    passing: PassingCheck | None = None
    candidates: list[FixCandidate]
    recorded_value: float
    diagnosis: str
    model: str
    stand_in: bool
    model_calls: int
    is_over_budget: bool
    file: str | None = None
