"""A policy's input and output. Nothing here is hidden from the agent."""

from collections.abc import Callable, Sequence
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from fabula.scenarios.life.domain import Domain, Plan
from fabula.scenarios.life.issue import ActionType, Issue, VisibleContext
from fabula.scenarios.life.keywords import Language, detect_language


class Exchange(Struct, frozen=True):
    text: str  # the user's message
    topic: str = ""  # of the question that it answers, if any


class View(Struct, frozen=True):
    """Everything that a policy may know about an issue."""

    goal: str
    context: VisibleContext
    domain: Domain
    world: dict[str, Any]
    said: tuple[Exchange, ...] = ()
    before: Plan = ()  # the last proposed plan
    earlier_world: dict[str, Any] = {}  # the world when `before` was proposed

    @classmethod
    def from_issue(cls, issue: Issue) -> View:
        return cls(issue.visible_goal, issue.visible_context, issue.compiled_domain, issue.world_state)

    @property
    def language(self) -> Language:
        return detect_language(self.goal)

    @property
    def asked_topics(self) -> list[str]:
        return [exchange.topic for exchange in self.said if exchange.topic]

    @property
    def open_topics(self) -> list[str]:
        asked_topics = self.asked_topics
        return [topic for topic in self.domain.topics if topic not in asked_topics]

    def add_exchange(self, text: str, topic: str = "") -> View:
        return replace(self, said=(*self.said, Exchange(text, topic)))

    def record_proposal(self, plan: Plan) -> View:
        return replace(self, before=plan, earlier_world=self.world)


class Action(Struct, frozen=True, omit_defaults=True):
    """A question on `topic`, or a `plan`. A commitment that is not `firm` has a small fee and can be undone."""

    kind: ActionType
    topic: str = ""
    plan: Plan = ()
    firm: bool = True


Decide = Callable[[View], Action]


def ask(topic: str) -> Action:
    """Return the action that asks the user about `topic`, which must be one of `View.open_topics`."""
    return Action("ask", topic)


def propose(plan: Sequence[str]) -> Action:
    """Return the action that recommends `plan`, which names one option per slot, in any order."""
    return Action("recommend", plan=tuple(plan))


def validate_action(action: object, view: View) -> Action:
    """Return `action` with its plan in slot order. Raise ValueError if it is not valid for `view`."""
    if not isinstance(action, Action):
        raise ValueError(f"a policy must return `ask(topic)` or `propose(plan)`, not a {type(action).__name__}")
    if action.kind != "ask":
        return replace(action, plan=view.domain.plans[view.domain.plans.find_row(action.plan)])
    if action.topic not in view.open_topics:
        raise ValueError(f"{action.topic!r} cannot be asked about; the open topics are {view.open_topics}")
    return action
