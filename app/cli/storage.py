"""`export`, `import`, `delete` and `archive`."""

import io
import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option, confirm

from fabula.bus.errors import BadInput
from fabula.cli import options
from fabula.cli.listing import print_results
from fabula.cli.process import EXIT_FAILURE, run_async
from fabula.cli.tagging import Tags, parse_tags
from fabula.cli.terminal import format_line, print_json, print_line, print_note, write_json
lazy from fabula.api.storage import archive, delete, find_deletion_target
lazy from fabula.engine.transfer import export_log, import_log


def export_episode(
    episode: options.Episode,
    out: Annotated[Path | None, Option("--out", "-o", metavar="FILE", help="The output file. Default: stdout.")] = None,
    force: options.Force = False,
    json: Annotated[bool, Option("--json", hidden=True)] = False,
) -> None:
    """Export an episode's log as JSON Lines."""
    buffer = io.BytesIO()
    run_async(export_log(episode, out or buffer, force=force))
    write_json(buffer.getvalue())


def import_episodes(
    path: Annotated[Path, Argument(metavar="FILE", help="A Fabula export, or another tool's trace or chat.")],
    tags: Tags = None,
    json: options.Json = False,
) -> None:
    """Import episodes from a file."""
    (print_json if json else print_results)(run_async(import_log(path, tags=parse_tags(tags))))


def delete_episode(
    episode: options.Episode,
    yes: options.Yes = False,
    with_forks: Annotated[bool, Option("--with-forks", help="Also delete its forks.")] = False,
    json: options.Json = False,
) -> None:
    """Permanently delete an episode and its text."""
    episode_id, title = run_async(find_deletion_target(episode))
    if not yes:
        if not sys.stdin.isatty():
            raise BadInput(f"deleting {episode_id} cannot be undone; add --yes to do it")
        if not confirm(f"Delete {episode_id} ({format_line(title or 'untitled')})?", err=True):
            raise Exit(EXIT_FAILURE)
    result = run_async(delete(episode_id, with_forks=with_forks))
    forks = f" and its {len(result.forks)} forks" if result.forks else ""
    print_json(result) if json else print(f"Deleted {result.episode}{forks}.")
    if result.may_remain:
        print_note(f"Its text may remain {result.may_remain}.")


def archive_episodes(
    episode: Annotated[str | None, Argument(metavar="EP", help="Default: all finished episodes.")] = None,
    older_than: Annotated[float, Option(metavar="HOURS", min=0, help="Skip episodes modified more recently.")] = 0,
    json: options.Json = False,
) -> None:
    """Move finished episodes from Redis to compressed files. They can still be read and forked."""
    result = run_async(archive(episode, older_than_s=older_than * 3_600))
    print_json(result) if json else print_line(f"Episodes moved to {result.folder}: {result.episodes:,}.")
    if result.left and not json:
        print_note(f"Left in Redis, because their fork trees are unfinished or recent: {result.left:,}.")
    for tree, cause in result.blocked.items():
        print_note(f"Could not archive {tree}: {cause}.")
    raise Exit(EXIT_FAILURE if result.blocked else 0)
