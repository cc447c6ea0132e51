"""A cast with known true effects: a helper sends a hint, and an agent's score is noise plus `Problem.worth`."""

import random
from typing import ClassVar

from fabula import Actor, Message
from fabula.bus.log.events import Outcome
from fabula.bus.log.requests import Request

NOISES = {  # each has a standard deviation of 1
    "normal": lambda rng: rng.gauss(0, 1),
    "skewed": lambda rng: rng.expovariate(1),
    "five_point": lambda rng: rng.choice([1, 2, 3, 4, 5]) / 2**0.5,
    "rare": lambda rng: (rng.random() < 0.1) / 0.3,
}


class Problem(Message, frozen=True):
    noise: str = "normal"
    hint: str = "the usual hint"
    worth: float = 0
    fails: float = 0


class Hint(Message, frozen=True):
    opens_turn: ClassVar[bool] = True

    problem: Problem


class Score(Message, frozen=True):
    ends_episode: ClassVar[bool] = True

    value: float


class Helper(Actor):
    acts_on, sends = (Problem,), (Hint,)

    async def act(self, state, message, context):
        return [Hint(message)]


class Agent(Actor):
    """Draws noise in a recorded call, independently for each request and sample, like a model."""

    acts_on, sends = (Hint,), (Score,)

    async def act(self, state, message, context):
        problem = message.problem

        async def send(key):
            rng = random.Random(key)
            return Outcome(
                "ok", "broken" if rng.random() < problem.fails else repr(NOISES[problem.noise](rng)), requests=1
            )

        outcome = await context.call("solve", Request("noise", options={"problem": repr(problem)}), send)
        return [Score(float(outcome.text) + problem.worth)]


ACTORS = {"helper": Helper, "agent": Agent}


def score(trial):
    return trial.last(Score).value
