"""`Result`: the public summary of an episode."""

from datetime import UTC, datetime
from typing import ClassVar

import msgspec
from msgspec import Struct

from fabula.bus.display import ShortRepr
from fabula.bus.log.events import Tags
from fabula.bus.log.summary import EpisodeStatus, Summary, Usage

SCORE_TAGS = ("score", "reward")


class Scores(Struct, frozen=True):
    """The Judge's scores, from 1 to 5. If `stand_in`, the judge was the `offline` model and they are meaningless."""

    story_q: float
    ux: float
    dimensions: dict[str, int]
    judge: str
    stand_in: bool


class Assessment(Struct, frozen=True):
    """The Oracle's evaluation of a life plan. `score` is 1 for the best plan, adjusted by the Judge's share."""

    plan: list[str]
    passes: bool
    score: float
    failures: list[str]


class Result(ShortRepr, Struct, frozen=True, kw_only=True):
    """An episode's status, scores and usage.

    From `run`, `play` or `resume`, `model_calls` counts the requests of that call. Elsewhere it is the episode's total.
    """

    repr_fields: ClassVar[tuple[str, ...]] = (
        "episode",
        "status",
        "reason",
        "title",
        "turns",
        "model_calls",
        "stand_in",
        "user_stand_in",
    )
    repr_fields += ("scores", "verdict", "awaiting", "exit_code", "parent", "tags", "fallbacks_by_role", "warnings")

    episode: str
    status: EpisodeStatus
    reason: str
    turns: int = 0
    model_calls: int
    fallbacks: int
    scores: Scores | None = None
    title: str | None = None
    persona: str | None = None
    issue: str | None = None
    verdict: Assessment | None = None
    outcome: dict[str, float] | None = None  # the simulated user's delayed signals
    ending: str | None = None
    awaiting: str | None = None  # the name by which a team asks a person for an answer
    exit_code: int | None = None  # of a program that has exited
    tags: Tags = {}
    kind: str = ""
    score: float | None = None  # see `get_score`
    stand_in: bool = False  # the story was written by `offline`
    user_stand_in: bool = False  # a model has substituted for the person who played
    parent: str | None = None
    forked_at: int | None = None
    calls_reused: int = 0
    replayable: bool = True  # False for an episode imported from another tool
    on_fleet: bool = False  # this `run`, `play`, `resume` or `fork` ran on a fleet
    interventions: list[str] = []
    unapplied: list[str] = []  # interventions that matched no target, or were rejected
    warnings: list[str] = []  # such as that the state of a tool was not rebuilt
    checks: dict[str, int] | None = None
    fallbacks_by_role: dict[str, int]
    usage: Usage
    seed: int
    created: datetime


def get_score(summary: Summary) -> float | None:
    """Return a story's `story_q` or a life plan's score, or else the numeric tag `score` or `reward`, or else None.

    A tag that a fork inherits describes the outcome of its parent, so it is not the score of the fork.
    """
    if scores := summary.headline.get("scores"):
        return float(scores["story_q"])
    if verdict := summary.headline.get("verdict"):
        return float(verdict["score"])
    values = (summary.tags.get(key) for key in SCORE_TAGS if key not in summary.inherited_keys)
    return next((float(value) for value in values if isinstance(value, int | float)), None)


def build_result(episode: str, summary: Summary, model_calls: int | None = None, *, on_fleet: bool = False) -> Result:
    fields = {"turns": summary.turn} | summary.headline
    fields |= {
        "parent": summary.parent,
        "forked_at": summary.forked_at,
        "calls_reused": summary.usage.reused_calls,
        "interventions": summary.interventions,
        "unapplied": list(summary.unapplied.values()),
        "warnings": summary.warnings,
        "tags": summary.tags,
        "kind": summary.cast,
        "score": get_score(summary),
        "episode": episode,
        "on_fleet": on_fleet,
        "status": summary.status,
        "reason": summary.reason,
        "model_calls": summary.usage.calls if model_calls is None else model_calls,
        "fallbacks": sum(summary.fallbacks.values()),
        "fallbacks_by_role": dict(sorted(summary.fallbacks.items())),
        "usage": msgspec.to_builtins(summary.usage),
        "seed": summary.seed,
        "created": datetime.fromtimestamp(int(summary.created), UTC),
    }
    if "ending" in fields:
        fields["awaiting"] = None
    elif (name := fields.get("awaiting")) and summary.status in ("paused", "waiting", "interrupted"):
        fields["reason"] = f"the team waits for {name}; resume with `say=TEXT` to answer, or `leave=True` to end it"
    return msgspec.convert(fields, Result)
