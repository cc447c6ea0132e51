"""Builds the events of one commit from messages, applying any interventions."""

from collections.abc import Sequence
from typing import Any

from fabula.bus.log.codec import Codec
from fabula.bus.log.event_ids import EventFactory
from fabula.bus.log.events import BUS, Applied, Event, Message
from fabula.bus.log.intervention_schedule import InterventionSchedule


def build_sent_events(
    interventions: InterventionSchedule,
    factory: EventFactory,
    messages: Sequence[Message],
    role: str,
    turn: int,
    step: int,
    cause: str | None,
) -> list[Event[Any]]:
    if turn not in interventions.rules:
        return factory.create_events(messages, role, turn, step, cause)
    rewritten, applied_ids = interventions.rewrite_messages(messages, role, turn, step)
    records = (factory.create_event(Applied(event_id), role, turn, step, cause) for event_id in applied_ids)
    return [*factory.create_events(rewritten, role, turn, step, cause), *records]


def build_injected_events(
    interventions: InterventionSchedule, factory: EventFactory, codec: Codec, turn: int
) -> list[Event[Any]]:
    """Return the events that are injected when `turn` opens. A message type that `codec` lacks stays unapplied."""
    return [
        factory.create_event(body, BUS, turn)
        for event_id, rule in interventions.list_injections(turn)
        if rule.message["type"] in codec.types
        for body in (codec.build_message(rule.message), Applied(event_id))
    ]
