"""Parses interventions from options, files and objects, and validates their fields."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from msgspec.structs import asdict, replace

from fabula.agents.kind import RoleChoices
from fabula.agents.registry import get_kind
from fabula.agents.roles import OFF, get_model, get_role_settings
from fabula.agents.user_code import is_code_reference
from fabula.agents.validation import reraise_as_bad_input
from fabula.bus.errors import BadInput
from fabula.bus.log.history import History
from fabula.engine.member_changes import retarget
from fabula.replay.interventions import KINDS, Intervention, Say, Use
from fabula.scenarios.conversion import convert
from fabula.scenarios.errors import suggest_choices
lazy from fabula.engine import program_changes
lazy from fabula.scenarios import documents

MAX_INTERVENTIONS = 200
_SingleSource = Intervention | Mapping[str, Any] | str | Path
InterventionSource = _SingleSource | Iterable[_SingleSource]


def parse_interventions(do: InterventionSource) -> list[Intervention]:
    """Parse `do`: one or several of an intervention, a mapping with the key `do`, or the path of a file of those."""
    interventions: list[Intervention] = []
    with reraise_as_bad_input():
        for item in [do] if isinstance(do, Intervention | Mapping | str | Path) else do:
            if isinstance(item, str | Path):
                interventions += _read_file(Path(item))
            elif isinstance(item, Use):
                interventions.append(replace(convert(asdict(item) | {"actor": ""}, Use, "use"), actor=item.actor))
            elif isinstance(item, Intervention):
                interventions.append(convert(asdict(item), type(item), get_intervention_kind(item)))
            else:
                interventions.append(_parse_mapping(item, "the intervention"))
    if len(interventions) > MAX_INTERVENTIONS:
        raise BadInput(f"there are {len(interventions)} interventions; give at most {MAX_INTERVENTIONS}")
    return interventions


def get_intervention_kind(intervention: Intervention) -> str:
    return next((name for name, kind in KINDS.items() if isinstance(intervention, kind)), "intervention")


def _read_file(path: Path) -> list[Intervention]:
    content = documents.read_document(path)
    if isinstance(content, dict) and [str(key).lower() for key in content] == ["interventions"]:
        (content,) = content.values()
    items = [item for item in (content if isinstance(content, list) else [content]) if item]
    if not items:
        raise BadInput(f"{path}: it holds no intervention; list some, each with `do`")
    interventions = [_parse_mapping(item, f"{path}: item {number}") for number, item in enumerate(items, 1)]
    for item in interventions:
        if isinstance(item, Use) and is_code_reference(item.actor):
            raise BadInput(f"{path}: a file cannot cause an import; give {item.actor!r} in `use=`")
    return interventions


def _parse_mapping(item: object, source: str) -> Intervention:
    fields = dict(item) if isinstance(item, Mapping) else {}
    kind_keys = [key for key in fields if str(key).strip().lower() == "do"]
    if len(kind_keys) != 1:
        raise BadInput(f"{source}: the field 'do' is missing; {suggest_choices('', KINDS)}")
    name = fields.pop(kind_keys[0])
    if (kind := KINDS.get(str(name).strip().lower())) is None:
        raise BadInput(f"{source}: do: unknown kind {name!r}; {suggest_choices(str(name), KINDS)}")
    return convert(fields, kind, source)


def collect_interventions(
    history: History,
    do: InterventionSource,
    say: str | None,
    use: RoleChoices | None,
    model: str | None,
    at: int | str | None = None,
) -> list[Intervention]:
    """Combine `model`, `use`, `say` and `do`. `model` applies to every role that has one, and `use` overrides it."""
    start = history.get_start(history.last_turn)
    kind = get_kind(start.cast)
    skipped_roles = () if str(at).partition(".")[0] == "0" else kind.setup_roles  # they act only if turn 0 reruns
    model_roles = [
        role
        for role, spec in start.roles.items()
        if spec.actor != OFF
        and not get_role_settings(spec).off
        and (get_model(spec) or role in kind.client_roles or (spec.owner and spec.actor))
        and role not in skipped_roles
    ]
    if model and not model_roles:
        raise BadInput(
            f'no role of this episode uses a model, so {model!r} would change nothing; give `use={{"ROLE": MODEL}}`'
        )
    shorthand = [
        *(Use(role, model) for role in model_roles if model),
        *(Use(role, actor) for role, actor in (use or {}).items()),
        *([] if say is None else [Say(say)]),
    ]
    interventions = [*parse_interventions(shorthand), *parse_interventions(do)]
    if kind.runs_program:
        interventions = [each for item in interventions for each in program_changes.resolve_roles(history, item)]
    return [retarget(history, item, at) for item in interventions]
