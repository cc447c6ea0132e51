"""Decides whether a comparison shows that its candidate is worse than its baseline by less than a margin."""

import math
from collections.abc import Iterator
from statistics import stdev

from fabula.bus.display import pluralize, truncate_text
from fabula.engine.diff_result import Diff
from fabula.lab.experiments.results import Comparison
from fabula.lab.experiments.wording import STOP_REASONS, format_estimate, format_value

_RERUN_SLACK = 2  # in standard errors: with less, another sample has a notable chance of missing the margin
_MAX_LISTED_TASKS, _MAX_TASK_LENGTH = 10, 100
_MAX_TABLE_ROWS, _MAX_CELL_LINES, _MAX_LINE_LENGTH = 8, 6, 200


def get_loss_bounds(result: Comparison) -> tuple[float, float]:
    """Return the interval of how much worse the candidate is. A gain is a negative loss."""
    low, high = -math.inf if result.low is None else result.low, math.inf if result.high is None else result.high
    return (low, high) if result.lower_is_better else (-high, -low)


def find_failure(result: Comparison, margin: float) -> str | None:
    """Return None if the whole interval is within `margin`, and otherwise the reason why the assertion fails."""
    min_loss, max_loss = get_loss_bounds(result)
    if min_loss > margin:
        return f"The candidate is worse than the baseline by more than the margin of {margin:g}."
    if result.stopped != "pairs":
        return f"There is too little evidence: the comparison stopped because {STOP_REASONS[result.stopped]}."
    if _is_vacuous(result):
        return "There is no evidence: in both versions, every run has the worst value or a program error."
    if count := result.count_unpenalized_crashes():
        return f"The candidate crashes in {pluralize(count, 'more run')} than the baseline, whatever the measure says."
    values = {value for pair in result.pairs for value in pair.utilities}
    if any(pair.treated.utility is None for pair in result.pairs) and not (
        result.measure_range or values <= {0, 1, None}
    ):
        return "Runs of the candidate failed, and could have had any value. Declare the range with @fabula.measure."
    if max_loss <= margin:
        return None
    finding = "The candidate is worse, perhaps" if min_loss > 0 else "There is too little evidence: it may be worse"
    bound = f"up to {format_value(max_loss)}" if math.isfinite(max_loss) else "any amount"
    hint = "Correct the failed runs, or add" if result.failed_samples else "To narrow the interval, add"
    return f"{finding} by {bound}, and the margin is {margin:g}. {hint} tasks."


def _is_vacuous(result: Comparison) -> bool:
    """Equally broken versions, such as two without an API key, have no difference. Without a range, 0 is the worst."""
    arms = [arm for pair in result.pairs for arm in (pair.control, pair.treated)]
    minimum, maximum = result.measure_range or (0, math.inf)
    has_only_worst_values = {arm.utility for arm in arms} == {maximum if result.lower_is_better else minimum}
    return has_only_worst_values or 0 < len(arms) == sum(result.program_errors.values())


def is_near_margin(result: Comparison, margin: float) -> bool:
    """Return True if sampling noise alone could make a rerun fail."""
    differences = [task.effect for task in result.tasks if task.effect is not None]
    if len(result.tasks) == 1:
        values = ((pair.control.utility, pair.treated.utility) for pair in result.pairs)
        differences = [treated - control for control, treated in values if control is not None and treated is not None]
    standard_error = stdev(differences) / math.sqrt(len(differences)) if len(differences) > 1 else 0
    return margin - get_loss_bounds(result)[1] < _RERUN_SLACK * standard_error


def describe_comparison(result: Comparison, worst_diff: Diff | None) -> Iterator[str]:
    """Yield lines with the interval, the failed runs, the regressions, and the diff of the worst."""
    yield (
        f"{result.on}{' (lower is better)' * result.lower_is_better}, candidate minus baseline, with its 95% interval: "
        f"{format_estimate(result)}, from {pluralize(result.samples, 'pair')} of {pluralize(len(result.tasks), 'task')}"
    )
    yield from result.describe_caveats()
    if result.regressions:
        yield f"\n{pluralize(len(result.regressions), 'task')} regressed (baseline → candidate):"
    for task in result.regressions[:_MAX_LISTED_TASKS]:
        change = (
            "failed"
            if task.effect is None
            else " → ".join(map(format_value, (task.baseline_mean, task.candidate_mean)))
        )
        yield f"  {change}  {truncate_text(' '.join(task.task.split()), _MAX_TASK_LENGTH)}"
    if (omitted_count := len(result.regressions) - _MAX_LISTED_TASKS) > 0:
        yield f"  … and {omitted_count:,} more"
    if worst_diff:
        yield from _describe_diff(worst_diff)


def _describe_diff(diff: Diff) -> Iterator[str]:
    yield f"\nIn the first of them, A (-) is the baseline and B (+) the candidate. {diff.describe_divergence()}"
    if request := diff.first_request:
        yield from (request.describe(), request.diff)
    for heading, rows in diff.list_tables():
        for label, *cells in [row for row in rows if row[1] != row[2]][:_MAX_TABLE_ROWS]:
            yield f"{heading} {label}:"
            for sign, cell in zip("-+", cells, strict=True):
                lines = cell.splitlines()
                lines[_MAX_CELL_LINES:] = ["…"] * (len(lines) > _MAX_CELL_LINES)
                yield from (f"  {sign} {truncate_text(line, _MAX_LINE_LENGTH)}" for line in lines)
