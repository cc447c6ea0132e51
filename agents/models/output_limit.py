"""Sizes a request's output limit so that a model's reasoning does not use up the tokens for its answer.

The limit is the answer's own limit plus an allowance that is learned from the model's responses. It is not part of
a call's key, so what has been learned never changes which recorded answers are reused or replayed.
"""

import re

from fabula.agents.models.answers import find_answer_text
from fabula.agents.models.chat import ChatRequest
from fabula.agents.models.errors import ProviderError
from fabula.agents.models.usage import estimate_tokens
from fabula.bus.log.events import Outcome
from fabula.bus.storage.store import Store

ALLOWANCE_STEPS = (8_192, 16_384, 32_768)
_HEADROOM = 1.5  # the allowance over the longest reasoning seen
_MIN_REASONING_TOKENS = 256  # a smaller gap between billed and visible tokens may be an error of the estimate
_MIN_CEILING_TOKENS = 4_096
_EXPIRY_S = 30 * 86_400
_LIMIT_TOO_HIGH = (
    r"^(?=.*max_?(completion_?|output_?|new_)?tokens)"
    r"(?=.*(too (large|high)|less than|at most|exceed|maximum|range|greater than|>))"
)
_REQUEST_TOO_LARGE = r"context (length|window|limit)|tokens per minute"


class OutputLimit:
    """The output limit of one model. The allowance is shared through Redis once `load` has run."""

    def __init__(self) -> None:
        self.allowance_tokens = 0
        self._ceiling_tokens: int | None = None
        self._storage: tuple[Store, str] | None = None

    async def load(self, store: Store, model_key: str) -> None:
        key = f"fabula:reasoning-allowance:{model_key}"
        self._storage = store, key
        self.allowance_tokens = int(await store.appender.run(("GETEX", key, "EX", _EXPIRY_S)) or 0)

    def compute_limit(self, request: ChatRequest) -> int | None:
        if request.is_limit_fixed or request.max_tokens is None:
            return request.max_tokens
        initial_tokens = 0 if request.reasoning_effort in (None, "none") else ALLOWANCE_STEPS[0]
        limit = request.max_tokens + max(self.allowance_tokens, initial_tokens)
        return min(limit, self._ceiling_tokens or limit)

    def lower_limit(self, request: ChatRequest, limit: int | None, error: ProviderError) -> int | None:
        """Return a lower limit to try if `error` says that `limit` is too high, else None."""
        if request.is_limit_fixed or request.max_tokens is None or limit is None:
            return None
        floor = min(request.max_tokens, _MIN_CEILING_TOKENS)
        if limit <= floor:
            return None
        if error.matches(_REQUEST_TOO_LARGE):  # this depends on the prompt, so it is not remembered
            return max(floor, limit // 2)
        if not error.matches(_LIMIT_TOO_HIGH):
            return None
        quoted = [number for number in map(int, re.findall(r"\b\d{4,7}\b", error.message)) if floor <= number < limit]
        self._ceiling_tokens = max(quoted, default=max(floor, limit // 2))
        return self._ceiling_tokens

    def update_allowance(self, request: ChatRequest, limit: int | None, outcome: Outcome) -> bool:
        """Learn from the `outcome` of a request sent with `limit`.

        Return True if reasoning used up the answer's tokens and the request should be resent with a higher limit.
        """
        if request.is_limit_fixed or request.max_tokens is None or limit is None:
            return False
        answer_text = find_answer_text(outcome.text, is_json=request.schema is not None)
        answer_tokens = estimate_tokens(answer_text + str(outcome.more.get("tool_calls", "")))
        reasoning_tokens = outcome.reasoning_tokens or (outcome.output_tokens or 0) - answer_tokens
        has_reasoned = bool(outcome.reasoning_tokens) or reasoning_tokens >= _MIN_REASONING_TOKENS
        if outcome.status == "ok" and has_reasoned:
            self._raise_allowance(_HEADROOM * reasoning_tokens)
        is_starved = not answer_text or (has_reasoned and answer_tokens < request.max_tokens)
        if outcome.status != "truncated" or not is_starved:
            return False
        self._raise_allowance(limit - request.max_tokens + 1)
        return (self.compute_limit(request) or 0) > limit

    def _raise_allowance(self, min_tokens: float) -> None:
        allowance_tokens = next((step for step in ALLOWANCE_STEPS if step >= min_tokens), ALLOWANCE_STEPS[-1])
        if allowance_tokens > self.allowance_tokens:
            self.allowance_tokens = allowance_tokens
            if self._storage:
                store, key = self._storage
                store.appender.send_nowait(("SET", key, allowance_tokens, "EX", _EXPIRY_S))
