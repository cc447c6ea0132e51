"""Builds the Critic's case from a log, and runs the replays that the Critic requests."""

import math
from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any

import msgspec
from msgspec.structs import asdict, replace

from fabula.agents.cast import get_settings
from fabula.agents.critic import Case, Concluded, Critic, Replay, ReplayRunners
from fabula.agents.kind import RoleChoices, UserMode
from fabula.agents.life.messages import TrajectoryImported
from fabula.agents.life.outcomes import build_critic_record, get_outcome, list_feedback_texts
from fabula.agents.measures import Utility
from fabula.agents.program.messages import PROGRAM
from fabula.agents.registry import get_codec
from fabula.agents.roles import collect_model_ids
from fabula.agents.user_code import UserCode, is_code_reference
from fabula.bus.errors import ActFailed, BadInput
from fabula.bus.log.events import Intervened, Supervision, ToolsDeclared
from fabula.bus.log.history import History
from fabula.bus.runtime.epilogue import open_epilogue
from fabula.bus.storage.export_file import ExportedLog
from fabula.engine.batch_runner import EpisodeRun
from fabula.engine.config import Config
from fabula.engine.cut_point import CutPoint
from fabula.engine.fork_checks import check_fork
from fabula.engine.fork_plan import ForkPlan
from fabula.engine.role_states import list_members, select_roles
from fabula.engine.runtime import Runtime
from fabula.engine.tool_checks import check_tools
from fabula.lab.experiments.attribution_forks import ReplayForks
from fabula.lab.experiments.attribution_probes import ProbeRunner
from fabula.lab.experiments.finding_display import DisplayedFinding
from fabula.lab.experiments.fix_results import Fix
from fabula.lab.experiments.remedies import RemedyWriter
from fabula.lab.experiments.sampling import has_stand_in
from fabula.policies.credit.finding import HUMAN_USER, NO_SIGNAL, Culprit
from fabula.replay.act_sequence import ActSequence
from fabula.replay.interventions import Insert, Intervention, Setting, Use
lazy from fabula.policies.life.critic_record import compute_ending_signature, extract_trajectory_features

_CRITIC_SUPERVISION = Supervision(timeout_s=86_400, retries=0, restarts=0)  # each call in a replay has its own timeout
_NO_REPLAY_NOTE = "there is no world to replay, so this estimate has no replay evidence"


class Attribution(DisplayedFinding, frozen=True, kw_only=True):
    """The result of `attribute`. `evidence` has the ids of the forks, and `forks` describes each one.

    `fix` is set with `fix=True`, and `model_calls` then includes its calls.
    """

    episode: str
    on: str
    interventions: dict[str, str]
    replays: int
    failed_replays: int
    evidence: list[str]
    forks: list[Replay]
    model_calls: int
    stand_in: bool
    fix: Fix | None = None


class AttributionRunner:
    """A nonzero `mismatch_seed` makes the replays use a perturbed model of the simulated user."""

    def __init__(
        self,
        runtime: Runtime,
        log: ExportedLog,
        config: Config,
        user_code: Mapping[str, UserCode],
        on: str | Utility | None = None,
        *,
        seed: int = 0,
        max_calls: int | None = None,
        mismatch_seed: int = 0,
        user: UserMode = "stand_in",
        declared: ToolsDeclared = ToolsDeclared(),
    ) -> None:
        self.widest_plan: ForkPlan | None = None
        self._latest_plan: ForkPlan | None = None
        self._single_factor_records: list[list[Intervened]] = []
        self._probes: ProbeRunner | None = None
        self._forks = ReplayForks(runtime, log, config, user_code, on, seed, max_calls, user, declared)
        self._log, self._kind, self._mismatch_seed = log, self._forks.kind, mismatch_seed

    def build_life_case(self, budget: int) -> tuple[Case, ReplayRunners]:
        history = self._log.history
        for event in history.messages:
            if isinstance(event.body, TrajectoryImported):
                signals, texts = get_outcome(history)[0], list_feedback_texts(history)
                features = extract_trajectory_features(event.body.trajectory, signals, texts)
                return Case("", budget, features=features), ReplayRunners()
        record = build_critic_record(history)
        if not (record.signals.reported or record.feedback_texts):
            raise BadInput(f"episode {self._log.episode} has no outcome yet; `fabula feedback` adds one")
        advice = record.build_interventions()
        factors = {name: [Insert("advised", {"advice": msgspec.to_builtins(item)})] for name, item in advice.items()}
        case, runners = self.build_factor_case(factors, budget, at=1)
        descriptions = {name: item.description for name, item in advice.items()}
        caveats = {HUMAN_USER: get_settings(history.get_start()).person_plays, NO_SIGNAL: not record.signals.reported}
        features = record.extract_features() | {name: 1.0 for name, applies in caveats.items() if applies}
        return replace(case, factors=descriptions, features=features), runners

    def build_factor_case(
        self, factors: Mapping[str, Sequence[Intervention]], budget: int, at: int | None = None
    ) -> tuple[Case, ReplayRunners]:
        """Every subset of `factors` forks at the same cut: the one that all of them together require."""
        mismatch = [Setting({"misjudged": self._mismatch_seed})] if self._mismatch_seed else []
        plan = self.widest_plan = self._forks.plan_fork([*mismatch, *chain.from_iterable(factors.values())], at)

        def build_records(interventions: Sequence[Intervention]) -> tuple[Intervened, ...]:
            changes = plan.control._replace(user_code=plan.treatment.user_code)  # so that code keeps its logged name
            return changes.add_interventions(interventions).records[len(plan.control.records) :]

        records = {name: build_records(interventions) for name, interventions in factors.items()}
        common_records = [*plan.control.records, *build_records(mismatch)]
        if plan.adds_user_code:
            self._single_factor_records = [[*common_records, *items] for items in records.values()]
        model_ids = collect_model_ids([plan.treatment.final_start])
        is_rule_based = self._kind.has_builtin_factors and not (self._forks.user_code or model_ids)

        async def run_with_factors(subset: tuple[str, ...], replay_index: int) -> Replay:
            subset_records = [record for name in subset for record in records[name]]
            replay, run = await self._run_replay(plan, common_records + subset_records, replay_index)
            if is_rule_based and replay.utility is not None:
                record = build_critic_record(History(run.events))
                replay = replace(replay, ending=compute_ending_signature(record.view, record.action))
            return replace(replay, factors=subset)

        descriptions = {name: "; ".join(record.description for record in records[name]) for name in records}
        method_key = self._forks.compute_method_key(plan.treatment.records, list(factors))
        return Case(method_key, budget, descriptions), ReplayRunners(run_with_factors=run_with_factors)

    def build_act_case(self, use: RoleChoices, budget: int, *, has_control: bool = False) -> tuple[Case, ReplayRunners]:
        """In a built-in cast, the built-in actor replaces user code unless `use` names another actor.

        `has_control` means that the replays run other code than the log names, so no command can repeat them.
        """
        forks, kind, history = self._forks, self._kind, self._log.history
        builtin_actors = {
            role: next(iter(kind.get_role(role).actors), None)
            for role, spec in history.get_start(history.last_turn).roles.items()
            if is_code_reference(spec.actor) and not spec.owner and role not in kind.scoring_roles
        }
        if kind.runs_program:
            roles = [PROGRAM, *list_members(history)]
            use = {role: actor for name, actor in use.items() for role in select_roles(name, roles) or [name]}
        actors = {role: actor for role, actor in (builtin_actors | dict(use)).items() if actor}
        uses = [Use(role, actor) for role, actor in actors.items()]
        self.widest_plan = self._forks.plan_fork(uses, 0)
        history = history.decode_with(self.widest_plan.control.build_cast(0).codec)
        method_key = self._forks.compute_method_key(self.widest_plan.treatment.records)
        writer = RemedyWriter(self._log, forks.user_code, forks.declared, forks.user, can_repeat=not has_control)
        if kind.member_owner:
            self._probes = ProbeRunner(forks, history, uses, writer)
            self._latest_plan = self._probes.plan_latest_fork()
            return Case(method_key, budget), ReplayRunners(run_probe=self._probes.run_probe)
        sequence = ActSequence(history, kind.scoring_roles)
        if not sequence.acts:
            raise BadInput(f"episode {self._log.episode} has no act to replay")

        def list_uses(turn: int) -> list[Use]:
            return [change for change in uses if change.role not in kind.setup_roles or not turn]

        async def rerun_from_act(act_index: int, replay_index: int) -> Replay:
            point = CutPoint(*sequence.get_cut_before(act_index))
            plan = forks.plan_fork(list_uses(point.turn), point, sequence.list_interventions_from(act_index))
            replay, _ = await self._run_replay(plan, plan.treatment.records, replay_index)
            return replace(replay, place=act_index)

        remedies = (
            writer.describe_remedy(act, list_uses(act.turn), sequence.list_interventions_from(index))
            for index, act in enumerate(sequence.acts)
        )
        culprits = tuple(
            Culprit(act.role, act.turn, act.event, remedy) for act, remedy in zip(sequence.acts, remedies, strict=True)
        )
        return Case(method_key, budget, acts=culprits), ReplayRunners(rerun_from_act=rerun_from_act)

    async def check_replays(self) -> None:
        """Raise BadInput, before any call, if a replay of the case could be wrong or have a side effect.

        The earliest cut reruns the most tool calls, and the latest restores the most state, so they cover all others.
        """
        if not (plan := self.widest_plan):
            return
        self._forks.runner.watched_tools = await check_fork(plan, is_measured=True)
        history = self._log.history.decode_with(plan.control.build_cast(plan.cut.turn).codec)
        decoded_log = ExportedLog(self._log.episode, history, self._log.paragraphs)
        await self._forks.runner.check_measure(self._forks.measure, decoded_log)
        for records in self._single_factor_records:  # a later factor may replace the code of an earlier one
            await check_tools(plan.build_history(records), plan.treatment.user_code)
        if self._latest_plan:
            try:
                await check_fork(self._latest_plan, is_measured=True)
            except BadInput as error:  # its hint names `at=`, which is not a parameter of `attribute`
                raise BadInput(
                    str(error).replace("give `at=0`", "measure a change from turn 0 with `effect`")
                ) from None

    async def run_case(self, case: Case, runners: ReplayRunners, model: Any = None) -> Attribution:
        case = await self._probes.complete_case(case) if self._probes else case
        case = replace(case, span=span if math.isfinite(span := self._forks.measure.scale.span) else None)
        codec = get_codec(self._log.history.start.cast)
        async with open_epilogue(self._forks.runner.store, self._log.episode, codec, _CRITIC_SUPERVISION) as epilogue:
            try:
                (conclusion,) = await epilogue.run_actor(Critic(runners, model), case)
            except ActFailed as failure:
                raise self._forks.refusal or failure from None
        assert isinstance(conclusion, Concluded)
        failures = [replay.failure for replay in conclusion.replays if replay.utility is None]
        finding = conclusion.finding
        if not self.widest_plan:
            finding = replace(finding, needs_human_review=True, note=_NO_REPLAY_NOTE)
        if failures and finding.note:
            finding = replace(finding, note=f"{finding.note} ({len(failures)} replays gave no value: {failures[0]})")
        return Attribution(
            **asdict(finding),
            episode=self._log.episode,
            on=self._forks.measure.name,
            interventions=case.factors,
            replays=len(conclusion.replays),
            failed_replays=len(failures),
            evidence=[replay.episode for replay in conclusion.replays],
            forks=list(conclusion.replays),
            model_calls=self._forks.runner.model_calls,
            stand_in=has_stand_in(collect_model_ids([self._log.history.get_start()]), self._forks.measure),
        )

    async def _run_replay(self, plan: ForkPlan, records: Sequence[Intervened], index: int) -> tuple[Replay, EpisodeRun]:
        run = await self._forks.run_fork(plan, records, self._forks.get_sample_number(index))
        return await self._forks.evaluate_run(run), run
