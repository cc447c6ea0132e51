"""`sweep` and `report`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from fabula.cli import files, options
from fabula.cli.forecast import confirm_forecast, print_resume_hint_on_interrupt
from fabula.cli.numbers import STAND_IN_CAVEAT, format_counts, format_number
from fabula.cli.process import EXIT_FAILURE, run_async
from fabula.cli.progress import progress_bar
from fabula.cli.scores import print_calibration
from fabula.cli.terminal import print_json, print_line, print_note, print_table
from fabula.engine import defaults
from fabula.engine.files import check_output_paths
lazy from fabula.lab.experiments.sweep import sweep
lazy from fabula.lab.experiments.sweep_report import ModelStatistics, SweepReport
lazy from fabula.lab.experiments.sweep_report_files import format_scores_csv, render_report_page
lazy from fabula.lab.experiments.sweep_results import report
lazy from fabula.lab.experiments.wording import format_estimate

SweepFile = Annotated[Path, Argument(metavar="FILE", help="A YAML, JSON or TOML file that lists models and judges.")]
_SAME_SERVERS_HELP = "Confirm that the episodes stored by Fabula 0.1 used the currently configured base URLs."
_MAX_CAUSES_SHOWN = 10


def run_sweep(
    path: SweepFile,
    at_once: Annotated[int, Option(help="The number of stories to run concurrently.")] = defaults.SWEEP_CONCURRENCY,
    max_calls: options.MaxCalls = None,
    dry_run: options.DryRun = False,
    same_servers: Annotated[bool, Option("--same-servers", help=_SAME_SERVERS_HELP)] = False,
    yes: options.Yes = False,
    config: options.Config = None,
    json: options.Json = False,
) -> None:
    """Run and judge a story for each model and persona. A rerun continues with the unfinished ones."""
    with print_resume_hint_on_interrupt(), progress_bar("Stories and verdicts") as on_progress:
        job = sweep(
            path,
            at_once=at_once,
            max_calls=max_calls,
            dry_run=dry_run,
            same_servers=same_servers,
            config=config,
            on_forecast=lambda forecast: confirm_forecast(forecast, ask=not (yes or dry_run)),
            on_progress=on_progress,
        )
        result = run_async(job)
    if json:
        print_json(result)
    else:
        stories = f"{result.episodes_done} of {result.episodes} stories"
        print(f"Done: {stories}, {result.verdicts_done} of {result.verdicts} verdicts.")
        print(f"Used: {result.model_calls:,} model calls.")
    if not dry_run:
        for cause, count in list(result.unfinished.items())[:_MAX_CAUSES_SHOWN]:
            print_note(f"Unfinished: {count} × {cause}", 300)
        command = f"fabula report {path}" + (f" --config {config}" if config else "")
        print_note(f"{'Run it again to continue. ' if result.unfinished else ''}For the results: {command}")
    raise Exit(EXIT_FAILURE if result.unfinished and not dry_run else 0)


def report_sweep(
    path: SweepFile,
    html: options.Html = None,
    csv: Annotated[Path | None, Option(metavar="FILE", help="Also write the scores as a CSV for `calibrate`.")] = None,
    force: options.Force = False,
    config: options.Config = None,
    json: options.Json = False,
) -> None:
    """Report the results of a sweep, even an unfinished one."""
    check_output_paths(html, csv, force=force)
    result = run_async(report(path, config=config))
    files.save_file(html, lambda: render_report_page(result).encode())
    files.save_file(csv, lambda: format_scores_csv(result).encode("utf-8-sig"))
    (print_json if json else _print_report)(result)


def _print_report(result: SweepReport) -> None:
    print_calibration(result.calibration)
    print()
    headings = ["MODEL", "STORYQ", "UX", "WORST CASE", "CALLS", "COST", "WAIT (S)", "FALLBACKS", "RESPECTED", "LABELS"]
    rows = []
    for statistics, calibrated in zip(result.models, result.calibration.models, strict=True):
        scores = (format_number(calibrated.dimensions[name].score) for name in ("story_q", "ux"))
        rows.append([statistics.model, *scores, *_format_statistics(statistics)])
    print_table(headings, rows)
    for judge, count in result.missing_verdicts.items():
        print_line(f"Verdicts missing from {judge}: {count}")
    for row in result.scaffold:
        print_line(f"Change in StoryQ with {row.variant}: {format_estimate(row)}, {row.failed_samples} pairs failed")
    if result.stand_in:
        print(STAND_IN_CAVEAT)


def _format_statistics(model: ModelStatistics) -> list[str]:
    return [
        f"{format_number(model.worst_score)} {model.worst_persona or ''} {model.worst_episode or ''}",
        *map(format_number, (model.calls_per_episode, model.cost_usd_per_episode, model.median_reply_s)),
        str(model.fallbacks),
        f"{model.respected} of {model.moments}" if model.moments else "-",
        format_counts(model.labels),
    ]
