"""The strings that match an episode's requirements to a worker's capabilities. They are stored in Redis.

A code string includes a fingerprint of the source, so a worker never runs an episode on an outdated copy. A model
string includes a digest of its URL if the submitter could call it, so prompts are never sent to another server.
"""

import sys
from collections.abc import Iterable, Mapping
from contextlib import suppress

from fabula.agents.life.settings import TRAINED
from fabula.agents.models.choice import Endpoint, ModelChoice
from fabula.agents.models.credentials import load_credentials
from fabula.agents.models.prices import is_priced
from fabula.agents.roles import get_model
from fabula.agents.user_code import UserCode, is_code_reference
from fabula.bus.code.fingerprints import compute_fingerprint
from fabula.bus.errors import BadInput
from fabula.bus.log.events import BUS, FORMAT, Start
from fabula.bus.log.requests import hash_text
from fabula.bus.storage.keys import generate_episode_id
from fabula.engine.config import Config

HOSTED_PROVIDERS = ("openai", "azure", "openrouter", "anthropic")
_LOG_FORMAT = f"log format {FORMAT}"
_PRICE_SUFFIX = " with a price"
_PROCESS_ID = generate_episode_id()


def compute_requirements(
    starts: Iterable[Start], config: Config, user_code: Mapping[str, UserCode]
) -> dict[str, tuple[str, ...]]:
    """Return the requirements by role. The owner (`BUS`) folds every role's state, so it needs all code, no models."""
    requirements: dict[str, set[str]] = {BUS: {_LOG_FORMAT}}
    for start in starts:
        for role, spec in start.roles.items():
            code = {_describe_code(spec.actor, user_code.get(spec.actor))} if is_code_reference(spec.actor) else set()
            code |= {"a trained policy, which runs where its folder is"} if spec.actor == TRAINED else set()
            requirements[BUS] |= code
            (role_requirements := requirements.setdefault(spec.owner or role, {_LOG_FORMAT})).update(code)
            if choice := get_model(spec):
                has_builtin_price = _is_offered_by_provider(choice) and is_priced(Endpoint(choice.id))
                price_suffix = _PRICE_SUFFIX if config.limits.needs_prices or has_builtin_price else ""
                role_requirements.add(describe_model(choice) + _describe_address(choice, config) + price_suffix)
    return {role: tuple(sorted(names)) for role, names in requirements.items()}


def compute_capabilities(
    models: Mapping[ModelChoice, Endpoint], config: Config, user_code: Mapping[str, UserCode]
) -> frozenset[str]:
    capabilities = {_LOG_FORMAT, *(_describe_code(name, code) for name, code in user_code.items())}
    for choice, endpoint in models.items():
        names = {describe_model(choice), describe_model(choice) + _describe_address(choice, config)}
        if _is_offered_by_provider(choice) or is_priced(endpoint):
            capabilities |= {name + _PRICE_SUFFIX for name in names}
        if not (_is_offered_by_provider(choice) and config.limits.needs_prices):
            capabilities |= names
    return frozenset(capabilities)


def describe_model(choice: ModelChoice) -> str:
    """Name `choice` by its provider if that is hosted, since one key covers all its models, and otherwise by its id."""
    if choice.alias:
        return f"model {choice.alias} ({choice.id})"
    return f"provider {choice.id.partition('/')[0]}" if _is_offered_by_provider(choice) else f"model {choice.id}"


def _is_offered_by_provider(choice: ModelChoice) -> bool:
    return not choice.alias and choice.id.partition("/")[0] in HOSTED_PROVIDERS


def _describe_address(choice: ModelChoice, config: Config) -> str:
    with suppress(BadInput):
        endpoint = Endpoint(choice.id) if _is_offered_by_provider(choice) else config.get_logged_endpoint(choice)
        if url := load_credentials(endpoint).url:
            return f" at this address (#{hash_text(url.rpartition('@')[2].rstrip('/'))[:8]})"
    return ""


def _describe_code(name: str, code: UserCode) -> str:
    module_name, _, attributes = name.partition(":")
    imported = sys.modules.get(module_name)
    for attribute in attributes.split("."):
        imported = imported.get(attribute) if isinstance(imported, Mapping) else getattr(imported, attribute, None)
    if code is None or imported is not code or module_name == "__main__":
        return f"code {name}, which a worker cannot import"
    if fingerprint := compute_fingerprint(module_name):
        return f"code {name} in this version (#{fingerprint[:8]})"
    return f"code {name} as this process (#{_PROCESS_ID}) imported it, which is not the version on disk"
