"""The actor that has a model propose fixes for a failed episode. It acts in the epilogue of that episode."""

from collections.abc import Sequence
from typing import Annotated, Any

from msgspec import Meta, Struct

from fabula.agents.models.model import Model, Prompt
from fabula.agents.models.schema import REQUESTED, extend_struct, hint_item_count, hint_length
from fabula.bus.log.events import Message
from fabula.bus.runtime.actor import Actor
from fabula.bus.runtime.context import CallFailed, Context

MAX_CHANGES = 4
_TEMPERATURE, _MAX_TOKENS = 0.3, 4_000


class ProposedChange(Struct, frozen=True, kw_only=True):
    """Unvalidated model output. `action` names both the operation and its target, so that no invalid pair exists."""

    action: str
    find: Annotated[str, REQUESTED] = ""
    text: Annotated[str, hint_length(600, required=False)]


class Proposal(Struct, frozen=True, kw_only=True):
    changes: tuple[ProposedChange, ...]


class ProposerAnswer(Struct, frozen=True, kw_only=True):
    diagnosis: Annotated[str, hint_length(300, required=False)]  # first, so that the model reasons before it proposes
    fixes: tuple[Proposal, ...]


class FixesRequested(Message, frozen=True, tag="fixes_requested"):
    """Asks for `fix_count` proposals. The call has the prompt."""

    fix_count: int


class FixesProposed(Message, frozen=True, tag="fixes_proposed"):
    """If the model gave no valid answer, `failure` is the error of its last call."""

    diagnosis: str = ""
    proposals: tuple[Proposal, ...] = ()
    failure: str = ""


class FixProposer(Actor[None]):
    """`actions` are those that a change may take."""

    acts_on = (FixesRequested,)
    sends = (FixesProposed,)

    def __init__(self, model: Model, prompt: Prompt, actions: Sequence[str]) -> None:
        self._model, self._prompt, self._actions = model, prompt, actions

    async def act(self, state: None, message: Message, context: Context) -> Sequence[Message]:
        assert isinstance(message, FixesRequested)
        answer_type = _build_answer_type(self._actions, message.fix_count)
        try:
            answer = await self._model.ask(
                context, "propose", self._prompt, answer_type, temperature=_TEMPERATURE, max_tokens=_MAX_TOKENS
            )
        except CallFailed as failure:  # a fallback event would count among the episode's own
            return [FixesProposed(failure=str(failure))]
        return [FixesProposed(answer.diagnosis, answer.fixes[: message.fix_count])]


def _build_answer_type(actions: Sequence[str], fix_count: int) -> type[ProposerAnswer]:
    """Its enum constrains decoding but not validation, so that one invalid proposal does not discard the others."""
    action: Any = Annotated[str, Meta(extra_json_schema={"enum": list(actions)})]
    change: Any = extend_struct(ProposedChange, action=action)
    proposal: Any = extend_struct(Proposal, changes=Annotated[tuple[change, ...], hint_item_count(0, MAX_CHANGES)])
    return extend_struct(ProposerAnswer, fixes=Annotated[tuple[proposal, ...], hint_item_count(0, fix_count)])
