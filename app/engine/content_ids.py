"""Content-addressed episode ids, which let a repeated experiment reuse the episodes of an earlier run."""

from collections.abc import Sequence

from fabula.agents.cast import get_request_versions
from fabula.agents.models.credentials import compute_endpoint_id, get_base_url
from fabula.agents.roles import get_model
from fabula.agents.user_code import is_code_reference
from fabula.bus.log.events import Message, Start
from fabula.bus.log.requests import compute_key
from fabula.bus.storage.keys import generate_episode_id, get_tree_id
from fabula.engine.config import Config


def get_identity_fields(start: Start) -> object:
    """Return the fields of `start` to hash. Supervision is excluded, so changing a timeout reruns no episode."""
    return start.seed, start.settings, {role: (spec.actor, spec.settings) for role, spec in start.roles.items()}


def compute_fork_id(parent: str, change: object) -> str:
    return f"{compute_key(parent, change)[:8]}-{get_tree_id(parent)}"


def list_endpoint_ids(start: Start, config: Config) -> list[str]:
    """Return the id of the server behind each role's model. A model that runs in this process has none."""
    choices = filter(None, (get_model(start.roles[role]) for role in sorted(start.roles)))
    endpoints = map(config.get_endpoint, choices)
    return list(filter(None, (compute_endpoint_id(get_base_url(endpoint)) for endpoint in endpoints)))


def compute_episode_id(start: Start, inputs: Sequence[Message], config: Config) -> str:
    """Return the episode's content id, or a random id if its cast has user code, which may have changed.

    It depends on the built-in prompt versions, because the episode is the control of forks that use current ones.
    """
    if any(is_code_reference(spec.actor) and not spec.actor.startswith("fabula.") for spec in start.roles.values()):
        return generate_episode_id()
    dependencies = [*sorted(get_request_versions(start).items()), *list_endpoint_ids(start, config)]
    tool_kinds = sorted(start.tools.kinds.items()) if start.tools else []  # forks inherit them
    return compute_key(get_identity_fields(start), inputs, [*dependencies, *tool_kinds])[:12]
