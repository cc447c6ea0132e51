"""Resolves the user's choice of actors and models into the role specifications of a `Start` event."""

import os
from collections.abc import Iterable, Mapping
from functools import lru_cache

import msgspec
from msgspec.structs import asdict, replace

from fabula.agents.code_references import expand_allowed_code
from fabula.agents.kind import EpisodeKind, RoleChoices
from fabula.agents.life.settings import TRAINED
from fabula.agents.models.choice import OFFLINE, Endpoint, ModelChoice
from fabula.agents.roles import BRIDGE_VERSION, OFF, SUBSTITUTE, Role, RoleSettings, get_model, get_role_settings
from fabula.agents.story_actor import StoryActor
from fabula.agents.user_code import (
    UserCode,
    get_fingerprint,
    is_actor,
    is_code_reference,
    register_user_code,
    requires_client,
    resolve_user_code,
)
from fabula.agents.validation import ensure_list, validate_name
from fabula.bus.errors import BadInput
from fabula.bus.log.events import RoleSpec, Supervision
from fabula.bus.log.history import History
from fabula.engine.config import Config
from fabula.scenarios.errors import suggest_choices

AllowedCode = Iterable[str | UserCode]


def load_user_code(allow: AllowedCode) -> dict[str, UserCode]:
    """Import the code, casts and modules in `allow`. Return the code under every name that a log may have for it."""
    named_code: dict[str, UserCode] = {}
    implied_code: dict[str, UserCode] = {}
    for named, implied in map(expand_allowed_code, [allow] if isinstance(allow, Mapping) else ensure_list(allow)):
        for name, code in named.items():
            register_user_code(named_code, name, code)
        implied_code |= implied
    return implied_code | named_code


def load_fork_code(history: History, allow: AllowedCode, control: RoleChoices | None) -> dict[str, UserCode]:
    """Return the code in `allow`, with that in `control` under the names that `history` has for those roles."""
    user_code, roles = load_user_code(allow), history.get_start(history.last_turn).roles
    user_roles = [role for role, spec in roles.items() if is_code_reference(spec.actor)]
    for role, reference in (control or {}).items():
        user_code[roles[validate_name(role, user_roles, "role", "`control=`")].actor] = resolve_user_code(reference)[1]
    return user_code


class RoleResolver:
    """The most specific choice wins: `use`, then the role's table in `config`, then `model`.

    `user_code` collects the code in `allow` and every piece of the user's code that a role resolves to.
    """

    def __init__(self, config: Config, model: str | None = None, allow: AllowedCode = ()) -> None:
        self.config, self.user_code = config, load_user_code(allow)
        self.default_model = model or os.environ.get("FABULA_MODEL") or config.model
        self.story_settings = asdict(config.story) | {"pacing": msgspec.to_builtins(config.pacing)}
        config.resolve_endpoint(self.default_model, "`model=`" if model else "FABULA_MODEL")

    def resolve_role(
        self, kind: EpisodeKind, role: str, choice: str | UserCode | None, current: RoleSpec | None = None
    ) -> RoleSpec:
        """Return the specification of `role`, given an actor or a model as `choice`.

        The other of the two stays as in `current`, or else as configured. Raise BadInput if `choice` is invalid.
        """
        definition, configured = kind.get_role(role), self.config.get_role(role)
        if isinstance(choice, str) and (spec := kind.resolve_checkpoint(role, choice.strip())):
            return replace(spec, supervision=self.resolve_supervision(definition, role, None))
        default_actor = (kind.uses_configured_actors and configured.actor) or next(iter(definition.actors), OFF)
        actor = current.actor if current else default_actor.lower()
        model = get_model(current) if current else None
        swaps_clients = bool(current and get_role_settings(current).swaps_clients)
        if isinstance(choice, str) and choice.strip().lower() in definition.choices:
            actor = choice.strip().lower()
        elif isinstance(choice, str) and not is_code_reference(choice):
            actor, swaps_clients = self._select_model_actor(definition, role, actor, choice)
            model = self.resolve_model(role, choice)
        elif choice is not None:
            actor, swaps_clients = self.register_code(choice), False
        code = self.user_code.get(actor) or definition.actors.get(actor)
        settings = RoleSettings()
        if actor in self.user_code:
            bridge = 1 if is_actor(code) else BRIDGE_VERSION
            fingerprint = (
                _get_class_fingerprint(code) if isinstance(code, type) else get_fingerprint(actor, self.user_code)
            )
            settings = RoleSettings(fingerprint=fingerprint, bridge=bridge)
        if not (swaps_clients or actor == SUBSTITUTE or (code and not kind.runs_program and needs_model(code))):
            return RoleSpec(actor, msgspec.to_builtins(settings), self.resolve_supervision(definition, role, None))
        model = model or self.resolve_model(role, configured.model or self.default_model)
        settings = replace(settings, model=model, swaps_clients=swaps_clients, keeps_sampling=swaps_clients)
        supervision = self.resolve_supervision(definition, role, self.config.get_endpoint(model))
        return RoleSpec(actor, msgspec.to_builtins(settings), supervision)

    def resolve_model(self, role: str, name: str) -> ModelChoice:
        (alias, endpoint), configured = self.config.resolve_endpoint(name, f"`use=` {role}"), self.config.get_role(role)
        temperature = endpoint.temperature if configured.temperature is None else configured.temperature
        effort = configured.reasoning_effort or endpoint.reasoning_effort
        return ModelChoice(endpoint.model, alias, temperature, configured.max_tokens or endpoint.max_tokens, effort)

    def get_configured_model(self, role: str) -> str | None:
        return self.config.get_role(role).model

    def register_code(self, reference: str | UserCode) -> str:
        return register_user_code(self.user_code, *resolve_user_code(reference))

    def _select_model_actor(self, definition: Role, role: str, actor: str, model: str) -> tuple[str, bool]:
        """Return the actor that will call `model`, and whether it is an agent whose own clients must be replaced."""
        if "/" in model or model.strip().lower() in (OFFLINE, *self.config.models):
            code = self.user_code.get(actor) or definition.actors.get(actor)
            is_unloaded_code = code is None and actor not in (OFF, TRAINED)
            if actor == SUBSTITUTE or is_unloaded_code or (code and is_actor(code) and needs_model(code)):
                return actor, False
            if code and not is_actor(code):
                return actor, True
            if definition.model_actor:
                return definition.model_actor, False
        if model.strip().lower() == OFF:
            raise BadInput(f"{role} cannot be switched off, because the episode requires it")
        choices = [*definition.choices, OFFLINE, "PROVIDER/MODEL", *self.config.models, "module:object"]
        raise BadInput(
            f"{model!r} is not an actor, policy or model for the role {role}; {suggest_choices(model, choices)}"
        )

    def resolve_supervision(self, definition: Role, role: str, endpoint: Endpoint | None) -> Supervision:
        if endpoint is None and role not in self.config.roles:
            return definition.supervision
        values = {name: getattr(self.config.get_role(role), name) for name in Supervision.__struct_fields__}
        values["timeout_s"] = values["timeout_s"] or (endpoint and endpoint.default_timeout_s)
        return replace(definition.supervision, **{name: value for name, value in values.items() if value is not None})


@lru_cache(maxsize=256)
def _get_class_fingerprint(actor_type: type) -> str | None:
    """A class keeps the code that it was imported with, so its files need not be examined for each episode."""
    return get_fingerprint("", {"": actor_type})


def needs_model(code: UserCode) -> bool:
    return (isinstance(code, type) and issubclass(code, StoryActor) and code.calls_model) or requires_client(code)
