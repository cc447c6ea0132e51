"""The parts of an estimate of E[U | do(I)] - E[U]: paired runs, the scale of U, and the sample numbers of pairs."""

import math
from collections import Counter
from collections.abc import Sequence

from msgspec import Struct

from fabula.bus.log.changes import Reconfigure
from fabula.bus.log.events import Intervened
from fabula.bus.log.history import History
from fabula.bus.log.requests import compute_key

ALPHA = 0.05  # of every interval that an experiment reports


class Arm(Struct, frozen=True):
    """One run. If it has no `utility`, `failure` gives the reason.

    `fallbacks` has the role and the error of each act after the cut that fell back. `program_error` is why a
    program exited with a nonzero code, which the measure still scores.
    """

    episode: str
    utility: float | None
    failure: str = ""
    fallbacks: tuple[tuple[str, str], ...] = ()
    program_error: str = ""
    has_measure_error: bool = False
    has_no_calls: bool = False  # a program made no request through the recorder

    @property
    def has_failed(self) -> bool:
        return self.utility is None or bool(self.program_error)


def count_failures(arms: Sequence[tuple[str, Arm]]) -> dict[str, int]:
    return dict(Counter(f"{name}: {arm.failure}" for name, arm in arms if arm.utility is None))


def count_fallbacks(arms: Sequence[tuple[str, Arm]]) -> dict[str, int]:
    return dict(Counter(f"{name}: {role} ({error})" for name, arm in arms for role, error in arm.fallbacks))


def count_program_errors(arms: Sequence[tuple[str, Arm]]) -> dict[str, int]:
    return dict(Counter(f"{name}: {arm.program_error}" for name, arm in arms if arm.program_error))


class Pair(Struct, frozen=True):
    control: Arm
    treated: Arm

    @property
    def utilities(self) -> tuple[float | None, float | None]:
        return self.control.utility, self.treated.utility


class Scale(Struct, frozen=True):
    """Prior knowledge about a utility: its smallest `step`, and its extreme values."""

    step: float = 0
    minimum: float = -math.inf
    maximum: float = math.inf
    lower_is_better: bool = False

    @property
    def span(self) -> float:
        return self.maximum - self.minimum

    @property
    def limits(self) -> tuple[float, float] | None:
        return (self.minimum, self.maximum) if math.isfinite(self.span) else None


def derive_sample_number(parent: History, pair: int, seed: int) -> int:
    """Return a new sample number: a parent is often chosen for its bad outcome, so its own would bias the control.

    The number differs from those of every ancestor, and of any estimate that an ancestor came from. It is the same for
    each estimate on one parent, so that controls are shared and a repeated estimate sends no calls.
    """
    changes = (event.body.change for event in parent.events if isinstance(event.body, Intervened))
    settings = (change.values for change in changes if isinstance(change, Reconfigure))
    lineage = [values["sample"] for values in settings if "sample" in values]
    return int(compute_key(parent.start.sample, lineage, seed, pair)[:12], 16) + 1
