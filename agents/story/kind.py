"""A story episode, for the registry of kinds."""

from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from fabula.agents.kind import (
    STORY,
    EpisodeKind,
    Resolver,
    RoleChoices,
    StartRequest,
    SubstitutionRequest,
    validate_seed,
)
from fabula.agents.measures import Measure
from fabula.agents.messages import STORY_MESSAGES, Reply, Said, World
from fabula.agents.models.model import Model
from fabula.agents.roles import PERSON, SUBSTITUTE, Role, get_model, get_role_settings
from fabula.agents.scripted_user import ScriptedUser, build_script_change
from fabula.agents.settings import StorySettings
from fabula.agents.story.measures import STORY_MEASURES
from fabula.agents.story.personas import build_persona_inputs, resolve_persona
from fabula.agents.story.player import StoryPlayer, build_brief
from fabula.agents.story.roles import STORY_ROLES
from fabula.agents.story.substitute_user import SubstituteUser
from fabula.agents.story.user import SimulatedUser, build_said
from fabula.agents.validation import check_counts, reraise_as_bad_input
from fabula.bus.errors import BadInput
from fabula.bus.log.changes import Change, Inject, Reconfigure, Rewrite
from fabula.bus.log.dotted_paths import apply_patch
from fabula.bus.log.events import Intervened, Message, RoleSpec, Start
from fabula.bus.log.history import History
from fabula.bus.runtime.actor import Actor
from fabula.policies.life.outcomes import Weights
from fabula.scenarios.conversion import convert
from fabula.scenarios.persona import DEFAULT_PERSONA, MAX_TURNS


class StoryKind(EpisodeKind):
    name, messages, player = STORY, STORY_MESSAGES, StoryPlayer()
    option_names = ("turns", "intake", "profile", "boundaries", "keywords", "language")
    default_measure, setup_roles, scoring_roles = "story_q", ("architect",), ("judge", "oracle")
    uses_configured_actors = True

    @property
    def roles(self) -> Mapping[str, Role]:
        return STORY_ROLES

    def list_measures(self, weights: Weights) -> list[Measure]:
        return STORY_MEASURES

    def build_start(self, resolver: Resolver, request: StartRequest) -> tuple[Start, list[Message]]:
        options = dict(request.options)
        turns, intake = options.pop("turns", None), options.pop("intake", None)
        if request.person_plays:
            inputs: list[Message] = [build_brief(request.scenario, options)]
        else:
            persona = resolve_persona(request.scenario or DEFAULT_PERSONA)
            inputs = build_persona_inputs(persona)
            turns = persona.end_condition.max_user_turns if turns is None else turns
        settings = {"person_plays": request.person_plays, "turns": turns, "intake": intake}
        return build_story_start(resolver, request.use, request.seed, **settings), inputs

    def build_actor(
        self, spec: RoleSpec, model: Model, settings: StorySettings, load_history: Any
    ) -> Actor[Any] | None:
        original = get_role_settings(spec).original if spec.actor == SUBSTITUTE else None
        return SubstituteUser(SimulatedUser(model, settings), original, load_history) if original else None

    def script_user(self, user: Actor[Any], texts: Mapping[int, str]) -> Actor[Any]:
        return ScriptedUser(user, texts, Said, _build_answer)

    def translate_say(self, start: Start, text: str, turn: int) -> Change:
        return build_script_change(start, text, turn)

    def translate_world(
        self, history: History, earlier: Sequence[Intervened], values: dict[str, Any], turn: int
    ) -> Change:
        worlds = [event.body for event in history.messages if isinstance(event.body, World) and event.turn <= turn]
        if not worlds:
            raise BadInput("this episode has no world yet to change")
        for record in earlier:
            if record.turn <= turn and isinstance(record.change, Inject) and record.change.message["type"] == "world":
                worlds.append(msgspec.convert(record.change.message, World))
        world = apply_patch(worlds[-1], values)
        return Inject(msgspec.to_builtins(world)) if turn else Rewrite("architect", "world", values)

    def substitute_user(self, resolver: Resolver, request: SubstitutionRequest) -> list[Intervened] | None:
        """A person's later messages answered the parent's story, so a simulated user or the person takes over."""
        if request.user == "person":
            values = {"roles.user.actor": PERSON, "roles.user.settings": {}, "settings.person_plays": True}
            return [Intervened(request.turn, "a person plays", Reconfigure(values, ("user",)))]
        history = request.log.history
        turns = [request.turn, *history.interventions.list_recast_turns(after=request.turn)]
        first_turn = next((turn for turn in turns if request.get_start(turn).roles["user"].actor == PERSON), None)
        if first_turn is None:
            return None
        has_later_input = history.last_turn >= request.turn + request.is_mid_turn
        if not (has_later_input or request.has_say_intervention or request.runs_to_end):
            return []
        original = request.build_original()
        narrator, configured = request.get_start(first_turn).roles["narrator"], resolver.get_configured_model("user")
        model = resolver.resolve_model("user", configured) if configured else get_model(narrator)
        model = model or get_model(self.resolve_role(resolver, "user", "simulated"))
        values = {
            "roles.user.actor": SUBSTITUTE,
            "roles.user.settings.original": msgspec.to_builtins(original),
            "roles.user.settings.model": msgspec.to_builtins(model),
            "roles.user.supervision.timeout_s": narrator.supervision.timeout_s,
        }
        description = "the person's recorded words" if original.always else "a stand-in once the story diverges"
        return [Intervened(first_turn, description, Reconfigure(values, ("user",)))]


def build_story_start(
    resolver: Resolver, use: RoleChoices | None, seed: int, *, person_plays: Any, **options: Any
) -> Start:
    """Return a story's `Start` event. `options` are story settings, where None means the configured value."""
    roles = StoryKind().resolve_roles(resolver, ({"user": PERSON} if person_plays else {}) | dict(use or {}))
    if person_plays and roles["user"].actor != PERSON:
        raise BadInput("`use=`: in `play` you are the user; use `run` for any other")
    if roles["user"].actor == PERSON and not person_plays:
        raise BadInput("the user is `person`, which needs someone to type; use `fabula play`")
    check_counts(MAX_TURNS, turns=options.get("turns"))
    values = {name: value for name, value in options.items() if value is not None} | {"person_plays": person_plays}
    with reraise_as_bad_input():
        settings = convert(resolver.story_settings | values, StorySettings, "the options")
    return Start(cast=STORY, seed=validate_seed(seed), roles=roles, settings=msgspec.to_builtins(settings))


def _build_answer(message: Message, text: str) -> Message | None:
    return build_said(text, message.choices) if isinstance(message, Reply) and not message.finale else None
