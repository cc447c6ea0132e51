"""Compares the runs of a program by content, because concurrent calls are numbered in the order of their arrival."""

import json
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

from fabula.agents.members import get_role_stem, list_member_roles
from fabula.agents.program.messages import PROGRAM, InputRead, ProgramExited, ProgramTask, Requested, Responded
from fabula.agents.program.volatile import TimeWindow, is_random_id, split_tokens
from fabula.agents.tools.records import list_tool_requests
from fabula.agents.transcript import USER, Entry
from fabula.bus.log.events import Call, Event, TagsChanged
from fabula.bus.log.history import History
from fabula.bus.runtime.context import TOOL_PREFIX
from fabula.replay.comparison import FirstMismatch
from fabula.replay.difference import iter_differences


class Observation(NamedTuple):
    """Something that a run said or received, which `subject` describes.

    `group` is equal for those that can correspond, and `key` for equivalent ones.
    """

    event: Event[Any]
    subject: str
    content: dict[str, Any]
    group: Hashable
    key: Hashable
    entries: Sequence[Entry]


def list_unmatched[T](items: Sequence[T], other_items: Sequence[T], get_key: Callable[[T], Hashable]) -> list[T]:
    """Return `items`, without as many of each key as `other_items` has."""
    counts, unmatched = Counter(map(get_key, other_items)), []
    for item in items:
        counts[key := get_key(item)] -= 1
        if counts[key] < 0:
            unmatched.append(item)
    return unmatched


def mask_generated_values(text: str, history: History) -> str:
    """Return `text` without random ids, and without the times at which `history` ran."""
    last_event = next(event for event in reversed(history.events) if not isinstance(event.body, TagsChanged))
    window, parts = TimeWindow(history.events[0].at, last_event.at), split_tokens(text)
    parts[1::2] = ("\0" if is_random_id(token) or window.contains(token) else token for token in parts[1::2])
    return "".join(parts)


def build_role_matcher(histories: Sequence[History]) -> Callable[[str], str]:
    """Return a function that gives the same name for corresponding roles of the two `histories`.

    A program's role is named after its system prompt, so the roles that only one run has are taken to be renamed.
    """
    if any(history.start.cast != PROGRAM for history in histories):
        return str
    a, b = (set(map(get_role_stem, list_member_roles(history.messages))) for history in histories)
    shared_stems = a & b
    return lambda role: stem if (stem := get_role_stem(role)) in shared_stems else ""


def compare_observations(histories: Sequence[History]) -> tuple[list[Observation], list[Observation]]:
    """Return the observations that only the first of the two `histories` has, and those of only the second."""
    match_role = build_role_matcher(histories)
    a, b = (list(_iterate_observations(history, match_role)) for history in histories)
    return list_unmatched(a, b, lambda item: item.key), list_unmatched(b, a, lambda item: item.key)


def describe_first_mismatch(only_a: Sequence[Observation], only_b: Sequence[Observation]) -> FirstMismatch | None:
    if not (only_a or only_b):
        return None
    first = min([*only_a[:1], *only_b[:1]], key=lambda item: (item.event.turn, item.event.step))
    a, b = (next((item for item in items if item.group == first.group), None) for items in (only_a, only_b))
    if not (a and b):
        return FirstMismatch(first.event.turn, first.event.id, f"only {'A' if a else 'B'} has this {first.subject}")
    details = (difference.describe("in A", "in B") for difference in iter_differences(a.content, b.content))
    reason = f"in the {first.subject}, {next(details, 'a date or time differs')}"
    return FirstMismatch(first.event.turn, first.event.id, reason)


def _iterate_observations(history: History, match_role: Callable[[str], str]) -> Iterator[Observation]:
    calls = (event for event in history.events if isinstance(event.body, Call) and event.role == PROGRAM)
    model_calls = {event.turn: event for event in calls if not event.body.target.startswith(TOOL_PREFIX)}
    answers = {event.turn: event for event in history.messages if isinstance(event.body, Responded)}

    def observe_text(event: Event[Any], subject: str, entries: Sequence[Entry], **content: Any) -> Observation:
        key = subject, mask_generated_values(json.dumps(content, ensure_ascii=False), history)
        return Observation(event, subject, content, subject, key, entries)

    for event in history.messages:
        match event.body:
            case ProgramTask(text=text) as task if text is not None:
                yield observe_text(event, "task", task.list_entries(event.turn), text=text)
            case InputRead(text=text) if text:
                yield observe_text(event, "input", [Entry(event.turn, "user", USER, text)], text=text)
            case ProgramExited(exit_code=exit_code, output=output) as body:
                entries = body.list_entries(event.turn)
                yield observe_text(event, "program's result", entries, exit_code=exit_code, output=output)
            case Requested() as request:
                for entry in request.list_entries(event.turn):
                    yield observe_text(event, "user message", [entry], text=entry.text)
                yield _observe_call(
                    event, model_calls.get(event.turn), answers.get(event.turn), history, match_role(request.member)
                )


def _observe_call(
    request: Event[Requested], call: Event[Call] | None, answer: Event[Responded] | None, history: History, role: str
) -> Observation:
    member, text = request.body.member, answer.body.text if answer else ""
    tool_requests = [item.describe() for item in list_tool_requests(call.body.outcome.more)] if call else []
    content = {"status": call.body.status if call else "unanswered", "text": text, "tool_calls": tool_requests}
    lines = [text, *(f"requests {item}" for item in tool_requests), *[f"({content['status']})"] * (not answer)]
    entries = [Entry(request.turn, "line", member, line) for line in lines if line]
    group = "answer", role
    key = group, mask_generated_values(json.dumps(content, ensure_ascii=False), history)
    return Observation(answer or call or request, f"answer to {member}", content, group, key, entries)
