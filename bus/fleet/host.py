"""The interface through which a worker gets actors and models."""

from collections.abc import Sequence
from typing import Protocol

from fabula.bus.log.codec import Codec
from fabula.bus.log.events import Start
from fabula.bus.runtime.budget import Budget
from fabula.bus.runtime.cast import Cast


class Host(Protocol):
    @property
    def budgets(self) -> Sequence[Budget]:
        """This process's budgets, which apply in addition to those of each job."""

    @property
    def waiting_calls(self) -> int:
        """The number of calls that are waiting on a concurrency or rate limit."""

    def get_codec(self, cast: str) -> Codec: ...

    def get_requirements(self, start: Start) -> dict[str, tuple[str, ...]]: ...

    async def make_cast(self, start: Start) -> Cast:
        """Build the cast. If a role's model is unavailable here, its actor can remember but cannot make calls."""
