"""A scripted model for the search for fixes: it proposes given changes, and obeys the instructions defined here."""

import json
import re

from support.provider import Answer
from support.refund_model import PROMPT_FIX, REFUSED_REPLY, RefundModel, get_agent_name, get_system_prompt

NEVER_REFUND, BE_POLITE = "Never refund anything.", "Be polite."


def build_change(action, text, find=""):
    return {"action": action, "find": find, "text": text}


def append_text(text, role):
    return [build_change(f"add to the prompt of {role}", text)]


def is_proposal_request(request):
    return "diagnosis" in request.fields


def answer_proposal(*fixes):
    """Each of `fixes` is a list of changes."""
    return Answer(json.dumps({"diagnosis": "It ignored the policy.", "fixes": [{"changes": fix} for fix in fixes]}))


def find_refund_role(request):
    return re.search(r'"role": "(refund\w*)"', request.prompt)[1]


class FixableRefundModel(RefundModel):
    """It proposes adding each of `instructions` to the refund agent's prompt, or else each of `fixes`."""

    def __init__(self, instructions=(BE_POLITE, PROMPT_FIX), fixes=(), **options):
        super().__init__(**options)
        self.instructions, self.fixes = instructions, fixes

    def respond(self, request):
        if is_proposal_request(request):
            fixes = self.fixes or [append_text(text, find_refund_role(request)) for text in self.instructions]
            return answer_proposal(*fixes)
        if get_agent_name(request) == "refund" and NEVER_REFUND in get_system_prompt(request):
            return Answer(REFUSED_REPLY)
        return super().respond(request)
