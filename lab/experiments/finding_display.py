"""How an attribution appears at a Python prompt, in a notebook and in pandas."""

from typing import Any

from msgspec.structs import asdict

from fabula.bus.display import ShortRepr
from fabula.engine.dataframes import DataFrame, build_dataframe
from fabula.lab.experiments.wording import format_value
from fabula.policies.credit.finding import Finding
lazy import fabula.engine.html_tables as html_tables

_CULPRIT_COLUMNS = ("role", "turn", "event", "kind", "tool", "excerpt", "effect", "low", "high", "remedy")
_FACTOR_COLUMNS = ("factor", "is_cause", "responsibility", "chance", "effect", "low", "high", "shapley")


class DisplayedFinding(ShortRepr, Finding, frozen=True, kw_only=True):
    """The base of `Attribution`, which has the other `repr_fields`."""

    repr_fields = ("episode", "on", "causes", "confidence", "needs_human_review", "stand_in", "fix", "replays", "note")

    def to_dataframe(self) -> DataFrame:
        """Return a pandas DataFrame with a row for each of `culprits`, or if there is none, for each factor.

        `effect` is the gain from correcting it alone, and `low` and `high` are the bounds of its 95% interval.
        """
        return build_dataframe(*self._build_table())

    def _repr_html_(self) -> str:
        rows, columns = self._build_table()
        cells = [[_format_cell(row[column]) for column in columns] for row in rows]
        return html_tables.render_paragraph(repr(self)) + html_tables.render_table(columns, cells)

    def _build_table(self) -> tuple[list[dict[str, Any]], tuple[str, ...]]:
        if self.culprits:
            return [asdict(item) | _split_interval(item.interval) for item in self.culprits], _CULPRIT_COLUMNS
        rows = [
            {
                "factor": name,
                "is_cause": name in self.causes,
                "responsibility": self.responsibility.get(name),
                "chance": self.chances.get(name),
                "effect": self.preventability.get(name),
                "shapley": self.shapley.get(name),
                **_split_interval(self.preventability_intervals.get(name)),
            }
            for name in self.responsibility | self.preventability
        ]
        return rows, _FACTOR_COLUMNS


def _split_interval(interval: tuple[float, float] | None) -> dict[str, float | None]:
    return dict(zip(("low", "high"), interval or (None, None), strict=True))


def _format_cell(value: object) -> str:
    return format_value(value) if isinstance(value, float | None) else str(value)
