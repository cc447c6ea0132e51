"""The base class of actors that use a model and the story's settings."""

from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar

from fabula.agents import prompts
from fabula.agents.models.model import DEFAULT_MAX_TOKENS, DEFAULT_TEMPERATURE, Model
from fabula.agents.settings import StorySettings
from fabula.bus.runtime.actor import Actor
from fabula.bus.runtime.context import Context


class StoryActor[S](Actor[S]):
    """An actor that is constructed with its role's `model` and the story's `settings`."""

    calls_model: ClassVar[bool] = True
    template: ClassVar[str] = ""
    temperature: ClassVar[float] = DEFAULT_TEMPERATURE
    max_tokens: ClassVar[int] = DEFAULT_MAX_TOKENS

    def __init__(self, model: Model, settings: StorySettings) -> None:
        self.model, self.settings = model, settings

    def from_prose[T](self, answer: type[T], prose: str) -> T | None:
        """Convert the `prose` of an AgentChat agent that writes no JSON to an `answer`. Return None if impossible."""
        return None

    async def ask[T](
        self,
        context: Context,
        purpose: str,
        answer: type[T],
        draft: Callable[[dict[str, Any]], str] | None = None,
        **values: Any,
    ) -> T:
        """Render the macro `purpose` of `template` with `values`, call the model, and return an `answer` instance.

        `draft` converts a partial answer to text for streaming. Raise CallFailed if every attempt fails.
        """
        prompt = prompts.render_prompt(self.template, purpose, settings=self.settings, **values)
        return await self.model.ask(
            context,
            purpose,
            prompt,
            answer,
            temperature=self.temperature,
            max_tokens=self.max_tokens,
            draft=draft,
            from_prose=partial(self.from_prose, answer),
        )
