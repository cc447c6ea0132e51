"""Requests a typed answer from a model through recorded calls."""

import json
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from msgspec.structs import replace

from fabula.agents.models import answers, schema
from fabula.agents.models.chat import ChatMessage, ChatRequest
from fabula.agents.models.choice import OFFLINE, ModelChoice
from fabula.agents.models.pool import ModelClient
from fabula.bus.log.events import Outcome
from fabula.bus.log.requests import Request
from fabula.bus.runtime.context import CallFailed, Context

PromptEdits = Sequence[tuple[str, str]]
_DRAFT_INTERVAL_S = 0.04  # looks smooth, with far fewer messages than one per token
INVALID_ANSWER = "invalid answer"
DEFAULT_TEMPERATURE, DEFAULT_MAX_TOKENS = 0.8, 2_000
_MAX_TOKENS_GROWTH = 4  # a retry's limit is at most this multiple of the initial `max_tokens`


class Prompt(NamedTuple):
    """The `system` and `user` messages of a request, for `model.ask`."""

    system: str
    user: str

    def apply_edits(self, edits: PromptEdits) -> Prompt:
        """Replace `find` with `text` for each edit. If `find` is empty, append `text` to the system prompt."""
        system, user = self
        for find, text in edits:
            system, user = (
                (system.replace(find, text), user.replace(find, text)) if find else (f"{system}\n\n{text}", user)
            )
        return Prompt(system, user)


def format_schema_instruction(json_schema: schema.Schema) -> str:
    return f"Answer with one JSON object only, of this shape: {schema.format_outline(json_schema)}"


def format_retry_instruction(failure: CallFailed) -> str:
    return f"Your last answer could not be used: {failure}. Answer again, in the given shape."


class Model:
    """A role's model. Under replay it has no client, and every answer comes from the log."""

    def __init__(self, choice: ModelChoice | None, client: ModelClient | None, edits: PromptEdits = ()) -> None:
        self.choice, self.client, self.edits = choice or ModelChoice(OFFLINE), client, edits
        self.name = self.choice.id
        self.is_offline = self.name == OFFLINE

    async def ask[T](
        self,
        context: Context,
        purpose: str,
        prompt: Prompt,
        answer: type[T],
        *,
        temperature: float = DEFAULT_TEMPERATURE,
        max_tokens: int = DEFAULT_MAX_TOKENS,
        draft: Callable[[dict[str, Any]], str] | None = None,
        from_prose: Callable[[str], T | None] | None = None,
    ) -> T:
        """Return the model's answer to `prompt` as the Struct type `answer`. `purpose` labels the call in the log.

        The user's settings override `temperature` and `max_tokens`. `draft` converts a partial answer to the text to
        stream. `from_prose` converts the plain text of an AgentChat agent, which cannot be constrained to a schema.
        Raise CallFailed once the role's retries are exhausted.
        """
        schema_text = schema.encode_schema(answer)  # type: ignore[arg-type]
        json_schema = json.loads(schema_text)
        prompt = prompt.apply_edits(self.edits)
        system = f"{prompt.system}\n\n{format_schema_instruction(json_schema)}"
        temperature = temperature if self.choice.temperature is None else self.choice.temperature
        initial_limit = token_limit = self.choice.max_tokens or max_tokens

        last_draft_time = 0.0

        def on_text(output: str) -> None:
            nonlocal last_draft_time
            is_due = time.monotonic() > last_draft_time + _DRAFT_INTERVAL_S
            if draft and is_due and (draft_text := draft(answers.parse_partial_answer(output))):
                last_draft_time = time.monotonic()
                context.draft(self.client.secrets.redact_draft(draft_text) if self.client else draft_text)

        async def run_attempt(attempt: int, failure: CallFailed | None) -> T:
            nonlocal token_limit
            user = prompt.user
            if failure and failure.outcome.status == "truncated":
                # The answer itself was too long, since the provider adapter adds an allowance for reasoning.
                token_limit = self.choice.max_tokens or min(2 * token_limit, _MAX_TOKENS_GROWTH * initial_limit)
                user += "\n\nYour last answer ran out of room. Answer again, more briefly."
            elif failure and failure.outcome.status == "ok":
                user += f"\n\n{format_retry_instruction(failure)}"

            chat_request = ChatRequest(
                (ChatMessage("system", system), ChatMessage("user", user)),
                json_schema,
                temperature,
                token_limit,
                is_limit_fixed=self.choice.max_tokens is not None,
                reasoning_effort=self.choice.reasoning_effort,
            )

            async def send(key: str) -> Outcome:
                assert self.client, "replay must not send requests"
                seeded_request = replace(chat_request, seed=int(key[:12], 16))
                return await self.client.complete(seeded_request, on_text if draft else None)

            options: dict[str, Any] = {"temperature": temperature, "max_tokens": token_limit}
            if self.choice.reasoning_effort:
                options["reasoning_effort"] = self.choice.reasoning_effort
            if self.choice.alias:
                options["endpoint"] = self.choice.alias
            request = Request(self.name, {"system": system, "user": user, "schema": schema_text}, options)
            gate, scope = (self.client.acquire_slot, self.client.endpoint_id) if self.client else (None, "")
            estimate = partial(self.client.estimate_usage, chat_request) if self.client else None
            outcome = await context.call(
                purpose, request, send, attempt=attempt, gate=gate, scope=scope, estimate=estimate, reuse="tree"
            )
            require_ok(outcome)
            try:
                return answers.parse_answer(outcome.text, answer)
            except answers.InvalidAnswer as error:
                raise CallFailed(f"{INVALID_ANSWER}: {error}", outcome) from None

        return await context.run_with_retries(run_attempt)


def require_ok(outcome: Outcome) -> None:
    if outcome.status != "ok":
        raise CallFailed(f"{outcome.status}: {outcome.detail}" if outcome.detail else outcome.status, outcome)
