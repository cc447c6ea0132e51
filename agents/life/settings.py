"""The settings of a life episode, which are stored in its Start record."""

from fabula.agents.settings import StorySettings
from fabula.policies.life.habits import Habits
from fabula.policies.life.verdicts import Standard

FIRST_RELEVANT, NO_CHANGE = "first", "none"
TRAINED = "trained"


class LifeSettings(StorySettings, frozen=True):
    habits: Habits = Habits()
    standard: Standard = Standard()
    change: str = FIRST_RELEVANT  # the counterfactual that is applied after the first recommendation
    misjudged: int = 0  # unless 0, the seed with which the user model is perturbed
    only_compiles: bool = False
