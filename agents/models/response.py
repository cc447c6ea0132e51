"""Collects one response, streamed or whole, and turns it into an outcome."""

import re
from typing import Any

import msgspec
from msgspec.structs import asdict, replace

from fabula.agents.models.chat import OnText, ProviderState, ToolCall
from fabula.agents.models.usage import TokenUsage, estimate_tokens
from fabula.bus.log.events import CallStatus, Outcome

MAX_ANSWER_CHARACTERS = 400_000
# Patterns, because compatible servers vary the spelling, as in `model_length` or `content_filter: OTHER`.
_STOP_REASON_PATTERNS: dict[CallStatus, str] = {
    "truncated": r"length|max_|context_window|incomplete",
    "filtered": r"content_filter|safety|recitation|prohibited|blocklist|sensitive|guardrail",
    "refused": r"refusal",
    "error": r"error|fail|abort|cancel|malformed|insufficient|pause_turn|^unload$",
}


class ChatResponse:
    """What has arrived so far. A protocol's reader fills it in."""

    def __init__(self, on_text: OnText | None = None) -> None:
        self.text = self.refusal = self.served_model = ""
        self.stop_reason: str | None = None
        self.usage = TokenUsage()
        self.tool_calls: list[ToolCall] = []
        self.state: ProviderState | None = None
        self.sent_body: dict[str, Any] = {}
        self.sent_max_tokens: int | None = None
        self.is_streaming = on_text is not None
        self._estimated_reasoning_tokens = 0
        self._on_text = on_text

    def append_text(self, text: str | None) -> None:
        if text:
            self.text += text
            if len(self.text) > MAX_ANSWER_CHARACTERS:
                raise ValueError(f"the answer exceeds {MAX_ANSWER_CHARACTERS:,} characters")
            if self._on_text:
                self._on_text(self.text)

    def count_reasoning(self, text: object) -> None:
        """Reasoning is neither streamed nor kept. Its size counts if the provider reports no usage."""
        if isinstance(text, str):
            self._estimated_reasoning_tokens += estimate_tokens(text)

    @property
    def has_output(self) -> bool:
        return bool(self.text or self._estimated_reasoning_tokens or self.usage != TokenUsage())

    def build_outcome(self, estimated_input_tokens: int) -> Outcome:
        """Return the outcome of a response that arrived whole."""
        status, detail = self._classify()
        more: dict[str, Any] = {}
        if status == "ok" and self.tool_calls:
            more = {"tool_calls": self.tool_calls} | ({"provider_state": self.state} if self.state else {})
        outcome = Outcome(status, self.text, detail, more=msgspec.to_builtins(more))
        return self.add_usage(outcome, estimated_input_tokens)

    def add_usage(self, outcome: Outcome, estimated_input_tokens: int) -> Outcome:
        """Add the reported usage to `outcome`. A count that is missing is estimated, and marked so."""
        usage, output_tokens = self.usage, self.usage.output_tokens
        if output_tokens is None:
            written_text = self.text + self.refusal + "".join(call.arguments for call in self.tool_calls)
            output_tokens = estimate_tokens(written_text) + self._estimated_reasoning_tokens
            if outcome.status == "truncated":
                output_tokens = max(output_tokens, self.sent_max_tokens or 0)
        is_estimate = usage.input_tokens is None or (usage.output_tokens is None and output_tokens > 0)
        usage = replace(usage, input_tokens=usage.input_tokens or estimated_input_tokens, output_tokens=output_tokens)
        return replace(outcome, **asdict(usage), is_estimate=is_estimate, served_model=str(self.served_model)[:200])

    def _classify(self) -> tuple[CallStatus, str]:
        if self.refusal:
            return "refused", self.refusal
        for status, pattern in _STOP_REASON_PATTERNS.items():
            if re.search(pattern, self.stop_reason or "", re.IGNORECASE):
                has_limit = status == "truncated" and self.sent_max_tokens
                limit = f" (the limit was {self.sent_max_tokens:,} tokens)" if has_limit else ""
                return status, f"the provider stopped with {self.stop_reason}{limit}"
        return ("ok", "") if self.text.strip() or self.tool_calls else ("empty", "the model wrote nothing")
