"""Translates interventions on one member, such as an agent of a team, into changes to the episode's `Start`.

Only the user's code knows its members, so their names are checked when it is built, before any call.
"""

import json
from collections.abc import Collection
from typing import Any

import msgspec
from msgspec.structs import replace

from fabula.agents.members import get_acting_role, get_member_role
from fabula.agents.models.choice import OFFLINE, ModelChoice
from fabula.agents.registry import get_kind
from fabula.agents.roles import OFF, get_model, get_role_settings
from fabula.agents.user_code import is_actor, is_code_reference
from fabula.bus.errors import BadInput
from fabula.bus.log.changes import Reconfigure
from fabula.bus.log.dotted_paths import apply_patch
from fabula.bus.log.events import Call, RoleSpec, Start, Supervision
from fabula.bus.log.history import History
from fabula.bus.log.requests import Request, hash_text
from fabula.bus.runtime.context import TOOL_PREFIX
from fabula.bus.storage.export_file import ExportedLog
from fabula.engine.role_resolver import RoleResolver
from fabula.replay import interventions as do
from fabula.replay.translation import format_choices
from fabula.scenarios.errors import suggest_choices

MODEL_SETTINGS = ("temperature", "max_tokens", "reasoning_effort")


def find_member(start: Start, name: str | None) -> str | None:
    """Return the role of the member `name`, or None if `name` is an actor's role or the episode has no members."""
    kind = get_kind(start.cast)
    is_member = kind.member_owner and name and name.strip() and name.strip().lower() not in kind.roles
    return get_member_role(name) if name and is_member else None


def change_member(start: Start, name: str, choice: Any, resolver: RoleResolver) -> Start:
    """Return the `start` of a new episode, with `choice` as the member `name`."""
    if not (member := find_member(start, name)):
        raise BadInput(f"`use=`: {name!r} is not an agent of the team")
    values = MemberTranslator(start, member, 0).translate_use(choice, resolver).values
    return apply_patch(
        start, {path.replace("{turn}", "0"): value for path, value in values.items()}, allow_new_keys=True
    )


class MemberTranslator:
    """Translates changes to `member` in `turn`, whose cast is `start`."""

    def __init__(self, start: Start, member: str, turn: int) -> None:
        self._member, self._turn, self._owner = member, turn, get_kind(start.cast).member_owner or ""
        self._owner_spec, self._is_listed = start.roles[self._owner], member in start.roles
        self._spec = start.roles.get(member) or RoleSpec(supervision=self._owner_spec.supervision)

    def translate_use(self, choice: Any, resolver: RoleResolver) -> Reconfigure:
        if isinstance(choice, str) and choice.strip().lower() == OFF:
            return self._build_change({"settings.off.{turn}": True})
        if (off_turns := get_role_settings(self._spec).off) and min(off_turns) < self._turn:
            raise BadInput(f"{self._member} is off since turn {min(off_turns)}; give `at={min(off_turns)}`")
        if is_code_reference(choice):
            name = resolver.register_code(choice)
            if is_actor(resolver.user_code[name]):
                raise BadInput(f"{name} is a fabula.Actor; give an AgentChat agent, or a factory of one")
            return self._build_change({"actor": name, "settings.model": None, "settings.off": {}})
        if not ("/" in choice or choice.strip().lower() in (OFFLINE, *resolver.config.models)):
            choices = [OFF, OFFLINE, "PROVIDER/MODEL", *resolver.config.models, "module:object"]
            raise BadInput(
                f"{choice!r} is not an agent or a model for {self._member}; {suggest_choices(choice, choices)}"
            )
        model = resolver.resolve_model(self._owner, choice)
        if current := get_model(self._spec) or get_model(self._owner_spec):
            model = replace(
                model, **{name: getattr(current, name) for name in MODEL_SETTINGS if getattr(model, name) is None}
            )
        timeout_s = max(resolver.config.get_endpoint(model).default_timeout_s or 0, self._spec.supervision.timeout_s)
        values = {"settings.model": msgspec.to_builtins(model), "settings.keeps_sampling": True, "settings.off": {}}
        return self._build_change(values | {"supervision.timeout_s": timeout_s})

    def translate_prompt(self, prompt: do.Prompt, log: ExportedLog | None) -> Reconfigure:
        """Raise BadInput if `log` is given, and no request of the member in it has the text to find."""
        if not prompt.find and not prompt.text.strip():
            raise BadInput("there is nothing to find and no text to add; give one")
        if log and prompt.find and not has_prompt_text(log, prompt.find, [self._member]):
            raise BadInput(f"{prompt.find!r} is in no prompt of {self._member}; `fabula.call(EP, ID)` shows one")
        return self._build_change(
            {f"settings.prompt.{hash_text(prompt.find or prompt.text)}": [prompt.find, prompt.text]}
        )

    def translate_setting(self, name: str, value: Any) -> Reconfigure:
        if name in MODEL_SETTINGS:
            return self._build_change(
                {f"settings.sampling.{name}": getattr(apply_patch(ModelChoice(""), {name: value}), name)}
            )
        if name in ("timeout_s", "retries"):
            return self._build_change({f"supervision.{name}": getattr(apply_patch(Supervision(), {name: value}), name)})
        choices = format_choices(f"{self._member}.{name}" for name in (*MODEL_SETTINGS, "timeout_s", "retries"))
        raise BadInput(f"an agent has no setting {name!r}; {choices}")

    def _build_change(self, values: dict[str, Any]) -> Reconfigure:
        initial = {} if self._is_listed else {"supervision": msgspec.to_builtins(self._spec.supervision)}
        values = ({} if self._member == self._owner else {"owner": self._owner}) | initial | values
        return Reconfigure({f"roles.{self._member}.{path}": value for path, value in values.items()})


def has_prompt_text(log: ExportedLog, text: str, roles: Collection[str]) -> bool:
    """Return True if a request of one of `roles` has `text` in its system prompt or messages, even before an edit."""
    calls = (event for event in log.history.calls.values() if event.role in roles or get_acting_role(event) in roles)
    escaped = json.dumps(text, ensure_ascii=False)[1:-1]
    return any(
        (name.endswith("system") and text in content) or (name.endswith("messages") and escaped in content)
        for event in calls
        for name, content in Request.from_call(event.body, log.paragraphs).texts.items()
    )


def retarget[I: do.Intervention](history: History, intervention: I, at: int | str | None) -> I:
    """If `intervention` targets what a member does in a turn, return one that targets that event."""
    if not isinstance(intervention, do.TargetedIntervention) or intervention.event:
        return intervention
    member = find_member(history.start, intervention.role)
    turn = str(at).strip() if intervention.turn is None else str(intervention.turn)
    if not member:
        return intervention
    events = [event for event in history.events if get_acting_role(event) == member]
    if isinstance(intervention, do.Force | do.Resample):
        events = [
            event for event in events if isinstance(event.body, Call) and _has_purpose(event.body, intervention.purpose)
        ]
    else:
        events = [event for event in events if event.is_message]
    if not (matches := [event for event in events if str(event.turn) == turn]):
        turns = format_choices(event.turn for event in events)
        raise BadInput(f"give a turn in which {member} does what is to be changed; {turns}")
    return replace(intervention, event=matches[0].id, role=None, turn=None)


def _has_purpose(call: Call, purpose: str | None) -> bool:
    if purpose is None:
        return not call.target.startswith(TOOL_PREFIX) and "messages" in call.texts
    return purpose in (call.purpose, call.target.removeprefix(TOOL_PREFIX))
