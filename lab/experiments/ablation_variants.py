"""Parses the variants of an ablation. A program's roles are known only from the logs of its runs."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from fabula.agents.cast import Resources, build_cast
from fabula.agents.kind import EpisodeKind
from fabula.agents.members import get_acting_role, get_role_stem, is_member_model_call
from fabula.agents.program.messages import PROGRAM
from fabula.agents.roles import OFF
from fabula.agents.user_code import UserCode, is_code_reference
from fabula.agents.validation import split_names, validate_name
from fabula.bus.errors import BadInput
from fabula.bus.log.events import Start
from fabula.bus.log.history import History
from fabula.engine.member_changes import find_member
from fabula.engine.program_changes import resolve_roles
from fabula.engine.role_resolver import RoleResolver
from fabula.engine.role_states import select_roles
from fabula.lab.experiments.versions import describe_code
from fabula.replay.interventions import Intervention, Use
from fabula.scenarios.errors import suggest_choices

DEFAULT_ABLATED_ROLES = ("memory", "pacing", "planning", "artifact")
Swaps = Mapping[str, str | UserCode] | Iterable[tuple[str, str | UserCode]]


class VariantKey(NamedTuple):
    """Two instances of one class have the same `label`, so `position` tells their variants apart."""

    label: str
    position: int = 0


def _list_changes(off: Iterable[str] | None, swap: Swaps) -> list[tuple[str, str | UserCode]]:
    """Return the role and the choice of each variant, or nothing if `off` and `swap` leave that to the default."""
    swaps = swap.items() if isinstance(swap, Mapping) else swap
    changes = [*((role, OFF) for role in split_names(() if off is None else off)), *swaps]
    if off is not None and not changes:
        raise BadInput("there is nothing to ablate; name a role to switch off with `off=`, or to swap with `swap=`")
    return changes


async def parse_variants(
    kind: EpisodeKind, resolver: RoleResolver, start: Start, off: Iterable[str] | None, swap: Swaps
) -> list[Use]:
    """Return one change to `start` for each variant, and add the swapped code to `resolver.user_code`."""
    if kind.runs_program:
        return _parse_program_variants(resolver, off, swap)
    default_roles, member_roles = [role for role in DEFAULT_ABLATED_ROLES if role in start.roles], list[str]()
    if kind.member_owner:
        instrumenter = build_cast(start, Resources(resolver.user_code)).instrumenters[kind.member_owner]
        member_roles = list((await instrumenter.prepare()).members)
        default_roles = await instrumenter.list_optional_roles()
    variants = []
    for name, actor in _list_changes(off, swap) or _list_changes(default_roles, ()):
        role = validate_name(
            find_member(start, name) or name, dict.fromkeys([*member_roles, *start.roles]), "role", "ablate"
        )
        if is_code_reference(actor):
            resolver.register_code(actor)
        elif role in member_roles and actor.strip().lower() == OFF and role not in default_roles:
            choices = suggest_choices("", default_roles) if default_roles else "give `swap=` instead"
            raise BadInput(f"{role} cannot be switched off, because it is off already or is required; {choices}")
        if Use(role, actor) in variants:
            raise BadInput(f"a variant of {role} is listed twice; list it once")
        variants.append(Use(role, actor))
    return variants


def list_variant_changes(history: History, variant: Use) -> list[Intervention]:
    return resolve_roles(history, variant) if history.start.cast == PROGRAM else [variant]


def list_chat_roles(history: History) -> list[str]:
    """Return the roles that can be switched off or given another model, in the order of their first calls."""
    calls = sorted(filter(is_member_model_call, history.events), key=lambda event: event.turn)
    return list(dict.fromkeys(map(get_acting_role, calls)))


def index_variants(variants: Iterable[Use]) -> dict[VariantKey, Use]:
    return {VariantKey(_format_label(variant), index): variant for index, variant in enumerate(variants)}


def select_variants(history: History, variants: Sequence[Use]) -> dict[VariantKey, Use]:
    """Return those of `variants` whose role the run has. With none, switch off each role of a program.

    That goes by stem, because an agent whose prompt quotes its input has another role in every run.
    """
    if history.start.cast != PROGRAM:
        return index_variants(variants)
    roles = list_chat_roles(history)
    if not variants:
        return {VariantKey(_format_label(Use(stem, OFF))): Use(stem, OFF) for stem in map(get_role_stem, roles)}
    return {key: variant for key, variant in index_variants(variants).items() if has_role(variant, roles)}


def has_role(variant: Use, roles: Collection[str]) -> bool:
    return variant.role == PROGRAM or bool(select_roles(variant.role, roles))


def _format_label(variant: Use) -> str:
    return f"{variant.role}={describe_code(variant.actor)}"


def check_roles_exist(variants: Iterable[Use], roles: Iterable[str]) -> None:
    """Raise BadInput if the role of one of `variants` starts none of `roles`, which are those of all runs."""
    known_roles = list(dict.fromkeys(roles))
    if not known_roles:
        raise BadInput("no run of the program made a chat request through the recorder, so there is nothing to ablate")
    for variant in variants:
        if not any(has_role(variant, [role]) for role in known_roles):
            raise BadInput(
                f"no run has a role {variant.role!r} that makes a chat request; "
                f"{suggest_choices(variant.role, known_roles)}"
            )


def _parse_program_variants(resolver: RoleResolver, off: Iterable[str] | None, swap: Swaps) -> list[Use]:
    variants = [Use(name.strip().lower(), actor) for name, actor in _list_changes(off, swap)]
    for index, variant in enumerate(variants):
        if not variant.role:
            raise BadInput("the name of a role is empty; `fabula show EP` lists a program's roles")
        if variant in variants[:index]:
            raise BadInput(f"a variant of {variant.role} is listed twice; list it once")
        if is_code_reference(variant.actor):
            if variant.role != PROGRAM:
                raise BadInput('code can replace only the whole program; give `swap={"program": NEW_CODE}`')
            resolver.register_code(variant.actor)
    return variants
