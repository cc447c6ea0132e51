"""Measures: functions from a completed episode to a number."""

import inspect
import math
from annotationlib import Format
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from copy import deepcopy
from functools import partial, wraps
from numbers import Real
from typing import Any, NamedTuple, SupportsFloat

from msgspec import Struct
from msgspec.structs import replace

from fabula.agents.models.choice import ModelChoice
from fabula.agents.roles import OFF
from fabula.agents.tools.records import ToolCall, list_tool_calls, parse_json_or_text
from fabula.agents.transcript import Entry, build_transcript
from fabula.bus.display import ShortRepr
from fabula.bus.errors import BadInput
from fabula.bus.log.events import EPILOGUE, Fallback, Message, Start, Supervision, Tags
from fabula.bus.log.history import History
from fabula.bus.log.summary import Summary
from fabula.replay.effect import Scale

DEFAULT_TIMEOUT_S, MAX_TIMEOUT_S = 300, 86_400
_OPTIONS_ATTRIBUTE = "_fabula_measure_options"
_TOLERANCE = 1e-6  # for rounding errors, such as a cosine similarity just over 1


class Trial(ShortRepr, Struct, frozen=True):
    """A completed episode, as a measure receives it.

    `messages`, `transcript` and `tool_calls` are in order. `turns` is the last turn, and `fallbacks` counts fallback
    events. For a program, `output` is a command's standard output or a function's result, and `exit_code` is 1 if a
    function raised. A team's `output` is its last message. `task` is the text or JSON value that a team or program was
    given, `metadata` has that task's other fields, and `tags` are the episode's.
    """

    messages: list[Message]
    transcript: list[Entry]
    turns: int
    fallbacks: int
    tool_calls: list[ToolCall] = []
    output: str = ""
    exit_code: int | None = None
    task: Any = None
    metadata: dict[str, Any] = {}
    tags: Tags = {}

    @classmethod
    def from_history(cls, history: History, paragraphs: Mapping[str, str]) -> Trial:
        trial = cls(
            messages=[event.body for event in history.messages],
            transcript=build_transcript(history.messages, history.start.cast),
            turns=history.last_turn,
            fallbacks=sum(isinstance(event.body, Fallback) and event.role != EPILOGUE for event in history.events),
            tool_calls=list_tool_calls(history.events, paragraphs),
            metadata=deepcopy(history.get_start().metadata or {}),
            tags=dict(Summary.from_events(history.events).tags),
        )
        for event in history.messages:
            match history.start.cast, event.type:  # by name, because the packages of these kinds import this module
                case ("team", "task") | ("program", "program_task"):
                    is_json = getattr(event.body, "is_json", False)
                    trial = replace(trial, task=parse_json_or_text(event.body.text) if is_json else event.body.text)
                case "program", "program_exited":
                    trial = replace(trial, output=event.body.output, exit_code=event.body.exit_code)
        is_team = history.start.cast == "team" and len(trial.transcript) > 1
        return replace(trial, output=trial.transcript[-1].text) if is_team else trial

    def last[M: Message](self, kind: type[M]) -> M | None:
        """Return the last message of the class `kind`, or None if there is none."""
        return next((message for message in reversed(self.messages) if isinstance(message, kind)), None)


Utility = Callable[[Trial], SupportsFloat | Awaitable[SupportsFloat | None] | None]


class Measurement(NamedTuple):
    """A measure's `value`, or the reason why it has none. With `is_error`, that is a fault of the measure itself."""

    value: float | None
    failure: str = ""
    is_error: bool = False


class Measure(NamedTuple):
    """`timeout_s` is set for a user's function, and `model` and `supervision` for a judge."""

    name: str
    function: Utility
    scale: Scale = Scale()
    required_role: str | None = None
    timeout_s: float | None = None
    model: ModelChoice | None = None
    supervision: Supervision = Supervision()

    @property
    def model_id(self) -> str | None:
        return self.model.id if self.model else None

    @property
    def calls_per_run(self) -> int:
        return 1 if self.model else 0

    def check_cast(self, start: Start) -> None:
        """Raise BadInput if `start` lacks `required_role`."""
        if (role := self.required_role) and (role not in start.roles or start.roles[role].actor == OFF):
            raise BadInput(
                f"`on={self.name}` needs a story's {role}, which these runs would lack; "
                "measure turns, fallbacks or a module:function of your own"
            )


class MeasureOptions(NamedTuple):
    scale: Scale = Scale()
    timeout_s: float = DEFAULT_TIMEOUT_S


def measure[**P, R](
    low: float = -math.inf,
    high: float = math.inf,
    *,
    step: float = 0,
    lower_is_better: bool = False,
    timeout_s: float = DEFAULT_TIMEOUT_S,
) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Return a decorator that declares the range of a sync or async measure: `low` to `high`, in multiples of `step`.

    A run whose value is outside that range, or takes over `timeout_s` to compute, counts as failed. With
    `lower_is_better`, a regression is an increase. Raise BadInput if an argument is invalid.
    """
    for name, value in {"low": low, "high": high, "step": step, "timeout_s": timeout_s}.items():
        if not isinstance(value, Real) or math.isnan(value):
            raise BadInput(f"fabula.measure: {name} is {value!r}; give a number, as in @fabula.measure(0, 1)")
    if low >= high or not 0 <= step <= high - low or math.isinf(step):
        raise BadInput(f"fabula.measure({low}, {high}, step={step}): give low < high, and 0 <= step <= high - low")
    if not 0 < timeout_s <= MAX_TIMEOUT_S:
        raise BadInput(f"fabula.measure: timeout_s is {timeout_s}; give over 0 and at most {MAX_TIMEOUT_S:,} seconds")
    options = MeasureOptions(Scale(float(step), float(low), float(high), bool(lower_is_better)), float(timeout_s))

    def decorate(function: Callable[P, R]) -> Callable[P, R]:
        @wraps(function)  # a copy, so that one function can have several declarations
        def call_function(*arguments: P.args, **keywords: P.kwargs) -> R:
            return function(*arguments, **keywords)

        vars(call_function).update({_OPTIONS_ATTRIBUTE: options, "__signature__": get_signature(function)})
        return inspect.markcoroutinefunction(call_function) if inspect.iscoroutinefunction(function) else call_function

    return decorate


def get_options(function: Callable[..., Any]) -> MeasureOptions:
    """Return what `measure` has declared for `function`, the function of a partial, or an object's `__call__`."""
    for candidate in (function, type(function).__call__):
        if isinstance(options := getattr(candidate, _OPTIONS_ATTRIBUTE, None), MeasureOptions):
            return options
    return get_options(function.func) if isinstance(function, partial) else MeasureOptions()


def get_signature(function: Callable[..., Any]) -> inspect.Signature | None:
    """Return None for a built-in without one. A wrapper's own signature counts, since it may supply arguments."""
    with suppress(ValueError, TypeError):
        return inspect.signature(function, follow_wrapped=False, annotation_format=Format.STRING)
    return None


def convert_result(result: object, scale: Scale) -> Measurement:
    """Return the measurement for `result`, which a measure with `scale` has returned."""
    if result is None:
        return Measurement(None, "unscored")
    try:
        if isinstance(result, str | bytes) or not isinstance(result, SupportsFloat):  # NumPy's strings have __float__
            raise TypeError
        value = float(result)
    except Exception:  # `__float__` may be the user's
        return Measurement(None, f"the measure returned {type(result).__name__}, not a number", is_error=True)
    if math.isnan(value):
        return Measurement(None, "unscored")
    if math.isinf(value):
        return Measurement(None, f"the measure returned {value}, not a finite number")
    if not scale.minimum - _TOLERANCE <= value <= scale.maximum + _TOLERANCE:
        failure = f"the measure returned {value:g}, outside its range of {scale.minimum:g} to {scale.maximum:g}"
        return Measurement(None, failure, is_error=True)
    origin = next(filter(math.isfinite, (scale.minimum, scale.maximum, 0)))
    if scale.step and abs(math.remainder(value - origin, scale.step)) > _TOLERANCE:
        failure = f"the measure returned {value:g}, between its steps of {scale.step:g} from {origin:g}"
        return Measurement(None, failure, is_error=True)
    return Measurement(float(min(max(value, scale.minimum), scale.maximum)))


COMMON_MEASURES = [
    Measure("turns", lambda trial: trial.turns, Scale(step=1)),
    Measure("fallbacks", lambda trial: trial.fallbacks, Scale(step=1, lower_is_better=True)),
]
