"""Reads each provider's usage format into one set of token counts."""

import math
from typing import Any

from msgspec import Struct

BYTES_PER_TOKEN = 3  # overestimates English by about a third, and is about right for Chinese
_TICKS_PER_USD = 1e10


class TokenUsage(Struct, frozen=True):
    """None is a value that the provider did not report. The fields have the names of `Outcome`'s.

    `input_tokens` includes `cached_tokens` and `cache_write_tokens`. `output_tokens` includes `reasoning_tokens`.
    """

    input_tokens: int | None = None
    output_tokens: int | None = None
    cached_tokens: int = 0
    cache_write_tokens: int = 0
    reasoning_tokens: int = 0
    cost_usd: float | None = None


def estimate_tokens(text: str) -> int:
    return math.ceil(len(text.encode(errors="replace")) / BYTES_PER_TOKEN)


def parse_openai_usage(usage: Any) -> TokenUsage:
    """Read the `usage` of Chat Completions or Responses, with the extensions of compatible servers."""
    input_tokens = _get_count(usage, "prompt_tokens", "input_tokens")
    visible_tokens = _get_count(usage, "completion_tokens", "output_tokens")
    reasoning_tokens = _get_count(
        usage, "completion_tokens_details.reasoning_tokens", "output_tokens_details.reasoning_tokens"
    )
    # Gemini and xAI leave reasoning out of `completion_tokens`, and count it in `total_tokens`.
    output_tokens = max(visible_tokens, _get_count(usage, "total_tokens") - input_tokens if input_tokens else 0)
    if reasoning_tokens > output_tokens:
        output_tokens += reasoning_tokens
    return TokenUsage(
        input_tokens or None,
        output_tokens or None,
        _get_count(
            usage,
            "prompt_tokens_details.cached_tokens",
            "input_tokens_details.cached_tokens",
            "prompt_cache_hit_tokens",
        ),
        _get_count(usage, "prompt_tokens_details.cache_write_tokens", "input_tokens_details.cache_write_tokens"),
        reasoning_tokens or output_tokens - visible_tokens,
        _parse_cost(usage),
    )


def parse_anthropic_usage(usage: Any) -> TokenUsage:
    """Anthropic's `input_tokens` leaves out the tokens that were read from or written to its cache."""
    cached_tokens = _get_count(usage, "cache_read_input_tokens")
    cache_write_tokens = _get_count(usage, "cache_creation_input_tokens")
    return TokenUsage(
        _get_count(usage, "input_tokens") + cached_tokens + cache_write_tokens or None,
        _get_count(usage, "output_tokens") or None,
        cached_tokens,
        cache_write_tokens,
        _get_count(usage, "output_tokens_details.thinking_tokens"),
        _parse_cost(usage),
    )


def parse_ollama_usage(response: Any) -> TokenUsage:
    return TokenUsage(_get_count(response, "prompt_eval_count") or None, _get_count(response, "eval_count") or None)


def _parse_cost(usage: Any) -> float | None:
    cost = _get_number(usage, "cost")
    if isinstance(usage, dict) and usage.get("is_byok"):
        # With the user's upstream key, OpenRouter's `cost` is only its own fee.
        upstream_cost = _get_number(usage, "cost_details.upstream_inference_cost")
        return None if upstream_cost is None else (cost or 0) + upstream_cost
    ticks = _get_number(usage, "cost_in_usd_ticks")  # xAI
    return cost if ticks is None else ticks / _TICKS_PER_USD


def _get_count(usage: Any, *paths: str) -> int:
    """Return the first positive count among the dotted `paths`, or 0."""
    return int(next(filter(None, (_get_number(usage, path) for path in paths)), 0))


def _get_number(value: Any, path: str) -> float | None:
    for key in path.split("."):
        value = value.get(key) if isinstance(value, dict) else None
    return value if isinstance(value, int | float) and 0 <= value < 1e15 else None
