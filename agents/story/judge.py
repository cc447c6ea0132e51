"""Scores the finished story on the rubric. The prompt has the whole transcript and no model names."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Annotated, Literal

from msgspec import Struct
from msgspec.structs import replace

from fabula.agents.messages import (
    ArtifactMade,
    ArtifactUsed,
    Aside,
    Brief,
    Ended,
    Flaw,
    IntakeAnswered,
    Judged,
    Left,
    PersonaGiven,
    Reply,
    Said,
)
from fabula.agents.models.schema import hint_item_count, hint_length
from fabula.agents.story.scene import Scene
from fabula.agents.story_actor import StoryActor
from fabula.bus.log.events import Message
from fabula.bus.runtime.context import Context
from fabula.policies.story import rubric
from fabula.scenarios.persona import Persona

Score = Literal[1, 2, 3, 4, 5]


class FlawAnswer(Struct):
    label: rubric.FailureLabel
    turn: int
    quote: Annotated[str, hint_length(160)]


class JudgeAnswer(Struct):
    assessment: Annotated[str, hint_length(600)]  # first, so that the model reasons before it scores
    flaws: Annotated[tuple[FlawAnswer, ...], hint_item_count(0, 8)]
    relevance: Score
    coherence: Score
    empathy: Score
    surprise: Score
    engagement: Score
    complexity: Score
    character_shaping: Score
    satisfaction: Score
    perceived_quality: Score
    process_helpfulness: Score
    reuse_intent: Literal[1, 3, 5]


class JudgeState(Struct, frozen=True):
    scene: Scene = Scene()
    persona: Persona | None = None
    notes: tuple[tuple[int, str], ...] = ()


class Judge(StoryActor[JudgeState]):
    """Has no fallback scores: if it fails, the episode is unscored."""

    template = "story/judge"
    temperature = 0.0
    max_tokens = 3_000
    initial = JudgeState()
    hears = (Brief, PersonaGiven, IntakeAnswered, Reply, Said, Aside, ArtifactMade, ArtifactUsed)
    acts_on = (Ended, Left)
    sends = (Judged,)

    def remember(self, state: JudgeState, message: Message) -> JudgeState:
        match message:
            case PersonaGiven(persona=persona):
                return replace(state, persona=persona)
            case Aside(note=note) if note:
                narrations = [entry for entry in state.scene.recent if entry.kind == "narration"]
                return replace(state, notes=(*state.notes, (len(narrations) - 1, note)))
        return replace(state, scene=state.scene.apply_message(message, None))

    async def act(self, state: JudgeState, message: Message, context: Context) -> Sequence[Message]:
        if isinstance(message, Left) and message.by_person:
            return ()  # do not delay a person who leaves, or send their text to a model afterwards
        answer = await self.ask(
            context, "score", JudgeAnswer, scene=state.scene, persona=state.persona, notes=state.notes
        )
        text_by_turn: dict[int, str] = defaultdict(str)
        for entry in state.scene.recent:
            text_by_turn[entry.turn] += f"{entry.speaker}: {entry.text}\n"
        flaws = tuple(
            Flaw(flaw.label, turn, flaw.quote)
            for flaw in answer.flaws
            if (turn := rubric.find_quote_turn(flaw.quote, flaw.turn, text_by_turn)) is not None
        )
        scores = {name: getattr(answer, name) for name in rubric.DIMENSIONS}
        unverified_count = len(answer.flaws) - len(flaws)
        return [Judged(scores, answer.assessment, flaws, unverified_count, self.model.name, self.model.is_offline)]
