"""Episodes that are kept in files beside a test, and replayed against the current code."""

import json
from collections.abc import Callable, Mapping, Sequence
from itertools import count, takewhile
from pathlib import Path
from typing import Any, NamedTuple

from msgspec.structs import replace

from fabula.agents.cast import Resources, build_cast
from fabula.agents.code_references import load_cast
from fabula.agents.command import Command
from fabula.agents.kind import CUSTOM, TEAM, StartRequest
from fabula.agents.measures import Trial
from fabula.agents.program.messages import ProgramTask
from fabula.agents.registry import get_kind
from fabula.agents.roles import get_role_settings
from fabula.agents.tools.policy import ToolKinds, parse_declarations
from fabula.agents.user_code import UserCode, is_code_reference
from fabula.bus.display import sanitize_text
from fabula.bus.errors import BadInput
from fabula.bus.log.codec import encode
from fabula.bus.log.events import BUS, Message, RoleSpec, Start, ToolPolicy, get_type_name
from fabula.bus.storage.export_file import ExportedLog
from fabula.engine.config import ConfigSource, load_config
from fabula.engine.launcher import open_new_episode, run_until_idle
from fabula.engine.logs import load_log
from fabula.engine.program_start import build_program_start
from fabula.engine.role_resolver import RoleResolver
from fabula.engine.runtime import open_runtime
from fabula.engine.transfer import export_log
from fabula.engine.verification import replay_episode
from fabula.replay.text_diff import describe_difference

_UPDATE_HINT = "If the change is intended, run pytest with --fabula-update, which calls the model to record it again."


class _Run(NamedTuple):
    """What a test asks to run. Only a model that it names itself is compared, since the default varies by machine."""

    start: Start
    inputs: Sequence[Message]
    resolver: RoleResolver
    tools: ToolKinds | None
    names_model: bool = False


class _Outdated(AssertionError):
    """A file is missing, or does not match the current code."""


class KeptEpisodes:
    """The episodes of one test. The first is kept at `path`, and the second has the suffix `.2.jsonl`.

    Each method replays its episode, and returns the `Trial`. It raises AssertionError if the file is missing, or if the
    arguments, a request, a tool's result or the output differ from it. With `on_record`, it instead records the episode
    and passes it the path. The parameters are those of `fabula.record`, `fabula.run_team` and `fabula.run_cast`.
    """

    def __init__(self, path: Path, on_record: Callable[[Path], None] | None = None) -> None:
        self._on_record = on_record
        self._paths = (path if number == 1 else path.with_suffix(f".{number}.jsonl") for number in count(1))

    async def run_program(
        self,
        program: Callable[..., Any] | Command | Sequence[str],
        task: Any = None,
        *,
        tools: ToolKinds | None = None,
        timeout_s: float | None = None,
        seed: int = 0,
        config: ConfigSource = None,
    ) -> Trial:
        resolver = RoleResolver(load_config(config))
        start, inputs = build_program_start(resolver, program, task, seed, None, tools, timeout_s)
        return await self._replay_or_record(_Run(start, inputs, resolver, tools))

    async def run_team(
        self,
        team: str | UserCode,
        task: Any,
        *,
        model: str | None = None,
        turns: int | None = None,
        seed: int = 0,
        tools: ToolKinds | None = None,
        config: ConfigSource = None,
    ) -> Trial:
        options = {name: value for name, value in {"turns": turns, "model": model}.items() if value is not None}
        request = StartRequest(task, seed, {TEAM: team}, options)
        return await self._replay_or_record(_build_run(TEAM, request, model, tools, config))

    async def run_cast(
        self,
        actors: str | Mapping[str, str | UserCode],
        inputs: str | Message | Sequence[str | Message],
        *,
        model: str | None = None,
        seed: int = 0,
        tools: ToolKinds | None = None,
        config: ConfigSource = None,
    ) -> Trial:
        request = StartRequest(inputs, seed, load_cast(actors))
        return await self._replay_or_record(_build_run(CUSTOM, request, model, tools, config))

    async def _replay_or_record(self, run: _Run) -> Trial:
        path = next(self._paths)
        try:
            return await _replay_file(path, run)
        except _Outdated as outdated:
            if not self._on_record:
                hint = _UPDATE_HINT if path.exists() else "Run pytest with --fabula-update, which calls the model."
                raise AssertionError(sanitize_text(f"{outdated}\n{hint}")) from None
        await _record_file(path, run)
        self._on_record(path)
        try:
            return await _replay_file(path, run)
        except _Outdated as outdated:
            cause = "It has just been recorded, so the code depends on something that is not in the log."
            raise AssertionError(sanitize_text(f"{outdated}\n{cause}")) from None


def _build_run(
    kind_name: str, request: StartRequest, model: str | None, tools: ToolKinds | None, config: ConfigSource
) -> _Run:
    resolver = RoleResolver(load_config(config), model)
    start, inputs = get_kind(kind_name).build_start(resolver, request)
    if kinds := parse_declarations(tools).kinds:
        start = replace(start, tools=ToolPolicy(kinds))
    return _Run(start, inputs, resolver, tools, names_model=model is not None)


async def _record_file(path: Path, run: _Run) -> None:
    async with open_runtime():
        opener = open_new_episode(run.start, run.inputs, run.resolver.user_code, run.resolver.config, None)
        result = await run_until_idle(opener)
        if result.status != "completed" or result.warnings:
            reason = result.warnings[0] if result.status == "completed" else f"{result.status}: {result.reason}"
            raise AssertionError(sanitize_text(f"{path} was not written, because the run is unusable ({reason})"))
        path.parent.mkdir(parents=True, exist_ok=True)
        await export_log(result.episode, path, force=True)


async def _replay_file(path: Path, run: _Run) -> Trial:
    log = await _load_completed_log(path)
    history, user_code = log.history, dict(run.resolver.user_code)
    if diff := _compare_arguments(log, run):
        raise _Outdated(f"The arguments differ from those recorded in {path}:\n{diff}")
    for role, spec in run.start.roles.items():  # the code may have been renamed or moved
        if spec.actor in run.resolver.user_code:
            user_code[history.start.roles[role].actor] = run.resolver.user_code[spec.actor]
    if history.start.cast == CUSTOM:
        try:
            history = history.decode_with(build_cast(history.get_start(), Resources(user_code)).codec)
        except BadInput as error:
            raise _Outdated(f"{path}: {error}") from None
    result = await replay_episode(log, user_code, parse_declarations(run.tools), check_tools=True)
    if result.divergence:
        raise _Outdated(f"{path}: {result.divergence.describe()}")
    return Trial.from_history(history, log.paragraphs)


async def _load_completed_log(path: Path) -> ExportedLog:
    if not path.exists():
        raise _Outdated(f"There is no recorded episode at {path}.")
    try:
        log, summary = await load_log(path)
    except BadInput as error:
        raise _Outdated(str(error)) from None
    if summary.status != "completed":
        raise _Outdated(f"The episode in {path} is {summary.status}, so only part of a run could be replayed.")
    return log


def _compare_arguments(log: ExportedLog, run: _Run) -> str:
    """Return a diff, if any. A replay takes its inputs from the log, so it would not notice that they have changed."""
    events = takewhile(lambda event: event.role == BUS and event.is_message, log.history.events[1:])
    logged = _describe_arguments(log.history.start, [(event.type, event.body) for event in events], run.names_model)
    inputs = [(get_type_name(type(message)), message) for message in run.inputs]
    return describe_difference(logged, _describe_arguments(run.start, inputs, run.names_model))[1]


def _describe_arguments(start: Start, inputs: Sequence[tuple[str, object]], includes_model: bool) -> dict[str, str]:
    def describe_role(spec: RoleSpec) -> dict[str, object]:
        settings = get_role_settings(spec)
        return {
            "actor": "user code" if is_code_reference(spec.actor) else spec.actor,
            "model": settings.model.id if settings.model and (includes_model or settings.swaps_clients) else None,
        }

    def describe_input(type_name: str, body: object) -> dict[str, object]:
        body = replace(body, description="") if isinstance(body, ProgramTask) else body  # it may have a local path
        return {"type": type_name} | json.loads(encode(body))  # type: ignore[no-any-return]

    values = {
        "settings": {"kind": start.cast, "seed": start.seed, **start.settings},
        "roles": {role: describe_role(spec) for role, spec in start.roles.items()},
        "inputs": [describe_input(*item) for item in inputs],
    }
    return {name: json.dumps(value, ensure_ascii=False, sort_keys=True) for name, value in values.items()}
