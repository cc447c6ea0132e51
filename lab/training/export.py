"""Encodes bundles as TRL preference pairs, with the prompt and the answer format of a model planner."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec

from fabula.agents import prompts
from fabula.agents.life.prompted_policies import FullHistory, build_prompt_values
from fabula.lab.training.bundles import IRRELEVANT, PLAIN, RELEVANT, Decision, build_bundle
from fabula.policies.life.habits import Advice
from fabula.policies.life.view import Action
from fabula.scenarios.life.issue import Issue

_PLAN_COUNT, _PAIRS_PER_DECISION = 12, 3
_WORLD_NAMES = {PLAIN: "original", IRRELEVANT: "irrelevant", RELEVANT: "relevant"}


def encode_preference_pairs(issues: Sequence[Issue]) -> Iterator[bytes]:
    for issue in issues:
        for decision in build_bundle(issue, _PLAN_COUNT):
            view, best = decision.view, decision.actions[decision.best]
            values = build_prompt_values(view, FullHistory.select_history(view), Advice())
            prompt = prompts.render_prompt(FullHistory.template, "decide", **values)
            rejected = decision.rejected.nonzero()[0].tolist()
            for index in dict.fromkeys(rejected[: _PAIRS_PER_DECISION - 1] + rejected[-1:]):
                pair = {
                    "prompt": [{"role": "system", "content": prompt.system}, {"role": "user", "content": prompt.user}],
                    "chosen": _format_answer(best, decision),
                    "rejected": _format_answer(decision.actions[index], decision),
                    "issue": issue.issue_id,
                    "world": _WORLD_NAMES[decision.kind],
                    "rejected_violates": bool(decision.violates[index]),
                }
                yield msgspec.json.encode(pair) + b"\n"
        issue.compiled_domain.clear_plan_cache()


def _format_answer(action: Action, decision: Decision) -> list[dict[str, str]]:
    """A question has no plan, because that would leak the hidden state."""
    answer: dict[str, Any] = {"question": action.topic or "none"}
    answer |= {"plan": dict(zip(decision.view.domain.slots, action.plan, strict=True))} if action.plan else {}
    return [{"role": "assistant", "content": json.dumps(answer)}]
