"""Compiles and plays life issues."""

from contextlib import AbstractAsyncContextManager
from pathlib import Path

from fabula.agents.kind import LIFE, RoleChoices, StartRequest
from fabula.agents.life.issues import Compilation, build_goal_message
from fabula.agents.life.messages import AgentReply, IssueCompiled
from fabula.agents.registry import get_kind
from fabula.agents.validation import reraise_as_bad_input
from fabula.bus.errors import FabulaError
from fabula.bus.log.events import Event, Start
from fabula.bus.storage.episode_names import EpisodeName
from fabula.engine.config import ConfigSource, load_config
from fabula.engine.launcher import OnEvent, open_new_episode, run_until_idle
from fabula.engine.player_session import OnText, PlayerSession
from fabula.engine.role_resolver import AllowedCode, RoleResolver
from fabula.engine.tags import TagValues
from fabula.policies.life.habits import Habits
from fabula.scenarios import documents
from fabula.scenarios.errors import prefix_errors
lazy from fabula.policies.life import compiler
lazy from fabula.scenarios.life import loading


async def life_compile(
    source: str | Path,
    *,
    domain: str | Path | None = None,
    model: str | None = None,
    seed: int = 0,
    config: ConfigSource = None,
) -> Compilation:
    """Compile an executable, solvable issue, and return it with a list of the parts that were generated.

    `source` is a free-text goal or the path of an incomplete issue file. `domain` is a built-in name or a path. `model`
    parses the goal; without one, the domain's keywords do. `seed` seeds the generation, and `config` is the
    configuration or its path. Raise BadInput if an argument is invalid, and FabulaError if the model fails.
    """
    settings = load_config(config)
    spec = get_kind(LIFE).resolve_role(RoleResolver(settings, model), "architect", None)
    with reraise_as_bad_input():
        is_file = isinstance(source, Path) or source.strip().lower().endswith(documents.SUFFIXES)
        draft = loading.load_issue(source) if is_file else None
        goal_message = build_goal_message(draft.visible_goal if draft else str(source), domain, draft)
        supplied = loading.list_missing_parts(draft) if draft else []
        if not spec.settings:
            goal_domain = goal_message.domain or compiler.infer_domain(goal_message.goal)
            with prefix_errors(f"{source}: " * is_file):
                if draft:
                    return Compilation(compiler.complete_issue(draft, goal_domain, seed), supplied, 0, True)
                parsed_goal = compiler.parse_goal(goal_message.goal, goal_domain)
                issue = compiler.compile_goal(goal_message.goal, goal_domain, parsed_goal, seed, add_hidden_traits=True)
            return Compilation(issue, supplied, 0, True)
    events: list[Event[object]] = []
    start = Start(cast=LIFE, seed=seed, roles={"architect": spec}, settings={"only_compiles": True})
    manager = open_new_episode(start, [goal_message], {}, settings, lambda _, event: events.append(event))
    result = await run_until_idle(manager)
    for event in events:
        if isinstance(event.body, IssueCompiled):
            return Compilation(event.body.issue, supplied, result.model_calls, False)
    raise FabulaError(f"{result.reason}; `fabula tail {result.episode}` shows the calls")


def life_play(
    goal: str,
    *,
    domain: str | Path | None = None,
    model: str | None = None,
    seed: int = 0,
    use: RoleChoices | None = None,
    habits: str | Path | Habits | None = None,
    tags: TagValues | None = None,
    allow: AllowedCode = (),
    config: ConfigSource = None,
    on_event: OnEvent | None = None,
    on_text: OnText | None = None,
) -> AbstractAsyncContextManager[PlayerSession[AgentReply]]:
    """Return a context manager that starts an interactive life episode for `goal`, and pauses it on exit.

    No user traits are generated, but the catalogue of options is synthetic. See `run` and `play` for the other
    parameters and the exceptions.
    """
    request = StartRequest(goal, seed, use or {}, {"domain": domain, "habits": habits})
    return PlayerSession[AgentReply](get_kind(LIFE), on_event, on_text).start(request, model, allow, config, tags=tags)


def life_play_on(
    episode: EpisodeName,
    *,
    allow: AllowedCode = (),
    config: ConfigSource = None,
    on_event: OnEvent | None = None,
    on_text: OnText | None = None,
) -> AbstractAsyncContextManager[PlayerSession[AgentReply]]:
    """Return a context manager that resumes the paused interactive life episode `episode`.

    See `resume` and `play` for the parameters. Raise BadInput if there is no such episode.
    """
    return PlayerSession[AgentReply](get_kind(LIFE), on_event, on_text).resume(episode, allow, config)
