"""All story roles together under provider faults, random delays and process crashes."""

import random

import pytest

from fabula import aio
from support import stories
from support.commands import start_cli
from support.provider import Answer, Error
from support.servers import wait_until

OPTIONAL_ROLES = ("memory", "planning", "artifact")


def inject_faults(request):
    """Fail about 25% of requests, as a function of the request only, so that every run gets the same responses."""
    draw = random.Random(f"fault {request.prompt} {request.body['max_tokens']}").random()
    if draw < 0.1 and request.role in OPTIONAL_ROLES:
        return Error(503)
    if draw < 0.25 and "Your last answer" not in request.prompt:
        return Answer("I would rather not.") if draw < 0.18 else Answer('{"narration": "It w', stop="length")
    return None


@pytest.mark.parametrize("seed", range(4))
async def test_transcript_and_requests_are_independent_of_response_timing(provider, seed):
    stories.write_config(backoff_s=0, retries=1)
    provider.respond = inject_faults
    persona, runs = ("auditor", "kiln", "unsent", "waiting")[seed], []
    for rng in (random.Random(f"{seed} {run}") for run in range(3)):
        slow_roles = rng.sample(stories.ROLES, 2)
        provider.delay_s = lambda request, rng=rng, slow_roles=slow_roles: (
            rng.random() * 0.04 * (request.role in slow_roles)
        )
        provider.requests.clear()
        result = await stories.run(persona, turns=7)
        messages = [(event.id, event.body) for event in await stories.read_events(result.episode) if event.is_message]
        runs.append((sorted(messages), sorted(str(request.body) for request in provider.requests), result.fallbacks))
        assert result.status == "completed"
        assert (await aio.verify(result.episode)).identical
    assert runs[0] == runs[1] == runs[2], f"seed {seed}"
    assert any("Your last answer" in request for request in runs[0][1])


async def count_confirmed_calls(episode):
    return sum(call.outcome.requests for call in await stories.read_bodies(episode, "call") if not call.outcome.is_lost)


@pytest.mark.parametrize("seed", range(2))
async def test_resume_after_sigkill_gives_same_transcript_and_resends_only_in_flight_calls(provider, seed):
    stories.write_config(backoff_s=0, retries=1)
    provider.respond = inject_faults
    baseline = await stories.run(turns=5)
    expected = sorted(str(request.body) for request in provider.requests)
    provider.requests.clear()
    rng, lost_count, command = random.Random(seed), 0, ("run", "--model", stories.MOCK, "--turns", 5)
    provider.delay_s = lambda request: rng.random() * 0.03
    for _ in range(4):
        process, request_count = start_cli(*command), len(provider.requests) + rng.randint(1, 8)
        wait_until(lambda request_count=request_count: len(provider.requests) >= request_count)
        process.kill()
        process.communicate()
        wait_until(lambda: not provider.in_flight)
        (killed, _), command = await aio.ls(), ("resume", "last")
        in_flight_count = len(provider.requests) - await count_confirmed_calls(killed.episode) - lost_count
        assert killed.status == "interrupted"
        assert 0 <= in_flight_count <= 4, "at most one call per concurrent role"
        lost_count += in_flight_count
    resumed = await aio.resume("last")
    assert await stories.read_transcript(resumed.episode) == await stories.read_transcript(baseline.episode)
    assert {str(request.body) for request in provider.requests} == set(expected)
    assert len(provider.requests) == len(expected) + lost_count <= resumed.usage.calls
    assert (await aio.verify(resumed.episode)).identical


@pytest.mark.parametrize("failing_roles", [OPTIONAL_ROLES, ("memory", "artifact")])
@pytest.mark.parametrize("failure", [Error(500), Answer("not JSON")])
async def test_story_completes_when_optional_roles_fail_and_counts_every_fallback(provider, failing_roles, failure):
    stories.write_config(backoff_s=0)
    provider.respond = lambda request: request.role in failing_roles and failure
    result = await stories.run(turns=5)
    assert (result.status, result.turns, result.ending) == ("completed", 5, "finale")
    # An artifact is generated only when Planning requests one.
    expected = {"memory": 5, "planning": 5} if "planning" in failing_roles else {"artifact": 2, "memory": 5}
    assert result.fallbacks_by_role == expected
    assert result.fallbacks == len(await stories.read_events(result.episode, "fallback")) == sum(expected.values())
    assert (await aio.verify(result.episode)).identical


@pytest.mark.parametrize(
    "disabled_roles", [["memory"], ["pacing"], ["planning"], [*OPTIONAL_ROLES, "pacing", "oracle", "judge"]]
)
async def test_story_completes_with_roles_disabled(provider, disabled_roles):
    result = await stories.run(use=dict.fromkeys(disabled_roles, "off"))
    assert (result.status, result.turns) == ("completed", 3)
    assert not {event.role for event in await stories.read_events(result.episode)} & set(disabled_roles)
