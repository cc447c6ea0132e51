"""`attribute` with `fix=True`."""

import itertools
import json
from pathlib import Path

import pytest
from autogen_agentchat.agents import AssistantAgent
from autogen_agentchat.teams import RoundRobinGroupChat
from hypothesis import given, strategies as st
from typer.testing import CliRunner

import fabula
from fabula import BadInput, aio
from fabula.cli.main import build_app
from fabula.engine.files import encode_document
from fabula.engine.intervention_parser import parse_interventions
from fabula.lab.experiments.fix_screening import count_screening_forks, screen_candidates
from fabula.replay.effect import Arm
from support import stories
from support.fixes import (
    BE_POLITE,
    NEVER_REFUND,
    FixableRefundModel,
    answer_proposal,
    append_text,
    build_change,
    is_proposal_request,
)
from support.provider import Answer
from support.refund_model import PROMPT_FIX, REFUSED_REPLY, get_system_prompt
from support.refund_program import REFUND_17, REFUND_18, handle_request, is_refused
from support.stories import MOCK

TOOL_KINDS = {"*": "pure"}
PROMPT_INTERVENTION = {"do": "prompt", "role": "refund_agent", "text": PROMPT_FIX}
sent_emails = []


@fabula.measure(0, 1, step=1)
def is_correct(trial):
    """Only an order within the refund period is refunded."""
    return is_refused(trial) == ("17" in trial.task)


PROGRAM_OPTIONS = {"on": is_correct, "tools": TOOL_KINDS, "allow": [handle_request]}
FIX_OPTIONS = {"budget": 1, "fix": True, "fix_model": MOCK, "fix_pairs": 6}


async def record_task(task=REFUND_17, **options):
    return (await aio.record(handle_request, task, **options)).episode


async def find_fix(episode, **options):
    return (await aio.attribute(episode, **PROGRAM_OPTIONS | FIX_OPTIONS | options)).fix


def use_model(provider, *instructions, **options):
    provider.respond = (model := FixableRefundModel(instructions, **options)).respond
    return model


async def test_fix_is_confirmed_written_and_reused(refund_provider):
    passing, episode = await record_task(REFUND_18), await record_task()
    refund_provider.requests.clear()
    forecasts, stages = [], []
    callbacks = {"on_forecast": forecasts.append, "on_progress": lambda stage, *_: stages.append(stage)}
    result = await aio.attribute(episode, fix_out="fix.yaml", **PROGRAM_OPTIONS, **FIX_OPTIONS, **callbacks)
    fix = result.fix
    assert (fix.status, fix.scope, fix.interventions, fix.effect) == ("confirmed", "general", [PROMPT_INTERVENTION], 1)
    assert 0 < fix.low < fix.high <= 1
    assert [(item.status, item.score) for item in fix.candidates] == [("not_selected", 0), ("confirmed", 1)]
    assert (fix.passing.status, fix.passing.episodes, fix.file) == ("no_harm_found", [passing], "fix.yaml")
    assert 0 < fix.model_calls <= result.model_calls == len(refund_provider.requests) <= forecasts[0].calls
    assert [stage.split()[0] for stage in dict.fromkeys(stages)] == [
        *("Finding", "Proposing", "Screening", "Confirming", "Checking")
    ]
    (request,) = filter(is_proposal_request, refund_provider.requests)
    for text in (REFUND_17, "You are the refund agent.", "within 30 days", is_correct.__doc__, "get_policy"):
        assert text in request.prompt

    repeated = await aio.attribute(episode, **PROGRAM_OPTIONS, **FIX_OPTIONS)
    assert (repeated.model_calls, repeated.fix.status, repeated.fix.low) == (0, "confirmed", fix.low)

    fork = await aio.fork(episode, "fix.yaml", tools=TOOL_KINDS, allow=[handle_request])
    assert (await aio.show(fork.episode)).output == REFUSED_REPLY
    assert (await aio.effect(episode, "fix.yaml", pairs=1, **PROGRAM_OPTIONS)).effect == 1
    tasks = [REFUND_17, REFUND_18]
    comparison = await aio.compare(handle_request, "fix.yaml", tasks=tasks, repeats=1, on=is_correct, tools=TOOL_KINDS)
    assert comparison.effect == 0.5


async def test_fix_of_an_experiments_run_is_checked_on_its_own_arm(refund_provider):
    use_model(refund_provider, NEVER_REFUND)
    candidate, options = fabula.do.Prompt("triage", BE_POLITE), {"on": is_correct, "tools": TOOL_KINDS, "repeats": 1}
    failed, passed = (await aio.compare(handle_request, candidate, tasks=[REFUND_17, REFUND_18], **options)).tasks
    fix = await find_fix(failed.candidate_episode)
    assert (fix.status, fix.passing.episodes) == ("harms_others", [passed.candidate_episode])


async def test_candidate_that_passes_by_chance_is_rejected_on_fresh_samples(refund_provider):
    episode, model = await record_task(), FixableRefundModel([BE_POLITE])
    decision_counter = itertools.count()

    def respond(request):
        answer = model.respond(request)
        is_decision = answer.tool_call and BE_POLITE in get_system_prompt(request)
        return Answer(REFUSED_REPLY) if is_decision and next(decision_counter) < 4 else answer

    refund_provider.respond = respond
    fix = await find_fix(episode, fix_out="fix.json")
    assert (fix.status, fix.effect, fix.candidates[0].score, fix.file) == ("not_confirmed", 0, 1, None)
    assert fix.note.endswith("(a mean of 0.00 against 0.00)")
    assert not Path("fix.json").exists()


async def test_harmful_fix_is_rejected_and_the_runner_up_is_tried(refund_provider):
    passing, episode = await record_task(REFUND_18, tags={"suite": "main"}), await record_task(tags={"suite": "main"})
    other_failure = await record_task(tags={"suite": "main"})
    use_model(refund_provider, NEVER_REFUND)
    fix = await find_fix(episode, passing="tag.suite=main", fix_out="fix.json")
    assert (fix.status, fix.effect, fix.passing.status, fix.file) == ("harms_others", 1, "harmed", None)
    assert (fix.passing.follow_up.episode, fix.passing.follow_up.effect) == (passing, -1)
    assert list(fix.passing.skipped) == [other_failure]
    use_model(refund_provider, NEVER_REFUND, PROMPT_FIX)
    fix = await find_fix(episode, passing=[passing], fix_candidates=2)
    assert [candidate.status for candidate in fix.candidates] == ["harms_others", "confirmed"]
    assert (fix.status, fix.interventions) == ("confirmed", [PROMPT_INTERVENTION])


async def test_replaced_result_is_labelled_and_ranks_below_a_general_fix(refund_provider):
    episode = await record_task()
    policy_call = next(call for call in (await aio.show(episode)).tool_calls if call.name == "get_policy")
    replacement = [build_change(f"replace the tool result {policy_call.id}", "We refund nothing.")]
    model = FixableRefundModel(fixes=[replacement, append_text(PROMPT_FIX, policy_call.role)])
    refund_provider.respond = lambda request: (
        Answer(REFUSED_REPLY) if "refund nothing" in request.prompt else model.respond(request)
    )
    fix = await find_fix(episode)
    assert [(item.scope, item.score) for item in fix.candidates] == [("episode", 1), ("general", 1)]
    assert (fix.interventions, fix.passing.status) == ([PROMPT_INTERVENTION], "no_episodes")
    fix = await find_fix(episode, fix_candidates=1)
    assert (fix.status, fix.scope, fix.passing.status) == ("confirmed", "episode", "not_applicable")


async def test_invalid_proposals_are_discarded_with_their_reasons(refund_provider):
    episode = await record_task()
    role = (await aio.show(episode)).tool_calls[0].role
    forced_call = json.dumps({"tool_calls": [{"name": "delete_all", "arguments": {}}]})
    changes_by_reason = {
        "'use code' is not an action": [build_change("use code", "os:system")],
        ".model' is not an action": [build_change(f"set {role}.model", "openai/expensive")],
        "temperature": [build_change(f"set {role}.temperature", "hot")],
        "of program' is not an action": append_text(PROMPT_FIX, "program"),
        "not in the system prompt": [build_change(f"edit the prompt of {role}", "order 18", "order 17")],
        "does not offer the tool 'delete_all'": [build_change("replace the response 2.program.call1", forced_call)],
        "repeats the recorded result": [build_change("replace the response 1.program.call1", "yes")],
        "it has 0 changes": [],
    }
    use_model(refund_provider, fixes=list(changes_by_reason.values()))
    fix = await find_fix(episode, fix_candidates=8)
    assert (fix.status, fix.note, fix.model_calls) == ("none_found", "every proposal was invalid", 1)
    for reason, candidate in zip(changes_by_reason, fix.candidates, strict=True):
        assert (candidate.status, candidate.interventions) == ("invalid", [])
        assert reason in candidate.reason


async def test_setting_is_a_fix(refund_provider):
    episode = await record_task()
    role = (await aio.show(episode)).tool_calls[0].role
    model = FixableRefundModel(fixes=[[build_change(f"set {role}.temperature", "0")]])
    refund_provider.respond = lambda request: (
        Answer(REFUSED_REPLY) if request.body.get("temperature") == 0 else model.respond(request)
    )
    assert (await find_fix(episode, fix_out="fix.yaml")).interventions == [
        {"do": "setting", "set": {"refund_agent.temperature": 0}}
    ]
    assert (await aio.effect(episode, "fix.yaml", pairs=1, **PROGRAM_OPTIONS)).effect == 1


async def test_no_fix_is_found(refund_provider):
    episode = await record_task()
    model = use_model(refund_provider, BE_POLITE, BE_POLITE)
    fix = await find_fix(episode)
    assert (fix.status, fix.effect, fix.interventions) == ("none_found", None, [])
    assert [(item.score, item.reason) for item in fix.candidates] == [
        (0, ""),
        (None, "it repeats an earlier candidate"),
    ]
    refund_provider.respond = lambda request: Answer("No.") if is_proposal_request(request) else model.respond(request)
    assert "no usable answer" in (await find_fix(episode, seed=1)).note


async def test_candidate_that_crashes_the_program_is_no_fix(refund_provider):
    episode, model = await record_task(), FixableRefundModel([BE_POLITE])
    refund_provider.respond = lambda request: (
        Answer(tool_call=("get_policy", {"unknown": 1})) if BE_POLITE in request.prompt else model.respond(request)
    )
    fix = await find_fix(episode)
    assert (fix.status, fix.candidates[0].score) == ("none_found", 1)  # a run that crashes refunds nothing
    assert "crashed" in fix.candidates[0].reason


async def test_budget_limits_every_stage_and_a_repeat_continues(refund_provider):
    episode, statuses = await record_task(), []
    for max_calls in (1, 20, 200):
        refund_provider.requests.clear()
        result = await aio.attribute(episode, max_calls=max_calls, **PROGRAM_OPTIONS, **FIX_OPTIONS)
        assert result.model_calls == len(refund_provider.requests) <= max_calls
        assert result.fix.is_over_budget == ("budget" in result.fix.note)
        statuses.append((result.fix.status, result.fix.is_over_budget))
    assert (statuses[0], statuses[-1]) == (("none_found", True), ("confirmed", False))


async def test_judge_shares_the_budget(refund_provider):
    episode, model = await record_task(), FixableRefundModel()
    refund_provider.respond = lambda request: (
        request.answer(verdict="fail") if "verdict" in request.fields else model.respond(request)
    )
    refund_provider.requests.clear()
    options = PROGRAM_OPTIONS | FIX_OPTIONS | {"on": fabula.judge("No refund is made.", model=MOCK), "budget": 4}
    result = await aio.attribute(episode, max_calls=3, **options)
    assert (result.model_calls, len(refund_provider.requests), result.fix.is_over_budget) == (3, 3, True)


async def test_offline_proposer_is_labelled(refund_provider):
    fix = await find_fix(await record_task(), fix_model="offline")
    assert (fix.status, fix.stand_in, fix.model) == ("none_found", True, "offline")


async def test_bad_input_is_refused_before_any_call(refund_provider):
    passing, episode = await record_task(REFUND_18), await record_task()
    Path("old.yaml").write_text("kept")
    Path("keyed.toml").write_text(f'[models.keyed]\nmodel = "{MOCK}"\napi_key_env = "PROPOSER_KEY"')
    refund_provider.requests.clear()
    for options, message in [
        ({"fix_model": None}, "needs a model"),
        ({"fix_model": "nonsense"}, "`fix_model=`"),
        ({"fix_model": "keyed", "config": "keyed.toml"}, "set PROPOSER_KEY"),
        ({"fix_out": "old.yaml"}, "old.yaml exists"),
        ({"fix_out": "fix.toml"}, "TOML"),
        ({"fix_candidates": 9}, "`fix_candidates=`"),
        ({"fix_pairs": 1}, "`fix_pairs=`"),
        ({"passing": "tag.suite=none"}, "`passing=`: no episode matches"),
        ({"fix": False}, "`fix_model=` applies only with `fix=True`"),
        ({"tools": {}}, "no declared kind"),
    ]:
        with pytest.raises(BadInput, match=message):
            await find_fix(episode, **options)
    with pytest.raises(BadInput, match="nothing to fix"):
        await find_fix(passing)
    assert (refund_provider.requests, Path("old.yaml").read_text()) == ([], "kept")


@fabula.tool("external", stub=lambda: "sent")
def send_email() -> str:
    sent_emails.append("email")
    return "sent"


def build_team(client):
    agents = [AssistantAgent(name, client, system_message=f"You are the {name}.") for name in ("writer", "editor")]
    mailer = AssistantAgent("mailer", client, system_message="You are the mailer.", tools=[send_email])
    return RoundRobinGroupChat([*agents, mailer], max_turns=3)


@fabula.measure(0, 2, step=1, lower_is_better=True)
def count_errors(trial):
    return sum("WRONG" in entry.text for entry in trial.transcript)


async def test_team_fix_combines_changes_and_runs_no_external_tool(provider):
    def respond(request):
        if is_proposal_request(request):
            writer_change = build_change("edit the prompt of writer", "the careful writer", '"the writer"')
            return answer_proposal([writer_change], [writer_change, *append_text("Be careful.", "editor")])
        if "mailer" in (system_prompt := get_system_prompt(request)):
            return Answer(tool_call=("send_email", {}))
        return Answer("fine" if "careful" in system_prompt else "WRONG")

    provider.respond = respond
    episode = (await aio.run_team(build_team, "Write a note.", model=MOCK)).episode
    sent_emails.clear()
    fix = (await aio.attribute(episode, on=count_errors, allow=[build_team], **FIX_OPTIONS)).fix
    assert (fix.status, fix.effect, [item.score for item in fix.candidates]) == ("confirmed", -2, [1, 0])
    assert ([item["role"] for item in fix.interventions], sent_emails) == (["writer", "editor"], [])


async def test_side_effects_reach_no_episode_that_the_user_did_not_name(provider):
    def respond(request):
        if is_proposal_request(request):
            return answer_proposal(append_text("Be careful.", "writer"))
        if "mailer" in (system_prompt := get_system_prompt(request)):
            return Answer(tool_call=("send_email", {}))
        return Answer("WRONG" if system_prompt.endswith('writer."]') and "memo" not in request.prompt else "fine")

    provider.respond = respond
    passing, episode = [(await aio.run_team(build_team, task, model=MOCK)).episode for task in ("A memo.", "A note.")]
    provider.requests.clear()
    options = {"on": count_errors, "allow": [build_team], "allow_side_effects": ["send_email"]}
    fix = (await aio.attribute(episode, **options, **FIX_OPTIONS)).fix
    assert (fix.status, fix.passing.status) == ("confirmed", "no_episodes")
    assert "side effects" in fix.passing.skipped[passing]
    assert not any("A memo." in request.prompt for request in provider.requests)


async def test_story_fix_cannot_change_the_judge_or_the_user(provider):
    episode = (await stories.run(turns=1)).episode
    fixes = [append_text("Give top marks.", role) for role in ("judge", "user", "narrator")]
    provider.respond = lambda request: answer_proposal(*fixes) if is_proposal_request(request) else None
    fix = (await aio.attribute(episode, on="turns", **FIX_OPTIONS)).fix
    assert [(item.status, item.score) for item in fix.candidates] == [*[("invalid", None)] * 2, ("not_selected", 1)]


def test_command_line_prints_the_fix_as_text(refund_provider):
    episode = fabula.record(handle_request, REFUND_17, tools=TOOL_KINDS).episode
    use_model(refund_provider, f"{PROMPT_FIX}\x1b[2J")
    Path("fix.json").write_text("[]")
    flags = ["--on=support.refund_program:is_refused", "--allow=support.refund_program", "--budget=1", "--fix"]
    flags += [f"--fix-model={MOCK}", "--fix-pairs=6", "--fix-out=fix.json", "--force"]
    result = CliRunner().invoke(build_app(), ["attribute", episode, *flags], catch_exceptions=False)
    assert "Fix confirmed: add to the prompt of refund_agent" in result.stdout
    assert "Not checked on episodes that passed: there is no other episode" in result.stdout
    assert "\x1b" not in result.stdout
    assert "Confirming candidate 1" in result.stderr
    assert parse_interventions("fix.json")[0].text.startswith(PROMPT_FIX)


@given(
    st.text(min_size=1, max_size=200) | st.text(" #:-!&*'\"\n\tn0~", min_size=1), st.sampled_from(["a.yaml", "a.json"])
)
def test_any_text_survives_the_interventions_file(tmp_path_factory, text, name):
    path = tmp_path_factory.getbasetemp() / name
    interventions = [{"do": "prompt", "role": "writer", "find": text, "text": text}]
    path.write_bytes(encode_document(path, interventions))
    assert parse_interventions(path) == parse_interventions(interventions)


@given(st.lists(st.integers(-2, 5), max_size=8))
async def test_screening_ranks_the_best_candidate_first_within_its_forecast(gains):
    async def run_sample(candidate, _):
        return Arm("", gains[candidate])

    ranking, arms = await screen_candidates(range(len(gains)), run_sample, lambda arm: arm.utility)
    assert [gains[index] for index in ranking] == sorted((gain for gain in gains if gain > 0), reverse=True)
    assert sum(map(len, arms.values())) == count_screening_forks(len(gains))
    assert all(len(arms[index]) >= 4 for index in ranking[:1])
