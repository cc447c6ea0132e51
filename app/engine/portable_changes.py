"""Applies an intervention to a fork at turn 0, whether or not the parent's run had its role or text.

In a pair of runs, the second may take another path than the first. If it were changed only where the first run has the
role, then the outcome of the first would decide how the second is sampled, which biases their difference.
"""

from collections.abc import Collection

from msgspec.structs import replace

from fabula.agents.members import get_role_stem
from fabula.agents.program.messages import PROGRAM
from fabula.agents.registry import get_kind
from fabula.agents.roles import OFF
from fabula.agents.user_code import is_code_reference
from fabula.bus.log.changes import Reconfigure
from fabula.bus.log.events import Intervened, Start
from fabula.engine.change_builder import describe_intervention
from fabula.engine.fork_plan import ForkPlan
from fabula.engine.intervention_parser import collect_interventions
from fabula.engine.member_changes import MemberTranslator, find_member
from fabula.engine.role_resolver import RoleResolver
from fabula.replay.interventions import Intervention, Off, Prompt, Setting, Use


def split_settings(intervention: Intervention) -> list[Intervention]:
    """Return `intervention` as parts that each name at most one role."""
    if not isinstance(intervention, Setting):
        return [intervention]
    return [replace(intervention, set={key: value}) for key, value in intervention.set.items()]


def find_portable_role(start: Start, intervention: Intervention) -> str | None:
    """Return the role that `intervention` changes, if only a run can show whether it has that role or text."""
    kind = get_kind(start.cast)
    match intervention:
        case Prompt(role=name, find=find) if kind.runs_program or (kind.member_owner and find):
            return find_member(start, name) or (PROGRAM if kind.runs_program else None)
        case Use(actor=actor) if is_code_reference(actor):
            return None
        case Use(role=name) | Off(role=name) if kind.runs_program:
            return find_member(start, name)
        case Setting(set=values) if kind.runs_program:
            name, dot, _ = next(iter(values)).partition(".")
            return find_member(start, name) if dot else None
    return None


def add_intervention(plan: ForkPlan, intervention: Intervention, seen_roles: Collection[str]) -> ForkPlan:
    """Return `plan` with `intervention`, which is one of `split_settings`. Raise BadInput if it cannot apply.

    The name of a program's role selects by stem if one of `seen_roles` has that stem, and otherwise by prefix.
    """
    treatment = plan.treatment
    if not (role := find_portable_role(start := treatment.final_start, intervention)):
        resolved = collect_interventions(plan.parent.history, intervention, None, None, None, 0)
        return plan._replace(treatment=treatment.add_interventions(resolved))
    translator = MemberTranslator(start, role, turn := intervention.turn or 0)
    match intervention:
        case Prompt():
            change = translator.translate_prompt(intervention, None)
        case Setting(set=values):
            ((key, value),) = values.items()
            change = translator.translate_setting(key.partition(".")[2].strip().lower(), value)
        case _:
            change = translator.translate_use(getattr(intervention, "actor", OFF), RoleResolver(treatment.config))
    if start.cast == PROGRAM and role != PROGRAM:
        selects = "stem" if role in map(get_role_stem, seen_roles) else "prefix"
        change = Reconfigure(change.values | {f"roles.{role}.settings.selects": selects})
    record = Intervened(turn, describe_intervention(intervention), change)
    return plan._replace(treatment=treatment._replace(records=(*treatment.records, record)))
