"""`serve` and `study`."""

import asyncio
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from fabula.cli import options
from fabula.cli.process import run_async, tune_for_serving
from fabula.cli.terminal import print_json, print_line, print_note
from fabula.engine import defaults
lazy from fabula.lab.studies.export import study
lazy from fabula.web.server import serve


def serve_app(
    port: Annotated[int, Option(help="The port to listen on. 0 selects a free one.")] = defaults.WEB_PORT,
    host: Annotated[str, Option(help="The address to bind. Use a TLS proxy unless loopback.")] = defaults.WEB_HOST,
    allow_hosts: Annotated[list[str] | None, Option("--allow-host", metavar="NAME", help="Accept this Host.")] = None,
    model: options.Model = None,
    studies: Annotated[list[Path] | None, Option("--study", metavar="FILE", help="Host this blind study.")] = None,
    sweeps: Annotated[list[Path] | None, Option("--sweep", metavar="FILE", help="Serve this sweep's report.")] = None,
    allow: options.Allow = None,
    config: options.Config = None,
    json: options.Json = False,
) -> None:
    """Serve the web app for playing, debugging and blind studies. Ctrl-C stops it."""
    lists: dict[str, Any] = {"allow_hosts": allow_hosts or (), "studies": studies or (), "sweeps": sweeps or ()}

    async def serve_forever() -> None:
        async with serve(port, host=host, model=model, allow=allow or (), config=config, **lists) as server:
            tune_for_serving()
            print_json(server, indent=0) if json else print(server.link, flush=True)
            print_note("Open that link, and keep it secret: it gives access to every episode. Ctrl-C stops the server.")
            await asyncio.Event().wait()

    with suppress(KeyboardInterrupt):
        run_async(serve_forever(), graceful_shutdown=True)


def report_study(
    path: Annotated[Path, Argument(metavar="FILE", help="The study's YAML, JSON or TOML file.")],
    out: Annotated[Path | None, Option("--out", "-o", metavar="DIRECTORY", help="A new results directory.")] = None,
    json: options.Json = False,
) -> None:
    """Report the progress of a blind study. With --out, export its results for `rank`, `calibrate` or `life labels`."""
    result = run_async(study(path, out))
    if json:
        return print_json(result)
    progress = f"{result.consented} have consented and {result.finished} have finished"
    print(f"{result.name}: of {result.participants}, {progress}.")
    if result.withdrawn:
        print(f"Withdrawn: {result.withdrawn}.")
    if reasons := Counter(exclusion.reason for exclusion in result.excluded):
        print(f"Excluded: {', '.join(f'{count} {reason}' for reason, count in reasons.items())}.")
    return print_line(f"Wrote {', '.join(result.files)}." if result.files else "For the results, add --out DIRECTORY.")
