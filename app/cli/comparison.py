"""`compare`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option

from fabula.bus.errors import BadInput
from fabula.cli import options
from fabula.cli.forecast import confirm_forecast, print_resume_hint_on_interrupt
from fabula.cli.intervention_flags import add_intervention_flags
from fabula.cli.process import EXIT_FAILURE, run_async
from fabula.cli.program_arguments import parse_program
from fabula.cli.progress import print_run_progress
from fabula.cli.selection import select_sources, select_tasks
from fabula.cli.terminal import print_json
from fabula.cli.tool_prompt import run_with_tool_kinds
from fabula.engine import defaults
lazy from fabula.cli.experiment_views import print_comparison
lazy from fabula.engine.intervention_parser import parse_interventions
lazy from fabula.lab.experiments.comparison import compare
lazy from fabula.lab.experiments.results import Comparison
lazy from fabula.lab.experiments.versions import DEFAULT_VERSION, Version, is_file_name, parse_version

_BASELINE_HELP = (
    'A command in quotes, such as "python bot.py {task}"; module:object for a function, team or cast; a model; a file '
    "of interventions; or default, for the built-in story."
)
_CANDIDATE_HELP = "The same. Intervention flags apply to it. Default: the baseline."
_REPEATS_HELP = "The number of pairs per task. Default: enough for 24 pairs."
_KIND_HELP = "program, team, cast or story, if it is inferred wrongly."
_STOP_HELP = "Stop once the confidence interval excludes zero. This may leave out tasks that got worse."


@add_intervention_flags
def compare_versions(
    baseline: Annotated[str, Argument(metavar="BASELINE", help=_BASELINE_HELP)],
    do: list[Any],
    candidate: Annotated[str | None, Argument(metavar="[CANDIDATE]", help=_CANDIDATE_HELP)] = None,
    task: options.Task = None,
    tasks: options.Tasks = None,
    episodes: Annotated[list[str] | None, Option("--episode", metavar="EP", help="Take its task. Repeatable.")] = None,
    where: options.Where = None,
    on: options.On = None,
    repeats: Annotated[int | None, Option(metavar="N", help=_REPEATS_HELP)] = None,
    kind: Annotated[str | None, Option(metavar="NAME", help=_KIND_HELP)] = None,
    model: options.Model = None,
    turns: options.Turns = None,
    seed: options.SamplingSeed = 0,
    max_calls: options.MaxCalls = None,
    stop_early: Annotated[bool, Option(help=_STOP_HELP)] = False,
    at_once: options.PairConcurrency = defaults.EFFECT_CONCURRENCY,
    dry_run: options.DryRun = False,
    yes: options.Yes = False,
    html: options.Html = None,
    tools: options.Tools = None,
    allow_side_effects: options.AllowSideEffects = None,
    config: options.Config = None,
    json: options.Json = False,
) -> None:
    """Find out whether a new version is better than the old one, over many tasks.

    The result is one effect with a 95% confidence interval, and the tasks that got worse.
    """
    if candidate is None and not do:
        raise BadInput("there is nothing to compare the baseline with; give CANDIDATE, or a flag such as --prompt")
    old, new = _parse_argument(baseline, "baseline", config), _parse_argument(candidate, "candidate", config)
    new = new._replace(do=[*new.do, *parse_interventions(do)])

    def run_comparison(kinds: dict[str, str]) -> Comparison:
        job = compare(
            old,
            new,
            tasks=select_tasks(task, tasks),
            episodes=select_sources(episodes, where),
            on=on,
            repeats=repeats,
            kind=kind,
            model=model,
            turns=turns,
            seed=seed,
            max_calls=max_calls,
            stop_early=stop_early,
            at_once=at_once,
            dry_run=dry_run,
            html=html,
            tools=kinds,
            allow_side_effects=allow_side_effects or (),
            config=config,
            on_forecast=lambda forecast: confirm_forecast(forecast, ask=not (yes or dry_run)),
            on_progress=print_run_progress,
        )
        with print_resume_hint_on_interrupt():
            return run_async(job, diverts_output=json)

    result = run_with_tool_kinds(run_comparison, tools, json=json)
    if json or not dry_run:
        (print_json if json else print_comparison)(result)
    raise Exit(0 if result.samples or dry_run else EXIT_FAILURE)


def _parse_argument(text: str | None, parameter: str, config: Path | None) -> Version:
    is_name = text is None or text == DEFAULT_VERSION or (is_file_name(text) and Path(text).is_file())
    return parse_version(text if is_name else parse_program(text or "", config), parameter)
