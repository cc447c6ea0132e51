"""Minimal casts for testing the bus without the story roles."""

import asyncio
from typing import ClassVar

from fabula.bus.log.events import Message, RoleSpec, Start, Supervision
from fabula.bus.runtime import lifecycle
from fabula.bus.runtime.actor import Actor
from fabula.bus.runtime.cast import Cast
from fabula.bus.storage.export_file import ExportedLog
from fabula.replay.verify import replay_log


class Go(Message, frozen=True):
    text: str = ""


class Done(Message, frozen=True):
    ends_episode: ClassVar[bool] = True

    text: str = ""


class Next(Message, frozen=True):
    opens_turn: ClassVar[bool] = True

    number: int = 0


class FunctionActor(Actor):
    """Responds to `Go` with a `Done` that contains the result of `work(context)`."""

    acts_on = (Go,)
    sends = (Done,)

    def __init__(self, work):
        self.work = work

    async def act(self, state, message, context):
        return [Done(await self.work(context))]

    def fallback(self, state, message):
        return [Done("fallback")]


class Counter(Actor):
    """Opens consecutive turns until `last_turn`, then sends `Done`."""

    initial = 0
    acts_on = (Go, Next)
    sends = (Next, Done)

    def __init__(self, last_turn):
        self.last_turn = last_turn

    def remember(self, state, message):
        return state + isinstance(message, Next)

    async def act(self, state, message, context):
        return [Next(state + 1) if state < self.last_turn else Done()]


def build_test_cast(seed=0, supervision=None, **actors):
    roles = {role: RoleSpec("test", {}, supervision or Supervision(backoff_s=0)) for role in actors}
    return Cast(Start(cast="test", seed=seed, roles=roles), actors, [Go, Done, Next])


def build_cast_factory(cast):
    return lambda start: asyncio.sleep(0, cast)


def _to_budget_list(budget):
    return [budget] if budget else []


async def begin_test_episode(store, cast, budget=None, inputs=None):
    return await lifecycle.begin_episode(
        store, cast.start, [Go()] if inputs is None else inputs, build_cast_factory(cast), _to_budget_list(budget)
    )


async def run_cast(store, cast, budget=None):
    async with await begin_test_episode(store, cast, budget) as episode:
        await episode.wait_until_idle()
    return episode


async def resume_cast(store, cast, episode_id, budget=None):
    async with await lifecycle.resume_episode(
        store, episode_id, build_cast_factory(cast), _to_budget_list(budget)
    ) as episode:
        await episode.wait_until_idle()
    return episode


async def read_bodies(store, cast, episode, body_type=object):
    return [
        event.body for event in await store.read_events(episode.id, cast.codec) if isinstance(event.body, body_type)
    ]


async def find_divergence(store, cast, episode):
    log = await ExportedLog.load(store, episode.id, cast.codec)
    return (await replay_log(log.history, log.paragraphs, lambda start: cast))[0]


class SilentActor(Actor):
    """Receives and sends no messages."""
