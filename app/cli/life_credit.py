"""`life repair`, `life failures`, `life reviews` and `life credit`."""

from pathlib import Path
from typing import Annotated

import msgspec
from typer import Argument, Option

from fabula.cli import files, options
from fabula.cli.numbers import format_number, print_metrics
from fabula.cli.process import run_async
from fabula.cli.progress import progress_bar
from fabula.cli.terminal import format_line, print_json, print_line, print_note, print_table
from fabula.engine import defaults
from fabula.engine.files import check_document_path, check_output_paths
lazy from fabula.lab.life.credit_benchmark import life_credit
lazy from fabula.lab.life.credit_report import METRICS, render_credit_page
lazy from fabula.lab.life.failure_review import life_failures, life_reviews
lazy from fabula.lab.life.repair_runner import life_repair


def repair_habits(
    episode: options.Source,
    out: Annotated[Path | None, Option("--out", "-o", metavar="FILE", help="Write the updated habits.")] = None,
    data: Annotated[Path | None, Option(metavar="FILE", help="Write targeted training data as JSON Lines.")] = None,
    causes: Annotated[
        list[str] | None, Option("--cause", metavar="CAUSE", help="A known cause. Default: the attributed ones.")
    ] = None,
    habits: options.Habits = None,
    force: options.Force = False,
    config: options.Config = None,
    json: options.Json = False,
) -> None:
    """Update the agent parameters that caused a failure. Each update must pass a regression test."""
    check_document_path(out, force=force)
    check_output_paths(data, force=force)
    repair = run_async(life_repair(episode, causes=causes or (), habits=habits, config=config))
    files.save_document(out, repair.habits)
    files.save_file(data, lambda: repair.preference_pairs_jsonl)
    if repair.not_by_rules:
        print_note(f"Habits do not affect this {' or '.join(repair.not_by_rules)}. Use --data to train it.")
    if json:
        return print_json(repair)
    if not repair.updates:
        print("The Critic found no cause, so there is nothing to repair.")
    for update in repair.updates:
        print(f"{update.cause}: {f'not updated, since {update.why_not}' if update.why_not else 'updated'}")
        for example in update.examples:
            print("  " + format_line(f"{example.kind}: {example.chosen!r} over {example.rejected!r}"))
        if retest := update.retest:
            print(f"  Of other issues it fixes {retest.mended}, and breaks {retest.broken} of {retest.passed}.")
    print_line(f"Habits that now differ from the defaults: {msgspec.json.encode(repair.habits).decode()}")
    hint = f"To use them, add --habits {out} to `run` or `life play`." if out else "To keep them, add --out FILE."
    return print_note(hint)


def export_failures(
    out: Annotated[Path, Argument(metavar="FILE", help="The CSV file to write.")],
    episodes: Annotated[list[str] | None, Argument(metavar="EP", help="Default: those with bad outcomes.")] = None,
    config: options.Config = None,
    json: options.Json = False,
) -> None:
    """Export failures for human review. Reviewers label the cause, whether it was avoidable, and a better action."""
    episode_ids = run_async(life_failures(out, episodes or (), config=config))
    summary = f"Wrote {len(episode_ids)} to {out}. Once labelled: fabula life reviews {out}"
    print_json(episode_ids) if json else print_line(summary)


def compare_reviews(
    path: Annotated[Path, Argument(metavar="FILE", help="The labelled CSV from `life failures`.")],
    json: options.Json = False,
) -> None:
    """Compare reviewers' causes with those from `attribute`."""
    result = run_async(life_reviews(path))
    if json:
        print_json(result)
    else:
        names = ("first_cause_agrees", "CauseF1", "kappa", "avoidable_agrees")
        metrics = ", ".join(f"{name} {format_number(getattr(result, name))}" for name in names)
        print(f"{result.labels} labels: {metrics}")
        rows = [
            [row.episode, ", ".join(row.person), ", ".join(row.critic), row.better_action]
            for row in result.disagreements
        ]
        if rows:
            print_table(["EPISODE", "PERSON", "CRITIC", "BETTER ACTION"], rows)
    if result.unattributed:
        print_note(f"No finding by replay, so left out; run `fabula attribute` on: {', '.join(result.unattributed)}")


def benchmark_critic(
    trajectories: Annotated[int, Option(help="The number of held-out failures.")] = defaults.CREDIT_TRAJECTORIES,
    model: options.Model = None,
    html: options.Html = None,
    force: options.Force = False,
    config: options.Config = None,
    json: options.Json = False,
) -> None:
    """Benchmark `attribute` against other credit assignment methods. It uses synthetic failures with known causes."""
    check_output_paths(html, force=force)
    with progress_bar("Failures") as on_progress:
        result = run_async(life_credit(trajectories, model=model, config=config, on_progress=on_progress))
    files.save_file(html, lambda: render_credit_page(result).encode())
    if json:
        print_json(result)
    else:
        print(f"{result.trajectories:,} synthetic failures in travel and shopping, with 95% intervals:")
        print_metrics("METHOD", result.methods, METRICS[:5])
        print()
        print_metrics("METHOD", result.methods, METRICS[5:])
        print(f"\n{result.unseen_trajectories:,} in health and renovation, which nothing was trained on:")
        print_metrics("METHOD", result.unseen_domains, METRICS[:5])
        print(f"\nThe Critic used {result.replays:.1f} replays each, and left {result.review_share:.0%} for review.")
    for name, reason in result.left_out.items():
        print_note(f"Left out {name}: {reason}.")
