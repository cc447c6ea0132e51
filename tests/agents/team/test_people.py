"""A team that asks a person waits durably, and its episode can be answered, replayed and forked."""

import asyncio
import threading
from functools import partial
from pathlib import Path

import pytest
from autogen_agentchat.messages import BaseChatMessage, HandoffMessage, TextMessage

import fabula
from fabula import BadInput, aio, do
from fabula.agents.transcript import SUBSTITUTE_SPEAKER
from support import asking_teams
from support.asking_teams import build_agent_tool, build_chat, build_graph, build_selector, build_swarm
from support.stories import MOCK, read_transcript

TASK, ANSWERS = "Book a room", ["Kyoto", "goodbye"]
CHAT = {"allow": [build_chat]}


def build_factory(input_func):
    return lambda: build_chat(input_func)


async def read_texts(episode):
    return [entry.text for entry in await read_transcript(episode)]


async def run_with_answers(build, answers=ANSWERS, task=TASK):
    result = await aio.run_team(build, task)
    for answer in answers:
        assert (result.status, result.awaiting) == ("paused", "user"), result.reason
        result = await aio.resume(result.episode, say=answer, allow=[build])
    return result


async def run_directly(build, answers=ANSWERS, task=TASK):
    remaining = list(answers)

    async def answer(_prompt, _token):
        return remaining.pop(0)

    team = build(answer)
    messages = list((await team.run(task=task)).messages)
    while isinstance(handoff := messages[-1], HandoffMessage):
        task = HandoffMessage(source="user", target=handoff.source, content=remaining.pop(0))
        messages += (await team.run(task=task)).messages
    return [message.to_text() for message in messages if isinstance(message, BaseChatMessage)]


async def assert_replays(episode, build=build_chat):
    assert (await aio.verify(episode, allow=[build])).divergence is None


@pytest.mark.parametrize("build", [build_chat, build_swarm, build_selector, build_agent_tool])
async def test_answered_team_matches_a_direct_run_and_its_forks_repeat_it(build):
    result, expected = await run_with_answers(build), await run_directly(build)
    if build is build_agent_tool:  # a direct run also streams the tool's task
        expected = [text for text in expected if text != "Which city?"]
    assert (result.status, result.awaiting, await read_texts(result.episode)) == ("completed", None, expected)
    await assert_replays(result.episode, build)
    for at in range(result.turns + 1) if build is build_chat else (2, 3):  # at an answer, and after it
        fork = await aio.fork(result.episode, at=at, allow=[build])
        assert (fork.status, fork.model_calls, fork.user_stand_in) == ("completed", 0, False), at
        assert await read_texts(fork.episode) == expected
    await assert_replays(fork.episode, build)


async def test_proxy_in_a_fan_out_answers_in_participant_order():
    result = await run_with_answers(build_graph, ["Kyoto"])
    transcript = await read_transcript(result.episode)
    assert [entry.speaker for entry in transcript[1:]] == ["first", "left", "user", "right", "last"]
    assert sorted(entry.text for entry in transcript[:-1]) == sorted((await run_directly(build_graph))[:-1])
    await assert_replays(result.episode, build_graph)
    for at in (3, 4):
        fork = await aio.fork(result.episode, at=at, allow=[build_graph])
        assert (fork.model_calls, await read_transcript(fork.episode)) == (0, transcript)


async def test_task_can_be_a_list_that_ends_with_a_handoff():
    task = [TextMessage(source="user", content="Hello"), HandoffMessage(source="user", target="clerk", content=TASK)]
    result = await run_with_answers(build_swarm, task=task)
    assert await read_texts(result.episode) == (await run_directly(build_swarm, task=task))[1:]
    await assert_replays(result.episode, build_swarm)


async def test_input_function_is_asked_only_in_the_original_episode():
    remaining = list(ANSWERS)
    build = build_factory(lambda _prompt: remaining.pop(0))
    result, expected = await aio.run_team(build, TASK), await run_directly(build_chat)
    assert (result.status, result.model_calls, await read_texts(result.episode)) == ("completed", 3, expected)
    remaining.append("never read")
    await assert_replays(result.episode, build)
    for at in (1, 2):
        assert await read_texts((await aio.fork(result.episode, at=at, allow=[build])).episode) == expected
    assert (await aio.fork(result.episode, at=2, user="person", allow=[build])).awaiting == "user"
    edit = do.Edit(event="2.team.1", set={"text": "goodbye"})
    assert (await read_texts((await aio.fork(result.episode, edit, allow=[build])).episode))[2:] == ["goodbye", "DONE"]
    assert remaining == ["never read"]


async def test_episode_waits_durably_after_the_input_function_times_out():
    prompts, release = [], threading.Event()
    build = build_factory(lambda prompt: prompts.append(threading.current_thread()) or str(release.wait(30)))
    Path("fabula.toml").write_text("[roles.team]\ntimeout_s = 0.5\n")
    try:
        result = await aio.run_team(build, TASK)
        assert (result.status, result.awaiting, result.model_calls) == ("paused", "user", 1)
        assert (await aio.resume(result.episode, allow=[build])).awaiting == "user"
        assert (await aio.resume(result.episode, say="goodbye", allow=[build])).status == "completed"
        await assert_replays(result.episode, build)
        assert [thread.daemon for thread in prompts] == [True]  # so that the process can exit
    finally:
        release.set()


async def test_say_replaces_an_input_function_that_was_interrupted():
    prompts, asked = [], asyncio.Event()

    async def hang(prompt, _token):
        prompts.append(prompt)
        asked.set()
        await asyncio.Event().wait()

    build = build_factory(hang)
    task = asyncio.create_task(aio.run_team(build, TASK))
    await asked.wait()
    task.cancel()
    await asyncio.wait([task])
    result = await aio.resume("last", say="goodbye", allow=[build])
    assert (result.status, len(prompts)) == ("completed", 1)
    await assert_replays(result.episode, build)


async def test_diverged_fork_uses_a_stand_in_the_recorded_words_or_the_person(provider, monkeypatch):
    parent = (await run_with_answers(build_chat)).episode
    fork = partial(aio.fork, parent, at=2, say="Osaka", **CHAT)
    expected = await run_directly(build_chat, ["Osaka", "goodbye"])
    assert await read_texts((await fork(user="recorded")).episode) == expected
    for waiting in (await fork(user="person"), await fork()):  # no model is set that could stand in
        assert (waiting.status, waiting.awaiting, waiting.turns) == ("paused", "user", 3)
        await aio.resume(waiting.episode, say="goodbye", **CHAT)
        assert await read_texts(waiting.episode) == expected
        await assert_replays(waiting.episode)
    changed = await aio.fork(waiting.episode, at=4, say="Thanks, goodbye", **CHAT)
    assert (await read_texts(changed.episode))[4:] == ["Thanks, goodbye", "DONE"]
    monkeypatch.setenv("FABULA_MODEL", MOCK)
    provider.respond = lambda request: request.answer(message="Thanks, goodbye", is_finished=False)
    substituted = await fork()
    speakers = [entry.speaker for entry in await read_transcript(substituted.episode)]
    assert (substituted.user_stand_in, speakers[2::2]) == (True, ["user", SUBSTITUTE_SPEAKER])
    await assert_replays(substituted.episode)
    grandchild = await aio.fork(substituted.episode, at=1, **CHAT)
    assert (grandchild.model_calls, grandchild.user_stand_in) == (0, True)
    assert await read_transcript(grandchild.episode) == await read_transcript(substituted.episode)


async def test_answer_can_be_edited_and_its_effect_measured():
    parent = (await run_with_answers(build_chat)).episode
    fork = await aio.fork(parent, do.Edit(event="2.person.1", set={"text": "Osaka"}), user="recorded", **CHAT)
    assert (fork.unapplied, await read_texts(fork.episode)) == (
        [],
        await run_directly(build_chat, ["Osaka", "goodbye"]),
    )
    estimate = partial(aio.effect, parent, at=2, say="goodbye", on="turns", pairs=2, **CHAT)
    with pytest.raises(BadInput, match="no model is set that could stand in"):
        await estimate()
    assert (await estimate(user="recorded")).effect == -2
    with pytest.raises(BadInput, match="speaks only in turn 0, 2, 4"):
        await aio.fork(parent, at=1, say="Osaka", **CHAT)


async def test_say_intervention_answers_a_waiting_episode_when_it_is_resumed():
    episode = (await aio.run_team(build_chat, TASK)).episode
    await aio.intervene(episode, say="Kyoto", **CHAT)
    with pytest.raises(BadInput, match="intervention answered turn 2"):
        await aio.resume(episode, say="Osaka", **CHAT)
    await aio.intervene(episode, say="goodbye", **CHAT)
    assert (await aio.resume(episode, **CHAT)).status == "completed"
    assert await read_texts(episode) == await run_directly(build_chat)
    await assert_replays(episode)


async def test_leave_ends_the_episode_and_then_nobody_is_awaited():
    episode = (await run_with_answers(build_chat, ["Kyoto"])).episode
    for arguments, message in [({"say": " "}, "the answer"), ({"say": "yes", "leave": True}, "give one")]:
        with pytest.raises(BadInput, match=message):
            await aio.resume(episode, **arguments, **CHAT)
    result = await aio.resume(episode, leave=True, **CHAT)
    assert (result.status, result.ending, result.awaiting, result.reason) == ("completed", "left", None, "")
    await assert_replays(episode)
    assert (await aio.fork(episode, at=1, **CHAT)).ending == "left"
    with pytest.raises(BadInput, match="nobody is awaited"):
        await aio.resume(episode, say="Wait", **CHAT)


def test_session_returns_each_reply_of_the_team():
    episode = fabula.run_team(build_chat, TASK).episode
    with fabula.play_on(episode, **CHAT) as session:
        first, second = session.reply(), session.say("Kyoto")
        assert (first.awaiting, len(second.messages), second.text != first.text) == ("user", 1, True)
    assert (session.result.status, session.result.awaiting) == ("paused", "user")
    with fabula.play_on(episode, **CHAT) as session:
        last = session.say("goodbye")
        assert (last.text, last.awaiting, session.ended) == ("DONE", None, True)
        with pytest.raises(BadInput, match="has ended"):
            session.say("Wait")
    assert session.result.status == "completed"


async def test_fleet_waits_for_and_accepts_answers():
    team = f"{asking_teams.__name__}:build_chat"
    async with aio.worker(allow=[team]):
        waiting = await aio.run_team(team, TASK)
        assert (waiting.on_fleet, waiting.status, waiting.awaiting) == (True, "paused", "user")
        answered = await aio.resume(waiting.episode, say="Kyoto", allow=[team])
        assert (answered.on_fleet, answered.turns, answered.awaiting) == (True, 3, "user")
        await aio.resume(waiting.episode, say="Two nights", allow=[team], detach=True)
        async with aio.play_on(waiting.episode, allow=[team]) as session:
            assert (await session.reply()).awaiting == "user"
            assert (await session.say("One guest")).awaiting == "user"
            await session.leave()
    assert (session.result.on_fleet, session.result.ending) == (True, "left")
    expected = await run_directly(build_chat, ["Kyoto", "Two nights", "One guest", "goodbye"])
    assert (await read_texts(waiting.episode))[:-1] == expected[:-2]
    await assert_replays(waiting.episode, team)
