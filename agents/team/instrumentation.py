"""Builds the user's agent or team with the changes to its members, and wraps its clients and tools in recorders."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from autogen_agentchat.agents import AssistantAgent
from autogen_agentchat.teams import BaseGroupChat
from autogen_core.code_executor import CodeExecutor
from autogen_core.memory import Memory
from autogen_core.models import ChatCompletionClient
from autogen_core.tools import BaseTool, StaticStreamWorkbench, StaticWorkbench, Workbench
from msgspec.structs import replace

from fabula.agents.members import TEAM
from fabula.agents.models.choice import Endpoint
from fabula.agents.models.model import Model
from fabula.agents.roles import RoleSettings
from fabula.agents.team.building import build_runnable
from fabula.agents.team.recorder import Owner, Recorder, RunState
from fabula.agents.team.recording_client import ClientChoice, RecordingClient
from fabula.agents.team.recording_memory import RecordingMemory
from fabula.agents.team.recording_tools import (
    RecordingCodeExecutor,
    RecordingStreamWorkbench,
    RecordingTool,
    RecordingWorkbench,
)
from fabula.agents.team.structure import (
    NestingTool,
    Runnable,
    get_role,
    iterate_attributes,
    iterate_members,
    map_attributes,
    replace_member,
)
from fabula.agents.tools.policy import ToolInfo
from fabula.bus.errors import BadInput
from fabula.scenarios.errors import suggest_choices


class Implementation(NamedTuple):
    """What fills a role: `source` is an agent, a team or a factory. It is None for a member that is not replaced."""

    source: Any
    model: Model
    settings: RoleSettings = RoleSettings()


class InstrumentedTeam:
    """The team of one run. `members` lists the agents and nested teams of each role."""

    def __init__(self, root: Runnable, run_state: RunState) -> None:
        self.root, self.run_state = root, run_state
        self.members: dict[str, list[Runnable]] = {}
        for member in iterate_members(root):
            self.members.setdefault(get_role(member, root), []).append(member)
        self.recorders: list[Recorder] = []
        self.replaced_tools: dict[str, list[ToolInfo]] = {}  # of the members that were swapped out, by role

    def get_members(self, role: str) -> list[Runnable]:
        if role not in self.members:
            raise BadInput(f"unknown role {role!r}; {suggest_choices(role, dict.fromkeys([*self.members, TEAM]))}")
        return self.members[role]

    def calls_model(self, role: str) -> bool:
        values = (value for member in self.get_members(role) for value in iterate_attributes(member))
        return any(isinstance(value, ChatCompletionClient) for value in values)

    def list_optional_roles(self, off_roles: Collection[str]) -> list[str]:
        """Return the roles, besides `off_roles`, that are tools, or participants of a team with another active one."""
        optional: list[Any] = []
        for member in (member for members in self.members.values() for member in members):
            participants = member._participants if isinstance(member, BaseGroupChat) else []
            active = [participant for participant in participants if get_role(participant, self.root) not in off_roles]
            optional += active if len(active) > 1 else ()
        for wrapped in (recorder.wrapped for recorder in self.recorders):
            tools = iterate_attributes(wrapped) if isinstance(wrapped, StaticWorkbench) else ()
            optional += (tool._task_runner for tool in tools if isinstance(tool, NestingTool))
        roles = dict.fromkeys(get_role(member, self.root) for member in optional)
        return [role for role in roles if role not in off_roles]

    async def list_tools(self) -> list[tuple[str, ToolInfo]]:
        """Return each tool with the role that holds it. This may start a workbench's server."""
        return [(recorder.owner.role, tool) for recorder in self.recorders for tool in await recorder.list_infos()]

    async def close(self) -> None:
        """Stop the servers and containers that a factory created for this run."""
        for component in self.run_state.created.values():
            if isinstance(component, Workbench | CodeExecutor):
                with suppress(Exception):  # it may never have started
                    await component.stop()


class Instrumenter:
    """Builds `team`, with the changes in `members`, for each run. `endpoints` have the prices of the user's clients."""

    def __init__(
        self,
        team: Implementation,
        members: Mapping[str, Implementation] = frozendict(),
        endpoints: Sequence[Endpoint] = (),
    ) -> None:
        self.team, self.members, self._endpoints = team, members, endpoints
        self._off_roles = {role for role, change in members.items() if change.settings.off}
        self._prepared: InstrumentedTeam | None = None

    async def prepare(self) -> InstrumentedTeam:
        """Build the team that the next run will use. Raise BadInput if the user's code or a change is invalid."""
        self._prepared = self._prepared or await self._build()
        return self._prepared

    async def list_optional_roles(self) -> list[str]:
        """Return the roles that are not off, and could be."""
        try:
            return (await self.prepare()).list_optional_roles(self._off_roles)
        finally:
            await self.close()

    async def take_team(self) -> InstrumentedTeam:
        team, self._prepared = await self.prepare(), None
        return team

    async def close(self) -> None:
        if self._prepared:
            await (await self.take_team()).close()

    async def _build(self) -> InstrumentedTeam:
        run_state = RunState(self.team.settings.bridge > 1, self._endpoints)
        sources: dict[int, Any] = {}  # of the members that were swapped in, by id

        async def build(source: Any, user_client: ChatCompletionClient | None) -> Runnable:
            client = RecordingClient(
                run_state, Owner("model", TEAM, source), user_client, ClientChoice(self.team.model)
            )
            runnable, created = await build_runnable(source, client)
            run_state.created |= created
            return runnable

        root, replaced = await build(self.team.source, None), list[tuple[str, Runnable]]()
        for role, change in self.members.items():
            for old in InstrumentedTeam(root, run_state).get_members(role) if change.source is not None else ():
                if old is root and isinstance(root, BaseGroupChat):
                    raise BadInput(f"the {role} is part of the team; give it a model or a prompt, or swap the team")
                new = await build(change.source, _find_user_client(old))
                root, replaced = (
                    replace_member(root, old, new),
                    [*replaced, *((role, member) for member in iterate_members(old))],
                )
                sources |= dict.fromkeys(map(id, iterate_members(new)), change.source)
        team = InstrumentedTeam(root, run_state)
        for role, members in team.members.items():
            for member in members:
                owner = Owner(member.name, role, sources.get(id(member), self.team.source))
                map_attributes(member, partial(self._wrap, team, owner, member))
        self._check_changes(team)
        for role, member in replaced:
            owner = Owner(member.name, role, self.team.source)
            for recorder in filter(
                None, (_build_recorder(run_state, owner, member, value) for value in iterate_attributes(member))
            ):
                team.replaced_tools.setdefault(role, []).extend(await recorder.list_infos())
        return team

    def _check_changes(self, team: InstrumentedTeam) -> None:
        for role, (_, _, settings) in self.members.items():
            if len(names := sorted({member.name for member in team.get_members(role)})) > 1:
                raise BadInput(f"the agents {' and '.join(names)} share the role {role}; rename one of them")
            if settings.off and role not in team.list_optional_roles(self._off_roles - {role}):
                raise BadInput(f"{role} cannot be switched off, because the team could not run without it")
            if (settings.model or settings.prompt or settings.sampling) and not team.calls_model(role):
                raise BadInput(f"{role} holds no model client, so it has no model, prompt or setting to change")

    def _wrap(self, team: InstrumentedTeam, owner: Owner, member: Runnable, value: Any) -> Any:
        if isinstance(value, ChatCompletionClient):
            is_supplied = isinstance(value, RecordingClient)
            user_client = value.user_client if isinstance(value, RecordingClient) else value
            keeps_client = owner.source is not self.team.source and not is_supplied  # a replacement's own client
            return RecordingClient(team.run_state, owner, user_client, self._choose_client(owner.role, keeps_client))
        if recorder := _build_recorder(team.run_state, owner, member, value):
            team.recorders.append(recorder)
        return recorder or value

    def _choose_client(self, role: str, keeps_client: bool) -> ClientChoice:
        _, model, settings = self.team
        change = self.members.get(role) or Implementation(None, Model(None, None))
        edits, sampling = (*model.edits, *change.model.edits), change.settings.sampling
        if change.settings.model:
            _, model, settings = change
        model = Model(replace(model.choice, **sampling), model.client, edits)
        replaces_client = bool(change.settings.model) or (settings.swaps_clients and not keeps_client)
        return ClientChoice(model, replaces_client, settings.keeps_sampling, sampling)


def _build_recorder(run_state: RunState, owner: Owner, member: Runnable, value: Any) -> Recorder | None:
    match value:
        case StaticStreamWorkbench():
            return RecordingStreamWorkbench(run_state, owner, value)
        case Workbench():
            return RecordingWorkbench(run_state, owner, value)
        case BaseTool():
            is_handoff = any(value is tool for tool in getattr(member, "_handoff_tools", ()))
            return RecordingTool(run_state, owner, value, is_handoff=is_handoff)
        case CodeExecutor():
            return RecordingCodeExecutor(run_state, owner, value)
        case Memory() if run_state.is_current:
            return RecordingMemory(run_state, owner, value, is_read_only=isinstance(member, AssistantAgent))
    return None


def _find_user_client(member: Runnable) -> ChatCompletionClient | None:
    client = next((value for value in iterate_attributes(member) if isinstance(value, ChatCompletionClient)), None)
    return client.user_client if isinstance(client, RecordingClient) else client
