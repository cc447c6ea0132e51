"""A sweep's report as one HTML page, and its scores as CSV."""

from fabula.lab.experiments.sweep_report import SweepReport
from fabula.lab.pages import render_page
from fabula.lab.tables import format_table
from fabula.policies.story import rubric


def render_report_page(report: SweepReport) -> str:
    return render_page("report", report=report, dimensions=rubric.DIMENSIONS)


def format_scores_csv(report: SweepReport) -> str:
    """Return the scores in the format that `calibrate` reads, so that human scores can be appended."""
    rows = ([row.episode, row.persona, row.model, row.judge, row.dimension, row.value] for row in report.scores)
    return format_table(["episode", "persona", "model", "judge", "dimension", "score"], rows)
