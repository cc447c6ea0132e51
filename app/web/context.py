"""The context of every endpoint: the server's state and the authenticated caller."""

import asyncio
import hashlib
import hmac
from collections.abc import Coroutine, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any

from fabula.agents.user_code import UserCode
from fabula.bus.storage.keys import get_tree_id
from fabula.engine.config import Config, ConfigSource
from fabula.engine.runtime import Runtime
from fabula.lab.studies.links import read_link_version, read_link_versions, rotate_link
from fabula.lab.studies.participants import ParticipantRegistry
from fabula.web.sessions import SessionPool

_REVOKED_MESSAGE = (
    "This link was revoked when you signed out. Use the new link that was shown then, or ask the researcher for it."
)


class HttpError(Exception):
    """An error response. Its message must be safe to show to a participant."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


@dataclass
class AppState:
    """`study_config` is read once, so that an edit of the file cannot change a study while it is served."""

    runtime: Runtime
    token: str
    model: str | None
    config: ConfigSource
    study_config: Config
    studies: Mapping[str, ParticipantRegistry]
    sweeps: Mapping[str, Path]
    allow: Sequence[str | UserCode] = ()
    sessions: SessionPool = field(default_factory=SessionPool)
    closing: asyncio.Event = field(default_factory=asyncio.Event)
    _forking_tasks: dict[asyncio.Task[Any], str] = field(default_factory=dict)

    async def run_forking_task[T](self, episode: str, coroutine: Coroutine[Any, Any, T]) -> T:
        """Run `coroutine`, which forks `episode`. Raise HttpError 409 if deleting the tree cancels it."""
        self._forking_tasks[task := asyncio.create_task(coroutine)] = get_tree_id(episode)
        task.add_done_callback(self._forking_tasks.pop)
        await asyncio.wait([task])
        if task.cancelled():
            raise HttpError(409, "the story was deleted meanwhile")
        return task.result()

    async def cancel_forking_tasks(self, episode: str) -> None:
        tree_id = get_tree_id(episode)
        tasks = [task for task, task_tree in self._forking_tasks.items() if task_tree == tree_id and task.cancel()]
        await asyncio.gather(*tasks, return_exceptions=True)

    def end_streams(self) -> None:
        self.closing.set()
        for watcher in chain.from_iterable(self.sessions.watchers.values()):
            watcher.set()

    async def list_tokens(self, study: str) -> list[str]:
        """Return each participant's current token."""
        versions = await read_link_versions(self.runtime.store, study)
        participants = range(self.studies[study].study.design.participants)
        return [self._sign_token(study, index, versions.get(index, "")) for index in participants]

    async def rotate_token(self, study: str, participant: int) -> str:
        return self._sign_token(study, participant, await rotate_link(self.runtime.store, study, participant))

    def _sign_token(self, study: str, participant: int, link_version: str) -> str:
        name = f"{study}.{participant}.{link_version}".removesuffix(".")
        return f"{name}.{hmac.new(self.token.encode(), name.encode(), hashlib.sha256).hexdigest()[:32]}"

    def authenticate(self, token: str) -> Caller:
        """Verify the signature of `token`, or raise HttpError 401. `Caller.reject_revoked_link` checks its version."""
        if hmac.compare_digest(token.encode(), self.token.encode()):
            return Caller(self)
        study, _, rest = token.rpartition(".")[0].partition(".")
        number, _, link_version = rest.partition(".")
        registry, participant = self.studies.get(study), int(number) if number.isdecimal() and len(number) < 6 else -1
        if registry and participant in range(registry.study.design.participants):  # noqa: SIM102
            if hmac.compare_digest(token.encode(), self._sign_token(study, participant, link_version).encode()):
                return Caller(self, registry, participant, link_version)
        raise HttpError(401, "this needs the link that you were given, with its token")


@dataclass(frozen=True)
class Caller:
    """A study participant if `registry` is set, otherwise the server's owner."""

    app: AppState
    registry: ParticipantRegistry | None = None
    participant: int = 0
    link_version: str = ""

    @property
    def name(self) -> str:
        return f"{self.registry.study.design.name}.{self.participant}" if self.registry else ""

    async def reject_revoked_link(self) -> None:
        """Raise HttpError 401 after a sign-out. Read Redis each time, since another server may have handled it."""
        if self.registry:
            study = self.registry.study.design.name
            if self.link_version != await read_link_version(self.app.runtime.store, study, self.participant):
                raise HttpError(401, _REVOKED_MESSAGE)
