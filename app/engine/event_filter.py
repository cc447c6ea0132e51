"""Follows one episode or all, and selects events by role, type and failure."""

import logging
from collections.abc import Collection, Iterable
from contextlib import aclosing
from typing import Any, NamedTuple

from fabula.agents.members import get_acting_role, get_member_role
from fabula.agents.program.messages import PROGRAM
from fabula.agents.registry import KINDS, get_codec, list_role_names
from fabula.agents.tools.records import get_tool_name
from fabula.agents.validation import split_names, validate_name, validate_names
from fabula.bus.log.events import BUS, EPILOGUE, Event
from fabula.bus.storage.episode_names import EpisodeName
from fabula.bus.storage.store import Store
from fabula.bus.storage.tail import EventStream, follow_all_episodes, follow_episode
from fabula.engine.event_views import present_stored_events
from fabula.engine.invalid_answers import InvalidAnswerDetector
from fabula.engine.role_states import list_members, select_roles
from fabula.scenarios.conversion import normalize_name

TOOL_CALL_TYPE = "tool_call"  # selects the `call` events of tools


class _EventFilter(NamedTuple):
    """An empty field selects every event. `unseen_roles` are the `roles` that only an agent yet to act could have."""

    roles: Collection[str]
    types: Collection[str]
    unseen_roles: frozenset[str] = frozenset()

    def matches(self, event: Event[Any]) -> bool:
        if self.roles and event.role not in self.roles and not self.select_roles(event):
            return False
        is_selected_tool_call = TOOL_CALL_TYPE in self.types and get_tool_name(event) is not None
        return not self.types or event.type in self.types or is_selected_tool_call

    def select_roles(self, event: Event[Any]) -> set[str]:
        """Return the `roles` that name the member of `event`. A program's role that is yet to act matches by prefix."""
        member, prefixes = get_acting_role(event), self.unseen_roles if event.role == PROGRAM else ()
        return {role for role in self.roles if role == member or (role in prefixes and member.startswith(role))}


async def follow_events(
    store: Store, episode: EpisodeName | None, roles: Iterable[str], types: Iterable[str], *, only_faults: bool
) -> EventStream:
    """Yield the selected events of `episode`, or of all episodes. Raise BadInput if a role or type is unknown."""
    role_names, type_names = split_names(roles), split_names(types)
    if episode is None:
        event_filter, events = _build_global_filter(role_names, type_names), follow_all_episodes(store, get_codec)
    else:
        episode_id, summary = await store.find(episode)
        event_filter = _EventFilter((), ())
        if role_names or type_names:
            is_finished = summary.status in ("completed", "failed")
            event_filter = await _build_filter(store, episode_id, summary.cast, role_names, type_names, is_finished)
        events = follow_episode(store, get_codec(summary.cast), episode_id)
    unseen_roles = set(event_filter.unseen_roles)
    detector = InvalidAnswerDetector()
    async with aclosing(events):
        async for source, event in events:
            if unseen_roles:
                unseen_roles -= event_filter.select_roles(event)
            candidates = [event]
            if only_faults:
                invalid_call = detector.process_event(event, source)
                candidates = ([invalid_call] if invalid_call else []) + [event] * event.is_fault
            if selected := [item for item in candidates if event_filter.matches(item)]:
                for presented in await present_stored_events(store, source, selected):
                    yield source, presented
    if unseen_roles:
        names = " or ".join(sorted(unseen_roles))
        logging.getLogger("fabula").warning("`roles=`: no agent named %s has acted in this episode", names)


def _build_global_filter(role_names: list[str], type_names: list[str]) -> _EventFilter:
    known_types = [name for cast in KINDS for name in get_codec(cast).types]
    roles = _resolve_roles(role_names, [*list_role_names(), BUS, EPILOGUE], accepts_unknown=True)
    return _EventFilter(roles, _resolve_types(type_names, known_types))


async def _build_filter(
    store: Store, episode: str, cast: str, role_names: list[str], type_names: list[str], is_finished: bool
) -> _EventFilter:
    """User code defines roles and types too, so read them from the log. An agent is in it only once it has acted."""
    history = await store.read_history(episode, codec := get_codec(cast))
    starts = (history.start, *history.list_remaining_starts())
    known_roles = [*(role for start in starts for role in start.roles), *list_members(history), BUS, EPILOGUE]
    has_members = cast in KINDS and bool(KINDS[cast].member_owner)
    if cast == PROGRAM:
        role_names = [role for name in role_names for role in select_roles(name, known_roles) or [name]]
    roles = _resolve_roles(role_names, known_roles, accepts_unknown=has_members and not is_finished)
    types = _resolve_types(type_names, [*codec.types, *(event.type for event in history.events)])
    return _EventFilter(roles, types, frozenset(roles).difference(known_roles))


def _resolve_roles(names: list[str], known_roles: list[str], *, accepts_unknown: bool) -> list[str]:
    roles = []
    for name in names:
        member = get_member_role(name)
        is_member = normalize_name(name) not in known_roles and (member in known_roles or (accepts_unknown and member))
        roles.append(member if is_member else validate_name(name, dict.fromkeys(known_roles), "role", "`roles=`"))
    return roles


def _resolve_types(names: list[str], known_types: list[str]) -> list[str]:
    return validate_names(names, dict.fromkeys([*known_types, TOOL_CALL_TYPE]), "type", "`types=`")
