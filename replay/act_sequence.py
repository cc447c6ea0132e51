"""An episode as a sequence of acts, before any of which it can be cut and run again."""

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from functools import cached_property
from operator import itemgetter
from typing import Any, NamedTuple

from fabula.bus.log.changes import Change, Inject, Override, Reconfigure, Rewrite
from fabula.bus.log.events import BUS, Call, Event, Fallback, Intervened, Patched
from fabula.bus.log.history import ActKey, History
from fabula.bus.runtime.context import TOOL_PREFIX


class CompletedAct(NamedTuple):
    """An act, or one member's call in it. `events` are its calls and messages, and `event` is an id to cut before."""

    role: str
    turn: int
    event: str
    key: ActKey | None  # None for the act or input that opened its turn
    events: Sequence[Event[Any]] = ()


class Members(NamedTuple):
    """The actor of the role `owner` runs members. `get_role` returns the member of an event, or else its sender.

    With `spans_turns`, that actor has a single act, in which each turn is one model call of one member, followed by
    the tool calls that it asked for.
    """

    owner: str
    get_role: Callable[[Event[Any]], str]
    spans_turns: bool = False


class ActSequence:
    """The acts that sent a message or fell back, in logical order. Acts of the roles in `scorers` are excluded.

    With `members`, the sequence has only the members' calls in the owner's acts.
    """

    def __init__(self, history: History, scorers: Collection[str], members: Members | None = None) -> None:
        self._history, self._scorers, self._members = history, scorers, members
        if members and members.spans_turns:
            self.acts = _split_by_turn(history, members)
            return
        ranks, calls = {event.id: event.rank for event in history.messages}, defaultdict(list)
        for call in history.calls.values():
            calls[call.role, call.cause].append(call)
        entries: list[tuple[Any, CompletedAct]] = []
        for (role, cause), results in history.results.items():
            first = next((event for event in results if event.is_message or isinstance(event.body, Fallback)), None)
            if role not in scorers and cause in ranks and first and first.turn == ranks[cause][0]:
                events = [*calls[role, cause], *(event for event in results if event.is_message)]
                act = CompletedAct(role, first.turn, first.id, (role, cause), events)
                entries.append(((first.turn, ranks[cause], role), act))
        openers = {event.turn: event for event in reversed(history.messages) if _opens_turn(event)}
        for turn, event in openers.items():
            events = [*calls.get((event.role, event.cause), ()), event]
            entries.append(((turn, (-1,), ""), CompletedAct(event.role, turn, event.id, None, events)))
        self.acts = [act for _, act in sorted(entries, key=itemgetter(0))]
        if members:
            owner_acts = (act for act in self.acts if act.key and act.role == members.owner)
            self.acts = [part for act in owner_acts for part in _split_by_call(act, members)]

    def get_cut_before(self, index: int) -> tuple[int, frozenset[ActKey] | None]:
        """Return the turn of the act at `index`, and the acts in that turn to run again, or None for all of them."""
        if self._members and self._members.spans_turns and index == len(self.acts):
            return self._history.last_turn + 1, None
        turn = self.acts[index].turn if index < len(self.acts) else self._history.last_turn
        if index < len(self.acts) and self.acts[index].key is None:
            return turn, None
        message_ids = {event.id for event in self._history.messages if event.turn == turn}
        scorer_keys = (key for key in self._history.results if key[0] in self._scorers and key[1] in message_ids)
        return turn, frozenset([*scorer_keys, *(act.key for act in self.acts[index:] if act.turn == turn and act.key)])

    def list_interventions_from(self, index: int) -> list[str]:
        """Return the ids of the interventions that first affect the act at `index` or later, which a cut undoes."""
        return [event_id for event_id, first_index in self._first_affected_indexes.items() if first_index >= index]

    @cached_property
    def _first_affected_indexes(self) -> dict[str, int]:
        indexes = {}
        for event in self._history.events:
            if target := _get_target(event):
                role, turn = target
                change = event.body.change if isinstance(event.body, Intervened) else None
                affected = (
                    index
                    for index, act in enumerate(self.acts)
                    if act.turn >= turn and self._is_affected(act, role, change)
                )
                indexes[event.id] = next(affected, -1)
        return indexes

    def _is_affected(self, act: CompletedAct, role: str | None, change: Change | None) -> bool:
        """A change to one call or message of a member names the owner as its `role`."""
        if not (self._members and role == self._members.owner):
            return role in (None, act.role)
        match change:
            case Override(purpose=purpose, occurrence=occurrence):
                calls = (event for event in act.events if isinstance(event.body, Call))
                return any(
                    purpose in (None, call.body.purpose) and occurrence in (None, self._history.occurrences[call.id])
                    for call in calls
                )
            case Rewrite(type=type_name, index=index):
                assert act.key
                peer_ids = [event.id for event in self._history.results[act.key] if event.type == type_name]
                target_ids = peer_ids if index is None else peer_ids[index : index + 1]
                return any(event.id in target_ids for event in act.events)
        return True


def _split_by_call(act: CompletedAct, members: Members) -> list[CompletedAct]:
    """Return one act for the attempts of each call. A message belongs to the last call of its sender, if any."""
    parts, latest_parts = list[tuple[str, list[Event[Any]]]](), dict[str, list[Event[Any]]]()
    for call in (event for event in act.events if not event.is_message):
        if call.body.attempt > 1 and call.body.purpose in latest_parts:
            latest_parts[call.body.purpose].append(call)
        else:
            parts.append((members.get_role(call), [call]))
            latest_parts[call.body.purpose] = parts[-1][1]
    last_parts = dict(parts)
    for message in (event for event in act.events if event.is_message):
        if (role := members.get_role(message)) == members.owner:  # such as the end of the episode
            continue
        if role in last_parts:
            last_parts[role].append(message)
        else:
            parts.append((role, [message]))
    return [CompletedAct(role, act.turn, events[0].id, act.key, events) for role, events in parts]


def _split_by_turn(history: History, members: Members) -> list[CompletedAct]:
    """Return one act for the attempts of each model call, and one for each tool call, whose `key` is set."""
    attempts: dict[tuple[int, str | None, str, object], list[Event[Any]]] = defaultdict(list)
    for event in history.events:
        if isinstance(event.body, Call) and event.role == members.owner:
            attempts[event.turn, event.cause, event.body.purpose, event.body.occurrence].append(event)
    acts = []
    for (turn, cause, *_), events in attempts.items():
        key = (members.owner, cause) if cause and events[0].body.target.startswith(TOOL_PREFIX) else None
        acts.append(CompletedAct(members.get_role(events[0]), turn, events[0].id, key, events))
    return sorted(acts, key=lambda act: act.turn)


def _opens_turn(event: Event[Any]) -> bool:
    return bool(event.turn and event.role != BUS and not event.step)


def _get_target(event: Event[Any]) -> tuple[str | None, int] | None:
    """Return an intervention's role, if any, and turn. Return None for other events, and if it only sets up a fork."""
    if isinstance(event.body, Patched):
        return event.body.role, event.turn
    if not isinstance(event.body, Intervened):
        return None
    match event.body.change:
        case Rewrite(role=role) | Override(role=role):
            return role, event.body.turn
        case Inject(message=message):
            return message.get("role") if message["type"] == "patched" else None, event.body.turn
        case Reconfigure(values=values, fresh=fresh) if "sample" not in values and "user" not in fresh:
            return next((path.split(".")[1] for path in values if path.startswith("roles.")), None), event.body.turn
    return None
