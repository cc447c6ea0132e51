"""The live workers, and which jobs and roles each can run."""

import random
from collections.abc import Collection, Mapping, Sequence

import msgspec
from msgspec import Struct, field

from fabula.bus.fleet.counters import WorkerCounters
from fabula.bus.fleet.keys import FLEET, INBOX, REGISTRY_CHANGED
from fabula.bus.log.events import BUS
from fabula.bus.storage import lease
from fabula.bus.storage.connection import build_script_call
from fabula.bus.storage.store import Store

# By role, the names that a worker must offer to run it. The key `bus` has those that the episode's owner must offer.
type Requirements = Mapping[str, Collection[str]]


class WorkerInfo(Struct):
    """The state that a worker publishes. It runs its `roles`, if any, for episodes that other workers own."""

    id: str
    offers: frozenset[str]
    capacity: int
    roles: tuple[str, ...] = ()
    episodes: int = 0
    live_episodes: int = 0
    waiting_calls: int = 0
    draining: bool = False
    tally: WorkerCounters = field(default_factory=WorkerCounters)

    def can_run(self, role: str, requirements: Requirements) -> bool:
        return self.offers.issuperset(requirements.get(role, ()))


class WorkerRegistry:
    def __init__(self, workers: Sequence[WorkerInfo] = (), expired_ids: Sequence[str] = ()) -> None:
        self.workers, self.expired_ids = {worker.id: worker for worker in workers}, expired_ids
        self._available = [worker for worker in workers if not worker.draining]

    @classmethod
    async def read(cls, store: Store) -> WorkerRegistry:
        workers, expired_ids = list[WorkerInfo](), list[str]()
        for encoded, has_lease in await store.appender.run(build_script_call("list_workers", FLEET)):
            worker = msgspec.json.decode(encoded, type=WorkerInfo)
            if has_lease and not lease.is_holder_dead(worker.id):
                workers.append(worker)
            else:
                expired_ids.append(worker.id)
        return cls(workers, expired_ids)

    def list_role_workers(self, role: str, requirements: Requirements) -> list[WorkerInfo]:
        return [worker for worker in self._available if role in worker.roles and worker.can_run(role, requirements)]

    def get_missing(self, owner: WorkerInfo, requirements: Requirements) -> set[str]:
        """Return the requirements that neither `owner` nor a worker for their role meets."""
        local_roles = (role for role in requirements if role == BUS or not self.list_role_workers(role, requirements))
        return {name for role in local_roles for name in requirements[role]} - owner.offers

    def list_eligible_owners(self, requirements: Requirements) -> list[WorkerInfo]:
        """A worker with `roles` is eligible only if no other worker is."""
        capable = [worker for worker in self._available if not self.get_missing(worker, requirements)]
        return [worker for worker in capable if not worker.roles] or capable

    def get_fewest_missing(self, requirements: Requirements) -> set[str]:
        return min((self.get_missing(worker, requirements) for worker in self._available), key=len, default=set())


def choose_less_busy(workers: Sequence[WorkerInfo]) -> WorkerInfo:
    """Choose between two random workers. Clients with the same stale registry would all overload the least busy."""
    return min(random.choices(workers, k=2), key=lambda worker: worker.episodes / worker.capacity)


async def send_heartbeat(store: Store, info: WorkerInfo) -> bool:
    """Renew the worker's lease. Return True if it held none, so that others may have treated it as dead."""
    command = build_script_call("worker_heartbeat", FLEET, info.id, store.lease_ms, msgspec.json.encode(info))
    return bool(await store.appender.run(command))


async def deregister_worker(store: Store, worker: str, *, is_gone: bool) -> None:
    await store.appender.run(build_script_call("remove_worker", FLEET, worker, int(is_gone), REGISTRY_CHANGED))
    if is_gone:  # its unread frames contain story text
        await store.appender.run(("DEL", INBOX + worker))
