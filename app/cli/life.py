"""`life compile`, `life play`, `life bench` and `life labels`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option

from fabula.cli import options
from fabula.cli.files import save_document, save_file
from fabula.cli.forecast import confirm_forecast
from fabula.cli.numbers import STAND_IN_CAVEAT, format_counts, format_with_interval, print_metrics
from fabula.cli.process import EXIT_FAILURE, run_async
from fabula.cli.progress import progress_bar
from fabula.cli.tagging import Tags, parse_tags
from fabula.cli.terminal import print_json, print_line, print_note, print_table
from fabula.engine import defaults
from fabula.engine.files import check_document_path, check_output_paths
lazy from fabula.api.life import life_compile, life_play
lazy from fabula.cli.life_player import LifeTerminal
lazy from fabula.lab.life.bench_report import BenchmarkResult, render_benchmark_page
lazy from fabula.lab.life.benchmark import life_bench, life_labels

_POLICY_HELP = "A baseline, a model, trained/DIRECTORY or module:object. Default: every baseline that can run."


def compile_issue(
    source: Annotated[str, Argument(metavar="GOAL|FILE", help="A goal in English or Chinese, or an issue file.")],
    out: Annotated[Path | None, Option("--out", "-o", metavar="FILE", help="Write the issue as JSON or YAML.")] = None,
    domain: options.Domain = None,
    model: options.Model = None,
    seed: options.SamplingSeed = 0,
    force: options.Force = False,
    config: options.Config = None,
    json: options.Json = False,
) -> None:
    """Compile a goal into an executable, solvable issue. Given an issue file, generate its missing parts."""
    check_document_path(out, force=force)
    compilation = run_async(life_compile(source, domain=domain, model=model, seed=seed, config=config))
    issue = compilation.issue
    save_document(out, issue)
    for part in compilation.supplied:
        print_note(f"Supplied {part}.")
    if json:
        return print_json(issue)
    variables, world = issue.compiled_domain.variables, issue.world_state
    print_line(f"{issue.issue_id} ({issue.domain}): {issue.visible_goal}")
    print_line(f"World: {', '.join(f'{name} {world[name]}' for name in variables)}")
    print_line(f"Hidden user state: {', '.join(issue.hidden_user_state.traits)}")
    print_line(f"Plans: {issue.compiled_domain.plans.count:,}")
    for counterfactual in issue.counterfactual_bundle:
        print_line(f"{counterfactual.cf_id}: {counterfactual.change_type}")
    if defaulted := [name for name, spec in variables.items() if world[name] in (spec.usual, *spec.values[:1])]:
        print_note(f"At their default values, which the goal may not have intended: {', '.join(defaulted)}.")
    if issue.synthetic:
        print_note("The catalogue and any trait that you did not state are synthetic. Edit them and compile again.")
    return print_note(f"To run it: fabula run {out}" if out else "To keep it, add --out FILE.")


def play_episode(
    goal: Annotated[str, Argument(metavar="GOAL", help="Your goal, in English or Chinese.")],
    domain: options.Domain = None,
    model: options.Model = None,
    use: options.Use = None,
    habits: options.Habits = None,
    seed: options.SamplingSeed = 0,
    tags: Tags = None,
    allow: options.Allow = None,
    config: options.Config = None,
    json: options.Json = False,
) -> None:
    """Chat with a life agent about your own goal. Its catalogue of options is synthetic."""
    terminal = LifeTerminal(json=json)
    arguments: dict[str, Any] = {"use": options.parse_use(use), "allow": allow or (), "on_event": terminal.on_event}
    arguments["tags"] = parse_tags(tags)
    session = life_play(goal, domain=domain, model=model, seed=seed, habits=habits, config=config, **arguments)
    terminal.run_and_exit(terminal.play(session))


def run_benchmark(
    files: Annotated[list[Path] | None, Argument(metavar="ISSUE", help="Custom issue files.")] = None,
    policies: Annotated[list[str] | None, Option("--policy", metavar="POLICY", help=_POLICY_HELP)] = None,
    model: options.Model = None,
    domains: Annotated[list[str] | None, Option("--domain", metavar="DOMAIN", help=options.DOMAINS_HELP)] = None,
    issues: Annotated[int | None, Option(help="Issues per domain. Default: the split's share of 80.")] = None,
    split: Annotated[str, Option(help="The data split: all, train, validation or test.")] = "all",
    seed: options.SamplingSeed = 0,
    standard: Annotated[Path | None, Option(metavar="FILE", help="A scoring standard from `life labels`.")] = None,
    export_labels: Annotated[Path | None, Option(metavar="FILE", help="Write a CSV of pairs to label.")] = None,
    label_share: Annotated[float, Option(help="The fraction of worlds to export.")] = defaults.LABEL_SHARE,
    html: options.Html = None,
    force: options.Force = False,
    at_once: Annotated[int, Option(help="The number of concurrent issues.")] = defaults.LIFE_BENCH_CONCURRENCY,
    max_calls: options.MaxCalls = None,
    tools: options.Tools = None,
    allow_side_effects: options.AllowSideEffects = None,
    yes: options.Yes = False,
    config: options.Config = None,
    json: options.Json = False,
) -> None:
    """Benchmark policies on counterfactual worlds. A rerun reuses the recorded model calls."""
    check_output_paths(html, force=force)
    with progress_bar("Issues") as on_progress:
        job = life_bench(
            policies or (),
            domains=domains or (),
            files=files or (),
            issues=issues,
            split=split,  # type: ignore[arg-type]  # `life_bench` validates it
            model=model,
            seed=seed,
            standard=standard,
            export_labels=export_labels,
            label_share=label_share,
            tools=options.parse_tools(tools),
            allow_side_effects=allow_side_effects or (),
            at_once=at_once,
            max_calls=max_calls,
            config=config,
            on_forecast=lambda forecast: confirm_forecast(forecast, ask=not yes),
            on_progress=on_progress,
        )
        result = run_async(job)
    save_file(html, lambda: render_benchmark_page(result).encode())
    (print_json if json else _print_benchmark)(result)
    for reason in dict.fromkeys(result.left_out.values()):
        names = [name for name in result.left_out if result.left_out[name] == reason]
        print_note(f"Left out {', '.join(names)}: {reason}.")


def analyze_labels(
    path: Annotated[Path, Argument(metavar="FILE", help="The labelled CSV from `life bench --export-labels`.")],
    out: Annotated[Path | None, Option("--out", "-o", metavar="FILE", help="Write the fitted standard.")] = None,
    force: options.Force = False,
    json: options.Json = False,
) -> None:
    """Analyze human preference labels.

    Report each policy's win rate (HPWR) and how often three oracles agree with the labels, and fit a scoring standard.
    """
    check_document_path(out, force=force)
    result = run_async(life_labels(path))
    if result.standard:
        save_document(out, result.standard)
    if json:
        print_json(result)
    else:
        print_line(f"{result.labels} labels; {result.unlabelled} pairs have none. The judge was {result.judge}.")
        for headings, rates in ((["POLICY", "HPWR"], result.HPWR), (["ORACLE", "AGREES WITH PEOPLE"], result.oracles)):
            print()
            rows = [
                [name, format_with_interval(rate.share, (rate.low, rate.high)), str(rate.labels)]
                for name, rate in rates.items()
            ]
            print_table([*headings, "LABELS"], rows)
        print(f"\nFitted: {result.standard}" if result.standard else "")
    if result.note:
        print_note(f"No standard: {result.note}.")
    raise Exit(EXIT_FAILURE if out and not result.standard else 0)


def _print_benchmark(result: BenchmarkResult) -> None:
    issues = f"{result.issues} {'synthetic issues' if result.synthetic else 'issues'}"
    print_line(f"{issues} and {result.worlds:,} worlds in {', '.join(result.domains)}, with 95% intervals:")
    print_metrics("POLICY", result.policies)
    print()
    rows = [[name, f"{row.questions:.1f}", format_counts(row.failures)] for name, row in result.policies.items()]
    print_table(["POLICY", "QUESTIONS", "WORLDS BY KIND OF FAILURE"], rows)
    if result.models or result.model_calls:
        models = ", ".join(set(result.models.values())) or "your own"
        print_line(f"Used: {result.model_calls:,} model calls, on {models}.")
    if result.stand_in:
        print(STAND_IN_CAVEAT)
