"""Parses the baseline and the candidate of a comparison, and infers their kind of episode."""

import inspect
from annotationlib import Format
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from fabula.agents.code_references import load_cast
from fabula.agents.command import Command
from fabula.agents.kind import CUSTOM, STORY, TEAM, EpisodeKind, RoleChoices
from fabula.agents.program.messages import PROGRAM
from fabula.agents.registry import get_kind
from fabula.agents.user_code import UserCode, get_code_name, import_object, is_actor, is_code_reference, requires_client
from fabula.agents.validation import validate_name
from fabula.bus.errors import BadInput
from fabula.engine.change_builder import describe_intervention
from fabula.engine.intervention_parser import parse_interventions
from fabula.replay.interventions import KINDS, Intervention, Setting
from fabula.scenarios.documents import SUFFIXES

DEFAULT_VERSION = "default"
_KINDS = {"program": PROGRAM, "team": TEAM, "cast": CUSTOM, "story": STORY}
_CODE_KEYS = ("program", "team", "cast")
VersionSource = Any  # see `compare`


class Version(NamedTuple):
    """`code` is a program, a team or a cast, of the kind `kind` if that is known. A story has none."""

    code: UserCode | None = None
    kind: str | None = None
    model: str | None = None
    use: RoleChoices = frozendict()
    settings: Mapping[str, Any] = frozendict()
    do: Sequence[Intervention] = ()

    @property
    def interventions(self) -> list[Intervention]:
        return [*([Setting(dict(self.settings))] if self.settings else []), *self.do]

    def inherit_from(self, baseline: Version) -> Version:
        """Interventions alone apply to all of `baseline`. Otherwise it supplies only missing code or a model."""
        if self.do and self._replace(do=()) == Version():
            return baseline._replace(do=[*baseline.do, *self.do])
        return self._replace(code=baseline.code if self.code is None else self.code, model=self.model or baseline.model)

    def describe(self) -> str:
        parts = [
            *([] if self.code is None else [describe_code(self.code)]),
            *filter(None, [self.model]),
            *(f"{role}={describe_code(choice)}" for role, choice in self.use.items()),
            *(f"{name}={value}" for name, value in self.settings.items()),
            *map(describe_intervention, self.do),
        ]
        return ", ".join(parts) or DEFAULT_VERSION


def parse_version(source: VersionSource, parameter: str) -> Version:
    """Raise BadInput, naming `parameter`, if `source` has none of the forms that `compare` lists."""
    if isinstance(source, Version):
        return source
    if source is None or source == DEFAULT_VERSION:
        return Version()
    if isinstance(source, Path) or (isinstance(source, str) and is_file_name(source)):
        return Version(do=parse_interventions(source))
    if isinstance(source, str) and (not is_code_reference(source) or " " in source.strip()):
        if " " in source.strip():
            raise BadInput(f'`{parameter}=` is {source[:80]!r}; give a command as a list, such as ["python", "bot.py"]')
        return Version(model=source.strip())
    if isinstance(source, Mapping) and str(source.get("do")).lower() not in KINDS:
        return _parse_mapping(source, parameter)
    items = source if isinstance(source, list | tuple) else [source]
    if items and all(isinstance(item, Intervention | Mapping) for item in items):
        return Version(do=parse_interventions(items))
    return Version(_parse_code(source, parameter))


def is_file_name(text: str) -> bool:
    return Path(text).suffix.lower() in SUFFIXES


def _parse_mapping(source: Mapping[str, Any], parameter: str) -> Version:
    fields, story_roles = dict(source), get_kind(STORY).roles
    if any(map(_is_actor_reference, fields.values())) and not fields.keys() <= {*story_roles, *_CODE_KEYS}:
        return Version(source, CUSTOM)
    if len(code_keys := [key for key in _CODE_KEYS if key in fields]) > 1:
        raise BadInput(f"`{parameter}=` has both {code_keys[0]} and {code_keys[1]}; keep one")
    code, kind = (_parse_code(fields.pop(code_keys[0]), parameter), _KINDS[code_keys[0]]) if code_keys else (None, None)
    model, use, do = fields.pop("model", None), fields.pop("use", {}), parse_interventions(fields.pop("do", ()))
    if not (isinstance(model, str | None) and isinstance(use, Mapping)):
        raise BadInput(f"`{parameter}=`: model must be a string, and use a mapping of roles to actors or models")
    roles = {role: fields.pop(role) for role in story_roles if role in fields and not isinstance(fields[role], Mapping)}
    return Version(code, kind, model, {**roles, **use}, dict(_flatten_settings(fields)), do)


def _flatten_settings(fields: Mapping[str, Any], prefix: str = "") -> list[tuple[str, Any]]:
    items = []
    for name, value in fields.items():
        path = f"{prefix}{name}"
        items += _flatten_settings(value, f"{path}.") if isinstance(value, Mapping) else [(path, value)]
    return items


def _parse_code(source: Any, parameter: str) -> UserCode:
    if isinstance(source, list | tuple):
        return Command(source)
    code = _load_code(source)
    if is_actor(code) or not (callable(code) or isinstance(code, Command | Mapping) or hasattr(code, "run_stream")):
        raise BadInput(
            f"`{parameter}=` is a {type(code).__name__}; give a function, a command, an AgentChat team, a mapping of "
            "roles to actors, a model, a mapping of settings, or interventions"
        )
    return source


def _load_code(source: Any) -> UserCode:
    return import_object(source.strip()) if isinstance(source, str) else source


def _is_actor_reference(value: Any) -> bool:
    is_name = isinstance(value, str) and is_code_reference(value) and " " not in value
    return is_actor(_load_code(value) if is_name else value)


def describe_code(code: UserCode) -> str:
    if isinstance(code, Mapping):
        return " ".join(f"{role}={describe_code(actor)}" for role, actor in code.items())
    return code if isinstance(code, str) else code.describe() if isinstance(code, Command) else get_code_name(code)


def select_kind(versions: Sequence[Version], name: str | None) -> EpisodeKind:
    """Return the kind `name`, or else the one that `versions` imply. Raise BadInput if they disagree."""
    if name is not None:
        kind = _KINDS[validate_name(name, _KINDS, "kind", "`kind=`")]
        if any((version.code is None) != (kind == STORY) for version in versions):
            raise BadInput(f"`kind={name}` does not match the versions: only a story has no code")
        return get_kind(kind)
    declared = [version.kind for version in versions if version.kind]
    kinds = list(dict.fromkeys(declared or (_infer_kind(version.code) for version in versions)))
    if len(kinds) > 1:
        first, second = (next(name for name, value in _KINDS.items() if value == kind) for kind in kinds)
        raise BadInput(f"the baseline seems to be a {first} and the candidate a {second}; give both one `kind=`")
    return get_kind(kinds[0])


def _infer_kind(source: UserCode | None) -> str:
    """A team's factory and a program can both be functions of one parameter, which differ in its name or type."""
    if source is None:
        return STORY
    if isinstance(code := _load_code(source), Mapping | Command):
        return PROGRAM if isinstance(code, Command) else CUSTOM
    if hasattr(code, "run_stream"):
        return TEAM
    if (
        parameter := next(iter(inspect.signature(code, annotation_format=Format.STRING).parameters.values()), None)
    ) is None:
        return TEAM
    words = f"{parameter.name} {parameter.annotation}".lower()
    is_client = "client" in words or parameter.name in ("model", "llm")
    return TEAM if is_client or not (requires_client(code) or parameter.name == "task") else PROGRAM


def list_roles(version: Version, kind: EpisodeKind) -> dict[str, Any]:
    """Return the `use` of the `StartRequest` for `version`. A program's roles are known only from its log."""
    if kind.name == CUSTOM:
        return load_cast(version.code or {}) | dict(version.use)
    use = {} if kind.runs_program else dict(version.use)
    return use | ({kind.member_owner: version.code} if kind.member_owner else {})
