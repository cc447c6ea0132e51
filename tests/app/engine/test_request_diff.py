"""The first request that differs, in `diff`."""

import uuid
from functools import partial

import fabula
from fabula import do
from fabula.cli.diff_view import print_diff
from support import order_team
from support.programs import ask, complete
from support.provider import Answer
from support.stories import MOCK


def record_function(function):
    return fabula.record(lambda task: function(), "Refund order 17").episode


def list_changed_lines(diff):
    return [line for line in diff.first_request.diff.splitlines()[2:] if line[0] in "+-"]


def test_prompts_and_models_are_compared_even_if_the_answers_are_equal(provider, capsys):
    provider.respond = lambda request: Answer("Done")

    def ask_clerk(system="You are a clerk.", **fields):
        complete([{"role": "system", "content": f"{system} Run {uuid.uuid4()}"}], **fields)

    baseline = record_function(ask_clerk)
    assert fabula.diff(baseline, record_function(ask_clerk)).first_request is None
    diff = fabula.diff(baseline, record_function(partial(ask_clerk, model="large")))
    assert diff.identical and list_changed_lines(diff) == ["-openai/small", "+openai/large"]
    print_diff(diff)
    assert "The first request that differs is from clerk" in capsys.readouterr().out
    diff = fabula.diff(baseline, record_function(partial(ask_clerk, "You are a judge.")))
    assert diff.identical
    assert "You are a clerk." in diff.first_request.reason and "You are a judge." in list_changed_lines(diff)[1]


def test_changed_instructions_precede_the_consequences_of_another_answer(provider):
    answers = iter("abcdef")
    provider.respond = lambda request: Answer(next(answers))
    a, b = (
        record_function(lambda tone=tone: ask(ask(ask("Start")), f"You are a reviewer. Be {tone}."))
        for tone in ("kind", "strict")
    )
    diff = fabula.diff(a, b)
    assert (diff.first_divergence.turn, diff.first_request.a) == (1, "3.program.call1")


def test_order_of_requests_is_ignored(provider):
    provider.respond = lambda request: Answer("Done")
    a, b = (record_function(lambda texts=texts: [*map(ask, texts)]) for texts in ("xy", "yx"))
    assert fabula.diff(a, b).first_request is None


def test_prompt_of_an_agent_of_a_team_is_compared(provider):
    provider.respond = order_team.respond
    episode = fabula.run_team(order_team.build_team, "Refund order 17", model=MOCK).episode
    options = {"allow": [order_team.build_team], "tools": {"look_up": "pure"}}
    diff = fabula.diff(fabula.fork(episode, do.Prompt(role="reviewer", text="Be strict."), **options).episode)
    assert diff.first_request.role == "reviewer" and list_changed_lines(diff)[-1] == "+Be strict."
