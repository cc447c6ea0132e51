import os
import random

import httpx
import pytest

import fabula
from fabula import testing
from fabula.agents.messages import Plan, Reply, Said
from fabula.agents.story.pacing import ModelPacing, Pacing
from support.actors import FunctionActor, Go
from support.refund_program import run_agent


def test_act_returns_sent_messages_final_state_and_requests():
    result = testing.act(
        ModelPacing, Said("hello"), Reply(1, "Rain."), answers=["not JSON", {"stagnation": [], "level": 3}]
    )
    assert (result.sent[0].level, result.state.pace, len(result.requests)) == (3, result.sent[0], 2)
    assert "User: hello" in result.requests[0].texts["user"]


def test_act_rejects_exhausted_answers_and_unsubscribed_messages():
    with pytest.raises(fabula.FabulaError, match="`answers` is exhausted"):
        testing.act(ModelPacing, Reply(1, "Rain."))
    with pytest.raises(AssertionError, match="does not subscribe to Plan"):
        testing.act(Pacing, Plan((), (), "", "steady"), Reply(1, "Rain."))


def test_assert_replays_detects_unseeded_randomness():
    async def generate_unseeded_text(context):
        return str(random.random())

    actor = FunctionActor(generate_unseeded_text)
    with testing.temporary_home():
        result = fabula.run_cast({"doer": actor}, [Go()])
        with pytest.raises(AssertionError, match=r"diverges at event 0\.doer\.1"):
            testing.assert_replays(result.episode, actor)
    assert fabula.ls() == []


def triage(task, name="triage"):
    with httpx.Client(base_url=os.environ["OPENAI_BASE_URL"], verify=False) as client:  # it loads no certificates
        return run_agent(client, name, task)


def triage_with_a_fault(task):
    return triage(task, "tone" if task == "Order 0" else "triage")


@fabula.measure(0, 1, step=1)
def is_yes(trial):
    return trial.output == "yes"


def test_assert_no_worse_shows_the_regression_and_uses_its_own_store(refund_provider):
    with pytest.raises(AssertionError, match="too little evidence") as failure:
        testing.assert_no_worse(
            triage, triage_with_a_fault, tasks=["Order 0", "Order 1"], on=is_yes, margin=0.1, repeats=1
        )
    lines = str(failure.value).splitlines()
    assert "95% interval: -0.500 [" in lines[1] and "  1.000 → 0.000  Order 0" in lines
    assert "+You are the tone agent." in lines
    assert fabula.ls() == []


def test_assert_no_worse_passes_with_enough_evidence_but_not_for_equally_broken_versions(refund_provider, monkeypatch):
    monkeypatch.setenv("FABULA_KEEP_TEST_EPISODES", "1")
    options = {"tasks": ["Order 1", "Order 2", "Order 3"], "margin": 0.7, "repeats": 1}
    assert testing.assert_no_worse(triage, triage_with_a_fault, on=is_yes, **options).effect == 0
    with pytest.raises(AssertionError, match="every run has the worst value"):
        testing.assert_no_worse(triage, triage_with_a_fault, on=lambda trial: trial.output == "typo", **options)


def test_assert_no_worse_rejects_an_invalid_margin_and_a_stand_in_judge_before_any_call(refund_provider):
    with pytest.raises(fabula.BadInput, match="`margin=` is -1"):
        testing.assert_no_worse(triage, triage_with_a_fault, tasks=["Order 1"], on=is_yes, margin=-1)
    with pytest.raises(AssertionError, match="The judge is the offline stand-in"):
        testing.assert_no_worse(triage, triage_with_a_fault, tasks=["Order 1"], on="judge:Is it right?", margin=0.1)
    assert not refund_provider.requests
