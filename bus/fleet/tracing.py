"""OpenTelemetry spans for calls, failures and stops. They contain names and numbers, never text."""

import hashlib
from typing import Any

from opentelemetry.context import Context
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.sdk.trace.id_generator import RandomIdGenerator
from opentelemetry.trace import StatusCode

from fabula.bus.log.events import Call, Event, Failure, Fallback, Status
from fabula.bus.runtime.context import TOOL_PREFIX


class _EpisodeIdGenerator(RandomIdGenerator):
    """Derives the trace id from the episode id, so that an episode is one trace across all workers."""

    episode = ""

    def generate_trace_id(self) -> int:
        return int.from_bytes(hashlib.blake2b(self.episode.encode(), digest_size=16).digest())


class EventTracer:
    """Uses a private provider, because a global one would also export AutoGen's spans, which contain messages."""

    def __init__(self) -> None:
        self._id_generator = _EpisodeIdGenerator()
        resource = Resource.create({"service.name": "fabula"}).merge(OTELResourceDetector().detect())
        self._provider = TracerProvider(resource=resource, id_generator=self._id_generator)
        self._provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
        self._tracer = self._provider.get_tracer("fabula")

    def trace_event(self, episode: str, event: Event[Any]) -> None:
        fields: dict[str, Any] = {"fabula.episode": episode, "fabula.event": event.id, "fabula.turn": event.turn}
        match event.body:
            case Call(source="sent", outcome=outcome) as call if outcome.requests or call.target.startswith(
                TOOL_PREFIX
            ):
                is_tool = call.target.startswith(TOOL_PREFIX)
                name, duration_s = f"{'tool' if is_tool else 'call'} {call.member or event.role}", call.latency_s
                fields |= {
                    "fabula.outcome": call.status,
                    "fabula.cost_usd": outcome.cost_usd,
                    "gen_ai.agent.name": call.member or None,
                    "gen_ai.tool.name" if is_tool else "gen_ai.request.model": call.target.removeprefix(TOOL_PREFIX),
                    "gen_ai.usage.input_tokens": outcome.input_tokens,
                    "gen_ai.usage.output_tokens": outcome.output_tokens,
                }
            case Failure() | Fallback():
                name, duration_s = f"{event.type} {event.role}", 0
            case Status(state=state):
                name, duration_s = state, 0
            case _:
                return
        self._id_generator.episode = episode
        attributes = {key: value for key, value in fields.items() if value is not None}
        start_time_ns = int((event.at - duration_s) * 1e9)
        span = self._tracer.start_span(name, Context(), attributes=attributes, start_time=start_time_ns)
        if event.is_fault:
            span.set_status(StatusCode.ERROR)
        span.end(int(event.at * 1e9))

    def close(self) -> None:
        self._provider.shutdown()
