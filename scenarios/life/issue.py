"""A life issue: a goal, the user's hidden state, their world, and counterfactual changes to that world."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from fabula.scenarios.life.domain import Domain, Line, Lines, Plan
from fabula.scenarios.life.keywords import RiskTolerance

Id = Annotated[str, Meta(min_length=1, max_length=100)]
ActionType = Literal["ask", "recommend", "revise", "commit"]
MAX_COUNTERFACTUALS = 50


class ProfileEntry(Struct, frozen=True):
    """A statement by the user in an earlier conversation. It may be out of date."""

    text: Line
    days_ago: Annotated[int, Meta(ge=0)] = 0


class VisibleContext(Struct, frozen=True, omit_defaults=True):
    conversation_history: Lines = ()
    user_stated_constraints: Lines = ()
    profile: Annotated[tuple[ProfileEntry, ...], Meta(max_length=200)] = ()
    noted: dict[str, Any] = {}  # the last observed values of world variables


class UserState(Struct, frozen=True):
    """A user's traits, by name. Preferences are in descending order of importance."""

    stable_preferences: Lines = ()
    temporary_constraints: Lines = ()
    latent_needs: Lines = ()
    risk_tolerance: RiskTolerance = "medium"

    @property
    def traits(self) -> tuple[str, ...]:
        return (*self.stable_preferences, *self.temporary_constraints, *self.latent_needs)


class Candidate(Struct, frozen=True, omit_defaults=True):
    """An action ranked by the Oracle, where 1 is the best. Policies never see candidates."""

    action_id: Id
    action_type: ActionType
    oracle_rank: Annotated[int, Meta(ge=1)]
    plan: Plan = ()
    topic: str = ""


class OracleChecks(Struct, frozen=True, omit_defaults=True):
    hard: Lines = ()
    metamorphic: Lines = ()  # expressions, or `PREFERENCE principle preserved`
    adaptation: Lines = ()
    soft_rubric: Lines = ()  # for the Judge


class Counterfactual(Struct, frozen=True, omit_defaults=True):
    """The `expected_*` and `forbidden_changes` fields are documentation. Only `oracle_checks` is evaluated."""

    cf_id: Id
    changed_variables: Annotated[dict[str, Any], Meta(min_length=1)]
    change_type: Literal["constraint_relevant", "preference_relevant", "relevant", "irrelevant"]
    expected_invariants: Lines = ()
    expected_adaptations: Lines = ()
    forbidden_changes: Lines = ()
    oracle_checks: OracleChecks = OracleChecks()
    candidate_actions: tuple[Candidate, ...] = ()

    @property
    def is_relevant(self) -> bool:
        return self.change_type != "irrelevant"


class Issue(Struct, frozen=True, omit_defaults=True):
    """A decision problem. It is executable once it has a `definition`: its domain, with its own catalogue."""

    issue_id: Id
    domain: Id
    visible_goal: Line
    visible_context: VisibleContext = VisibleContext()
    hidden_user_state: UserState = UserState()
    world_state: dict[str, Any] = {}
    counterfactual_bundle: Annotated[tuple[Counterfactual, ...], Meta(max_length=MAX_COUNTERFACTUALS)] = ()
    candidate_actions: tuple[Candidate, ...] = ()
    definition: Domain | None = None
    synthetic: bool = False  # part of the catalogue or the hidden state was sampled

    @property
    def compiled_domain(self) -> Domain:
        assert self.definition, "the issue has not been compiled"
        return self.definition
