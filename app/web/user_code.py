"""Limits what a request can do with user code: it can import none, and cannot allow a tool's side effects."""

from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import Any

from fabula.agents.user_code import is_code_reference
from fabula.bus.errors import BadInput, UndeclaredTools
from fabula.bus.log.events import ToolKind
from fabula.engine.intervention_parser import parse_interventions
from fabula.replay.interventions import Intervention, Use
from fabula.web.context import AppState, HttpError

_COMMAND_PARAMETER = "`allow=COMMAND`"


def validate_interventions(app: AppState, documents: Iterable[dict[str, Any]]) -> list[Intervention]:
    interventions = parse_interventions(tuple(documents))
    for actor in (item.actor for item in interventions if isinstance(item, Use)):
        if is_code_reference(actor):
            _check_allowed(app, actor)
        elif actor.partition("/")[0].strip().lower() in ("local", "trained"):
            raise HttpError(403, "a request cannot name code or a directory; use the CLI, or an alias in fabula.toml")
    return interventions


def validate_measure(app: AppState, measure: str | None) -> str | None:
    if measure and ":" in measure:  # code, or a judge, whose rubric may name a file
        _check_allowed(app, measure)
    return measure


def _check_allowed(app: AppState, reference: object) -> None:
    if not any(isinstance(allowed, str) and allowed == reference for allowed in app.allow):
        raise HttpError(403, "a request cannot name code, except a MODULE:OBJECT that was given to `serve --allow`")


async def run_with_declarations[T](app: AppState, kinds: Mapping[str, ToolKind], run: Callable[..., Awaitable[T]]) -> T:
    """Await `run(allow=, config=)`. If it refuses undeclared tools, repeat it with their `kinds` as `tools=`.

    Only the refused tools are declared, so a request cannot run an external tool by declaring it pure. A refusal
    precedes every call, so repeating `run` repeats none.
    """
    declared: dict[str, ToolKind] = {}
    while True:
        try:
            return await run(allow=app.allow, config=app.config, **({"tools": declared} if declared else {}))
        except UndeclaredTools as error:
            if not (added := {name: kinds[name] for name in error.tools if name in kinds and name not in declared}):
                raise
            declared |= added
        except BadInput as error:
            if _COMMAND_PARAMETER not in str(error):
                raise
            raise BadInput(str(error).replace(_COMMAND_PARAMETER, "`fabula serve -- COMMAND`")) from None
