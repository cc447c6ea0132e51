"""`backup`, `restore` and `check`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from fabula.cli import options
from fabula.cli.process import EXIT_FAILURE, run_async
from fabula.cli.terminal import MAX_MESSAGE_LENGTH, format_message, print_json, print_line, print_note
lazy from fabula.api.backups import backup, restore
lazy from fabula.api.storage import check

_MAX_MISSING_SHOWN = 20


def create_backup(
    out: Annotated[Path, Argument(metavar="FILE", help="The zip file to write.")],
    force: options.Force = False,
    json: options.Json = False,
) -> None:
    """Back up all episodes and studies to one file. Episodes may keep running."""
    result = run_async(backup(out, force=force))
    summary = (
        f"Episodes backed up to {result.file}: {result.episodes:,}. Keys of studies and the web app: {result.keys:,}."
    )
    print_json(result) if json else print_line(summary)
    _fail_if_missing(result.missing, "Not backed up")


def restore_backup(
    path: Annotated[Path, Argument(metavar="FILE", help="A backup, or a zip file from an archive directory.")],
    force: Annotated[bool, Option("--force", help="Restore even if a newer archive file is unavailable.")] = False,
    json: options.Json = False,
) -> None:
    """Restore missing data from a backup. It never truncates a log or restores a deleted episode."""
    result = run_async(restore(path, force=force))
    if json:
        print_json(result)
    else:
        print(
            f"Episodes restored: {len(result.restored):,}. Already stored: {result.unchanged:,}. "
            f"Left out, because they were deleted: {len(result.deleted):,}."
        )
        if result.texts:
            print(f"Prompt texts restored: {result.texts:,}.")
        for key in result.kept_studies:
            print_note(f"{key} is already stored, and was not changed.")
    _fail_if_missing(result.missing, "Not restored")


def check_integrity(
    repair: Annotated[bool, Option(help="Repair problems where possible, or only report them.")] = True,
    forget: Annotated[str | None, Option(metavar="ID", help="Unregister a destroyed archive directory.")] = None,
    json: options.Json = False,
) -> None:
    """Verify and repair the stored data. This covers logs, prompt texts, indexes and the archive."""
    report = run_async(check(repair=repair, forget=forget))
    if json:
        print_json(report)
    else:
        for problem in report.problems:
            state = "Repaired" if problem.repaired else "Not repaired"
            print(format_message(f"{state}: {problem.subject}: {problem.detail}.", MAX_MESSAGE_LENGTH))
        remaining_count = sum(not problem.repaired for problem in report.problems)
        print(f"Episodes checked: {report.episodes:,}. Problems that remain: {remaining_count:,}.")
        if report.elsewhere:
            print_note(f"Not checked, because they are archived in another directory: {report.elsewhere:,}.")
    raise Exit(0 if report.ok else EXIT_FAILURE)


def _fail_if_missing(missing: Mapping[str, str], heading: str) -> None:
    for episode, cause in list(missing.items())[:_MAX_MISSING_SHOWN]:
        print_note(f"{heading}: {episode}: {cause}.", MAX_MESSAGE_LENGTH)
    if len(missing) > _MAX_MISSING_SHOWN:
        print_note(f"{heading}: {len(missing) - _MAX_MISSING_SHOWN:,} more, which --json lists.")
    if missing:
        raise Exit(EXIT_FAILURE)
