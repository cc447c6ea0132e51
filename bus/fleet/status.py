"""A snapshot of a fleet's state."""

from msgspec import Struct

from fabula.bus.display import ShortRepr
from fabula.bus.fleet.keys import FLEET, SET_ASIDE
from fabula.bus.fleet.worker_registry import WorkerInfo, WorkerRegistry
from fabula.bus.runtime.budget import DAY, get_counter_key
from fabula.bus.storage.connection import decode_hash
from fabula.bus.storage.store import Store


class Spending(Struct, frozen=True):
    calls: int
    tokens: int
    cost_usd: float


class FleetStatus(ShortRepr, Struct, frozen=True):
    """`spent_today` covers all clients of this Redis since midnight UTC. `set_aside` has the reason by episode id."""

    workers: list[WorkerInfo]
    queued_live: int
    queued_batch: int
    spent_today: Spending
    set_aside: dict[str, str]


async def read_fleet_status(store: Store) -> FleetStatus:
    live, batch, counts, members = await store.connection.call(
        ("ZLEXCOUNT", FLEET.queue, "[0", "(1"),
        ("ZLEXCOUNT", FLEET.queue, "[1", "(2"),
        ("HGETALL", get_counter_key(DAY)),
        ("SMEMBERS", SET_ASIDE),
    )
    episodes, spending = sorted(member.decode() for member in members), decode_hash(counts)
    summaries = await store.read_summaries(episodes)
    # An episode that is still running stays: it is added to the set just before its status is logged.
    if stale := [name for name in episodes if name not in summaries or summaries[name].status == "completed"]:
        await store.connection.call(("SREM", SET_ASIDE, *stale))
    return FleetStatus(
        sorted((await WorkerRegistry.read(store)).workers.values(), key=lambda info: info.id),
        live,
        batch,
        Spending(int(spending.get("calls", 0)), int(spending.get("tokens", 0)), float(spending.get("cost_usd", 0))),
        {episode: summary.reason for episode, summary in summaries.items() if summary.status == "set_aside"},
    )
