"""Finds the calls whose answer was complete but could not be used. The log says so only in a later event."""

from collections.abc import Iterable
from typing import Any

from fabula.agents.models.model import INVALID_ANSWER
from fabula.bus.log.events import Call, Event, Failure, Fallback


def find_unusable_call_ids(events: Iterable[Event[Any]]) -> set[str]:
    return {call_event.id for call_event in map(InvalidAnswerDetector().process_event, events) if call_event}


class InvalidAnswerDetector:
    """Detects calls that the provider completed but whose answer failed validation."""

    def __init__(self) -> None:
        self._last_calls: dict[tuple[str, str], Event[Call]] = {}

    def process_event(self, event: Event[Any], episode: str = "") -> Event[Call] | None:
        """Return the preceding call if `event` reports that its answer was invalid. Pass events in log order."""
        last_call = self._last_calls.pop((episode, event.role), None)
        if isinstance(event.body, Call) and event.body.status == "ok":
            self._last_calls[episode, event.role] = event
        is_invalid = isinstance(event.body, Failure | Fallback) and event.body.error.startswith(INVALID_ANSWER)
        return last_call if is_invalid else None
