"""A user actor that says given texts in given turns, for the `say` intervention."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from fabula.agents.roles import PERSON
from fabula.bus.errors import BadInput
from fabula.bus.log.changes import Reconfigure
from fabula.bus.log.events import Message, Start
from fabula.bus.runtime.actor import Actor
from fabula.bus.runtime.context import Context


class ScriptedUser(Actor[Any]):
    """Wraps `user`. `build_answer(message, text)` returns an `answer_type`, or None if `message` needs no answer."""

    def __init__(
        self,
        user: Actor[Any],
        texts: Mapping[int, str],
        answer_type: type[Message],
        build_answer: Callable[[Message, str], Message | None],
    ) -> None:
        self._user, self._texts, self._build_answer = user, texts, build_answer
        self.initial, self.request_version = getattr(user, "initial", None), user.request_version
        self.hears, self.acts_on = user.hears, user.acts_on
        self.sends = tuple(dict.fromkeys((*user.sends, answer_type)))

    def remember(self, state: Any, message: Message) -> Any:
        return self._user.remember(state, message)

    async def act(self, state: Any, message: Message, context: Context) -> Sequence[Message]:
        text = self._texts.get(context.turn + 1)
        answer = self._build_answer(message, text) if text else None
        return [answer] if answer else await self._user.act(state, message, context)

    def fallback(self, state: Any, message: Message) -> Sequence[Message] | None:
        return self._user.fallback(state, message)

    async def close(self) -> None:
        await self._user.close()


def build_script_change(start: Start, text: str, turn: int) -> Reconfigure:
    """Return the change that scripts `text` for `turn`. Raise BadInput in turn 0, or if a person plays."""
    if not turn:
        raise BadInput("the user speaks from turn 1 on; give another turn, or use `edit`")
    if start.roles["user"].actor == PERSON:
        raise BadInput("a person is playing, and will type their own words")
    return Reconfigure({"roles.user.settings.words.{turn}": text})
