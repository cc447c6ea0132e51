"""Model ids and model settings."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from fabula.bus.errors import BadInput
from fabula.bus.log.events import Seconds
from fabula.scenarios.errors import suggest_choices

OFFLINE = "offline"
PROVIDERS = ("openai", "azure", "openrouter", "anthropic", "ollama", "local")

Temperature = Annotated[float, Meta(ge=0, le=2)]
TokenCount = Annotated[int, Meta(ge=1, le=10_000_000)]
Price = Annotated[float, Meta(ge=0, le=1e6)]
Concurrency = Annotated[int, Meta(ge=1, le=10_000)]
ReasoningEffort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
Rate = Annotated[int, Meta(ge=1, le=10**12)]


class ModelChoice(Struct, frozen=True, omit_defaults=True):
    """A role's model as it is logged. It has no URL or API key, so a log cannot redirect either."""

    id: str
    alias: str | None = None
    temperature: Temperature | None = None
    max_tokens: TokenCount | None = None
    reasoning_effort: ReasoningEffort | None = None


class Endpoint(Struct, frozen=True):
    """A `[models.NAME]` table of fabula.toml."""

    model: str
    base_url: str | None = None
    api_key_env: str | None = None
    temperature: Temperature | None = None
    max_tokens: TokenCount | None = None
    reasoning_effort: ReasoningEffort | None = None
    api: Literal["chat", "responses"] | None = None
    context_tokens: TokenCount | None = None
    timeout_s: Seconds | None = None
    concurrency: Concurrency | None = None
    requests_per_minute: Rate | None = None
    tokens_per_minute: Rate | None = None
    input_usd_per_million: Price | None = None
    output_usd_per_million: Price | None = None
    cached_input_usd_per_million: Price | None = None
    cache_write_usd_per_million: Price | None = None

    def __post_init__(self) -> None:
        if (self.input_usd_per_million is None) != (self.output_usd_per_million is None):
            raise ValueError("incomplete price; give both input_usd_per_million and output_usd_per_million")
        cache_prices = (self.cached_input_usd_per_million, self.cache_write_usd_per_million)
        if self.input_usd_per_million is None and cache_prices != (None, None):
            raise ValueError("a price for cached tokens needs input_usd_per_million and output_usd_per_million too")
        if self.api and self.provider.strip().lower() not in ("openai", "azure", "openrouter"):
            raise ValueError(f"api = {self.api!r} applies only to openai/, azure/ and openrouter/ models")

    @property
    def provider(self) -> str:
        return self.model.partition("/")[0]

    @property
    def name(self) -> str:
        return self.model.partition("/")[2]

    @property
    def is_self_hosted(self) -> bool:
        return self.provider in (OFFLINE, "local", "ollama")

    @property
    def default_timeout_s(self) -> float | None:
        """Local inference can take many minutes per answer."""
        return self.timeout_s or (1_800.0 if self.provider in ("local", "ollama") else None)


def normalize_model_id(model_id: str, source: str, aliases: tuple[str, ...] = ()) -> str:
    """Return `model_id` as `provider/name` with a lower-case provider, or raise BadInput that names `source`."""
    provider, _, name = model_id.strip().partition("/")
    if model_id.strip().lower() == OFFLINE:
        return OFFLINE
    if provider.lower() in PROVIDERS and name and name.isprintable():
        return f"{provider.lower()}/{name}"
    choices = [OFFLINE, *(f"{prefix}/NAME" for prefix in PROVIDERS), *aliases]
    raise BadInput(f"{source}: unknown model {model_id!r}; {suggest_choices(model_id, choices)}")
