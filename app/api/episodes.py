"""Runs, plays and resumes episodes."""

from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from functools import partial
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from fabula.agents.code_references import load_cast
from fabula.agents.kind import CUSTOM, STORY, TEAM, EpisodeKind, RoleChoices, StartRequest
from fabula.agents.life.issues import IssueSource
from fabula.agents.registry import get_kind, select_kind
from fabula.agents.tools.policy import ToolKinds, parse_declarations
from fabula.agents.user_code import UserCode
from fabula.bus.errors import BadInput
from fabula.bus.log.events import Message, ToolPolicy
from fabula.bus.storage.episode_names import EpisodeName
from fabula.engine.config import ConfigSource, load_config
from fabula.engine.launcher import OnEvent, RunningEpisode, open_new_episode, open_stored_episode, run_until_idle
from fabula.engine.member_changes import change_member
from fabula.engine.player_session import OnText, Story
from fabula.engine.results import Result, build_result
from fabula.engine.role_resolver import AllowedCode, RoleResolver, load_user_code
from fabula.engine.runtime import open_runtime
from fabula.engine.tags import TagValues, add_start_tags
from fabula.engine.team_session import TeamSession, check_answer, open_resumed_team
from fabula.engine.tool_checks import declare_tools
from fabula.lab.studies.storage import reject_study_episode
from fabula.policies.life.habits import Habits
from fabula.scenarios.persona import Persona


async def run(
    scenario: Persona | IssueSource | None = None,
    *,
    goal: str | None = None,
    domain: str | Path | None = None,
    habits: str | Path | Habits | None = None,
    change: str | None = None,
    model: str | None = None,
    turns: int | None = None,
    seed: int = 0,
    use: RoleChoices | None = None,
    intake: bool | None = None,
    tools: ToolKinds | None = None,
    tags: TagValues | None = None,
    allow: AllowedCode = (),
    config: ConfigSource = None,
    on_event: OnEvent | None = None,
    detach: bool = False,
) -> Result:
    """Run one story or life episode with a simulated user, and return its result.

    `scenario` is a persona (for a story) or an issue (for a life episode), as a built-in name, a path or an object. A
    life episode can start from a free-text `goal` and an optional `domain` instead. `habits` configures its rule-based
    agent, and `change` names the counterfactual to apply, or is "none". For a story, `turns` is the turn of the finale,
    and `intake` enables questions before the world is built.

    `model` is the default model, as provider/name or a configured alias. `seed` seeds the offline and local models.
    `use` maps a role to "off", a built-in actor, a model or user code. `allow` lists the user code that a live
    intervention may swap in. `config` is the configuration or its path. `tools` declares the kinds of tools by name.
    `tags` label the episode. `on_event(episode, event)` is called once each event is durable. With `detach`, return as
    soon as the episode is queued for a fleet.

    A failed or suspended episode is returned with that status, and `resume` continues it. Raise BadInput if an argument
    is invalid, or the provider rejects the key or model name.
    """
    options = {"goal": goal, "domain": domain, "habits": habits, "change": change, "turns": turns, "intake": intake}
    options = {name: value for name, value in options.items() if value is not None}
    request = StartRequest(scenario, seed, use or {}, options)
    return await run_until_idle(
        _open_episode(select_kind(request), request, model, allow, config, on_event, tools, tags, detach)
    )


async def run_team(
    team: str | UserCode,
    task: Any,
    *,
    use: RoleChoices | None = None,
    model: str | None = None,
    turns: int | None = None,
    seed: int = 0,
    tools: ToolKinds | None = None,
    tags: TagValues | None = None,
    allow: AllowedCode = (),
    config: ConfigSource = None,
    on_event: OnEvent | None = None,
    detach: bool = False,
) -> Result:
    """Run an AgentChat team or agent on `task`, recording its model and tool calls, and return the result.

    `team` is the object, a factory function, or a `module:object` reference to either. A factory with a parameter
    receives a model client. If `model` is given, it also replaces the team's own clients. `task` is a string, an
    AgentChat message or a list of them. `use` maps an agent's name to "off", a model or another agent. `turns` is the
    turn limit. If the team asks a person, the episode pauses with `awaiting` set, and `resume` or `play_on` can answer.
    The other parameters and the exceptions are those of `run`.
    """
    request = _build_team_request(team, task, use, model, turns, seed)
    return await run_until_idle(
        _open_episode(get_kind(TEAM), request, model, allow, config, on_event, tools, tags, detach)
    )


def play_team(
    team: str | UserCode,
    task: Any,
    *,
    use: RoleChoices | None = None,
    model: str | None = None,
    turns: int | None = None,
    seed: int = 0,
    tools: ToolKinds | None = None,
    tags: TagValues | None = None,
    allow: AllowedCode = (),
    config: ConfigSource = None,
    on_event: OnEvent | None = None,
) -> AbstractAsyncContextManager[TeamSession]:
    """Return a context manager that starts the episode of `run_team` in a session, and pauses it on exit."""
    request = _build_team_request(team, task, use, model, turns, seed)
    open_episode = partial(
        _open_episode, get_kind(TEAM), request, model, allow, config, tools=tools, tags=tags, detach=False
    )
    return TeamSession(on_event).open(open_episode)


async def run_cast(
    actors: str | Mapping[str, str | UserCode],
    inputs: str | Message | Sequence[str | Message],
    *,
    model: str | None = None,
    seed: int = 0,
    tools: ToolKinds | None = None,
    tags: TagValues | None = None,
    allow: AllowedCode = (),
    config: ConfigSource = None,
    on_event: OnEvent | None = None,
    detach: bool = False,
) -> Result:
    """Run custom actors until one sends a message with `ends_episode`, and return the result.

    `actors` maps each role to an actor or a `module:object` reference, or is a reference to such a mapping. `inputs`
    are the initial messages, each an object, a `module:object` reference or `TYPE=JSON`. The other parameters and the
    exceptions are those of `run`.
    """
    request = StartRequest(inputs, seed, load_cast(actors))
    return await run_until_idle(
        _open_episode(get_kind(CUSTOM), request, model, allow, config, on_event, tools, tags, detach)
    )


async def resume(
    episode: EpisodeName,
    *,
    say: str | None = None,
    leave: bool = False,
    tools: ToolKinds | None = None,
    allow_side_effects: Iterable[str] = (),
    allow: AllowedCode = (),
    config: ConfigSource = None,
    on_event: OnEvent | None = None,
    detach: bool = False,
) -> Result:
    """Continue `episode` from the end of its log without repeating recorded calls, and return the result.

    `episode` is an id, a unique prefix or "last". An interactive story runs only until it needs input; use `play_on` to
    provide that. If a team waits for a person, `say` answers it, or `leave` ends the episode. `allow` lists the user
    code that the episode uses, and the external tools in `allow_side_effects` really run. The other parameters are
    those of `run`. Raise BadInput if the episode does not exist or needs code that is not in `allow`, or if `say` or
    `leave` is given and nobody is awaited.
    """
    async with open_runtime() as runtime:
        episode_id, summary = await runtime.store.find(episode)
        if leave or say is not None:
            await check_answer(runtime.store, episode_id, say, leave=leave)
        if summary.status == "completed":
            return build_result(episode_id, summary, model_calls=0)
        user_code = load_user_code(allow)
        await declare_tools(runtime.store, episode_id, user_code, parse_declarations(tools, allow_side_effects))
        open_episode = partial(open_stored_episode, episode_id, user_code, load_config(config), detach=detach)
        if summary.cast == TEAM:
            return await run_until_idle(open_resumed_team(open_episode, on_event, say, leave=leave))
        return await run_until_idle(open_episode(on_event))


def play(
    about: str,
    *,
    profile: str = "",
    boundaries: Sequence[str] = (),
    keywords: Sequence[str] = (),
    language: str = "",
    model: str | None = None,
    turns: int | None = None,
    seed: int = 0,
    use: RoleChoices | None = None,
    intake: bool | None = None,
    tags: TagValues | None = None,
    allow: AllowedCode = (),
    config: ConfigSource = None,
    on_event: OnEvent | None = None,
    on_text: OnText | None = None,
) -> AbstractAsyncContextManager[Story]:
    """Return a context manager that starts an interactive story on the topic `about`, and pauses it on exit.

    `profile` describes the player, `boundaries` lists topics to avoid, and `keywords` lists elements to include.
    `language` defaults to that of the input. `on_text` is called repeatedly with the provisional text of the reply so
    far. The other parameters and the exceptions are those of `run`.
    """
    options = {"profile": profile, "boundaries": boundaries, "keywords": keywords, "language": language}
    request = StartRequest(about, seed, use or {}, options | {"turns": turns, "intake": intake})
    return Story(get_kind(STORY), on_event, on_text).start(request, model, allow, config, tags=tags)


@asynccontextmanager
async def play_on(
    episode: EpisodeName,
    *,
    tools: ToolKinds | None = None,
    allow_side_effects: Iterable[str] = (),
    allow: AllowedCode = (),
    config: ConfigSource = None,
    on_event: OnEvent | None = None,
    on_text: OnText | None = None,
) -> AsyncIterator[Story | TeamSession]:
    """Resume `episode`, and yield a `Story` for an interactive story or a `TeamSession` for a team. Exiting pauses it.

    See `resume` and `play` for the parameters. Raise BadInput if the episode does not exist, is of another kind, has
    ended, or belongs to a study participant.
    """
    async with open_runtime() as runtime:
        await reject_study_episode(runtime.store, episode := await runtime.store.resolve(episode))
        (_, summary), declared = await runtime.store.find(episode), parse_declarations(tools, allow_side_effects)
        if summary.status != "completed":
            await declare_tools(runtime.store, episode, load_user_code(allow), declared)
        session = TeamSession(on_event) if summary.cast == TEAM else Story(get_kind(STORY), on_event, on_text)
        async with session.resume(episode, allow, config):
            yield session


def _build_team_request(
    team: str | UserCode, task: Any, use: RoleChoices | None, model: str | None, turns: int | None, seed: int
) -> StartRequest:
    options = {key: value for key, value in (("turns", turns), ("model", model)) if value is not None}
    return StartRequest(task, seed, {**(use or {}), TEAM: team}, options)


def _open_episode(
    kind: EpisodeKind,
    request: StartRequest,
    model: str | None,
    allow: AllowedCode,
    config: ConfigSource,
    on_event: OnEvent | None,
    tools: ToolKinds | None,
    tags: TagValues | None,
    detach: bool,
) -> AbstractAsyncContextManager[RunningEpisode]:
    """Return a context manager that starts a `kind` episode from `request`. See `run` for the other parameters."""
    if unknown_options := [name for name in request.options if name not in kind.option_names]:
        raise BadInput(f"`{unknown_options[0]}=` does not apply to a {kind.name} episode")
    resolver = RoleResolver(load_config(config), model, allow)
    start, inputs = kind.build_start(resolver, request)
    for name, choice in request.use.items() if kind.member_owner else ():
        start = start if name == kind.member_owner else change_member(start, name, choice, resolver)
    if kinds := parse_declarations(tools).kinds:
        start = replace(start, tools=ToolPolicy(kinds))
    start = add_start_tags(start, tags)
    return open_new_episode(start, inputs, resolver.user_code, resolver.config, on_event, detach=detach)
