"""The actor that replaces a person as the user in a fork."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from fabula.agents.messages import ArtifactUsed, Aside, Intake, IntakeAnswered, Left, Reply, Said
from fabula.agents.roles import OriginalEpisode
from fabula.agents.story.user import SimulatedUser, SimulatedUserState
from fabula.agents.transcript import build_entries
from fabula.bus.log.events import Event, Message, Outcome
from fabula.bus.log.history import History
from fabula.bus.log.requests import Request, compute_key
from fabula.bus.runtime.actor import Actor
from fabula.bus.runtime.context import Context

UserInputs = list[IntakeAnswered | ArtifactUsed | Aside | Said | Left]
LoadHistory = Callable[[str, int], Awaitable[History | None]]


class StoryDigests(Struct, frozen=True):
    """Digests of the story as the user saw it: before the latest reply, and including it."""

    before_reply: str = ""
    now: str = ""

    def apply_message(self, message: object) -> StoryDigests:
        if not isinstance(message, Said | Reply | Intake):
            return self
        now = compute_key(self.now, message if isinstance(message, Intake) else build_entries(message, 0))
        return StoryDigests(self.now if isinstance(message, Reply) and message.turn else now, now)


class SubstituteState(Struct, frozen=True):
    mind: SimulatedUserState = SimulatedUserState()
    trail: StoryDigests = StoryDigests()
    took_over: bool = False


class SubstituteUser(Actor[SubstituteState]):
    """Repeats the person's inputs while the story matches the one they answered, then delegates to `SimulatedUser`."""

    initial = SubstituteState()
    hears = (*SimulatedUser.hears, Said, IntakeAnswered)  # a person's inputs are not the output of an act
    acts_on = SimulatedUser.acts_on
    sends = (*SimulatedUser.sends, ArtifactUsed)
    request_version = SimulatedUser.request_version

    def __init__(self, simulated: SimulatedUser, original: OriginalEpisode, load_history: LoadHistory | None) -> None:
        self._simulated, self._original, self._load_history = simulated, original, load_history

    def remember(self, state: SubstituteState, message: Message) -> SubstituteState:
        took_over = state.took_over or (isinstance(message, Said) and message.stand_in)
        simulated_state = self._simulated.remember(state.mind, message)
        return SubstituteState(simulated_state, state.trail.apply_message(message), took_over)

    async def act(self, state: SubstituteState, message: Message, context: Context) -> Sequence[Message]:
        if getattr(message, "finale", False):
            return ()
        inputs = None if state.took_over else await self._load_inputs(state.trail, message, context)
        if inputs or (inputs is not None and not self._original.to_the_end):
            return inputs
        outputs = await self._simulated.act(state.mind, message, context)
        return [replace(output, stand_in=True) if isinstance(output, Said | Left) else output for output in outputs]

    def fallback(self, state: SubstituteState, message: Message) -> None:
        """Return no fallback, like `SimulatedUser`, so the episode stops."""

    async def _load_inputs(self, digests: StoryDigests, message: Message, context: Context) -> UserInputs | None:
        """Return the person's inputs: an empty list if they stopped here, or None if the story has diverged.

        The lookup is a recorded call, so that the fork replays without its parent.
        """
        original, turn = self._original, context.turn + isinstance(message, Reply)
        if not original.may_repeat(turn):
            return None

        async def look_up_inputs(_key: str) -> Outcome:
            history = await self._load_history(original.episode, original.length) if self._load_history else None
            events = history.messages if history else []
            digest = None if original.always else _compute_digest_before(events, turn)
            is_same_story = original.always or digest in (digests.now, digests.before_reply)
            inputs = [event.body for event in events if event.role == "user" and event.turn == turn]
            return Outcome("ok", msgspec.json.encode(inputs if is_same_story else None).decode())

        options = {"of": original.episode, "length": original.length, "story": digests.now, "always": original.always}
        outcome = await context.call(
            "recorded_words", Request("the person", options=options), look_up_inputs, reuse="tree"
        )
        return msgspec.json.decode(outcome.text, type=UserInputs | None)


def _compute_digest_before(events: Sequence[Event[Any]], turn: int) -> str:
    """Return the story's digest when the person opened `turn`, or for turn 0, when they received the intake."""
    digests = StoryDigests()
    for event in events:
        if event.turn >= max(turn, 1) or (not turn and isinstance(event.body, IntakeAnswered)):
            break
        digests = digests.apply_message(event.body)
    return digests.now
