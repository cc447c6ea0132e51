"""Prints comparisons, effects and ablations as text."""

from fabula.bus.display import pluralize
from fabula.cli.terminal import format_line, format_message, print_line, print_note, print_table
from fabula.lab.experiments import wording
from fabula.lab.experiments.results import Ablation, AblationRow, Comparison, Effect, PairedExperiment, TaskEffect
from fabula.lab.experiments.wording import format_cost, format_estimate, format_value

_MAX_REGRESSIONS_SHOWN, _TASK_LENGTH = 10, 60


def print_comparison(comparison: Comparison) -> None:
    print_line(f"Baseline:  {comparison.baseline}")
    print_line(f"Candidate: {comparison.candidate}")
    _print_experiment(comparison, "task")


def print_effect(effect: Effect) -> None:
    scope = (
        f"from turn {effect.at} of {effect.episode}" if effect.task_count == 1 else f"in {effect.task_count:,} cases"
    )
    print_line(f"Effect on {effect.on} of {'; '.join(effect.interventions)}, {scope}: {format_estimate(effect)}")
    _print_experiment(effect, "case")


def _print_experiment(result: PairedExperiment, noun: str) -> None:
    print_line(result.answer)
    coverage = f" {len(result.tasks):,} of {pluralize(result.task_count, noun)} ran." * (result.task_count > 1)
    print(wording.describe_stop(result, result.stopped) + coverage)
    if result.samples:
        means = zip(result.arm_names, (result.control_mean, result.treated_mean), strict=True)
        print(f"Means: {', '.join(f'{arm.lower()} {format_value(mean)}' for arm, mean in means)}")
    if result.regressions and result.task_count > 1:
        print(f"\n{pluralize(len(result.regressions), noun)} got worse, which can be chance for any one of them:")
        headings = [noun.upper(), *(arm.upper() for arm in result.arm_names), "PAIRS", "FAILED", "TO SEE WHY"]
        print_table(headings, list(map(_format_regression, result.regressions[:_MAX_REGRESSIONS_SHOWN])))
        print("--json and --html list them all.\n" * (len(result.regressions) > _MAX_REGRESSIONS_SHOWN))
    print(f"Used: {wording.describe_usage(result.model_calls, result.calls_reused, result.cost_usd)}")
    _print_footer(result)


def print_ablation(table: Ablation) -> None:
    unit = "repeats" if any(row.scenarios == 1 and row.low is not None for row in table.rows) else "scenarios"
    mean = "no value" if table.full_cast_mean is None else format_value(table.full_cast_mean)
    print_line(f"Change in {table.on} from the full cast's {mean}, with simultaneous 95% intervals over {unit}:")
    headings = ["VARIANT", "EFFECT", "PAIRS", "FAILED", "CALLS/EPISODE", "COST/EPISODE", "CALLS USED", "COST"]
    print_table(headings, [_format_ablation_row(row) for row in table.rows])
    print_line(table.answer)
    print(f"Used: {table.model_calls:,} model calls in all.")
    _print_footer(table)
    for row in table.rows:
        if row.episodes:
            print_note(f"To see what {row.variant} changed in one run: fabula diff {row.episodes[0]}")


def _print_footer(result: PairedExperiment | Ablation) -> None:
    for caveat in result.describe_caveats():
        print(format_message(caveat))
    print_note(f"To list the runs: fabula ls --experiment {result.experiment}")


def _format_regression(task: TaskEffect) -> list[str]:
    means, counts = map(format_value, (task.baseline_mean, task.candidate_mean)), (task.samples, task.failed_samples)
    command = f"fabula diff {task.baseline_episode} {task.candidate_episode}"
    return [format_line(task.task, _TASK_LENGTH), *means, *map(str, counts), command]


def _format_ablation_row(row: AblationRow) -> list[str]:
    calls = "-" if row.calls_per_episode is None else f"{row.calls_per_episode:+.1f}"
    cost = "unknown" if row.cost_usd_per_episode is None else f"{row.cost_usd_per_episode:+.4f}"
    counts = map(str, (row.samples, row.failed_samples))
    return [row.variant, format_estimate(row), *counts, calls, cost, str(row.model_calls), format_cost(row.cost_usd)]
