"""The types that a log contains.

An event is a body with its position in the episode. A body is either a `Message`, which actors exchange, or a record,
which the runtime writes.
"""

import re
from collections.abc import Callable
from functools import lru_cache
from typing import Annotated, Any, ClassVar, Literal

from msgspec import UNSET, Meta, Struct, UnsetType

from fabula.bus.log.changes import Change

FORMAT = 1
BUS = "bus"  # the sender of events that no actor sent
EPILOGUE = "epilogue"  # the sender of events that are logged after the episode has ended
TOOL_PREFIX = "tool/"  # of the target of a tool call


def _to_snake_case(class_name: str) -> str:
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", class_name.rpartition(".")[2]).lower()


class Body(Struct, frozen=True, tag=_to_snake_case):
    """The payload of an event. Its type in the log is its `tag`, by default its class name in snake case."""


def _get_tag(body_type: type[Body]) -> str:
    return str(body_type.__struct_config__.tag)


get_type_name: Callable[[type[Body]], str] = lru_cache(maxsize=4_096)(_get_tag)


class Message(Body, frozen=True):
    """The base class of everything that actors send. Subclass it with `frozen=True` and typed fields.

    It is delivered to each actor that lists its class in `hears` or `acts_on`. Its type in the log is its class name in
    snake case, unless the class sets `tag`.
    """

    opens_turn: ClassVar[bool] = False
    ends_episode: ClassVar[bool] = False
    reports_fault: ClassVar[bool] = False
    is_vital: ClassVar[bool] = False  # the episode needs exactly one, so no intervention may drop or insert it
    fixed_fields: ClassVar[tuple[str, ...]] = ()  # other messages depend on them, so no intervention may edit them

    def headline(self) -> dict[str, Any] | None:
        """Return values to store in the episode's summary, so that listing episodes reads no logs."""
        return None


Seconds = Annotated[float, Meta(gt=0, le=86_400)]
Retries = Annotated[int, Meta(ge=0, le=20)]
Backoff = Annotated[float, Meta(ge=0, le=600)]
Restarts = Annotated[int, Meta(ge=0, le=100)]


class Supervision(Struct, frozen=True):
    """A role's timeout and failure policy."""

    timeout_s: Seconds = 180.0
    retries: Retries = 2
    backoff_s: Backoff = 0.5
    restarts: Restarts = 2
    then: Literal["stop", "fall_back"] = "stop"


class RoleSpec(Struct, frozen=True):
    """The actor that fills a role, as a name and settings, never code. `since` is the turn at which it took over.

    A role with an `owner` is a member, such as one agent of a team: the actor of that other role runs it. It is listed
    only if it has been changed, and its `actor` is empty unless it has been replaced.
    """

    actor: str = ""
    settings: dict[str, Any] = {}
    supervision: Supervision = Supervision()
    since: int = 0
    owner: str | UnsetType = UNSET


ToolKind = Literal["pure", "stateful", "external"]


class ToolPolicy(Struct, frozen=True, omit_defaults=True):
    """The `kinds` that were declared for tools by name, and the external tools that are `allowed` to run.

    `is_counterfactual` is True in a fork or a sample. Elsewhere every tool may run.
    """

    kinds: dict[str, ToolKind] = {}
    allowed: tuple[str, ...] = ()
    is_counterfactual: bool = False


Tags = dict[str, str | bool | int | float]


def format_tags(tags: Tags) -> str:
    """Return `tags` as KEY=VALUE pairs, with JSON's spelling of a boolean."""
    return " ".join(f"{key}={str(value).lower() if isinstance(value, bool) else value}" for key, value in tags.items())


class Start(Body, frozen=True, kw_only=True, tag="start"):
    """The first event of every log. `tags` are the user's labels, which no actor reads."""

    format: int = FORMAT
    cast: str
    seed: int = 0
    sample: int = 0
    roles: dict[str, RoleSpec]
    settings: dict[str, Any] = {}
    tools: ToolPolicy | UnsetType = UNSET
    tags: Tags | UnsetType = UNSET
    metadata: dict[str, Any] | UnsetType = UNSET  # the other fields of an experiment's task, for its measure


CallStatus = Literal[
    "ok",
    "truncated",
    "refused",
    "filtered",
    "empty",
    "timeout",
    "throttled",
    "error",
    "rejected",
    "blocked",
    "cancelled",
]


IS_UNSHARED = "is_unshared"  # the key in `Outcome.more` that keeps other episodes from reusing it


class Outcome(Struct, frozen=True, omit_defaults=True):
    """The result of a call. A count or cost of None is unknown; with `is_estimate`, the provider reported none.

    `input_tokens` includes `cached_tokens` and `cache_write_tokens`. `output_tokens` includes `reasoning_tokens`.
    """

    status: CallStatus
    text: str = ""
    detail: str = ""
    requests: int = 0
    input_tokens: int | None = None
    output_tokens: int | None = None
    cost_usd: float | None = None
    retry_after_s: float | None = None
    sent: dict[str, Any] = {}
    more: dict[str, Any] = {}  # the parts of an answer that are not its text, such as tool calls
    cached_tokens: int = 0
    cache_write_tokens: int = 0
    reasoning_tokens: int = 0
    is_estimate: bool = False
    served_model: str = ""
    needs_resend: bool = False  # the sender has corrected the cause, so a resend uses no retry
    is_lost: bool = False  # its process died, so the process that took over its key logged it

    @property
    def is_resent(self) -> bool:
        return self.needs_resend or self.is_lost or self.status == "throttled"

    @property
    def is_answer(self) -> bool:
        """False if the call was interrupted or is sent again, so that a resume must repeat it."""
        return self.status not in ("blocked", "cancelled") and not self.is_resent

    @property
    def is_shareable(self) -> bool:
        """False if the provider failed. That belongs to this episode's history, and other episodes do not reuse it."""
        return self.status not in ("timeout", "error", "rejected") and IS_UNSHARED not in self.more


class Call(Body, frozen=True, tag="call"):
    """A call to a model, a tool or the clock. `texts` holds digests of the request's paragraphs.

    `request_version` is that of the actor that made the call. It is omitted if it is 1. An actor with
    members names the `member` that made the call, and numbers the calls of one turn and purpose in `occurrence`.
    If there are `heads`, each text is a chain (see `ChainIndex`), and `texts` has only the digests that are new.
    """

    key: str
    purpose: str
    attempt: int
    target: str
    options: dict[str, Any]
    texts: dict[str, tuple[str, ...]]
    outcome: Outcome
    latency_s: float
    source: Literal["sent", "reused", "forced"] = "sent"
    request_version: int | UnsetType = UNSET
    member: str | UnsetType = UNSET
    occurrence: int | UnsetType = UNSET
    heads: dict[str, str] | UnsetType = UNSET

    @property
    def status(self) -> CallStatus:
        """The outcome's status. In a log of Fabula 0.1, a tool that raised has the status "ok"."""
        return "error" if self.outcome.status == "ok" and self.outcome.more.get("is_error") else self.outcome.status

    def predates(self, request_version: int) -> bool:
        return (self.request_version or 1) < request_version


class CallStarted(Body, frozen=True, tag="call_started"):
    """A call that must never run twice is about to run. If no `call` with its `key` follows, its effect is unknown."""

    key: str
    purpose: str


class ToolsDeclared(Body, frozen=True, tag="tools_declared"):
    """Adds to the episode's `ToolPolicy`, as it is forked or resumed. Forks inherit `kinds`, but not `allowed`."""

    kinds: dict[str, ToolKind] = {}
    allowed: tuple[str, ...] = ()


class TagsChanged(Body, frozen=True, omit_defaults=True, tag="tags_changed"):
    """Sets `tags` and removes the keys in `removed`.

    A fork inherits no such event. It logs its parent's changes as one of its own, which `is_inherited`.
    """

    tags: Tags = {}
    removed: tuple[str, ...] = ()
    is_inherited: bool = False

    @classmethod
    def from_difference(cls, old: Tags, new: Tags) -> TagsChanged | None:
        """Return the smallest change from `old` to `new`, or None if they are equal. True differs from 1."""
        tags = {key: value for key, value in new.items() if repr(old.get(key)) != repr(value)}
        removed = tuple(key for key in old if key not in new)
        return cls(tags, removed) if tags or removed else None

    def apply(self, tags: Tags) -> Tags:
        return {key: value for key, value in tags.items() if key not in self.removed} | self.tags

    def describe(self) -> str:
        return "; ".join(filter(None, (format_tags(self.tags), *(f"{key} is removed" for key in self.removed))))


class Failure(Body, frozen=True, tag="failure"):
    """An error in an act. `then` is the supervisor's response, or "continue" if the actor itself reports it."""

    error: str
    then: Literal["retry", "restart", "stop", "continue"]


class Fallback(Body, frozen=True, tag="fallback"):
    """An act failed. Any messages with the same sender and cause come from `Actor.fallback`."""

    error: str
    crashed: bool = False


class Handled(Body, frozen=True, tag="handled"):
    """Marks an act that sent nothing as complete. Any other act is marked by its messages."""

    cancelled: bool = False


State = Literal["running", "paused", "suspended", "failed", "set_aside", "completed"]


class Status(Body, frozen=True, tag="status"):
    """The episode stopped or resumed. It is `blocked` if the user must first correct something, such as an API key."""

    state: State
    reason: str = ""
    blocked: bool = False


class Cut(Struct, frozen=True, omit_defaults=True):
    """A fork inherits the turns before `turn` except the ids in `dropped`, and from `turn` the ids in `kept`."""

    turn: int
    kept: tuple[str, ...] = ()
    dropped: tuple[str, ...] = ()


class Forked(Body, frozen=True, tag="forked"):
    """The first of a fork's own events. The fork reads the first `length` events that its parent stores.

    `stops` counts, by role and message id, the acts that stopped the parent, because their failed calls are recorded. A
    fork with `is_sample` was made to estimate an effect, and is omitted from listings.
    """

    parent: str
    length: int
    cut: Cut
    stops: tuple[tuple[str, str, int], ...] = ()
    is_sample: bool = False
    format: int = FORMAT


class Intervened(Body, frozen=True, tag="intervened"):
    """A change that applies at `turn`. `letter` is the id of the batch that delivered it to a live episode."""

    turn: int
    description: str
    change: Change
    letter: str = ""
    refused: str = ""


class Recast(Body, frozen=True, tag="recast"):
    """Subsequent acts run with the cast that the interventions specify for `turn`."""

    turn: int


class Applied(Body, frozen=True, tag="applied"):
    """The intervention whose event id is `intervention` has changed a message or a call."""

    intervention: str


class Patched(Message, frozen=True, tag="patched"):
    """Sets `values`, by path, in the state of `role`. It is not passed to `Actor.remember`."""

    role: str
    values: dict[str, Any]


RECORDS: tuple[type[Body], ...] = (
    Start,
    Call,
    Failure,
    Fallback,
    Handled,
    Status,
    Forked,
    Intervened,
    Recast,
    Applied,
    CallStarted,
    ToolsDeclared,
    TagsChanged,
)

Rank = tuple[int, int, str, int, str]


class Event[B](Struct, frozen=True, gc=False):
    """One entry of a log. `body` is a message or a record, or a plain dict if the class of `type` is not loaded.

    `role` is the sender, `step` counts the hops since `turn` opened, `cause` is the id of the message that was being
    handled, and `at` is the Unix time.
    """

    id: str
    turn: Annotated[int, Meta(ge=0)]
    role: str
    type: str
    step: Annotated[int, Meta(ge=0)]
    cause: str | None
    at: Annotated[float, Meta(ge=0, le=1e11)]
    body: B

    @property
    def rank(self) -> Rank:
        """The sort key for the logical order of messages, which does not depend on timing."""
        return (self.turn, self.step, "" if self.role == BUS else self.role, len(self.id), self.id)

    @property
    def is_message(self) -> bool:
        return not isinstance(self.body, RECORDS)

    @property
    def is_fault(self) -> bool:
        match self.body:
            case Call(status=status):
                return status not in ("ok", "cancelled")
            case Status(state=state, reason=reason):
                return state in ("failed", "suspended", "set_aside") or (state == "running" and bool(reason))
            case Intervened(refused=refused):
                return bool(refused)
            case Message():
                return self.body.reports_fault
        return isinstance(self.body, Failure | Fallback)
