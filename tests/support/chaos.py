"""Runs stories on a fleet of real processes while injecting faults, then verifies their logs."""

import asyncio
import os
import random
import signal
from collections import Counter
from contextlib import AsyncExitStack, suppress
from itertools import count
from unittest import mock

from fabula import FabulaError, Persona, aio
from support.provider import Error
from support.servers import LossyProxy, RedisServer, start_cluster

MODEL, TURNS, LEASE_S = "openai/mock", 4, 2.0
FAULTS = ("worker killed", "worker frozen", "worker drained", "Redis killed", "reply lost", "429")
_WORKER_COUNT, _ROLE_WORKERS = 2, ["memory,narrator"]


async def run_chaos(directory, provider, *, faults, seed, cluster, concurrency=6):
    """Inject `faults` faults under `concurrency` users, and return statistics. "wrong" lists the violations."""
    async with AsyncExitStack() as stack:
        proxies = [await stack.enter_async_context(LossyProxy(None)) for _ in range(3 if cluster else 1)]
        ports = [proxy.port for proxy in proxies]
        nodes = await asyncio.to_thread(
            lambda: start_cluster(directory, ports) if cluster else [RedisServer(directory)]
        )
        for proxy, node in zip(proxies, nodes, strict=True):
            proxy.target = node.port
            stack.callback(node.kill)
        stack.enter_context(mock.patch.dict(os.environ, FABULA_REDIS_URL=proxies[0].url, FABULA_LEASE_S=str(LEASE_S)))
        provider.delay_s = lambda request: 0.03
        async with aio.fleet(_WORKER_COUNT, roles=_ROLE_WORKERS) as pool:
            injector, workload = _FaultInjector(random.Random(seed), pool, nodes, proxies, provider), _Workload()
            users = asyncio.gather(*(workload.run_user(is_interactive=index % 3 == 0) for index in range(concurrency)))
            while injector.fault_counts.total() < faults and not users.done():
                await injector.inject_fault()
            workload.is_stopping = True
            await users
        provider.respond, provider.delay_s = lambda request: None, lambda request: 0
        request_count = len(provider.requests)
        violations = [violation for story in workload.completed_stories for violation in await _find_violations(*story)]
    return {
        "faults": dict(injector.fault_counts),
        "episodes": len(workload.completed_stories),
        "acknowledged_events": sum(len(acknowledged_events) for *_, acknowledged_events in workload.completed_stories),
        "requests": request_count,
        "baseline_requests": len(provider.requests) - request_count,
        "user_resumes": dict(workload.resume_counts),
        "wrong": violations,
    }


class _FaultInjector:
    def __init__(self, rng, pool, nodes, proxies, provider):
        self.fault_counts, self._pending_faults = Counter(), []
        self._rng, self._pool, self._nodes, self._proxies, self._provider = rng, pool, nodes, proxies, provider

    async def inject_fault(self):
        self._pending_faults = self._pending_faults or self._rng.sample(FAULTS, len(FAULTS))
        match fault := self._pending_faults.pop():
            case "worker killed" | "worker drained":
                signal_number = signal.SIGKILL if fault == "worker killed" else signal.SIGTERM
                os.kill(await self._choose_busy_worker_pid(), signal_number)
            case "worker frozen":
                os.kill(pid := await self._choose_busy_worker_pid(), signal.SIGSTOP)
                await asyncio.sleep(LEASE_S * self._rng.uniform(1.1, 1.8))
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGCONT)
            case "Redis killed":
                (node := self._rng.choice(self._nodes)).kill()
                await asyncio.sleep(self._rng.uniform(0, 0.5))
                await asyncio.to_thread(node.start)
            case "reply lost":
                (proxy := self._rng.choice(self._proxies)).to_lose = 3
                while proxy.to_lose:
                    await asyncio.sleep(0.01)
            case "429":
                rate_limit_errors = [Error(429, headers={"Retry-After": "0.1"})] * 3
                self._provider.respond = lambda request: rate_limit_errors and rate_limit_errors.pop()
                while rate_limit_errors:
                    await asyncio.sleep(0.01)
        self.fault_counts[fault] += 1
        await asyncio.sleep(self._rng.uniform(0.1, 0.6))

    async def _choose_busy_worker_pid(self):
        """Wait until a worker is busy and at least one other is running, and return the busy worker's PID."""
        while True:
            with suppress(FabulaError):
                workers = [worker for worker in (await aio.fleet_status()).workers if not worker.draining]
                busy_pids = {
                    int(worker.id.split("/")[1])
                    for worker in workers
                    if worker.episodes or worker.tally.acts_for_others
                }
                if len(workers) > 1 and (pids := sorted(busy_pids.intersection(self._pool.pids))):
                    return self._rng.choice(pids)
            await asyncio.sleep(0.05)


class _Workload:
    """Simulated users that run stories sequentially and record every acknowledged event."""

    def __init__(self):
        self.completed_stories, self.resume_counts, self.is_stopping = [], Counter(), False
        self._indices = count()

    async def run_user(self, *, is_interactive):
        while not self.is_stopping:
            index, acknowledged_events, episode = next(self._indices), [], None

            def record_event(episode_id, event, acknowledged_events=acknowledged_events):
                nonlocal episode
                episode = episode_id
                acknowledged_events.append(event)

            while True:
                try:
                    result = await (_play_story if is_interactive else _run_story)(index, episode, record_event)
                    if result.status == "completed":
                        break
                    self.resume_counts[result.status] += 1
                except FabulaError as error:
                    self.resume_counts[type(error).__name__] += 1
                await asyncio.sleep(0.2)
            self.completed_stories.append((index, is_interactive, episode, acknowledged_events))


def _run_story(index, episode, on_event):
    if episode:
        return aio.resume(episode, on_event=on_event)
    return aio.run(Persona(emotional_need=f"Need {index}"), model=MODEL, turns=TURNS, on_event=on_event)


async def _play_story(index, episode, on_event):
    if episode and (result := await aio.show(episode)).status == "completed":
        return result
    resumed_session = aio.play_on(episode, on_event=on_event) if episode else None
    async with resumed_session or aio.play(f"Story {index}", model=MODEL, turns=TURNS, on_event=on_event) as story:
        reply = await story.reply()
        while not reply.finale:
            reply = await story.say(f"Words after turn {reply.turn}")
    return story.result


async def _find_violations(index, is_interactive, episode, acknowledged_events):
    events = [event async for _, event in aio.tail(episode)]
    logged_events, report = {event.id: event for event in events}, await aio.show(episode)
    baseline = await (_play_story if is_interactive else _run_story)(index, None, None)
    checks = {
        "an acknowledged event is lost or changed": any(
            logged_events.get(event.id) != event for event in acknowledged_events
        ),
        "an event is duplicated": len(logged_events) != len(events),
        "the episode did not complete": report.status != "completed",
        "a role fell back": report.fallbacks,
        "the transcript differs from the baseline": report.transcript != (await aio.show(baseline.episode)).transcript,
        "the scores differ from the baseline": report.scores != baseline.scores,
        "the replay diverges": not (await aio.verify(episode)).identical,
    }
    return [f"{episode}: {name}" for name, failed in checks.items() if failed]
