"""Builds the Critic's case for a team or a program, and runs the probes that it requests as forks."""

from collections.abc import Iterator, Sequence
from contextlib import suppress

from msgspec.structs import replace

from fabula.agents.critic import Case, Replay
from fabula.agents.program.recording import LATENCY
from fabula.agents.tools.records import parse_json_or_text
from fabula.bus.display import truncate_text
from fabula.bus.errors import BadInput
from fabula.bus.log.changes import Override
from fabula.bus.log.events import Intervened
from fabula.bus.log.history import History
from fabula.bus.log.summary import Summary
from fabula.bus.storage.export_file import ExportedLog
from fabula.engine.batch_runner import EpisodeRun
from fabula.engine.cut_point import CutPoint, cut_before_event
from fabula.engine.fork_plan import ForkPlan
from fabula.engine.results import build_result
from fabula.lab.experiments.attribution_forks import ReplayForks
from fabula.lab.experiments.attribution_repairs import Repair, RepairFinder, identify_code
from fabula.lab.experiments.attribution_steps import (
    StepRecord,
    build_step_sequence,
    compare_steps,
    iterate_inputs,
    list_step_records,
)
from fabula.lab.experiments.related_logs import load_related_logs
from fabula.lab.experiments.remedies import RemedyWriter
from fabula.policies.credit.finding import Culprit, CulpritKind
from fabula.policies.credit.probes import Probe, Step
from fabula.replay.difference import Difference
from fabula.replay.interventions import Prompt, Use

MAX_STEPS = 2_000
_MAX_EXCERPT_CHARACTERS = 200
_MAX_TURN_SHIFT = 4  # by which a program's call may move in a fork, since each call has its own turn


class ProbeRunner:
    """`history` is the episode's, decoded. `uses` apply in every fork."""

    def __init__(self, forks: ReplayForks, history: History, uses: Sequence[Use], writer: RemedyWriter) -> None:
        self._forks, self._history, self._uses, self._writer = forks, history, uses, writer
        self._sequence = build_step_sequence(history)
        self._records = list_step_records(history, self._sequence.acts)
        self._repairs, self._episode_utility = list[Repair](), 0.0
        self._turns_by_cut: dict[int, dict[object, int]] = {}  # the turn of each position, in the last fork at a cut
        if not 0 < (step_count := len(self._records)) <= MAX_STEPS:
            problem = f"{step_count:,} calls, and the limit is {MAX_STEPS:,}" if step_count else "no act to replay"
            raise BadInput(f"episode {forks.log.episode} has {problem}")

    def plan_latest_fork(self) -> ForkPlan:
        return self._plan_fork(len(self._records) - 1, ())

    async def complete_case(self, case: Case) -> Case:
        """Return `case` with the steps and suspects. Raise BadInput if the episode has no value to improve on."""
        log = self._forks.log
        replay = await self._evaluate_log(log)
        if replay.utility is None:
            raise BadInput(f"`on=`: episode {log.episode} has no value to compare replays with: {replay.failure}")
        self._episode_utility = replay.utility
        self._repairs = await self._find_repairs()
        repair_by_step = {index: number for number, repair in enumerate(self._repairs) for index in repair.indexes}
        steps = tuple(
            Step(bool(record.tool), record.is_error, inputs, repair_by_step.get(index), self._can_pin(record, inputs))
            for index, (record, inputs) in enumerate(
                zip(self._records, iterate_inputs(self._records, log), strict=True)
            )
        )
        results = list(map(self._describe_result, range(len(steps))))
        sources = [
            _describe_source(results[index], self._repairs[item]) for index, item in sorted(repair_by_step.items())
        ]
        return replace(case, acts=(*results, *sources), steps=steps)

    async def run_probe(self, probe: Probe, replay_index: int) -> Replay:
        forks, repairs = self._forks, [self._repairs[number] for number in probe.repairs]
        plan, sample = self._plan_fork(probe.cut, repairs), forks.get_sample_number(replay_index)
        forced = {item.indexes[0]: item.replacement for item in repairs if self._records[item.indexes[0]].tool}
        if probe.pinned is not None and (call := self._records[probe.pinned].call):
            forced[probe.pinned] = call.body.outcome.text
        overrides = [
            *self._iterate_resamplings(probe, sample),
            *(
                self._build_override(index, self._predict_turn(index, probe.cut), text)
                for index, text in forced.items()
            ),
        ]
        # Under the episode's own sample number, an unchanged request gets its recorded result.
        run = await forks.run_fork(plan, [*plan.treatment.records, *overrides], None if probe.shared else sample)
        descriptions = {record.description for record in overrides}  # the comparison shows which of these applied
        unapplied = [text for text in run.result.unapplied if text not in descriptions]
        replay = await forks.evaluate_run(run._replace(result=replace(run.result, unapplied=unapplied)))
        if replay.utility is None:
            return replace(replay, place=probe.cut, probe=probe, is_over_budget=forks.runner.is_exhausted)
        fork_records = list_step_records(History(run.events))
        self._turns_by_cut[probe.cut] = {record.position: record.act.turn for record in fork_records}
        comparison = compare_steps(self._records, fork_records, probe.pinned)
        comparison = replace(comparison, is_void=self._is_misapplied(list(forced), fork_records))
        return replace(replay, place=probe.cut, probe=probe, comparison=comparison, gain=self._compute_gain(replay))

    def _compute_gain(self, replay: Replay) -> float | None:
        sign = -1 if self._forks.measure.scale.lower_is_better else 1
        return None if replay.utility is None else sign * (replay.utility - self._episode_utility)

    async def _evaluate_log(self, log: ExportedLog) -> Replay:
        result = replace(build_result(log.episode, Summary.from_events(log.history.events)), warnings=[], unapplied=[])
        return await self._forks.evaluate_run(EpisodeRun(result, log.history.events, log.paragraphs))

    async def _find_repairs(self) -> list[Repair]:
        """Return at most one repair for each step, from an episode that scored better if there is one."""
        forks, ranked = self._forks, list[tuple[bool, Repair]]()
        # A real side effect must not act on the data of another episode.
        finder = RepairFinder(forks.log, self._records, replaces_results=not forks.declared.allowed)
        for other in await load_related_logs(forks.runtime, forks.log, identify_code, prefers_same_task=True):
            if repairs := finder.list_repairs(other):
                gain = None if forks.measure.calls_per_run else self._compute_gain(await self._evaluate_log(other))
                ranked += [((gain or 0) > 0, repair) for repair in repairs]
        by_steps: dict[tuple[int, ...], Repair] = {}
        for _, repair in sorted(ranked, key=lambda item: not item[0]):
            by_steps.setdefault(repair.indexes, repair)
        valid_repairs = []
        for indexes in sorted(by_steps):
            with suppress(BadInput):  # such as a prompt that spans several messages
                self._plan_fork(indexes[0], [by_steps[indexes]])
                valid_repairs.append(by_steps[indexes])
        return valid_repairs

    def _can_pin(self, record: StepRecord, inputs: Sequence[int]) -> bool:
        """A forced result has only text. A response to an error has no meaning without that error."""
        is_text = record.call and record.call.body.status == "ok" and not (record.tool or record.requests_tools)
        is_concurrent = record.call and LATENCY in record.call.body.outcome.more  # its turn may differ in each fork
        return bool(is_text and not is_concurrent and not any(self._records[index].is_error for index in inputs))

    def _describe_result(self, index: int) -> Culprit:
        record = self._records[index]
        remedy = self._writer.describe_remedy(record.act, self._uses, self._sequence.list_interventions_from(index))
        kind: CulpritKind = "tool_result" if record.tool else "response"
        excerpt = truncate_text(record.text, _MAX_EXCERPT_CHARACTERS)
        return Culprit(record.act.role, record.act.turn, record.act.event, remedy, kind, record.tool, excerpt)

    def _plan_fork(self, cut: int, repairs: Sequence[Repair]) -> ForkPlan:
        point, acts = CutPoint(*self._sequence.get_cut_before(cut)), self._sequence.acts
        if cut < len(acts) and acts[cut].key:
            point = cut_before_event(self._history, acts[cut].events[0])
        prompts = [
            Prompt(record.act.role, repair.replacement, repair.current)
            for repair in repairs
            if not (record := self._records[repair.indexes[0]]).tool
        ]
        return self._forks.plan_fork([*self._uses, *prompts], point, self._sequence.list_interventions_from(cut))

    def _iterate_resamplings(self, probe: Probe, draw: int) -> Iterator[Intervened]:
        """Yield the overrides that sample the steps that `probe` does not share again, if it shares any."""
        shared = {index: self._records[index].position[:2] for index in probe.shared}
        first_turn, overrides = self._records[probe.cut].act.turn if shared else 0, dict[object, Intervened]()
        for index, record in enumerate(self._records if shared else ()):
            if index >= probe.cut and index not in shared and record.call:
                may_shift = self._forks.kind.runs_program and record.position[:2] not in shared.values()
                shift = _MAX_TURN_SHIFT if may_shift else 0
                for turn in range(max(record.act.turn - shift, first_turn), record.act.turn + shift + 1):
                    override = self._build_override(index, turn, None, draw)
                    overrides[turn, override.change] = override
        yield from overrides.values()

    def _build_override(self, index: int, turn: int, text: str | None, draw: int = 0) -> Intervened:
        call = self._records[index].call
        assert call
        change = Override(call.role, call.body.purpose, text, draw, self._history.occurrences.get(call.id))
        return Intervened(turn, f"{'resample' if text is None else 'force'} {call.id} in turn {turn}", change)

    def _predict_turn(self, index: int, cut: int) -> int:
        """Return the turn that the step had in the fork whose cut was nearest to `cut`."""
        record = self._records[index]
        turns = self._turns_by_cut.get(min(self._turns_by_cut, key=lambda other: abs(other - cut), default=cut), {})
        turn = record.act.turn if index == cut else turns.get(record.position, record.act.turn)
        return max(turn, self._records[cut].act.turn)

    def _is_misapplied(self, forced_indexes: Sequence[int], fork_records: Sequence[StepRecord]) -> bool:
        """Return True unless each forced result went to its own step, or that step did not occur in the fork."""

        def identify(record: StepRecord) -> object:
            return record.request if record.tool else record.position

        expected = {identify(self._records[index]) for index in forced_indexes}
        inherited = {identify(record) for record in self._records if record.is_forced}
        return any(
            identify(record) not in expected | inherited
            if record.is_forced
            else record.tool and identify(record) in expected
            for record in fork_records
        )


def _describe_source(result: Culprit, repair: Repair) -> Culprit:
    """Return the culprit for the prompt or the tool that produced `result`."""
    if result.tool:
        text = truncate_text(str(parse_json_or_text(repair.replacement)), _MAX_EXCERPT_CHARACTERS)
        remedy = (
            f"correct the tool {result.tool}, which returned {text!r} for these arguments in episode {repair.episode}"
        )
        return replace(result, remedy=remedy)
    excerpt, _ = Difference("", repair.current, repair.replacement).get_excerpts()
    remedy = f"restore the system prompt that {result.role} had in episode {repair.episode}"
    return replace(result, kind="prompt", excerpt=excerpt, remedy=remedy)
