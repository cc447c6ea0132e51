"""Simulates the rule-based cast without the bus, for the many runs that need no log."""

from functools import partial
from random import Random
from typing import Any, NamedTuple

from msgspec.structs import replace

from fabula.policies.life import agent
from fabula.policies.life.habits import Advice, Habits
from fabula.policies.life.oracle import Oracle
from fabula.policies.life.outcome_simulation import Experience, simulate_experience
from fabula.policies.life.simulated_user import UserModel, run_dialogue
from fabula.policies.life.view import Action, View
from fabula.scenarios.life.domain import Domain
from fabula.scenarios.life.issue import Issue
from fabula.scenarios.life.sampling import sample_issue

PASSING_SATISFACTION = 0.7
_STALE_NOTE_PROBABILITY = 0.7
_MAX_MISHAP_THRESHOLD = 0.6


class Scenario(NamedTuple):
    issue: Issue
    client: UserModel


class SimulationResult(NamedTuple):
    view: View
    action: Action
    experience: Experience


def simulate_scenario(scenario: Scenario, habits: Habits, advice: Advice = Advice()) -> SimulationResult:
    issue, user_model = scenario
    view, action = run_dialogue(View.from_issue(issue), partial(agent.decide, habits=habits, advice=advice), user_model)
    return SimulationResult(view, action, simulate_experience(view, action, user_model))


def sample_scenario(domain: Domain, name: str, rng: Random) -> Scenario | None:
    """Return a scenario in which the agent's notes of the world may be stale, or None if no plan is feasible."""
    issue = sample_issue(domain, name, rng)
    if rng.random() < _STALE_NOTE_PROBABILITY:
        issue = _add_stale_note(issue, rng)
    user_model = UserModel(issue.hidden_user_state, round(rng.uniform(0, _MAX_MISHAP_THRESHOLD), 3))
    return Scenario(issue, user_model) if Oracle(issue).is_solvable else None


def _add_stale_note(issue: Issue, rng: Random) -> Issue:
    name, world = rng.choice(list(issue.compiled_domain.variables)), dict(issue.world_state)
    stale_value: Any
    if values := issue.compiled_domain.variables[name].values:
        stale_value, world[name] = values[0], rng.choice(values)
    else:
        stale_value = round(world[name] * rng.uniform(1.1, 1.7))
    notes = {name: stale_value} if stale_value != world[name] else {}
    return replace(issue, world_state=world, visible_context=replace(issue.visible_context, noted=notes))
