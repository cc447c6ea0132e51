"""Logs that the release exported must open, replay, resume and fork. See tests/stored/README.md."""

import json

import msgspec
import pytest

from fabula import aio, do
from fabula.agents.cast import get_settings
from fabula.agents.roles import get_role_settings
from fabula.bus.log.codec import Codec
from fabula.bus.log.events import RECORDS
from support import stories
from support.stored import (
    assert_contains,
    assert_matches_report,
    assert_replays,
    convert_to_json,
    extract_log,
    get_body_types,
    list_logs,
    load_expected,
    parse_events,
)
from support.stored_actors import ALLOWED_CODE, respond_with_tool_call

USER_MESSAGE_TYPES = {"roll", "total"}
# The imported logs have no calls to replay, and the module that the `team` log names is not in the repository.
REPLAYABLE_LOGS = [name for name in list_logs() if not name.startswith("imported-") and name != "team"]


async def import_log(name):
    (result,) = await aio.import_log(extract_log(name))
    return result.episode


async def assert_extends_log(episode, name):
    """Assert that `episode` starts with the events of the log `name`, and replays."""
    stored_events = parse_events(extract_log(name).read_bytes())
    events = parse_events(await stories.read_export(episode))
    assert len(events) > len(stored_events)
    assert_contains(events[: len(stored_events)], stored_events)
    await assert_replays(episode)


@pytest.mark.parametrize("name", list_logs())
async def test_log_gives_the_released_report_states_and_calls(name):
    expected, episode = load_expected(name), await import_log(name)

    assert_matches_report(await aio.show(episode), expected["report"])
    states = {role: await aio.state(episode, role, allow=ALLOWED_CODE) for role in expected["states"]}
    assert_contains(states, expected["states"])
    assert_contains([await aio.call(episode, call["id"]) for call in expected["calls"]], expected["calls"])


@pytest.mark.parametrize("name", [*list_logs(), "example"])
async def test_export_keeps_every_line_of_an_imported_log(name):
    path = stories.EXAMPLE if name == "example" else extract_log(name)
    (result,) = await aio.import_log(path)

    exported = await stories.read_export(result.episode)

    stored_lines = [json.loads(line) for line in path.read_bytes().splitlines()]
    assert_contains([json.loads(line) for line in exported.splitlines()][1:], stored_lines[1:])


@pytest.mark.parametrize("name", list_logs())
def test_every_built_in_event_decodes_to_its_class_without_loss(name):
    """The codec keeps an unknown type as a dict and ignores an unknown field, so neither raises an error."""
    body_types, lines = get_body_types(), extract_log(name).read_bytes().splitlines()
    for line in lines:
        stored = json.loads(line)
        if "body" not in stored or stored["type"] in USER_MESSAGE_TYPES:
            continue
        assert stored["type"] in body_types, f"no class has the type name {stored['type']!r}"
        body_type = body_types[stored["type"]]
        event = Codec([] if body_type in RECORDS else [body_type]).decode(line)
        assert isinstance(event.body, msgspec.Struct)
        assert_contains(event, stored)


@pytest.mark.parametrize("name", list_logs())
async def test_cast_codec_decodes_every_message_and_setting(name):
    events = await stories.read_events(await import_log(name))
    start = events[0].body

    if start.cast != "custom":
        assert [event.id for event in events if isinstance(event.body, dict) and event.role != "epilogue"] == []
    assert_contains(get_settings(start), convert_to_json(start.settings))
    for role_spec in start.roles.values():
        assert_contains(get_role_settings(role_spec), convert_to_json(role_spec.settings))


@pytest.mark.parametrize("name", REPLAYABLE_LOGS)
async def test_log_replays_without_divergence(name):
    await assert_replays(extract_log(name))


@pytest.mark.parametrize(("name", "turn_count"), [("story-suspended", 2), ("story-failed", 2), ("team-suspended", 3)])
async def test_stopped_episode_resumes_to_completion(name, turn_count, provider):
    provider.respond = respond_with_tool_call

    result = await aio.resume(await import_log(name), allow=ALLOWED_CODE)

    assert (result.status, result.turns) == ("completed", turn_count)
    assert result.fallbacks == load_expected(name)["report"]["fallbacks"]
    await assert_extends_log(result.episode, name)


async def test_resumed_team_continues_from_its_recorded_tool_call(provider):
    provider.respond = respond_with_tool_call

    result = await aio.resume(await import_log("team-suspended"), allow=ALLOWED_CODE)

    assert result.model_calls == 2
    assert "Booked in Kyoto" in provider.requests[0].prompt


async def test_paused_story_continues_from_its_last_reply(provider):
    episode = await import_log("story-paused")
    stored_events = parse_events(extract_log("story-paused").read_bytes())
    last_reply = [event for event in stored_events if event["type"] == "reply"][-1]

    async with aio.play_on(episode) as story:
        assert_contains(await story.reply(), last_reply["body"])
        reply = await story.say("Time to go in", finish=True)

    assert (reply.turn, reply.finale, story.result.status, story.result.fallbacks) == (3, True, "completed", 0)
    assert last_reply["body"]["narration"] in provider.get_requests("narrator")[0].prompt
    await assert_extends_log(episode, "story-paused")


async def test_paused_life_episode_continues_from_its_last_reply():
    episode = await import_log("life-paused")

    async with aio.life_play_on(episode) as consultation:
        assert (await consultation.reply()).text == load_expected("life-paused")["report"]["transcript"][-1]["text"]
        await consultation.say("No, nothing")
        await consultation.leave()

    assert (consultation.result.status, consultation.result.fallbacks) == ("completed", 0)
    await assert_extends_log(episode, "life-paused")


@pytest.mark.parametrize("name", [name for name in REPLAYABLE_LOGS if name.startswith(("story", "fork"))])
async def test_story_or_fork_can_be_forked_at_its_last_turn(name, provider):
    expected = load_expected(name)["report"]
    turn = max(expected["turns"], 1)
    provider.respond = respond_with_tool_call

    fork = await aio.fork(await import_log(name), at=turn, allow=ALLOWED_CODE, tools={"*": "pure"})

    # A person's fork pauses if it repeats the parent's replies. Otherwise a simulated user completes it.
    assert fork.status == "completed" or (name, fork.status) == ("story-paused", "paused")
    assert fork.parent == expected["episode"]
    inherited = [entry for entry in await stories.read_transcript(fork.episode) if entry.turn < turn]
    assert_contains(inherited, [entry for entry in expected["transcript"] if entry["turn"] < turn])
    await assert_replays(fork.episode)


@pytest.mark.parametrize(
    ("name", "narration"), [("fork-rewrite", "The kiln has gone cold."), ("fork-override", "The forced narration.")]
)
async def test_stored_intervention_applies_in_a_new_fork(name, narration):
    fork = await aio.fork(await import_log(name), at=1, say="I sweep the floor.")

    assert (fork.status, fork.fallbacks) == ("completed", 0)
    assert {reply.turn: reply.narration for reply in await stories.read_bodies(fork.episode, "reply")}[2] == narration
    await assert_replays(fork.episode)


async def test_stored_patches_apply_in_a_new_fork():
    fork = await aio.fork(await import_log("fork-inject"), at=1, say="I sweep the floor.")

    assert (fork.status, fork.unapplied) == ("completed", [])
    assert (await aio.state(fork.episode, "narrator")).world.setting.period == "1923"
    await assert_replays(fork.episode)


async def test_stored_reconfiguration_applies_in_a_new_fork():
    fork = await aio.fork(await import_log("fork-reconfigure"), at=1, say="I sweep the floor.")

    user_texts = [message.text for message in await stories.read_bodies(fork.episode, "said")]
    assert user_texts[:2] == ["I sweep the floor.", "I put the hammer down."]
    call = await aio.call(fork.episode, "2.narrator.call1")
    assert call.options["temperature"] == 0.3
    assert "Be brief." in call.prompt["system"]
    await assert_replays(fork.episode)


async def test_life_episode_forks_into_a_changed_world():
    fork = await aio.fork(await import_log("life-attributed"), do.World({"weather": "rain"}), at=2)

    assert (fork.status, fork.fallbacks, fork.unapplied) == ("completed", 0, [])
    changes = await stories.read_bodies(fork.episode, "world_changed")
    assert {"weather": "rain"} in [change.variables for change in changes]
    await assert_replays(fork.episode)


@pytest.mark.parametrize("name", ["team-tools", "custom"])
async def test_unchanged_fork_of_user_code_reuses_every_call(name, provider):
    fork = await aio.fork(await import_log(name), at=1, allow=ALLOWED_CODE, tools={"*": "pure"})

    assert (fork.status, provider.requests) == ("completed", [])
    transcript = await stories.read_transcript(fork.episode)
    assert transcript and transcript == await stories.read_transcript(fork.parent)
    await assert_replays(fork.episode)


async def test_imported_chat_can_be_judged(provider):
    fork = await aio.fork(await import_log("imported-chat"), use={"judge": stories.MOCK})

    assert (fork.status, fork.scores.judge) == ("completed", stories.MOCK)
    assert "The boxes stand in the hall" in provider.get_requests("judge")[0].prompt


async def test_new_feedback_is_merged_with_stored_feedback():
    outcome = await aio.feedback(await import_log("life-attributed"), signals={"trust_delta": -0.25})

    assert (outcome.reports, outcome.outcome["regret"], outcome.outcome["trust_delta"]) == (2, 0.8, -0.25)
