"""World state: a value for each of a domain's variables."""

import math
import re
from collections.abc import Collection, Mapping
from typing import Any

from fabula.scenarios.conversion import normalize_name
from fabula.scenarios.errors import DocumentError, prefix_errors, suggest_choices
from fabula.scenarios.life.domain import Domain, Variable
from fabula.scenarios.life.keywords import Language
from fabula.scenarios.numbers import has_ambiguous_separator

AVAILABILITY, PROMOTED = "availability", "promoted"  # implicit variables of every domain
_AMOUNT = re.compile(r"([+-]?)\s*(\d{1,12}(?:\.\d*)?)\s*(%?)")
_THOUSANDS_SEPARATOR = re.compile(r"(?<=\d),(?=\d{3}(?!\d))")
_BOOLEANS = {"true": True, "yes": True, "false": False, "no": False}


def build_default_world(domain: Domain) -> dict[str, Any]:
    defaults = {name: spec.values[0] if spec.values else spec.usual for name, spec in domain.variables.items()}
    return defaults | {AVAILABILITY: {}, PROMOTED: ""}


def apply_changes(
    domain: Domain, world: Mapping[str, Any], changes: Mapping[str, Any], field: str = ""
) -> dict[str, Any]:
    """Return an updated copy of `world`. A change may be relative (`-30%`), and a key may be `availability.OPTION`."""
    updated = dict(world)
    for key, value in changes.items():
        name, _, option = normalize_name(key).partition(".")
        with prefix_errors(f"{field}.{key}: ".lstrip(".")):
            if name == AVAILABILITY:
                updated[name] = updated[name] | _parse_availability(domain, {option: value} if option else value)
            elif name == PROMOTED:
                updated[name] = value and _parse_choice(value, domain.options, "option")
            elif name in domain.variables and not option:
                updated[name] = _parse_value(domain.variables[name], updated[name], value)
            else:
                choices = [*domain.variables, PROMOTED, f"{AVAILABILITY}.OPTION"]
                raise DocumentError(f"unknown variable; {suggest_choices(key, choices)}")
    return updated


def list_sold_out(world: Mapping[str, Any]) -> list[str]:
    return [option for option, is_available in world[AVAILABILITY].items() if not is_available]


def describe_changes(domain: Domain, old: Mapping[str, Any], new: Mapping[str, Any], language: Language) -> str:
    is_chinese, sentences = language == "zh", list[str]()
    for name, variable in domain.variables.items():
        if old[name] != new[name]:
            labels = dict(zip((name, *variable.values), variable.zh if is_chinese else (), strict=False))
            value = new[name] if variable.values else f"{new[name]:g}"
            subject, state = (labels.get(key, key.replace("_", " ")) for key in (name, value))
            sentences.append(f"{subject}变成了{state}。" if is_chinese else f"The {subject} is now {state}.")
    for label in (domain.get_label(name, language) for name in list_sold_out(new) if name not in list_sold_out(old)):
        sentences.append(f"{label}没有了。" if is_chinese else f"The {label} has sold out.")
    if new[PROMOTED] and new[PROMOTED] != old[PROMOTED]:
        label = domain.get_label(new[PROMOTED], language)
        sentences.append(f"到处都是{label}的广告。" if is_chinese else f"The {label} is being advertised everywhere.")
    return ("" if is_chinese else " ").join(sentences)


def _parse_value(variable: Variable, current: Any, value: Any) -> Any:
    if variable.values:
        return _parse_choice(value, variable.values, "value")
    if has_ambiguous_separator(text := str(value).strip()) and "." in text and isinstance(value, str):
        readings = f"{text.replace('.', '')} or {float(text):g}"
        raise DocumentError(f"{text!r} could be {readings}; write the one that you mean")
    if not (amount := _AMOUNT.fullmatch(_THOUSANDS_SEPARATOR.sub("", text))) or bool(amount[1]) != bool(amount[3]):
        raise DocumentError(f"{value!r} is neither a number such as 840 nor a change such as -30%")
    number = current * (1 + float(amount[1] + amount[2]) / 100) if amount[3] else float(amount[2])
    if not 0 < number < math.inf:
        raise DocumentError(f"{value!r} leaves nothing; give a number above 0")
    return round(number, 2)


def _parse_choice(value: Any, choices: Collection[str], kind: str) -> str:
    if (name := normalize_name(value)) not in choices:
        raise DocumentError(f"unknown {kind} {value!r}; {suggest_choices(str(value), choices)}")
    return name


def _parse_availability(domain: Domain, availability: Any) -> dict[str, bool]:
    if not isinstance(availability, Mapping):
        raise DocumentError("give true or false for each option")
    return {
        _parse_choice(option, domain.options, "option"): _BOOLEANS[_parse_choice(value, _BOOLEANS, "value")]
        for option, value in availability.items()
    }
