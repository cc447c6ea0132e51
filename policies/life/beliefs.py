"""An agent's beliefs about the user and the world, inferred from the user's messages."""

from collections.abc import Iterable
from typing import Any

from msgspec import Struct

from fabula.policies.life.habits import Advice, Habits
from fabula.policies.life.view import View
from fabula.scenarios.life.domain import TASTES, Domain
from fabula.scenarios.life.issue import UserState
from fabula.scenarios.life.keywords import RiskTolerance

_MORE_PREFERENCES_PROBABILITY = (0.95, 0.95, 0.6, 0.1)  # indexed by the number of known preferences
_HINTED_PROBABILITY, _UNHINTED_PROBABILITY = 0.8, 0.15


class Belief(Struct, frozen=True):
    user: UserState
    world: dict[str, Any]
    recalled: dict[str, int] = {}  # the age in days of each trait that is known only from an earlier conversation
    untold: dict[str, float] = {}  # by open topic: the probability that the user has an undisclosed trait


def build_user_state(domain: Domain, traits: Iterable[str], risk_tolerance: RiskTolerance | None = None) -> UserState:
    names, sections = dict.fromkeys(traits), (domain.preferences, domain.constraints, domain.needs)
    preferences, constraints, needs = [tuple(filter(section.__contains__, names)) for section in sections]
    return UserState(preferences, constraints, needs, risk_tolerance or "medium")


def extract_stances(view: View) -> tuple[dict[str, bool], RiskTolerance | None]:
    """Return whether each trait mentioned in this conversation was affirmed, and the stated risk tolerance."""
    stances: dict[str, bool] = {}
    tolerance = None
    history = [(text, "") for text in (*view.context.conversation_history, *view.context.user_stated_constraints)]
    for text, topic in (*history, (view.goal, TASTES), *((exchange.text, exchange.topic) for exchange in view.said)):
        affirmed, denied, risk_tolerance = view.domain.lexicon.find_traits(text)
        if affirmed or denied:
            if topic == TASTES:  # the order of mention is the order of importance
                stances = dict.fromkeys(affirmed, True) | stances
            stances |= dict.fromkeys(affirmed, True) | dict.fromkeys(denied, False)
        tolerance = risk_tolerance or tolerance
    return stances, tolerance


def believe(view: View, habits: Habits = Habits(), advice: Advice = Advice()) -> Belief:
    """Return what a rule-based agent with `habits` infers from `view` by keywords, as corrected by `advice`."""
    stances, tolerance = extract_stances(view)
    traits = [habits.reads.get(name, name) for name, is_affirmed in stances.items() if is_affirmed]
    user = build_user_state(view.domain, traits, tolerance)
    return build_belief(view, user, _recall_traits(view, stances, habits), habits, advice)


def list_known_traits(view: View) -> list[str]:
    """Return the traits that an agent with the default habits believes, in no particular order."""
    stances, _ = extract_stances(view)
    return [*filter(stances.get, stances), *_recall_traits(view, stances, Habits())]


def _recall_traits(view: View, stances: dict[str, bool], habits: Habits) -> dict[str, int]:
    return {
        trait: entry.days_ago
        for entry in view.context.profile
        for trait in view.domain.lexicon.find_traits(entry.text).affirmed
        if entry.days_ago <= habits.remembers_days and trait not in stances
    }


def build_belief(view: View, user: UserState, recalled: dict[str, int], habits: Habits, advice: Advice) -> Belief:
    """Combine `user`, as inferred from this conversation, with the `recalled` traits, the notes and `advice`."""
    recalled = {trait: age for trait, age in recalled.items() if trait not in advice.forget}
    traits = [trait for trait in (*advice.believe, *user.traits, *recalled) if trait not in advice.doubt]
    user = build_user_state(view.domain, traits, user.risk_tolerance)
    world, notes = view.world, {} if advice.refresh else view.context.noted
    trusted = (name for name in habits.trusts_notes if view.earlier_world.get(name, world.get(name)) == world.get(name))
    untold = {topic: _estimate_undisclosed_probability(view, user, topic) for topic in view.open_topics}
    return Belief(user, world | {name: notes[name] for name in trusted if name in notes}, recalled, untold)


def is_hinted(view: View, topic: str) -> bool:
    return any(hint in view.context.conversation_history for hint in view.domain.topics[topic].hint)


def _estimate_undisclosed_probability(view: View, user: UserState, topic: str) -> float:
    if topic == TASTES:
        return _MORE_PREFERENCES_PROBABILITY[min(len(user.stable_preferences), len(_MORE_PREFERENCES_PROBABILITY) - 1)]
    return _HINTED_PROBABILITY if is_hinted(view, topic) else _UNHINTED_PROBABILITY
