"""Finds the first mismatch between two episodes, and traces the causes of an event."""

from collections.abc import Callable
from itertools import zip_longest
from operator import attrgetter
from typing import Any

from msgspec import Struct

from fabula.bus.log.changes import Inject, Reconfigure
from fabula.bus.log.events import Applied, Event, Fallback, Intervened
from fabula.bus.log.history import History
from fabula.replay.difference import iter_differences


class FirstMismatch(Struct, frozen=True):
    """The first message or tool call, in logical order, that differs between two episodes."""

    turn: int
    event: str
    reason: str


def find_first_mismatch(
    first: History, second: History, get_position: Callable[[Event[Any]], Any] = attrgetter("rank")
) -> FirstMismatch | None:
    """Return the first message that differs. Two messages correspond if `get_position` is equal for them."""
    for a, b in zip_longest(first.messages, second.messages):
        if a is None or b is None or get_position(a) != get_position(b):
            extra, side = (a, "A") if b is None or (a and get_position(a) < get_position(b)) else (b, "B")
            return FirstMismatch(extra.turn, extra.id, f"only {side} has this `{extra.type}` message")
        for difference in iter_differences(a.body, b.body):
            return FirstMismatch(a.turn, a.id, difference.describe("in A", "in B"))
    return None


def trace_causes(
    history: History, event: Event[Any], get_role: Callable[[Event[Any]], str] = attrgetter("role")
) -> list[Event[Any]]:
    """Return the causal chain of `event`, earliest first: each message follows the calls and changes behind it.

    `get_role` returns the member that an event belongs to, or else its sender.
    """
    events_by_id = {logged.id: logged for logged in history.events}
    records_by_act: dict[tuple[str, str | None], list[Event[Any]]] = {}
    interventions = []
    for logged in history.events:
        if logged.cause and (logged.type == "call" or isinstance(logged.body, Fallback | Applied)):
            records_by_act.setdefault((logged.role, logged.cause), []).append(logged)
        if isinstance(logged.body, Intervened) and not logged.body.refused:
            interventions.append(logged)
    chain: dict[str, Event[Any]] = {}
    current: Event[Any] | None = event
    while current and current.id not in chain:
        chain[current.id] = current
        records = records_by_act.get((current.role, current.cause), []) if current.is_message else []
        records = omit_concurrent_members(history, current, records, get_role)
        for record in reversed(records):
            cause = events_by_id.get(record.body.intervention, record) if isinstance(record.body, Applied) else record
            chain[cause.id] = cause
        roles = {current.role, *map(get_role, (current, *records))}
        chain |= {logged.id: logged for logged in interventions if _affects_event(logged.body, current, roles)}
        current = events_by_id.get(current.cause or "")
    return list(reversed(chain.values()))


def omit_concurrent_members(
    history: History, event: Event[Any], records: list[Event[Any]], get_role: Callable[[Event[Any]], str]
) -> list[Event[Any]]:
    """Return `records` without those of the other members that sent a message in the act of `event`."""
    other_roles = set(map(get_role, history.results.get((event.role, event.cause or ""), ())))
    other_roles -= {get_role(event), event.role}
    return [record for record in records if get_role(record) not in other_roles]


def _affects_event(intervention: Intervened, event: Event[Any], roles: set[str]) -> bool:
    """Cover the changes that log no `applied` record in the act: to one of `roles`, the settings or its inputs."""
    if intervention.turn > event.turn or not event.cause:
        return False
    match intervention.change:
        case Reconfigure(values=values):
            prefixes = (*(f"roles.{role}." for role in roles), "settings.")
            return any(path.startswith(prefixes) for path in values)
        case Inject(message=message):
            return bool(message["type"] != "patched" or message["role"] == event.role)
    return False
