"""What the handlers of one run of a program share."""

import asyncio
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from fabula.agents.models.choice import ModelChoice
from fabula.agents.models.pool import ModelClient
from fabula.agents.program.recording import Recording
from fabula.agents.program.requests import RequestDigests
from fabula.agents.program.targeting import Targeting
from fabula.agents.program.volatile import IdMap
from fabula.bus.errors import ActFailed, Halt
from fabula.bus.log.events import Event
from fabula.bus.log.redaction import Redactor
from fabula.bus.runtime.span import Span
from fabula.bus.runtime.supervisor import describe_exception

FindClient = Callable[[ModelChoice | str], ModelClient | None]


class EndOfLog(Halt):
    """A replay has reached the point at which the episode was interrupted."""


class RunState:
    """`since` is the earliest time that the program can have seen. `last_response` is the last that it was given."""

    def __init__(self, span: Span, ids: IdMap, since: float, find_client: FindClient | None) -> None:
        self.span, self.ids, self.since, self.find_client = span, ids, since, find_client
        self.recording, self.digests = Recording(span, ids, since), RequestDigests(since, time.time(), ids)
        self.is_replay, self.policy = self.recording.is_replay, span.context.tool_policy
        self.last_response: Event[Any] | None = None
        self.last_turn, self.targeting = span.history.last_turn, Targeting(span)
        self.stopped: asyncio.Future[Halt] = asyncio.get_running_loop().create_future()
        self.redactor, self._keys = Redactor(), set[str]()
        self._active_count, self._last_activity = 0, time.monotonic()

    @property
    def is_original(self) -> bool:
        """False if the run is a replay, a fork or a sample, which the outside world must not see."""
        return not (self.is_replay or self.policy.is_counterfactual)

    @property
    def idle_s(self) -> float:
        return 0 if self._active_count else time.monotonic() - self._last_activity

    def add_keys(self, keys: Iterable[str]) -> None:
        """Make `redactor` hide `keys`, which the program has sent to its provider."""
        if not self._keys.issuperset(keys := list(keys)):
            self._keys.update(keys)
            self.redactor = Redactor(self._keys)

    def stop(self, halt: Halt) -> None:
        if not self.stopped.done():
            self.stopped.set_result(halt)

    @contextmanager
    def handle_call(self) -> Iterator[None]:
        """Count the block as activity, and stop the run if it raises."""
        self._active_count += 1
        try:
            yield
        except Exception as error:
            self.stop(
                error if isinstance(error, Halt) else ActFailed(f"cannot record a call: {describe_exception(error)}")
            )
        finally:
            self._active_count, self._last_activity = self._active_count - 1, time.monotonic()

    @contextmanager
    def count_as_idle(self) -> Iterator[None]:
        self._active_count, self._last_activity = self._active_count - 1, time.monotonic()
        try:
            yield
        finally:
            self._active_count += 1

    def get_model_id(self, opener: Event[Any]) -> str | None:
        """Return the model that an intervention has given the role of this turn, if any has."""
        models = (settings.model for settings in reversed(self.targeting.get_settings(opener)))
        return next((choice.id for choice in models if choice), None)

    async def wait_if_stopped(self) -> None:
        """Give a stopped program no error, on which it might act, but keep it waiting until it is killed."""
        if self.stopped.done():
            await asyncio.Event().wait()
