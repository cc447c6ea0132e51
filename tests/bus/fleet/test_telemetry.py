import asyncio
import urllib.request

from aiohttp import web
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from prometheus_client.parser import text_string_to_metric_families

from fabula import Persona, aio
from fabula.bus.fleet import tracing
from fabula.bus.log.events import Call, Event, Outcome
from support.provider import Error
from support.servers import find_free_port

SECRET = "the-ferry-to-Ballycastle"


async def run_with_failing_memory(provider):
    provider.respond = lambda request: request.role == "memory" and Error(400, f"cannot read {SECRET}")
    return await aio.run(Persona(emotional_need=SECRET), model="openai/mock", turns=2)


async def test_metrics_match_the_log_and_contain_no_story_text(provider):
    port = find_free_port()
    async with aio.worker(metrics=port):
        result = await run_with_failing_memory(provider)
        while not any(info.tally.stops for info in (await aio.fleet_status()).workers):
            await asyncio.sleep(0.05)
        response_body = await asyncio.to_thread(
            lambda: urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics").read()
        )
    samples = [sample for family in text_string_to_metric_families(response_body.decode()) for sample in family.samples]

    def sum_samples(name):
        return sum(sample.value for sample in samples if sample.name == name)

    assert sum_samples("fabula_calls_total") == sum_samples("fabula_call_time_seconds_count") == result.model_calls
    assert sum_samples("fabula_fallbacks_total") == result.fallbacks > 0
    assert sum_samples("fabula_input_tokens_total") == result.usage.input_tokens
    assert sum_samples("fabula_workers") == sum_samples("fabula_redis_up") == 1
    assert not any(text.encode() in response_body for text in (SECRET, result.title, result.episode))


async def test_episode_exports_one_trace_without_story_text(provider, monkeypatch):
    bodies, port = [], find_free_port()

    async def record_request(request):
        bodies.append(await request.read())
        return web.Response()

    collector = web.Application()
    collector.router.add_post("/v1/traces", record_request)
    await (runner := web.AppRunner(collector)).setup()
    await web.TCPSite(runner, "127.0.0.1", port).start()
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", f"http://127.0.0.1:{port}")
    async with aio.worker(otel=True):
        result = await run_with_failing_memory(provider)
    await runner.cleanup()
    resources = [resource for body in bodies for resource in ExportTraceServiceRequest.FromString(body).resource_spans]
    spans = [span for resource in resources for scope in resource.scope_spans for span in scope.spans]
    names = [span.name for span in spans]
    assert sum(name.startswith("call ") for name in names) == result.model_calls
    assert names.count("fallback memory") == result.fallbacks and names[-1] == "completed"
    assert len({span.trace_id for span in spans}) == 1
    assert not any(text.encode() in body for text in (SECRET, result.title) for body in bodies)


def test_span_of_a_tool_names_its_agent_and_its_failure(monkeypatch):
    exporter = InMemorySpanExporter()
    monkeypatch.setattr(tracing, "OTLPSpanExporter", lambda: exporter)
    outcome = Outcome("ok", SECRET, more={"is_error": True})
    call = Call("key", "clerk.refund", 1, "tool/refund", {}, {}, outcome, 0.1, member="clerk")
    tracer = tracing.EventTracer()
    tracer.trace_event("episode", Event("1.team.call2", 1, "team", "call", 1, "1.team.1", 1.0, call))
    tracer.close()
    (span,) = exporter.get_finished_spans()
    assert (span.name, span.status.is_ok, span.attributes["fabula.outcome"]) == ("tool clerk", False, "error")
    assert span.attributes["gen_ai.tool.name"] == "refund" and SECRET not in span.to_json()
