"""An episode whose actor is the user's AgentChat team. Each of its agents is a member."""

from collections.abc import Mapping
from typing import Any

import msgspec

from fabula.agents.kind import EpisodeKind, Resolver, StartRequest, SubstitutionRequest, validate_seed
from fabula.agents.members import PERSON_ROLE, TEAM
from fabula.agents.models.choice import OFFLINE
from fabula.agents.models.model import Model
from fabula.agents.roles import OFF, SUBSTITUTE, Role, get_model, get_role_settings
from fabula.agents.settings import StorySettings
from fabula.agents.team.messages import TEAM_MESSAGES, InputRequested, TeamTask
from fabula.agents.team.person import SubstitutePerson, TeamPlayer, list_recorded_answers
from fabula.agents.user_code import is_actor, resolve_user_code
from fabula.agents.validation import check_counts, validate_text
from fabula.bus.errors import BadInput
from fabula.bus.log.changes import Change, Reconfigure, Rewrite
from fabula.bus.log.events import BUS, Intervened, Message, RoleSpec, Start
from fabula.bus.log.history import History
from fabula.bus.runtime.actor import Actor
from fabula.scenarios.persona import MAX_TURNS
lazy from fabula.agents.team.actor import TeamActor
lazy from fabula.agents.team.conversation import dump_task

DEFAULT_TURNS = 100
MAX_TASK_CHARACTERS = 200_000
_PERSON_PATH = f"roles.{PERSON_ROLE}"


class TeamKind(EpisodeKind):
    name, messages, option_names = TEAM, TEAM_MESSAGES, ("turns", "model")
    client_roles, say_turn, runs_all_turns, member_owner = (TEAM,), 0, False, TEAM
    player = TeamPlayer()

    @property
    def roles(self) -> Mapping[str, Role]:
        return {TEAM: Role({}, optional=False), PERSON_ROLE: Role({})}

    def build_start(self, resolver: Resolver, request: StartRequest) -> tuple[Start, list[Message]]:
        task = TeamTask(request.scenario) if isinstance(request.scenario, str) else dump_task(request.scenario)
        if task is None:
            raise BadInput("`task=` must be a string, an AgentChat message, or a list of such messages")
        text = validate_text(task.text, "the task", MAX_TASK_CHARACTERS)
        name, code = resolve_user_code(request.use[TEAM])
        if is_actor(code):
            raise BadInput(f"{name} is a fabula.Actor, not an AgentChat team; give it a role with `use=`")
        spec = resolver.resolve_role(self, TEAM, request.use[TEAM])
        if model := request.options.get("model"):
            spec = resolver.resolve_role(self, TEAM, model, spec)
        check_counts(MAX_TURNS, turns=(turns := request.options.get("turns", DEFAULT_TURNS)))
        start = Start(cast=TEAM, seed=validate_seed(request.seed), roles={TEAM: spec}, settings={"turns": turns})
        return start, [task if task.messages else TeamTask(text)]

    def build_actor(
        self, spec: RoleSpec, model: Model, settings: StorySettings, load_history: Any
    ) -> Actor[Any] | None:
        return SubstitutePerson(model, get_role_settings(spec)) if spec.actor == SUBSTITUTE else None

    def build_agent_actor(self, agent: Any, settings: StorySettings, *, is_offline: bool) -> Actor[Any]:
        return TeamActor(agent, settings.turns, is_offline=is_offline)

    def check_say(self, history: History, turn: int) -> None:
        turns = [0, *(event.turn + 1 for event in history.messages if isinstance(event.body, InputRequested))]
        if turn not in turns:
            raise BadInput(f"the user speaks only in turn {', '.join(map(str, turns))}; give that turn, or use `edit`")

    def translate_say(self, start: Start, text: str, turn: int) -> Change:
        if not turn:
            return Rewrite(BUS, "task", {"text": text})
        values = {f"{_PERSON_PATH}.actor": SUBSTITUTE, f"{_PERSON_PATH}.settings.words.{{turn}}": text}
        return Reconfigure(values, (PERSON_ROLE,))

    def substitute_user(self, resolver: Resolver, request: SubstitutionRequest) -> list[Intervened] | None:
        """A person's later answers were to the parent's conversation, so a substitute or the person takes over."""
        history, start = request.log.history, request.get_start(request.turn)
        if not (answers := list_recorded_answers(event.body for event in history.messages)):
            return None
        if request.user == "person":
            values = {f"{_PERSON_PATH}.actor": OFF, f"{_PERSON_PATH}.settings": {}}
            return [Intervened(request.turn, "a person answers", Reconfigure(values, (PERSON_ROLE,)))]
        original = request.build_original()
        model = get_model(start.roles.get(PERSON_ROLE) or RoleSpec()) or get_model(start.roles[TEAM])
        name = resolver.get_configured_model("user") or ("" if model else resolver.default_model)
        model = resolver.resolve_model("user", name) if name not in ("", OFFLINE) else model
        if request.runs_to_end and not (model or original.always) and history.last_turn >= request.turn:
            raise BadInput(
                "a person answered this team, and no model is set that could stand in for them; give "
                "`user=recorded` to repeat their answers, or set FABULA_MODEL"
            )
        settings = {"original": original, "answers": answers, "model": None if original.always else model}
        changes: dict[str, Any] = {f"settings.{name}": msgspec.to_builtins(value) for name, value in settings.items()}
        changes |= {"actor": SUBSTITUTE, "supervision": msgspec.to_builtins(start.roles[TEAM].supervision)}
        change = Reconfigure({f"{_PERSON_PATH}.{path}": value for path, value in changes.items()}, (PERSON_ROLE,))
        description = "the person's recorded words" if original.always else "a stand-in once the conversation diverges"
        return [Intervened(request.turn, description, change)]
