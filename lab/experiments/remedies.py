"""Describes what would have prevented a faulty act, with the `fabula fork` command that tries it."""

import re
import shlex
from collections.abc import Mapping, Sequence

from fabula.agents.command import COMMAND_PREFIX, Command
from fabula.agents.kind import UserMode
from fabula.agents.members import get_member_role
from fabula.agents.registry import get_kind
from fabula.agents.tools.records import get_tool_name
from fabula.agents.user_code import UserCode, find_user_code, get_code_name, is_code_reference
from fabula.bus.log.events import Call, ToolsDeclared
from fabula.bus.log.redaction import Redactor
from fabula.bus.runtime.context import TOOL_PREFIX
from fabula.bus.storage.export_file import ExportedLog
from fabula.replay.act_sequence import CompletedAct
from fabula.replay.interventions import Use

_IMPORTABLE_NAME = re.compile(r"(?!__main__:|agentchat:)[\w.]+:[\w.]+")


class RemedyWriter:
    """`declared` and `user` are the replays' options. Without `can_repeat`, no remedy has a command."""

    def __init__(
        self,
        log: ExportedLog,
        user_code: Mapping[str, UserCode],
        declared: ToolsDeclared,
        user: UserMode,
        *,
        can_repeat: bool,
    ) -> None:
        starts = map(log.history.get_start, range(log.history.last_turn + 1))
        actors = dict.fromkeys(spec.actor for start in starts for spec in start.roles.values())
        codes = {name: find_user_code(user_code, name) for name in filter(is_code_reference, actors)}
        commands = [code for code in codes.values() if isinstance(code, Command)]
        code_names = [name for name in codes if not name.startswith(COMMAND_PREFIX)]
        self._episode, self._can_repeat = log.episode, can_repeat and all(map(_IMPORTABLE_NAME.fullmatch, code_names))
        self._has_members = bool(get_kind(log.history.start.cast).member_owner)
        options = [
            *(("--allow", name) for name in code_names),
            *(("--tool", f"{name}={kind}") for name, kind in declared.kinds.items()),
            *(("--allow-side-effects", name) for name in declared.allowed),
        ]
        self._flags = [*(word for option in options for word in option), *["--recorded-words"] * (user == "recorded")]
        if commands:  # the remedy is stored in the log, so a key in an argument is redacted
            self._flags += ["--", *map(Redactor().redact, shlex.split(commands[-1].describe()))]

    def describe_remedy(self, act: CompletedAct, uses: Sequence[Use], dropped_ids: Sequence[str]) -> str:
        """Return the remedy for `act`, whose replays apply `uses` and undo the interventions in `dropped_ids`."""
        swaps = [f"{use.role}={_get_actor_name(use.actor)}" for use in uses]
        tool_name = get_tool_name(act.events[0]) if self._has_members else None
        text = f"rerun from {act.event}" + f" (the result of the tool {tool_name})" * bool(tool_name)
        text += f" with {', '.join(swaps)}" * bool(swaps)
        if dropped_ids:  # a fork inherits them
            return f"{text}, without the interventions {', '.join(dropped_ids)}"
        # A plain fork reuses every unchanged call, so the calls of an actor that stays must be sampled again.
        is_swapped = any(get_member_role(use.role) == get_member_role(act.role) for use in uses)
        call_ids = [act.event] if tool_name else [] if is_swapped else _list_model_call_ids(act)
        if not (self._can_repeat and (is_swapped or call_ids) and all(_can_be_named(use.actor) for use in uses)):
            return text
        options = [*(("--use", swap) for swap in swaps), *(("--resample", call_id) for call_id in call_ids)]
        at = call_ids[0] if call_ids and not act.key else act.event  # an opener's calls are in the previous turn
        words = ["fabula", "fork", self._episode, "--at", at, *(word for option in options for word in option)]
        return f"{text}: {shlex.join([*words, *self._flags])}"


def _list_model_call_ids(act: CompletedAct) -> list[str]:
    calls = (event for event in act.events if isinstance(event.body, Call) and event.body.attempt == 1)
    return [
        call.id
        for call in calls
        if call.body.texts.keys() - {"arguments"} and not call.body.target.startswith(TOOL_PREFIX)
    ]


def _get_actor_name(actor: str | UserCode) -> str:
    if isinstance(actor, Command):
        return Redactor().redact(actor.describe())
    return actor if isinstance(actor, str) else get_code_name(actor)


def _can_be_named(actor: str | UserCode) -> bool:
    """Return False for an instance, since its name is that of its class, and for code that cannot be imported."""
    return isinstance(actor, str | Command) or bool(
        hasattr(actor, "__qualname__") and _IMPORTABLE_NAME.fullmatch(get_code_name(actor))
    )
