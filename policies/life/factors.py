"""The factors to which regret can be attributed."""

from typing import Literal, get_args

AgentFactor = Literal[
    "missing_or_bad_clarification",
    "wrong_preference_belief",
    "wrong_world_state",
    "planning_tradeoff_error",
    "overcommitment_under_uncertainty",
    "stale_memory",
]
AGENT_FACTORS: tuple[str, ...] = get_args(AgentFactor)
CLARIFICATION, PREFERENCE, WORLD_STATE, PLANNING, OVERCOMMITMENT, STALE_MEMORY = AGENT_FACTORS
EXTERNAL_FACTORS = DRIFT, SHOCK = "user_goal_drift", "external_world_shock"
FACTORS = (*AGENT_FACTORS, *EXTERNAL_FACTORS)


def get_fault_turn(factor: str, last_turn: int, first_plan_turn: int) -> int | None:
    """Return the turn where `factor` takes effect: beliefs form in turn 1, and questions are due by the first plan."""
    if factor in (CLARIFICATION, PLANNING):
        return first_plan_turn
    return None if factor in EXTERNAL_FACTORS else last_turn if factor == OVERCOMMITMENT else 1
