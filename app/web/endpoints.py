"""Derives each endpoint's route, request validation and OpenAPI operation from the type hints of its handler."""

import inspect
from collections.abc import AsyncIterator, Callable
from typing import Annotated, Any, Literal, NamedTuple, get_origin, get_type_hints

import msgspec
from msgspec import Meta, Struct
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route

from fabula.bus.errors import BadInput, FabulaError, UndeclaredTools
from fabula.bus.storage.keys import ID_PATTERN
from fabula.web.context import AppState, HttpError
from fabula.web.guards import RateLimiter, read_body

EpisodeId = Annotated[str, Meta(pattern=ID_PATTERN.replace(r"\Z", "$"))]  # prevents its use as a file path
Position = Annotated[int, Meta(ge=0, le=10**9)]
_LAST_EVENT_ID = "last_event_id"
_PARTICIPANT_ERROR = "That did not work. Please try again, or tell the researcher."


class ServerSentEvent(Struct, frozen=True):
    """`position` is the event's id. A client sends it as Last-Event-ID to resume after that event."""

    data: Any
    position: int | None = None


class Endpoint(NamedTuple):
    """`handler` takes `caller`, then any of `body`, `last_event_id`, and path or query parameters."""

    method: str
    path: str
    operation_id: str
    handler: Callable[..., Any]
    audience: Literal["owner", "participant", "anyone"] = "owner"

    @property
    def types(self) -> dict[str, Any]:
        hints = get_type_hints(self.handler, include_extras=True)
        return {name: hint for name, hint in hints.items() if name != "caller"}

    def build_route(self, state: AppState, rate_limiter: RateLimiter) -> Route:
        types = self.types
        is_stream = get_origin(types.pop("return")) is AsyncIterator

        async def handle_request(request: Request) -> Response:
            caller = None
            try:
                caller = state.authenticate(request.headers.get("authorization", "").removeprefix("Bearer "))
                await caller.reject_revoked_link()  # first, so that a revoked link cannot use up the rate limit
                rate_limiter.count_request(caller)
                if self.audience not in ("anyone", "participant" if caller.registry else "owner"):
                    raise HttpError(403, "your link does not give access to this endpoint")
                result = await self.handler(caller, **await self._parse_arguments(request, types))
            except HttpError as error:
                return _build_json_response({"error": str(error)}, error.status)
            except FabulaError as error:  # its message may name or quote a model, which would unblind a participant
                details = {"error": _PARTICIPANT_ERROR} if caller and caller.registry else _describe_error(error)
                return _build_json_response(details, 400 if isinstance(error, BadInput) else 503)
            if is_stream:
                return StreamingResponse(_encode_events(result), media_type="text/event-stream")
            return _build_json_response(result)

        return Route(self.path, handle_request, methods=[self.method])

    def describe_operation(self, schemas: dict[Any, Any]) -> dict[str, Any]:
        types, parameters = self.types, []
        result, body = types.pop("return"), types.pop("body", None)
        for name, hint in types.items():
            location = "header" if name == _LAST_EVENT_ID else "path" if f"{{{name}}}" in self.path else "query"
            title, required = ("Last-Event-ID" if name == _LAST_EVENT_ID else name), self._is_required(name)
            parameters.append({"name": title, "in": location, "required": required, "schema": schemas[hint]})
        is_stream = get_origin(result) is AsyncIterator
        content = {"text/event-stream": {}} if is_stream else {"application/json": {"schema": schemas[result]}}
        return {
            "operationId": self.operation_id,
            "description": inspect.getdoc(self.handler) or "",
            "tags": [self.audience],
            "parameters": parameters,
            **({"requestBody": {"content": {"application/json": {"schema": schemas[body]}}}} if body else {}),
            "responses": {
                "200": {"description": "Done", "content": content},
                "default": {"description": "An object whose `error` names the cause"},
            },
        }

    def _is_required(self, name: str) -> bool:
        return inspect.signature(self.handler).parameters[name].default is inspect.Parameter.empty

    async def _parse_arguments(self, request: Request, types: dict[str, Any]) -> dict[str, Any]:
        raw_values, arguments = {**request.query_params, **request.path_params}, {}
        if last_event_id := request.headers.get("last-event-id"):
            raw_values[_LAST_EVENT_ID] = last_event_id
        for name, hint in types.items():
            try:
                if name == "body":
                    arguments[name] = msgspec.json.decode(await read_body(request) or b"{}", type=hint)
                elif name in raw_values or self._is_required(name):
                    arguments[name] = msgspec.convert(raw_values.get(name), hint, strict=False)
            except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
                raise HttpError(400, f"{name}: {error}") from None
        return arguments


def build_openapi(endpoints: list[Endpoint]) -> dict[str, Any]:
    all_hints = (hint for endpoint in endpoints for hint in endpoint.types.values())
    hints = list(dict.fromkeys(hint for hint in all_hints if get_origin(hint) is not AsyncIterator))
    schemas, components = msgspec.json.schema_components(hints, ref_template="#/components/schemas/{name}")
    schemas_by_hint = dict(zip(hints, schemas, strict=True))
    paths: dict[str, dict[str, Any]] = {}
    for endpoint in endpoints:
        paths.setdefault(endpoint.path, {})[endpoint.method.lower()] = endpoint.describe_operation(schemas_by_hint)
    return {
        "openapi": "3.1.0",
        "info": {"title": "Fabula", "version": "1"},
        "security": [{"token": []}],
        "paths": paths,
        "components": {"securitySchemes": {"token": {"type": "http", "scheme": "bearer"}}, "schemas": components},
    }


def _describe_error(error: FabulaError) -> dict[str, Any]:
    return {"error": str(error)} | ({"undeclared_tools": error.tools} if isinstance(error, UndeclaredTools) else {})


def _build_json_response(value: Any, status: int = 200) -> Response:
    return Response(msgspec.json.encode(value), status, media_type="application/json")


async def _encode_events(stream: AsyncIterator[ServerSentEvent]) -> AsyncIterator[bytes]:
    try:
        async for event in stream:
            position = b"" if event.position is None else b"id: %d\n" % event.position
            yield position + b"data: " + msgspec.json.encode(event.data) + b"\n\n"
    except FabulaError, HttpError:  # the client reconnects and then receives the error
        return
