"""Finds the first model request that differs between two episodes."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, partial
from itertools import chain
from operator import attrgetter, itemgetter
from typing import Any

from msgspec import Struct

from fabula.agents.members import get_acting_role
from fabula.agents.program.requests import API, MODEL, ORIGINAL_PREFIX, SINCE
from fabula.bus.log.events import Call, Event
from fabula.bus.log.requests import SEPARATOR, Request, compute_key
from fabula.bus.storage.export_file import ExportedLog
from fabula.engine.program_diff import build_role_matcher, list_unmatched, mask_generated_values
from fabula.replay.text_diff import describe_difference

_CONVERSATION_TEXTS = ("messages", "user")


class RequestPair(Struct, frozen=True):
    """Corresponding model calls of `role`, by their ids, whose requests differ. `diff` is a unified diff."""

    role: str
    a: str
    b: str
    reason: str
    diff: str

    def describe(self) -> str:
        calls = self.a if self.a == self.b else f"{self.a} in A, {self.b} in B"
        return f"The first request that differs is from {self.role} ({calls}):"


class _LoggedRequests:
    """The first attempt of each model call of `log`, in logical order."""

    def __init__(self, log: ExportedLog, excluded_ids: set[str]) -> None:
        self._paragraphs = log.paragraphs
        self.mask_text = cache(partial(mask_generated_values, history=log.history))
        first_attempts: dict[object, Event[Call]] = {}
        for event in sorted(filter(_is_model_call, log.history.events), key=attrgetter("turn", "step", "role")):
            call = event.body
            first_attempts.setdefault((event.turn, event.role, event.cause, call.purpose, call.occurrence), event)
        self.calls = [event for event in first_attempts.values() if event.id not in excluded_ids]

    def read_texts(self, event: Event[Call]) -> dict[str, str]:
        """Return the request as it was sent, with the conversation last."""
        texts = Request.from_call(event.body, self._paragraphs).texts
        settings = {name: value for name, value in event.body.options.items() if name != SINCE}
        names = (name for name in texts if texts[name] and not name.startswith(ORIGINAL_PREFIX))
        ordered = {name: texts[name] for name in sorted(names, key=lambda name: name in _CONVERSATION_TEXTS)}
        return {MODEL: event.body.target, "options": json.dumps(settings, sort_keys=True)} | ordered

    def compute_digest(self, texts: Mapping[str, str]) -> str:
        return compute_key({name: [*map(self.mask_text, text.split(SEPARATOR))] for name, text in texts.items()})

    def compute_instructions_digest(self, event: Event[Call]) -> str:
        """Return the digest of the model, the options, the tools and the system prompt."""
        return self.compute_digest(self.read_texts(event) | dict.fromkeys(_CONVERSATION_TEXTS, ""))


def find_request_difference(logs: Sequence[ExportedLog], divergence_turn: int | None) -> RequestPair | None:
    """Return the first requests of the two `logs` that differ, apart from generated ids and times.

    After `divergence_turn`, conversations differ as a consequence, so other instructions take precedence there.
    """
    calls = (event for log in logs for event in log.history.events if isinstance(event.body, Call))
    forced_ids = {event.id for event in calls if event.body.source == "forced"}  # these sent no request
    a, b = (_LoggedRequests(log, forced_ids) for log in logs)
    match_role = build_role_matcher([log.history for log in logs])
    if not (pairs := sorted(_pair_differing_calls(a, b, match_role), key=lambda pair: (pair[0].turn, pair[0].step))):
        return None
    call_a, call_b = pairs[0]
    if divergence_turn is not None and call_a.turn > divergence_turn:
        changed = (
            pair for pair in pairs if a.compute_instructions_digest(pair[0]) != b.compute_instructions_digest(pair[1])
        )
        call_a, call_b = next(changed, pairs[0])
    reason, diff = describe_difference(
        a.read_texts(call_a),
        b.read_texts(call_b),
        lambda old, new: a.mask_text(old) == b.mask_text(new),
        labels=("in A", "in B"),
    )
    return RequestPair(get_acting_role(call_b), call_a.id, call_b.id, reason, diff)


def _pair_differing_calls(
    a: _LoggedRequests, b: _LoggedRequests, match_role: Callable[[str], str]
) -> Iterator[tuple[Event[Call], Event[Call]]]:
    """Concurrent calls arrive in any order, so equal requests cancel out anywhere. The others are paired by role."""
    sides = [[(side.compute_digest(side.read_texts(event)), event) for event in side.calls] for side in (a, b)]
    groups: dict[str, tuple[list[Event[Call]], list[Event[Call]]]] = defaultdict(lambda: ([], []))
    for index, calls in enumerate(sides):
        for _, event in list_unmatched(calls, sides[1 - index], itemgetter(0)):
            groups[match_role(get_acting_role(event))][index].append(event)
    return chain.from_iterable(zip(*group, strict=False) for group in groups.values())


def _is_model_call(event: Event[Any]) -> bool:
    if not isinstance(event.body, Call):
        return False
    return API in event.body.options or any(name in event.body.texts for name in _CONVERSATION_TEXTS)
