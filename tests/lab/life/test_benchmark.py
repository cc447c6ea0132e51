import csv
import json
import math
import random
from pathlib import Path

import pytest
from autogen_agentchat.agents import AssistantAgent

from fabula import BadInput, FabulaError, aio, life
from fabula.lab.life.scoring import IssueScorer, compute_metrics, compute_separations
from fabula.lab.life.suite import randomize_bundle, suite
from fabula.scenarios.life.loading import TRAINING_DOMAINS, load_domain
from support.commands import run_cli
from support.provider import Answer, Error
from support.stories import MOCK

SMALL_SUITE_OPTIONS = {"domains": ["travel"], "issues": 2}


def test_full_benchmark_runs_without_model_and_discriminates_between_policies():
    process = run_cli("life", "bench", "--json", "--html", "page.html")
    result = json.loads(process.stdout)
    rules, policies = result["policies"]["rules"], result["policies"]
    assert 800 <= result["worlds"] <= 1_500 and result["domains"] == list(TRAINING_DOMAINS)
    assert [policies["upper_bound"][name] for name in ("OWS", "CRS", "IA", "AA", "CVR")] == [1, 1, 1, 1, 0]
    assert (policies["never_changes"]["AA"], policies["always_changes"]["IA"]) == (0, 0)
    assert min(rules["AA"], rules["IA"]) > 0.8
    for name, failure in (("always_asks", "too_many_questions"), ("never_asks", "too_few_questions")):
        assert policies[name]["intervals"]["utility"][1] < rules["intervals"]["utility"][0]
        assert next(iter(policies[name]["failures"])) == failure
    assert "react" in result["left_out"] and "zero_shot" in process.stderr
    assert 'class="fails"' in Path("page.html").read_text(encoding="utf-8")


def test_splits_are_disjoint_and_every_world_has_ranked_candidates():
    splits = [suite(["renovation"], split=split) for split in ("train", "validation", "test")]
    assert list(map(len, splits)) == [50, 10, 20] and len({issue.issue_id for split in splits for issue in split}) == 80
    for issue in splits[1]:
        assert 4 <= len(issue.counterfactual_bundle) <= 6
        for world in (issue, *issue.counterfactual_bundle):
            assert [candidate.oracle_rank for candidate in world.candidate_actions] in ([1, 2, 3, 4], [1, 2, 3, 4, 5])


def test_informative_bundles_separate_held_out_heuristics_twice_as_often_as_random_bundles():
    issues = suite(TRAINING_DOMAINS)
    informative, randomized = compute_separations(issues), compute_separations(list(map(randomize_bundle, issues)))
    assert sum(informative.values()) >= 2 * sum(randomized.values())


@pytest.mark.parametrize("domain", [*TRAINING_DOMAINS, "renovation"])
def test_no_single_attribute_predicts_best_plan(domain):
    scorers = list(map(IssueScorer, suite([domain], count=40)))
    for attribute in load_domain(domain).attributes:
        for sign in (1, -1):

            def propose_extreme_plan(view, attribute=attribute, sign=sign):
                plans, appraisal = view.domain.plans, life.appraise(view.domain, life.believe(view).user, view.world)
                return life.propose(plans[appraisal.best(sign * plans.evaluate(attribute, {}, form="scaled"))])

            assert compute_metrics([scorer.score_policy(propose_extreme_plan) for scorer in scorers]).CRS < 1 / 3


async def test_every_model_baseline_runs_and_rerun_sends_no_calls(provider):
    def respond(request):
        if request.schema:
            return None
        if request.body["messages"][-1]["role"] != "tool":
            return Answer(tool_call=("look_at_world", {}))
        plan = {slot: options[0] for slot, options in load_domain("travel").slots.items()}
        return Answer(json.dumps({"reason": "It fits.", "question": "none", "plan": plan}))

    provider.respond = respond
    first = await aio.life_bench(model=MOCK, **SMALL_SUITE_OPTIONS)
    prompted = {"zero_shot", "static_profile", "full_history", "retrieval_memory", "metamorphic", "react"}
    assert (first.models.keys(), first.left_out, first.model_calls) == (prompted, {}, len(provider.requests))
    assert not any("no_plan" in first.policies[name].failures for name in prompted)
    tool_results = {
        request.body["messages"][-1]["content"]
        for request in provider.requests
        if request.body["messages"][-1]["role"] == "tool"
    }
    assert len(tool_results) == first.worlds, "tool results must not be shared between worlds"
    rerun = await aio.life_bench(model=MOCK, **SMALL_SUITE_OPTIONS)
    assert (rerun.model_calls, rerun.policies) == (0, first.policies)


async def test_invalid_answer_is_scored_as_failure_but_provider_outage_is_not(provider):
    Path("fabula.toml").write_text("[roles.planning]\nbackoff_s = 0")
    provider.respond = lambda request: Error(500)
    with pytest.raises(FabulaError, match="run this again to go on"):
        await aio.life_bench(["zero_shot"], model=MOCK, **SMALL_SUITE_OPTIONS)
    provider.respond = lambda request: Answer("I would rather not.")
    result = await aio.life_bench(["zero_shot"], model=MOCK, **SMALL_SUITE_OPTIONS)
    assert (result.policies["zero_shot"].CRS, result.policies["zero_shot"].failures) == (0, {"no_plan": result.worlds})
    assert (await aio.life_bench(["zero_shot"], model=MOCK, **SMALL_SUITE_OPTIONS)).model_calls == 0


async def test_truncated_response_is_not_scored_and_refusal_is_logged(provider, caplog):
    provider.respond = lambda request: Answer('{"question": "no', stop="length")
    with pytest.raises(FabulaError, match="truncated"):
        await aio.life_bench(["zero_shot"], model=MOCK, **SMALL_SUITE_OPTIONS)
    provider.respond = lambda request: Answer(refusal="No.")
    result = await aio.life_bench(["zero_shot"], model=MOCK, **SMALL_SUITE_OPTIONS)
    assert result.policies["zero_shot"].failures == {"no_plan": result.worlds}
    assert caplog.text.count("The model refused") == 1


async def test_custom_policy_and_agent_are_benchmarked(provider):
    class CheapestPlanPolicy(life.Policy):
        def decide(self, view):
            return life.propose(view.domain.plans[int(view.domain.plans.attributes["cost"].argmin())])

    class InvalidTopicPolicy(life.Policy):
        def decide(self, view):
            return life.ask("salary")

    def build_agent(client):
        return AssistantAgent("mine", client)

    plan = {slot: options[0] for slot, options in load_domain("travel").slots.items()}
    provider.respond = lambda request: Answer(json.dumps({"reason": "So.", "question": "none", "plan": plan}))
    result = await aio.life_bench([CheapestPlanPolicy, build_agent], model=MOCK, **SMALL_SUITE_OPTIONS)
    assert [(metrics.IA, metrics.AA) for metrics in result.policies.values()] == [(1, 0), (1, 0), (1, 1)]
    assert result.model_calls == result.worlds
    with pytest.raises(BadInput, match="'salary' cannot be asked about"):
        await aio.life_bench([InvalidTopicPolicy], **SMALL_SUITE_OPTIONS)


def fill_label_sheet(choose, separator=","):
    """Set each row's `preferred` to `choose(verdict_a, verdict_b)`, and save pairs.csv in spreadsheet format."""
    key = json.loads(Path("pairs.key.json").read_text())["pairs"]
    with Path("pairs.csv").open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    with Path("pairs.csv").open("w", encoding="utf-8-sig", newline="") as file:
        file.write("Labels, round one\r\n\r\n")
        writer = csv.writer(file, delimiter=separator)
        writer.writerow(map(str.title, rows[0]))
        for row in rows:
            writer.writerow(
                (row | {"preferred": choose(*(side["verdict"] for side in key[row["pair"]]["sides"]))}).values()
            )


async def test_labels_give_win_rates_fitted_standard_and_oracle_comparison():
    await aio.life_bench(issues=30, export_labels="pairs.csv", label_share=1)
    assert "upper_bound" not in Path("pairs.csv").read_text(encoding="utf-8")
    with pytest.raises(BadInput, match="has no label yet"):
        await aio.life_labels("pairs.csv")
    rng = random.Random(0)

    def simulate_rater(a, b):
        logit = 10 * (max(b["gap"], 0) - max(a["gap"], 0)) + 4 * (b["violates"] - a["violates"])
        return "a" if rng.random() < 1 / (1 + math.exp(-logit)) else "Plan B"

    fill_label_sheet(simulate_rater, ";")
    result = await aio.life_labels("pairs.csv")
    assert result.HPWR["upper_bound"].low > result.HPWR["stated_only"].high
    assert result.oracles["hybrid"].share > max(result.oracles[name].share for name in ("hard_only", "judge_only"))
    assert result.standard.tolerance == pytest.approx(math.log(3) / 10, rel=0.6)
    run_cli("life", "labels", "pairs.csv", "--out", "standard.json")
    default, fitted = [
        await aio.life_bench(["stated_only"], issues=30, standard=standard) for standard in (None, "standard.json")
    ]
    assert fitted.policies["stated_only"].CRS > default.policies["stated_only"].CRS
    with pytest.raises(BadInput, match="may contain raters' answers"):
        await aio.life_bench(export_labels="pairs.csv")


async def test_model_judge_is_recorded_in_key_and_invalid_label_is_rejected(provider):
    result = await aio.life_bench(
        ["rules", "stated_only"], model=MOCK, export_labels="pairs.csv", label_share=0.2, **SMALL_SUITE_OPTIONS
    )
    fill_label_sheet(lambda a, b: "maybe")
    with pytest.raises(BadInput, match="line 4: preferred is 'maybe'; write A, B or tie"):
        await aio.life_labels("pairs.csv")
    assert json.loads(Path("pairs.key.json").read_text())["judge"] == MOCK
    assert result.model_calls == len(provider.requests) > 0
