"""Assigns each new event its logical id, turn and step."""

from collections.abc import Iterable, Sequence
from time import time
from typing import Any

from msgspec.structs import replace

from fabula.bus.log.events import BUS, Body, Event, Message, TagsChanged, get_type_name


class EventFactory:
    """Creates ids `turn.role.N` for messages and `turn.role.typeN` for records, such as `3.memory.call1`.

    Messages and records are counted separately, so that a retry or a resume never changes a message's id.
    """

    def __init__(self, prior_events: Iterable[Event[Any]] = ()) -> None:
        self._counts: dict[str, int] = {}
        for event in prior_events:
            prefix = event.id.rstrip("0123456789")
            self._counts[prefix] = max(self._counts.get(prefix, 0), int(event.id[len(prefix) :] or 0))

    def create_event[B: Body](self, body: B, role: str, turn: int, step: int = 0, cause: str | None = None) -> Event[B]:
        record_type = "" if isinstance(body, Message) else get_type_name(type(body))
        return self.create_events([body], role, turn, step, cause, record_type)[0]

    def create_events[B: Body](
        self, bodies: Sequence[B], role: str, turn: int, step: int, cause: str | None, record_type: str = ""
    ) -> list[Event[B]]:
        """`bodies` are messages, or records of the type `record_type` if that is given."""
        prefix, now, events = f"{turn}.{role}.{record_type}", time() * 1_000 // 1 / 1_000, []
        for body in bodies:
            number = self._counts[prefix] = self._counts.get(prefix, 0) + 1
            events.append(Event(f"{prefix}{number}", turn, role, get_type_name(type(body)), step, cause, now, body))
        return events

    def create_record[B: Body](self, body: B, role: str, cause: Event[Any]) -> Event[B]:
        return self.create_event(body, role, cause.turn, cause.step + 1, cause.id)


def create_tags_event(change: TagsChanged, turn: int, stored_length: int) -> Event[TagsChanged]:
    """Return the event to append to a log of `stored_length` events. Its position makes its id unique."""
    event = EventFactory().create_event(change, BUS, turn)
    return replace(event, id=f"{turn}.{BUS}.{event.type}{stored_length + 1}")


def get_output_position(messages: Sequence[Message], cause: Event[Any]) -> tuple[int, int]:
    """Return the turn and step of an act's `messages`: the start of the next turn if any of them opens one."""
    for message in messages:
        if message.opens_turn:
            return cause.turn + 1, 0
    return cause.turn, cause.step + 1
