"""The results of `compare`, `effect` and `ablate`."""

from collections import Counter
from collections.abc import Iterator
from typing import ClassVar, Literal

from msgspec import Struct, field

from fabula.bus.display import ShortRepr, pluralize
from fabula.bus.errors import BadInput
from fabula.engine.dataframes import DataFrame, build_dataframe
from fabula.engine.forecast import Forecast
from fabula.lab.experiments import wording
from fabula.lab.experiments.plots import MeasureRange, render_effects
from fabula.lab.statistics.ablation_table import AblationRow as AblationRow
from fabula.lab.statistics.estimates import EffectEstimate
from fabula.replay.effect import Pair

StopReason = Literal["clear", "pairs", "budget", "failures"]


class TaskEffect(ShortRepr, Struct, frozen=True, kw_only=True):
    """The pairs of one task or episode, whose text or id is `task`.

    The two episodes are those of its pair in which the candidate did worst, and `fabula.diff` compares them. The means
    and `effect` cover the `samples` pairs in which both runs have a value.
    """

    task: str
    effect: float | None
    baseline_mean: float | None
    candidate_mean: float | None
    samples: int
    failed_samples: int
    baseline_episode: str
    candidate_episode: str


class Estimate(EffectEstimate, frozen=True, kw_only=True):
    """The effect over all tasks.

    `tasks` has every task that ran. `regressions` has those whose mean got worse, worst first, and then those in which
    the treated arm failed or crashed more often. `program_errors` counts the scored runs in which a program crashed.
    """

    repr_fields: ClassVar[tuple[str, ...]] = (*EffectEstimate.repr_fields, "stopped", "regressions")

    control_mean: float | None
    treated_mean: float | None
    program_errors: dict[str, int] = field(default_factory=dict)
    stopped: StopReason
    pairs: list[Pair]
    tasks: list[TaskEffect]
    regressions: list[TaskEffect]


class PairedExperiment(Estimate, frozen=True, kw_only=True):
    """`experiment` is the tag of its runs. If `stand_in`, the `offline` model took part, so it describes no real model.

    `task_count` is the number of tasks or episodes that were given, of which an early stop leaves some out.
    `measure_range` has the lowest and highest value of the measure `on`, if both are known.
    """

    repr_fields: ClassVar[tuple[str, ...]] = (
        "on",
        *Estimate.repr_fields,
        "model_calls",
        "cost_usd",
        "stand_in",
        "user_stand_in",
    )
    arm_names: ClassVar[tuple[str, str]] = ("Control", "Intervention")

    experiment: str
    on: str
    task_count: int
    forecast: Forecast
    model_calls: int
    calls_reused: int
    cost_usd: float | None
    stand_in: bool
    user_stand_in: bool = False  # a model spoke for the person after the cut, in both arms
    measure_range: MeasureRange = None
    lower_is_better: bool = False

    @property
    def answer(self) -> str:
        """One sentence on whether the treated arm is better, and on the size of effect that could be detected."""
        control, treated = (name.lower() for name in self.arm_names)
        arms = f"The {treated}", f"the {control}"
        answer = wording.describe_answer(self, *arms, self.on, lower_is_better=self.lower_is_better)
        if count := self.count_unpenalized_crashes():
            answer += (
                f" But only the {treated} crashed in {pluralize(count, 'pair')}, and the measure does not count that."
            )
        if self.failed_samples and self.samples:
            answer += f" {self.failed_samples:,} of {len(self.pairs):,} pairs had a run with no value."
        return answer

    def count_unpenalized_crashes(self) -> int:
        """Return how many more runs crashed without scoring worse for it in the treated arm than in the control."""
        sign, count = -1 if self.lower_is_better else 1, 0
        for pair in self.pairs:
            control, treated = pair.utilities
            if control is not None and treated is not None:
                crash_difference = bool(pair.treated.program_error) - bool(pair.control.program_error)
                count += crash_difference if crash_difference * sign * (treated - control) >= 0 else 0
        return max(count, 0)

    def describe_caveats(self) -> Iterator[str]:
        yield from [wording.STAND_IN_CAVEAT] * self.stand_in + [wording.USER_STAND_IN_CAVEAT] * self.user_stand_in
        yield from wording.describe_failures(self)
        if self.failure_bounds and not self.measure_range:
            yield wording.OBSERVED_RANGE_CAVEAT
        arms_by_name = zip(
            self.arm_names, zip(*((pair.control, pair.treated) for pair in self.pairs), strict=True), strict=False
        )
        for name, arms in arms_by_name:
            if all(arm.has_no_calls for arm in arms):
                yield wording.NO_CALLS_CAVEAT.format(name.lower())
        if self.program_errors:
            yield f"The measure also scored runs that crashed: {wording.format_reasons(self.program_errors)}."

    def to_dataframe(self, by: Literal["task", "pair"] = "task") -> DataFrame:
        """Return a pandas DataFrame with a row for each of `tasks`, or for each of `pairs`."""
        if by == "task":
            return build_dataframe(self.tasks, TaskEffect.__struct_fields__)
        if by != "pair":
            raise BadInput(f"`by=`: expected 'task' or 'pair', not {by!r}")
        return build_dataframe(self.pairs, Pair.__struct_fields__, expanded=("control", "treated"))

    def _repr_html_(self) -> str:
        estimates, notes = {self.on: self}, self.describe_caveats()
        return render_effects(self.answer, estimates, notes, self.measure_range, lower_is_better=self.lower_is_better)


class Effect(PairedExperiment, frozen=True, kw_only=True):
    """The result of `effect`. With several episodes, `episode`, `at` and `interventions` are those of the first."""

    episode: str
    at: int
    interventions: list[str]
    skipped: dict[str, str] = field(default_factory=dict)  # why the interventions do not apply, by episode

    def describe_caveats(self) -> Iterator[str]:
        yield from PairedExperiment.describe_caveats(self)
        if self.skipped:
            reasons = wording.format_reasons(Counter(self.skipped.values()))
            yield f"Episodes to which the interventions do not apply were left out: {reasons}."


class Comparison(PairedExperiment, frozen=True, kw_only=True):
    """The result of `compare`, in which the control is the `baseline`, and the treated arm is the `candidate`."""

    arm_names = ("Baseline", "Candidate")

    baseline: str
    candidate: str


class Ablation(ShortRepr, Struct, frozen=True, kw_only=True):
    """The result of `ablate`. `experiment`, `stand_in` and `measure_range` are as in `PairedExperiment`."""

    repr_fields = ("on", "full_cast_mean", "effects", "model_calls", "stand_in")

    experiment: str
    on: str
    full_cast_mean: float | None
    rows: list[AblationRow]
    episodes: list[str]
    forecast: Forecast
    model_calls: int
    stand_in: bool
    stopped: StopReason = "pairs"
    full_cast_failures: dict[str, int] = {}  # by reason
    measure_range: MeasureRange = None
    lower_is_better: bool = False

    @property
    def effects(self) -> dict[str, float | None]:
        return {row.variant: row.effect for row in self.rows}

    @property
    def answer(self) -> str:
        """One sentence on which variants are better or worse than the full cast."""
        rows = {row.variant: row for row in self.rows}
        return wording.describe_ablation_answer(rows, self.on, lower_is_better=self.lower_is_better)

    def describe_caveats(self) -> Iterator[str]:
        yield from [wording.STAND_IN_CAVEAT] * self.stand_in
        if self.stopped != "pairs":
            yield f"It stopped early, because {wording.STOP_REASONS[self.stopped]}."
        if self.full_cast_failures:
            yield f"Runs of the full cast failed: {wording.format_reasons(self.full_cast_failures)}."
        yield from (f"{row.variant}: {note}" for row in self.rows for note in wording.describe_failures(row))
        if any(row.failure_bounds for row in self.rows) and not self.measure_range:
            yield wording.OBSERVED_RANGE_CAVEAT

    def to_dataframe(self) -> DataFrame:
        """Return a pandas DataFrame with a row for each variant."""
        return build_dataframe(self.rows, list(dict.fromkeys(("variant", *AblationRow.__struct_fields__))))

    def _repr_html_(self) -> str:
        estimates, notes = {row.variant: row for row in self.rows}, self.describe_caveats()
        return render_effects(self.answer, estimates, notes, self.measure_range, lower_is_better=self.lower_is_better)
