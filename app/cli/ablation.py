"""`ablate`."""

import re
from typing import Annotated

from typer import Argument, Context, Exit, Option

from fabula.bus.errors import BadInput
from fabula.cli import options
from fabula.cli.forecast import confirm_forecast, print_resume_hint_on_interrupt
from fabula.cli.process import EXIT_FAILURE, run_async
from fabula.cli.program_arguments import get_program, parse_commands
from fabula.cli.progress import print_run_progress
from fabula.cli.selection import select_sources, select_tasks
from fabula.cli.terminal import print_json
from fabula.cli.tool_prompt import run_with_tool_kinds
from fabula.engine import defaults
lazy from fabula.cli.experiment_views import print_ablation
lazy from fabula.lab.experiments.ablation import Ablation, ablate

_OFF_HELP = "A role to disable. Default: memory, pacing, planning and artifact, or each role of your own code."
_SCENARIO_HELP = "Persona names or files, or recorded episodes. Default: 8 built-in personas."
_EPISODE_NAME = re.compile(r"last|[0-9a-f]{8,}(-[0-9a-f]+)?|.+\.jsonl")


def run_ablation(
    context: Context,
    scenarios: Annotated[list[str] | None, Argument(metavar="SCENARIO", help=_SCENARIO_HELP)] = None,
    team: Annotated[str | None, Option(metavar="MODULE:OBJECT", help="Ablate this AutoGen AgentChat team.")] = None,
    function: options.Function = None,
    task: options.Task = None,
    tasks: options.Tasks = None,
    where: options.Where = None,
    off: Annotated[list[str] | None, Option(metavar="ROLE", help=_OFF_HELP)] = None,
    swap: Annotated[list[str] | None, Option(metavar="ROLE=IMPL", help="Add a variant with this role swapped.")] = None,
    on: options.On = None,
    model: options.Model = None,
    use: options.Use = None,
    turns: options.Turns = None,
    repeats: Annotated[int, Option(help="The number of runs per scenario.")] = defaults.ABLATION_REPEATS,
    seed: options.Seed = 0,
    max_calls: options.MaxCalls = None,
    at_once: Annotated[int, Option(help="The number of concurrent scenarios.")] = defaults.ABLATION_CONCURRENCY,
    dry_run: options.DryRun = False,
    yes: options.Yes = False,
    html: options.Html = None,
    tools: options.Tools = None,
    allow_side_effects: options.AllowSideEffects = None,
    control: options.Control = None,
    allow: options.Allow = None,
    config: options.Config = None,
    json: options.Json = False,
) -> None:
    """Measure each role's contribution. The same stories, tasks or episodes run with it on, and off or swapped."""
    program, scenarios, task_source = get_program(context, function), scenarios or [], select_tasks(task, tasks)
    has_episodes = bool(where or (scenarios and (program or allow or all(map(_EPISODE_NAME.fullmatch, scenarios)))))
    if program is None and not has_episodes and (team is not None) != bool(task_source):
        raise BadInput(
            "--team goes together with --task TEXT or --tasks FILE, as do --function and -- COMMAND; give both"
        )
    if program is not None and has_episodes == bool(task_source):
        raise BadInput("a program needs either recorded episodes, or --task TEXT or --tasks FILE; give one")
    swaps = [pair for text in swap or () for pair in parse_commands(options.parse_use([text]), config).items()]

    def run_with_kinds(kinds: dict[str, str]) -> Ablation:
        job = ablate(
            () if has_episodes else scenarios,
            team=team,
            program=function or program,
            episodes=select_sources(scenarios, where) or () if has_episodes else (),
            tasks=task_source or (),
            off=off or None,
            swap=swaps,
            on=on,
            model=model,
            use=options.parse_use(use),
            turns=turns,
            repeats=repeats,
            seed=seed,
            max_calls=max_calls,
            at_once=at_once,
            dry_run=dry_run,
            html=html,
            tools=kinds,
            allow_side_effects=allow_side_effects or (),
            control=parse_commands(options.parse_control(control), config),
            allow=allow or (),
            config=config,
            on_forecast=lambda forecast: confirm_forecast(forecast, ask=not (yes or dry_run)),
            on_progress=print_run_progress,
        )
        return run_async(job, diverts_output=json)

    with print_resume_hint_on_interrupt():
        table = run_with_tool_kinds(run_with_kinds, tools, json=json)
    if json or not dry_run:
        (print_json if json else print_ablation)(table)
    raise Exit(0 if dry_run or any(row.samples for row in table.rows) else EXIT_FAILURE)
