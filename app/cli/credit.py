"""`feedback` and `attribute`."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from fabula.bus.errors import BadInput
from fabula.cli import options
from fabula.cli.forecast import confirm_forecast, print_resume_hint_on_interrupt
from fabula.cli.interventions import RecordedWords
from fabula.cli.numbers import STAND_IN_CAVEAT, format_signals, format_with_interval
from fabula.cli.process import run_async
from fabula.cli.program_arguments import parse_commands
from fabula.cli.progress import show_stage_progress
from fabula.cli.terminal import format_line, print_json, print_line, print_note, print_table, sanitize_text
from fabula.cli.tool_prompt import run_with_tool_kinds
from fabula.engine import defaults
lazy from fabula.api.feedback import feedback
lazy from fabula.cli.fix_views import print_fix
lazy from fabula.lab.experiments.attribution import attribute
lazy from fabula.lab.experiments.attribution_runner import Attribution
lazy from fabula.policies.credit.finding import Culprit
lazy from fabula.policies.life.factors import AGENT_FACTORS

_MIN_RESPONSIBILITY_SHOWN, _MAX_EXCERPT_CHARACTERS = 0.005, 200
_FIX_MODEL_HELP = "The model that proposes fixes: provider/name, or an alias from fabula.toml. Default: FABULA_MODEL."
_FIX_OUT_HELP = "Write a confirmed fix to this YAML or JSON file, for --do."
_PASSING_HELP = (
    "An episode that a fix must not harm (repeatable), or one filter such as 'tag.version=3'. Default: recent episodes "
    "of the same code that passed."
)


def add_feedback(
    episode: options.Episode,
    text: Annotated[str, Argument(metavar="TEXT", help="The user's feedback, in English or Chinese.")] = "",
    signals: Annotated[
        list[str] | None, Option("--signal", metavar="NAME=VALUE", help="A signal, such as regret=0.7 or adoption=no.")
    ] = None,
    file: Annotated[Path | None, Option(help="A YAML, JSON or TOML file of signals.")] = None,
    about: Annotated[
        list[str] | None, Option(metavar="SUBJECT", help="Its subject: a user trait, shock, drift or mishap.")
    ] = None,
    model: options.Model = None,
    config: options.Config = None,
    json: options.Json = False,
) -> None:
    """Add delayed user feedback to an episode that has ended."""
    pairs = [signal.partition("=") for signal in signals or ()]
    values = {name.strip().lower(): value for name, _, value in pairs}
    if (file and values) or len(values) < len(pairs) or not all(values.values()):
        raise BadInput("give each signal once, like --signal regret=0.7, or all of them in a --file")
    result = run_async(feedback(episode, text, file or values, about=about or (), model=model, config=config))
    if result.failure:
        print_note(f"The model could not read it ({result.failure}), so keywords did.")
    if json:
        return print_json(result)
    utility = "none" if result.utility is None else f"{result.utility:+.2f}"
    print(f"Outcome: {format_signals(result.outcome) or 'no signal yet'}")
    print(f"Utility: {utility}. Feedbacks so far: {result.reports}")
    labels = ("It is about", "Not given yet", "Overturned by later feedback")
    for label, names in zip(labels, (result.about, result.missing, result.contradicted), strict=True):
        if names:
            print(f"{label}: {', '.join(names)}")
    if result.is_repeat:
        print_note("The feedback was logged, and repeats earlier feedback.")
    elif not result.read and not about:
        print_note("The feedback was logged, but no signal was found in it. Retry with --model or --signal regret=0.8.")
    if text and result.subjects and not result.about:
        print_note("No reason was recognised in it, and the Critic uses only recognised reasons. Retry with")
        print_note(f"--model, or with --about and one of: {', '.join(result.subjects)}.")
    return print_note(f"To find the cause: fabula attribute {result.episode}")


def attribute_outcome(
    episode: options.Source,
    factors: Annotated[Path | None, Option(metavar="FILE", help="Custom factors, each with its interventions.")] = None,
    use: Annotated[list[str] | None, Option(metavar="ROLE=IMPL", help="Swap a role in the forks.")] = None,
    on: options.On = None,
    budget: Annotated[int, Option(help="The maximum number of forks to run.")] = defaults.ATTRIBUTION_BUDGET,
    max_calls: options.MaxCalls = None,
    seed: options.SamplingSeed = 0,
    fix: Annotated[bool, Option("--fix", help="Also have a model propose fixes, and test them on forks.")] = False,
    fix_model: Annotated[str | None, Option(metavar="MODEL", help=_FIX_MODEL_HELP)] = None,
    fix_out: Annotated[Path | None, Option(metavar="FILE", help=_FIX_OUT_HELP)] = None,
    fix_candidates: Annotated[int, Option(help="The number of fixes to propose.")] = defaults.FIX_CANDIDATES,
    fix_pairs: Annotated[int, Option(help="The maximum number of pairs that confirm a fix.")] = defaults.EFFECT_PAIRS,
    passing: Annotated[list[str] | None, Option(metavar="EP|FILTER", help=_PASSING_HELP)] = None,
    force: options.Force = False,
    recorded_words: RecordedWords = False,
    yes: options.Yes = False,
    tools: options.Tools = None,
    allow_side_effects: options.AllowSideEffects = None,
    control: options.Control = None,
    allow: options.Allow = None,
    config: options.Config = None,
    json: options.Json = False,
) -> None:
    """Find the cause of a bad outcome. The episode is replayed with candidate causes (factors) corrected.

    With --fix, also search for a change that repairs it, and confirm that on fresh samples.
    """

    def run_with_kinds(kinds: dict[str, str]) -> Attribution:
        with print_resume_hint_on_interrupt(), show_stage_progress() as update_progress:
            return run_attribution(kinds, update_progress)

    def run_attribution(kinds: dict[str, str], on_progress: Callable[[str, int, int], None]) -> Attribution:
        job = attribute(
            episode,
            factors=factors,
            use=parse_commands(options.parse_use(use), config),
            on=on,
            budget=budget,
            max_calls=max_calls,
            seed=seed,
            user="recorded" if recorded_words else "stand_in",
            tools=kinds,
            allow_side_effects=allow_side_effects or (),
            fix=fix,
            fix_model=fix_model,
            fix_out=fix_out,
            fix_candidates=fix_candidates,
            fix_pairs=fix_pairs,
            passing=passing[0] if passing and len(passing) == 1 else passing or None,
            force=force,
            control=parse_commands(options.parse_control(control), config),
            allow=allow or (),
            config=config,
            on_forecast=lambda forecast: confirm_forecast(forecast, ask=not yes) if forecast.calls else None,
            on_progress=on_progress,
        )
        return run_async(job, diverts_output=json)

    (print_json if json else _print_attribution)(run_with_tool_kinds(run_with_kinds, tools, json=json))


def _print_attribution(result: Attribution) -> None:
    causes = f"{', '.join(result.causes) or 'no single cause'} (confidence {result.confidence:.2f})"
    print_line(f"Not clear: {result.review_summary}" if result.needs_human_review else f"Cause: {causes}")
    for culprit in (culprits := result.culprits or list(filter(None, [result.culprit]))):
        _print_culprit(culprit, "It was", result.on)
    if len(culprits) > 1:
        print("All of these must be corrected." if result.needs_all_corrections else "Correcting any one is enough.")
    for candidate in result.candidates:
        _print_culprit(candidate, "It may have been", result.on)
    rows = [
        [
            name,
            f"{share:.2f}",
            format_with_interval(result.preventability.get(name), result.preventability_intervals.get(name)),
            format_with_interval(result.shapley.get(name), result.shapley_intervals.get(name)),
            result.interventions.get(name, "-"),
            next((fork.episode for fork in result.forks if fork.factors == (name,)), ""),
        ]
        for name, share in result.responsibility.items()
        if share >= _MIN_RESPONSIBILITY_SHOWN or name in result.interventions
    ]
    headings = ["FACTOR", "RESPONSIBILITY", f"GAIN IN {result.on.upper()}", "SHAPLEY VALUE", "INTERVENTION", "FORK"]
    if rows:
        print_table(headings, rows)
    for pair in result.interactions:
        print_line(f"{' and '.join(pair.factors)}: {pair.kind}, {format_with_interval(pair.size, pair.interval)}")
    usage = f"{result.replays} replays, {result.model_calls:,} model calls"
    print(f"Controllability {result.controllability:.2f}. {usage}.")
    if result.stand_in:
        print(STAND_IN_CAVEAT)
    if result.fix:
        print_fix(result.fix, result.on)
    repair_command = f"fabula life repair {result.episode}"
    if not set(result.causes).isdisjoint(AGENT_FACTORS) and not result.needs_human_review:
        print_note(f"To repair it: {repair_command} --out habits.yaml")
    elif result.needs_human_review and set(result.chances) >= set(AGENT_FACTORS):
        print_note(f"Add more evidence with `feedback`, or name the cause: {repair_command} --cause FACTOR")
    if result.evidence:
        print_note("To see what a replay changed: fabula diff FORK. With --json, all the forks are listed.")


def _print_culprit(culprit: Culprit, introduction: str, on: str) -> None:
    subject = {
        "response": f"{culprit.role} in turn {culprit.turn}",
        "tool_result": f"the result of {culprit.tool or 'a tool'}, which {culprit.role} called in turn {culprit.turn}",
        "prompt": f"the prompt of {culprit.role}, from turn {culprit.turn}",
    }
    print(
        sanitize_text(
            f"{introduction} {subject[culprit.kind]}." + f" What prevents it: {culprit.remedy}" * bool(culprit.remedy)
        )
    )
    if culprit.excerpt:
        print(f"  > {format_line(culprit.excerpt, _MAX_EXCERPT_CHARACTERS)}")
    if culprit.effect is not None:
        gain = format_with_interval(culprit.effect, culprit.interval)
        print(f"  Gain in {format_line(on)} from correcting it: {gain}")
