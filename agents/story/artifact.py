"""Generates an artifact, such as a letter, map or puzzle, as one HTML page that differs from the recent ones."""

import re
from collections.abc import Sequence
from typing import Annotated, Literal

from msgspec import Struct
from msgspec.structs import asdict

from fabula.agents.messages import ArtifactMade, Brief, IntakeAnswered, Plan, Remembered, Reply, Said, Tags, World
from fabula.agents.models.schema import hint_length, hint_markup
from fabula.agents.story.scene import Scene
from fabula.agents.story_actor import StoryActor
from fabula.bus.log.events import Message
from fabula.bus.runtime.context import CallFailed, Context
from fabula.policies.story import novelty

# Rejects a page that would render incomplete. It is not a security check: artifact_page.py blocks the network.
_EXTERNAL_RESOURCE = re.compile(r"""<(img|script|link|iframe|audio|video)\b[^<>]*\s(?:src|href)=["']?(?!data:)[\w/.]""")


class ArtifactAnswer(Struct):
    base_type: Literal["letter", "map", "puzzle", "photograph", "journal", "ticket", "instrument", "notice"]
    visual_style: Literal["handwritten", "typewritten", "blueprint", "weathered", "painted", "screen", "carved"]
    content: Literal["memory", "clue", "invitation", "warning", "record", "confession", "instructions"]
    interaction: Literal["unfold", "flip", "reveal", "arrange", "decode", "write", "explore"]
    title: Annotated[str, hint_length(60)]
    text: Annotated[str, hint_length(400)]
    html: Annotated[str, hint_markup(900)]

    def __post_init__(self) -> None:
        if "<" not in self.html:
            raise ValueError("`html` must be an HTML page")
        if match := _EXTERNAL_RESOURCE.search(self.html):
            raise ValueError(f"`html` loads a file with <{match[1]}>, and there are no files; leave that tag out")


class ArtifactState(Struct, frozen=True):
    scene: Scene = Scene()
    made: tuple[Tags, ...] = ()


class Artifact(StoryActor[ArtifactState]):
    template = "story/artifact"
    temperature = 0.9
    max_tokens = 4_000
    initial = ArtifactState()
    hears = (Brief, IntakeAnswered, World, Said, Reply, Remembered)
    acts_on = (Plan,)
    sends = (ArtifactMade,)

    def remember(self, state: ArtifactState, message: Message) -> ArtifactState:
        if isinstance(message, ArtifactMade):
            return ArtifactState(state.scene, (*state.made, message.tags)[-novelty.NOVELTY_WINDOW :])
        return ArtifactState(state.scene.apply_message(message, 1), state.made)

    async def act(self, state: ArtifactState, message: Message, context: Context) -> Sequence[Message]:
        assert isinstance(message, Plan)
        if not message.artifact:
            return ()
        first = await self._generate(state, context, "make", None)
        if first.likeness <= novelty.MAX_TAG_SIMILARITY:
            return [first]
        try:
            second = await self._generate(state, context, "make_another", first.tags)
        except CallFailed:
            return [first]  # not a fallback: it is valid model output, and the only candidate
        return [second if second.likeness < first.likeness else first]

    async def _generate(self, state: ArtifactState, context: Context, purpose: str, tried: Tags | None) -> ArtifactMade:
        answer = await self.ask(context, purpose, ArtifactAnswer, scene=state.scene, made=state.made, tried=tried)
        tags = Tags(answer.base_type, answer.visual_style, answer.content, answer.interaction)
        similarity = novelty.compute_tag_similarity(_build_tag_set(tags), list(map(_build_tag_set, state.made)))
        return ArtifactMade(answer.title, answer.text, answer.html, tags, similarity)


def _build_tag_set(tags: Tags) -> set[str]:
    return {f"{axis}:{value}" for axis, value in asdict(tags).items()}
