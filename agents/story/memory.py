"""Maintains three bounded memory layers: the user's profile, the story's state, and the user's journey."""

from collections.abc import Sequence
from typing import Annotated, Any

from msgspec import Struct
from msgspec.structs import replace

from fabula.agents.messages import (
    ArtifactUsed,
    Brief,
    Engagement,
    IntakeAnswered,
    JourneyStep,
    Profile,
    Remembered,
    Reply,
    Said,
    StoryState,
    World,
)
from fabula.agents.models.schema import extend_struct, hint_item_count, hint_length
from fabula.agents.story.scene import Scene
from fabula.agents.story_actor import StoryActor
from fabula.bus.log.events import Message
from fabula.bus.runtime.context import Context
from fabula.policies.story.boundaries import add_refusal

MAX_NOTE_CHARACTERS, MAX_SUMMARY_CHARACTERS = 240, 1_200
FIRST_FACT_COUNT, LATEST_FACT_COUNT, MAX_JOURNEY_STEPS, MAX_NOTES = 8, 16, 8, 4

Note = Annotated[str, hint_length(160)]
Notes = Annotated[tuple[Note, ...], hint_item_count(0, MAX_NOTES)]


class MemoryAnswer(Struct, kw_only=True):
    just_happened: Note
    goal: Note
    tensions: Notes
    clues: Notes
    turning_point: Annotated[str, hint_length(160, required=False)]
    new_facts: Notes
    user_needs: Note
    user_tone: Note
    engagement: Engagement
    refused: str = ""
    summary: str = ""


class ProseAnswer(MemoryAnswer, kw_only=True):
    """Notes in plain prose, which serve as the summary."""


class Memory(StoryActor[Scene]):
    template = "story/memory"
    request_version = 2
    temperature = 0.3
    initial = Scene()
    hears = (Brief, IntakeAnswered, World, Said, ArtifactUsed)
    acts_on = (Reply,)
    sends = (Remembered,)

    def remember(self, state: Scene, message: Message) -> Scene:
        return state.apply_message(message, max(self.settings.recent_exchanges, self.settings.summary_every))

    async def act(self, state: Scene, message: Message, context: Context) -> Sequence[Message]:
        assert isinstance(message, Reply)
        if message.finale:
            return ()
        previous = state.memory
        extra_fields: dict[str, Any] = {}
        if message.user_signal == "refusal":
            extra_fields["refused"] = Note
        if context.turn - previous.summary_turn >= self.settings.summary_every:
            extra_fields["summary"] = Annotated[str, hint_length(800)]
        answer_type = extend_struct(MemoryAnswer, **extra_fields)
        answer = await self.ask(context, "update", answer_type, scene=state, wanted=extra_fields)
        profile = _update_profile(state, answer.refused if "refused" in extra_fields else "")
        step = JourneyStep(context.turn, state.said.text[: MAX_NOTE_CHARACTERS // 2], answer.engagement)
        updated = replace(
            previous,
            profile=replace(profile, needs=_truncate_note(answer.user_needs), tone=_truncate_note(answer.user_tone)),
            story=_update_story_state(previous.story, answer),
            journey=(*previous.journey, step)[-MAX_JOURNEY_STEPS:] if context.turn else (),
        )
        if answer.summary and ("summary" in extra_fields or type(answer) is ProseAnswer):
            updated = replace(updated, summary=answer.summary[:MAX_SUMMARY_CHARACTERS], summary_turn=context.turn)
        return [updated]

    def fallback(self, state: Scene, message: Message) -> Sequence[Message]:
        """Keep the previous memory. A refusal must not be lost, so record the user's input verbatim."""
        if isinstance(message, Reply) and message.user_signal == "refusal":
            return [replace(state.memory, profile=_update_profile(state, f'The user said: "{state.said.text}"'))]
        return ()

    def from_prose(self, answer: Any, prose: str) -> Any:
        empty_fields: Any = dict.fromkeys(("goal", "turning_point", "user_needs", "user_tone"), "")
        empty_fields |= dict.fromkeys(("tensions", "clues", "new_facts"), ())
        return ProseAnswer(just_happened=prose, engagement="steady", refused=prose, summary=prose, **empty_fields)


def _truncate_note(note: str) -> str:
    return note[:MAX_NOTE_CHARACTERS]


def _update_profile(scene: Scene, refusal: str) -> Profile:
    previous = scene.memory.profile
    boundaries = tuple(boundary.text for boundary in scene.brief.boundaries)
    return replace(previous, boundaries=boundaries, refusals=add_refusal(previous.refusals, refusal))


def _update_story_state(previous: StoryState, answer: MemoryAnswer) -> StoryState:
    tensions, clues, new_facts = (
        tuple(dict.fromkeys(map(_truncate_note, notes[:MAX_NOTES])))
        for notes in (answer.tensions, answer.clues, answer.new_facts)
    )
    facts = tuple(dict.fromkeys(previous.facts + new_facts))
    return StoryState(
        just_happened=_truncate_note(answer.just_happened),
        goal=_truncate_note(answer.goal),
        tensions=tensions,
        clues=clues,
        turning_point=_truncate_note(answer.turning_point) or previous.turning_point,
        # Keep the first facts, which establish the world, and the latest. The summary covers the rest.
        facts=facts[:FIRST_FACT_COUNT] + facts[FIRST_FACT_COUNT:][-LATEST_FACT_COUNT:],
    )
