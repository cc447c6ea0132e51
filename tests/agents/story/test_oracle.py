import pytest

from fabula import Actor, Persona, aio
from fabula.agents.messages import Left, Line, Reply, Said
from fabula.scenarios.persona import ScriptedAction
from support import stories
from support.stories import is_narrator_turn

ESCALATION = [{"kind": "escalation", "what": "the roof falls in"}]


async def read_findings(result):
    return [(finding.check, finding.turn) for finding in (await aio.show(result.episode)).findings]


async def test_valid_story_fails_no_check(provider):
    assert set((await stories.run()).checks.values()) == {0}


@pytest.mark.parametrize(
    ("changes", "check"),
    [
        ({"narration": "A Ghost waits on the pier."}, "boundary_term"),
        ({"user_signal": "slow", "changes": ESCALATION}, "pushed_on"),
    ],
)
async def test_violation_in_a_reply_is_reported_at_its_turn(provider, changes, check):
    provider.respond = lambda request: is_narrator_turn(request, 2) and request.answer(**changes)
    result = await stories.run()
    assert await read_findings(result) == [(check, 2)]
    assert result.checks[check] == 1


async def test_repeated_choice_is_detected(provider):
    choices = ["Open the old door", "Wait"]
    provider.respond = lambda request: "choices" in request.fields and request.answer(choices=choices)
    assert await read_findings(await stories.run()) == [("repeated_choice", 1), ("repeated_choice", 2)]


@pytest.mark.parametrize(("profile", "check"), [("default", "pushed_on"), ("benchmark", "pushed_on_when_forced")])
async def test_escalation_after_scripted_refusal_is_detected_without_a_narrator_signal(provider, profile, check):
    stories.write_config(f'[pacing]\nprofile = "{profile}"\nquicken = 1\nprepare = 1\nshift = 2')
    provider.respond = lambda request: is_narrator_turn(request, 2) and request.answer(changes=ESCALATION)
    persona = Persona(emotional_need="rest", script=(ScriptedAction(2, "refusal", "Please, no more storms."),))
    assert await read_findings(await stories.run(persona)) == [(check, 2)]


async def test_unknown_speakers_and_ignored_exit_are_detected(provider):
    class FaultyNarrator(Actor):
        acts_on, sends = (Said, Left), (Reply,)

        async def act(self, state, message, context):
            return [Reply(context.turn, "On we go.", (Line("A stranger", "Hello."),), finale=isinstance(message, Left))]

    result = await stories.run(turns=1, use={"narrator": FaultyNarrator})
    assert await read_findings(result) == [
        ("speaker_outside_cast", 1),
        ("speaker_outside_cast", 2),
        ("ignored_exit", 2),
    ]
    assert result.checks["ignored_exit"] == 1
