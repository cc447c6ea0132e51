"""Finds the requests that a fork's interventions are meant for, and reports those that met none.

A role's name depends on its whole system prompt, which may quote the task or an earlier answer. Its *family* depends
only on its tools and on the opening of that prompt, so it recognizes the role in a run that has diverged.
"""

from collections.abc import Mapping, Sequence

from fabula.agents.members import get_role_stem
from fabula.agents.program.messages import PROGRAM, Requested
from fabula.agents.program.volatile import split_tokens
from fabula.agents.roles import RoleSettings, get_role_settings
from fabula.bus.errors import Blocked
from fabula.bus.log.changes import Reconfigure, Rewrite
from fabula.bus.log.events import Event, Intervened, Start
from fabula.bus.runtime.span import Span

_NAME_HINT = "name each role with `fabula.role`, or the header x-fabula-role, and record again"


class Targeting:
    def __init__(self, span: Span) -> None:
        self._span, self._called_roles = span, set[str]()
        self._reached_roles: set[str] = set()  # those whose interventions a call since the cut has met
        self._new_roles: dict[str, str] = {}  # the family of each role that is like none of the parent's
        self._aliases: dict[str, list[str]] = {}  # the parent's roles that a new name stands for
        self._replaced_texts: set[str] = set()
        index = span.history.fork_index
        self._fork = span.history.events[index].body if index else None

    def add_turn(self, opener: Event[Requested]) -> None:
        if not self._fork:
            return
        member, family = opener.body.member, opener.body.family
        known = _get_known_roles(self._span.get_start(opener.turn))
        if known and family and member not in known and member not in self._called_roles:
            self._aliases[member] = self._find_candidates(family, known)
            self._new_roles |= {} if self._aliases[member] else {member: family}
        self._called_roles.add(member)
        if opener.turn >= self._fork.cut.turn:
            self._reached_roles.update(self._aliases.get(member) or [member])

    def _find_candidates(self, family: str, known: Mapping[str, str]) -> list[str]:
        """The word after the first sentence must match too, unless the parent shows that it varies."""
        candidates = [role for role in known if known[role].rpartition("-")[0] == family.rpartition("-")[0]]
        if len(candidates) == 1 and candidates[0] in self._called_roles:  # its prompt is unchanged, so this is another
            return []
        families = {known[role] for role in candidates}
        return candidates if len(families) > 1 or family in families else []

    def get_settings(self, opener: Event[Requested]) -> list[RoleSettings]:
        """Return the settings that apply to this turn, from those of the whole program to those of its own role."""
        roles, member = self._span.get_start(opener.turn).roles, opener.body.member
        settings = {name: get_role_settings(spec) for name, spec in roles.items()}
        selecting_names = sorted(name for name in settings if _selects(name, settings[name], member))
        names = dict.fromkeys([PROGRAM, *selecting_names, self._resolve_role(opener)])
        return [settings[name] for name in names if name in settings]

    def _resolve_role(self, opener: Event[Requested]) -> str:
        """Return the role whose interventions apply to this turn. Raise Blocked if that is ambiguous."""
        start, candidates = self._span.get_start(opener.turn), self._aliases.get(opener.body.member, [])
        if any(start.roles.get(role) != start.roles.get(candidates[0]) for role in candidates):
            raise Blocked(f"a changed system prompt may be that of {' or '.join(candidates[:3])}; {_NAME_HINT}")
        return candidates[0] if candidates else opener.body.member

    def match_user_texts(self, turn: int, texts: Sequence[str]) -> dict[tuple[str, int], str]:
        """Return the replacements for `texts`, whose ids and times may differ from those that the parent had."""
        replacements, edits = {}, get_role_settings(self._span.get_start(turn).roles[PROGRAM]).user_texts
        for old, occurrence, new in edits.values():
            matches = [text for text in texts if text == old] or [text for text in texts if _is_similar(text, old)]
            if len(set(matches)) == 1 and occurrence < len(matches):
                replacements[matches[0], occurrence] = new
                self._replaced_texts.add(old)
        return replacements

    def list_warnings(self, last_turn: int) -> list[str]:
        """A sample may rightly never call a role. But if it has a new role like that one, it may be the same."""
        if not self._fork:
            return []
        start, warnings = self._span.get_start(last_turn), []
        known, paths = _get_known_roles(start), self._list_changed_paths()
        for role in dict.fromkeys(path[1] for path in paths if path[1] != PROGRAM):
            aliases = [name for name, candidates in self._aliases.items() if candidates == [role]]
            new_roles = self._new_roles.items() if role in known and role not in self._called_roles else ()
            others = [name for name, family in new_roles if _may_be_same(role, known[role], name, family)]
            if aliases and role in self._called_roles:
                warnings.append(f"the change to {role} also reached {aliases[0]}, which may be another; {_NAME_HINT}")
            elif role not in self._reached_roles and others:
                warnings.append(
                    f"the change to {role} was not applied, though {others[0]} may be that role; {_NAME_HINT}"
                )
            elif not (self._fork.is_sample or self._is_stem_reached(role)):
                warnings.append(f"{role} made no call after the cut, so the change to it had no effect")
        edits = get_role_settings(start.roles[PROGRAM]).user_texts
        for old, _, _ in (edits[path[4]] for path in paths if path[3] == "user_texts" and path[4] in edits):
            if old not in self._replaced_texts and not self._has_own_turns():
                warnings.append(f"no request had the user message {old[:60]!r}, so it was not replaced")
        return warnings

    def expects_parents_first_request(self) -> bool:
        """Return True for a plain fork that gives the program the same code and task as its parent did."""
        bodies = (event.body for event in self._span.history.events[self._span.history.fork_index :])
        has_new_task = any(isinstance(body, Intervened) and isinstance(body.change, Rewrite) for body in bodies)
        has_new_code = any(path[2] == "actor" for path in self._list_changed_paths())
        return bool(self._fork and not (self._fork.is_sample or has_new_task or has_new_code))

    def _is_stem_reached(self, role: str) -> bool:
        return get_role_stem(role) in map(get_role_stem, self._reached_roles)

    def _has_own_turns(self) -> bool:
        """An earlier run of this fork may have made the replacement."""
        return any(event.type == "responded" for event in self._span.history.events[self._span.history.fork_index :])

    def _list_changed_paths(self) -> list[list[str]]:
        """Return the paths below `roles` that this fork's own interventions set, each padded to five parts."""
        bodies = (event.body for event in self._span.history.events[self._span.history.fork_index :])
        changes = (
            body.change for body in bodies if isinstance(body, Intervened) and isinstance(body.change, Reconfigure)
        )
        return [[*path.split("."), "", ""] for change in changes for path in change.values if path.startswith("roles.")]


def _get_known_roles(start: Start) -> Mapping[str, str]:
    return get_role_settings(start.roles[PROGRAM]).known_roles


def _selects(name: str, settings: RoleSettings, member: str) -> bool:
    is_stem, is_prefix = settings.selects == "stem", settings.selects == "prefix"
    return (is_stem and get_role_stem(member) == name) or (is_prefix and member.startswith(name))


def _may_be_same(role: str, family: str, other_role: str, other_family: str) -> bool:
    has_same_tools = family.partition("-")[0] == other_family.partition("-")[0]
    return has_same_tools or get_role_stem(role) == get_role_stem(other_role)


def _is_similar(first: str, second: str) -> bool:
    return split_tokens(first)[::2] == split_tokens(second)[::2]
