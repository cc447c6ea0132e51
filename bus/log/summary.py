"""Running totals of a log, stored beside it so that episodes can be listed without reading them."""

from collections.abc import Iterable
from typing import Any, Literal

from msgspec import Struct, field
from msgspec.structs import astuple

from fabula.bus.log.changes import Reconfigure
from fabula.bus.log.codec import encode
from fabula.bus.log.events import (
    TOOL_PREFIX,
    Applied,
    Call,
    Event,
    Failure,
    Fallback,
    Forked,
    Intervened,
    Message,
    Outcome,
    Start,
    State,
    Status,
    Tags,
    TagsChanged,
)

# In the last three, no process holds the lease: the episode awaits a worker or user input, or its process died.
EpisodeStatus = State | Literal["queued", "waiting", "interrupted"]
_MAX_WARNINGS = 20


class Usage(Struct):
    """Totals over calls. The sums exclude reused calls, and calls whose token count or price is unknown.

    They include the `estimated_calls`, whose provider reported no usage. `cached_tokens` are part of `input_tokens`,
    and `reasoning_tokens` of `output_tokens`.
    """

    calls: int = 0
    reused_calls: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    cost_usd: float = 0
    unmetered_calls: int = 0
    unpriced_calls: int = 0
    estimated_calls: int = 0
    cached_tokens: int = 0
    reasoning_tokens: int = 0

    def add(self, call: Call) -> None:
        if call.source == "sent":
            self.add_outcome(call.outcome)
        self.reused_calls += call.source == "reused" and call.outcome.requests > 0

    def add_outcome(self, outcome: Outcome) -> None:
        self.calls += outcome.requests
        self.input_tokens += outcome.input_tokens or 0
        self.output_tokens += outcome.output_tokens or 0
        self.cost_usd = round(self.cost_usd + (outcome.cost_usd or 0), 10)
        self.cached_tokens += outcome.cached_tokens
        self.reasoning_tokens += outcome.reasoning_tokens
        self.estimated_calls += outcome.is_estimate
        is_billed = outcome.output_tokens or outcome.status not in ("throttled", "error", "rejected", "blocked")
        if outcome.requests and is_billed:
            self.unmetered_calls += outcome.output_tokens is None
            self.unpriced_calls += outcome.cost_usd is None


class Summary(Struct):
    """In a fork, `usage` and `status` cover only its own events. The other fields include inherited events."""

    cast: str = ""
    seed: int = 0
    created: float = 0
    status: EpisodeStatus = "running"
    reason: str = ""
    usage: Usage = field(default_factory=Usage)
    fallbacks: dict[str, int] = {}
    headline: dict[str, Any] = {}
    turn: int = 0
    parent: str | None = None
    forked_at: int | None = None
    is_sample: bool = False
    interventions: list[str] = []
    unapplied: dict[str, str] = {}  # descriptions, by the intervention's event id
    lost_calls: int = 0  # the part of `usage.calls` that was logged after its process had died
    warnings: list[str] = []  # the failures that actors reported before they continued
    tags: Tags = {}
    inherited_keys: list[str] = []  # of the tags that a fork has from its parent, and has not set itself
    models: list[str] | None = None  # those called, and those that providers served. An earlier release stored none

    @property
    def confirmed_calls(self) -> int:
        return self.usage.calls - self.lost_calls

    @property
    def has_outcome(self) -> bool:
        """True if the episode has completed, or has failed because its program exited with a nonzero code."""
        return self.status == "completed" or (self.status == "failed" and bool(self.headline.get("exit_code")))

    @classmethod
    def from_events(cls, events: Iterable[Event[Any]]) -> Summary:
        summary = cls()
        for event in events:
            summary.add(event)
        return summary

    def add(self, event: Event[Any]) -> None:
        if isinstance(message := event.body, Message):
            if values := message.headline():
                self.headline.update(values)
            if message.opens_turn:
                self.turn = event.turn
            return
        match event.body:
            case Call() as call:
                self.usage.add(call)
                self._add_models(call)
                self.lost_calls += call.outcome.requests if call.outcome.is_lost else 0
            case Failure(error=error, then="continue"):
                self.warnings += [error] if error not in self.warnings and len(self.warnings) < _MAX_WARNINGS else []
            case Fallback():
                self.fallbacks[event.role] = self.fallbacks.get(event.role, 0) + 1
            case Status(state=state, reason=reason):
                self.status, self.reason = state, reason
            case Start(cast=cast, seed=seed, tags=tags):
                self.cast, self.seed, self.created, self.tags = cast, seed, event.at, tags or {}
                self.models = []
            case TagsChanged() as change:
                self.tags = change.apply(self.tags)
                unchanged_keys = [key for key in self.inherited_keys if key in self.tags and key not in change.tags]
                self.inherited_keys = list(self.tags) if change.is_inherited else unchanged_keys
            case Forked(parent=parent, cut=cut, is_sample=is_sample):
                self.is_sample, self.interventions, self.warnings = is_sample, [], []
                self.inherited_keys = list(self.tags)
                self.parent, self.forked_at, self.created = parent, cut.turn, event.at
                self.status, self.reason, self.usage, self.lost_calls = "running", "", Usage(), 0
            case Intervened(description=description, change=change, refused=refused):
                self.interventions += [] if refused else [description]
                if refused or not isinstance(change, Reconfigure):
                    self.unapplied[event.id] = f"{description} (refused: {refused})" if refused else description
            case Applied(intervention=intervention):
                self.unapplied.pop(intervention, None)

    def reduce_change(self, change: TagsChanged) -> TagsChanged | None:
        """Return the part of `change` that has an effect, or None. Setting an inherited tag makes it the fork's own."""
        difference = TagsChanged.from_difference(self.tags, change.apply(self.tags)) or TagsChanged()
        tags = {key: value for key, value in change.tags.items() if key in (*difference.tags, *self.inherited_keys)}
        return TagsChanged(tags, difference.removed) if tags or difference.removed else None

    def _add_models(self, call: Call) -> None:
        if self.models is None or not call.outcome.requests:
            return
        target = "" if call.target.startswith(TOOL_PREFIX) else call.target  # a tool may have called a model
        provider, served_model = target[: target.find("/") + 1], call.outcome.served_model
        for model in (target, served_model and provider + served_model):
            if model and model not in self.models:
                self.models.append(model)


class _StoredUsage(Usage, omit_defaults=True):
    pass


class _StoredSummary(Summary, omit_defaults=True):
    pass


def encode_summary(summary: Summary) -> bytes:
    """Encode `summary` without its default values, since every commit writes it to Redis's append-only file."""
    stored = _StoredSummary(*astuple(summary))
    stored.usage = _StoredUsage(*astuple(summary.usage))
    return encode(stored)
