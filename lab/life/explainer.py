"""The `llm_explanation` baseline: a model reads a failed episode and names its causes."""

from collections.abc import Sequence
from typing import Annotated, Any, ClassVar

from msgspec import Struct

from fabula.agents.models.model import Prompt
from fabula.agents.models.schema import build_literal_type, extend_struct, hint_item_count, hint_length
from fabula.agents.story_actor import StoryActor
from fabula.bus.log.events import Message
from fabula.bus.runtime.context import Context
from fabula.policies.life.critic_record import CriticRecord
from fabula.policies.life.factors import FACTORS

_SYSTEM_PROMPT = (
    "You review an assistant's episode after its user's delayed feedback, and name what the bad outcome was due to. "
    "The last two factors are nobody's fault. Name only the factors that mattered."
)


class Failed(Message, frozen=True):
    account: str


class Explained(Message, frozen=True):
    ends_episode: ClassVar[bool] = True

    causes: tuple[str, ...]


class Explanation(Struct, kw_only=True):
    reason: Annotated[str, hint_length(400)]
    causes: tuple[str, ...] = ()


class Explainer(StoryActor[None]):
    acts_on = (Failed,)
    sends = (Explained,)

    async def act(self, state: None, message: Message, context: Context) -> Sequence[Message]:
        assert isinstance(message, Failed)
        causes: Any = Annotated[tuple[build_literal_type(FACTORS), ...], hint_item_count(1, 3)]  # type: ignore[misc]
        answer_type = extend_struct(Explanation, causes=causes)
        prompt = Prompt(_SYSTEM_PROMPT, f"Factors: {', '.join(FACTORS)}\n\n{message.account}")
        return [Explained((await self.model.ask(context, "explain", prompt, answer_type, temperature=0)).causes)]


def build_failure_message(record: CriticRecord) -> Failed:
    view, belief = record.view, record.belief
    lines = {
        "Earlier messages": " ".join(view.context.conversation_history),
        "The user's goal": " ".join([view.goal, *view.context.user_stated_constraints]),
        "Asked and answered": " ".join(f"({answer.topic}) {answer.text}" for answer in view.said),
        "Never asked about": ", ".join(belief.untold),
        "The assistant believed": ", ".join(belief.user.traits),
        "Of which from earlier conversations, by days ago": belief.recalled,
        "The world as it believed it": belief.world,
        "The world as it was": view.world,
        "Plan": ", ".join(record.action.plan),
        "Booked": f"{'firmly' if record.action.firm else 'flexibly'}, at a {record.uncertainty:.0%} chance of a mishap",
        "Outcome": record.signals.reported,
        "The user wrote": " ".join(record.feedback_texts),
        "Measured from the log": record.extract_features(),
    }
    return Failed("\n".join(f"{label}: {value}" for label, value in lines.items()))
