"""Feedback on an episode that has ended, and the actor that decomposes it into outcome signals."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import asdict

from fabula.agents.models.model import Model
from fabula.agents.models.schema import build_literal_type, extend_struct
from fabula.agents.settings import StorySettings
from fabula.agents.story_actor import StoryActor
from fabula.bus.log.events import Message, get_type_name
from fabula.bus.log.history import History
from fabula.bus.runtime.context import Context
from fabula.policies.life.feedback_parser import extract_signals
from fabula.policies.life.outcomes import Signals, merge_signals

_KEYWORD_READER = "keywords"


class DelayedFeedback(Message, frozen=True, tag="delayed_feedback"):
    """The user's feedback. `about` lists the traits and events that the caller says it refers to."""

    text: str
    signals: Signals
    about: tuple[str, ...] = ()


class FeedbackRead(Message, frozen=True, tag="feedback_read"):
    """The signals that `reader` extracted, overridden by explicit ones. `about` adds to what keyword matching finds."""

    signals: Signals
    reader: str
    about: tuple[str, ...] = ()


def list_epilogue_messages[M: Message](history: History, message_type: type[M]) -> list[M]:
    """Return the epilogue's messages of `message_type`, in log order."""
    bodies = (event.body for event in history.epilogue if event.type == get_type_name(message_type))
    return [msgspec.convert(msgspec.to_builtins(body), message_type) for body in bodies]


def list_feedback(history: History) -> list[DelayedFeedback]:
    return list_epilogue_messages(history, DelayedFeedback)


YesNo = Literal["none", "no", "yes"]
Level = Literal["none", "low", "medium", "high"]
_SIGNAL_VALUES = {"none": None, "no": 0, "yes": 1, "low": 0.1, "medium": 0.5, "high": 0.9, "lost": -0.5, "gained": 0.5}


class Reading(Struct, kw_only=True):
    adoption: YesNo
    manual_correction: YesNo
    reengagement: YesNo
    complaint_or_undo: YesNo
    regret: Level
    goal_progress: Level
    trust_delta: Literal["none", "lost", "gained"]
    explicit_satisfaction: Annotated[int, Meta(ge=0, le=5)]
    about: tuple[str, ...] = ()


class FeedbackDecomposer(StoryActor[None]):
    """Falls back to keyword matching if the model is offline or fails."""

    template, temperature, max_tokens = "feedback", 0, 500
    acts_on = (DelayedFeedback,)
    sends = (FeedbackRead,)

    def __init__(self, model: Model, subjects: Mapping[str, str]) -> None:
        """`subjects` maps each name that the feedback may refer to onto a sentence that describes it."""
        super().__init__(model, StorySettings())
        self._subjects = subjects

    async def act(self, state: None, message: Message, context: Context) -> Sequence[Message]:
        assert isinstance(message, DelayedFeedback)
        if self.model.is_offline or not message.text:
            return self.fallback(state, message)
        answer_type = Reading
        if self._subjects:
            answer_type = extend_struct(Reading, about=tuple[build_literal_type(self._subjects), ...])  # type: ignore[misc]
        answer = asdict(await self.ask(context, "read", answer_type, text=message.text, subjects=self._subjects))
        about = tuple(dict.fromkeys((*message.about, *answer.pop("about"))))
        signals = Signals(**{name: _SIGNAL_VALUES.get(value, value or None) for name, value in answer.items()})
        return [FeedbackRead(merge_signals([signals, message.signals]), self.model.name, about)]

    def fallback(self, state: None, message: Message) -> Sequence[Message]:
        assert isinstance(message, DelayedFeedback)
        signals = merge_signals([extract_signals(message.text), message.signals])
        return [FeedbackRead(signals, _KEYWORD_READER, message.about)]
