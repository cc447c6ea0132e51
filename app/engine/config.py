"""The schema and loader of fabula.toml."""

import os
from collections.abc import Collection
from pathlib import Path
from typing import Annotated, Literal

from msgspec import Meta, Struct
from msgspec.structs import replace

from fabula.agents.kind import TEAM
from fabula.agents.models.choice import (
    OFFLINE,
    Concurrency,
    Endpoint,
    ModelChoice,
    ReasoningEffort,
    Temperature,
    TokenCount,
    normalize_model_id,
)
from fabula.agents.models.prices import is_priced
from fabula.agents.registry import list_role_names
from fabula.agents.settings import StoryOptions
from fabula.agents.story.roles import STORY_ROLES
from fabula.agents.validation import reraise_as_bad_input, validate_name
from fabula.bus.errors import BadInput
from fabula.bus.log.events import Backoff, Restarts, Retries, Seconds
from fabula.bus.runtime.budget import DAY, Budget, Count, Dollars, describe_missing_price
from fabula.policies.life.outcomes import Weights
from fabula.policies.story.pacing import PacingRules
from fabula.scenarios.errors import suggest_choices
lazy from fabula.scenarios import documents

FILE_NAME = "fabula.toml"


class RoleConfig(Struct, frozen=True):
    model: str | None = None
    actor: str | None = None
    temperature: Temperature | None = None
    max_tokens: TokenCount | None = None
    reasoning_effort: ReasoningEffort | None = None
    timeout_s: Seconds | None = None
    retries: Retries | None = None
    backoff_s: Backoff | None = None
    restarts: Restarts | None = None
    then: Literal["stop", "fall_back"] | None = None


class Limits(Struct, frozen=True):
    calls: Count | None = None
    tokens: Count | None = None
    cost_usd: Dollars | None = None
    daily_calls: Count | None = None
    daily_tokens: Count | None = None
    daily_cost_usd: Dollars | None = None
    concurrency: Concurrency | None = None

    @property
    def budgets(self) -> tuple[Budget, ...]:
        per_episode = Budget(self.calls, self.tokens, self.cost_usd)
        daily = Budget(self.daily_calls, self.daily_tokens, self.daily_cost_usd, DAY)
        return tuple(budget for budget in (per_episode, daily) if budget.calls or budget.tokens or budget.cost_usd)

    @property
    def needs_prices(self) -> bool:
        return bool(self.cost_usd or self.daily_cost_usd)


class Config(Struct, frozen=True):
    model: str = OFFLINE
    models: dict[Annotated[str, Meta(pattern=r"^[\w.-]+$")], Endpoint] = {}
    roles: dict[str, RoleConfig] = {}
    limits: Limits = Limits()
    story: StoryOptions = StoryOptions()
    pacing: PacingRules = PacingRules()
    utility: Weights = Weights()

    def get_role(self, name: str) -> RoleConfig:
        return self.roles.get(name) or RoleConfig()

    def resolve_endpoint(self, name: str, source: str) -> tuple[str | None, Endpoint]:
        """Return the alias, if `name` is one, and the endpoint of the model `name`. `source` prefixes errors."""
        if (alias := name.strip().lower()) in self.models:
            return alias, self.models[alias]
        return None, Endpoint(normalize_model_id(name, source, tuple(self.models)))

    def get_endpoint(self, choice: ModelChoice) -> Endpoint:
        """Return the endpoint of the alias of `choice`, or else the default for its id, without validation."""
        return self.models.get(choice.alias or "", Endpoint(choice.id))

    def get_logged_endpoint(self, choice: ModelChoice) -> Endpoint:
        """Return the endpoint of a log's `choice`. Raise BadInput if it is not configured or lacks a required price."""
        endpoint = self.models.get(choice.alias) if choice.alias else self.resolve_endpoint(choice.id, "the log")[1]
        if endpoint is None or endpoint.model != choice.id:
            raise BadInput(
                f"the episode uses the model {choice.alias!r} ({choice.id}); define it as [models.{choice.alias}] "
                f"in {FILE_NAME}, or give that file as `config=`"
            )
        if self.limits.needs_prices and not is_priced(endpoint):
            raise BadInput(describe_missing_price(choice.id))
        return endpoint


ConfigSource = str | Path | Config | None


def load_config(source: ConfigSource) -> Config:
    """Load `source`, or else FABULA_CONFIG, or else fabula.toml in the working directory if it exists."""
    if isinstance(source, Config):
        return source
    explicit_path = source or os.environ.get("FABULA_CONFIG")
    path = Path(explicit_path or FILE_NAME)
    if not explicit_path and not path.exists():
        return Config()
    with reraise_as_bad_input():
        config = documents.load_document(path, Config)
    models = {
        alias.lower(): replace(endpoint, model=normalize_model_id(endpoint.model, f"{path}: models.{alias}.model"))
        for alias, endpoint in config.models.items()
    }
    roles = {validate_role(name, f"{path}: roles", list_role_names()): role for name, role in config.roles.items()}
    if len(models) < len(config.models) or len(roles) < len(config.roles):
        raise BadInput(f"{path}: two tables have the same name in different letter case; keep one")
    config = replace(config, models=models, roles=roles)
    config.resolve_endpoint(config.model, f"{path}: model")
    for name, role in roles.items():
        if role.model:
            config.resolve_endpoint(role.model, f"{path}: roles.{name}.model")
        if role.actor and name == TEAM:
            raise BadInput(f"{path}: roles.team.actor: give the team as `team=`")
        if role.actor and role.actor.lower() not in (choices := STORY_ROLES[name].choices):
            raise BadInput(
                f"{path}: roles.{name}.actor: unknown actor {role.actor!r}; "
                f"{suggest_choices(role.actor, choices)} (give your own code in `use=`)"
            )
    return config


def validate_role(name: str, source: str, roles: Collection[str] = STORY_ROLES) -> str:
    return validate_name(name, roles, "role", source)
