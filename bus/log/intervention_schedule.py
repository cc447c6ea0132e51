"""The interventions in a log, by turn. If two conflict, the one logged later wins."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from fabula.bus.errors import BadInput
from fabula.bus.log.changes import Change, Inject, Override, Reconfigure, Rewrite
from fabula.bus.log.dotted_paths import apply_patch
from fabula.bus.log.events import Event, Intervened, Message, Start, get_type_name


class InterventionSchedule:
    def __init__(self, events: Iterable[Event[Any]]) -> None:
        self._reconfigures: list[tuple[int, Reconfigure]] = []
        self.overrides: list[Event[Intervened]] = []  # the only interventions that a remote act needs
        self.rules: dict[int, list[tuple[str, Change]]] = defaultdict(list)  # (event id, change), by turn
        for event in events:
            if isinstance(body := event.body, Intervened) and not body.refused:
                if isinstance(body.change, Reconfigure):
                    self._reconfigures.append((body.turn, body.change))
                else:
                    self.rules[body.turn].append((event.id, body.change))
                    self.overrides += [event] if isinstance(body.change, Override) else []

    def get_start(self, start: Start, turn: int) -> Start:
        """Return `start` with the cast and settings that are in effect in `turn`."""
        for since, change in self._reconfigures:
            if since <= turn:
                values = {path.replace("{turn}", str(since)): value for path, value in change.values.items()}
                old_turns = {role: spec.since for role, spec in start.roles.items()}
                values |= {f"roles.{role}.since": max(since, old_turns.get(role, 0)) for role in change.fresh}
                start = apply_patch(start, values, allow_new_keys=True)
        return start

    def list_recast_turns(self, after: int) -> list[int]:
        return sorted({turn for turn, _ in self._reconfigures if turn > after})

    def rewrite_messages(
        self, messages: Sequence[Message], role: str, turn: int, step: int
    ) -> tuple[list[Message], list[str]]:
        """Return one act's `messages` after all rewrites, and the event ids of the interventions that applied."""
        type_names = [get_type_name(type(message)) for message in messages]
        rewritten, applied_ids = dict(enumerate(messages)), []
        for event_id, rule in self._list_rules(turn, Rewrite):
            if rule.role != role or rule.step not in (None, step):
                continue
            indexes = [index for index, name in enumerate(type_names) if name == rule.type]
            for index in indexes if rule.index is None else indexes[rule.index : rule.index + 1]:
                if index not in rewritten:
                    continue
                try:
                    if rule.fields is None:
                        del rewritten[index]
                    else:
                        rewritten[index] = apply_patch(rewritten[index], rule.fields)
                except BadInput:
                    continue  # the path no longer exists; the summary lists the intervention as unapplied
                applied_ids.append(event_id)
        return list(rewritten.values()), list(dict.fromkeys(applied_ids))

    def list_injections(self, turn: int) -> list[tuple[str, Inject]]:
        return self._list_rules(turn, Inject)

    def find_override(self, role: str, turn: int, purpose: str, occurrence: int) -> tuple[str, Override] | None:
        for event_id, rule in reversed(self._list_rules(turn, Override)):
            if rule.role == role and rule.purpose in (None, purpose) and rule.occurrence in (None, occurrence):
                return event_id, rule
        return None

    def _list_rules[C](self, turn: int, change_type: type[C]) -> list[tuple[str, C]]:
        return [(event_id, rule) for event_id, rule in self.rules.get(turn, ()) if isinstance(rule, change_type)]
