import random
from pathlib import Path

import pytest

import fabula
from fabula.testing import EpisodeReplayer
from support import refund_program
from support.actors import Done, FunctionActor, Go
from support.provider import Answer, Error
from support.refund_model import REFUNDED_REPLY
from support.refund_program import REFUND_17, REFUND_18, TOOL_KINDS, handle_request

PATH = Path("episodes/test.jsonl")


def create_replayer(recorded_paths=None):
    return EpisodeReplayer(PATH, None if recorded_paths is None else recorded_paths.append)


def test_program_is_recorded_only_on_request_and_then_replays_without_a_call(refund_provider, monkeypatch):
    with pytest.raises(AssertionError, match=r"no recorded episode at episodes/test\.jsonl\.\n.*--fabula-update"):
        create_replayer().run_program(handle_request, REFUND_17, tools=TOOL_KINDS)
    assert not refund_provider.requests

    recorded_paths = []
    for _ in range(2):  # an episode that still replays is not recorded again
        create_replayer(recorded_paths).run_program(handle_request, REFUND_17, tools=TOOL_KINDS)
    assert recorded_paths == [PATH]

    refund_provider.requests.clear()
    monkeypatch.setenv("OPENAI_BASE_URL", f"{refund_provider.url}/elsewhere/v1")
    PATH.write_bytes(PATH.read_bytes().replace(b"\n", b"\r\n"))  # as Git may check it out
    trial = create_replayer().run_program(lambda task: handle_request(task), REFUND_17, tools=TOOL_KINDS)
    assert (trial.output, len(trial.tool_calls), refund_provider.requests) == (REFUNDED_REPLY, 3, [])


def test_changed_task_request_or_tool_result_fails_with_a_diff_until_updated(refund_provider, monkeypatch):
    def get_failure(program, task):
        with pytest.raises(AssertionError, match="--fabula-update") as failure:
            create_replayer().run_program(program, task, tools=TOOL_KINDS)
        return [" ".join(line.split()) for line in str(failure.value).splitlines()]

    create_replayer([]).run_program(handle_request, REFUND_17, tools=TOOL_KINDS)
    assert {'- "text": "Refund order 17",', '+ "text": "Refund order 18",'} <= {*get_failure(handle_request, REFUND_18)}
    assert any(
        line[0] == "+" and "17, please" in line
        for line in get_failure(lambda task: handle_request(f"{task}, please"), REFUND_17)
    )

    @fabula.tool("pure")
    def get_order(order_id):
        return '{"days_since_delivery": 44}'

    monkeypatch.setattr(refund_program, "get_order", get_order)
    assert {'- "days_since_delivery": 45', '+ "days_since_delivery": 44'} <= {*get_failure(handle_request, REFUND_17)}
    create_replayer([]).run_program(handle_request, REFUND_17, tools=TOOL_KINDS)
    assert "44" in create_replayer().run_program(handle_request, REFUND_17, tools=TOOL_KINDS).tool_calls[0].result


def test_failed_run_does_not_replace_the_file(refund_provider):
    PATH.parent.mkdir()
    PATH.write_text("<<<<<<< HEAD")
    with pytest.raises(AssertionError, match="line 1"):
        create_replayer().run_program(handle_request, REFUND_17)
    refund_provider.respond = lambda request: Error(400)
    with pytest.raises(AssertionError, match="was not written, because the run is unusable"):
        create_replayer([]).run_program(handle_request, REFUND_17)
    assert PATH.read_text() == "<<<<<<< HEAD"


async def test_team_replays_under_another_default_model_and_shows_a_changed_prompt(refund_provider, monkeypatch):
    from autogen_agentchat.agents import AssistantAgent

    def build_factory(prompt):
        return lambda model_client: AssistantAgent("clerk", model_client, system_message=f"Be brief.\n{prompt}")

    refund_provider.respond = lambda request: Answer("Hello.")
    monkeypatch.setenv("FABULA_MODEL", "openai/mock")
    await create_replayer([]).aio.run_team(build_factory("Be kind."), "Greet me.")
    monkeypatch.delenv("FABULA_MODEL")
    assert create_replayer().run_team(build_factory("Be kind."), "Greet me.").transcript[-1].text == "Hello."
    with pytest.raises(AssertionError, match=r" Be brief\.\n-Be kind\.\n\+Be rude\."):
        await create_replayer().aio.run_team(build_factory("Be rude."), "Greet me.")
    with pytest.raises(AssertionError, match=r'\+ +"model": "openai/other"'):
        create_replayer().run_team(build_factory("Be kind."), "Greet me.", model="openai/other")
    assert len(refund_provider.requests) == 1


def test_each_cast_of_a_test_has_its_own_file_and_must_be_deterministic():
    async def draw_seeded(context):
        return str(context.random().random())

    async def draw_unseeded(context):
        return str(random.random())

    replayer = create_replayer(recorded_paths := [])
    recorded = replayer.run_cast({"doer": FunctionActor(draw_seeded)}, Go("a"))
    with pytest.raises(AssertionError, match="It has just been recorded"):
        replayer.run_cast({"doer": FunctionActor(draw_unseeded)}, Go("a"))
    assert [path.name for path in recorded_paths] == ["test.jsonl", "test.2.jsonl"]
    assert (
        create_replayer().run_cast({"doer": FunctionActor(draw_seeded)}, Go("a")).last(Done).text
        == recorded.last(Done).text
    )
    with pytest.raises(AssertionError, match="The arguments differ"):
        create_replayer().run_cast({"doer": FunctionActor(draw_seeded)}, Go("b"))
