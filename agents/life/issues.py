"""Resolves the issues, goals and habits that callers pass by name, by path or as objects."""

import re
from pathlib import Path

import msgspec
from msgspec import Struct

from fabula.agents.life.messages import GoalGiven
from fabula.agents.validation import reraise_as_bad_input, validate_text
from fabula.bus.display import ShortRepr
from fabula.bus.errors import BadInput
from fabula.policies.life.habits import Habits
from fabula.scenarios import documents
from fabula.scenarios.conversion import convert, normalize_name
from fabula.scenarios.errors import prefix_errors, suggest_choices
from fabula.scenarios.life.domain import Domain
from fabula.scenarios.life.issue import Issue
lazy from fabula.policies.life import issue_generator
lazy from fabula.policies.life.compiler import require_solvable
lazy from fabula.scenarios.life import loading

MAX_GOAL_CHARACTERS = 2_000
_BENCHMARK_ID = re.compile(r"(travel|shopping|health|renovation)[_-](\d{1,4})", re.IGNORECASE)
_HABIT_SECTIONS = {"ask_above": "topics", "reads": "preferences", "trusts_notes": "variables", "leans": "attributes"}


class Compilation(ShortRepr, Struct, frozen=True):
    issue: Issue
    supplied: list[str]  # the parts that the file lacked
    model_calls: int
    stand_in: bool  # the goal was parsed by keywords, not by a model


IssueSource = str | Path | Issue | Compilation


def build_goal_message(goal: str, domain: str | Path | None, draft: Issue | None = None) -> GoalGiven:
    goal, definition = validate_text(goal, "the goal", MAX_GOAL_CHARACTERS), draft.definition if draft else None
    if definition and domain:
        raise BadInput("`domain=`: the issue has a `definition` of its own; leave one of them out")
    source = domain or (draft.domain if draft and draft.domain.lower() in loading.DOMAINS else None)
    with reraise_as_bad_input():
        return GoalGiven(goal, definition or (loading.load_domain(source) if source else None), draft)


def is_issue_source(scenario: object) -> bool:
    """Return whether `scenario` is an issue rather than a persona."""
    if not isinstance(scenario, str | Path):
        return isinstance(scenario, Issue | Compilation)
    if not Path(scenario).suffix:
        return bool(_BENCHMARK_ID.fullmatch(str(scenario).strip()))
    with reraise_as_bad_input():
        content = documents.read_document(Path(scenario))
    return isinstance(content, dict) and not {"issue_id", "visible_goal"}.isdisjoint(map(normalize_name, content))


def resolve_issue(source: IssueSource) -> Issue:
    """Return the LifeIssueBench issue with the id `source`, or the validated issue in that file or object."""
    with reraise_as_bad_input():
        if isinstance(source, str) and (match := _BENCHMARK_ID.fullmatch(source.strip())):
            return issue_generator.generate_builtin_issue(match[1].lower(), int(match[2]), 0)
        if isinstance(source, Issue | Compilation):
            label = "the issue"
            issue = convert(msgspec.to_builtins(getattr(source, "issue", source)), Issue, label)
        else:
            issue, label = loading.load_issue(source), str(source)
        if not issue.definition:
            missing = "; ".join(loading.list_missing_parts(issue))
            raise BadInput(f"{label} lacks {missing}. `fabula life compile` supplies them")
        with prefix_errors(f"{label}: "):
            issue = loading.validate_issue(issue)
        with prefix_errors(f"{label} (after an edit, `fabula life compile` finds new counterfactuals): "):
            require_solvable(issue)
    return issue


def resolve_habits(source: str | Path | Habits | None, domain: Domain | None = None) -> Habits:
    """One file may serve several domains, so a name is valid if `domain` or any built-in domain has it."""
    if source is None:
        return Habits()
    with reraise_as_bad_input():
        label = "the habits" if isinstance(source, Habits) else str(source)
        data = msgspec.to_builtins(source) if isinstance(source, Habits) else documents.read_document(Path(source))
        habits = convert(data, Habits, label)
    domains = [*map(loading.load_domain, loading.DOMAINS), *filter(None, [domain])]
    for field, section in _HABIT_SECTIONS.items():
        valid_names = dict.fromkeys(name for candidate in domains for name in getattr(candidate, section))
        for name in (*getattr(habits, field), *(habits.reads.values() if field == "reads" else ())):
            if name not in valid_names:
                raise BadInput(f"{label}: {field}: unknown name {name!r}; {suggest_choices(name, valid_names)}")
    return habits
