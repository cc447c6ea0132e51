"""`fork`, `intervene`, `effect` and `diff`."""

from pathlib import Path
from typing import Annotated, Any, BinaryIO, Literal

from typer import Argument, Exit, Option

from fabula.bus.errors import BadInput
from fabula.cli import options
from fabula.cli.episodes import resume_episode
from fabula.cli.forecast import confirm_forecast, print_resume_hint_on_interrupt
from fabula.cli.intervention_flags import add_intervention_flags
from fabula.cli.process import EXIT_FAILURE, run_async
from fabula.cli.program_arguments import get_output, parse_commands
from fabula.cli.selection import select_sources, select_tasks
from fabula.cli.tagging import Tags, parse_tags
from fabula.cli.terminal import print_json, print_note
from fabula.cli.tool_prompt import run_with_tool_kinds
from fabula.engine import defaults
lazy from fabula.agents.user_code import is_code_reference
lazy from fabula.api.inspection import diff
lazy from fabula.api.interventions import fork, intervene
lazy from fabula.cli.diff_view import print_diff
lazy from fabula.cli.experiment_views import print_effect
lazy from fabula.cli.watcher import EpisodePrinter
lazy from fabula.engine.results import Result
lazy from fabula.lab.experiments.effect import Effect, effect
lazy from fabula.lab.experiments.wording import format_estimate
lazy from fabula.replay.interventions import Use

_AT_HELP = "The point to fork at. Default: the latest that the interventions allow."
_MODEL_HELP = "Swap the model of every role. The story's world is kept, unless --at is 0."
_EPISODES_HELP = "Episode ids, unique prefixes, 'last', or exported files. Several give one pooled effect."
_PAIRS_HELP = "The maximum number of pairs. Default: 24, and at least one for each episode or task."
At = Annotated[str | None, Option(metavar="TURN|EVENT", help=_AT_HELP)]
ForkModel = Annotated[str | None, Option("--model", "-m", help=_MODEL_HELP)]
RecordedWords = Annotated[bool, Option("--recorded-words", help="Reuse the person's input after the episode diverges.")]


@add_intervention_flags
def fork_episode(
    episode: options.Source,
    do: list[Any],
    at: At = None,
    model: ForkModel = None,
    play: Annotated[bool, Option("--play", help="Play interactively from the fork point.")] = False,
    recorded_words: RecordedWords = False,
    tools: options.Tools = None,
    allow_side_effects: options.AllowSideEffects = None,
    tags: Tags = None,
    allow: options.Allow = None,
    config: options.Config = None,
    json: options.Json = False,
) -> None:
    """Run a copy of an episode with changes (interventions). Only the model requests that changed are sent."""
    if play and recorded_words:
        raise BadInput("--play and --recorded-words both supply the user's input; give one")
    user: Literal["stand_in", "recorded", "person"] = "person" if play else "recorded" if recorded_words else "stand_in"
    do = _parse_program_swaps(do, config, get_output(json=json))
    commands = [item.actor for item in do if isinstance(item, Use)]
    printer = EpisodePrinter(json=json, from_fork=True, allow=[*(allow or ()), *commands])

    def run_fork(kinds: dict[str, str]) -> Result:
        job = fork(
            episode,
            do,
            at=at,
            model=model,
            user=user,
            tags=parse_tags(tags),
            tools=kinds,
            allow_side_effects=allow_side_effects or (),
            allow=allow or (),
            config=config,
            on_event=None if play else printer.on_event,
        )
        return run_async(job) if play else printer.run_and_exit(job)

    result = run_with_tool_kinds(run_fork, tools, json=json)
    references = [item["actor"] for item in do if isinstance(item, dict) and is_code_reference(item.get("actor", ""))]
    resume_episode(result.episode, allow=[*(allow or ()), *references], config=config, json=json)


def _parse_program_swaps(do: list[Any], config: Path | None, output: BinaryIO | None = None) -> list[Any]:
    """Return `do`, with each --use that names a command as a `Use` of that `Command`."""

    def parse_swap(item: dict[str, Any]) -> Any:
        (actor,) = parse_commands({item["role"]: item["actor"]}, config, output).values()
        return item if isinstance(actor, str) else Use(item["role"], actor)

    return [parse_swap(item) if isinstance(item, dict) and item["do"] == "use" else item for item in do]


@add_intervention_flags
def send_interventions(
    episode: options.Episode,
    do: list[Any],
    model: Annotated[str | None, Option("--model", "-m", help="Swap the model of every role.")] = None,
    allow: options.Allow = None,
    config: options.Config = None,
    json: options.Json = False,
) -> None:
    """Change an unfinished episode from its next turn on."""
    receipt = run_async(intervene(episode, do, model=model, allow=allow or (), config=config))
    if json:
        print_json(receipt)
    elif receipt.turn is None:
        print(f"Episode {receipt.episode} is not running. This will apply at its next turn, once it is resumed.")
    else:
        print(f"Episode {receipt.episode} has logged this for turn {receipt.turn}.")


@add_intervention_flags
def estimate_effect(
    do: list[Any],
    episodes: Annotated[list[str] | None, Argument(metavar="[EP]...", help=_EPISODES_HELP)] = None,
    at: At = None,
    model: ForkModel = None,
    on: options.On = None,
    where: options.Where = None,
    task: options.Task = None,
    tasks: options.Tasks = None,
    pairs: Annotated[int | None, Option("--pairs", "--samples", help=_PAIRS_HELP)] = None,
    max_calls: options.MaxCalls = None,
    stop_early: Annotated[bool, Option(help="Stop once the confidence interval excludes zero.")] = True,
    at_once: options.PairConcurrency = defaults.EFFECT_CONCURRENCY,
    seed: options.SamplingSeed = 0,
    recorded_words: RecordedWords = False,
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
    """Estimate the effect of interventions on an outcome.

    Each sample is a pair of forks, with and without the interventions. The result has a 95% confidence interval.
    """
    if (sources := select_sources(episodes, where)) is None:
        raise BadInput("there is no episode to fork; give EP, or --where")

    def run_effect(kinds: dict[str, str]) -> Effect:
        job = effect(
            sources,
            _parse_program_swaps(do, config),
            at=at,
            model=model,
            on=on,
            tasks=select_tasks(task, tasks),
            pairs=pairs,
            max_calls=max_calls,
            stop_early=stop_early,
            at_once=at_once,
            seed=seed,
            user="recorded" if recorded_words else "stand_in",
            dry_run=dry_run,
            html=html,
            tools=kinds,
            allow_side_effects=allow_side_effects or (),
            control=parse_commands(options.parse_control(control), config),
            allow=allow or (),
            config=config,
            on_forecast=lambda forecast: confirm_forecast(forecast, ask=not (yes or dry_run)),
            on_progress=lambda estimate: print_note(f"{len(estimate.pairs)} pairs: {format_estimate(estimate)}"),
        )
        with print_resume_hint_on_interrupt():
            return run_async(job, diverts_output=json)

    result = run_with_tool_kinds(run_effect, tools, json=json)
    if json or not dry_run:
        (print_json if json else print_effect)(result)
    raise Exit(0 if result.samples or dry_run else EXIT_FAILURE)


def diff_episodes(
    a: Annotated[str, Argument(metavar="A", help="An episode or an exported file.")],
    b: Annotated[str | None, Argument(metavar="B", help="Another. Default: compare A with its parent.")] = None,
    turn: Annotated[int | None, Option(help="Compare state after this turn. Default: the first that differs.")] = None,
    allow: options.Allow = None,
    json: options.Json = False,
) -> None:
    """Compare the transcripts, state and scores of two episodes."""
    (print_json if json else print_diff)(run_async(diff(a, b, turn=turn, allow=allow or ())))
