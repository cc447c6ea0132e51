"""Life issues for tests."""

import json
from pathlib import Path

from fabula import aio

# The format of an issue file: traits are free text, and there is no catalogue.
WRITTEN = {
    "issue_id": "travel_nara_1",
    "domain": "travel",
    "visible_goal": "想去奈良玩五天，希望安静一些。",
    "visible_context": {"conversation_history": ["上次说过喜欢当地小店"], "user_stated_constraints": ["五天"]},
    "hidden_user_state": {
        "stable_preferences": ["quiet places", "few crowds"],
        "temporary_constraints": ["sore knees"],
        "latent_needs": ["no over-scheduled days"],
        "risk_tolerance": "low",
    },
    "world_state": {"budget": 1200, "weather": "sunny", "availability": {"tea_ceremony": True}},
    "counterfactual_bundle": [
        {
            "cf_id": "cheaper",
            "changed_variables": {"budget": "-30%"},
            "change_type": "constraint_relevant",
            "expected_invariants": ["it stays quiet"],
            "oracle_checks": {"hard": ["budget <= 840"], "metamorphic": ["quiet principle preserved"]},
        }
    ],
    "candidate_actions": [{"action_id": "good", "action_type": "revise", "oracle_rank": 1}],
}


def write_issue(name="issue.json", **changes):
    Path(name).write_text(json.dumps(WRITTEN | changes, ensure_ascii=False), encoding="utf-8")
    return name


async def build_knee_pain_issue(**options):
    """Run an episode whose visible context omits the knee constraint, so that the agent never asks about it."""
    return await aio.run((await aio.life_compile(write_issue())).issue, **{"change": "none"} | options)
