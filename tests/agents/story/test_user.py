import pytest

from fabula import Persona, aio
from fabula.agents.messages import Said
from fabula.agents.story.user import build_said
from fabula.scenarios.persona import ScriptedAction, list_builtin_personas, load_persona
from support import stories


async def test_private_notes_and_hidden_traits_reach_only_user_and_judge(provider):
    provider.respond = lambda request: request.role == "user" and request.answer(private_note="a private thought")
    await stories.run()
    for secret in ("a private thought", "Refuses any farewell ritual"):
        assert {request.role for request in provider.requests if secret in request.prompt} == {"user", "judge"}


@pytest.mark.parametrize(("move", "ending", "turns"), [("leave", "left", 3), ("ask_for_ending", "finale", 4)])
async def test_story_ended_early_by_simulated_user_is_scored(provider, move, ending, turns):
    provider.respond = lambda request: request.role == "user" and request.answer(move=move)
    result = await stories.run(turns=10)
    assert (result.status, result.ending, result.turns) == ("completed", ending, turns)
    assert result.scores


async def test_scripted_exit_ends_the_story(provider):
    result = await stories.run(Persona(emotional_need="rest", script=(ScriptedAction(2, "leave", "Enough."),)))
    assert (result.ending, len(provider.get_requests("narrator"))) == ("left", 1)


@pytest.mark.parametrize("name", list_builtin_personas())
async def test_each_builtin_persona_gets_a_story_in_its_language(name):
    result = await aio.run(name, turns=2)
    opening = (await stories.read_transcript(result.episode))[0].text
    assert result.status == "completed"
    assert ("。" in opening) == (load_persona(name).language in ("Chinese", "Japanese"))


def test_choice_is_selected_by_number_or_text():
    choices = ("Open the door", "Wait")
    assert [build_said(text, choices).choice for text in ("2", "２.", "open the door!", "3", "2 dogs")] == (
        [2, 2, 1, None, None]
    )
    assert build_said("2", choices) == Said("Wait", 2)
