"""The steps of a team's or a program's episode, and the forks that test them."""

from msgspec import Struct


class Step(Struct, frozen=True, omit_defaults=True):
    """One call. `inputs` are the indexes of the earlier steps whose results its request has.

    `repair` is the index of another version of its prompt or tool result. With `can_pin`, a fork can force its result.
    """

    is_tool: bool = False
    is_error: bool = False
    inputs: tuple[int, ...] = ()
    repair: int | None = None
    can_pin: bool = False


class Probe(Struct, frozen=True, omit_defaults=True):
    """A fork that samples the steps from `cut` on again, with `repairs`.

    A step in `shared` keeps its result if its request is unchanged, and the step `pinned` keeps it in any case.
    """

    cut: int
    shared: tuple[int, ...] = ()
    pinned: int | None = None
    repairs: tuple[int, ...] = ()


class StepComparison(Struct, frozen=True, omit_defaults=True):
    """How a fork differs from the episode: it lacks the results of the steps in `absent`.

    It sent the requests of `repeated` and `changed` again, with the same and another result. With `is_void`, a forced
    result went to another call than it was meant for, so the fork is not evidence. `answer_key` identifies the fork's
    final answer, and is empty if that is the episode's.
    """

    absent: tuple[int, ...] = ()
    repeated: tuple[int, ...] = ()
    changed: tuple[int, ...] = ()
    is_void: bool = False
    answer_key: str = ""
