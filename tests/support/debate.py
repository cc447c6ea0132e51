"""A custom cast whose two debaters are instances of one class."""

from shutil import which  # noqa: F401 (an imported function, which `allow` must not cover)
from typing import ClassVar

from fabula import Actor, Message


class DebateOpened(Message, frozen=True):
    topic: str
    limit: int = 1


class Claim(Message, frozen=True):
    opens_turn: ClassVar[bool] = True

    text: str


class Rebuttal(Message, frozen=True):
    text: str
    weights: dict[int, float]


class Ruling(Message, frozen=True):
    ends_episode: ClassVar[bool] = True


class Debater(Actor):
    acts_on, sends = (DebateOpened,), (Claim,)

    def __init__(self, prefix, *, is_opponent=False):
        self.prefix = prefix
        if is_opponent:
            self.acts_on, self.sends = (Claim,), (Rebuttal,)

    async def act(self, state, message, context):
        if isinstance(message, Claim):
            return [Rebuttal(f"{self.prefix} {message.text}", {1: 2})]
        return [Claim(f"{self.prefix} {message.topic}")]


class Chair(Actor):
    acts_on, sends = (Rebuttal,), (Ruling,)

    async def act(self, state, message, context):
        return [Ruling()]


CAST = {"pro": Debater("For"), "con": Debater("Not", is_opponent=True), "chair": Chair}
OPENING = DebateOpened("tea")
