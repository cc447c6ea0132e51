"""Applies a measure to the runs of an experiment."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from fabula.agents.measure_calls import call_measure
from fabula.agents.measures import Measure, Measurement, Trial
from fabula.agents.program.messages import PROGRAM, ProgramExited
from fabula.bus.errors import BadInput
from fabula.bus.log.events import EPILOGUE, Event, Fallback
from fabula.bus.log.history import History
from fabula.bus.log.summary import Summary, Usage
from fabula.bus.runtime.budget import Budget
from fabula.bus.storage.export_file import ExportedLog
from fabula.engine.config import Config
from fabula.engine.judging import JudgeRunner
from fabula.engine.results import Result
from fabula.engine.runtime import Runtime
from fabula.replay.effect import Arm


class EpisodeRun(NamedTuple):
    """`paragraphs` has the texts of the tool calls in `events`."""

    result: Result
    events: Sequence[Event[Any]]
    paragraphs: Mapping[str, str] = frozendict()


class Evaluator:
    """`budgets` limit a judge's calls, in addition to those in `config`."""

    def __init__(self, runtime: Runtime, config: Config, budgets: Sequence[Budget]) -> None:
        self._judge_runner = JudgeRunner(runtime, config, budgets)

    async def check_measure(self, measure: Measure, log: ExportedLog | None) -> None:
        """Raise BadInput if `measure` cannot work. A function is tried on `log`, but a judge makes no call."""
        if measure.model:
            await self._judge_runner.check_judge(measure, log)
        elif log and Summary.from_events(log.history.events).has_outcome:
            measurement, _ = await self._measure_log(measure, log)
            if measurement.is_error:
                raise BadInput(
                    f"`on=`: on the parent, {measurement.failure}; correct it for episode {log.episode}, "
                    "or have it return None"
                )

    async def evaluate(self, run: EpisodeRun, measure: Measure) -> tuple[Arm, Usage]:
        """Return the value of `measure` or the reason why there is none, and the usage of a judge."""
        result, history = run.result, History(run.events)
        value, failure, usage = None, f"{result.status} ({result.reason})" if result.reason else result.status, Usage()
        is_error = False
        exited = history.messages[-1].body if result.status == "failed" else None
        if result.warnings:  # its tools' state may not be that of a direct run
            failure = result.warnings[0]
        elif missed := _find_missed_intervention(result, history):
            failure = f"not applied, since the call had another turn: {missed}"
        elif result.status == "completed" or (isinstance(exited, ProgramExited) and not exited.provider_error):
            log = ExportedLog(result.episode, history, dict(run.paragraphs))
            (value, failure, is_error), usage = await self._measure_log(measure, log)
        own_events = (event for event in run.events[history.fork_index :] if event.role != EPILOGUE)
        fallbacks = tuple((event.role, event.body.error) for event in own_events if isinstance(event.body, Fallback))
        has_no_calls = result.exit_code is not None and not history.last_turn
        program_error = result.reason if result.exit_code and value is not None else ""
        return Arm(result.episode, value, failure, fallbacks, program_error, is_error, has_no_calls), usage

    async def _measure_log(self, measure: Measure, log: ExportedLog) -> tuple[Measurement, Usage]:
        if measure.model:
            return await self._judge_runner.judge_episode(measure, log)
        return await call_measure(measure, Trial.from_history(log.history, log.paragraphs)), Usage()


def _find_missed_intervention(result: Result, history: History) -> str | None:
    """A program's turns are its calls, so a call that was not in its turn may have been made in another."""
    is_finished_program = history.start.cast == PROGRAM and result.exit_code is not None
    return next((text for text in result.unapplied if is_finished_program and text in result.interventions), None)
