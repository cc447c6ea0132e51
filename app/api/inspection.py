"""Reads, compares, replays and follows logged episodes. None of this calls a model."""

from collections.abc import AsyncGenerator, Iterable
from contextlib import aclosing
from typing import Any

from fabula.agents.messages import ArtifactMade
from fabula.agents.program.messages import PROGRAM
from fabula.agents.story.artifact_page import build_sandboxed_page
from fabula.agents.tools.policy import ToolKinds, parse_declarations
from fabula.bus.errors import BadInput
from fabula.bus.log.events import Call, Event
from fabula.bus.log.summary import Summary
from fabula.bus.storage.episode_names import EpisodeName
from fabula.bus.storage.export_file import ExportedLog
from fabula.engine.call_records import CallRecord, build_call_record
from fabula.engine.config import validate_role
from fabula.engine.episode_diff import Diff, build_diff
from fabula.engine.episode_report import EpisodeReport, build_report
from fabula.engine.event_filter import follow_events
from fabula.engine.event_views import list_causes, present_events
from fabula.engine.logs import LogSource, is_imported, load_log
from fabula.engine.role_resolver import AllowedCode, load_user_code
from fabula.engine.role_states import build_member_state, list_members, match_role_prefix, restore_role_state
from fabula.engine.runtime import open_runtime
from fabula.engine.verification import ReplayResult, replay_episode
from fabula.replay.translation import find_event


async def show(episode: LogSource, turn: int | None = None) -> EpisodeReport:
    """Return the result, transcript, tool calls, Oracle findings, judgement and call list of `episode`.

    `episode` is an id, a unique prefix, "last" or an exported file. With `turn`, the lists cover only that turn. Raise
    BadInput if the episode or turn does not exist.
    """
    log, summary = await load_log(episode)
    _check_turn(turn, max(event.turn for event in log.history.events))
    return build_report(log, summary, turn)


async def state(episode: LogSource, role: str, turn: int | None = None, *, allow: AllowedCode = ()) -> Any:
    """Return the state of `role` in `episode` after `turn`, or at the end of the log.

    `allow` lists the user code that the role needs. For an agent of a team or a role of a program, return its messages,
    tool calls and latest model context, which need no code. Raise BadInput if the episode, role or turn does not exist,
    or the role was off.
    """
    log, _ = await load_log(episode)
    _check_turn(turn, max(event.turn for event in log.history.events))
    actor_roles = [name for name, spec in log.history.start.roles.items() if not spec.owner]
    if log.history.start.cast == PROGRAM:
        actor_roles, role = [], match_role_prefix(role, list_members(log.history))  # its own state is not in the log
    role = validate_role(role, "`role=`", [*actor_roles, *list_members(log.history)])
    if role not in actor_roles:
        return build_member_state(log, role, turn)
    return restore_role_state(log.history, role, turn, load_user_code(allow))


async def why(episode: LogSource, event: str) -> list[Event[Any]]:
    """Return the chain of messages, calls and interventions that caused an event of `episode`, earliest first.

    `event` is the event's id. The events are as `tail` yields them. Raise BadInput if the episode or event does not
    exist.
    """
    log, _ = await load_log(episode)
    return present_events(list_causes(log.history, find_event(log.history, event)), log.paragraphs)


async def call(episode: LogSource, call_id: str) -> CallRecord:
    """Return the prompt and raw answer of the call `call_id` in `episode`.

    `show` lists the ids, such as "3.narrator.call1". Raise BadInput if the episode or call does not exist.
    """
    log, _ = await load_log(episode)
    for event in log.history.events:
        if event.id == call_id.strip().lower() and isinstance(event.body, Call):
            return build_call_record(event, log)
    raise BadInput(f"there is no call {call_id!r} in episode {log.episode}; `show` lists the calls' ids")


async def artifact(episode: LogSource, number: int) -> str:
    """Return an artifact of `episode` as a sandboxed HTML page.

    `number` counts from 1. Raise BadInput if the episode or artifact does not exist.
    """
    log, _ = await load_log(episode)
    artifacts = [event.body for event in log.history.messages if isinstance(event.body, ArtifactMade)]
    if not 1 <= number <= len(artifacts):
        raise BadInput(f"there is no artifact {number}; the episode has {len(artifacts)}, counted from 1")
    return build_sandboxed_page(artifacts[number - 1])


async def verify(
    episode: LogSource, *, allow: AllowedCode = (), check_tools: bool = False, tools: ToolKinds | None = None
) -> ReplayResult:
    """Replay `episode` with the current actors against its recorded calls, and return the first divergence, if any.

    `allow` lists the user code that the episode uses. No tool runs, unless `check_tools` runs the pure and stateful
    ones and compares their results; `tools` declares kinds for that. A program always runs its undecorated and stateful
    tools. Raise BadInput if the episode does not exist, needs other user code, or was imported without recorded calls.
    """
    log, _ = await load_log(episode)
    if is_imported(log.history):
        raise BadInput(f"episode {log.episode} was imported, and has no recorded calls to replay")
    return await replay_episode(log, load_user_code(allow), parse_declarations(tools), check_tools=check_tools)


def _check_turn(turn: int | None, last_turn: int) -> None:
    """Raise BadInput unless `turn` is None or in the range 0 to `last_turn`."""
    if turn is not None and not 0 <= turn <= last_turn:
        raise BadInput(f"`turn=`: there is no turn {turn}; give 0 to {last_turn}")


async def diff(a: LogSource, b: LogSource | None = None, *, turn: int | None = None, allow: AllowedCode = ()) -> Diff:
    """Return the first divergence of the episodes `a` and `b`, and what differs: turns, tool calls and states.

    Without `b`, compare the fork `a` with its parent. State is compared after `turn`, by default that of the first
    divergence. `allow` lists the user code whose state to compare. Raise BadInput if an episode or the turn does not
    exist, or `b` is omitted and `a` has no stored parent.
    """
    first = await load_log(a)
    episodes = (first, await load_log(b)) if b else (await _load_parent(*first), first)
    _check_turn(turn, max(log.history.last_turn for log, _ in episodes))
    return build_diff(episodes, turn, load_user_code(allow))


async def _load_parent(log: ExportedLog, summary: Summary) -> tuple[ExportedLog, Summary]:
    """Return the log and summary of the parent of `log`. Raise BadInput if it has no stored parent."""
    if not summary.parent:
        raise BadInput(f"episode {log.episode} is not a fork; name a second episode to compare it with")
    async with open_runtime() as runtime:
        if not await runtime.store.read_summaries([summary.parent]):
            raise BadInput(f"the parent of {log.episode}, {summary.parent}, is not stored; import it too")
        return await load_log(summary.parent)


async def tail(
    episode: EpisodeName | None = None,
    *,
    roles: Iterable[str] = (),
    types: Iterable[str] = (),
    failures: bool = False,
) -> AsyncGenerator[tuple[str, Event[Any]]]:
    """Yield `(episode_id, event)` for each event that passes all filters.

    With `episode`, yield its own log, then new events until it stops running. Without it, yield the new events of all
    episodes indefinitely. `roles` and `types` select events by sender and type, and `failures` selects failures,
    fallbacks and failed checks. Raise BadInput if the episode, a role or a type is unknown.

    An event of a team's agent has that agent as its `role`; the role "team" selects those of all agents. The `call`
    event of a tool also has the attribute `tool_call`, and the type "tool_call" selects only those.
    """
    async with (
        open_runtime() as runtime,
        aclosing(follow_events(runtime.store, episode, roles, types, only_faults=failures)) as events,
    ):
        async for source, event in events:
            yield source, event
