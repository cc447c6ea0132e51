"""Sets the pace of the next turn, and checks that a required shift occurred."""

from collections.abc import Sequence
from typing import Annotated, Literal

from msgspec import Struct
from msgspec.structs import replace

from fabula.agents.messages import Brief, Pace, Remembered, Reply, Said, ShiftMissed
from fabula.agents.models.schema import hint_item_count, hint_length
from fabula.agents.story.scene import Scene
from fabula.agents.story_actor import StoryActor
from fabula.bus.log.events import Message
from fabula.bus.runtime.context import Context
from fabula.policies.story.pacing import Level, compute_level, detect_stagnation, is_real_shift

RECENT_REPLY_COUNT, RECENT_CHANGE_COUNT = 3, 12


class PacingState(Struct, frozen=True):
    turn: int = 0
    last_shift: int = 0
    missed: bool = False
    demand: Pace | None = None
    choices: tuple[tuple[str, ...], ...] = ()
    lines: tuple[tuple[str, ...], ...] = ()
    changes: tuple[str, ...] = ()
    summaries: tuple[str, ...] = ()


class Pacing(StoryActor[PacingState]):
    """Computes the pace from `PacingRules`, with no model."""

    calls_model = False
    initial = PacingState()
    acts_on = (Reply, Remembered)
    sends = (Pace, ShiftMissed)

    def remember(self, state: PacingState, message: Message) -> PacingState:
        match message:
            case Pace():
                return replace(state, demand=message)
            case Remembered(story=story):
                return replace(state, summaries=(*state.summaries, story.just_happened)[-2:])
            case Reply():
                return self._apply_reply(state, message)
        return state

    async def act(self, state: PacingState, message: Message, context: Context) -> Sequence[Message]:
        """Act on each `Reply`, to work without Memory, and again on `Remembered` in case it changes the pace."""
        if isinstance(message, Reply) and message.finale:
            return ()
        rules, exchange = self.settings.pacing, state.turn + 1
        summaries = state.summaries if isinstance(message, Remembered) else ()
        signs = detect_stagnation(rules, state.choices, [line for lines in state.lines for line in lines], summaries)
        level = compute_level(
            rules,
            exchange=exchange,
            last_shift=state.last_shift,
            closing_exchange=self.settings.turns,
            is_stagnant=bool(signs),
            is_urgent=state.missed,
        )
        pace = Pace(exchange, level, signs, pressing=state.missed)
        faults = [ShiftMissed(state.turn)] if state.missed and isinstance(message, Reply) else []
        return faults if pace == state.demand else [*faults, pace]

    def _apply_reply(self, state: PacingState, reply: Reply) -> PacingState:
        changes = tuple(change.what for change in reply.changes)
        has_shifted = is_real_shift(self.settings.pacing, changes, state.changes)
        is_required = state.demand is not None and state.demand.level == Level.SHIFT
        is_waived = reply.user_signal != "none" or reply.finale
        return replace(
            state,
            turn=reply.turn,
            last_shift=reply.turn if has_shifted else state.last_shift,
            missed=is_required and not has_shifted and not is_waived,
            choices=(*state.choices, reply.choices)[-RECENT_REPLY_COUNT:],
            lines=(*state.lines, tuple(line.text for line in reply.lines))[-RECENT_REPLY_COUNT:],
            changes=(state.changes + changes)[-RECENT_CHANGE_COUNT:],
        )


class PaceAnswer(Struct):
    stagnation: Annotated[tuple[Annotated[str, hint_length(140)], ...], hint_item_count(0, 2)]
    level: Literal[0, 1, 2, 3]


class ModelPacing(StoryActor[Scene]):
    """Asks a model or an agent for the pace."""

    template = "story/pacing"
    temperature = 0.3
    initial = Scene()
    hears = (Brief, Said)
    acts_on = (Reply,)
    sends = (Pace,)

    def remember(self, state: Scene, message: Message) -> Scene:
        return state.apply_message(message, self.settings.recent_exchanges)

    async def act(self, state: Scene, message: Message, context: Context) -> Sequence[Message]:
        if isinstance(message, Reply) and message.finale:
            return ()
        answer = await self.ask(context, "set_pace", PaceAnswer, scene=state)
        return [Pace(context.turn + 1, Level(answer.level), answer.stagnation[:2])]
