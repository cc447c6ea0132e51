"""A provider-independent chat request, and the interface that each provider implements."""

from collections.abc import Callable
from typing import Any, Literal, Protocol

import msgspec
from msgspec import Struct

from fabula.agents.models.choice import ReasoningEffort
from fabula.agents.models.schema import Schema
from fabula.agents.models.usage import estimate_tokens
from fabula.bus.log.events import Outcome

OnText = Callable[[str], None]
ToolChoice = Literal["auto", "required", "none"]


class ToolDefinition(Struct, frozen=True):
    name: str
    description: str
    parameters: Schema
    strict: bool = False


class ToolCall(Struct, frozen=True):
    """`arguments` is JSON text, as the model wrote it."""

    id: str
    name: str
    arguments: str

    def parse_arguments(self) -> dict[str, Any]:
        """Return `arguments` as an object, or an empty one if it is not a JSON object."""
        try:
            return msgspec.json.decode(self.arguments, type=dict[str, Any])
        except msgspec.DecodeError:
            return {}


class ProviderState(Struct, frozen=True):
    """Opaque `data` that `model` returned with its tool calls through `api`, and requires in later requests.

    Examples are Gemini's thought signatures, Anthropic's thinking blocks and OpenAI's reasoning items.
    """

    model: str
    api: str
    data: Any


class ChatMessage(Struct, frozen=True, omit_defaults=True):
    """`name` is the speaker of a user message, or the tool of a tool message."""

    role: Literal["system", "user", "assistant", "tool"]
    content: str
    name: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    tool_call_id: str = ""
    is_error: bool = False
    state: ProviderState | None = None

    def get_state(self, model: str, api: str) -> Any:
        """Return the data of `state` if the same `model` and `api` produced it, else None."""
        return self.state.data if self.state and (self.state.model, self.state.api) == (model, api) else None


class ChatRequest(Struct, frozen=True):
    """One request. A setting of None is left to the provider.

    `max_tokens` is the limit for the answer, to which a reasoning allowance is added unless `is_limit_fixed`.
    `json_mode` asks for JSON with no `schema`. `seed` is for the providers that sample in this process.
    """

    messages: tuple[ChatMessage, ...]
    schema: Schema | None = None
    temperature: float | None = None
    max_tokens: int | None = None
    is_limit_fixed: bool = False
    reasoning_effort: ReasoningEffort | None = None
    tools: tuple[ToolDefinition, ...] = ()
    tool_choice: ToolChoice = "auto"
    json_mode: bool = False
    extra_body: dict[str, Any] = {}
    seed: int = 0

    @property
    def system_text(self) -> str:
        return "\n".join(message.content for message in self.messages if message.role == "system")

    @property
    def conversation_text(self) -> str:
        return "\n\n".join(message.content for message in self.messages if message.role != "system")

    def estimate_input_tokens(self) -> int:
        calls = [call for message in self.messages for call in message.tool_calls]
        tool_text = msgspec.json.encode([*self.tools, *calls]).decode()
        return estimate_tokens(self.system_text + self.conversation_text + tool_text)


class Provider(Protocol):
    async def complete(self, request: ChatRequest, on_text: OnText | None) -> Outcome:
        """Send `request`. A failure of the model is an outcome, never an exception.

        With `on_text` the answer is streamed, and `on_text` receives all the text so far.
        """

    async def close(self) -> None: ...
