"""`life train` and `life export`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from fabula.cli import options
from fabula.cli.numbers import print_metrics
from fabula.cli.process import run_async
from fabula.cli.progress import progress_bar
from fabula.cli.terminal import print_json, print_line, print_note
from fabula.engine import defaults
lazy from fabula.lab.training.runner import life_export, life_train

_METHOD_HELP = "A training method, or the group main or ablations. Default: ecpo and counterfactual_dpo."
_SCORER_HELP = "The model to train: network, or local/HF_NAME_OR_DIRECTORY for a language model with LoRA."
_OUT_HELP = "Save checkpoints in this directory, and resume from them."
_TRIALS_HELP = "Hyperparameter settings to try on the validation split. Default: 3, or 1 for a language model."
Bundles = Annotated[int | None, Option(help="The number of training issues. Default: 50 per domain.")]


def train_policies(
    methods: Annotated[list[str] | None, Option("--method", metavar="METHOD", help=_METHOD_HELP)] = None,
    scorer: Annotated[str, Option(help=_SCORER_HELP)] = defaults.TRAINING_SCORER,
    out: Annotated[Path | None, Option("--out", "-o", metavar="DIRECTORY", help=_OUT_HELP)] = None,
    train_on: Annotated[list[str] | None, Option(metavar="DOMAIN", help=options.DOMAINS_HELP)] = None,
    test_on: Annotated[
        list[str] | None, Option(metavar="DOMAIN", help="A test domain. Default: the training domains.")
    ] = None,
    bundles: Bundles = None,
    test_issues: Annotated[int, Option(help="Held-out issues per domain.")] = defaults.TRAINING_TEST_ISSUES,
    steps: Annotated[int | None, Option(help="Training steps. Default: 500, or 60 for a language model.")] = None,
    trials: Annotated[int | None, Option(help=_TRIALS_HELP)] = None,
    seeds: Annotated[int | None, Option(help="The number of seeds. Default: 3, or 1 for a language model.")] = None,
    start_from: Annotated[Path | None, Option(metavar="DIRECTORY", help="Initialize from this checkpoint.")] = None,
    episodes: Annotated[
        list[str] | None, Option("--episode", metavar="EP", help="Add an attributed episode's repair data.")
    ] = None,
    json: options.Json = False,
) -> None:
    """Train policies with ECPO and baseline methods. They are compared on held-out issues."""
    with progress_bar("Steps") as on_progress:
        job = life_train(
            methods or (),
            scorer=scorer,
            out=out,
            train_on=train_on or (),
            test_on=test_on or (),
            bundles=bundles,
            test_issues=test_issues,
            steps=steps,
            trials=trials,
            seeds=seeds,
            start_from=start_from,
            episodes=episodes or (),
            on_progress=on_progress,
        )
        result = run_async(job)
    if json:
        return print_json(result)
    print_line(
        f"{result.scorer}, {result.steps:,} steps on {result.bundles} synthetic bundles, in {result.seconds:.0f} s. "
        f"On {result.test_issues} held-out issues, with 95% intervals over issues and {result.seeds} seeds:"
    )
    print_metrics("METHOD", result.methods)
    if ratio := result.failure_ratio:
        print(f"ECPO fails {ratio.value:.2f} [{ratio.low:.2f}, {ratio.high:.2f}] times as often as counterfactual DPO.")
    if directory := next((method.folder for method in result.methods.values() if method.folder), None):
        return print_note(f"To use one: fabula run travel_007 --use planning=trained/{directory}")
    return print_note("To keep them, add --out DIRECTORY.")


def export_pairs(
    out: Annotated[Path, Argument(metavar="FILE", help="The JSON Lines file to write.")],
    domains: Annotated[list[str] | None, Option("--domain", metavar="DOMAIN", help=options.DOMAINS_HELP)] = None,
    bundles: Bundles = None,
    force: options.Force = False,
    json: options.Json = False,
) -> None:
    """Export the training data as preference pairs for TRL."""
    pair_count = run_async(life_export(out, domains=domains or (), bundles=bundles, force=force))
    print_json({"pairs": pair_count}) if json else print_line(f"Wrote {pair_count:,} pairs to {out}.")
