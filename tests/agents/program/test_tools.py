"""Which of a program's tools run when it is replayed, resumed or forked."""

import asyncio
import json
import signal
import subprocess
import threading
import uuid
from collections import Counter
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

import pytest

import fabula
from fabula import BadInput, UndeclaredTools, do
from support.commands import COMMAND
from support.programs import ask, assert_replays, get_output, run_agent, write_command
from support.provider import Page
from support.servers import wait_until

MAILER = """
    import fabula

    {decorator}
    def send(to):
        with open("outbox", "a") as outbox:
            outbox.write(to + "\\n")
        if os.path.exists("hang"):
            time.sleep(60)
        return "sent to " + to

    messages = [{{"role": "user", "content": "send to=ann; send to=bob"}}]
    tools = [{{"type": "function", "function": {{"name": "send"}}}}]
    while calls := (message := complete(messages, tools=tools)).get("tool_calls"):
        try:
            result = send(**json.loads(calls[0]["function"]["arguments"]))
        except InterruptedError:
            result = "unknown"
        messages += [message, {{"role": "tool", "tool_call_id": calls[0]["id"], "content": result}}]
    print(message["content"])
"""
EXTERNAL = '@fabula.tool("external", stub=lambda to: "stub for " + to)'


def read_outbox():
    return Path("outbox").read_text().split()


def test_undeclared_tool_is_recorded_but_never_run_again(model):
    runs = []

    def look_up(key):
        runs.append(key)
        return key.upper()

    def program(task):
        return run_agent(task, look_up)

    result = fabula.record(program, "look_up key=a; look_up key=b")
    calls = fabula.show(result.episode).tool_calls
    assert [(call.id, call.arguments, call.result) for call in calls] == [
        ("1.program.call2", {"key": "a"}, "A"),
        ("2.program.call2", {"key": "b"}, "B"),
    ]
    for operation in (fabula.verify, fabula.fork):
        with pytest.raises(UndeclaredTools, match="look_up") as error:
            operation(result.episode, allow=[program])
        assert error.value.tools == ("look_up",)
    with pytest.raises(BadInput, match="would really run"):
        fabula.fork(result.episode, tools={"look_up": "external"}, allow=[program])
    assert runs == ["a", "b"]
    fork = fabula.fork(result.episode, do.Force(event=calls[0].id, text="Z"), tools={"*": "pure"}, allow=[program])
    assert get_output(fork) == "Z | B"
    assert get_output(fabula.fork(fork.episode, do.Resample(event="3.program.call1"), allow=[program])) == "Z | B"
    assert_replays(fork, program)


def test_kinds_decide_what_runs_again(model):
    runs = []

    def program(task):
        total = [0]

        @fabula.tool("pure")
        def look_up(key):
            runs.append("pure")
            return key.upper()

        @fabula.tool("stateful")
        def add(n):
            runs.append("stateful")
            total[0] += int(n)
            return total[0]

        @fabula.tool("external", stub=lambda to: "stubbed")
        def send(to):
            runs.append("external")
            return "sent"

        return f"{run_agent(task, look_up, add, send)} = {total[0]}"

    result = fabula.record(program, "look_up key=a; add n=2; send to=b; add n=3")
    assert get_output(result) == "A | 2 | sent | 5 = 5"
    assert len(fabula.show(result.episode).tool_calls) == 4
    runs.clear()
    assert_replays(result, program)
    assert runs == ["stateful"] * 2
    assert_replays(result, program, check_tools=True)
    assert runs[2:] == ["pure", "stateful", "stateful"]
    assert get_output(fabula.fork(result.episode, at=4, allow=[program])) == "A | 2 | sent | 5 = 5"
    stubbed = fabula.fork(result.episode, at=3, allow=[program])
    assert get_output(stubbed) == "A | 2 | stubbed | 5 = 5"
    assert_replays(stubbed, program)
    forced = fabula.fork(result.episode, do.Force(event="3.program.call2", text="bounced"), allow=[program])
    assert get_output(forced) == "A | 2 | bounced | 5 = 5"
    assert fabula.show(forced.episode).tool_calls[2].result == "bounced"
    assert "external" not in runs
    fabula.fork(result.episode, at=3, allow_side_effects=["send"], allow=[program])
    assert runs.count("external") == 1


@dataclass
class Receipt:
    number: int


def test_external_results_and_exceptions_keep_their_types(model):
    runs = []

    @fabula.tool("external")
    async def pay(amount: int) -> Receipt:
        runs.append(amount)
        if amount < 0:
            raise KeyError(amount)
        return Receipt(amount)

    async def program():
        await asyncio.to_thread(ask, "a")
        with pytest.raises(KeyError, match="-1"):
            await pay(-1)
        return (await pay(4)).number

    result = fabula.record(program)
    assert get_output(result) == "4"
    assert_replays(result, program)
    with pytest.raises(BadInput, match="allow_side_effects=pay"):
        fabula.fork(result.episode, at=1, allow=[program])
    assert runs == [-1, 4]


def test_external_call_with_other_arguments_does_not_run_on_resume(model):
    recipients, sent = ["ann"], []

    @fabula.tool("external")
    def send(to, token):
        sent.append(to)

    def program():
        ask("a")
        send(recipients[0], uuid.uuid4().hex)
        raise ValueError("bug")

    failed = fabula.record(program)
    assert fabula.resume(failed.episode, allow=[program]).status == "failed"
    recipients[0] = "bob"
    with pytest.raises(BadInput, match="the call of send"):
        fabula.resume(failed.episode, allow=[program])
    assert sent == ["ann"]


@pytest.mark.parametrize("kind", ["pure", "external"])
def test_sub_agent_in_a_tool_has_its_own_calls(model, kind):
    @fabula.tool(kind, stub=(lambda topic: "stub") if kind == "external" else None)
    def consult(topic):
        return ask(topic, system="You are an expert.")

    def program(task):
        return run_agent(task, consult)

    result = fabula.record(program, "consult topic=tax")
    assert (result.turns, get_output(result)) == (3, "echo tax")
    assert_replays(result, program)
    assert get_output(fabula.fork(result.episode, at=3, allow=[program])) == "echo tax"
    if kind == "pure":
        fork = fabula.fork(result.episode, do.Force(event="2.program.call1", text="pay it"), allow=[program])
        assert get_output(fork) == "pay it"
    else:
        with pytest.raises(BadInput, match="inside"):
            fabula.fork(result.episode, do.Force(event="2.program.call1", text="pay it"), allow=[program])


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize(("recorded", "current"), [("10", "20"), (KeyError("a"), "20"), ("10", KeyError("b"))])
def test_pure_tool_that_overlapped_a_model_call_keeps_its_recorded_result(model, is_async, recorded, current):
    results, has_started, has_answer = [recorded], threading.Event(), threading.Event()

    def get_price():
        has_started.set()
        assert has_answer.wait(30)
        if isinstance(results[-1], Exception):
            raise results[-1]
        return results[-1]

    async def get_price_async():
        return await asyncio.to_thread(get_price)

    tool = fabula.tool("pure")(get_price_async if is_async else get_price)

    async def program():
        has_started.clear()
        has_answer.clear()
        price = asyncio.create_task(tool() if is_async else asyncio.to_thread(tool))
        assert await asyncio.to_thread(has_started.wait, 30)
        await asyncio.to_thread(ask, "concurrent")
        has_answer.set()
        (outcome,) = await asyncio.gather(price, return_exceptions=True)
        return await asyncio.to_thread(ask, repr(outcome))

    result = fabula.record(program)
    results.append(current)
    assert_replays(result, program)
    assert get_output(fabula.fork(result.episode, at=2, allow=[program])) == f"echo {recorded!r}"


def test_state_that_runs_share_is_refused(model):
    stock = {"lamp": 5}

    def take(item):
        stock[item] -= 1
        return "left" if stock[item] else "none left"

    def program(task):
        return run_agent(task, take)

    episode = fabula.record(program, "take item=lamp", tools={"take": "stateful"}).episode
    with pytest.raises(BadInput, match="`stock`, which all runs share"):
        fabula.effect(episode, do.Prompt(role="clerk", text="x"), on="turns", allow=[program])
    assert len(model.requests) == 2


def test_decorator_that_is_added_after_the_recording_takes_control(model):
    episode = fabula.record(write_command(MAILER.format(decorator=""))).episode
    command = write_command(MAILER.format(decorator=EXTERNAL))
    assert get_output(fabula.fork(episode, at=2, allow=[command])) == "sent to ann | stub for bob"
    assert fabula.verify(episode, allow=[command]).identical
    assert read_outbox() == ["ann", "bob"]


def test_decorator_that_is_removed_after_the_recording_is_noticed(model):
    episode = fabula.record(write_command(MAILER.format(decorator=EXTERNAL))).episode
    command = write_command(MAILER.format(decorator=""))
    for turn in (0, 2):
        with pytest.raises(UndeclaredTools):
            fabula.fork(episode, at=turn, allow=[command])
    assert read_outbox() == ["ann", "bob"]


def test_external_call_that_is_killed_does_not_run_twice(model, monkeypatch):
    monkeypatch.setenv("FABULA_LEASE_S", "0.5")
    command = write_command(MAILER.format(decorator=EXTERNAL))
    Path("hang").touch()
    with subprocess.Popen([*COMMAND, "record", "--", *command.arguments], stdin=subprocess.DEVNULL) as process:
        wait_until(lambda: process.poll() is not None or (Path("outbox").exists() and read_outbox()))
        process.send_signal(signal.SIGKILL)
    Path("hang").unlink()
    result = fabula.resume("last", allow=[command])
    assert (get_output(result), read_outbox()) == ("unknown | sent to bob", ["ann", "bob"])
    assert "may or may not have taken effect" in result.warnings[0]
    assert_replays(result, command)


def test_tool_that_the_program_cancels_replays(model):
    @fabula.tool("pure")
    async def search():
        await asyncio.sleep(60)

    async def program():
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(search(), 0.3)
        return await asyncio.to_thread(ask, "a")

    assert_replays(fabula.record(program), program)


def test_changed_result_of_an_undecorated_tool_names_the_way_out(model):
    prices = iter([10, 12])

    def get_price():
        return next(prices)

    def program():
        return run_agent("get_price", get_price)

    episode = fabula.record(program, tools={"*": "pure"}).episode
    assert '@fabula.tool("pure")' in fabula.verify(episode, allow=[program]).divergence.reason


def test_replay_ignores_only_the_output_of_tools_that_do_not_run(model):
    code = """
        import fabula

        @fabula.tool("external")
        def send(to):
            print("sending to", to)

        print({greeting!r})
        for index in range(20):
            send(index)
        print(ask("a"))
    """
    result = fabula.record(command := write_command(code.format(greeting="hello")))
    assert get_output(result).count("sending") == 20
    assert_replays(result, command)
    changed_command = write_command(code.format(greeting="bye"))
    assert "-hello" in fabula.verify(result.episode, allow=[changed_command]).divergence.diff


def test_any_external_callable_is_controlled(model):
    sent, declare = [], fabula.tool("external")

    class Mailer:
        def __call__(self, to):
            sent.append(to)

        def send(self, to):
            sent.append(to)

        @declare
        @staticmethod
        def notify(to):
            sent.append(to)

    def deliver(channel, to):
        sent.append(to)

    tools = [
        *map(declare, (Mailer(), Mailer().send, partial(deliver, "mail"), cache(lambda to: sent.append(to)))),
        Mailer.notify,
    ]

    def program():
        for tool in tools:
            tool(ask("a"))

    assert_replays(fabula.record(program), program)
    assert len(sent) == len(tools)


@pytest.mark.parametrize(("target", "expected"), [(lambda: (yield), "generator"), (Receipt(1), "below the framework")])
def test_external_tool_that_cannot_be_controlled_is_refused(target, expected):
    with pytest.raises(BadInput, match=expected):
        fabula.tool("external")(target)


def test_subclass_of_a_json_type_keeps_its_methods(model):
    @fabula.tool("pure")
    def count_letters(text):
        return Counter(text)

    def program():
        return count_letters(ask("aaa")).most_common(1)

    assert_replays(fabula.record(program), program)


@pytest.mark.parametrize("kind", ["pure", "stateful", "external"])
def test_resume_repeats_the_tool_that_stopped_the_program(model, kind):
    errors, runs = [KeyError("bug")], []

    @fabula.tool(kind)
    def charge():
        runs.append(1)
        if errors:
            raise errors.pop()
        return "paid"

    def program():
        ask("a")
        return ask(charge())

    episode = fabula.record(program).episode
    if kind == "external":
        assert (fabula.resume(episode, allow=[program]).status, len(runs)) == ("failed", 1)
    result = fabula.resume(episode, allow=[program], allow_side_effects=["charge"] * (kind == "external"))
    assert (get_output(result), len(runs)) == ("echo paid", 2)
    assert_replays(result, program)


def test_interrupted_external_call_runs_again_only_if_it_is_allowed(model):
    delays_s, runs = [5], []

    @fabula.tool("external")
    async def charge():
        runs.append(1)
        await asyncio.sleep(delays_s.pop() if delays_s else 0)

    async def program():
        await asyncio.to_thread(ask, "a")
        await asyncio.wait_for(charge(), 0.3)

    episode = fabula.record(program).episode
    assert "`allow_side_effects=charge`" in fabula.resume(episode, allow=[program]).reason
    assert len(runs) == 1
    result = fabula.resume(episode, allow=[program], allow_side_effects=["charge"])
    assert (result.status, len(runs)) == ("completed", 2)
    assert_replays(result, program)


def test_forced_result_changes_one_of_several_with_the_same_id(model):
    def ping():
        return "ok"

    def program():
        return run_agent("ping; ping; ping", ping)

    def respond(request):
        results = [message["content"] for message in request.messages if message["role"] == "tool"]
        call = {"id": "call_0", "type": "function", "function": {"name": "ping", "arguments": "{}"}}
        message = {"role": "assistant", "content": " ".join(results)} | (
            {"tool_calls": [call]} if len(results) < 3 else {}
        )
        return Page(json.dumps({"choices": [{"index": 0, "message": message, "finish_reason": "stop"}]}))

    model.respond = respond
    episode = fabula.record(program, tools={"ping": "pure"}).episode
    assert get_output(fabula.fork(episode, do.Force(event="2.program.call2", text="X"), allow=[program])) == "ok X ok"
