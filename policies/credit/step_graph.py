"""The dependencies between an episode's steps, and the probes that they allow.

A *suspect* is a step's result, or else the prompt or tool behind a step that has a repair. The first `len(steps)`
suspects are the results. A fork *keeps* a suspect if it still has that result, or runs that step without the repair.
"""

from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import cached_property

import numpy as np

from fabula.policies.credit.probes import Probe, Step

MAX_CAUSES = 4
_MAX_EVEN_CUTS = 24  # besides those next to the most probable suspects


class StepGraph:
    """`suspect_steps` has the index of each suspect's step."""

    def __init__(self, steps: Sequence[Step]) -> None:
        self.steps = steps
        self.repairable = [index for index, step in enumerate(steps) if step.repair is not None]
        self.suspect_steps = np.array([*range(len(steps)), *self.repairable])
        self.is_tool = np.array([step.is_tool for step in steps])

    @cached_property
    def _ancestors(self) -> np.ndarray:
        """Row j marks step j and the steps on which its request depends."""
        ancestors = np.eye(len(self.steps), dtype=bool)
        for index, step in enumerate(self.steps):
            ancestors[index] |= ancestors[list(step.inputs)].any(axis=0)
        return ancestors

    def mark_kept(self, probe: Probe, absent: Iterable[int] | None = None) -> np.ndarray:
        """Return whether `probe` keeps each suspect. `absent` is as observed, or else predicted."""
        kept = np.ones(len(self.suspect_steps), dtype=bool)
        if absent is None:
            kept[probe.cut : len(self.steps)] = False
            kept[[*probe.shared, *([] if probe.pinned is None else [probe.pinned])]] = True
        else:
            kept[list(absent)] = False
        if probe.repairs:
            kept[len(self.steps) :] = [
                index < probe.cut or self.steps[index].repair not in probe.repairs for index in self.repairable
            ]
        return kept

    def list_probes(self, likeliest: Sequence[int]) -> list[Probe]:
        """Return the forks to choose from, given the indexes of the most probable steps."""
        step_count = len(self.steps)
        even_cuts = np.linspace(0, step_count - 1, _MAX_EVEN_CUTS).round().astype(int).tolist()
        cuts = sorted({*even_cuts, *likeliest, *(min(index + 1, step_count - 1) for index in likeliest)})
        probes = [Probe(cut) for cut in (*cuts, step_count)] + [self._resample([cut]) for cut in cuts]
        for causes in (*(likeliest[:count] for count in range(1, MAX_CAUSES)), likeliest[1:2]):
            probes += self._list_later_cause_probes(causes, cuts) if causes else ()
        for cause in likeliest[:2]:
            probes += self._list_earlier_cause_probes(cause, cuts)
        return list(dict.fromkeys([*probes, *self._list_repair_probes(cuts)]))

    def _resample(self, roots: Sequence[int]) -> Probe:
        """Sample `roots` again, and share what does not depend on them. A tool may get the same arguments anyway."""
        is_resampled = self._ancestors[:, roots].any(axis=1)
        cut, root_set = min(roots), set(roots)
        shared = (
            index
            for index, step in enumerate(self.steps[cut:], cut)
            if not is_resampled[index] or (step.is_tool and root_set.isdisjoint([index, *step.inputs]))
        )
        return Probe(cut, tuple(shared))

    def _list_later_cause_probes(self, causes: Sequence[int], cuts: Collection[int]) -> Iterator[Probe]:
        """Test whether a later step suffices for the failure once `causes` are corrected."""
        for cut in (cut for cut in (*cuts, len(self.steps)) if cut > min(causes)):
            yield self._resample([*causes, *range(cut, len(self.steps))])

    def _list_earlier_cause_probes(self, cause: int, cuts: Collection[int]) -> Iterator[Probe]:
        """Test whether `cause` needs an earlier step to produce the failure."""
        for cut in (cut for cut in cuts if cut < cause):
            if self.steps[cause].can_pin:
                yield Probe(cut, pinned=cause)
            if others := [index for index in range(cut, cause) if not self._ancestors[cause, index]]:
                yield self._resample(others)

    def _list_repair_probes(self, cuts: Collection[int]) -> Iterator[Probe]:
        """A fork starts at a step that it repairs, because an earlier cut may change the arguments of that tool."""
        for is_tool in (False, True):
            indexes = [index for index in self.repairable if self.steps[index].is_tool == is_tool]
            for position, cut in enumerate(indexes):
                if position and cut not in cuts:
                    continue
                repairs = tuple(dict.fromkeys(self.steps[index].repair or 0 for index in indexes[position:]))
                yield from (Probe(cut, repairs=repairs[:1]), Probe(cut, repairs=repairs))
                for omitted in repairs[1:_MAX_EVEN_CUTS] if not position else ():
                    yield Probe(cut, repairs=tuple(repair for repair in repairs if repair != omitted))
