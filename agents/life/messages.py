"""The messages of a life episode, in order of first use. Tags are stored in logs, so they must not change."""

from typing import Any, ClassVar

from fabula.agents.messages import ArtifactMade, Imported, Left, Vital
from fabula.agents.transcript import USER, Entry
from fabula.bus.log.events import Message
from fabula.policies.life.beliefs import Belief
from fabula.policies.life.habits import Advice
from fabula.policies.life.outcomes import Signals
from fabula.policies.life.simulated_user import UserModel
from fabula.policies.life.verdicts import Verdict
from fabula.policies.life.view import Action, View
from fabula.scenarios.life.domain import Domain, Plan
from fabula.scenarios.life.issue import Counterfactual, Issue
from fabula.scenarios.life.trajectory import Trajectory


class GoalGiven(Vital, frozen=True, tag="goal_given"):
    goal: str
    domain: Domain | None = None  # if None, the Architect selects or generates one
    draft: Issue | None = None  # an incomplete issue to compile instead of the goal alone


class IssueGiven(Vital, frozen=True, tag="issue_given"):
    issue: Issue
    client: UserModel | None = None  # if None, its `luck` is sampled from the episode's seed


class TrajectoryImported(Vital, frozen=True, tag="recounted"):
    trajectory: Trajectory


class IssueCompiled(Vital, frozen=True, tag="compiled"):
    ends_episode: ClassVar[bool] = True  # sent only in an episode that just compiles an issue

    issue: Issue

    def headline(self) -> dict[str, Any]:
        return {"title": self.issue.visible_goal[:100], "ending": "compiled"}


class ViewAssigned(Vital, frozen=True, tag="briefed"):
    issue: str
    view: View

    def headline(self) -> dict[str, Any]:
        return {"title": self.view.goal[:100], "issue": self.issue}


class HiddenStateAssigned(Vital, frozen=True, tag="confided"):
    """Only the simulated user and the Oracle receive it."""

    client: UserModel
    bundle: tuple[Counterfactual, ...]


class HiddenStateInferred(Message, frozen=True, tag="supposed"):
    """In a fork, the model of the person whom a substitute user replaces."""

    client: UserModel

    def headline(self) -> dict[str, Any]:
        return {"user_stand_in": True}


class WorldChanged(Message, frozen=True, tag="world_changed"):
    variables: dict[str, Any]
    news: str = ""

    def list_entries(self, turn: int) -> tuple[Entry, ...]:
        text = self.news or ", ".join(f"{name} {value}" for name, value in self.variables.items())
        return (Entry(turn, "action", "World", f"({text})"),)


class UserReply(Message, frozen=True, tag="told"):
    """The user's message. It may answer a question on `topic`, or accept the plan."""

    opens_turn: ClassVar[bool] = True

    text: str
    topic: str = ""
    accepts: bool = False

    def list_entries(self, turn: int) -> tuple[Entry, ...]:
        return (Entry(turn, "user", USER, self.text),)


class AdviceGiven(Message, frozen=True, tag="advised"):
    """Only an intervention sends it."""

    advice: Advice


class BeliefUpdated(Vital, frozen=True, tag="believed"):
    belief: Belief


class PlanProposed(Vital, frozen=True, tag="proposed"):
    plan: Plan
    question: str | None = None  # a complete policy gives a topic, or "" for no question; if None, Pacing decides


class ActionDecided(Vital, frozen=True, tag="decided"):
    action: Action


class AgentReply(Vital, frozen=True, tag="worded"):
    fixed_fields: ClassVar[tuple[str, ...]] = ("action",)

    text: str
    action: Action

    def list_entries(self, turn: int) -> tuple[Entry, ...]:
        return (Entry(turn, "narration", "Agent", self.text),)


class PlanRated(Message, frozen=True, tag="rated"):
    rating: int  # from 1 to 5, based on the agent's view alone
    reason: str
    judge: str


class PlanAssessed(Vital, frozen=True, tag="assessed"):
    plan: Plan
    verdict: Verdict
    score: float

    def headline(self) -> dict[str, Any]:
        failures = list(dict.fromkeys(reason.failure for reason in self.verdict.reasons))
        summary = {"plan": self.plan, "passes": self.verdict.passes, "score": self.score, "failures": failures}
        return {"verdict": summary}


class OutcomeSimulated(Vital, frozen=True, tag="lived"):
    signals: Signals
    text: str

    def headline(self) -> dict[str, Any]:
        return {"outcome": self.signals.reported}

    def list_entries(self, turn: int) -> tuple[Entry, ...]:
        return (Entry(turn, "action", USER, f"(days later) {self.text}"),) if self.text else ()


class EpisodeClosed(Vital, frozen=True, tag="closed"):
    ends_episode: ClassVar[bool] = True

    def headline(self) -> dict[str, Any]:
        return {"ending": "committed"}


LIFE_MESSAGES = (
    *(value for value in list(globals().values()) if isinstance(value, type) and value.__module__ == __name__),
    ArtifactMade,
    Imported,
    Left,
)
