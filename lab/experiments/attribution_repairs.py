"""Finds other versions of a failed episode's prompts and tool results, in stored episodes of the same code.

These repairs are only hypotheses: the search names one as a cause if forks with it score better.
"""

from collections.abc import Sequence
from difflib import SequenceMatcher
from typing import NamedTuple

from fabula.agents.command import COMMAND_PREFIX
from fabula.agents.members import get_role_stem, list_member_roles
from fabula.agents.program.tool_calls import IS_UNREPORTED
from fabula.agents.tools.records import IS_STUB, KIND
from fabula.bus.storage.export_file import ExportedLog
from fabula.lab.experiments.attribution_steps import StepRecord, list_step_records, read_system_prompt


class Repair(NamedTuple):
    """In `episode`, the system prompt or the tool result `current` of the steps at `indexes` was `replacement`."""

    indexes: tuple[int, ...]
    current: str
    replacement: str
    episode: str


def identify_code(log: ExportedLog) -> object:
    """A command's arguments may hold its task, so its roles identify it."""
    actor = log.history.start.roles[log.history.start.cast].actor
    return set(map(get_role_stem, list_member_roles(log.history.events))) if actor.startswith(COMMAND_PREFIX) else actor


class RepairFinder:
    """Without `replaces_results`, only prompts are repaired."""

    def __init__(self, log: ExportedLog, records: Sequence[StepRecord], *, replaces_results: bool) -> None:
        self._records, self._prompt_steps, self._tool_steps = records, dict[tuple[str, str], list[int]](), list[int]()
        has_state = False
        for index, record in enumerate(records):
            if prompt := read_system_prompt(record, log):
                self._prompt_steps.setdefault((record.act.role, prompt), []).append(index)
            elif record.tool and record.call and replaces_results:
                more = record.call.body.outcome.more
                # Once the run has changed its state, another result may only hide an earlier mistake.
                if not more.get(IS_UNREPORTED) and (record.is_error or not has_state or more.get(KIND) == "pure"):
                    self._tool_steps.append(index)
                has_state |= more.get(KIND) != "pure"

    def list_repairs(self, other: ExportedLog) -> list[Repair]:
        """Return the prompts of the same roles, and the results of the same tool calls, that differ in `other`."""
        prompts, results, repairs = dict[str, dict[str, None]](), dict[object, list[str]](), []
        for record in list_step_records(other.history):
            if prompt := read_system_prompt(record, other):
                prompts.setdefault(record.position[0], {})[prompt] = None
            elif record.tool and record.call and not record.is_error:
                outcome = record.call.body.outcome
                if not (outcome.more.get(IS_UNREPORTED) or outcome.more.get(IS_STUB)):
                    results.setdefault(record.request[1:-1], []).append(outcome.text)
        for (role, prompt), indexes in self._prompt_steps.items():
            if (versions := prompts.get(get_role_stem(role))) and prompt not in versions:
                closest = max(versions, key=lambda text: SequenceMatcher(None, prompt, text).quick_ratio())
                repairs.append(Repair(tuple(indexes), prompt, closest, other.episode))
        for index in self._tool_steps:
            record = self._records[index]
            assert record.call
            if (texts := results.get(record.request[1:-1])) and record.call.body.outcome.text not in texts:
                repairs.append(Repair((index,), record.call.body.outcome.text, texts[0], other.episode))
        return repairs
