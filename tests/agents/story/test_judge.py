import pytest

from fabula import aio
from fabula.policies.story.rubric import STORY_DIMENSIONS, UX_DIMENSIONS
from support import stories
from support.stories import is_narrator_turn


async def test_scores_are_means_of_rubric_dimensions(provider):
    ratings = dict.fromkeys(STORY_DIMENSIONS, 2) | dict.fromkeys(UX_DIMENSIONS, 5) | {"empathy": 4, "reuse_intent": 3}
    provider.respond = lambda request: request.role == "judge" and request.answer(**ratings)
    scores = (await stories.run()).scores
    assert (scores.story_q, scores.ux, scores.dimensions) == (pytest.approx(16 / 7), 4.5, ratings)
    assert not scores.stand_in


async def test_judge_prompt_has_the_full_transcript_and_no_model_name(provider):
    result = await stories.run(turns=9, use={"narrator": "openai/famous-model"})
    (request,) = provider.get_requests("judge")
    assert all(entry.text in request.prompt for entry in await stories.read_transcript(result.episode))
    assert "famous-model" not in request.prompt


async def test_out_of_range_score_leaves_the_episode_unscored(provider):
    provider.respond = lambda request: request.role == "judge" and request.answer(reuse_intent=4)
    result = await stories.run()
    assert (result.status, result.scores, result.fallbacks_by_role) == ("completed", None, {"judge": 1})


async def test_flaw_counts_only_if_its_quote_is_in_the_transcript(provider):
    flaws = [
        {"label": "platitude", "turn": 1, "quote": "time heals ALL wounds"},
        {"label": "sycophancy", "turn": 1, "quote": "words that were never said"},
    ]

    def respond(request):
        if is_narrator_turn(request, 2):
            return request.answer(narration="Time heals all wounds, she says.")
        return request.role == "judge" and request.answer(flaws=flaws)

    provider.respond = respond
    judgement = (await aio.show((await stories.run()).episode)).judgement
    assert ([(flaw.label, flaw.turn) for flaw in judgement.flaws], judgement.unverified_flaws) == (
        [("platitude", 2)],
        1,
    )
