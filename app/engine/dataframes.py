"""Converts results to pandas, which is an optional dependency."""

from collections.abc import Iterable, Sequence
from datetime import datetime
from typing import Any

import msgspec

type DataFrame = Any  # pandas.DataFrame


def build_dataframe(rows: Iterable[object], columns: Sequence[str], *, expanded: Iterable[str] = ()) -> DataFrame:
    """Return the `columns` of `rows`, which are structs or dicts. Raise ImportError if pandas is not installed.

    Each of the `expanded` columns is replaced by one for each of its keys, such as `usage.calls`.
    """
    try:
        import pandas
    except ImportError as error:
        raise ImportError("`to_dataframe` needs pandas; install it with `pip install pandas`", name="pandas") from error
    records = msgspec.to_builtins(list(rows), builtin_types=[datetime])
    frame = pandas.DataFrame(records, columns=columns)
    for name in expanded:
        nested = pandas.json_normalize([record.get(name) or {} for record in records]).add_prefix(f"{name}.")
        frame = frame.drop(columns=name).join(nested)
    return frame
