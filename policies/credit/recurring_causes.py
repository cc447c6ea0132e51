"""Tells a wrong response from the prompt that makes it likely.

A sample of a step can pass by chance although its prompt nearly always fails. The search then names that response.
"""

from collections.abc import Sequence
from typing import NamedTuple

from fabula.policies.credit.probes import Probe
from fabula.policies.credit.step_graph import StepGraph

_MIN_PLAIN_FORKS, _MAX_PLAIN_PASS_RATE = 4, 0.4
_REPAIRED_FORKS, _MIN_REPAIRED_PASSES = 4, 3


class Recurrence(NamedTuple):
    """Whether each fork that sampled the step `step_index` again passed, without its repair and with it."""

    step_index: int
    plain: list[bool]
    repaired: list[bool]

    @property
    def is_repaired(self) -> bool:
        return sum(self.repaired) >= max(
            _MIN_REPAIRED_PASSES, len(self.repaired) * _MIN_REPAIRED_PASSES / _REPAIRED_FORKS
        )

    def select_probe(self, graph: StepGraph) -> Probe | None:
        """Return a fork with the step's repair, while that may still prove to work."""
        repair, failure_count = graph.steps[self.step_index].repair, self.repaired.count(False)
        is_open = not self.is_repaired and failure_count <= _REPAIRED_FORKS - _MIN_REPAIRED_PASSES
        return Probe(self.step_index, repairs=(repair,)) if repair is not None and is_open else None


def find_recurrence(
    graph: StepGraph, suspects: Sequence[int], forks: Sequence[tuple[Probe, bool]]
) -> Recurrence | None:
    """Return the record of the only suspect, if it is a result that most of `forks` failed with again."""
    if len(suspects) != 1 or (index := suspects[0]) >= len(graph.steps):
        return None
    resampled = [(probe, passed) for probe, passed in forks if not graph.mark_kept(probe)[index]]
    plain = [passed for probe, passed in resampled if not probe.repairs]
    repaired = [passed for probe, passed in resampled if graph.steps[index].repair in probe.repairs]
    is_recurring = len(plain) >= _MIN_PLAIN_FORKS and sum(plain) < _MAX_PLAIN_PASS_RATE * len(plain)
    return Recurrence(index, plain, repaired) if is_recurring else None
