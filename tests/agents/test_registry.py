"""A new kind of episode needs one file: this one defines a counting game, and uses it through every interface."""

import json
from typing import ClassVar

import aiohttp
import pytest

from fabula import BadInput, Message, StoryActor, aio
from fabula.agents import registry
from fabula.agents.kind import EpisodeKind, Player
from fabula.agents.measures import Measure
from fabula.agents.roles import PERSON, Role
from fabula.agents.scripted_user import ScriptedUser, build_script_change
from fabula.agents.transcript import Entry
from fabula.bus.log.events import Start

TURN_COUNT = 3


class Number(Message, frozen=True):
    opens_turn: ClassVar[bool] = True
    value: int


class Total(Message, frozen=True):
    value: int

    def list_entries(self, turn):
        return (Entry(turn, "narration", "Counter", str(self.value)),)


class Begin(Message, frozen=True):
    pass


class End(Message, frozen=True):
    ends_episode: ClassVar[bool] = True


class Adder(StoryActor[int]):
    calls_model, initial, acts_on, sends = False, 0, (Begin, Number), (Total, End)

    def remember(self, state, message):
        return state + message.value if isinstance(message, Number) else state

    async def act(self, state, message, context):
        return [Total(state), *[End()] * (context.turn == TURN_COUNT)]


class SimulatedUser(StoryActor[None]):
    calls_model, acts_on, sends = False, (Total,), (Number,)

    async def act(self, state, message, context):
        return [Number(context.random().randint(1, 3))] * (context.turn < TURN_COUNT)


class Person(StoryActor[None]):
    calls_model, sends = False, (Number,)


class CounterPlayer(Player[Total]):
    reply_type = Total

    def build_inputs(self, text, reply, events, *, finish):
        return [Number(int(text))]

    def describe_message(self, message):
        return {"kind": "reply", "text": str(message.value)} if isinstance(message, Total) else None


class CounterKind(EpisodeKind):
    name, messages, player, default_measure = "counter", (Begin, Number, Total, End), CounterPlayer(), "total"
    roles: ClassVar = {"adder": Role({"sum": Adder}), "user": Role({"simulated": SimulatedUser, PERSON: Person})}

    def accepts(self, request):
        return request.scenario == "count"

    def build_start(self, resolver, request):
        roles = self.resolve_roles(resolver, {"user": PERSON} if request.person_plays else request.use)
        return Start(cast=self.name, seed=request.seed, roles=roles), [Begin()]

    def list_measures(self, weights):
        return [Measure("total", lambda trial: trial.last(Total).value)]

    def translate_say(self, start, text, turn):
        return build_script_change(start, text, turn)

    def script_user(self, user, texts):
        return ScriptedUser(user, texts, Number, lambda message, text: Number(int(text)))


@pytest.fixture(autouse=True)
def register_counter():
    registry.register_kind(CounterKind())
    yield
    del registry.KINDS["counter"]


async def read_totals(episode):
    return [int(entry.text) for entry in (await aio.show(episode)).transcript]


async def test_new_kind_is_run_replayed_forked_and_measured():
    parent = await aio.run("count")
    fork = await aio.fork(parent.episode, at=3, say="100")
    effect = await aio.effect(parent.episode, at=3, say="100", pairs=6, stop_early=False)

    totals = await read_totals(parent.episode)
    assert (parent.status, len(totals)) == ("completed", 1 + TURN_COUNT)
    assert await read_totals(fork.episode) == [*totals[:3], totals[2] + 100]
    assert (await aio.verify(fork.episode)).identical
    assert effect.on == "total" and 97 <= effect.effect <= 99


async def test_new_kind_rejects_options_and_measures_of_other_kinds():
    with pytest.raises(BadInput, match="does not apply to a counter episode") as error:
        await aio.run("count", turns=2)
    assert (error.value.code, error.value.parameters) == ("bad_input", ["turns"])
    with pytest.raises(BadInput, match="unknown measure 'story_q' for a counter episode"):
        await aio.effect((await aio.run("count")).episode, at=1, say="1", on="story_q")


async def test_new_kind_is_played_through_the_web_app():
    async with aio.serve(port=0) as server:
        headers, replies = {"Authorization": f"Bearer {server.token}"}, []
        async with aiohttp.ClientSession(server.url, headers=headers, raise_for_status=True) as client:
            play = await (await client.post("/api/plays", json={"about": "count", "kind": "counter"})).json()
            path = f"/api/plays/{play['episode']}"
            async with client.get(f"{path}/stream") as stream:
                async for line in stream.content:
                    if line.startswith(b"data:") and (event := json.loads(line[5:]))["kind"] == "reply":
                        replies.append(event["text"])
                        if event["turn"] == TURN_COUNT:
                            break
                        await client.post(f"{path}/say", json={"after": event["turn"], "text": "7"})

    assert replies == ["0", "7", "14", "21"]
