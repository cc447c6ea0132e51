"""Runs an agent or team as a role's model, with the role's prompt as its task."""

import json
import re
from collections.abc import Callable
from typing import Any

from fabula.agents.models import answers, schema
from fabula.agents.models.model import (
    INVALID_ANSWER,
    Model,
    Prompt,
    format_retry_instruction,
    format_schema_instruction,
)
from fabula.agents.team.calls import LiveCalls
from fabula.agents.team.conversation import release_messages
from fabula.agents.team.instrumentation import Instrumenter
from fabula.agents.team.messages import TeamTask
from fabula.agents.team.run import TeamRun
from fabula.bus.log.events import Outcome
from fabula.bus.runtime.context import CallFailed, Context

MAX_MESSAGES = 200
_TERMINATION_KEYWORD = re.compile(r"\b(TERMINATE|APPROVED?)\W*$")


class AgentModel(Model):
    """Each request goes to a fresh copy of the agent, since the prompt contains all of the role's state."""

    def __init__(self, name: str, instrumenter: Instrumenter, *, is_offline: bool) -> None:
        super().__init__(None, None, instrumenter.team.model.edits)
        self.name, self.is_offline, self._instrumenter = name, is_offline, instrumenter

    async def ask[T](
        self,
        context: Context,
        purpose: str,
        prompt: Prompt,
        answer: type[T],
        *,
        from_prose: Callable[[str], T | None] | None = None,
        **_model_options: Any,
    ) -> T:
        json_schema = json.loads(schema.encode_schema(answer))  # type: ignore[arg-type]
        # Edits that append text are applied to the agents' own system prompts instead.
        edited = prompt.apply_edits([edit for edit in self.edits if edit[0]])
        task = "\n\n".join([edited.system, edited.user, format_schema_instruction(json_schema)])

        async def run_attempt(_attempt: int, previous_failure: CallFailed | None) -> T:
            attempt_task = f"{task}\n\n{format_retry_instruction(previous_failure)}" if previous_failure else task
            try:
                texts = await self._run_team(context, attempt_task, json_schema)
            except CallFailed as failure:  # the failed call was already retried
                raise CallFailed(str(failure), Outcome("rejected")) from None
            return _extract_answer(texts, answer, from_prose)

        return await context.run_with_retries(run_attempt)

    async def _run_team(self, context: Context, task: str, json_schema: schema.Schema) -> list[str]:
        run, texts = await TeamRun.start(self._instrumenter, TeamTask(task), context, json_schema), list[str]()
        calls = LiveCalls(run, context, names_members=False)
        try:
            while isinstance(messages := await run.advance(calls.resolve), list):
                if len(texts) >= MAX_MESSAGES:
                    raise CallFailed(f"the team is still talking after {MAX_MESSAGES} messages", Outcome("rejected"))
                await run.queue.pop()
                texts += (message.text for message in messages)
                release_messages(messages)
        finally:
            await run.close()
        return texts


def _extract_answer[T](texts: list[str], answer_type: type[T], from_prose: Callable[[str], T | None] | None) -> T:
    """Return the last valid answer in `texts`, else `from_prose` of the last non-empty text, else raise CallFailed."""
    last_error = None
    for text in reversed(texts):
        try:
            return answers.parse_answer(text, answer_type)
        except answers.InvalidAnswer as error:
            last_error = last_error or error
    stripped_texts = (_TERMINATION_KEYWORD.sub("", answers.strip_reasoning(text)).strip() for text in reversed(texts))
    prose = next(filter(None, stripped_texts), "")
    if prose and from_prose and not re.search(r'\{\s*"', prose) and (result := from_prose(prose)) is not None:
        return result
    raise CallFailed(f"{INVALID_ANSWER}: {last_error or 'The agent said nothing'}", Outcome("ok"))
