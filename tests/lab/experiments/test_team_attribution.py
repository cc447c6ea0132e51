"""Attribution to one agent of a user's team."""

import itertools
import shlex

import pytest
from autogen_agentchat.agents import AssistantAgent
from autogen_agentchat.teams import DiGraphBuilder, GraphFlow, SelectorGroupChat
from autogen_agentchat.tools import AgentTool
from typer.testing import CliRunner

import fabula
from fabula import BadInput, aio, do
from fabula.agents.members import get_acting_role
from fabula.cli.main import build_app
from support import stories
from support.provider import Answer
from support.stories import MOCK

sent_emails, ticket_numbers = [], itertools.count()


@fabula.tool("external", stub=lambda: "sent")
def send_email() -> str:
    sent_emails.append("email")
    return "sent"


def build_team(client, tool=send_email):
    """The selector chooses the writer, which consults the expert, then the mailer and the reviewer."""

    def build_agent(name, **options):
        return AssistantAgent(name, client, system_message=f"You are the {name}.", **options)

    writer = build_agent("writer", tools=[AgentTool(build_agent("expert"), return_value_as_last_message=True)])
    agents = [writer, build_agent("mailer", tools=[tool]), build_agent("reviewer"), build_agent("intern")]
    return SelectorGroupChat(agents, client, selector_prompt="You are the selector.\n{history}", max_turns=3)


def build_graph(client):
    names, builder = ("intern", "expert", "reviewer"), DiGraphBuilder()
    agents = [AssistantAgent(name, client, system_message=f"You are the {name}.") for name in names]
    for agent in agents:
        builder.add_node(agent)
    return GraphFlow(agents, builder.add_edge(*agents[:2]).add_edge(*agents[::2]).build())


def build_fixed_reviewer(client):
    return AssistantAgent("fixed", client, system_message="Review with care.")


def is_good(trial):
    return not any("WRONG" in entry.text for entry in trial.transcript) and any(
        entry.speaker == "reviewer" for entry in trial.transcript
    )


def plant_fault(provider, faulty_role, period=12):
    """Make `faulty_role` fail in its first call, and then once per `period` calls. All other text is random."""
    counter = itertools.count()

    def respond(request):
        role = request.prompt.partition("You are the ")[2].partition(".")[0]
        is_relevant = role == faulty_role and (role != "selector" or "mailer:" in request.prompt)
        if is_relevant and not next(counter) % period and "Check twice." not in request.prompt:
            return Answer("intern" if role == "selector" else "WRONG")
        if role == "selector":
            return Answer(next(name for name in ("writer", "mailer", "reviewer") if f"{name}:" not in request.prompt))
        if tools := request.body.get("tools"):
            return Answer(tool_call=(tools[0]["function"]["name"], {"task": "Advise"} if role == "writer" else {}))
        return Answer(f"Text {len(provider.requests)}")

    provider.respond = respond


async def record_episode(team=build_team):
    episode = (await aio.run_team(team, "Write", model=MOCK)).episode
    sent_emails.clear()
    return episode


@pytest.mark.parametrize(
    ("team", "role", "turn"),
    [(build_team, "reviewer", 3), (build_team, "selector", 3), (build_team, "expert", 1), (build_graph, "expert", 2)],
)
async def test_culprit_is_the_member_with_the_planted_fault(provider, team, role, turn):
    plant_fault(provider, role)
    finding = await aio.attribute(episode := await record_episode(team), on=is_good, allow=[team])
    calls = [event for event in await stories.read_events(episode) if event.type == "call" and event.turn == turn]
    event_id = next(call.id for call in calls if get_acting_role(call) == role)
    assert (finding.causes, finding.culprit.turn, finding.culprit.event) == ([role], turn, event_id)
    assert (finding.failed_replays, sent_emails, "team" in finding.chances) == (0, [], False)


@pytest.mark.parametrize("use", [{}, {"reviewer": build_fixed_reviewer}])
def test_suggested_command_prevents_the_fault(provider, use):
    plant_fault(provider, "reviewer", period=1 if use else 1_000)
    episode = fabula.run_team(build_team, "Write", model=MOCK).episode
    finding = fabula.attribute(episode, on=is_good, use=use, allow=[build_team])
    assert finding.causes == ["reviewer"]
    result = CliRunner().invoke(build_app(), shlex.split(finding.culprit.remedy.partition(": fabula ")[2]))
    fork = fabula.show("last")
    assert (result.exit_code, fork.parent, fork.transcript[-1].text[:4]) == (0, episode, "Text")


async def test_forced_answer_is_attributed_to_its_agent_and_not_to_the_selector_of_that_turn(provider):
    plant_fault(provider, None)
    fork = await aio.fork(await record_episode(), do.Force(role="reviewer", text="WRONG"), at=3, allow=[build_team])
    finding = await aio.attribute(fork.episode, on=is_good, allow=[build_team])
    assert (finding.causes, "without the interventions" in finding.culprit.remedy) == (["reviewer"], True)


async def test_factors_can_target_members(provider):
    plant_fault(provider, "reviewer", period=1)
    factors = {
        "careful": do.Prompt("reviewer", "Check twice."),
        "advice": do.Force(role="expert", turn=1, text="Go north."),
    }
    finding = await aio.attribute(await record_episode(), factors=factors, on=is_good, allow=[build_team], budget=8)
    assert (finding.causes, finding.failed_replays, sent_emails) == (["careful"], 0, [])


def open_ticket() -> str:
    sent_emails.append("ticket")
    return "opened"


def build_with_ticket(client):
    return build_team(client, open_ticket)


def create_unstable_tool():
    tickets = []

    def open_ticket() -> str:
        tickets.append(next(ticket_numbers))
        return str(tickets)

    return open_ticket


def build_with_unstable_state(client):
    return build_team(client, create_unstable_tool())


@pytest.mark.parametrize(
    ("team", "tools", "message"),
    [
        (build_with_ticket, {}, "open_ticket has no declared kind"),
        (build_with_ticket, {"open_ticket": "external"}, "must not run it unasked"),
        (build_with_unstable_state, {"open_ticket": "stateful"}, "cannot be restored.*make that tool deterministic"),
    ],
)
async def test_unsafe_tool_is_refused_before_any_call(provider, team, tools, message):
    plant_fault(provider, "reviewer")
    episode, request_count = await record_episode(team), len(provider.requests)
    with pytest.raises(BadInput, match=message):
        await aio.attribute(episode, on=is_good, tools=tools, allow=[team])
    assert (len(provider.requests), sent_emails) == (request_count, [])


async def test_edited_code_is_refused_unless_the_old_code_is_the_control(provider):
    plant_fault(provider, "reviewer")
    episode = await record_episode()

    def build_edited_team(client):
        return build_graph(client)

    build_edited_team.__qualname__ = build_team.__qualname__
    options = {"on": is_good, "allow": [build_edited_team], "budget": 2}
    with pytest.raises(BadInput, match="cannot be the control"):
        await aio.attribute(episode, **options)
    finding = await aio.attribute(episode, control={"team": build_team}, **options)
    assert (finding.replays, finding.failed_replays) == (2, 0)


async def test_external_tool_that_only_a_replay_calls_is_refused_before_it_runs(provider):
    plant_fault(provider, None)
    respond = provider.respond
    provider.respond = lambda request: Answer("No.") if "the mailer" in request.prompt else respond(request)
    episode, provider.respond = await record_episode(build_with_ticket), respond
    with pytest.raises(BadInput, match="must not run it unasked"):
        await aio.attribute(episode, on=is_good, tools={"*": "external"}, allow=[build_with_ticket])
    assert sent_emails == []


async def test_replay_whose_state_is_rebuilt_differently_is_not_evidence(provider):
    def build_agent(client):
        tools = [create_unstable_tool(), AgentTool(AssistantAgent("expert", client))]
        return AssistantAgent("lead", client, tools=tools, max_tool_iterations=2)

    calls_by_message_count = {2: ("open_ticket", {}), 4: ("expert", {"task": "Advise"})}
    provider.respond = lambda request: (
        request.body.get("tools") and Answer(tool_call=calls_by_message_count[len(request.messages)])
    )
    episode = await record_episode(build_agent)
    finding = await aio.attribute(episode, on="turns", tools={"*": "stateful"}, allow=[build_agent], budget=6)
    failures = [fork.failure for fork in finding.forks if fork.utility is None]
    assert (finding.failed_replays, finding.culprit) == (len(failures), None) and failures
    assert all("its rebuilt state may differ" in failure for failure in failures)
