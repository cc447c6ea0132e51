import asyncio

import pytest

from fabula.bus.log.events import Call, Failure, Fallback, Outcome, Status, Supervision
from fabula.bus.log.requests import Request
from fabula.bus.runtime.actor import Actor
from fabula.bus.runtime.budget import Budget
from fabula.bus.runtime.context import CallFailed
from support.actors import (
    Done,
    FunctionActor,
    Go,
    Next,
    build_test_cast,
    find_divergence,
    read_bodies,
    resume_cast,
    run_cast,
)

FALL_BACK = Supervision(backoff_s=0, then="fall_back")


def build_call_sequence(*outcomes, purposes=("ask",)):
    """Return a function that makes one retried call per purpose. The attempts return `outcomes` in order."""
    remaining_outcomes = list(outcomes)

    async def send(_key):
        outcome = remaining_outcomes.pop(0)
        if outcome == "hang":
            await asyncio.sleep(60)
        return Outcome(outcome, "answer", requests=1)

    async def work(context):
        for purpose in purposes:

            async def attempt_call(attempt, _previous, purpose=purpose):
                outcome = await context.call(purpose, Request("tool"), send, attempt=attempt)
                if outcome.status != "ok":
                    raise CallFailed(outcome.status, outcome)

            await context.run_with_retries(attempt_call)
        return "worked"

    return work


async def test_failed_call_is_retried_and_every_attempt_is_logged(store):
    cast = build_test_cast(actor=FunctionActor(build_call_sequence("error", "empty", "ok")))
    episode = await run_cast(store, cast)
    assert [call.outcome.status for call in await read_bodies(store, cast, episode, Call)] == ["error", "empty", "ok"]
    assert await read_bodies(store, cast, episode, Done) == [Done("worked")]
    assert await find_divergence(store, cast, episode) is None


async def test_fallback_is_logged_counted_and_replayed(store):
    cast = build_test_cast(supervision=FALL_BACK, actor=FunctionActor(build_call_sequence("error", "error", "error")))
    episode = await run_cast(store, cast)
    assert await read_bodies(store, cast, episode, Fallback | Done) == [Fallback("error"), Done("fallback")]
    assert episode.journal.summary.fallbacks == {"actor": 1}
    assert await find_divergence(store, cast, episode) is None


async def test_timeout_is_logged_as_an_outcome_and_replays_without_waiting(store):
    cast = build_test_cast(
        supervision=Supervision(timeout_s=0.2), actor=FunctionActor(build_call_sequence("hang", "ok"))
    )
    episode = await run_cast(store, cast)
    assert [call.outcome.status for call in await read_bodies(store, cast, episode, Call)] == ["timeout", "ok"]
    assert await find_divergence(store, cast, episode) is None


@pytest.mark.parametrize("failures", [["error"] * 3, ["rejected"]])
async def test_resume_after_a_failure_resets_retries_and_reuses_successful_calls(store, failures):
    cast = build_test_cast(
        actor=FunctionActor(build_call_sequence("ok", *failures, "ok", purposes=("first", "second")))
    )
    stopped = await run_cast(store, cast)
    assert stopped.journal.summary.status == "failed"
    resumed = await resume_cast(store, cast, stopped.id)
    assert (resumed.completed, resumed.requests_sent) == (True, 1)
    assert await find_divergence(store, cast, resumed) is None


async def test_crashed_act_restarts_until_the_restart_limit(store):
    async def crash(context):
        raise KeyError("missing")

    cast = build_test_cast(supervision=FALL_BACK, actor=FunctionActor(crash))
    episode = await run_cast(store, cast)
    first, second, fallback = await read_bodies(store, cast, episode, Failure | Fallback)
    assert (first.then, second.then, fallback.crashed) == ("restart", "restart", True)
    assert fallback.error.startswith("KeyError: 'missing' (test_supervisor.py:")
    assert await find_divergence(store, cast, episode) is None


async def test_actor_that_hangs_outside_a_call_times_out(store):
    cast = build_test_cast(
        supervision=Supervision(timeout_s=0.05, restarts=0), actor=FunctionActor(lambda _: asyncio.sleep(60))
    )
    assert "own code ran for over 0.05 s" in str((await run_cast(store, cast)).halt)


async def test_exhausted_budget_suspends_without_fallback_even_if_the_actor_catches_the_error(store):
    async def suppress_errors(context):
        try:
            return await work(context)
        except Exception:
            return "error suppressed"

    work = build_call_sequence("ok", "ok", purposes=("first", "second"))
    cast = build_test_cast(supervision=FALL_BACK, actor=FunctionActor(suppress_errors))
    episode = await run_cast(store, cast, Budget(calls=1))
    (status,) = await read_bodies(store, cast, episode, Status | Fallback | Done)
    assert status.state == "suspended"
    await resume_cast(store, cast, episode.id, Budget(calls=2))
    assert await read_bodies(store, cast, episode, Done) == [Done("worked")]


@pytest.mark.parametrize(
    ("messages", "expected_error"),
    [([Next()], "not among the types"), ([Done(5)], "Expected `str`"), (None, "must return a list")],
)
async def test_invalid_output_is_never_logged(store, messages, expected_error):
    class InvalidOutputActor(FunctionActor):
        async def act(self, state, message, context):
            return messages

    cast = build_test_cast(actor=InvalidOutputActor(None))
    episode = await run_cast(store, cast)
    assert expected_error in str(episode.halt)
    assert await read_bodies(store, cast, episode, Done | Next) == []


async def test_exception_in_remember_stops_the_episode(store):
    class FailingRememberActor(FunctionActor):
        def remember(self, state, message):
            raise ValueError("no room")

    episode = await run_cast(store, build_test_cast(supervision=FALL_BACK, actor=FailingRememberActor(None)))
    assert "ValueError: no room" in episode.journal.summary.reason


async def test_infinite_message_loop_halts_the_episode(store):
    class EchoActor(Actor):
        acts_on = sends = (Go,)

        async def act(self, state, message, context):
            return [Go()]

    assert "in a loop" in str((await run_cast(store, build_test_cast(echo=EchoActor()))).halt)


async def test_time_is_recorded_and_randomness_is_seeded(store):
    async def work(context):
        return f"{context.random().random()} {context.random().random()} {await context.now()}"

    texts = []
    for seed in (1, 1, 2):
        cast = build_test_cast(seed, actor=FunctionActor(work))
        episode = await run_cast(store, cast)
        assert await find_divergence(store, cast, episode) is None
        texts.append((await read_bodies(store, cast, episode, Done))[0].text.split())
    assert texts[0][:2] == texts[1][:2] != texts[2][:2]
    assert texts[0][0] != texts[0][1]
    assert texts[0][2] != texts[1][2]
