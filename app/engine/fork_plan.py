"""Validates a fork request against a log, and plans the fork. Planning calls no model and touches no store."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, get_args

from msgspec.structs import replace

from fabula.agents.cast import find_outdated_roles, get_settings
from fabula.agents.kind import SubstitutionRequest, UserMode
from fabula.agents.registry import get_kind
from fabula.agents.roles import get_role_settings
from fabula.agents.user_code import UserCode, is_code_reference, resolve_user_code
from fabula.bus.errors import BadInput
from fabula.bus.log.changes import Reconfigure
from fabula.bus.log.events import Cut, Intervened, Start, TagsChanged, ToolsDeclared
from fabula.bus.log.history import History
from fabula.bus.runtime import lifecycle
from fabula.bus.runtime.restoration import restore_scheduler
from fabula.bus.storage.export_file import ExportedLog
from fabula.engine.change_builder import ChangeSet
from fabula.engine.config import Config
from fabula.engine.cut_point import CutPoint, choose_cut_point
from fabula.engine.logs import is_imported
from fabula.engine.role_resolver import RoleResolver
from fabula.engine.tags import TagValues, list_fork_tag_records
from fabula.replay.cut import cut_at_acts, cut_at_turn, cut_span
from fabula.replay.interventions import Intervention, Off, Prompt, Say, Setting, TargetedIntervention, Use
from fabula.replay.translation import find_target_event

MAX_FORK_DEPTH = 200


class ForkRequest(NamedTuple):
    """If `is_measured`, the control arm runs too, and a substitute user plays to the end of the episode.

    `dropped_interventions` are the ids of the parent's interventions that the fork must not inherit.
    """

    interventions: Sequence[Intervention] = ()
    at: CutPoint | int | str | None = None
    user: UserMode = "stand_in"
    is_measured: bool = False
    dropped_interventions: tuple[str, ...] = ()
    declared: ToolsDeclared = ToolsDeclared()


class ForkPlan(NamedTuple):
    """A cut, with the changes of the arm without the interventions (`control`) and with them (`treatment`)."""

    parent: ExportedLog
    cut: Cut
    control: ChangeSet
    treatment: ChangeSet
    adds_user_code: bool
    declared: ToolsDeclared

    @property
    def interventions(self) -> tuple[Intervened, ...]:
        return self.treatment.records[len(self.control.records) :]

    @property
    def final_starts(self) -> list[Start]:
        """The casts of both arms, once every change has applied."""
        return [self.control.final_start, self.treatment.final_start]

    @property
    def changes_nothing(self) -> bool:
        recast_turns = self.parent.history.interventions.list_recast_turns(after=self.cut.turn)
        return all(isinstance(record.change, Reconfigure) for record in self.interventions) and all(
            _normalize_start(self.treatment.get_start(turn)) == _normalize_start(self.control.get_start(turn))
            for turn in {*(record.turn for record in self.interventions), *recast_turns}
        )

    def build_history(
        self,
        records: Sequence[Intervened] | None = None,
        sample: int | None = None,
        *,
        is_sample: bool = False,
        tags: TagValues | None = None,
    ) -> History:
        """Return the fork's history before it runs. `records` defaults to the treatment's. `ls` omits a sample.

        The fork has its parent's tags, except `experiment` and `arm`, and `tags`. Raise BadInput if those are invalid.
        """
        bodies: list[Intervened | ToolsDeclared | TagsChanged] = [
            *(self.treatment.records if records is None else records)
        ]
        bodies += [self.declared] if self.declared != ToolsDeclared() else []
        if sample is not None:
            bodies.append(Intervened(self.cut.turn, f"sample {sample}", Reconfigure({"sample": sample})))
        parent = self.parent
        bodies += list_fork_tag_records(parent.history, tags)
        return lifecycle.build_fork_history(parent.episode, parent.history, self.cut, bodies, is_sample=is_sample)

    def find_changed_prompts(self) -> list[str]:
        """Return the roles whose calls after the cut an earlier version made, so that the fork cannot reuse them."""
        inherited_ids = {event.id for event in self.build_history().events}
        dropped_events = (event for event in self.parent.history.events if event.id not in inherited_ids)
        return find_outdated_roles(self.parent.history.get_start(self.cut.turn), dropped_events)


def plan_fork(log: ExportedLog, request: ForkRequest, config: Config, user_code: Mapping[str, UserCode]) -> ForkPlan:
    """Return the plan for forking `log`. Raise BadInput if `request` is invalid or could never apply."""
    _check_forkable(log, request)
    new_code = {
        intervention.role.strip().lower(): resolve_user_code(intervention.actor)[1]
        for intervention in request.interventions
        if isinstance(intervention, Use) and is_code_reference(intervention.actor)
    }
    at = request.at
    point = at if isinstance(at, CutPoint) else choose_cut_point(log.history, at, request.interventions, new_code)
    control = ChangeSet(log, point.turn, config, user_code)
    control = control._replace(records=tuple(_substitute_user(control, point, request)))
    treatment = control.add_interventions(request.interventions)
    cut = _compute_cut(point, request, treatment, control)
    cut = replace(cut, dropped=(*cut.dropped, *request.dropped_interventions))
    plan = ForkPlan(log, cut, control, treatment, bool(new_code), request.declared)
    if (
        new_code and not get_kind(log.history.start.cast).runs_program
    ):  # an error in its `remember` must appear before a fork is stored
        cast = treatment.build_cast(cut.turn)
        restore_scheduler(plan.build_history().decode_with(cast.codec), cast)
    return plan


def _check_forkable(log: ExportedLog, request: ForkRequest) -> None:
    if request.user not in get_args(UserMode):
        raise BadInput(f"`user=` is {request.user!r}; the choices are stand_in, recorded, person")
    if sum(event.type == "forked" for event in log.history.events) >= MAX_FORK_DEPTH:
        raise BadInput(f"this is a fork {MAX_FORK_DEPTH} deep already; fork one of its ancestors")
    if not is_imported(log.history):
        return
    if "judge" not in log.history.start.roles:
        raise BadInput(f"episode {log.episode} was imported, and has no world to fork")
    swaps = [isinstance(item, Use) and item.role.lower() == "judge" for item in request.interventions]
    if request.is_measured or request.at is not None or not (swaps and all(swaps)):
        raise BadInput(f'episode {log.episode} was imported, so it can only be judged: `use={{"judge": MODEL}}`')


def _substitute_user(changes: ChangeSet, point: CutPoint, request: ForkRequest) -> list[Intervened]:
    has_say = any(isinstance(intervention, Say) for intervention in request.interventions)
    substitution = SubstitutionRequest(
        changes.log, point.turn, bool(point.roots), request.user, changes.get_start, has_say, request.is_measured
    )
    records = get_kind(changes.log.history.start.cast).substitute_user(RoleResolver(changes.config), substitution)
    if records is None and request.user != "stand_in":
        raise BadInput(f"`user={request.user}` requires a person's input at or after turn {point.turn}")
    return records or []


def _compute_cut(point: CutPoint, request: ForkRequest, treatment: ChangeSet, control: ChangeSet) -> Cut:
    casts = [arm.build_cast(point.turn) for arm in (treatment, control)[: 1 + request.is_measured]]
    history = treatment.log.history.decode_with(casts[0].codec)
    if casts[0].spans_turns:
        cut = cut_span(history, point.turn, point.roots, point.kept_calls)
    elif point.roots is None:
        cut = cut_at_turn(history, point.turn, casts)
    else:
        cut = cut_at_acts(history, point.turn, point.roots, casts)
        cut = replace(cut, kept=(*cut.kept, *sorted(point.kept_calls)))
    for item in request.interventions if point.roots else ():
        is_for_later_calls = isinstance(item, Use | Off | Setting | Prompt) or (
            casts[0].spans_turns and isinstance(item, Say)
        )
        if treatment.get_turn(item) > cut.turn or is_for_later_calls:
            continue
        target = find_target_event(history, item) if isinstance(item, TargetedIntervention) and item.event else None
        if target is None or target.id in cut.kept:
            raise BadInput(
                f"the cut is in the middle of turn {cut.turn}, after what is to be changed; give `at={cut.turn}`"
            )
    return cut


def _normalize_start(start: Start) -> object:
    """Return a comparable form of `start`, in which an explicit default equals an omitted setting."""
    settings = {
        role: replace(get_role_settings(spec), fingerprint=None, bridge=1, keeps_sampling=False, known_roles={})
        for role, spec in start.roles.items()
    }
    return get_settings(start), {
        role: (spec.actor, settings[role], spec.supervision) for role, spec in start.roles.items()
    }
