"""`calibrate` and `rank`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from fabula.cli import options
from fabula.cli.numbers import format_number, format_with_interval
from fabula.cli.process import run_async
from fabula.cli.terminal import print_json, print_note, print_table
lazy from fabula.lab.statistics.calibration import Calibration
lazy from fabula.lab.statistics.score_files import SkippedLines
lazy from fabula.lab.statistics.scoring import calibrate, rank

_MAX_LINE_NUMBERS_SHOWN = 5
_MIN_ANCHORS_PER_DIMENSION = 20
_SCORES_HELP = "A CSV with the columns episode, model, judge, dimension, score and optionally persona."
_RATINGS_HELP = "A CSV with the columns rater, model, score and optionally group."


def calibrate_judges(
    path: Annotated[Path, Argument(metavar="FILE", help=_SCORES_HELP)], json: options.Json = False
) -> None:
    """Calibrate judges to one scale, and compare models on it. A judge named human defines the scale."""
    calibration = run_async(calibrate(path))
    (print_json if json else print_calibration)(calibration)
    _print_skipped_lines(calibration.left_out)


def rank_models(
    path: Annotated[Path, Argument(metavar="FILE", help=_RATINGS_HELP)],
    seed: Annotated[int, Option(help="The random seed of the bootstrap over raters.")] = 0,
    json: options.Json = False,
) -> None:
    """Rank models from human ratings. It fits a Plackett-Luce model with ties."""
    ranking = run_async(rank(path, seed=seed))
    if json:
        print_json(ranking)
    else:
        rows = [
            [row.model, format_with_interval(row.worth, (row.low, row.high), 3), str(row.ratings)]
            for row in ranking.models
        ]
        print_table(["MODEL", "WORTH [95%]", "RATINGS"], rows)
        print(f"Raters: {ranking.raters}. Groups: {ranking.groups}.")
    if len(ranking.tiers) > 1:
        tiers = " > ".join(", ".join(tier) for tier in ranking.tiers)
        print_note(f"No rater contradicted the order {tiers}, so the ratings do not bound those gaps.")
    _print_skipped_lines(ranking.left_out)


def print_calibration(calibration: Calibration) -> None:
    rows = []
    for model in calibration.models:
        score, ties = format_with_interval(model.score, (model.low, model.high)), ", ".join(model.level_with)
        rows.append([model.model, score, str(model.episodes), str(model.unscored), ties or "none"])
    print_table(["MODEL", "SCORE [95%]", "EPISODES", "UNSCORED", "NO SIGNIFICANT GAP FROM"], rows)
    print()
    rows = []
    for judge in calibration.judges:
        fit = (f"{judge.offset:+.2f}", f"{judge.scale:.2f}", format_number(judge.agreement))
        rows.append([judge.judge, *fit, str(judge.scores), ", ".join(judge.same_family)])
    print_table(["JUDGE", "OFFSET", "SCALE", "AGREEMENT", "SCORES", "JUDGES ITS OWN FAMILY"], rows)
    anchored, cluster = calibration.anchored, calibration.clustered_by
    scale = f"the human one for {', '.join(anchored)}" if anchored else "that of the average judge"
    print(f"\nA score is the mean over the dimensions. The scale is {scale}. Intervals are over {cluster}s.")
    if calibration.alpha is not None:
        alpha_without_offsets = format_number(calibration.alpha_without_offsets)
        print(f"Krippendorff's alpha: {calibration.alpha:.2f}, or {alpha_without_offsets} without the offsets.")
    anchor_count = sum(judge.scores for judge in calibration.judges if judge.judge == "human")
    if anchor_count < _MIN_ANCHORS_PER_DIMENSION * len(anchored):
        print_note(f"The scale rests on few human scores ({anchor_count}). Trust the order, not values or intervals.")


def _print_skipped_lines(skipped: SkippedLines) -> None:
    causes = {"duplicate rows": skipped.repeated, "no score": skipped.empty}
    causes["off the scale of 1 to 5"] = skipped.off_scale
    causes |= {f"unknown dimension {name!r}": lines for name, lines in skipped.unknown_dimensions.items()}
    for cause, lines in causes.items():
        if lines:
            ellipsis = ", …" if len(lines) > _MAX_LINE_NUMBERS_SHOWN else ""
            line_numbers = ", ".join(map(str, lines[:_MAX_LINE_NUMBERS_SHOWN]))
            print_note(f"Left out, {cause}: {len(lines):,} (line {line_numbers}{ellipsis})", 300)
