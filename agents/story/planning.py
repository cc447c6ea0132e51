"""Plans the next turn while the user reads the current reply."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

from msgspec import Struct

from fabula.agents.messages import ArtifactUsed, Brief, IntakeAnswered, Plan, Remembered, Reply, Said, World
from fabula.agents.models.schema import extend_struct, hint_item_count, hint_length
from fabula.agents.story.scene import Scene
from fabula.agents.story_actor import StoryActor
from fabula.bus.log.events import Message
from fabula.bus.runtime.context import Context

MAX_NOTES, MAX_CHARACTERS = 3, 500
Description = Annotated[str, hint_length(240, required=False)]
Notes = Annotated[tuple[Annotated[str, hint_length(140)], ...], hint_item_count(0, MAX_NOTES)]


class PlanAnswer(Struct, kw_only=True):
    tensions: Notes
    interests: Notes
    strategy: Annotated[str, hint_length(320)]
    pacing: Literal["steady", "linger", "quicken"]
    wants_artifact: bool = False
    artifact_description: str = ""


class PlanningState(Struct, frozen=True):
    scene: Scene = Scene()
    last_artifact_turn: int | None = None


class Planning(StoryActor[PlanningState]):
    template = "story/planning"
    temperature = 0.6
    initial = PlanningState()
    hears = (Brief, IntakeAnswered, World, Said, Remembered, ArtifactUsed)
    acts_on = (Reply,)
    sends = (Plan,)

    def remember(self, state: PlanningState, message: Message) -> PlanningState:
        scene = state.scene.apply_message(message, 2)
        requests_artifact = isinstance(message, Plan) and message.artifact
        return PlanningState(scene, scene.turn if requests_artifact else state.last_artifact_turn)

    async def act(self, state: PlanningState, message: Message, context: Context) -> Sequence[Message]:
        assert isinstance(message, Reply)
        if message.finale or message.user_signal == "danger":
            return ()
        last_turn = state.last_artifact_turn
        next_artifact_turn = 1 if last_turn is None else last_turn + self.settings.artifact_every
        may_request = context.turn >= next_artifact_turn and message.user_signal != "refusal"
        artifact_fields: dict[str, Any] = {"wants_artifact": bool, "artifact_description": Description}
        answer_type = extend_struct(PlanAnswer, **(artifact_fields if may_request else {}))
        answer = await self.ask(context, "plan", answer_type, scene=state.scene, may_request=may_request)
        tensions, interests = (
            tuple(note[:MAX_CHARACTERS] for note in notes[:MAX_NOTES]) for notes in (answer.tensions, answer.interests)
        )
        artifact = answer.artifact_description[:MAX_CHARACTERS] if may_request and answer.wants_artifact else ""
        return [Plan(tensions, interests, answer.strategy[:MAX_CHARACTERS], answer.pacing, artifact)]

    def from_prose(self, answer: Any, prose: str) -> Any:
        return PlanAnswer(tensions=(), interests=(), strategy=prose, pacing="steady")
