"""Compares the messages, tool calls, requests and states of two episodes."""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import zip_longest
from operator import attrgetter, itemgetter
from typing import Any

from msgspec.structs import replace

from fabula.agents.members import TEAM
from fabula.agents.program.messages import PROGRAM
from fabula.agents.team.messages import AgentSpoke, CallResult, InputRequested
from fabula.agents.tools.records import IS_ERROR, ToolCall, list_tool_calls, list_tool_requests
from fabula.agents.transcript import Entry, build_transcript
from fabula.agents.user_code import UserCode
from fabula.bus.errors import BadInput
from fabula.bus.log.events import Event
from fabula.bus.log.history import History
from fabula.bus.log.summary import Summary
from fabula.bus.storage.export_file import ExportedLog
from fabula.engine.diff_result import Diff as Diff, ToolCallPair, TurnPair
from fabula.engine.program_diff import (
    build_role_matcher,
    compare_observations,
    describe_first_mismatch,
    list_unmatched,
    mask_generated_values,
)
from fabula.engine.request_diff import find_request_difference
from fabula.engine.results import build_result
from fabula.engine.role_states import restore_role_state
from fabula.replay.comparison import FirstMismatch, find_first_mismatch
from fabula.replay.difference import iter_differences

_CONTENT_KEYS = ("thought", "exit_code", IS_ERROR)  # the keys of a step's `more` that an agent can observe


def build_diff(
    episodes: Sequence[tuple[ExportedLog, Summary]], turn: int | None, user_code: Mapping[str, UserCode]
) -> Diff:
    """Compare the two `episodes`. State is compared after `turn`, by default that of the first divergence."""
    histories = [_normalize_history(log.history) for log, _ in episodes]
    are_programs = all(history.start.cast == PROGRAM for history in histories)
    tool_pairs = _pair_tool_calls([log for log, _ in episodes], ignores_turns=are_programs)
    if are_programs:
        observations = compare_observations(histories)
        mismatch = describe_first_mismatch(*observations)
        turn_pairs = _pair_turns([entry for item in items for entry in item.entries] for items in observations)
    else:
        # A person's answer has another sender in a fork, which also shifts the ids of a team's messages.
        position = attrgetter("turn", "step", "type") if histories[0].start.cast == TEAM else attrgetter("rank")
        mismatch = find_first_mismatch(histories[0], histories[1], position)
        turn_pairs = _pair_turns(build_transcript(history.messages, history.start.cast) for history in histories)
    mismatch = _find_first_divergence(histories, mismatch, tool_pairs)
    state_turn = turn if turn is not None else mismatch.turn if mismatch else None
    roles = [role for role, spec in (histories[0].start.roles | histories[1].start.roles).items() if not spec.owner]
    roles, differences = [] if are_programs else roles, {}  # a program's state is not in its log
    for role in roles:
        with suppress(BadInput, KeyError, TypeError):  # TypeError: a custom state is not JSON-serializable
            states = [restore_role_state(history, role, state_turn, user_code) for history in histories]
            differences[role] = list(iter_differences(*states))
    result_a, result_b = (build_result(log.episode, summary) for log, summary in episodes)
    return Diff(
        identical=mismatch is None,
        first_divergence=mismatch,
        first_request=find_request_difference([log for log, _ in episodes], mismatch.turn if mismatch else None),
        transcript=turn_pairs,
        tool_calls=tool_pairs,
        state_turn=state_turn,
        state={role: changes for role, changes in differences.items() if changes},
        not_compared=[role for role in roles if role not in differences],
        a=result_a,
        b=result_b,
    )


def _normalize_history(history: History) -> History:
    """Return `history` with only the content of a team's steps: no ids, kinds, versions, sequence numbers or usage."""
    if history.start.cast != TEAM:
        return history
    return History(list(map(_normalize_event, history.events)), history.inherited_count, history.ancestor_outcomes)


def _normalize_event(event: Event[Any]) -> Event[Any]:
    if not isinstance(body := event.body, AgentSpoke | InputRequested):
        return event
    steps = []
    for step in sorted(body.steps, key=attrgetter("purpose")):
        more = {key: step.more[key] for key in _CONTENT_KEYS if step.more.get(key)}
        more |= {"tool_calls": requests} if (requests := list_tool_requests(step.more)) else {}
        steps.append(CallResult(step.purpose, None if step.text == getattr(body, "text", None) else step.text, more))
    return replace(event, body=replace(body, steps=tuple(steps)))


def _pair_turns(transcripts: Iterable[list[Entry]]) -> list[TurnPair]:
    pairs: dict[int, TurnPair] = {}
    for transcript, side in zip(transcripts, "ab", strict=True):
        for entry in transcript:
            getattr(pairs.setdefault(entry.turn, TurnPair(entry.turn, [], [])), side).append(entry)
    return [pair for _, pair in sorted(pairs.items()) if pair.a != pair.b]


def _pair_tool_calls(logs: Sequence[ExportedLog], *, ignores_turns: bool) -> list[ToolCallPair]:
    """Concurrent calls complete in any order, so equal calls cancel out anywhere in their turn.

    With `ignores_turns`, which is for programs, they cancel out anywhere, and whatever ids and times they contain.
    """
    match_role = build_role_matcher([log.history for log in logs])

    def get_group(call: ToolCall) -> tuple[int, str, str]:
        return 0 if ignores_turns else call.turn, match_role(call.role), call.name

    def list_keyed_calls(log: ExportedLog) -> Iterator[tuple[object, ToolCall]]:
        for call in list_tool_calls(log.history.events, log.paragraphs):
            text = json.dumps([call.arguments, call.result, call.is_error], ensure_ascii=False, sort_keys=True)
            yield (get_group(call), mask_generated_values(text, log.history) if ignores_turns else text), call

    sides = [list(list_keyed_calls(log)) for log in logs]
    groups: dict[tuple[int, str, str], tuple[list[ToolCall], list[ToolCall]]] = defaultdict(lambda: ([], []))
    for index, calls in enumerate(sides):
        for _, call in list_unmatched(calls, sides[1 - index], itemgetter(0)):
            groups[get_group(call)][index].append(call)
    pairs = (ToolCallPair((a or b).turn, a, b) for group in groups.values() for a, b in zip_longest(*group))
    return sorted(pairs, key=attrgetter("turn"))


def _find_first_divergence(
    histories: Sequence[History], mismatch: FirstMismatch | None, tool_pairs: list[ToolCallPair]
) -> FirstMismatch | None:
    """Return the earliest of `mismatch` and those of `tool_pairs`. A tool call precedes the messages of its step."""
    if not tool_pairs:
        return mismatch
    steps = {event.id: event.step for history in reversed(histories) for event in history.events}
    mismatches = [*map(_describe_tool_mismatch, tool_pairs), *filter(None, [mismatch])]
    return min(mismatches, key=lambda item: (item.turn, steps[item.event]))


def _describe_tool_mismatch(pair: ToolCallPair) -> FirstMismatch:
    call = pair.a or pair.b
    assert call
    reason = f"only {'A' if pair.a else 'B'} has this call of {call.name} by {call.role}"
    if pair.a and pair.b:
        contents = (
            {"arguments": side.arguments, "is_error": side.is_error, "result": side.result} for side in (pair.a, pair.b)
        )
        details = (difference.describe("in A", "in B") for difference in iter_differences(*contents))
        reason = f"in the call of {call.name} by {call.role}, {next(details, 'the arguments differ')}"
    return FirstMismatch(pair.turn, call.id, reason)
