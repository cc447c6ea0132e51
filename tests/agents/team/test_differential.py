"""A fork ends with the transcript and the tool state of a direct run of plain AutoGen with the same model responses.

By default a sample of the matrix runs. With FULL_MATRIX=1, every cut runs with every intervention, and `-s` prints the
number of compared forks.
"""

import asyncio
import os
import random
import signal
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
from autogen_agentchat.agents import BaseChatAgent
from autogen_agentchat.teams import DiGraphBuilder, GraphFlow
from hypothesis import HealthCheck, Phase, given, settings, strategies

from fabula import BadInput, aio, do, tool
from fabula.agents.tools.records import list_tool_calls
from fabula.engine.logs import load_log
from fabula.engine.runtime import open_runtime
from support import stories
from support.differential import interruptible, teams
from support.differential.cases import KINDS, TARGETED_KINDS, Case, list_cases
from support.differential.model import ScriptedModel
from support.differential.oracle import OTHER_MODEL, TASK, Change, run_directly
from support.differential.teams import DECLARATIONS, OUTBOX, TEAM_SPECS, TOOL_NAMES, TeamSpec
from support.provider import Answer
from support.servers import wait_until_async

IS_FULL_MATRIX = bool(os.environ.get("FULL_MATRIX"))
SPECS = {spec.type: spec for spec in TEAM_SPECS}
pytestmark = [
    pytest.mark.filterwarnings("ignore:.*(approval|LocalCommandLine|iscoroutinefunction|Pydantic serializer)")
]
pytestmark += [pytest.mark.timeout(0)] * IS_FULL_MATRIX


@pytest.fixture(autouse=True)
async def model(provider):
    provider.respond = ScriptedModel()
    yield provider.respond
    await close_client()


async def close_client():
    if teams.get_client.cache_info().currsize:
        await teams.get_client().close()
        teams.get_client.cache_clear()


def read_outbox():
    return OUTBOX.read_text() if OUTBOX.exists() else ""


async def read_calls_and_messages(episode):
    """Include the events that a fork inherits."""
    log, _ = await load_log(episode)
    return [event for event in log.history.events if event.type in ("call", "spoke")]


class Comparison:
    """Records the team of `spec`, and compares it and its forks with direct runs."""

    def __init__(self, spec, model):
        self.spec, self.model, self.fork_count = spec, model, 0
        self.factories = teams.create_factories(spec)
        self._expected_results = {}  # by changes, since a turn and its first event are the same cut in a direct run

    async def record_parent(self, **options):
        expected = await run_directly(self.spec)
        result = await aio.run_team(self.factories[0], TASK, tools=DECLARATIONS.get(self.spec.type), **options)
        await self.assert_matches(result, expected)
        return result.episode

    async def list_cases(self, episode):
        return list_cases(await read_calls_and_messages(episode), *self.factories[1:])

    async def assert_matches(self, result, expected):
        assert (result.status, result.reason, result.warnings) == ("completed", "", [])
        transcript = [(entry.speaker, entry.text) for entry in await stories.read_transcript(result.episode)]
        assert transcript == expected[0]
        assert teams.builders[-1].read_state() == expected[1]
        assert (await aio.verify(result.episode, allow=self.factories)).divergence is None

    async def compare_fork(self, episode, case, inherited_changes=()):
        """Return the fork's id, or None if it is refused, as an agent cannot be switched off within a turn."""
        if case.change.kind == "off" and case.change.kept:
            with pytest.raises(BadInput, match=f"give `at={case.change.turn}`"):
                await aio.fork(episode, case.interventions, at=case.at, allow=self.factories)
            return None
        changes = (*inherited_changes, case.change)
        if changes not in self._expected_results or any(change.kind == "resample" for change in changes):
            self._expected_results[changes] = await run_directly(self.spec, changes)
        expected, outbox = self._expected_results[changes], read_outbox()
        result = await aio.fork(episode, case.interventions, at=case.at, allow=self.factories)
        await self.assert_matches(result, expected)
        assert read_outbox() == outbox, "an external tool ran"
        self.fork_count += 1
        return result.episode

    async def compare_forks(self, parent, cases, rng, second_fork_interval):
        """Compare each of `cases`, and a fork of every `second_fork_interval`th fork. Report all that differ."""
        failures = []
        for index, case in enumerate(cases):
            teams.builders.clear()
            self.model.resampled_digests.clear()
            description = str(case)
            try:
                fork = await self.compare_fork(parent, case)
                if fork and index % second_fork_interval == 0:
                    later_cases = [
                        later
                        for later in await self.list_cases(fork)
                        if later.change.turn > case.change.turn and later.change.kind in ("none", *TARGETED_KINDS)
                    ]
                    for later in rng.sample(later_cases, min(1, len(later_cases))):
                        description += f", then {later}"
                        await self.compare_fork(fork, later, [case.change])
            except Exception as error:
                error.add_note(f"{self.spec.type}: {description}")
                failures.append(error)
        print(f"\n{self.spec.type}: compared {self.fork_count} forks")
        if failures:
            raise ExceptionGroup(f"{len(failures)} forks differ from their direct runs", failures)


def sample_cases(cases, kinds, rng):
    """Return one case of each of `kinds`. A cut after turn 1 is preferred, since it has state to rebuild."""
    groups = ([case for case in cases if case.change.kind == kind] for kind in kinds)
    groups = ([case for case in group if is_late_fork(case)] or group for group in groups)
    return [rng.choice(group) for group in groups if group]


def is_late_fork(case):
    return case.change.turn > 1 and not (case.change.kind == "off" and case.change.kept)


def list_live_servers():
    process_ids = (line for path in Path().glob("*/server.pid") for line in path.read_text().split())
    return [process_id for process_id in map(int, process_ids) if is_process_alive(process_id)]


def is_process_alive(process_id):
    try:
        os.kill(process_id, 0)
    except ProcessLookupError:
        return False
    return True


@pytest.mark.parametrize("team_type", SPECS)
async def test_forks_match_direct_runs(provider, model, team_type):
    if team_type == "graph":  # the fan-out finishes in the reverse of participant order
        provider.delay_s = lambda request: 0.02 * ("of ann. Call" in request.prompt)
    comparison, rng = Comparison(SPECS[team_type], model), random.Random(team_type)
    cases = await comparison.list_cases(parent := await comparison.record_parent())
    if not IS_FULL_MATRIX:  # there are more teams than kinds, so each kind runs
        cases = sample_cases(cases, [KINDS[list(SPECS).index(team_type) % len(KINDS)]], rng)
    async with open_runtime():  # the calls within share one connection
        await comparison.compare_forks(parent, cases, rng, second_fork_interval=5)
    assert list_live_servers() == []


TOOL_MIXES = strategies.builds(
    TeamSpec,
    strategies.sampled_from(["round_robin", "swarm", "graph", "team_tool"]),
    strategies.lists(strategies.sampled_from(TOOL_NAMES), min_size=1, unique=True).map(tuple),
    strategies.lists(strategies.sampled_from(["look_up", "reject_input", "send_email"]), unique=True).map(tuple),
    strategies.integers(1, 4),
    strategies.booleans(),
    strategies.booleans(),
)


@settings(max_examples=25 if IS_FULL_MATRIX else 2, suppress_health_check=list(HealthCheck), phases=[Phase.generate])
@given(spec=TOOL_MIXES, seed=strategies.integers(0, 999))
async def test_forks_match_direct_runs_for_generated_tool_mixes(model, spec, seed):
    model.resampled_digests.clear()
    comparison, rng = Comparison(spec, model), random.Random(seed)
    try:
        cases = await comparison.list_cases(parent := await comparison.record_parent())
        kinds = KINDS if IS_FULL_MATRIX else rng.sample(KINDS, 1)
        await comparison.compare_forks(parent, sample_cases(cases, kinds, rng), rng, second_fork_interval=5)
    finally:
        await close_client()


async def test_agent_that_is_switched_off_after_the_orchestrator_chose_it_does_not_speak(model):
    comparison = Comparison(SPECS["magentic_one"], model)
    parent = await comparison.record_parent()
    turn = next(entry.turn for entry in await stories.read_transcript(parent) if entry.speaker == "bob")
    fork = await comparison.compare_fork(parent, Case(turn, [do.Off("bob")], Change("off", turn)))
    assert "bob" not in {entry.speaker for entry in await stories.read_transcript(fork)}


async def test_agent_cannot_be_switched_off_within_a_turn(model):
    comparison = Comparison(SPECS["selector"], model)
    with pytest.raises(BadInput, match="in the middle of turn 1; give `at=1`"):
        await aio.fork(await comparison.record_parent(), do.Off("bob"), at="1.team.call2", allow=comparison.factories)


@pytest.mark.parametrize(
    ("team_type", "interventions", "reason"),
    [
        (
            "structured",
            [do.Edit({"text": "Prose"}, event="2.team.2"), do.Force(text="Prose", event="2.team.call1")],
            "must be JSON",
        ),
        ("structured", [do.Edit({"text": '{"finding": 1}'}, role="bob", turn=2)], "finding: 1 is not of type 'string'"),
        ("memory", [do.Force(text="{}", event="1.team.call1")], "'appends' is a required property"),
    ],
)
async def test_text_that_an_agent_cannot_parse_is_refused_before_any_call(provider, team_type, interventions, reason):
    factory, *_ = teams.create_factories(SPECS[team_type])
    parent = (await aio.run_team(factory, TASK)).episode
    provider.requests.clear()
    for intervention in interventions:
        with pytest.raises(BadInput, match=reason):
            await aio.fork(parent, intervention, allow=[factory])
    assert (provider.requests, len(await aio.ls())) == ([], 1)


async def test_unknown_tools_and_invalid_json_are_recorded_as_failed_calls():
    factory, *_ = teams.create_factories(TeamSpec("round_robin", makes_invalid_calls=True))
    log, _ = await load_log((await aio.run_team(factory, TASK, turns=1)).episode)
    failed_calls = [call for call in list_tool_calls(log.history.events, log.paragraphs) if call.is_error]
    assert [(call.role, call.name, call.arguments) for call in failed_calls] == [
        ("ann", "no_such_tool", {}),
        ("ann", "add_item", {"invalid_json": '{"task": '}),
    ]
    assert [event.id async for _, event in aio.tail(log.episode, failures=True)] == [call.id for call in failed_calls]


async def test_fan_out_is_concurrent(provider):
    provider.delay_s = lambda request: 0.05 * bool(request.body.get("tools"))
    await aio.run_team(teams.create_factories(SPECS["graph"])[0], TASK, turns=2)
    assert provider.most_in_flight == 2


async def test_budget_suspension_in_a_fan_out_resumes_without_repeating_a_call(provider, model):
    comparison, expected = Comparison(SPECS["graph"], model), await run_directly(SPECS["graph"])
    request_count, outbox = len(provider.requests), read_outbox()
    stories.write_config("[limits]\ncalls = 2")
    assert (await aio.run_team(comparison.factories[0], TASK)).status == "suspended"
    stories.write_config()
    await comparison.assert_matches(await aio.resume("last", allow=comparison.factories), expected)
    assert (len(provider.requests), read_outbox()) == (2 * request_count, 2 * outbox)


async def test_new_stateful_call_in_a_fan_out_waits_for_the_inherited_calls_of_other_agents(provider):
    def build_team():
        builder, graph = teams.TeamBuilder(SPECS["graph"]), DiGraphBuilder()
        teams.builders.append(builder)

        @tool("pure")
        async def wait_for_ann(task: str) -> str:
            await wait_until_async(lambda: len(builder.items) == 4)
            return "done"

        tools = [teams.build_tools(builder.items, 1)["add_item"], wait_for_ann]
        for name, call_count in (("ann", 4), ("bob", 2)):
            graph.add_node(builder.build_assistant(name, tools=tools, max_tool_iterations=call_count))
        return GraphFlow(graph.get_participants(), graph.build())

    def respond(request):
        name = "bob" if "of bob" in request.prompt else "ann"
        is_waiting = name == "bob" and request.messages[-1]["role"] != "tool"
        return Answer(tool_call=("wait_for_ann" if is_waiting else "add_item", {"task": name}))

    provider.respond = respond
    parent = await aio.run_team(build_team, TASK)
    expected = (teams.builders[-1].items, await stories.read_transcript(parent.episode))
    cut = next(
        event.id for event in await stories.read_events(parent.episode, "call") if event.body.purpose == "bob.add_item"
    )
    fork = await aio.fork(parent.episode, at=cut, allow=[build_team])
    assert ((teams.builders[-1].items, await stories.read_transcript(fork.episode)), fork.warnings) == (expected, [])


@pytest.mark.parametrize("kind", ["edit", "swap_agent", "swap_team"])
async def test_tools_of_a_fork_are_checked_against_their_own_results(kind):
    factories = teams.create_factories(TeamSpec("round_robin", bob_tools=("look_up",)))
    intervention = {
        "edit": do.Edit({"text": "Edited text"}, event="2.team.2"),
        "swap_agent": do.Use("bob", factories[2], turn=3),
        "swap_team": do.Use("team", factories[1], turn=3),
    }[kind]
    fork = await aio.fork((await aio.run_team(factories[0], TASK)).episode, intervention, allow=factories)
    assert (await aio.verify(fork.episode, check_tools=True, allow=factories)).divergence is None


class FailingAgent(BaseChatAgent):
    produced_message_types = ()

    def __init__(self, delay_s):
        super().__init__("faulty", "Raises.")
        self._delay_s = delay_s

    async def on_messages(self, messages, cancellation_token):
        await asyncio.sleep(self._delay_s)
        raise LookupError("the agent has a bug")

    async def on_reset(self, cancellation_token):
        pass


@pytest.mark.parametrize("delay_s", [0, 0.2], ids=["before its peer", "after its peer"])
async def test_agent_that_raises_in_a_fan_out_fails_the_episode(delay_s):
    def build_team():
        builder, graph = teams.TeamBuilder(SPECS["graph"]), DiGraphBuilder()
        graph.add_node(builder.build_assistant("bob")).add_node(FailingAgent(delay_s))
        return GraphFlow(graph.get_participants(), graph.build())

    async with asyncio.timeout(30):
        results = [await aio.run_team(build_team, TASK), await aio.resume("last", allow=[build_team])]
    assert [(result.status, "the agent has a bug" in result.reason) for result in results] == [("failed", True)] * 2
    assert len(read_outbox().splitlines()) <= 1


async def test_team_on_a_worker_matches_a_direct_run_with_one_member_changed(model):
    comparison = Comparison(SPECS["round_robin"], model)
    async with aio.worker(allow=comparison.factories):
        result = await aio.run_team(comparison.factories[0], TASK, use={"bob": f"openai/{OTHER_MODEL}"})
        assert result.on_fleet
        await comparison.assert_matches(
            result, await run_directly(comparison.spec, [Change("swap_model", 0)], is_fork=False)
        )
        case = Case(2, [do.Use("bob", comparison.factories[2])], Change("swap_agent", 2))
        await comparison.compare_fork(await comparison.record_parent(), case)


async def interrupt_all_tasks(provider, signal_number):
    """Interrupt each episode in the call that its task names. With no `signal_number`, cancel them in this process."""

    def are_all_blocked():
        has_started = {(task, task, "2") for task in interruptible.TASKS[1:]} <= set(interruptible.read_executions())
        return has_started and any(map(interruptible.is_blocking_request, provider.requests))

    if not signal_number:
        run_task = asyncio.create_task(interruptible.run_all_tasks())
        await wait_until_async(are_all_blocked)
        run_task.cancel()
        await asyncio.wait([run_task])
        return
    program = f"import asyncio, {interruptible.__name__} as module; asyncio.run(module.run_all_tasks())"
    search_path = os.pathsep.join(filter(None, [str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH")]))
    with subprocess.Popen([sys.executable, "-c", program], env=os.environ | {"PYTHONPATH": search_path}) as process:
        try:
            await wait_until_async(are_all_blocked)
            process.send_signal(signal_number)
            await asyncio.to_thread(process.wait, 30)
        finally:
            process.kill()


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, None, *[signal.SIGINT] * IS_FULL_MATRIX])
async def test_resume_after_an_interruption_repeats_no_side_effect_and_rebuilds_state(provider, signal_number):
    provider.respond = interruptible.answer_request
    provider.delay_s = lambda request: 600 * interruptible.is_blocking_request(request)
    interruptible.BLOCKING_MARKER.touch()
    await interrupt_all_tasks(provider, signal_number)
    interruptible.BLOCKING_MARKER.unlink()
    episodes = {result.title: result.episode for result in await aio.ls()}
    for task in interruptible.TASKS:
        result = await aio.resume(episodes[task], allow=[interruptible.build_team])
        texts = [entry.text for entry in await stories.read_transcript(result.episode)]
        assert (result.status, texts[-1]) == ("completed", "[1, 2, 3]")
        is_effect_unknown = task in ("external", "undeclared")
        assert sum("may or may not have taken effect" in text for text in texts) == is_effect_unknown
        assert [warning.partition(";")[0] for warning in result.warnings] == [
            "undeclared has no declared kind, so its recorded calls did not run again, and its state was not rebuilt",
            *[f"a call of {task} was interrupted and did not run again"] * is_effect_unknown,
        ]
        assert (await aio.verify(result.episode, allow=[interruptible.build_team])).identical
    counts = Counter(execution for execution in interruptible.read_executions() if execution[1] != "stateful")
    assert list(counts.values()) == [1] * 4 * len(interruptible.TASKS)
