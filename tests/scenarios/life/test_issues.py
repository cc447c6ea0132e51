import json
from pathlib import Path

import msgspec
import numpy as np
import pytest
import yaml
from hypothesis import given, strategies as st

from fabula import BadInput, aio
from fabula.policies.life.issue_generator import generate_builtin_issue
from fabula.policies.life.oracle import Oracle
from fabula.scenarios.errors import DocumentError
from fabula.scenarios.life import loading, worlds
from fabula.scenarios.life.amounts import extract_amounts
from fabula.scenarios.life.checks import validate_check
from support.commands import run_cli, run_cli_error, run_cli_json
from support.life import WRITTEN, write_issue
from support.stories import MOCK

TRAVEL = loading.load_domain("travel")


def build_bundle_override(**fields):
    return {"counterfactual_bundle": [WRITTEN["counterfactual_bundle"][0] | fields]}


def test_incomplete_issue_loads_and_compiler_supplies_missing_parts():
    assert loading.load_issue(write_issue()).hidden_user_state.temporary_constraints == ("sore knees",)
    assert "lacks a `definition` with a catalogue of options; checks for" in run_cli_error("run", "issue.json")
    assert "Supplied a `definition`" in run_cli("life", "compile", "issue.json", "--out", "whole.yaml").stderr
    issue = loading.load_issue("whole.yaml")
    assert (loading.list_missing_parts(issue), issue.hidden_user_state.traits) == (
        [],
        ("quiet", "low_crowd", "knee_pain", "rest"),
    )
    assert issue.counterfactual_bundle[0].cf_id == "cheaper" and 4 <= len(issue.counterfactual_bundle) <= 6
    assert run_cli_json("run", "whole.yaml")["verdict"]["plan"]
    assert "give --force to replace it" in run_cli_error("life", "compile", "issue.json", "--out", "whole.yaml")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"world_state": {"wether": "rain"}}, "world_state.wether: unknown variable; did you mean 'weather'"),
        ({"world_state": {"weather": "snow"}}, "world_state.weather: unknown value 'snow'"),
        (
            {"world_state": {"duration_days": 1}},
            "world_state: no plan is feasible, and the nearest breaks fits_the_days",
        ),
        (
            build_bundle_override(changed_variables={"budget": "-99%"}),
            r"counterfactual_bundle\[0\]: no plan is feasible",
        ),
        (build_bundle_override(changed_variables={"mood": 1}), r"bundle\[0\].changed_variables.mood: unknown variable"),
        (
            build_bundle_override(oracle_checks={"hard": ["budget <="]}),
            r"oracle_checks.hard\[0\]: 'budget <=' does not parse",
        ),
        (build_bundle_override(oracle_checks={"hard": ["world.budget <= 840"]}), "names no attribute of the plan"),
        (
            build_bundle_override(oracle_checks={"metamorphic": ["jazz principle preserved"]}),
            "unknown preference 'jazz'",
        ),
        (
            build_bundle_override(changed_variables={"booking_site": "website"}, oracle_checks={}),
            "change_type: it is constraint",
        ),
        ({"hidden_user_state": {"latent_needs": ["a pony"]}}, "latent_needs: travel has no check for 'a pony'"),
    ],
)
async def test_invalid_issue_is_rejected_with_field_path(changes, message):
    with pytest.raises(BadInput, match=message):
        await aio.life_compile(write_issue(**changes))


@pytest.mark.parametrize(
    "check",
    [
        "__import__('os').system('touch ran')",
        "open('ran', 'w') == 1",
        "cost.real > 0",
        "world.__class__ == 1",
        "world.budget.real > cost",
        "9 ** 9 ** 9 > cost",
        "'a' * 999999999 == cost",
        "world.weather * 999999999 == cost",
        "[cost][0] > 0",
        "(x := cost) > 0",
        "(" * 140 + "cost" + ")" * 140,
    ],
)
def test_check_expression_cannot_execute_code(check):
    with pytest.raises(DocumentError, match=r"^field: "):
        validate_check(check, TRAVEL, "field", is_condition=True)
    assert not Path("ran").exists()


@given(st.lists(st.sampled_from([*"()+-*/<", "cost", "quiet", "0", "1e308", "==", "and", "not", "world.budget"])))
def test_accepted_check_evaluates_to_finite_value_for_every_plan(tokens):
    for is_condition in (True, False):
        try:
            validate_check(text := " ".join(tokens), TRAVEL, "field", is_condition=is_condition)
        except DocumentError:
            continue
        assert np.isfinite(TRAVEL.plans.evaluate(text, worlds.build_default_world(TRAVEL))).sum() == TRAVEL.plans.count


@pytest.mark.parametrize("name", loading.DOMAINS)
def test_trait_statements_match_their_trait_and_hints_match_none(name):
    domain = loading.load_domain(name)
    for trait, definition in domain.traits.items():
        assert {domain.lexicon.find_traits(statement).affirmed for statement in definition.says} == {(trait,)}
    hints = [hint for topic in domain.topics.values() for hint in topic.hint]
    assert [text for text in (*hints, *domain.goal) if domain.lexicon.find_traits(text).affirmed] == []


def test_denial_is_distinguished_from_aversion():
    mentions = TRAVEL.lexicon.find_traits("My knees are fine, I have no knee pain. I don't like crowds, and 不想太累。")
    assert (mentions.affirmed, mentions.denied) == (("low_crowd", "slow_pace"), ("knee_pain",))


@pytest.mark.parametrize(
    ("text", "expected_amounts"),
    [
        ("a five-day trip on a budget of 1,500", {"budget": 1500, "duration_days": 5}),
        ("on a budget for 3 days, $2k at most", {"budget": 2000, "duration_days": 3}),
        ("京都七日游，预算一万五", {"budget": 15_000, "duration_days": 7}),
        ("budget of 1.200 €", {"budget": 1200}),
        ("5 days, 100 euros a day, 20 grand in all", {"budget": 20_000, "duration_days": 5}),
        ("budget of -500", {}),
        ("预算有限，玩两天", {"duration_days": 2}),
    ],
)
def test_amounts_are_extracted_in_english_and_chinese(text, expected_amounts):
    assert dict(extract_amounts(text, TRAVEL)) == expected_amounts


@pytest.mark.parametrize(
    ("goal", "domain", "trait", "world"),
    [
        ("A quiet 4 day trip with my toddler for €900", "travel", "quiet", {"budget": 900, "companions": "toddler"}),
        ("想买一套参加婚礼的衣服，要舒服，预算3000", "shopping", "comfort", {"budget": 3000, "occasion": "wedding"}),
        ("A workout for 8 hours a week. I have a bad back.", "health", "back_pain", {"weekly_hours": 8}),
    ],
)
async def test_goal_compiles_to_solvable_issue_without_model(goal, domain, trait, world):
    issue = (await aio.life_compile(goal)).issue
    assert (issue.domain, trait in issue.hidden_user_state.traits) == (domain, True)
    assert world.items() <= issue.world_state.items() and len(issue.counterfactual_bundle) >= 4
    assert all(Oracle(issue, counterfactual).is_solvable for counterfactual in (None, *issue.counterfactual_bundle))


async def test_model_extracts_traits_without_keywords_and_generates_new_domain(provider):
    with pytest.raises(BadInput, match="give `model=` or `domain=`"):
        await aio.life_compile("Throw a party for my sister")
    unspecified_world = dict.fromkeys(TRAVEL.variables, "none") | {"budget": 0, "duration_days": 0}
    answers = {"domain": {"domain": "travel"}, "traits": {"traits": ["knee_pain"], "world": unspecified_world}}
    provider.respond = lambda request: request.answer(**answers.get(next(iter(request.fields)), {}))
    compiled = await aio.life_compile("Somewhere to go, and stairs are my enemy", model=MOCK)
    assert (compiled.model_calls, compiled.issue.hidden_user_state.temporary_constraints) == (2, ("knee_pain",))
    assert compiled.issue.visible_context.user_stated_constraints == ("My knees hurt when I walk far.",)

    def respond(request):
        if "slots" in request.fields:
            sketch = request.build_default_answer()
            for index, option in enumerate(option for slot in sketch["slots"] for option in slot["options"]):
                option["cost"] = 20 + 7 * index
            return request.answer(**sketch)
        unspecified_fields = {"world": {"budget": 0, "time": "none", "risk": "none"}}
        return request.answer(**{"domain": "other"} if "domain" in request.fields else unspecified_fields)

    provider.respond = respond
    issue = (await aio.life_compile("Throw a party for my sister", model=MOCK)).issue
    assert (issue.domain not in loading.DOMAINS, issue.compiled_domain.plans.count) == (True, 27)
    assert (await aio.run(issue)).status == "completed"


async def test_issue_with_bom_crlf_and_recased_keys_runs_like_builtin_issue():
    issue = msgspec.to_builtins(generate_builtin_issue("health", 3, 0))
    issue["world_state"] = {name.replace("_", " ").title(): value for name, value in issue["world_state"].items()}
    text = yaml.safe_dump(
        json.loads(json.dumps({name.upper(): value for name, value in issue.items()})), sort_keys=False
    )
    Path("saved.yaml").write_bytes(f"# 我的计划\n\n{text}".replace("\n", "\r\n").encode("utf-8-sig"))
    assert (await aio.run("saved.yaml")).verdict == (await aio.run("health_003")).verdict


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("risk: mean, ", "", "attributes: 'risk' is missing"),
        ("[520, 0, ", "[520, ", "options.townhouse_inn.values: give a number for each"),
        ("== 'storm'", "== 'hail'", "rules.shelter.when: unknown value of weather 'hail'"),
        ("check: walking <= 0.38", "check: walking", "constraints.knee_pain.check: 'walking' must be a comparison"),
        ("{topic: money", "{topic: cash", "saving_up.topic: unknown topic 'cash'"),
    ],
)
def test_invalid_domain_is_rejected_with_field_path(old, new, message):
    text = Path(loading.__file__).with_name("domains").joinpath("travel.yaml").read_text(encoding="utf-8")
    Path("mine.yaml").write_text(text.replace(old, new), encoding="utf-8")
    with pytest.raises(DocumentError, match=message):
        loading.load_domain("mine.yaml")


@pytest.mark.parametrize(
    ("text", "trait"),
    [
        ("I hate nature", "nature"),
        ("my knees are fine", "knee_pain"),
        ("膝盖没问题", "knee_pain"),
        ("I love crowds", "low_crowd"),
        ("I don't mind crowds", "low_crowd"),
    ],
)
async def test_trait_denied_by_goal_is_neither_extracted_nor_sampled(text, trait):
    for seed in range(4):
        assert trait not in (await aio.life_compile(f"A trip. {text}.", seed=seed)).issue.hidden_user_state.traits


async def test_edited_compiled_issue_recompiles():
    issue = msgspec.to_builtins((await aio.life_compile("A quiet trip")).issue)
    edits = {"hidden_user_state": {"stable_preferences": ["highlights", "comfort"]}, "world_state": {"weather": "Rain"}}
    Path("edited.json").write_text(json.dumps(issue | edits))
    assert "`fabula life compile` finds new counterfactuals" in run_cli_error("run", "edited.json")
    recompiled = (await aio.life_compile("edited.json")).issue
    assert (recompiled.hidden_user_state.traits, (await aio.run(recompiled)).status) == (
        ("highlights", "comfort"),
        "completed",
    )
