"""Sends the requests of a program that its log cannot answer, as recorded calls."""

import asyncio
import json
import time
from contextlib import nullcontext
from functools import partial

from msgspec.structs import replace
lazy import aiohttp

from fabula.agents.models.pool import ModelClient
from fabula.agents.models.prices import estimate_cancelled_call
from fabula.agents.models.usage import estimate_tokens
from fabula.agents.program.endpoint import Exchange
from fabula.agents.program.messages import Requested
from fabula.agents.program.outcomes import (
    IS_ABANDONED,
    HttpResponse,
    read_relay,
)
from fabula.agents.program.protocols.base import Body, RequestEdits
from fabula.agents.program.recording import DIGEST, LATENCY, PATTERN, Turn
from fabula.agents.program.requests import ProgramRequest
from fabula.agents.program.routing import Route, ask_other_model, route_request
from fabula.agents.program.run_state import RunState
from fabula.agents.program.tool_calls import ToolCalls
from fabula.agents.program.upstream import Relay, Upstream, open_session
from fabula.agents.program.volatile import IdMap
from fabula.bus.errors import BadInput, Blocked, Mismatch
from fabula.bus.log.events import IS_UNSHARED, Event, Outcome
from fabula.bus.runtime.context import CallInterrupted, Reuse


class LiveCalls:
    def __init__(self, run: RunState, tools: ToolCalls) -> None:
        self._run, self._tools = run, tools
        self._session: aiohttp.ClientSession | None = None
        self._clients: dict[object, ModelClient] = {}
        self._responses: dict[str, tuple[Body, bytes, bool]] = {}  # by their id, each with its inlined request

    async def close(self) -> None:
        if self._session:
            await self._session.close()

    def remember_response(self, response_id: str, request: ProgramRequest, response: HttpResponse) -> None:
        """Keep `response`, to which a later request may refer."""
        if not self._run.is_replay:
            self._responses[response_id] = (self._inline_history(request), response.data, response.is_stream)

    async def pass_through(self, exchange: Exchange, upstream: Upstream) -> None:
        """Forward a request that has no recorded form, but only if the run is not repeating or simulating anything."""
        run = self._run
        path = upstream.get_credentials(exchange).secrets.redact(exchange.path)[:200]
        subject = f"the program calls {exchange.method} {path}, which Fabula does not record"
        if run.is_replay:
            raise Mismatch(f"{subject}, so replay blocked it", (run.last_response or run.span.event).id)
        if not run.is_original or run.recording.find_missing():
            raise Blocked(f'{subject}; move that call into a function with @fabula.tool("external"), and record again')
        if not self._tools.is_external_running:
            run.span.context.warn(f"{subject}, so this episode cannot be replayed or forked")
        try:
            await (relay := Relay(exchange, upstream)).forward(self._get_session(), exchange.data)
            await relay.finish()
        except aiohttp.ClientError:
            exchange.abort()

    async def call_model(self, relay: Relay, request: ProgramRequest, turn: Turn, identity: str) -> Outcome:
        """Return the outcome of the next attempt of `turn`. `identity` is that of `request`, before any edit."""
        run, opener, member = self._run, turn.opener, turn.opener.body.member
        run.recording.has_live_calls = True
        inlined = request.with_body(self._inline_history(request))
        route = self._route_request(inlined, relay.upstream, opener)
        identity = identity if route.request is request else run.digests.compute(route.request.paragraphs).identity
        route = route._replace(request=request) if run.is_original else route
        client = self._get_client(route)
        context = run.span.create_context(opener, (route.target, route.choice, route.is_off, identity))

        started_at, was_sent = time.perf_counter(), False

        async def send(key: str) -> Outcome:
            nonlocal was_sent
            was_sent = True
            if route.is_off:
                return Outcome("ok")
            if route.choice:
                outcome = await ask_other_model(route.request, client, key)
            else:
                data = relay.exchange.data if route.request is request else json.dumps(route.request.body).encode()
                outcome = await self._forward(relay, route.request, data, client)
            more: dict[str, object] = {DIGEST: opener.body.digest, PATTERN: opener.body.pattern}
            more |= {LATENCY: round(time.perf_counter() - started_at, 4)} if turn.has_overlapped else {}
            more |= {IS_UNSHARED: True} if _quotes_current_id(outcome, run.ids) else {}
            return replace(outcome, more=outcome.more | more)

        inherited = run.span.history.ancestor_outcomes.get(context.key)
        reuse: Reuse = "never" if route.is_off else "tree" if inherited and inherited.is_shareable else "scope"
        turn.attempt_count += 1
        outcome = await context.call(
            member,
            route.request.build_logged_request(request, route.target, run.since),
            send,
            attempt=turn.attempt_count,
            gate=nullcontext if route.is_off else partial(client.acquire_slot, connects=bool(route.choice)),
            scope=client.endpoint_id if route.choice else relay.upstream.compute_scope(relay.exchange),
            estimate=partial(_estimate_usage, client, route.request),
            reuse=reuse,
            member=member,
            occurrence=1,
        )
        if not was_sent and LATENCY in outcome.more:  # or it would overtake the calls that are really sent
            await asyncio.sleep(outcome.more[LATENCY] - (time.perf_counter() - started_at))
        return outcome

    def _route_request(self, request: ProgramRequest, upstream: Upstream, opener: Event[Requested]) -> Route:
        run = self._run
        if run.is_original:
            return route_request(request, upstream, (), "", RequestEdits())
        user_texts = run.targeting.match_user_texts(opener.turn, request.protocol.list_user_texts(request.body))
        edits = RequestEdits(user_texts=user_texts, tool_results=self._tools.forced_results)
        return route_request(request, upstream, run.targeting.get_settings(opener), opener.body.member, edits)

    async def _forward(
        self,
        relay: Relay,
        request: ProgramRequest,
        data: bytes,
        client: ModelClient,
    ) -> Outcome:
        credentials = relay.upstream.get_credentials(relay.exchange)
        try:
            await relay.forward(self._get_session(), data)
            outcome = read_relay(relay, request, client.endpoint, credentials)
        except aiohttp.ClientError as error:
            reason = request.redactor.redact(str(error) or type(error).__name__)
            outcome = Outcome("error", detail=f"no usable response from {credentials.host}: {reason}", requests=1)
        except asyncio.CancelledError:
            if not (relay.is_stream and relay.exchange.is_disconnected and not self._run.stopped.done()):
                raise CallInterrupted(_estimate_usage(client, request)) from None
            # The program may use what it has read, so a replay must give it the same.
            asyncio.current_task().uncancel()  # type: ignore[union-attr]
            outcome = read_relay(relay, request, client.endpoint, credentials)
            more = outcome.more | {IS_ABANDONED: True}
            outcome = replace(outcome, status="error", detail="the program closed the stream", more=more)
        return client.count_outcome(outcome)

    def _inline_history(self, request: ProgramRequest) -> Body:
        """The provider does not know a response that was forced or edited, and may have forgotten a recorded one."""
        return request.protocol.inline_history(request.body, self._responses.get)

    def _get_client(self, route: Route) -> ModelClient:
        if (model := route.choice or route.target) not in self._clients:
            try:
                client = self._run.find_client and self._run.find_client(model)
            except BadInput as error:
                raise Blocked(str(error)) from None
            assert client, "replay must not send requests"
            self._clients[model] = client
        return self._clients[model]

    def _get_session(self) -> aiohttp.ClientSession:
        self._session = self._session or open_session()
        return self._session


def _estimate_usage(client: ModelClient, request: ProgramRequest) -> Outcome:
    return estimate_cancelled_call(client.endpoint, sum(map(estimate_tokens, request.texts.values())))


def _quotes_current_id(outcome: Outcome, ids: IdMap) -> bool:
    text = outcome.text + "".join(call["arguments"] for call in outcome.more.get("tool_calls", ()))
    return any(current_id in text for current_id in ids.current_ids.values())
