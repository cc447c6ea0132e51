"""The cost of a call: as the provider reports it, from configured prices, or from the genai-prices table.

The table is read from the installed package. Nothing is downloaded.
"""

from contextlib import suppress
from functools import lru_cache

from msgspec.structs import replace
lazy import genai_prices

from fabula.agents.models.choice import Endpoint
from fabula.agents.models.credentials import get_base_url
from fabula.agents.models.usage import TokenUsage
from fabula.bus.log.events import Outcome

# OpenRouter reports the cost, and an Azure deployment's model is known only from its response.
_PRICED_BY_RESPONSE = ("openrouter", "azure")


def is_priced(endpoint: Endpoint) -> bool:
    """Return whether calls to `endpoint` can be expected to have a known cost."""
    return endpoint.provider in _PRICED_BY_RESPONSE or compute_cost(endpoint, TokenUsage(1, 1)) is not None


def add_cost(outcome: Outcome, endpoint: Endpoint) -> Outcome:
    """Set `cost_usd` if it can be known. A reported cost of zero does not override configured prices."""
    is_reported = outcome.cost_usd or (outcome.cost_usd == 0 and endpoint.input_usd_per_million is None)
    if is_reported or outcome.output_tokens is None:
        return outcome
    return replace(outcome, cost_usd=compute_cost(endpoint, outcome, outcome.served_model))


def estimate_cancelled_call(endpoint: Endpoint, input_tokens: int) -> Outcome:
    """Return the outcome of one request to `endpoint` that was cancelled before any response."""
    outcome = Outcome("cancelled", requests=1, input_tokens=input_tokens, output_tokens=0, is_estimate=True)
    return add_cost(outcome, endpoint)


def compute_cost(endpoint: Endpoint, usage: TokenUsage | Outcome, served_model: str = "") -> float | None:
    """Return the cost of `usage` in US dollars, or None if the model has no known price."""
    input_tokens, output_tokens = usage.input_tokens or 0, usage.output_tokens or 0
    cached_tokens = min(usage.cached_tokens, input_tokens)
    write_tokens = min(usage.cache_write_tokens, input_tokens - cached_tokens)
    input_price, output_price = endpoint.input_usd_per_million, endpoint.output_usd_per_million
    if input_price is not None and output_price is not None:
        items = (
            (input_tokens - cached_tokens - write_tokens, input_price),
            (cached_tokens, endpoint.cached_input_usd_per_million),
            (write_tokens, endpoint.cache_write_usd_per_million),
            (output_tokens, output_price),
        )
        return sum(tokens * (input_price if price is None else price) for tokens, price in items) / 1e6
    if endpoint.is_self_hosted:
        return 0.0
    for name in filter(None, (served_model, endpoint.name)):
        if provider_id := _find_table_provider(name, endpoint.provider, get_base_url(endpoint)):
            counts = genai_prices.Usage(
                input_tokens=input_tokens,
                output_tokens=output_tokens,
                cache_read_tokens=cached_tokens or None,
                cache_write_tokens=write_tokens or None,
            )
            return float(genai_prices.calc_price(counts, name, provider_id=provider_id).total_price)
    return None


@lru_cache(maxsize=1_024)
def _find_table_provider(name: str, provider: str, url: str) -> str | None:
    """Return the table's provider id for model `name`: by `url`, else by `provider`, else by the model's vendor."""
    table = genai_prices.data_snapshot.get_snapshot()
    for provider_id, provider_url in ((None, url), (provider, None), (None, None)):
        with suppress(LookupError):
            return table.find_provider_model(name, None, provider_id, provider_url)[0].id
    return None
