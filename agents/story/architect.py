"""Builds the world in stages. Each stage is a message, so a failed build resumes at the stage that failed."""

import asyncio
from collections.abc import Sequence
from typing import Annotated, Literal

from msgspec import Meta, Struct
from msgspec.structs import asdict, replace

from fabula.agents.messages import (
    Brief,
    Character,
    Characters,
    Foundation,
    Intake,
    IntakeAnswered,
    Outline,
    Reply,
    Review,
    Setting,
    StoryAct,
    World,
)
from fabula.agents.models.schema import REQUESTED, extend_struct, hint_item_count, hint_length
from fabula.agents.story import passage
from fabula.agents.story.scene import Scene
from fabula.agents.story_actor import StoryActor
from fabula.bus.log.events import Message
from fabula.bus.runtime.context import Context

Name = Annotated[str, hint_length(40)]
Phrase = Annotated[str, hint_length(120)]
Sentence = Annotated[str, hint_length(240)]
Score = Annotated[int, Meta(ge=1, le=10)]
_STAGE_FIELDS: dict[type, str] = {  # the field of `ArchitectState` that stores each message
    Foundation: "foundation",
    Setting: "setting",
    Characters: "characters",
    Outline: "outline",
    Review: "review",
}


class QuestionsAnswer(Struct):
    questions: Annotated[tuple[Phrase, ...], hint_item_count(1, 3)]


class KeywordsAnswer(Struct):
    keywords: Annotated[tuple[Name, ...], hint_item_count(3, 6)]


class FoundationAnswer(Struct):
    title: Annotated[str, hint_length(60)]
    premise: Annotated[str, hint_length(400)]
    theme: Phrase
    objective: Sentence


class SettingAnswer(Struct):
    place: Sentence
    period: Phrase
    atmosphere: Sentence
    elements: Annotated[tuple[Phrase, ...], hint_item_count(3, 5)]


class CharacterAnswer(Struct):
    name: Name
    role: Phrase
    personality: Phrase
    motive: Phrase
    voice: Phrase


class CharactersAnswer(Struct):
    protagonist: CharacterAnswer
    others: Annotated[tuple[CharacterAnswer, ...], hint_item_count(2, 4)]

    def __post_init__(self) -> None:
        names = [character.name.casefold() for character in (self.protagonist, *self.others)]
        if len(set(names)) < len(names):
            raise ValueError("Two characters have the same name")


class ActAnswer(Struct):
    purpose: Phrase
    beat: Sentence
    climax: Sentence


class ActsAnswer(Struct):
    acts: Annotated[tuple[ActAnswer, ...], hint_item_count(3, 5)]


class RevisedActsAnswer(Struct):
    revision: Sentence  # unused; a small model that first states a change is less likely to copy the old acts
    acts: Annotated[tuple[ActAnswer, ...], hint_item_count(3, 5)]


class ReviewAnswer(Struct):
    advice: Annotated[str, hint_length(400)]
    novelty: Score
    engagement: Score
    imagery: Score
    emotion: Score
    character: Score
    structure: Score


class OpeningAnswer(Struct, kw_only=True):
    user_signal: Literal["none", "danger"]
    # Unused. Without this field, a small model describes the setting and narrates no event.
    event: Annotated[str, hint_length(160, required=False), REQUESTED] = ""
    narration: str
    lines: tuple[passage.SpokenLine, ...]
    choices: passage.Choices
    secrets: Annotated[tuple[Sentence, ...], hint_item_count(1, 3)]


class ArchitectState(Struct, frozen=True):
    scene: Scene = Scene()
    foundation: Foundation | None = None
    setting: Setting | None = None
    characters: Characters | None = None
    outline: Outline | None = None
    review: Review | None = None


class Architect(StoryActor[ArchitectState]):
    template = "story/architect"
    request_version = 2
    temperature = 0.9
    initial = ArchitectState()
    acts_on = (Brief, IntakeAnswered, Foundation, Setting, Characters, Outline, Review)
    sends = (Intake, Foundation, Setting, Characters, Outline, Review, World, Reply)

    def remember(self, state: ArchitectState, message: Message) -> ArchitectState:
        if field_name := _STAGE_FIELDS.get(type(message)):
            return replace(state, **{field_name: message})
        return replace(state, scene=state.scene.apply_message(message, 0))

    async def act(self, state: ArchitectState, message: Message, context: Context) -> Sequence[Message]:
        async def ask[T](purpose: str, answer: type[T]) -> T:
            return await self.ask(context, purpose, answer, **asdict(state))

        match message:
            case Brief() if self.settings.intake:
                questions_task = asyncio.ensure_future(ask("questions", QuestionsAnswer))
                keywords_task = asyncio.ensure_future(ask("keywords", KeywordsAnswer))
                await asyncio.gather(questions_task, keywords_task, return_exceptions=True)
                return [Intake(questions_task.result().questions[:3], keywords_task.result().keywords[:6])]
            case Brief() | IntakeAnswered():
                return [Foundation(**asdict(await ask("lay_foundation", FoundationAnswer)))]
            case Foundation():
                setting = await ask("choose_setting", SettingAnswer)
                return [Setting(setting.place, setting.period, setting.atmosphere, setting.elements[:5])]
            case Setting():
                characters = await ask("create_characters", CharactersAnswer)
                others = tuple(Character(**asdict(character)) for character in characters.others[:4])
                return [Characters(Character(**asdict(characters.protagonist)), others)]
            case Characters():
                return [_build_outline(await ask("outline_acts", ActsAnswer), final=False)]
            case Outline(final=False):
                scores = asdict(await ask("review_acts", ReviewAnswer))
                return [Review(advice=scores.pop("advice"), scores=scores)]
            case Review():
                return [_build_outline(await ask("refine_acts", RevisedActsAnswer), final=True)]
        return await self._write_opening(state, context)

    def fallback(self, state: ArchitectState, message: Message) -> Sequence[Message] | None:
        """Skip a failed intake or review. The other stages are required, and have no fallback."""
        match message:
            case Brief() if self.settings.intake:
                return [Intake((), ())]
            case Outline(final=False) | Review() if state.outline:
                return [replace(state.outline, final=True)]
        return None

    async def _write_opening(self, state: ArchitectState, context: Context) -> Sequence[Message]:
        assert state.foundation and state.setting and state.characters and state.outline
        narration_type = passage.build_narration_type(state.scene.brief)
        lines_type = passage.build_lines_type(state.characters)
        answer_type = extend_struct(OpeningAnswer, narration=narration_type, lines=lines_type)
        opening = await self.ask(context, "open_story", answer_type, passage.render_draft, **asdict(state))
        lines, choices = passage.convert_lines(opening.lines), passage.clean_choices(opening.choices)
        if (signal := opening.user_signal) == "danger":
            lines, choices = (), ()
        world = World(state.foundation, state.setting, state.characters, state.outline.acts, opening.secrets[:3])
        return [world, Reply(0, opening.narration, lines, choices, user_signal=signal, stand_in=self.model.is_offline)]


def _build_outline(answer: ActsAnswer | RevisedActsAnswer, *, final: bool) -> Outline:
    return Outline(tuple(StoryAct(**asdict(act)) for act in answer.acts[:5]), final)
