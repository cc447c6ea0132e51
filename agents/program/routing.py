"""Applies the interventions on a role to one of its requests, and chooses the model that answers it."""

from collections.abc import Sequence
from typing import NamedTuple
from urllib.parse import urlsplit

from msgspec.structs import asdict, replace

from fabula.agents.models import answers
from fabula.agents.models.choice import Endpoint, ModelChoice
from fabula.agents.models.credentials import get_base_url
from fabula.agents.models.hosted import HostedProvider
from fabula.agents.models.pool import ModelClient
from fabula.agents.models.schema_filling import fill_schema
from fabula.agents.program.protocols.base import RequestEdits
from fabula.agents.program.requests import ProgramRequest
from fabula.agents.program.upstream import Upstream
from fabula.agents.roles import RoleSettings
from fabula.bus.errors import BadInput, Blocked
from fabula.bus.log.events import Outcome

_SAMPLING_FIELDS = ("temperature", "max_tokens", "reasoning_effort")


class Route(NamedTuple):
    """The edited `request`, for the model `target`. It goes to the program's own provider, unless `choice` is set."""

    request: ProgramRequest
    target: str
    choice: ModelChoice | None = None
    is_off: bool = False


def route_request(
    request: ProgramRequest,
    upstream: Upstream,
    settings: Sequence[RoleSettings],
    member: str,
    text_edits: RequestEdits,
) -> Route:
    """Later `settings` override earlier ones, and outside a fork there are none. Raise Blocked if they cannot apply."""
    provider = request.protocol.provider or ("anthropic" if "/messages/" in request.path else "openai")
    if not (request.protocol.is_chat and settings):
        return Route(request, f"{provider}/{request.model}")
    if request.body.get("conversation"):
        raise Blocked(
            "the program keeps its history in a `conversation` at the provider, which a fork would change and could "
            "not rewind; send the history in each request, or use `previous_response_id`"
        )
    choice = next((item.model for item in reversed(settings) if item.model), None)
    sampling = {name: value for name, value in (asdict(choice) if choice else {}).items() if name in _SAMPLING_FIELDS}
    is_renamed = bool(choice and not choice.alias and _is_served_by(choice, provider, upstream))
    edits = text_edits._replace(
        prompt=[edit for item in settings for edit in item.prompt.values()],
        sampling={name: value for name, value in sampling.items() if value is not None}
        | {name: value for item in settings for name, value in item.sampling.items()},
        model=choice.id.partition("/")[2] if choice and is_renamed else "",
    )
    try:
        edited = request.with_body(request.protocol.edit_request(request.body, edits))
    except BadInput as error:
        raise Blocked(f"cannot change the request of {member}: {error}") from None
    target = choice.id if choice else f"{provider}/{request.model}"
    return Route(edited, target, None if is_renamed else choice, any(any(item.off.values()) for item in settings))


def _is_served_by(choice: ModelChoice, provider: str, upstream: Upstream) -> bool:
    endpoint = Endpoint(choice.id)
    return endpoint.provider == provider and urlsplit(get_base_url(endpoint))[:2] == urlsplit(upstream.url)[:2]


async def ask_other_model(request: ProgramRequest, client: ModelClient, key: str) -> Outcome:
    """Translate `request` for `client`, and return its answer. Raise Blocked if it has no translation."""
    try:
        chat_request = request.protocol.build_chat_request(request.body)
    except BadInput as error:
        raise Blocked(f"{client.endpoint.model}: {error}") from None
    if not isinstance(client.provider, HostedProvider):
        return await fill_schema(client, replace(chat_request, seed=int(key[:12], 16)), chat_request.schema)
    outcome = await client.complete(chat_request, None)
    more = {name: value for name, value in outcome.more.items() if name != "tool_calls"}
    if calls := outcome.more.get("tool_calls"):  # another provider's ids may be invalid for this program's
        more["tool_calls"] = [call | {"id": f"call_{key[:16]}_{index}"} for index, call in enumerate(calls)]
    return replace(outcome, text=answers.strip_leading_reasoning(outcome.text), more=more)
