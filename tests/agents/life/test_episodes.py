from contextlib import AsyncExitStack

import pytest
from autogen_agentchat.agents import AssistantAgent
from msgspec.structs import replace

from fabula import BadInput, aio, do
from fabula.agents.life.messages import HiddenStateAssigned, HiddenStateInferred, IssueGiven, PlanAssessed
from fabula.agents.life.roles import LIFE_ROLES
from fabula.lab.life.scoring import IssueScorer
from fabula.policies.life.baselines import BASELINES
from fabula.policies.life.issue_generator import generate_builtin_issue
from fabula.policies.life.reply_parser import is_assent
from fabula.scenarios.life.issue import UserState
from support import stories
from support.commands import run_cli_json
from support.servers import wait_until_async
from support.stories import MOCK, read_transcript

ISSUE = generate_builtin_issue("travel", 7, 0)
ALL_ROLES_ON_MODEL = dict.fromkeys(LIFE_ROLES, MOCK)


async def read_actions(episode):
    return [reply.action for reply in await stories.read_bodies(episode, "worded")]


async def test_episode_asks_recommends_revises_commits_and_has_an_outcome():
    result = await aio.run("travel_007")
    kinds = [action.kind for action in await read_actions(result.episode)]
    assert (kinds[0], kinds[-3:]) == ("ask", ["recommend", "revise", "commit"])
    assert (result.status, result.model_calls, len(result.outcome)) == ("completed", 0, 9)
    assert result.verdict.plan[0].replace("_", " ") in await aio.artifact(result.episode, 1)
    assert (await aio.verify(result.episode)).identical
    assert (await aio.diff(result.episode, (await aio.fork(result.episode, at=1)).episode)).first_divergence is None


@pytest.mark.parametrize("policy", ["rules", "always_asks", "one_swap"])
async def test_world_intervention_matches_benchmark_counterfactual(policy):
    first, *counterfactuals = IssueScorer(ISSUE).score_policy(BASELINES[policy]).worlds
    parent = await aio.run(ISSUE, change="none", use={"planning": policy})
    assert tuple(parent.verdict.plan) == first.plan
    for change, expected in zip(ISSUE.counterfactual_bundle, counterfactuals, strict=True):
        fork = await aio.fork(parent.episode, do.World(change.changed_variables), at=parent.turns)
        (assessed,) = await stories.read_bodies(fork.episode, "assessed")
        assert (assessed.plan, assessed.verdict.passes) == (expected.plan, expected.verdict.passes)
        assert assessed.verdict.responds == expected.verdict.responds


async def test_say_role_swap_and_effect_apply_to_life_episodes():
    parent = await aio.run(ISSUE, change="none")
    fork = await aio.fork(parent.episode, at=parent.turns, say="OK, but I have hay fever")
    assert "hay_fever" in (await aio.state(fork.episode, "memory")).belief.user.traits
    assert fork.turns == parent.turns + 1
    effect = await aio.effect(parent.episode, use={"planning": "stated_only"})
    assert (effect.on, effect.high < 0) == ("utility", True)
    with pytest.raises(BadInput, match="world: wether: unknown variable"):
        await aio.fork(parent.episode, do.World({"wether": "rain"}))
    with pytest.raises(BadInput, match="unknown measure 'story_q' for a life episode"):
        await aio.effect(parent.episode, use={"artifact": "off"}, on="story_q")


async def test_every_role_can_use_a_model_and_run_remotely(provider):
    async with aio.worker() as owner, AsyncExitStack() as stack:
        local_result = await aio.run(ISSUE, use=ALL_ROLES_ON_MODEL)
        role_workers = [await stack.enter_async_context(aio.worker(roles=[role])) for role in LIFE_ROLES]
        await wait_until_async(lambda: len(owner._dispatcher.registry.workers) == 1 + len(role_workers))
        remote_result = await aio.run(ISSUE, use=ALL_ROLES_ON_MODEL)
    assert all(worker.info.tally.acts_for_others for worker in role_workers)
    assert (remote_result.status, remote_result.fallbacks, remote_result.verdict) == (
        "completed",
        0,
        local_result.verdict,
    )
    assert await read_transcript(remote_result.episode) == await read_transcript(local_result.episode)
    assert {event.role for event in await stories.read_events(remote_result.episode, "call")} == LIFE_ROLES.keys() - {
        "architect"
    }
    assert (await aio.verify(remote_result.episode)).identical


async def test_model_option_adds_one_narrator_call_per_turn(provider):
    result = await aio.run(ISSUE, model=MOCK)
    calls = [(event.turn, event.role) for event in await stories.read_events(result.episode, "call")]
    assert sorted(calls) == sorted([(result.turns, "judge"), *((turn + 1, "narrator") for turn in range(result.turns))])


@pytest.mark.parametrize("policy", ["zero_shot", "full_history", "retrieval_memory", "metamorphic", "react", "agent"])
async def test_requests_are_independent_of_unrevealed_hidden_state(provider, policy):
    provider.respond = lambda request: "question" in request.fields and request.answer(question="none")
    planner = (lambda client: AssistantAgent("mine", client)) if policy == "agent" else policy
    use = dict.fromkeys(("memory", "pacing", "narrator", "judge", "artifact"), MOCK) | {"planning": planner}
    other_user_state = UserState(("nature", "comfort"), ("hay_fever",), ("value",), "high")
    prompts_by_run = []
    for user in (ISSUE.hidden_user_state, other_user_state):
        provider.requests.clear()
        await aio.run(replace(ISSUE, hidden_user_state=user, counterfactual_bundle=()), use=use, model=MOCK)
        prompts_by_run.append(sorted(request.prompt for request in provider.requests))
    assert prompts_by_run[0] == prompts_by_run[1] and len(prompts_by_run[0]) > 1


def test_only_architect_user_and_oracle_subscribe_to_hidden_messages():
    subscribers = {
        role
        for role, spec in LIFE_ROLES.items()
        for actor in spec.actors.values()
        for message_type in (*actor.hears, *actor.acts_on)
        if message_type in (HiddenStateAssigned, HiddenStateInferred, IssueGiven, PlanAssessed)
    }
    assert subscribers == {"architect", "user", "oracle"}


async def test_markup_in_goal_is_escaped_in_plan_page():
    result = await aio.run(goal="A quiet trip <script>alert(1)</script>")
    (artifact,) = await stories.read_bodies(result.episode, "artifact_made")
    assert "&lt;script&gt;" in artifact.html and "<script>" not in artifact.html


@pytest.mark.parametrize(
    ("options", "expected_error"),
    [
        ({"change": "cf_nothing"}, "`change=`: unknown counterfactual"),
        ({"turns": 3}, "`turns=` does not apply to a life episode"),
        ({"use": {"memory": "off"}}, "memory cannot be switched off"),
        ({"habits": "missing.yaml"}, "missing.yaml: No such file"),
    ],
)
async def test_invalid_options_are_rejected_before_anything_is_stored(options, expected_error):
    with pytest.raises(BadInput, match=expected_error):
        await aio.run("travel_007", **options)
    assert await aio.ls() == []


async def test_human_episode_resumes_and_is_attributed_with_a_substitute_user_built_from_feedback():
    first = run_cli_json("life", "play", "A trip in nature, where I see how the locals live", stdin="Nothing else\n")
    assert (first["status"], first["verdict"]) == ("paused", None)
    async with aio.life_play_on(first["episode"]) as session:
        cheaper = await session.say("Yes, but my budget is now 500")
        assert cheaper.action.kind == "revise" and "of your 500" in cheaper.text
    resumed = run_cli_json("resume", "last", stdin="yes please\n")
    assert (resumed["status"], resumed["outcome"], resumed["verdict"]["plan"]) == (
        "completed",
        None,
        list(cheaper.action.plan),
    )
    with pytest.raises(BadInput, match="has no outcome yet"):
        await aio.attribute(resumed["episode"])
    await aio.feedback(resumed["episode"], "My knees hurt and we gave up on day two")
    attribution = await aio.attribute(resumed["episode"])
    assert (attribution.causes, (await aio.show(attribution.evidence[0])).user_stand_in) == (
        ["missing_or_bad_clarification"],
        True,
    )
    assert (await aio.verify(resumed["episode"])).identical and (await aio.verify(attribution.evidence[1])).identical


def test_is_assent_accepts_only_unqualified_assent():
    assert all(map(is_assent, ["Yes, go ahead.", "sounds great!", "Let’s do it", "好的，就这样吧", "ok thanks"]))
    assert not any(
        map(is_assent, ["yes but not the bicycle", "ok wait, no", "好贵", "is it good?", "not good", "thanks"])
    )


async def test_human_player_rejects_an_option_requests_a_cheaper_plan_and_leaves():
    async with aio.life_play("A quiet trip in nature, at a slow pace") as session:
        first = (await session.reply()).action.plan
        second = await session.say(f"yes but not the {first[-1].replace('_', ' ')}")
        assert second.action.kind == "revise" and first[-1] not in second.action.plan
        assert (await session.say("That is too expensive")).action.plan != second.action.plan
        await session.leave()
    assert (session.result.status, session.result.ending, session.result.verdict) == ("completed", "left", None)
