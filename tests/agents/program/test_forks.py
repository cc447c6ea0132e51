"""Interventions on a program, and their effects."""

import json
import random
import time
import uuid
from concurrent.futures import ThreadPoolExecutor, as_completed

import pytest

import fabula
from fabula import BadInput, do
from support.programs import ask, assert_replays, complete, get_output, post, run_agent, write_command
from support.provider import Answer, Error


def write_and_review(task):
    draft = ask(task, system="You are the writer.")
    with fabula.role("Reviewer"):
        return ask(draft, system="Check it.")


@pytest.fixture
def episode(model):
    result = fabula.record(write_and_review, "poem")
    model.requests.clear()
    return result.episode


def fork(episode, *interventions, **options):
    result = fabula.fork(episode, interventions, allow=[write_and_review], **options)
    assert (result.status, result.unapplied) == ("completed", [])
    assert_replays(result, write_and_review)
    return result


def test_roles_come_from_the_system_prompt_or_the_given_name(episode):
    first, second = (call.role for call in fabula.show(episode).calls)
    assert (first[:-4], second) == ("writer_", "reviewer")


def test_plain_fork_sends_nothing(episode, model):
    for turn in range(3):
        assert get_output(fork(episode, at=turn)) == "echo echo poem"
    assert model.requests == []


def test_force_and_resample(episode, model):
    forced = fork(episode, do.Force(event="1.program.call1", text="haiku"))
    assert (get_output(forced), forced.model_calls) == ("echo haiku", 1)
    assert get_output(fork(forced.episode, at=2)) == "echo haiku"
    assert fork(episode, do.Resample(event="2.program.call1")).model_calls == 1


def test_prompt_edit_reaches_only_its_role(episode, model):
    result = fork(episode, do.Prompt(role="writer", text="Rhyme."), do.Prompt(role="rev", find="Check", text="Praise"))
    assert [request.messages[0]["content"] for request in model.requests] == [
        "You are the writer.\n\nRhyme.",
        "Praise it.",
    ]
    assert fabula.call(result.episode, "2.program.call1").prompt["system"] == "Praise it."


def test_say_replaces_the_task_or_a_user_message(episode):
    assert get_output(fork(episode, say="song")) == "echo echo song"
    assert get_output(fork(episode, say="song", at=2)) == "echo song"


def test_model_of_one_role_is_swapped_within_and_across_providers(episode, model):
    fork(episode, do.Setting(set={"reviewer.temperature": 0.25}), use={"reviewer": "openai/large"})
    assert [(request.body["model"], request.body["temperature"]) for request in model.requests] == [("large", 0.25)]
    model.respond = lambda request: Answer("from elsewhere") if request.protocol == "anthropic" else None
    assert get_output(fork(episode, use={"reviewer": "anthropic/claude"})) == "from elsewhere"
    assert fork(episode, model="offline").stand_in


def test_role_that_is_off_gets_an_empty_answer(episode, model):
    result = fork(episode, do.Off(role="writer"))
    assert (get_output(result), result.model_calls) == ("echo", 1)


@pytest.mark.parametrize(
    ("intervention", "expected"),
    [
        (do.Prompt(role="editor", text="x"), "unknown"),
        (do.Prompt(role="writer", find="absent", text="x"), "in no prompt"),
        (do.Off(role="program"), "cannot be switched off"),
        (do.Drop(event="1.program.2"), "use force"),
        (do.Force(event="1.program.call1", text='{"tool_calls": [{"name": "x"}]}'), "does not offer"),
        (do.Force(event="1.program.call1", text='{"tool_calls": 3}'), "must have the form"),
        (do.Use(role="writer", actor=write_and_review), "only the whole program"),
    ],
)
def test_invalid_intervention_is_refused_before_any_call(episode, model, intervention, expected):
    with pytest.raises(BadInput, match=expected):
        fork(episode, intervention)
    assert (model.requests, len(fabula.ls())) == ([], 1)


def test_new_code_reuses_the_requests_that_it_leaves_unchanged(episode, model):
    def write_and_shorten(task):
        return ask(ask(task, system="You are the writer."), system="Shorten it.")

    result = fabula.fork(episode, use={"program": write_and_shorten})
    assert (result.model_calls, result.calls_reused) == (1, 1)
    assert_replays(result, write_and_shorten)


def test_forced_tool_call_is_run_by_the_program(model):
    def look_up(key):
        return f"value of {key}"

    def program(task):
        return run_agent(task, look_up)

    episode = fabula.record(program, "look_up key=a", tools={"look_up": "pure"}).episode
    text = json.dumps({"tool_calls": [{"name": "look_up", "arguments": {"key": "b"}}]})
    result = fabula.fork(episode, do.Force(event="1.program.call1", text=text), allow=[program])
    assert get_output(result) == "value of b"
    assert [call.arguments for call in fabula.show(result.episode).tool_calls] == [{"key": "b"}]


def test_fork_inlines_a_response_that_the_provider_never_gave(model):
    def program():
        first = post("/responses", {"model": "small", "input": [{"role": "user", "content": "a"}]})
        post("/responses", {"model": "small", "input": "b", "previous_response_id": first["id"]})

    model.respond = lambda request: Answer("original")
    episode = fabula.record(program).episode
    assert "previous_response_id" in model.requests[-1].body
    assert fabula.fork(episode, at=1, allow=[program]).model_calls == 0
    fabula.fork(episode, do.Force(event="1.program.call1", text="forced"), allow=[program])
    assert "previous_response_id" not in model.requests[-1].body
    assert "forced" in json.dumps(model.requests[-1].body["input"])


def test_fork_among_concurrent_calls(model):
    model.delay_s = lambda request: 0.05

    def program():
        with ThreadPoolExecutor(3) as executor:
            return ask(" ".join(executor.map(ask, "abc")))

    episode = fabula.record(program).episode
    for turn in (1, 2, 3):
        name = json.loads(fabula.call(episode, f"{turn}.program.call1").prompt["messages"])["content"]
        result = fabula.fork(episode, do.Force(event=f"{turn}.program.call1", text="X"), allow=[program])
        assert get_output(result) == "echo echo a echo b echo c".replace(f"echo {name}", "X")
        assert result.model_calls == 1


def test_effect_is_recovered_and_shares_the_calls_before_the_change(episode, model):
    generator = random.Random(0)

    def respond(request):
        success_rate = 0.9 if "Be strict" in request.prompt else 0.2
        return Answer("good" if generator.random() < success_rate else "bad")

    model.respond = respond
    options = {"on": lambda trial: trial.output == "good", "allow": [write_and_review], "stop_early": False}
    effect = fabula.effect(episode, do.Prompt(role="reviewer", text="Be strict."), at=1, pairs=24, **options)
    assert 0 < effect.low <= 0.7 <= effect.high
    assert effect.model_calls == len(model.requests) == 3 * 24


def test_crash_is_scored_but_a_provider_failure_is_not(episode, model):
    def crash(task):
        ask(task)
        raise SystemExit(3)

    options = {"on": lambda trial: trial.exit_code, "allow": [write_and_review], "pairs": 2}
    assert fabula.effect(episode, use={"program": crash}, **options).effect == 3
    respond = model.respond
    model.respond = lambda request: Error(503) if "New" in request.prompt else respond(request)
    effect = fabula.effect(episode, do.Prompt(role="reviewer", text="New."), seed=1, **options)
    assert (effect.samples, "HTTP 503" in str(effect.failures)) == (0, True)


def test_control_arm_must_be_the_recorded_program(model):
    old = write_command("print(ask('old'))", name="old.py")
    episode = fabula.record(write_command("print(ask('old'))")).episode
    new = write_command("print(ask('new'))")
    options = {"use": {"program": new}, "on": lambda trial: "new" in trial.output, "pairs": 2}
    with pytest.raises(BadInput, match="cannot be the control"):
        fabula.effect(episode, do.Setting(set={"program.temperature": 1}), on=options["on"], allow=[new])
    assert len(model.requests) == 1
    assert fabula.effect(episode, control={"program": old}, **options).effect == 1


def test_budget_suspends_the_program_and_resume_continues(model, tmp_path):
    (tmp_path / "limit.toml").write_text("[limits]\ncalls = 1\n")
    result = fabula.record(write_and_review, "poem", config="limit.toml")
    assert (result.status, len(model.requests)) == ("suspended", 1)
    assert_replays(result, write_and_review)
    assert get_output(fabula.resume(result.episode, allow=[write_and_review])) == "echo echo poem"
    assert len(model.requests) == 2


def test_running_program_cannot_be_changed(episode):
    with pytest.raises(BadInput, match="use `fork`"):
        fabula.intervene(episode, say="x")


def test_transcript_has_each_user_message_once(model):
    def chat(task):
        messages = []
        for text in (task, "yes", "yes"):
            messages.append({"role": "user", "content": text})
            messages.append(complete(messages))

    episode = fabula.record(chat, "hi").episode
    assert [entry.text for entry in fabula.show(episode).transcript if entry.kind == "user"] == ["hi", "yes", "yes"]
    for turn, expected in ((2, ["hi", "no", "yes"]), (3, ["hi", "yes", "no"])):
        fork = fabula.fork(episode, say="no", at=turn, allow=[chat]).episode
        assert [message["content"] for message in model.requests[-1].messages[::2]] == expected
        assert [entry.text for entry in fabula.show(fork).transcript if entry.kind == "user"] == expected


def test_intervention_follows_a_role_whose_system_prompt_changes(model):
    def program(task):
        plan = ask(task, system="You are the planner.")
        return [ask(f"step {index}", system=f"You are a worker. Follow {plan}, step {index}.") for index in range(2)]

    result = fabula.record(program, "cats")
    fork = fabula.fork(result.episode, do.Prompt(role="worker", text="Hurry."), say="dogs", at=0, allow=[program])
    assert ["Hurry." in request.prompt for request in model.requests[3:]] == [False, True, True]
    assert fork.warnings == []
    fabula.fork(fork.episode, do.Prompt(role="planner", text="Think."), say="mice", at=0, allow=[program])
    assert ["Hurry." in request.prompt for request in model.requests[6:]] == [False, True, True]
    with pytest.raises(BadInput, match="may be that of"):
        fabula.fork(
            result.episode, do.Off(role=fabula.show(result.episode).calls[1].role), say="rats", at=0, allow=[program]
        )


def test_intervention_that_meets_no_request_is_reported_and_not_scored(model):
    def program(task):
        return ask("go", system=f"{ask(task, system='You are the planner.')} is your goal.")

    episode = fabula.record(program, "cats").episode
    late = fabula.fork(episode, do.Prompt(role="planner", text="x"), at=2, allow=[program])
    assert "made no call after the cut" in late.warnings[0]
    effect = fabula.effect(
        episode, do.Prompt(role="echo", text="x"), say="dogs", at=0, on="turns", pairs=2, allow=[program]
    )
    assert (effect.samples, "fabula.role" in str(effect.failures)) == (0, True)


def test_say_finds_a_message_with_a_new_id(model):
    def program():
        return ask(f"ticket {uuid.uuid4()}")

    assert get_output(fabula.fork(fabula.record(program).episode, say="hello", allow=[program])) == "echo hello"


def test_fork_does_not_write_to_a_conversation_at_the_provider(model):
    def program():
        post("/responses", {"model": "small", "input": [{"role": "user", "content": "a"}], "conversation": "conv_1"})

    episode = fabula.record(program).episode
    with pytest.raises(BadInput, match="`conversation` at the provider"):
        fabula.fork(episode, do.Resample(event="1.program.call1"), allow=[program])
    assert len(model.requests) == 1


def test_reused_calls_do_not_overtake_live_ones(model):
    model.delay_s = lambda request: {"slow": 0.4, "fast": 0.1}[request.messages[-1]["content"]]

    def program():
        with ThreadPoolExecutor(2) as executor:
            slow = executor.submit(ask, "slow")
            time.sleep(0.05)
            return next(as_completed([slow, executor.submit(ask, "fast")])).result()

    episode = fabula.record(program).episode
    for turn, interventions in (
        (1, []),
        (1, [do.Resample(role="clerk", turn=1)]),
        (2, [do.Resample(event="2.program.call1")]),
    ):
        fork = fabula.fork(episode, interventions, at=turn, allow=[program])
        assert get_output(fork) == "echo fast"
        assert_replays(fork, program)


@pytest.mark.parametrize("opening", ["Escalate", "Classify and escalate"])
def test_intervention_does_not_reach_another_agent_with_the_same_first_sentence(model, opening):
    def program():
        verdict = ask("a", system="You are a helpful assistant. Classify it.")
        return ask("b", system=f"You are a helpful assistant. {opening} it.") if verdict == "bad" else None

    episode = fabula.record(program).episode
    interventions = [do.Force(event="1.program.call1", text="bad"), do.Prompt(role="helpful", text="MAGIC")]
    assert fabula.fork(episode, interventions, allow=[program]).warnings == []
    assert "scalate" in model.requests[-1].prompt and "MAGIC" not in model.requests[-1].prompt


def test_ablation_has_one_row_for_an_agent_whose_prompt_quotes_its_input(model):
    def program(task):
        return [ask("go", system=f"You are the editor. Edit {task}, part {index}.") for index in range(2)]

    ablation = fabula.ablate(program=program, tasks=["a", "b", "c"], on=lambda trial: trial.output.count("echo"))
    assert [(row.variant, row.effect) for row in ablation.rows] == [("editor=off", -2)]


def test_sample_in_which_a_forced_call_has_moved_is_not_scored(model):
    def program():
        if ask("route", system="You are the router.") != "echo route":
            ask("more", system="You are the researcher.")
        return ask("write", system="You are the writer.")

    episode = fabula.record(program).episode
    model.respond = lambda request: Answer("detour")
    effect = fabula.effect(
        episode, do.Force(event="2.program.call1", text="x"), at=1, on="turns", pairs=2, allow=[program]
    )
    assert (effect.samples, "not applied" in str(effect.failures)) == (0, True)


def test_fork_at_the_first_call_reports_another_program(model):
    episode = fabula.record(write_command("ask('a')")).episode
    assert "another program" in fabula.fork(episode, at=1, allow=[write_command("ask('b')")]).warnings[0]


def test_budget_keeps_the_answers_of_calls_in_flight(model, tmp_path):
    model.delay_s = lambda request: 0.2

    def program():
        with ThreadPoolExecutor(3) as executor:
            return list(executor.map(ask, "abc"))

    (tmp_path / "limit.toml").write_text("[limits]\ncalls = 2\n")
    assert fabula.record(program, config="limit.toml").status == "suspended"
    assert fabula.resume("last", allow=[program]).status == "completed"
    assert len(model.requests) == 3
