"""The parameters of the rule-based life agent, which a repair updates."""

from typing import Annotated

from msgspec import Meta, Struct
from msgspec.structs import astuple

from fabula.scenarios.life.sampling import MEMORY_TTL_DAYS

Probability = Annotated[float, Meta(ge=0, le=1)]
DEFAULT_ASK_THRESHOLD = 0.45


class Habits(Struct, frozen=True, omit_defaults=True):
    """The parameters of the rule-based agent, as in a habits file."""

    ask_above: dict[str, Probability] = {}  # by topic: the probability of an undisclosed trait above which it asks
    reads: dict[str, str] = {}  # maps a stated preference to the one that it is interpreted as
    trusts_notes: tuple[str, ...] = ()  # variables whose noted values are used without a new lookup
    leans: dict[str, Annotated[float, Meta(ge=-10, le=10)]] = {}  # by attribute: a bias that no user asked for
    firm_below: Probability = 0.15  # the probability of a mishap up to which a commitment is firm
    remembers_days: Annotated[int, Meta(ge=0)] = MEMORY_TTL_DAYS


class Advice(Struct, frozen=True, omit_defaults=True):
    """An intervention's instructions to the agent for one episode. They override its habits."""

    ask: tuple[str, ...] = ()
    believe: tuple[str, ...] = ()
    doubt: tuple[str, ...] = ()
    refresh: bool = False
    replan: bool = False
    hedge: bool = False
    forget: tuple[str, ...] = ()

    @property
    def description(self) -> str:
        lists = {"ask about": self.ask, "believe": self.believe, "stop believing": self.doubt, "forget": self.forget}
        parts = [f"{verb} {', '.join(names)}" for verb, names in lists.items() if names]
        parts += ["look at the world anew"] * self.refresh + ["plan again with care"] * self.replan
        return "; ".join(parts + ["commit flexibly"] * self.hedge)

    def __or__(self, other: Advice) -> Advice:
        pairs = zip(astuple(self), astuple(other), strict=True)
        return Advice(*((left or right) if isinstance(left, bool) else left + right for left, right in pairs))  # type: ignore[arg-type]
