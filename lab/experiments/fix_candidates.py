"""Converts a model's proposals to interventions. Only a prompt, a sampling setting or a call's result can change."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

from msgspec.structs import astuple, replace

from fabula.agents.fix_proposer import MAX_CHANGES, Proposal, ProposedChange
from fabula.agents.members import get_role_stem, list_member_roles
from fabula.agents.registry import get_kind
from fabula.agents.tools.records import build_tool_call, describe_answer, get_tool_name, parse_json_or_text
from fabula.agents.validation import validate_text
from fabula.bus.display import truncate_text
from fabula.bus.errors import BadInput
from fabula.bus.storage.export_file import ExportedLog
from fabula.engine.fork_plan import ForkPlan
from fabula.engine.member_changes import MODEL_SETTINGS
from fabula.lab.experiments.fix_evidence import collect_requests, list_changeable_calls
from fabula.lab.experiments.fix_results import FixCandidate

Interventions = list[dict[str, Any]]
_MAX_TEXT_CHARACTERS, _MAX_DESCRIPTION_CHARACTERS = 10_000, 300


class _Action(NamedTuple):
    """`target` is a role, or for the kind "result" the id of a call."""

    kind: Literal["append", "edit", "setting", "result"]
    target: str
    setting: str = ""


class PlannedCandidate(NamedTuple):
    """An invalid `candidate` has no `plan`."""

    candidate: FixCandidate
    plan: ForkPlan | None


class CandidatePlanner:
    """`actions` has, by name, all that a proposal may do: change one of `roles`, or the result of one of `call_ids`."""

    def __init__(self, log: ExportedLog, roles: Iterable[str], call_ids: Iterable[str]) -> None:
        self._log, self._requests = log, collect_requests(log)
        self._calls = {event.id: event for event in list_changeable_calls(log)}
        self.actions = dict(self._iterate_actions(roles, call_ids))

    def plan_candidates(
        self, proposals: Iterable[Proposal], plan_fix: Callable[[ExportedLog, Interventions], ForkPlan]
    ) -> list[PlannedCandidate]:
        """Return a candidate for each of `proposals`. `plan_fix` raises BadInput if interventions cannot apply."""
        planned = list[PlannedCandidate]()
        for proposal in proposals:
            actions = filter(None, (self.actions.get(change.action) for change in proposal.changes))
            candidate = FixCandidate(
                description="; ".join(map(self._describe_change, proposal.changes[: MAX_CHANGES + 1])),
                scope="episode" if any(action.kind == "result" for action in actions) else "general",
            )
            try:
                interventions = self._convert_changes(proposal.changes)
                if any(interventions == earlier.candidate.interventions for earlier in planned):
                    raise BadInput("it repeats an earlier candidate")
                plan = plan_fix(self._log, interventions)
            except BadInput as error:
                planned.append(PlannedCandidate(replace(candidate, status="invalid", reason=str(error)), None))
            else:
                planned.append(PlannedCandidate(replace(candidate, interventions=interventions), plan))
        return planned

    def _iterate_actions(self, roles: Iterable[str], call_ids: Iterable[str]) -> Iterator[tuple[str, _Action]]:
        for role in roles:
            yield f"add to the prompt of {role}", _Action("append", role)
            yield f"edit the prompt of {role}", _Action("edit", role)
            yield from ((f"set {role}.{name}", _Action("setting", role, name)) for name in MODEL_SETTINGS)
        for call_id in call_ids:
            subject = "tool result" if get_tool_name(self._calls[call_id]) else "response"
            yield f"replace the {subject} {call_id}", _Action("result", call_id)

    def _describe_change(self, change: ProposedChange) -> str:
        name, find, text = (truncate_text(field, _MAX_DESCRIPTION_CHARACTERS) for field in astuple(change))
        is_edit = change.action in self.actions and self.actions[change.action].kind == "edit"
        return f"{name}: {find!r} → {text!r}" if is_edit else f"{name}: {text!r}"

    def _convert_changes(self, changes: Sequence[ProposedChange]) -> Interventions:
        """Raise BadInput if a change is invalid, or changes nothing."""
        if not 1 <= len(changes) <= MAX_CHANGES:
            raise BadInput(f"it has {len(changes)} changes, and must have 1 to {MAX_CHANGES}")
        interventions = [self._convert_change(change) for change in changes]
        return [item for index, item in enumerate(interventions) if item not in interventions[:index]]

    def _convert_change(self, change: ProposedChange) -> dict[str, Any]:
        if not (action := self.actions.get(change.action)):
            raise BadInput(f"{change.action[:80]!r} is not an action that a fix may take")
        text = validate_text(change.text, "its text", _MAX_TEXT_CHARACTERS, min_length=int(action.kind != "edit"))
        if action.kind == "result":
            tool_call = build_tool_call(event := self._calls[action.target], self._log.paragraphs)
            if text == (tool_call.result if tool_call else describe_answer(event.body.outcome)).strip():
                raise BadInput(f"it repeats the recorded result of {event.id}")
            return {"do": "force", "event": event.id, "text": text}
        role = self._get_portable_name(action.target)
        if action.kind == "append":
            return {"do": "prompt", "role": role, "text": text}
        if action.kind == "setting":
            value = number if type(number := parse_json_or_text(text)) in (int, float) else text
            return {"do": "setting", "set": {f"{role}.{action.setting}": value}}
        if (find := self._find_quote(change.find, action.target)) == text:
            raise BadInput("it replaces a text with itself")
        return {"do": "prompt", "role": role, "find": find, "text": text}

    def _find_quote(self, quote: str, role: str) -> str:
        """Return `quote` as it is in the system prompt of `role`. A model may have added quotation marks.

        `find` also applies to the other messages, so a text from those is refused: it could rewrite the task.
        """
        for text in filter(None, (quote, quote.strip('"'))):
            if any(text in texts.get("system", "") for texts in self._requests[role]):
                return text
        raise BadInput(f"the text to replace is not in the system prompt of {role}")

    def _get_portable_name(self, role: str) -> str:
        """Omit the hash in the name of a program's role if that is unambiguous, since other tasks may have another."""
        history = self._log.history
        stems = [get_role_stem(member) for member in list_member_roles(history.events)]
        is_unique = get_kind(history.start.cast).runs_program and stems.count(get_role_stem(role)) == 1
        return get_role_stem(role) if is_unique else role
