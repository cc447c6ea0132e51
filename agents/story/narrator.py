"""Writes the reply to the user. Its single model call is the only one between the input and the reply."""

from collections.abc import Sequence
from typing import Annotated, Any

from msgspec import Struct

from fabula.agents.messages import (
    ArtifactUsed,
    Brief,
    Change,
    ChangeKind,
    Ended,
    IntakeAnswered,
    Pace,
    Plan,
    Remembered,
    Reply,
    Said,
    Signal,
    World,
)
from fabula.agents.models.schema import REQUESTED, build_literal_type, extend_struct, hint_item_count, hint_length
from fabula.agents.story import passage
from fabula.agents.story.scene import Scene
from fabula.agents.story_actor import StoryActor
from fabula.bus.log.events import Message
from fabula.bus.runtime.context import Context

MAX_CHANGES = 3


class ChangeAnswer(Struct):
    kind: ChangeKind
    what: Annotated[str, hint_length(160)]


class ReplyAnswer(Struct, kw_only=True):
    user_signal: Signal  # first, so that the model classifies the input before it writes prose
    # Unused. Without these two fields, a small model ignores the user's input and repeats the last scene.
    user_action: Annotated[str, hint_length(160, required=False), REQUESTED] = ""
    next_event: Annotated[str, hint_length(160)]
    narration: str
    lines: tuple[passage.SpokenLine, ...]
    choices: tuple[str, ...] = ()
    changes: Annotated[tuple[ChangeAnswer, ...], hint_item_count(0, MAX_CHANGES)]


class Narrator(StoryActor[Scene]):
    template = "story/narrator"
    request_version = 3
    initial = Scene()
    hears = (Brief, IntakeAnswered, World, Reply, Remembered, Plan, Pace, ArtifactUsed)
    acts_on = (Said,)
    sends = (Reply, Ended)

    def remember(self, state: Scene, message: Message) -> Scene:
        return state.apply_message(message, self.settings.recent_exchanges)

    async def act(self, state: Scene, message: Message, context: Context) -> Sequence[Message]:
        is_closing = context.turn >= self.settings.turns or state.said.wants_ending
        # A person who resists the ending may continue. For a simulated user, the turn limit is strict.
        may_continue = is_closing and self.settings.person_plays
        answer_type = self._build_answer_type(state, is_closing=is_closing, may_continue=may_continue)
        answer = await self.ask(
            context, "reply", answer_type, passage.render_draft, scene=state, closing=is_closing, may_stay=may_continue
        )
        signal = answer.user_signal
        user_resists = signal == "danger" or (signal != "none" and not state.said.wants_ending)
        is_finale = is_closing and not (may_continue and user_resists)
        in_fiction = signal != "danger"
        reply = Reply(
            turn=context.turn,
            narration=answer.narration,
            lines=passage.convert_lines(answer.lines) if in_fiction else (),
            choices=passage.clean_choices(answer.choices) if in_fiction and not is_finale else (),
            changes=tuple(Change(change.kind, change.what) for change in answer.changes[:MAX_CHANGES] if in_fiction),
            user_signal=signal,
            finale=is_finale,
            stand_in=self.model.is_offline,
        )
        return [reply, Ended()] if is_finale else [reply]

    def fallback(self, state: Scene, message: Message) -> None:
        """Return no fallback: fixed text would be mistaken for model output, so the turn stays open."""

    def from_prose(self, answer: Any, prose: str) -> Any:
        return answer(user_signal="none", next_event="", narration=prose, lines=(), choices=(), changes=())

    def _build_answer_type(self, scene: Scene, *, is_closing: bool, may_continue: bool) -> type[ReplyAnswer]:
        assert scene.world
        fields = {"lines": passage.build_lines_type(scene.world.characters)}
        if self.settings.benchmark:
            fields["user_signal"] = build_literal_type(["none", "danger"])
        if may_continue:
            fields["choices"] = Annotated[tuple[passage.Choice, ...], hint_item_count(0, passage.MAX_CHOICES)]
        elif not is_closing:
            fields["choices"] = passage.Choices
        return extend_struct(ReplyAnswer, narration=passage.build_narration_type(scene.brief), **fields)
