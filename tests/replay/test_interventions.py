import asyncio
from pathlib import Path

import pytest

from fabula import Actor, BadInput, FabulaError, aio, do
from fabula.agents.messages import Reply, Said
from support import stories
from support.servers import wait_until_async
from support.stories import MOCK, is_narrator_turn, read_transcript

PLAN = {"tensions": [], "interests": [], "strategy": "MARKER", "pacing": "steady"}


@pytest.fixture
async def parent(provider):
    provider.never_repeats = True
    result = await stories.run(turns=5)
    provider.requests.clear()
    return result.episode


def get_narrator_prompt(provider, turn):
    return next(request.prompt for request in provider.requests if is_narrator_turn(request, turn))


@pytest.mark.parametrize(
    "intervention",
    [
        do.Say("MARKER", turn=3),
        do.Edit({"text": "MARKER"}, event="3.user.1"),
        do.Edit({"story.goal": "MARKER"}, event="2.memory.1"),
        do.Edit({"lines.0.text": "MARKER"}, role="narrator", type="reply", turn=2),
        do.Insert("plan", PLAN, turn=3),
        do.Patch("narrator", {"memory.summary": "MARKER"}, turn=3),
        do.World({"setting.period": "MARKER"}, turn=3),
        do.Prompt("narrator", "MARKER", turn=3),
        do.Prompt("narrator", "MARKER", find="Prefer one exact detail", turn=3),
        do.Force(event="2.planning.call1", set={"strategy": "MARKER"}),
        do.Force(event="3.user.1", text='{"private_note": "x", "message": "MARKER"}'),
    ],
    ids=lambda intervention: type(intervention).__name__,
)
async def test_each_kind_takes_effect_at_its_turn_and_replays(provider, parent, intervention):
    fork = await aio.fork(parent, intervention)
    assert (fork.status, fork.unapplied, len(fork.interventions)) == ("completed", [], 1)
    assert provider.get_requests("narrator")[0].prompt == get_narrator_prompt(provider, 3)
    assert "MARKER" in get_narrator_prompt(provider, 3)
    assert (await aio.verify(fork.episode)).divergence is None


async def test_first_input_and_world_can_be_changed_in_turn_0(provider, parent):
    fork = await aio.fork(parent, do.Edit({"seed": "MARKER"}, event="0.bus.1"))
    assert "MARKER" in provider.requests[0].prompt
    second_fork = await aio.fork(fork.episode, do.World({"setting.period": "the ice age"}), at=0)
    assert all(part in provider.get_requests("narrator")[-1].prompt for part in ("MARKER", "the ice age"))
    assert (await aio.verify(second_fork.episode)).identical


async def test_dropped_message_is_not_delivered(provider, parent):
    fork = await aio.fork(parent, do.Drop(event="2.planning.1"))
    assert "<plan>" not in get_narrator_prompt(provider, 3)
    assert (await aio.verify(fork.episode)).identical


async def test_resample_sends_one_new_call_per_draw(provider, parent):
    draws = [await aio.fork(parent, do.Resample(event="5.narrator.call1", draw=draw)) for draw in (1, 2, 1)]
    assert [fork.model_calls for fork in draws] == [2, 2, 0]
    assert provider.get_requests("narrator")[0].body == provider.get_requests("narrator")[1].body
    assert len({(await read_transcript(episode))[-1] for episode in (parent, *(fork.episode for fork in draws))}) == 3


async def test_forced_answer_is_marked_and_not_reused_as_model_response(provider, parent):
    forced = await aio.fork(parent, do.Force(event="5.narrator.1", set={"narration": "Forced."}))
    assert [row.source for row in (await aio.show(forced.episode, 5)).calls] == ["forced", "sent"]
    assert await read_transcript((await aio.fork(parent, at=5)).episode) == await read_transcript(parent)


async def test_settings_apply_from_their_turn(provider, parent):
    fork = await aio.fork(parent, do.Setting({"turns": "7", "narrator.temperature": "0.2", "pacing.quicken": 1}), at=4)
    assert fork.turns == 7
    assert {request.body["temperature"] for request in provider.get_requests("narrator")} == {0.2}


async def test_role_can_be_disabled_and_reenabled(provider, parent):
    fork = await aio.fork(parent, [do.Off("memory", turn=2), do.Use("memory", "layered", turn=4)])
    assert [event.turn for event in await stories.read_events(fork.episode, "remembered")] == [4]
    assert provider.get_requests("memory")[0].body["model"] == "mock", (
        "the role must use the episode's model, not the current default"
    )
    assert (await aio.verify(fork.episode)).identical
    with pytest.raises(BadInput, match="off at that turn"):
        await aio.state(fork.episode, "memory", 3)


@pytest.mark.parametrize("role", ["pacing", "oracle"])
async def test_rule_based_role_can_use_a_model(provider, parent, role):
    fork = await aio.fork(parent, use={role: MOCK}, at=3)
    assert (fork.status, fork.fallbacks) == ("completed", 0)
    assert len(provider.get_requests(role)) == {"pacing": 2, "oracle": 1}[role]


async def test_unmatched_intervention_is_reported_as_unapplied(parent):
    fork = await aio.fork(parent, do.Drop(role="pacing", type="shift_missed", turn=2))
    assert fork.unapplied == fork.interventions


@pytest.mark.parametrize(
    ("intervention", "at", "message"),
    [
        (do.Off("memry"), 2, "did you mean 'memory'"),
        (do.Off("narrator"), 2, "cannot be switched off"),
        (do.Use("architect", "offline"), 2, "works only in turn 0"),
        (do.Use("judge", "anthropic/none"), 2, "set ANTHROPIC_API_KEY"),
        (do.Say("x"), None, "needs a turn"),
        (do.Say("x"), 9, "give 0 to 5"),
        (do.Say("x"), 0, "from turn 1 on"),
        (do.Say("x", turn=9), 2, "the story ends at turn 5"),
        (do.Say("x"), "2.memory.1", "middle of turn 2"),
        (do.Say(5), 2, "text: expected text"),
        (do.Edit({"x": 1}, event="2.memory.7"), None, "the choices are .*2.memory.1"),
        (
            do.Edit({"story.gaol": "x"}, event="2.memory.1"),
            None,
            "no field 'gaol'; the choices are just_happened, goal",
        ),
        (do.Edit({"summary_turn": "soon"}, event="2.memory.1"), None, "Expected `int`"),
        (do.Edit({"lines.9.text": "x"}, event="2.narrator.1"), None, "not a zero-based index into a list of 1"),
        (do.Edit({"summary": "x"}, event="2.memory.1"), 3, "could never be changed"),
        (do.Edit({"narration": "x"}, event="2.narrator.1"), "2.memory.1", "after what is to be changed"),
        (do.Edit({"x": 1}, event="2.memory.call1"), None, "not a message"),
        (do.Drop(event="2.narrator.1"), None, "could not go on"),
        (do.Edit({"finale": True}, event="2.narrator.1"), None, "finale of a reply cannot be edited"),
        (do.Prompt("architect", "x"), 2, "works only in turn 0"),
        (do.Setting({"architect.temperature": 1}), 2, "works only in turn 0"),
        (do.Setting({"turns": 1}), 3, "give 3 or more"),
        (do.Say("x"), 2.5, "there is no turn 2.5"),
        (do.Drop(role="memory", type="plan"), 2, "the choices are remembered"),
        (do.Insert("said", {"text": "x"}), 2, "no actor would hear"),
        (do.Insert("plan", {"strategy": "x"}), 2, "missing required field"),
        (do.Insert("plan", PLAN | {"colour": 1}), 2, "no field 'colour'"),
        (do.Patch("pacing", {"missed": "perhaps"}), 2, "Expected `bool`"),
        (do.World({"weather": "rain"}), 2, "the choices are foundation, setting"),
        (do.Setting({"pacing.shift": 2}), 2, "out of order"),
        (do.Setting({"intake": True}), 2, "no setting 'intake'"),
        (do.Prompt("narrator", "x", find="not in there"), 2, "in no prompt"),
        (do.Prompt("pacing", "x"), 2, "calls no model"),
        (do.Force(event="2.narrator.call1", text="Plain prose."), None, "must be JSON"),
        (do.Force(event="2.narrator.call1", set={"user_signal": "glee"}), None, "is not one of"),
        (do.Resample(role="artifact"), 2, "makes no call in turn 2; the choices are 1, 4"),
        ({"do": "shout"}, 2, "unknown kind 'shout'"),
    ],
)
async def test_invalid_intervention_is_rejected_before_any_call(
    provider, parent, monkeypatch, intervention, at, message
):
    monkeypatch.delenv("ANTHROPIC_BASE_URL")
    with pytest.raises(BadInput, match=message):
        await aio.fork(parent, intervention, at=at)
    assert (provider.requests, len(await aio.ls())) == ([], 1)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("do.yaml", "- do: say\n  turn: 3\n  text: 你好\n- {do: off, role: memory}\n"),
        (
            "do.yaml",
            "\ufeffInterventions:\r\n- DO: Say\r\n  Turn: '3'\r\n  Text: 你好\r\n-\r\n- Do: OFF\r\n  Role: Memory\r\n",
        ),
        ("do.json", '[{"do": "say", "turn": 3, "text": "你好"}, {"do": "off", "role": "memory"}]'),
        (
            "do.toml",
            '[[interventions]]\ndo = "say"\nturn = 3\ntext = "你好"\n[[interventions]]\ndo = "off"\nrole = "memory"',
        ),
    ],
)
async def test_intervention_file_gives_same_fork_as_python_api(parent, name, content):
    expected = await aio.fork(parent, [do.Say("你好", turn=3), do.Off("memory")])
    Path(name).write_text(content, newline="")
    fork = await aio.fork(parent, name)
    assert (fork.model_calls, await read_transcript(fork.episode)) == (0, await read_transcript(expected.episode))


async def test_intervention_file_cannot_import_code(parent):
    Path("do.yaml").write_text("{do: use, role: memory, actor: 'this:s'}")
    with pytest.raises(BadInput, match="cannot cause an import"):
        await aio.fork(parent, "do.yaml")


async def test_live_episode_applies_interventions_between_turns_and_replays(provider):
    provider.never_repeats = True
    provider.delay_s = lambda request: 0.3 * is_narrator_turn(request, 2)
    run_task = asyncio.create_task(stories.run(turns=6))
    await wait_until_async(lambda: len(provider.get_requests("narrator")) == 2)
    changes = [do.Say("MARKER"), do.Use("narrator", "openai/other"), do.Insert("plan", PLAN, turn=5)]
    assert (await aio.intervene("last", changes)).turn == 3
    result = await run_task
    assert (result.status, result.unapplied) == ("completed", [])
    assert [request.body["model"] for request in provider.get_requests("narrator")] == ["mock"] * 2 + ["other"] * 4
    assert "<latest_message>\nMARKER" in get_narrator_prompt(provider, 3) and "message: MARKER" in get_narrator_prompt(
        provider, 5
    )
    assert (await aio.verify(result.episode)).divergence is None
    unmodified_fork = await aio.fork(result.episode, at=1)
    assert (unmodified_fork.model_calls, await read_transcript(unmodified_fork.episode)) == (
        0,
        await read_transcript(result.episode),
    )


async def test_interactive_episode_applies_intervention_immediately_or_on_resume(provider):
    async with aio.play("a walk", model=MOCK) as story:
        await story.reply()
        assert (await aio.intervene("last", do.World({"setting.period": "MARKER"}))).turn == 1
        with pytest.raises(BadInput, match="will type their own words"):
            await aio.intervene("last", say="x")
        await story.say("1")
    assert (await aio.intervene("last", use={"narrator": "openai/other"})).turn is None
    async with aio.play_on("last") as story:
        await story.say("1")
    assert "MARKER" in get_narrator_prompt(provider, 1)
    assert [request.body["model"] for request in provider.get_requests("narrator")] == ["mock", "other"]
    assert (await aio.verify("last")).identical


async def test_live_episode_rejects_invalid_intervention_and_continues(provider):
    provider.delay_s = lambda request: 0.3 * (request.role == "narrator")
    run_task = asyncio.create_task(stories.run())
    await wait_until_async(lambda: provider.get_requests("narrator"))
    with pytest.raises(BadInput, match=r"refused: .*`allow=support\.actors:SilentActor`"):
        await aio.intervene("last", use={"oracle": "support.actors:SilentActor"})
    await wait_until_async(lambda: len(provider.get_requests("narrator")) == 3)
    with pytest.raises(FabulaError, match="ended before another turn"):
        await aio.intervene("last", use={"memory": "off"})
    assert (await run_task).status == "completed"


async def test_world_without_other_characters_completes(parent):
    fork = await aio.fork(parent, do.World({"characters.others": []}, turn=4), model="offline")
    assert (fork.status, fork.fallbacks) == ("completed", 0)


async def test_event_causes_include_only_interventions_on_its_actor(parent):
    changes = [do.Prompt("narrator", "Z"), do.Patch("narrator", {"memory.summary": "Q"}), do.Prompt("judge", "Y")]
    fork = await aio.fork(parent, changes, at=2)
    causes = [
        event.body.description for event in await aio.why(fork.episode, "2.narrator.1") if event.type == "intervened"
    ]
    assert sorted(causes) == sorted(fork.interventions[:2])


async def test_invalid_actor_is_rejected_without_creating_fork(parent):
    class NonTupleActsOn(Actor):
        acts_on = Reply

    class FailingRemember(Actor):
        hears, acts_on = (Said,), (Reply,)

        def remember(self, state, message):
            return 1 / 0

    for actor, message in (
        (NonTupleActsOn, "`acts_on` must be a tuple"),
        (FailingRemember, "Actor.remember raised ZeroDivisionError"),
    ):
        with pytest.raises(BadInput, match=message):
            await aio.fork(parent, use={"planning": actor}, at=3)
    assert len(await aio.ls()) == 1


async def test_effect_and_ablation_count_fallbacks_of_crashing_treatment(parent):
    class CrashingActor(Actor):
        acts_on = (Reply,)

        async def act(self, state, message, context):
            return 1 / 0

    result = await aio.effect(parent, use={"planning": CrashingActor}, at=5, pairs=2)
    ((reason, count),) = result.fallbacks.items()
    assert reason.startswith("treated: planning (ZeroDivisionError") and count == 2
    (row,) = (await aio.ablate(["kiln"], swap={"planning": CrashingActor}, turns=1)).rows
    assert sum(row.fallbacks.values()) == 2
