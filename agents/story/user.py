"""The actors of the `user` role: a simulated persona, and a placeholder for a person."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

from msgspec import Struct
from msgspec.structs import replace

from fabula.agents.messages import Aside, Brief, Intake, IntakeAnswered, Left, PersonaGiven, Reply, Said
from fabula.agents.models.schema import extend_struct, hint_item_count, hint_length
from fabula.agents.story.scene import Scene
from fabula.agents.story_actor import StoryActor
from fabula.bus.log.events import Message
from fabula.bus.runtime.context import Context
from fabula.policies.story.similarity import split_tokens
from fabula.scenarios.persona import Persona, ScriptedAction

MAX_SAID_CHARACTERS = 4_000
MIN_QUIT_TURN = 4  # before this turn, a bad story is indistinguishable from a slow start
MAX_NOTES = 3

Move = Literal["continue", "ask_for_ending", "leave"]


class MoveAnswer(Struct, kw_only=True):
    private_note: Annotated[str, hint_length(200)]
    message: Annotated[str, hint_length(300)]
    move: Move = "continue"


class IntakeAnswer(Struct):
    answers: Annotated[tuple[Annotated[str, hint_length(200)], ...], hint_item_count(0, 3)]
    keywords: Annotated[tuple[Annotated[str, hint_length(40)], ...], hint_item_count(0, 3)]


class SimulatedUserState(Struct, frozen=True):
    scene: Scene = Scene()
    persona: Persona | None = None
    notes: tuple[str, ...] = ()


class SimulatedUser(StoryActor[SimulatedUserState]):
    template = "story/user"
    request_version = 2
    temperature = 0.9
    initial = SimulatedUserState()
    hears = (Brief, PersonaGiven)
    acts_on = (Intake, Reply)
    sends = (IntakeAnswered, Said, Aside, Left)

    def remember(self, state: SimulatedUserState, message: Message) -> SimulatedUserState:
        match message:
            case PersonaGiven(persona=persona):
                return replace(state, persona=persona)
            case Aside(note=note) if note:
                return replace(state, notes=(*state.notes, note[:MAX_SAID_CHARACTERS])[-MAX_NOTES:])
        return replace(state, scene=state.scene.apply_message(message, self.settings.recent_exchanges))

    async def act(self, state: SimulatedUserState, message: Message, context: Context) -> Sequence[Message]:
        if isinstance(message, Intake):
            return [await self._answer_intake(state, message, context)]
        assert isinstance(message, Reply)
        turn = context.turn + 1
        if message.finale:
            return ()
        if turn > self.settings.turns:
            return [Left()]  # a custom Narrator may never send a finale
        for action in state.persona.script if state.persona else ():
            if action.turn == turn:
                return _build_scripted_messages(action)
        may_quit = turn >= MIN_QUIT_TURN
        answer_type = extend_struct(MoveAnswer, move=Move) if may_quit else MoveAnswer
        answer = await self.ask(context, "respond", answer_type, mind=state, may_quit=may_quit)
        text, move = answer.message[:MAX_SAID_CHARACTERS], answer.move if may_quit else "continue"
        if move == "leave":
            return [Aside(answer.private_note), Left(text)]  # `Aside` first, because the Judge acts on `Left`
        return [build_said(text, message.choices, wants_ending=move != "continue"), Aside(answer.private_note)]

    def fallback(self, state: SimulatedUserState, message: Message) -> None:
        """Return no fallback, so the episode stops: fixed text would be scored as the persona's."""

    def from_prose(self, answer: Any, prose: str) -> Any:
        if answer is IntakeAnswer:
            return IntakeAnswer((prose,), ())
        return MoveAnswer(private_note="", message=prose)

    async def _answer_intake(self, state: SimulatedUserState, intake: Intake, context: Context) -> IntakeAnswered:
        if not intake.questions:
            return IntakeAnswered()
        answer = await self.ask(context, "answer_intake", IntakeAnswer, mind=state, intake=intake)
        return IntakeAnswered(tuple(zip(intake.questions, answer.answers, strict=False)), answer.keywords[:3])


class Person(StoryActor[Scene]):
    """Never acts: `fabula play` sends the person's input under this role."""

    calls_model = False
    initial = Scene()
    hears = (Brief, IntakeAnswered, Reply, Said)

    def remember(self, state: Scene, message: Message) -> Scene:
        return state.apply_message(message, self.settings.recent_exchanges)


def build_said(text: str, choices: Sequence[str], *, wants_ending: bool = False) -> Said:
    """Return the message for the input `text`, which may select one of `choices` by its number or its text."""
    for number, choice in enumerate(choices, 1):
        if split_tokens(text) in ([str(number)], split_tokens(choice), split_tokens(f"{number} {choice}")):
            return Said(choice, number, wants_ending)
    return Said(text, None, wants_ending)


def _build_scripted_messages(action: ScriptedAction) -> Sequence[Message]:
    if action.does == "leave":
        return [Left(action.text)]
    return [Said(action.text), Aside("", "none" if action.does == "say" else action.does)]
