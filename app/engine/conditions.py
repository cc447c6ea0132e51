"""One condition of a filter: its text form, and its predicate on an episode's summary."""

import math
import operator
import re
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from typing import NamedTuple, get_args

from fabula.agents.validation import validate_name
from fabula.bus.errors import BadInput
from fabula.bus.log.events import State
from fabula.bus.log.summary import EpisodeStatus, Summary
from fabula.engine.dates import parse_period
from fabula.engine.results import get_score
from fabula.engine.tags import EXPERIMENT_TAG, TagValue
from fabula.scenarios.errors import suggest_choices
lazy from fabula.agents.registry import KINDS
lazy from fabula.engine.config import load_config

type Predicate = Callable[[Summary], bool]

TAG_PREFIX, PRESENT, ABSENT = "tag.", "", "!"
FIELDS = ("tag.KEY", "status", "model", "kind", "score", "since", "until", "experiment")
STATUSES: tuple[str, ...] = (*get_args(State), *get_args(get_args(EpisodeStatus)[1]))
BUILT_IN_KINDS = ("story", "life", "team", "program", "custom")  # so that `ls` need not import the registry
MAX_FILTER_CHARACTERS = 10_000

_COMPARISONS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_QUOTED = r""""(?:[^"\\]|\\.)*"|'[^']*'"""
_BARE_NAME, _BARE_VALUE = r"""[^\s"'=!<>]+""", r"""[^\s,"'=!<>][^\s,]*"""
_VALUE = rf"{_QUOTED}|\d{{4}}-\d\d?-\d\d? \d\d?:[^\s,]+|{_BARE_VALUE}"
# After `=` and a space, `name=` starts the next condition: the value is missing.
_CONDITION = (
    rf"(?P<negation>!?)(?P<field>{_BARE_NAME})(?P<key>{_QUOTED})?"
    rf"(?:\s*(?P<operator>==|[!<>]?=|[<>])(?:\s+(?!\s|{_BARE_NAME}[=!<>]))?(?P<values>(?:{_VALUE})(?:,(?:{_VALUE}))*))?"
    r"(?:\s+(?![\s=<>]|!=)|\Z)"
)
_NUMBER = re.compile(r"[+-]?(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d+)?", re.ASCII)


class Condition(NamedTuple):
    """`operator` is a comparison, `PRESENT` or `ABSENT`. With `=`, any of `values` matches, and with `!=`, none may."""

    field: str
    operator: str
    values: tuple[str, ...] = ()

    def __str__(self) -> str:
        key = self.field.removeprefix(TAG_PREFIX)
        field = self.field if re.fullmatch(_BARE_NAME, key) else TAG_PREFIX + _quote_text(key)
        values = (value if re.fullmatch(_BARE_VALUE, value) else _quote_text(value) for value in self.values)
        return f"{field}{self.operator}{','.join(values)}" if self.values else self.operator + field

    @property
    def names_experiment(self) -> bool:
        return self.field in ("experiment", TAG_PREFIX + EXPERIMENT_TAG) and self.operator in ("=", PRESENT)

    def build_predicate(self) -> Predicate:
        """Raise BadInput if the field, the operator or a value is invalid. A duration counts back from now."""
        field = "tag.KEY" if self.field.startswith(TAG_PREFIX) and self.field != TAG_PREFIX else self.field
        if field not in FIELDS:
            raise BadInput(f"the filter has the unknown field {field[:80]!r}; {suggest_choices(field, FIELDS)}")
        if field in ("tag.KEY", "score", "experiment"):
            return self._build_scalar_predicate()
        operators = ("=",) if field in ("since", "until") else ("=", "!=")
        if self.operator not in operators:
            raise BadInput(f"the filter {str(self)[:80]!r} needs {' or '.join(operators)} and a value after {field}")
        if field in ("since", "until"):
            start, end = parse_period(",".join(self.values), f"the filter's {field}")
            return (
                (lambda summary: summary.created >= start)
                if field == "since"
                else lambda summary: summary.created < end
            )
        is_expected = self.operator == "="
        if field == "model":
            matches_model = cache(partial(_matches_model, _add_aliased_models(self.values)))
            return lambda summary: any(map(matches_model, summary.models or ())) == is_expected
        is_built_in = set(self.values) <= set(BUILT_IN_KINDS)
        choices = STATUSES if field == "status" else BUILT_IN_KINDS if is_built_in else list(KINDS)
        names = {validate_name(value, choices, field, "the filter") for value in self.values}
        get_name = operator.attrgetter("status" if field == "status" else "cast")
        return lambda summary: (get_name(summary) in names) == is_expected

    def _build_scalar_predicate(self) -> Predicate:
        key = EXPERIMENT_TAG if self.field == "experiment" else self.field.removeprefix(TAG_PREFIX)
        is_score, numbers = self.field == "score", [parse_number(value) for value in self.values]
        get_value: Callable[[Summary], TagValue | None] = (
            get_score if is_score else lambda summary: summary.tags.get(key)
        )
        if self.operator in (PRESENT, ABSENT):
            return lambda summary: (get_value(summary) is None) == (self.operator == ABSENT)
        compare = _COMPARISONS.get(self.operator)
        if (compare and len(numbers) > 1) or ((compare or is_score) and None in numbers):
            raise BadInput(f"the filter {str(self)[:80]!r} needs one number after {self.operator}, such as 3 or 0.5")
        if compare and (bound := numbers[0]) is not None:
            return lambda summary: (number := parse_number(get_value(summary))) is not None and compare(number, bound)
        texts, lowercase_texts, is_expected = self.values, [*map(str.lower, self.values)], self.operator == "="

        def matches_summary(summary: Summary) -> bool:
            if (value := get_value(summary)) is None:
                return not (is_expected or is_score)
            if isinstance(value, bool):
                return (str(value).lower() in lowercase_texts) == is_expected
            return (value in (texts if isinstance(value, str) else numbers)) == is_expected

        return matches_summary


def parse_conditions(text: str) -> Iterator[Condition]:
    """Yield the conditions in `text`, which whitespace separates. Raise BadInput if its syntax is invalid."""
    if len(text) > MAX_FILTER_CHARACTERS:
        raise BadInput(f"the filter has {len(text):,} characters; the limit is {MAX_FILTER_CHARACTERS:,}")
    text, position = text.strip(), 0
    while position < len(text):
        if not (match := re.compile(_CONDITION, re.DOTALL).match(text, position)) or (
            match["negation"] and match["operator"]
        ):
            raise BadInput(
                f"the filter is malformed at {text[position:][:80]!r}; write conditions such as tag.version=3, "
                f"!tag.reviewed or score>=0.5 with spaces between them. The fields are {', '.join(FIELDS)}, and the "
                "operators are =, !=, <, <=, > and >="
            )
        name, dot, key = match["field"].partition(".")
        values = tuple(map(_unquote_text, re.findall(_VALUE, match["values"] or "", re.DOTALL)))
        comparison = (match["operator"] or match["negation"]).replace("==", "=")
        yield Condition(name.lower() + dot + key + _unquote_text(match["key"] or ""), comparison, values)
        position = match.end()


def parse_number(value: TagValue | None) -> int | float | None:
    """Return the finite number that `value` is or spells, or None. A boolean is not a number."""
    if not isinstance(value, str):
        return None if isinstance(value, bool) else value
    if len(value) > 100 or not _NUMBER.fullmatch(value) or not math.isfinite(number := float(value)):
        return None
    return int(value) if value.lstrip("+-").isdigit() else number


def _add_aliased_models(names: Sequence[str]) -> list[str]:
    """Return `names`, and the model of each that is an alias in the configuration."""
    aliases = {} if all("/" in name for name in names) else load_config(None).models
    return [*names, *(aliases[name.lower()].model for name in names if name.lower() in aliases)]


def _matches_model(names: Sequence[str], model: str) -> bool:
    """A name is the whole of `model`, or its part after a slash. A final `*` matches any ending.

    A team's own client logs no provider, so a name's provider is ignored for such a model.
    """
    path, suffixes = f"/{model.casefold()}", [f"/{name.casefold()}" for name in names]
    if "/" not in model:
        suffixes = [suffix if suffix.endswith("/*") else suffix[suffix.rindex("/") :] for suffix in suffixes]
    return any(suffix[:-1] in path if suffix.endswith("*") else path.endswith(suffix) for suffix in suffixes)


def _quote_text(text: str) -> str:
    return '"' + text.replace("\\", "\\\\").replace('"', '\\"') + '"'


def _unquote_text(text: str) -> str:
    if text.startswith('"'):
        return re.sub(r'\\([\\"])', r"\1", text[1:-1])
    return text[1:-1] if text.startswith("'") else text
