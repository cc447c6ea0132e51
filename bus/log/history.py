"""An index of a log: its messages, completed acts and answered calls."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from functools import cached_property
from operator import attrgetter
from typing import Any

import msgspec
from msgspec.structs import replace

from fabula.bus.errors import BadInput
from fabula.bus.log.codec import Codec, encode
from fabula.bus.log.events import (
    EPILOGUE,
    Call,
    CallStarted,
    Event,
    Failure,
    Fallback,
    Forked,
    Handled,
    Intervened,
    Outcome,
    Rank,
    Recast,
    Start,
    Status,
    Tags,
    TagsChanged,
    ToolPolicy,
    ToolsDeclared,
)
from fabula.bus.log.intervention_schedule import InterventionSchedule

ActKey = tuple[str, str]  # the role, and the id of the message that it acts on
CallPosition = tuple[str, int, str, int, int]  # the role, turn, purpose, occurrence and attempt


class History:
    """All `events` of an episode. In a fork, the first `inherited_count` of them are stored by its ancestors.

    `ancestor_outcomes` has the outcomes that those ancestors recorded after the cut, by call key. `epilogue` has the
    events logged after the episode ended, which no actor of the cast receives and no fork inherits.
    """

    def __init__(
        self,
        events: Sequence[Event[Any]],
        inherited_count: int = 0,
        ancestor_outcomes: Mapping[str, Outcome] | None = None,
    ) -> None:
        self.events, self.inherited_count, self.ancestor_outcomes = events, inherited_count, ancestor_outcomes or {}
        self.start: Start = events[0].body
        self.interventions = InterventionSchedule(events)
        self.cast_turn = 0  # the turn whose cast is active at the end of the log
        self.fork_index = 0  # the index of the first event that this episode produced itself
        self.calls: dict[str, Event[Call]] = {}
        self.results: dict[ActKey, list[Event[Any]]] = defaultdict(list)
        self.stops: Counter[ActKey] = Counter()
        self.restarts: Counter[str] = Counter()
        self.started_keys: set[str] = set()
        self.tool_policy = self.start.tools or None
        self.epilogue: list[Event[Any]] = []
        for index, event in enumerate(events):
            key = (event.role, event.cause or "")
            match event.body:
                case _ if event.role == EPILOGUE:
                    self.epilogue.append(event)
                case Call(outcome=outcome):
                    if outcome.is_answer:
                        self.calls[event.body.key] = event
                case CallStarted(key=call_key):
                    self.started_keys.add(call_key)
                case ToolsDeclared(kinds=kinds, allowed=allowed):
                    policy = self.tool_policy or ToolPolicy()
                    self.tool_policy = replace(policy, kinds=policy.kinds | kinds, allowed=(*policy.allowed, *allowed))
                case Failure(then="stop"):
                    self.stops[key] += 1
                case Failure(then="restart"):
                    self.restarts[event.role] += 1
                case Forked(cut=cut, stops=stops):
                    self.cast_turn, self.fork_index = cut.turn, index
                    self.tool_policy = ToolPolicy((self.tool_policy or ToolPolicy()).kinds, is_counterfactual=True)
                    self.stops = Counter({(role, cause): count for role, cause, count in stops})
                case Recast(turn=turn):
                    self.cast_turn = turn
                case body if event.cause and (event.is_message or isinstance(body, Fallback | Handled)):
                    self.results[key].append(event)

    @cached_property
    def messages(self) -> list[Event[Any]]:
        """The message events, in logical order."""
        messages = (event for event in self.events if event.is_message and event.role != EPILOGUE)
        return sorted(messages, key=attrgetter("rank"))

    @cached_property
    def answers(self) -> dict[str, Outcome]:
        """Every outcome that this episode or an ancestor has recorded, by call key."""
        return {**self.ancestor_outcomes, **{key: event.body.outcome for key, event in self.calls.items()}}

    @cached_property
    def occurrences(self) -> dict[str, int]:
        """By event id, the number of each answered call among those of its role, turn and purpose."""
        counts, occurrences = Counter[tuple[str, int, str]](), {}
        for event in self.calls.values():
            counts[key := (event.role, event.turn, event.body.purpose)] += event.body.attempt == 1
            occurrences[event.id] = event.body.occurrence or counts[key]
        return occurrences

    @cached_property
    def kept_calls(self) -> dict[CallPosition, Event[Call]]:
        """The calls that a fork inherits from the turn of its cut. They stay valid under any sample number or model."""
        kept_ids = set(self.events[self.fork_index].body.cut.kept) if self.fork_index else ()
        return {
            (event.role, event.turn, event.body.purpose, self.occurrences[event.id], event.body.attempt): event
            for event in (self.calls.values() if kept_ids else ())
            if event.id in kept_ids
        }

    @cached_property
    def tags(self) -> Tags:
        """The current tags: those of `start`, with every later change."""
        tags = self.start.tags or {}
        for event in self.events:
            if isinstance(event.body, TagsChanged):
                tags = event.body.apply(tags)
        return tags

    @property
    def stored_count(self) -> int:
        return len(self.events) - self.inherited_count

    @cached_property
    def last_turn(self) -> int:
        """The last turn that has opened."""
        return max((event.turn for event in self.messages if getattr(event.body, "opens_turn", True)), default=0)

    @property
    def has_ended(self) -> bool:
        return any(getattr(event.body, "ends_episode", False) for event in self.messages)

    @cached_property
    def last_input_ranks(self) -> dict[str, Rank]:
        """The rank of each role's last external input."""
        return {event.role: event.rank for event in self.messages if event.cause is None}

    def get_start(self, turn: int | None = None) -> Start:
        """Return the cast and settings of `turn`, by default those active at the end of the log."""
        start = self.interventions.get_start(self.start, self.cast_turn if turn is None else turn)
        return replace(start, tools=self.tool_policy) if self.tool_policy else start

    def list_remaining_starts(self) -> list[Start]:
        """Return the cast that is active at the end of the log, then each that interventions schedule after it."""
        return [self.get_start(), *map(self.get_start, self.interventions.list_recast_turns(after=self.cast_turn))]

    def with_events(self, events: Sequence[Event[Any]]) -> History:
        return History([*self.events, *events], self.inherited_count, self.ancestor_outcomes)

    def build_fork(self, fork_events: Sequence[Event[Any]]) -> History:
        """Return the history of a fork of this episode. `fork_events` starts with its `forked` event."""
        cut = fork_events[0].body.cut
        kept_ids, dropped_ids = set(cut.kept), set(cut.dropped)

        def is_inherited(event: Event[Any]) -> bool:
            if isinstance(event.body, Status | TagsChanged) or event.id in dropped_ids or event.role == EPILOGUE:
                return False
            # Interventions at later turns are inherited too, or an unchanged fork would not match its parent.
            if isinstance(event.body, Start | Forked | Intervened | ToolsDeclared):
                return not getattr(event.body, "refused", "")
            return event.turn < cut.turn or event.id in kept_ids

        inherited = list(filter(is_inherited, self.events))
        answers = self.answers
        if fork_events[0].body.is_sample and dropped_ids:  # a sample sends a failed call again if its cut names it
            dropped_keys = {key for key, event in self.calls.items() if event.id in dropped_ids}
            answers = {
                key: outcome for key, outcome in answers.items() if outcome.is_shareable or key not in dropped_keys
            }
        return History([*inherited, *fork_events], len(inherited), answers)

    def decode_with(self, codec: Codec) -> History:
        """Return this history with each body that is still a dict decoded, if `codec` knows its type."""

        def is_decodable(event: Event[Any]) -> bool:
            return isinstance(event.body, dict) and event.type in codec.types

        if not any(map(is_decodable, self.events)):
            return self
        try:
            events = [codec.decode(encode(event)) if is_decodable(event) else event for event in self.events]
        except msgspec.DecodeError as error:
            raise BadInput(f"the log does not match the current message classes: {error}") from None
        return History(events, self.inherited_count, self.ancestor_outcomes)
