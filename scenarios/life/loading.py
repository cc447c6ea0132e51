"""Loads and validates domains and issues. Errors name the invalid field."""

import math
import re
from functools import cache
from pathlib import Path

from msgspec.structs import replace

from fabula.scenarios.documents import load_document
from fabula.scenarios.errors import DocumentError, prefix_errors, suggest_choices
from fabula.scenarios.life.checks import COST_ALIAS, validate_check
from fabula.scenarios.life.domain import REGRETS, TASTES, Domain
from fabula.scenarios.life.issue import Counterfactual, Issue
from fabula.scenarios.life.keywords import detect_language
from fabula.scenarios.life.worlds import AVAILABILITY, PROMOTED, apply_changes, build_default_world

MAX_PLANS, MAX_SLOTS = 20_000, 12
TRAINING_DOMAINS, HELD_OUT_DOMAIN = ("travel", "shopping", "health"), "renovation"
DOMAINS = (*TRAINING_DOMAINS, HELD_OUT_DOMAIN)
_PRINCIPLE = re.compile(r"(.+?)\s+principle\s+preserved", re.IGNORECASE)
_SECTIONS = {"stable_preferences": "preferences", "temporary_constraints": "constraints", "latent_needs": "needs"}


def load_domain(source: str | Path) -> Domain:
    """Return the built-in domain named `source`, or the domain in that file."""
    if isinstance(source, str) and not Path(source).suffix:
        if (name := source.strip().lower()) not in DOMAINS:
            hint = f"{suggest_choices(source, DOMAINS)}, or the path of a domain's file"
            raise DocumentError(f"unknown domain {source!r}; {hint}")
        return _load_builtin_domain(name)
    domain = load_document(path := Path(source), Domain)
    with prefix_errors(f"{path}: "):
        validate_domain(domain)
    return domain


def is_builtin_domain(domain: Domain) -> bool:
    return domain.name in DOMAINS and domain == _load_builtin_domain(domain.name)


@cache
def _load_builtin_domain(name: str) -> Domain:
    return load_domain(Path(__file__).with_name("domains") / f"{name}.yaml")


def validate_domain(domain: Domain) -> None:
    required = {"attributes": ("cost", "risk", "popularity"), "variables": ("budget",), "topics": (TASTES, REGRETS)}
    for field, names in required.items():
        if missing := [name for name in names if name not in getattr(domain, field)]:
            raise DocumentError(f"{field}: {missing[0]!r} is missing; every domain needs {', '.join(names)} here")
    reserved = {COST_ALIAS, "world", "before"} & domain.attributes.keys()
    for name in reserved | ({AVAILABILITY, PROMOTED} & domain.variables.keys()):
        raise DocumentError(f"the name {name!r} is reserved; choose another")
    for name, option in domain.options.items():
        if len(option.values) != len(domain.attributes):
            raise DocumentError(f"options.{name}.values: give a number for each of {', '.join(domain.attributes)}")
    if (plan_count := math.prod(map(len, domain.slots.values()))) > MAX_PLANS or len(domain.slots) > MAX_SLOTS:
        size = f"{plan_count:,} plans in {len(domain.slots)} slots"
        raise DocumentError(f"options: they make {size}; keep to {MAX_PLANS:,} plans and {MAX_SLOTS} slots")
    for field, texts in domain.iter_localized_texts():
        if len(texts) > 1 and detect_language(texts[1]) != "zh":
            hint = "put quotes around text that has a comma"
            raise DocumentError(f"{field}: a second wording is the Chinese one; {hint}")
    for name, variable in domain.variables.items():
        if bool(variable.values) == bool(variable.usual) or (name == "budget" and variable.values):
            raise DocumentError(f"variables.{name}: give either its `values`, or the number that is `usual`")
        if invalid := [value for value in variable.values if not re.fullmatch(r"[a-z0-9_]+", value)]:
            raise DocumentError(f"variables.{name}.values: write {invalid[0]!r} in lower-case letters, digits and _")
    if len(domain.traits) < len(domain.preferences) + len(domain.constraints) + len(domain.needs):
        raise DocumentError("a preference, a constraint or a need has the name of another; rename one")
    for name in domain.traits:
        if (topic := domain.get_topic(name)) not in domain.topics:
            raise DocumentError(f"{name}.topic: unknown topic {topic!r}; {suggest_choices(topic, domain.topics)}")
    for field, text, is_condition in domain.iter_expressions():
        check = validate_check(text, domain, field, is_condition=is_condition)
        if field.endswith(".when") and check.attributes:
            raise DocumentError(f"{field}: it may name only variables of the world; put the rest in `require`")
        if field.startswith("preferences") and check.variables:
            raise DocumentError(f"{field}: a preference is stable, so it may name no variable; write a rule instead")


def load_issue(path: str | Path) -> Issue:
    """Return the issue as written. It may be incomplete: see `list_missing_parts`."""
    return load_document(Path(path), Issue)


def list_missing_parts(issue: Issue) -> list[str]:
    """Return descriptions of the parts that the compiler would have to supply."""
    domain = issue.definition
    missing = [] if domain else ["a `definition` with a catalogue of options"]
    if unknown := [trait for trait in issue.hidden_user_state.traits if not (domain and trait in domain.traits)]:
        missing.append(f"checks for the hidden traits {', '.join(map(repr, unknown))}")
    if not issue.counterfactual_bundle:
        missing.append("a bundle of counterfactuals")
    if not issue.candidate_actions or not all(action.plan or action.topic for action in issue.candidate_actions):
        missing.append("candidate actions with plans or questions, in place of any that have none")
    return missing


def validate_issue(issue: Issue) -> Issue:
    """Return `issue`, which must have a definition, with defaults for the world variables that it omits."""
    domain = issue.compiled_domain
    with prefix_errors("definition."):
        validate_domain(domain)
    world = apply_changes(domain, build_default_world(domain), issue.world_state, "world_state")
    noted = apply_changes(domain, world, issue.visible_context.noted, "visible_context.noted")
    for field, section in _SECTIONS.items():
        for name in getattr(issue.hidden_user_state, field):
            if name not in (traits := getattr(domain, section)):
                hint = suggest_choices(name, traits)
                raise DocumentError(f"hidden_user_state.{field}: unknown trait {name!r}; {hint}")
    change_ids = [change.cf_id for change in issue.counterfactual_bundle]
    for index, change in enumerate(issue.counterfactual_bundle):
        if change.cf_id in change_ids[:index]:
            raise DocumentError(f"counterfactual_bundle[{index}].cf_id: {change.cf_id!r} is given twice; rename one")
        apply_changes(domain, world, change.changed_variables, f"counterfactual_bundle[{index}].changed_variables")
        _validate_oracle_checks(change, domain, f"counterfactual_bundle[{index}].oracle_checks")
    context = replace(issue.visible_context, noted={name: noted[name] for name in world if noted[name] != world[name]})
    return replace(issue, world_state=world, visible_context=context)


def parse_principle(check: str, domain: Domain) -> str | None:
    """Return the preference that the metamorphic `check` names, or None if it is an expression."""
    if not (match := _PRINCIPLE.fullmatch(check.strip())):
        return None
    for name in (match[1], *domain.lexicon.find_traits(match[1]).affirmed):
        if name in domain.preferences:
            return name
    raise DocumentError(f"unknown preference {match[1]!r}; {suggest_choices(match[1], domain.preferences)}")


def _validate_oracle_checks(counterfactual: Counterfactual, domain: Domain, path: str) -> None:
    for kind in ("hard", "metamorphic", "adaptation"):
        for index, text in enumerate(getattr(counterfactual.oracle_checks, kind)):
            field = f"{path}.{kind}[{index}]"
            with prefix_errors(f"{field}: "):
                if kind == "metamorphic" and parse_principle(text, domain):
                    continue
            if not validate_check(text, domain, field, is_condition=True, allow_before=kind != "hard").attributes:
                raise DocumentError(f"{field}: {text!r} names no attribute of the plan, so no plan could change it")
