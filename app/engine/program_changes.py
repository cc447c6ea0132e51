"""Translates the interventions that mean something else for a recorded program than for a cast of actors."""

import json
from collections.abc import Iterator

import msgspec
from msgspec.structs import replace

from fabula.agents.members import get_acting_role, list_member_roles
from fabula.agents.program.kind import MAX_TASK_CHARACTERS, check_program
from fabula.agents.program.messages import PROGRAM, ProgramTask, Requested
from fabula.agents.program.outcomes import parse_forced_calls
from fabula.agents.program.protocols.registry import get_protocol
from fabula.agents.program.requests import API, read_original_texts
from fabula.agents.program.tool_calls import IS_UNREPORTED
from fabula.agents.program.tool_kinds import list_offered_tools
from fabula.agents.registry import get_kind
from fabula.agents.roles import OFF, get_role_settings
from fabula.agents.tools.records import IS_JSON, get_tool_name, parse_json_or_text
from fabula.agents.user_code import is_code_reference
from fabula.agents.validation import validate_text
from fabula.bus.errors import BadInput
from fabula.bus.log.changes import Change, Override, Reconfigure, Rewrite
from fabula.bus.log.events import BUS, Call, Event, Start
from fabula.bus.log.history import History
from fabula.bus.log.requests import hash_text
from fabula.bus.storage.export_file import ExportedLog
from fabula.engine.member_changes import MemberTranslator
from fabula.engine.role_resolver import RoleResolver
from fabula.engine.role_states import select_roles
from fabula.replay import interventions as do
from fabula.replay.translation import find_target_event, format_choices, get_forced_text
from fabula.scenarios.errors import suggest_choices


def resolve_roles(history: History, intervention: do.Intervention) -> list[do.Intervention]:
    """Return `intervention` for the full name of each role that it names by a prefix."""
    if isinstance(intervention, do.Setting):
        pairs = ((key.partition("."), value) for key, value in intervention.set.items())
        values = {
            f"{role}{dot}{name}": value for (prefix, dot, name), value in pairs for role in _find_roles(history, prefix)
        }
        return [replace(intervention, set=values)]
    if not (prefix := getattr(intervention, "role", None)):
        return [intervention]
    roles = _find_roles(history, prefix, allows_several=isinstance(intervention, do.Prompt | do.Use | do.Off))
    return [replace(intervention, role=role) for role in roles]


def _find_roles(history: History, name: str, *, allows_several: bool = True) -> list[str]:
    roles = [PROGRAM, *list_member_roles(history.events)]
    matches = select_roles(name, roles)
    if not matches or (len(matches) > 1 and not allows_several):
        problem = "ambiguous" if matches else "unknown"
        raise BadInput(f"the role {name!r} is {problem}; {suggest_choices(name, matches or roles)}")
    return matches


def _get_families(history: History) -> dict[str, str]:
    bodies = (event.body for event in history.messages)
    return {body.member: body.family for body in bodies if isinstance(body, Requested) and body.family}


def add_known_roles(history: History, change: Change) -> Change:
    """Let a fork recognize the role that `change` is for, even if that role's system prompt changes."""
    if isinstance(change, Reconfigure) and any(path.split(".")[1:2] != [PROGRAM] for path in change.values):
        known = get_role_settings(history.get_start(history.last_turn).roles[PROGRAM]).known_roles
        start, families = history.get_start(history.last_turn), _get_families(history)
        changed_families = {known[role].rpartition("-")[0] for role in start.roles if role in known}
        # A role that has taken over an earlier intervention from its family must keep it.
        families = {
            role: family
            for role, family in families.items()
            if family.rpartition("-")[0] not in changed_families or f"roles.{role}.owner" in change.values
        }
        return replace(change, values=change.values | {f"roles.{PROGRAM}.settings.known_roles": known | families})
    return change


def translate_intervention(
    log: ExportedLog, start: Start, intervention: do.Intervention, turn: int, first_turn: int, resolver: RoleResolver
) -> Change | None:
    """Return the change for `intervention` in `turn`, whose cast is `start`, or None if it is the usual one."""
    match intervention:
        case do.Use(role=role, actor=actor) if is_code_reference(actor):
            if role != PROGRAM or turn != first_turn:
                raise BadInput("code can replace only the whole program, at the cut; give the role program")
            spec = resolver.resolve_role(get_kind(PROGRAM), PROGRAM, actor)
            check_program(resolver.user_code[spec.actor], has_task=_get_task(log.history).text is not None)
            values = {"actor": spec.actor, "settings.fingerprint": get_role_settings(spec).fingerprint}
            return Reconfigure({f"roles.{PROGRAM}.{path}": value for path, value in values.items()})
        case do.Use(role="program", actor=actor) if actor.strip().lower() != OFF:
            model = msgspec.to_builtins(resolver.resolve_model(PROGRAM, actor))
            return Reconfigure({f"roles.{PROGRAM}.settings.model": model})
        case do.Use(role="program") | do.Off(role="program"):
            raise BadInput(f"the program cannot be switched off, but its roles can; {_format_members(log.history)}")
        case do.Use(role=role) | do.Off(role=role) | do.Prompt(role=role) if role != PROGRAM:
            if not any(get_acting_role(event) == role for event in _iterate_chat_calls(log.history)):
                raise BadInput(f"{role} makes no chat request, so this would change nothing")
        case do.Prompt():
            return MemberTranslator(start, PROGRAM, turn).translate_prompt(intervention, log)
        case do.Say(text=text):
            return _translate_say(log, validate_text(text, "the text", MAX_TASK_CHARACTERS), turn, resolver)
        case do.Force() | do.Resample():
            return _translate_override(log, intervention, first_turn)
        case do.Edit() | do.Drop() | do.Insert() | do.Patch():
            raise BadInput("a program keeps its own messages and state; use force, resample, prompt or say")
    return None


def _translate_say(log: ExportedLog, text: str, turn: int, resolver: RoleResolver) -> Change:
    """Replace the task in turn 0, if there is one. Otherwise replace the last user message of the turn's request."""
    if not turn and (task := _get_task(log.history)).text is not None:
        return Rewrite(
            BUS, "program_task", {"text": text, "is_json": task.is_json and parse_json_or_text(text) != text}
        )
    for event in _iterate_chat_calls(log.history):
        protocol, texts = get_protocol(event.body.options[API]), read_original_texts(event.body, log.paragraphs)
        if turn in (0, event.turn) and (user_texts := protocol.list_user_texts(protocol.join_request(texts, ""))):
            edit = [user_texts[-1], user_texts.count(user_texts[-1]) - 1, text]
            return Reconfigure({f"roles.{PROGRAM}.settings.user_texts.{hash_text(repr(edit[:2]))}": edit})
    raise BadInput(f"the request of call {turn or 1} has no user message; give another with `at=`")


def _translate_override(log: ExportedLog, intervention: do.Force | do.Resample, first_turn: int) -> Override:
    if not intervention.event:
        raise BadInput("give the id of a call; `fabula.show(EP).calls` lists them")
    event = find_target_event(log.history, intervention)
    call, is_tool = event.body, bool(get_tool_name(event))
    if call.outcome.more.get(IS_UNREPORTED):
        raise BadInput(f"no request has the result of {event.id}, so changing it needs @fabula.tool on that function")
    if event.turn > first_turn and _overlaps_other_call(log.history, event):
        raise BadInput(f"{event.id} overlaps another call, so its turn may differ in a fork; fork at {event.id} itself")
    override = Override(PROGRAM, call.purpose, occurrence=call.occurrence)
    if isinstance(intervention, do.Resample):
        return replace(override, draw=intervention.draw)
    text = get_forced_text(call, intervention)
    if is_tool:
        is_string = call.outcome.more.get(IS_JSON) and call.outcome.text.startswith('"')
        return replace(override, text=json.dumps(text, ensure_ascii=False) if is_string else text)
    protocol = get_protocol(call.options[API])
    if not protocol.is_chat:
        raise BadInput(f"{event.id} is not a chat request, so its response cannot be forced")
    body = protocol.join_request(read_original_texts(call, log.paragraphs), "")
    has_held_tools = protocol.get_previous_response_id(body) and "tools" not in body
    offered = list_offered_tools(log.history) if has_held_tools else protocol.list_tool_names(body)
    for name in (forced_call["name"] for forced_call in parse_forced_calls(text)):
        if name not in offered:
            raise BadInput(f"{event.id} does not offer the tool {name!r}; {format_choices(offered)}")
    return replace(override, text=text)


def _overlaps_other_call(history: History, event: Event[Call]) -> bool:
    """Return True if the order in which the turns around `event` opened may depend on timing."""
    calls = [call for call in history.calls.values() if API in call.body.options]
    own = next((call for call in calls if call.turn == event.turn), None)
    others = (call for call in calls if own and call.turn != own.turn)
    return any(
        own and call.at - call.body.latency_s < own.at and own.at - own.body.latency_s < call.at for call in others
    )


def _iterate_chat_calls(history: History) -> Iterator[Event[Call]]:
    events = sorted(history.calls.values(), key=lambda event: event.turn)
    return (event for event in events if API in event.body.options and get_protocol(event.body.options[API]).is_chat)


def _format_members(history: History) -> str:
    return format_choices(map(get_acting_role, _iterate_chat_calls(history)))


def _get_task(history: History) -> ProgramTask:
    task: ProgramTask = history.messages[0].body
    return task
