"""An imported trajectory: an agent's actions and their delayed outcome, with no world model to replay."""

from typing import Annotated, Any

from msgspec import Meta, Struct

from fabula.scenarios.life.domain import Line, Lines
from fabula.scenarios.life.issue import ActionType, Id

UnitInterval = Annotated[float, Meta(ge=0, le=1)]


class Step(Struct, frozen=True, omit_defaults=True):
    t: Annotated[int, Meta(ge=0)]
    action: ActionType
    content: Line
    uncertainty: dict[str, UnitInterval] = {}
    candidate_actions: Lines = ()


class Trajectory(Struct, frozen=True, omit_defaults=True):
    trajectory_id: Id
    agent_actions: Annotated[tuple[Step, ...], Meta(min_length=1, max_length=1_000)]
    visible_contexts: Lines = ()
    delayed_outcome: dict[str, Any] = {}
    # The remaining fields are stored, but the Critic does not read them.
    ground_truth_or_human_causes: dict[str, float] = {}
    counterfactual_replays: tuple[dict[str, Any], ...] = ()
    recommended_update_target: str = ""
