"""`ResultList`: the results of several episodes."""

from fabula.bus.display import pluralize
from fabula.engine.dataframes import DataFrame, build_dataframe
from fabula.engine.results import Result
lazy import fabula.engine.html_tables as html_tables

_MAX_REPR_ITEMS = 5
_HEADINGS = ("Episode", "Status", "Created (UTC)", "Title", "Turns", "Calls", "Tags")


class ResultList(list[Result]):
    """A list with a short `repr`, which a notebook shows as a table."""

    def __repr__(self) -> str:
        omitted = [f"<{pluralize(len(self) - _MAX_REPR_ITEMS, 'more result')}>"] * (len(self) > _MAX_REPR_ITEMS)
        return f"[{',\n '.join([*map(repr, self[:_MAX_REPR_ITEMS]), *omitted])}]"

    def to_dataframe(self) -> DataFrame:
        """Return a pandas DataFrame with a row for each result, and columns such as `usage.calls` and `tags.KEY`."""
        return build_dataframe(self, Result.__struct_fields__, expanded=("scores", "verdict", "usage", "tags"))

    def _repr_html_(self) -> str:
        return html_tables.render_table(_HEADINGS, [*map(_format_row, self)])


def _format_row(result: Result) -> list[str]:
    tags = " ".join(f"{key}={value}" for key, value in result.tags.items())
    counts = map(str, (result.turns, result.model_calls))
    return [result.episode, result.status, f"{result.created:%Y-%m-%d %H:%M}", result.title or "", *counts, tags]
