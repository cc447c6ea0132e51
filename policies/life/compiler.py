"""Compiles a natural-language goal, or an incomplete issue, into an executable and solvable issue."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from random import Random
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from fabula.policies.life.beliefs import build_user_state
from fabula.policies.life.candidates import add_candidates
from fabula.policies.life.counterfactuals import build_informative_bundle
from fabula.policies.life.oracle import Oracle
from fabula.scenarios.conversion import normalize_name
from fabula.scenarios.errors import DocumentError, suggest_choices
from fabula.scenarios.life import loading, sampling, worlds
from fabula.scenarios.life.amounts import extract_variables
from fabula.scenarios.life.domain import Domain, localize
from fabula.scenarios.life.issue import Issue, UserState, VisibleContext
from fabula.scenarios.life.keywords import RiskTolerance, compile_keywords, detect_language

MIN_BUNDLE_SIZE, DEFAULT_BUNDLE_SIZE = 4, 5
_CATALOGUE_ATTEMPTS, _USER_ATTEMPTS = 60, 5


class ParsedGoal(Struct, frozen=True):
    traits: tuple[str, ...] = ()
    risk_tolerance: RiskTolerance | None = None
    variables: dict[str, Any] = {}


def infer_domain(goal: str) -> Domain:
    """Return the built-in domain with the most keywords in `goal`."""
    domains = list(map(loading.load_domain, loading.DOMAINS))
    counts = [len(set(compile_keywords(domain.words).findall(goal.casefold()))) for domain in domains]
    if not max(counts):
        hint = "say what it is, such as a trip, or give `model=` or `domain=`"
        raise DocumentError(f"the goal has no word of {', '.join(loading.DOMAINS)}; {hint}")
    return domains[counts.index(max(counts))]


def parse_goal(goal: str, domain: Domain) -> ParsedGoal:
    mentions = domain.lexicon.find_traits(goal)
    return ParsedGoal(mentions.affirmed, mentions.risk_tolerance, extract_variables(goal, domain))


def compile_goal(goal: str, domain: Domain, parsed: ParsedGoal, seed: int, *, add_hidden_traits: bool) -> Issue:
    """With `add_hidden_traits`, sample preferences and a constraint that `goal` omits, for an agent to discover."""
    rng = Random(f"{seed} {goal}")
    for _ in range(_USER_ATTEMPTS if add_hidden_traits else 0):
        with suppress(DocumentError):  # the sampled traits may be what makes the issue unsolvable
            return complete_issue(_build_draft(goal, domain, parsed, rng, add_hidden_traits=True), domain, seed)
    return complete_issue(_build_draft(goal, domain, parsed, rng, add_hidden_traits=False), domain, seed)


def _build_draft(goal: str, domain: Domain, parsed: ParsedGoal, rng: Random, *, add_hidden_traits: bool) -> Issue:
    traits, history = list(parsed.traits), list[str]()
    mentions, language = domain.lexicon.find_traits(goal), detect_language(goal)
    if add_hidden_traits:
        sampled = sampling.sample_user(domain, rng)
        preferences = [name for name in sampled.stable_preferences if name not in (*traits, *mentions.denied)]
        traits += preferences[: max(3 - len(build_user_state(domain, traits).stable_preferences), 0)]
        constraints = [name for name in sampled.temporary_constraints if name not in mentions.denied]
        if constraints and domain.constraints.keys().isdisjoint(traits):
            traits.append(constraints[0])
            if hint := domain.topics[domain.get_topic(constraints[0])].hint:
                history.append(localize(hint, language))
    # A model may have parsed traits that no keyword matches. State them, so that the rule-based agent detects them too.
    stated = (localize(domain.traits[name].says, language) for name in parsed.traits if name not in mentions.affirmed)
    context = VisibleContext(tuple(history), tuple(stated))
    user, issue_id = build_user_state(domain, traits, parsed.risk_tolerance), f"{domain.name}_{rng.getrandbits(24):06x}"
    return Issue(issue_id, domain.name, goal, context, user, parsed.variables, synthetic=True)


def complete_issue(issue: Issue, domain: Domain, seed: int, phrase_traits: Mapping[str, str] = {}) -> Issue:
    """Supply the parts that `issue` lacks. `phrase_traits` maps phrases that no keyword matches to traits.

    A built-in catalogue is only an example, so it is scaled to the budget and resampled until the issue is valid.
    """
    rng = Random(f"{seed} {issue.issue_id}")
    issue = replace(issue, hidden_user_state=_resolve_user_state(issue.hidden_user_state, domain, phrase_traits))
    if issue.definition or not loading.is_builtin_domain(domain):
        return _fill_bundle(replace(issue, definition=domain), rng)
    defaults = worlds.build_default_world(domain)
    budget = worlds.apply_changes(domain, defaults, issue.world_state, "world_state")["budget"]
    for _ in range(_CATALOGUE_ATTEMPTS):
        catalogue = sampling.sample_catalogue(domain, rng, budget / defaults["budget"])
        draft = loading.validate_issue(replace(issue, definition=catalogue, synthetic=True))
        if not _find_defect(draft) and len((full := _fill_bundle(draft, rng)).counterfactual_bundle) >= MIN_BUNDLE_SIZE:
            return full
    return _fill_bundle(draft, rng)


def require_solvable(issue: Issue) -> None:
    if defect := _find_defect(issue):
        raise DocumentError(defect)


def list_unresolved_traits(user: UserState, domain: Domain) -> list[str]:
    return [phrase for phrase in user.traits if not _resolve_phrase(phrase, domain, {})]


def _fill_bundle(issue: Issue, rng: Random) -> Issue:
    """A counterfactual with candidates came from an earlier compilation, and is dropped if an edit invalidated it."""
    issue = loading.validate_issue(issue)
    bundle = tuple(
        change
        for change in issue.counterfactual_bundle
        if not (change.candidate_actions and _find_defect(replace(issue, counterfactual_bundle=(change,))))
    )
    require_solvable(issue := replace(issue, counterfactual_bundle=bundle))
    if len(bundle) < MIN_BUNDLE_SIZE:
        used = {name for change in bundle for name in (change.cf_id, *map(normalize_name, change.changed_variables))}
        generated = build_informative_bundle(issue, DEFAULT_BUNDLE_SIZE, rng)
        additions = [change for change in generated if not used & {change.cf_id, *change.changed_variables}]
        bundle += tuple(additions[len(bundle) - DEFAULT_BUNDLE_SIZE :])
    return add_candidates(replace(issue, counterfactual_bundle=bundle))


def _find_defect(issue: Issue) -> str:
    original = Oracle(issue)
    if not original.is_solvable:
        return f"world_state: {_explain_infeasibility(original)}"
    before = issue.compiled_domain.plans[original.best_row]
    for index, change in enumerate(issue.counterfactual_bundle):
        oracle, field = Oracle(issue, change), f"counterfactual_bundle[{index}]"
        if not oracle.is_solvable:
            return f"{field}: {_explain_infeasibility(oracle)}"
        if bool(oracle.passing[original.best_row]) == change.is_relevant:
            fact = "still passes" if change.is_relevant else "no longer passes"
            return f"{field}.change_type: it is {change.change_type}, and yet the best plan {fact}; correct one of them"
        verdict = oracle.judge_plan(oracle.select_best_revision(before), before)
        if not (verdict.passes and verdict.responds):
            return f"{field}.oracle_checks: no good plan meets them all; for the best, {verdict.reasons[0].detail}"
    return ""


def _explain_infeasibility(oracle: Oracle) -> str:
    violations = " and ".join(oracle.appraisal.list_violations(oracle.best_row))
    return f"no plan is feasible, and the nearest breaks {violations}; loosen that, or add an option"


def _resolve_phrase(phrase: str, domain: Domain, phrase_traits: Mapping[str, str]) -> Iterable[str]:
    name = phrase_traits.get(phrase) or normalize_name(phrase)
    return [name] if name in domain.traits else domain.lexicon.find_traits(phrase).affirmed


def _resolve_user_state(user: UserState, domain: Domain, phrase_traits: Mapping[str, str]) -> UserState:
    traits: list[str] = []
    for field in ("stable_preferences", "temporary_constraints", "latent_needs"):
        for phrase in getattr(user, field):
            if not (matches := _resolve_phrase(phrase, domain, phrase_traits)):
                hint = suggest_choices(phrase, domain.traits)
                raise DocumentError(f"hidden_user_state.{field}: {domain.name} has no check for {phrase!r}; {hint}")
            traits += matches
    return build_user_state(domain, traits, user.risk_tolerance)
