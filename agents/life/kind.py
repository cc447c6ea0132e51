"""The EpisodeKind of life episodes. Its actors are imported lazily, because they need NumPy."""

from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from fabula.agents.kind import (
    LIFE,
    EpisodeKind,
    Resolver,
    RoleChoices,
    StartRequest,
    SubstitutionRequest,
    validate_seed,
)
from fabula.agents.life import messages as m
from fabula.agents.life.player import LifePlayer
from fabula.agents.life.settings import FIRST_RELEVANT, NO_CHANGE, TRAINED, LifeSettings
from fabula.agents.measures import Measure, Trial
from fabula.agents.models.choice import OFFLINE
from fabula.agents.models.model import Model
from fabula.agents.roles import PERSON, Role, RoleSettings, get_role_settings
from fabula.agents.scripted_user import ScriptedUser, build_script_change
from fabula.agents.settings import StorySettings
from fabula.agents.story.roles import STORY_ROLES
from fabula.agents.user_code import UserCode
from fabula.agents.validation import reraise_as_bad_input
from fabula.bus.errors import BadInput
from fabula.bus.log.changes import Change, Inject, Reconfigure
from fabula.bus.log.events import Intervened, Message, RoleSpec, Start
from fabula.bus.log.history import History
from fabula.bus.runtime.actor import Actor
from fabula.policies.life.outcomes import Weights, compute_utility
from fabula.replay.effect import Scale
from fabula.scenarios.errors import suggest_choices
lazy from fabula.agents.life import outcomes
lazy from fabula.agents.life.issues import build_goal_message, is_issue_source, resolve_habits, resolve_issue
lazy from fabula.agents.life.roles import LIFE_ROLES, RULES
lazy from fabula.agents.life.state import LifeState
lazy from fabula.agents.life.trained_policy import TrainedPolicy, find_checkpoint, load_policy
lazy from fabula.agents.life.user import build_user_reply
lazy from fabula.policies.life import compiler
lazy from fabula.policies.life.feedback_parser import infer_user_model
lazy from fabula.scenarios.life import worlds

_DEFAULT_MODEL_ROLES = ("architect", "narrator", "judge")


class LifeKind(EpisodeKind):
    name, messages, settings_type, player = LIFE, m.LIFE_MESSAGES, LifeSettings, LifePlayer()
    option_names = ("goal", "domain", "habits", "change")
    default_measure, setup_roles, scoring_roles = "utility", ("architect",), ("judge", "oracle")
    has_builtin_factors = True

    @property
    def roles(self) -> Mapping[str, Role]:
        return LIFE_ROLES

    @property
    def role_names(self) -> list[str]:
        return list(STORY_ROLES)  # the same names, without importing the actors

    def list_measures(self, weights: Weights) -> list[Measure]:
        def measure_utility(trial: Trial) -> float | None:
            return compute_utility(outcome.signals, weights) if (outcome := trial.last(m.OutcomeSimulated)) else None

        def measure_pass(trial: Trial) -> float | None:
            return assessment.verdict.passes if (assessment := trial.last(m.PlanAssessed)) else None

        return [Measure("utility", measure_utility), Measure("passes", measure_pass, Scale(1, 0, 1))]

    def list_feedback_subjects(self, history: History) -> dict[str, str]:
        return outcomes.list_feedback_subjects(history)

    def accepts(self, request: StartRequest) -> bool:
        return "goal" in request.options or is_issue_source(request.scenario)

    def build_start(self, resolver: Resolver, request: StartRequest) -> tuple[Start, list[Message]]:
        options, person_plays = request.options, request.person_plays
        goal, scenario = (request.scenario, None) if person_plays else (options.get("goal"), request.scenario)
        if options.get("domain") and goal is None:
            raise BadInput("`domain=` requires `goal=`, since an issue has its own domain")
        if goal is not None and scenario is not None:
            raise BadInput("a life episode takes an issue or `goal=`, not both")
        source: m.GoalGiven | m.IssueGiven
        changes = [FIRST_RELEVANT, NO_CHANGE]
        if scenario is None:
            source = build_goal_message(goal or "", options.get("domain"))
            domain = source.domain
        else:
            source = m.IssueGiven(issue := resolve_issue(scenario))
            domain = issue.compiled_domain
            changes += [counterfactual.cf_id for counterfactual in issue.counterfactual_bundle]
        if (change := options.get("change") or FIRST_RELEVANT) not in changes:
            raise BadInput(f"`change=`: unknown counterfactual {change!r}; {suggest_choices(change, changes)}")
        habits = resolve_habits(options.get("habits"), domain)
        use = ({"user": PERSON} if person_plays else {}) | dict(request.use)
        start = build_life_start(resolver, use, request.seed, habits=habits, change=change, person_plays=person_plays)
        if isinstance(source, m.IssueGiven) or start.roles["architect"].actor != RULES:
            return start, [source]
        with reraise_as_bad_input():  # compiled now, so that an unparsable goal is rejected before it is stored
            domain = domain or compiler.infer_domain(source.goal)
            parsed = compiler.parse_goal(source.goal, domain)
            issue = compiler.compile_goal(source.goal, domain, parsed, request.seed, add_hidden_traits=not person_plays)
        return start, [m.IssueGiven(issue)]

    def resolve_role(self, resolver: Resolver, role: str, choice: str | UserCode | None) -> RoleSpec:
        """A role is rule-based unless it has a configured model, or is one that the default model fills."""
        model = resolver.get_configured_model(role) or (role in _DEFAULT_MODEL_ROLES and resolver.default_model)
        if choice is None and model and resolver.resolve_model(role, model).id != OFFLINE:
            choice = model
        return resolver.resolve_role(self, role, choice)

    def resolve_checkpoint(self, role: str, choice: str) -> RoleSpec | None:
        if role != "planning" or not choice.startswith(f"{TRAINED}/"):
            return None
        checkpoint = find_checkpoint(choice.removeprefix(f"{TRAINED}/"))
        load_policy(checkpoint)  # rejects an incompatible checkpoint before the episode starts
        return RoleSpec(TRAINED, msgspec.to_builtins(RoleSettings(checkpoint=checkpoint)))

    def build_actor(
        self, spec: RoleSpec, model: Model, settings: StorySettings, load_history: Any
    ) -> Actor[Any] | None:
        if spec.actor != TRAINED or not (checkpoint := get_role_settings(spec).checkpoint):
            return None
        policy = TrainedPolicy(model, settings)
        policy.checkpoint = checkpoint
        return policy

    def script_user(self, user: Actor[Any], texts: Mapping[int, str]) -> Actor[Any]:
        return ScriptedUser(user, texts, m.UserReply, _build_answer)

    def translate_say(self, start: Start, text: str, turn: int) -> Change:
        return build_script_change(start, text, turn)

    def translate_world(
        self, history: History, earlier: Sequence[Intervened], values: dict[str, Any], turn: int
    ) -> Change:
        if not (view := LifeState.from_events(event for event in history.messages if event.turn < turn).view):
            raise BadInput("there is no world until the Architect has made it; give turn 1 or a later one")
        with reraise_as_bad_input():
            changed_world = worlds.apply_changes(view.domain, view.world, values)
            news = worlds.describe_changes(view.domain, view.world, changed_world, view.language)
        return Inject(msgspec.to_builtins(m.WorldChanged(values, news)))

    def substitute_user(self, resolver: Resolver, request: SubstitutionRequest) -> list[Intervened] | None:
        """The substitute is a simulated user, built from all that the person said in the episode and its feedback."""
        history, turn = request.log.history, request.turn
        if request.get_start(turn).roles["user"].actor != PERSON:
            return None
        if request.user == "recorded":
            raise BadInput("a life episode has no use for recorded words; its substitute user knows all that was said")
        if request.user == "person" or not (view := LifeState.from_events(history.messages).view):
            return []
        user = m.HiddenStateInferred(infer_user_model(view, outcomes.list_feedback_texts(history)))
        values = {"roles.user.actor": RULES, "settings.person_plays": False, "settings.change": NO_CHANGE}
        return [
            Intervened(turn, "a simulated stand-in", Reconfigure(values, ("user",))),
            Intervened(max(turn, 1), "what the person said of themselves", Inject(msgspec.to_builtins(user))),
        ]


def build_life_start(resolver: Resolver, use: RoleChoices | None, seed: int, **options: Any) -> Start:
    """Return the Start record of a life episode. `options` are fields of LifeSettings."""
    roles = LifeKind().resolve_roles(resolver, use)
    if (roles["user"].actor == PERSON) != options.get("person_plays", False):
        raise BadInput("`use=`: the user is `person` if, and only if, a person plays")
    defaults = {name: getattr(LifeSettings(), name) for name in ("habits", "standard", "change", "misjudged")}
    return Start(cast=LIFE, seed=validate_seed(seed), roles=roles, settings=msgspec.to_builtins(defaults | options))


def _build_answer(message: Message, text: str) -> Message | None:
    match message:
        case m.AgentReply(action=action) if action.kind != "commit":
            return build_user_reply(text, action)
        case m.HiddenStateAssigned():
            return m.UserReply(text)
    return None
