"""The `fabula` command."""

import logging
import os
import sys
from collections.abc import Callable, Iterable
from pathlib import Path

import typer

from fabula.bus.errors import BadInput, FabulaError
from fabula.cli import (
    ablation,
    backups,
    comparison,
    credit,
    episodes,
    fleet,
    inspection,
    interventions,
    life,
    life_credit,
    listing,
    log_reading,
    reasking,
    recording,
    scores,
    storage,
    sweeps,
    tagging,
    training,
    web,
)
from fabula.cli.flag_names import register_flags, translate_log_record
from fabula.cli.process import EXIT_BAD_INPUT, EXIT_FAILURE, EXIT_INTERRUPTED, tune_for_command
from fabula.cli.program_arguments import Subcommand
from fabula.cli.terminal import MAX_MESSAGE_LENGTH, format_line, format_message

_COMMANDS: dict[str, Callable[..., None]] = {
    "record": recording.record_program,
    "run": episodes.run_episode,
    "play": episodes.play_story,
    "resume": episodes.resume_episode,
    "ls": listing.list_episodes,
    "tag": tagging.tag_episode,
    "show": log_reading.show_episode,
    "tail": log_reading.tail_events,
    "replay": inspection.replay_episode,
    "fork": interventions.fork_episode,
    "intervene": interventions.send_interventions,
    "compare": comparison.compare_versions,
    "effect": interventions.estimate_effect,
    "diff": interventions.diff_episodes,
    "ablate": ablation.run_ablation,
    "feedback": credit.add_feedback,
    "attribute": credit.attribute_outcome,
    "sweep": sweeps.run_sweep,
    "report": sweeps.report_sweep,
    "calibrate": scores.calibrate_judges,
    "rank": scores.rank_models,
    "export": storage.export_episode,
    "import": storage.import_episodes,
    "reask": reasking.reask_call,
    "delete": storage.delete_episode,
    "archive": storage.archive_episodes,
    "backup": backups.create_backup,
    "restore": backups.restore_backup,
    "check": backups.check_integrity,
    "worker": fleet.run_worker,
    "fleet": fleet.run_fleet,
    "pause": fleet.pause_episode,
    "serve": web.serve_app,
    "study": web.report_study,
    "life compile": life.compile_issue,
    "life play": life.play_episode,
    "life bench": life.run_benchmark,
    "life labels": life.analyze_labels,
    "life train": training.train_policies,
    "life export": training.export_pairs,
    "life repair": life_credit.repair_habits,
    "life failures": life_credit.export_failures,
    "life reviews": life_credit.compare_reviews,
    "life credit": life_credit.benchmark_critic,
}


def build_app(names: Iterable[str] = _COMMANDS) -> typer.Typer:
    app = typer.Typer(
        help="Run long LLM episodes as actors on Redis, then resume, replay and fork them from their logs.",
        add_completion=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    life_app = typer.Typer(help="Benchmark and train agents on life issues (planning tasks).", rich_markup_mode=None)
    app.add_typer(life_app, name="life")
    for name in names:
        group = life_app if name.startswith("life ") else app
        group.command(name.removeprefix("life "), cls=Subcommand)(_COMMANDS[name])
    return app


def main() -> None:
    tune_for_command()
    sys.path.append(str(Path.cwd()))  # for `module:object`; last, so that it cannot shadow a package
    logger = logging.getLogger("fabula")
    logger.addFilter(translate_log_record)
    if (level := os.environ.get("FABULA_LOG", "").upper()) in ("INFO", "DEBUG"):
        logger.setLevel(level)
        logger.addHandler(logging.StreamHandler())
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(errors="replace")  # type: ignore[union-attr]
    arguments = sys.argv[1:] or ["--help"]
    names = arguments[:1] if arguments[0] in _COMMANDS else _COMMANDS  # building every command delays the start
    # Calling the Typer object would install its traceback hook, which can print locals: keys or a user's input.
    command = typer.main.get_command(build_app(names))
    register_flags(lambda: typer.main.get_command(build_app()), arguments)
    try:
        sys.exit(command(arguments, prog_name="fabula", standalone_mode=False))
    except typer.Abort:
        sys.exit(EXIT_INTERRUPTED)
    except typer.TyperException as error:
        print(f"fabula: {format_line(error.format_message())} (see --help)", file=sys.stderr)
        sys.exit(EXIT_BAD_INPUT)
    except FabulaError as error:
        print(f"fabula: {format_message(str(error), MAX_MESSAGE_LENGTH)}", file=sys.stderr)
        sys.exit(EXIT_BAD_INPUT if isinstance(error, BadInput) else EXIT_FAILURE)
    except OSError as error:
        print(f"fabula: {format_line(str(error))}", file=sys.stderr)
        os._exit(EXIT_FAILURE)  # a normal exit would flush a full stdout again, and print a traceback
