"""Validates the cast-independent interventions against a log, and translates each into a primitive change."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

import msgspec
lazy import jsonschema
lazy from referencing import Registry
lazy from referencing.exceptions import Unresolvable

from fabula.bus.errors import BadInput
from fabula.bus.log.changes import Inject, Override, Reconfigure, Rewrite
from fabula.bus.log.dotted_paths import apply_patch
from fabula.bus.log.events import BUS, Call, Event, Message, Patched, get_type_name
from fabula.bus.log.history import History
from fabula.bus.log.requests import Request, hash_text
from fabula.bus.runtime.cast import Cast
from fabula.bus.runtime.restoration import restore_state
from fabula.replay.interventions import Drop, Edit, Force, Insert, Patch, Prompt, Resample, TargetedIntervention


def format_choices(names: Iterable[object]) -> str:
    choices = ", ".join(map(str, dict.fromkeys(names)))
    return f"the choices are {choices}" if choices else "there are none"


def find_event(history: History, event_id: str) -> Event[Any]:
    normalized_id = event_id.strip().lower()
    for event in history.events:
        if event.id.lower() == normalized_id:
            return event
    turn = normalized_id.partition(".")[0]
    turn_events = (event for event in history.events if str(event.turn) == turn)
    if ids := [event.id for event in turn_events if event.is_message or event.type == "call"]:
        raise BadInput(f"there is no event {event_id!r}; in turn {turn} {format_choices(ids)}")
    raise BadInput(f"there is no event {event_id!r}; ids look like 2.memory.1, and `fabula tail EP` lists them")


class Translator:
    """Translates the interventions at `turn`, in which `cast` is active."""

    def __init__(self, history: History, paragraphs: Mapping[str, str], cast: Cast, turn: int) -> None:
        self._history, self._paragraphs = history.decode_with(cast.codec), paragraphs
        self._cast, self._turn = cast, turn

    def resolve_role(self, name: str | None) -> str:
        role = (name or "").strip().lower()
        if role not in self._cast.actors:
            reason = "is off then" if role in self._cast.start.roles else "is not a role" if role else "is missing"
            raise BadInput(f"the role {role!r} {reason}; {format_choices(self._cast.actors)}")
        return role

    def translate_rewrite(self, intervention: Edit | Drop) -> Rewrite:
        fields = intervention.set if isinstance(intervention, Edit) else None
        if intervention.event:
            event = find_event(self._history, intervention.event)
            if not event.is_message:
                raise BadInput(f"{event.id} is a {event.type}, not a message; a call's answer is changed by `force`")
            if event.role == BUS and event.turn:
                raise BadInput(f"{event.id} was sent by an intervention; fork the episode that came before it")
            peers = [peer for peer in self._history.messages if _is_same_act(peer, event) and peer.type == event.type]
            change = Rewrite(event.role, event.type, fields, event.step, peers.index(event))
        else:
            change = Rewrite(self.resolve_role(intervention.role), (intervention.type or "").strip().lower(), fields)
        if change.role != BUS:
            names = list(map(get_type_name, self._cast.actors[self.resolve_role(change.role)].sends))
            if change.type not in names:
                raise BadInput(f"{change.role} sends no message of the type {change.type!r}; {format_choices(names)}")
        if fields is not None:
            apply_patch(example := event.body if intervention.event else self._find_example(change.type), fields)
            for name in getattr(example, "fixed_fields", ()):
                if any(path.partition(".")[0] == name for path in fields):
                    raise BadInput(f"the {name} of a {change.type} cannot be edited, since the episode depends on it")
        elif _is_required(self._cast.codec.types.get(change.type)):
            raise BadInput(f"the episode could not go on without this `{change.type}` message; edit it instead")
        return change

    def translate_insert(self, insert: Insert) -> Inject:
        types = {get_type_name(cls): cls for cls in self._cast.routes.listeners if not _is_required(cls)}
        if (name := insert.type.strip().lower()) not in types:
            raise BadInput(f"no actor would hear an inserted {name!r}; {format_choices(types)}")
        if unknown := insert.fields.keys() - set(types[name].__struct_fields__):
            raise BadInput(f"{name} has no field {min(unknown)!r}; {format_choices(types[name].__struct_fields__)}")
        return Inject(msgspec.to_builtins(self._cast.codec.build_message(insert.fields | {"type": name})))

    def translate_patch(self, patch: Patch) -> Inject:
        role = self.resolve_role(patch.role)
        apply_patch(restore_state(self._history, self._cast, role, max(self._turn - 1, -1)), patch.set)
        return Inject(msgspec.to_builtins(Patched(role, patch.set)))

    def translate_prompt(self, prompt: Prompt) -> Reconfigure:
        role = self._resolve_calling_role(prompt.role)
        requests = [Request.from_call(event.body, self._paragraphs) for event in self._list_calls(role)]
        if not prompt.find and not prompt.text.strip():
            raise BadInput("there is nothing to find and no text to add; give one")
        if prompt.find and not any(prompt.find in text for request in requests for text in request.texts.values()):
            raise BadInput(f"{prompt.find!r} is in no prompt of {role}; `fabula.call(EP, ID)` shows one")
        path = f"roles.{role}.settings.prompt.{hash_text(prompt.find or prompt.text)}"
        return Reconfigure({path: [prompt.find, prompt.text]})

    def translate_override(self, override: Force | Resample) -> Override:
        role, purpose, example = self._resolve_target(override)
        if isinstance(override, Resample):
            return Override(role, purpose, draw=override.draw)
        text = get_forced_text(example, override)
        if example and (schema := Request.from_call(example, self._paragraphs).texts.get("schema")):
            validate_json_text(text, json.loads(schema), ", or give fields in `set`")
        return Override(role, purpose, text)

    def _resolve_target(self, override: Force | Resample) -> tuple[str, str | None, Call | None]:
        """Return the role, the purpose, and the logged call that best shows what a valid answer looks like."""
        if override.event:
            event = find_target_event(self._history, override)
            return self._resolve_calling_role(event.role), event.body.purpose, event.body
        role, purpose = self._resolve_calling_role(override.role), override.purpose
        calls = self._list_calls(role)
        if purpose and purpose not in (purposes := [call.body.purpose for call in calls]):
            raise BadInput(f"{role} makes no call for {purpose!r}; {format_choices(purposes)}")
        matches = [call for call in calls if call.turn == self._turn and purpose in (None, call.body.purpose)]
        if isinstance(override, Force) and len(set(purposes := [call.body.purpose for call in matches])) > 1:
            raise BadInput(f"{role} makes several calls then; give a `purpose`: {format_choices(purposes)}")
        if not matches and self._turn < self._history.last_turn:
            raise BadInput(f"{role} makes no call in turn {self._turn}; {format_choices(call.turn for call in calls)}")
        return role, purpose, (matches or calls)[-1].body if calls else None

    def _resolve_calling_role(self, name: str | None) -> str:
        role = self.resolve_role(name)
        if not self._cast.start.roles[role].settings.get("model") and not self._list_calls(role):
            calling_roles = (event.role for event in self._history.calls.values())
            raise BadInput(f"{role} calls no model; {format_choices(calling_roles)}")
        return role

    def _list_calls(self, role: str) -> list[Event[Call]]:
        return [event for event in self._history.calls.values() if event.role == role]

    def _find_example(self, type_name: str) -> Message:
        """Return a message to validate an edit against: the last of its type up to this turn, or else the first."""
        events: list[Event[Message]] = [event for event in self._history.messages if event.type == type_name]
        if not events:
            raise BadInput(f"the log has no {type_name} yet to check this edit against; use `insert`")
        return next((event for event in reversed(events) if event.turn <= self._turn), events[0]).body


def find_target_event(history: History, intervention: TargetedIntervention) -> Event[Any]:
    """Return the event that `intervention` targets. `Force` and `Resample` may name a call by its resulting message."""
    target = find_event(history, intervention.event or "")
    if target.type == "call" or not isinstance(intervention, Force | Resample):
        return target
    calls = [event for event in history.events if event.type == "call" and _is_same_act(event, target)]
    if not calls:
        raise BadInput(f"no call led to {target.id}; `fabula.show(EP).calls` lists the calls")
    return calls[-1]


def _is_required(message_type: type | None) -> bool:
    return bool(getattr(message_type, "opens_turn", False) or getattr(message_type, "is_vital", False))


def _is_same_act(first: Event[Any], second: Event[Any]) -> bool:
    return (first.role, first.cause) == (second.role, second.cause) and (bool(first.cause) or first.turn == second.turn)


def get_forced_text(call: Call | None, force: Force) -> str:
    """Return the answer that `force` gives in place of that of `call`."""
    if (force.text is None) == (not force.set):
        raise BadInput("give either the whole answer as `text`, or fields to change in `set`")
    if force.text is not None:
        return force.text
    try:
        answer = json.loads(call.outcome.text) if call else None
        answer = json.loads(answer) if isinstance(answer, str) else answer  # a tool that returns JSON text
    except ValueError:
        answer = None
    if not isinstance(answer, dict):
        raise BadInput("that call has no logged JSON answer to change; give the whole answer as `text`")
    return json.dumps(apply_patch(answer, force.set), ensure_ascii=False)


def validate_json_text(text: str, schema: dict[str, Any], hint: str = "") -> None:
    """Raise BadInput unless `text` is JSON that fits `schema`, which comes from a log. `hint` follows "JSON"."""
    choices = format_choices(schema.get("properties") or schema.get("required", ()))
    try:
        jsonschema.validate(json.loads(text), schema, registry=Registry())  # a `$ref` must not cause a download
    except jsonschema.ValidationError as error:
        path = ".".join(map(str, error.absolute_path)) or "the answer"
        raise BadInput(f"{path}: {error.message[:200]}; the answer must fit the call's schema") from None
    except jsonschema.SchemaError, Unresolvable:
        return  # the actor still validates the answer when the fork runs
    except ValueError, RecursionError:
        raise BadInput(f"the answer must be JSON{hint}; {choices}") from None
