"""Parses a person's reply to a plan by keywords. Only unqualified assent counts as acceptance."""

import re
from typing import Any

from fabula.policies.life.view import View
from fabula.scenarios.life.amounts import extract_variables
from fabula.scenarios.life.domain import Plan
from fabula.scenarios.life.keywords import compile_keywords, detect_stance, fold_case
from fabula.scenarios.life.worlds import AVAILABILITY

_ASSENT = (
    r"yes|yeah|yep|ok|okay|sure|agreed|deal|good|great|fine|perfect|lovely|brilliant|wonderful|nice|"
    r"go ahead|go on|book it|do it|好|可以|行|就这样|确定|同意"
)
_FILLER = r"that|that's|this|it|is|sounds|looks|please|then|thanks|thank you|let's|very|to me|的|吧|啊|很|了|谢谢"
_ONLY_ASSENT = re.compile(rf"(?:(?:{_ASSENT}|{_FILLER})(?![a-z'])[\s.,!。，！]*)+")
_TOO_EXPENSIVE = compile_keywords(["expensive", "cheaper", "pricey", "贵", "便宜"])
_REJECTION = re.compile(r"\b(no|not|without|swap|change|replace|drop|hate|dislike|instead of)\b|n['’]t|[不别换]")
_BUDGET_FACTOR = 0.85  # of the cost of a plan that is too expensive


def is_assent(text: str) -> bool:
    text = fold_case(text).replace("’", "'").strip()
    return len(text) < 100 and bool(_ONLY_ASSENT.fullmatch(text) and re.search(_ASSENT, text))


def extract_world_changes(text: str, view: View, plan: Plan) -> dict[str, Any]:
    """Return the variables in `text`, a lower budget if `plan` is too expensive, and its rejected options."""
    domain, changes = view.domain, extract_variables(text, view.domain)
    if plan and detect_stance(_TOO_EXPENSIVE, text):
        cost = domain.plans.attributes["cost"][domain.plans.find_row(plan)]
        changes.setdefault("budget", max(round(_BUDGET_FACTOR * cost), 1))
    for clause in filter(_REJECTION.search, re.split(r"[.,;!?。，；！？]|\bbut\b", fold_case(text))):
        for option in plan:
            if compile_keywords([option.rpartition("_")[2], domain.get_label(option, "zh")]).search(clause):
                changes[f"{AVAILABILITY}.{option}"] = False
    return changes
