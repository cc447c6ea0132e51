"""A cast with known Shapley values: one additive factor, two substitutes, two complements and one with no effect."""

from typing import ClassVar

from fabula import Actor, Message, do


class Begun(Message, frozen=True):
    noise: float


class FactorApplied(Message, frozen=True):
    name: str


class TrialStarted(Message, frozen=True):
    opens_turn: ClassVar[bool] = True

    noise: float


class Score(Message, frozen=True):
    ends_episode: ClassVar[bool] = True

    value: float


class Starter(Actor):
    acts_on, sends = (Begun,), (TrialStarted,)

    async def act(self, state, message, context):
        return [TrialStarted(message.noise)]


class Scorer(Actor):
    initial, hears, acts_on, sends = frozenset(), (FactorApplied,), (TrialStarted,), (Score,)

    def remember(self, state, message):
        return state | {message.name} if isinstance(message, FactorApplied) else state

    async def act(self, state, message, context):
        value = 0.5 * ("alone" in state) + 1.0 * bool(state & {"either", "or"}) + 0.8 * (state >= {"both", "needed"})
        return [Score(value + context.random().gauss(0, message.noise))]


ACTORS = {"starter": Starter, "scorer": Scorer}
SHAPLEY = {"alone": 0.5, "either": 0.5, "or": 0.5, "both": 0.4, "needed": 0.4, "idle": 0}
FACTORS = {name: [do.Insert("factor_applied", {"name": name}, turn=1)] for name in SHAPLEY}


def score(trial):
    return trial.last(Score).value
