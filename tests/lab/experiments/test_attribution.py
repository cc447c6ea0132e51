import csv
import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, strategies as st
from msgspec.structs import replace

from fabula import BadInput, aio, life
from fabula.agents.life.outcomes import build_critic_record
from fabula.bus.log.history import History
from fabula.engine.logs import load_log
from fabula.lab.life.repairs import build_repair
from fabula.lab.life.simulated_replays import simulate_example
from fabula.lab.life.trajectories import HABIT_FIELD_BY_FACTOR, generate_trajectories
from fabula.policies.credit.shapley import compute_shapley_weights
from fabula.policies.life import factors, updates
from fabula.policies.life.feedback_parser import extract_signals
from fabula.policies.life.outcomes import Signals, compute_utility
from support import known_shapley, planted, stories
from support.commands import run_cli, run_cli_error, run_cli_json
from support.life import build_knee_pain_issue
from support.stories import MOCK

KNEE_PAIN_FEEDBACK = "my knees hurt and we gave up on day two"
EXAMPLES = list(map(simulate_example, generate_trajectories(["travel", "shopping"], 50, "for the tests")))


def test_utility_is_weighted_sum_of_reported_signals():
    all_signals = Signals(1, 1, 2, 0.5, 0.4, -0.2, 1, 1)
    assert compute_utility(all_signals) == pytest.approx(0.2 + 0.3 * 0.4 - 0.15 * 0.2 + 0.1 - 0.3 * 0.5 - 0.05 - 0.1)
    assert (compute_utility(Signals(regret=1)), compute_utility(Signals(explicit_satisfaction=3))) == (-0.3, None)


async def test_partial_contradictory_and_repeated_feedback_is_stored_for_archived_story():
    episode = (await aio.run(turns=1)).episode
    await aio.archive(older_than_s=0)
    Path("fabula.toml").write_text("[utility]\nregret = 1")
    first = await aio.feedback(episode, signals={"Regret": "0,8", "adoption": "no"})
    assert (first.outcome, first.utility, "trust_delta" in first.missing) == (
        {"adoption": 0, "regret": 0.8},
        -0.8,
        True,
    )
    second = await aio.feedback(episode, "其实我不后悔，下次还会用")
    assert (second.outcome["regret"], second.outcome["reengagement"], second.contradicted) == (0, 1, ["regret"])
    third = await aio.feedback(episode, signals={"regret": 0.8, "adoption": False})
    assert (third.is_repeat, third.reports, third.outcome) == (True, 3, second.outcome)
    assert len((await aio.show(episode)).feedback) == 3 and (await aio.verify(episode)).identical
    assert (await aio.show((await aio.fork(episode)).episode)).feedback == []
    await aio.export_log(episode, "with-feedback.jsonl")
    assert len((await aio.show("with-feedback.jsonl")).feedback) == 3


async def test_explicit_signals_override_signals_extracted_by_model(provider):
    episode = (await aio.run("travel_007")).episode
    provider.respond = lambda request: request.answer(
        **dict.fromkeys(request.fields, "none")
        | {"regret": "high", "adoption": "yes", "explicit_satisfaction": 0, "about": []}
    )
    feedback = await aio.feedback(episode, "Hm.", {"adoption": 0}, model=MOCK)
    assert (feedback.reader, feedback.read) == (MOCK, {"adoption": 0, "regret": 0.9})


async def test_invalid_feedback_is_rejected_with_cause():
    async with aio.play("A lighthouse") as story:
        await story.reply()
    assert "is paused, not completed" in run_cli_error("feedback", "last", "Nice")
    assert "regret: expected a number <= 1" in run_cli_error("feedback", "last", "--signal", "regret=7")
    assert "did you mean 'regret'" in run_cli_error("feedback", "last", "--signal", "regrett=1")


async def test_knee_pain_is_attributed_to_missing_clarification_and_only_that_is_repaired():
    episode = (await build_knee_pain_issue()).episode
    await aio.feedback(episode, KNEE_PAIN_FEEDBACK)
    finding = run_cli_json("attribute", episode)
    assert (finding["causes"], finding["needs_human_review"]) == ([factors.CLARIFICATION], False)
    assert finding["preventability_intervals"][factors.CLARIFICATION][0] > 0 and finding["controllability"] > 0.9
    assert sum(finding["responsibility"].values()) == pytest.approx(1, abs=0.001)
    clarified_episode = next(fork["episode"] for fork in finding["forks"] if fork["factors"] == [factors.CLARIFICATION])
    assert any("膝盖" in entry.text for entry in (await aio.show(clarified_episode)).transcript[:-1])
    assert (await aio.verify(clarified_episode)).identical and (await aio.verify(episode)).identical
    assert (await aio.attribute(episode)).evidence == finding["evidence"], "a second attribution must reuse the replays"
    run_cli("life", "repair", episode, "--out", "habits.yaml", "--data", "data.jsonl")
    assert Path("habits.yaml").read_text() == "ask_above: {health: 0.12}\n"
    assert json.loads(Path("data.jsonl").read_text())["kind"] == "ask_policy"
    before, after = [(await build_knee_pain_issue(habits=habits)).verdict for habits in (None, "habits.yaml")]
    assert "hidden_constraint_violation" in set(before.failures) - set(after.failures)


async def test_critic_reports_exhausted_budget_and_finds_no_cause_for_good_outcome():
    finding = await aio.attribute((await build_knee_pain_issue()).episode, budget=2)
    assert (finding.causes, finding.needs_human_review, finding.replays, "budget ended" in finding.note) == (
        [],
        True,
        2,
        True,
    )
    with pytest.raises(BadInput, match="not sure of the cause"):
        await aio.life_repair("last")
    passing_result = await aio.run("travel_007", change="none")
    assert passing_result.verdict.passes and (await aio.attribute(passing_result.episode)).causes == []


async def test_critic_record_does_not_depend_on_hidden_events():
    log, _ = await load_log((await build_knee_pain_issue()).episode)
    visible_events = [
        event for event in log.history.events if event.type not in ("issue_given", "confided", "assessed")
    ]
    assert len(visible_events) == len(log.history.events) - 3
    assert build_critic_record(History(visible_events)) == build_critic_record(log.history)


@given(st.integers(1, 5).flatmap(lambda n: st.lists(st.floats(-9, 9), min_size=2**n, max_size=2**n)))
def test_shapley_values_sum_to_total_gain(values):
    shapley_values = compute_shapley_weights(len(values).bit_length() - 1) @ np.array(values)
    assert shapley_values.sum() == pytest.approx(values[-1] - values[0], abs=1e-9)


async def test_known_shapley_values_and_interactions_are_recovered_on_custom_cast():
    episode = (await aio.run_cast(known_shapley.ACTORS, [known_shapley.Begun(0.05)])).episode
    options = {"factors": known_shapley.FACTORS, "allow": known_shapley.ACTORS.values()}
    finding = await aio.attribute(episode, on=known_shapley.score, **options)
    for name, (low, high) in finding.shapley_intervals.items():
        assert low <= known_shapley.SHAPLEY[name] <= high < low + 0.3
    assert {(interaction.factors, interaction.kind) for interaction in finding.interactions} == {
        (("either", "or"), "either_will_do"),
        (("both", "needed"), "both_are_needed"),
    }
    assert set(finding.causes) == known_shapley.SHAPLEY.keys() - {"idle"}
    with pytest.raises(BadInput, match="give `on=module:function`"):
        await aio.attribute(episode, **options)


@pytest.mark.parametrize(("kind", "role", "turn"), list(zip(planted.KINDS, planted.FIELDS, (1, 2, 2), strict=True)))
async def test_injected_story_fault_is_attributed_to_its_role_and_turn(provider, kind, role, turn):
    episode, code = await planted.run_faulty_story(provider, kind, role, turn, turns=3)
    stories.write_config("[limits]\nconcurrency = 64")
    finding = await aio.attribute(episode, allow=code, on=lambda trial: planted.POISON not in str(trial.transcript))
    assert (finding.culprit.role, finding.culprit.turn, finding.needs_human_review) == (role, turn, False)
    assert finding.preventability == {role: 1} and finding.replays < 40


async def test_replays_are_reused_only_for_the_same_judge_model(provider):
    episode, findings = (await aio.run(turns=1, model=MOCK)).episode, []
    for model in (MOCK, MOCK, "offline"):
        Path("fabula.toml").write_text(f'[roles.judge]\nmodel = "{model}"')
        findings.append(await aio.attribute(episode, on="judge:Is the story kind?", budget=2))
    first, repeated, offline = findings
    assert first.evidence == repeated.evidence and set(first.evidence).isdisjoint(offline.evidence)
    assert (first.replays, first.stand_in, offline.stand_in) == (2, False, True)


async def test_imported_trajectory_gets_estimate_marked_as_lacking_replay_evidence():
    steps = [
        {"t": 0, "action": "recommend", "content": "A long hike", "uncertainty": {"health": 0.8}},
        {"t": 1, "action": "commit", "content": "Booked"},
    ]
    outcome = {"adoption": 0, "regret": 0.7, "goal_progress": 0.3, "complaint_or_undo": 1}
    trajectory = {"trajectory_id": "t1", "agent_actions": steps, "delayed_outcome": outcome}
    findings = []
    for causes in ({}, {"stale_memory": 1}):
        Path("t.json").write_text(json.dumps(trajectory | {"ground_truth_or_human_causes": causes}))
        findings.append(await aio.attribute((await aio.import_log("t.json"))[0].episode))
    assert findings[0].responsibility == findings[1].responsibility
    assert (findings[0].replays, findings[0].needs_human_review, "no replay evidence" in findings[0].note) == (
        0,
        True,
        True,
    )
    assert next(iter(findings[0].responsibility)) == factors.CLARIFICATION
    assert "has no world to fork" in run_cli_error("fork", "last", "--world", "budget=5")
    assert "no habits to repair" in run_cli_error("life", "repair", "last")
    Path("t.json").write_text(json.dumps(trajectory | {"delayed_outcome": {"regret": 2}}))
    with pytest.raises(BadInput, match="trajectory 1: delayed_outcome: regret"):
        await aio.import_log("t.json")


@pytest.mark.parametrize("factor", factors.AGENT_FACTORS)
def test_each_update_changes_only_its_own_habit(factor):
    trajectory, record = next(example for example in EXAMPLES if factor in example.trajectory.causes)
    updated_habits = updates.apply_examples(
        trajectory.habits, updates.build_examples(factor, record, trajectory.habits)
    )
    assert [
        name
        for name in HABIT_FIELD_BY_FACTOR.values()
        if getattr(updated_habits, name) != getattr(trajectory.habits, name)
    ] == [HABIT_FIELD_BY_FACTOR[factor]]


def test_gate_rejects_harmful_update_and_external_factors_update_nothing():
    record = next(
        example.record
        for example in EXAMPLES
        if example.record.view.domain.name == "travel"
        and "quiet" in example.record.stated_preferences
        and not any(example.record.misread_preferences)
    )
    record = record._replace(
        feedback_texts=("I want to see the famous sights.",),
        view=replace(record.view, said=(), goal="I want somewhere quiet.", context=type(record.view.context)()),
    )
    repair = build_repair(
        "ep", record, [factors.PREFERENCE, *factors.EXTERNAL_FACTORS], life.Habits(), life.Habits(), []
    )
    assert [update.why_not for update in repair.updates] == ["the gate refused it", *["it is nobody's fault"] * 2]
    assert (repair.habits, repair.preference_pairs_jsonl) == (life.Habits(), b"")


async def test_review_sheet_causes_are_compared_with_critic_causes():
    failed, unattributed = [(await build_knee_pain_issue(seed=seed)).episode for seed in (0, 1)]
    await aio.run("travel_007", change="none")
    await aio.feedback(failed, f"=1+1 {KNEE_PAIN_FEEDBACK}")
    await aio.attribute(failed)
    assert await aio.life_failures("sheet.csv") == [unattributed, failed]
    with Path("sheet.csv").open(encoding="utf-8-sig", newline="") as file:
        header, *rows = csv.reader(file)
    assert rows[1][2].startswith("'=1+1") and factors.CLARIFICATION not in str(rows)
    with Path("sheet.csv").open("w", encoding="utf-8", newline="") as file:
        csv.writer(file, delimiter=";").writerows(
            [header, *([*row[:4], "Question, planning", "Yes", "Ask"] for row in rows)]
        )
    agreement = await aio.life_reviews("sheet.csv")
    assert (agreement.first_cause_agrees, agreement.CauseF1, agreement.avoidable_agrees) == (1, pytest.approx(2 / 3), 1)
    assert (agreement.unattributed, agreement.disagreements[0].better_action) == ([unattributed], "Ask")


async def test_credit_benchmark_runs_and_discriminates_between_all_methods(provider):
    from fabula.lab.life.credit_report import render_credit_page

    result = await aio.life_credit(20, model=MOCK)
    methods = result.methods
    assert len(methods) == 16 and result.model_calls == 20
    assert (methods["upper_bound"].CauseF1, methods["upper_bound"].MUR, methods["update_everything"].MUR) == (1, 0, 1)
    assert methods["dfca"].CauseF1 > 0.6 > max(methods[name].CauseF1 for name in ("last_action", "llm_explanation"))
    assert methods["upper_bound"].DOI > 0 and methods["upper_bound"].TUG > 0
    assert sum(sum(row.values()) for row in result.confusion.values()) >= 18 and "<circle" in render_credit_page(result)


@pytest.mark.parametrize(
    "text",
    [
        "far from perfect",
        "The hotel was great but the rest was a disaster",
        "I don't think I would recommend it or trust you",
        "不太满意",
    ],
)
def test_negative_feedback_with_positive_keywords_has_negative_utility(text):
    assert compute_utility(extract_signals(text)) < 0


async def test_retracted_feedback_gives_no_cause_without_human_review():
    episode = (await build_knee_pain_issue()).episode
    await aio.feedback(episode, KNEE_PAIN_FEEDBACK)
    await aio.feedback(episode, "actually it was great, no regrets")
    finding = await aio.attribute(episode)
    assert finding.needs_human_review or not finding.causes
