"""Totals an episode's calls, tokens, cost and latency."""

from collections.abc import Iterable
from typing import Any

from msgspec import Struct, field

from fabula.agents.members import get_acting_role
from fabula.bus.log.events import EPILOGUE, Call, Event
from fabula.bus.log.summary import Usage


class RoleUsage(Struct):
    """With `is_total`, this entry is the sum of those of the role's members, so omit it from any further sum."""

    usage: Usage = field(default_factory=Usage)
    latency_s: float = 0
    is_total: bool = False


def sum_usage_by_role(events: Iterable[Event[Any]]) -> dict[str, RoleUsage]:
    """Return the usage of each acting role. Calls from Fabula 0.1 also keep the total that it reported for a team."""
    call_events = [event for event in events if isinstance(event.body, Call) and event.body.outcome.requests]
    owners = {event.role for event in call_events if not event.body.member and get_acting_role(event) != event.role}
    roles = {owner: RoleUsage(is_total=True) for owner in owners}
    for event in call_events:
        for role in {get_acting_role(event), *({event.role} & owners)}:
            totals = roles.setdefault(role, RoleUsage())
            totals.usage.add(event.body)
            totals.latency_s = round(totals.latency_s + event.body.latency_s, 4)
    return roles


def sum_uncached_usage(events: Iterable[Event[Any]]) -> Usage:
    """Return the usage of the cast's calls in `events` as if none were inherited, reused or lost in a crash."""
    usage = Usage()
    for event in events:
        if isinstance(event.body, Call) and not event.body.outcome.is_lost and event.role != EPILOGUE:
            usage.add_outcome(event.body.outcome)
    return usage
