"""A table with one row per plan of a domain, so that checks are evaluated for all plans at once."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fabula.scenarios.life.checks import COST_ALIAS, parse_check

Column = NDArray[Any]
World = Mapping[str, Any]
_CACHE_SIZE = 2_000


def min_max_scale(column: Column) -> Column:
    minimum = column.min()
    return np.asarray((column - minimum) / ((column.max() - minimum) or 1))


class PlanTable:
    def __init__(
        self, slots: Sequence[Sequence[str]], values: Mapping[str, Sequence[float]], aggregations: Mapping[str, str]
    ) -> None:
        """`slots` has each slot's options, `values` each option's values, and `aggregations` each attribute's."""
        self._slots, self._shape = slots, tuple(map(len, slots))
        self._positions = {name: (slot, names.index(name)) for slot, names in enumerate(slots) for name in names}
        self._choices = np.indices(self._shape).reshape(len(slots), -1)
        self.count: int = self._choices.shape[1]
        tables = (np.array([values[name] for name in names]) for names in slots)
        stacked = np.stack([table[choices] for table, choices in zip(tables, self._choices, strict=True)])
        self.attributes: dict[str, Column] = {
            name: getattr(stacked[:, :, index], aggregation)(axis=0).round(6)
            for index, (name, aggregation) in enumerate(aggregations.items())
        }
        self.attributes[COST_ALIAS] = self.attributes["cost"]
        self._cache: dict[tuple[Any, ...], Column] = {}

    def __getitem__(self, row: int) -> tuple[str, ...]:
        return tuple(names[choice] for names, choice in zip(self._slots, self._choices[:, row].tolist(), strict=True))

    def find_row(self, plan: Sequence[str]) -> int:
        """Return the row of `plan`. Raise ValueError unless it has one option per slot, in any order."""
        positions = sorted(self._positions.get(name, (-1, 0)) for name in plan)
        if [slot for slot, _ in positions] != list(range(len(self._slots))):  # a tool call shows this error to a model
            raise ValueError(f"{list(plan)} is no plan; it needs one known option for each slot")
        row = 0
        for slot, choice in positions:
            row = row * self._shape[slot] + choice
        return row

    def select_option(self, option: str) -> Column:
        """Return a mask of the plans that include `option`."""
        slot, choice = self._positions.get(option, (0, -1))
        return np.asarray(self._choices[slot] == choice)

    def count_changed_slots(self, row: int) -> Column:
        return np.asarray((self._choices != self._choices[:, row, None]).sum(axis=0))

    def evaluate(self, text: str, world: World, before: int | None = None, *, form: str = "value") -> Column:
        """Return the expression `text` for each plan, in the `form` "value", "scaled" (from 0 to 1) or "slack"."""
        check, columns = parse_check(text), self.attributes
        key = (text, form, before if check.before_attributes else None, *[world[name] for name in check.variables])
        if (column := self._cache.get(key)) is None:
            previous = {name: columns[name][before] for name in check.before_attributes}
            raw = check.compute_slack(columns, world) if form == "slack" else check.evaluate(columns, world, previous)
            column = np.broadcast_to(raw, self.count)
            column = column if column.dtype == bool else np.where(np.isfinite(column), column, 0)
            if len(self._cache) >= _CACHE_SIZE:
                self._cache.clear()
            column = self._cache[key] = min_max_scale(column) if form == "scaled" else column
        return column
