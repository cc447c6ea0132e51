"""The fleet's Redis keys. Those in `FLEET` share a hash tag, and each of their scripts receives all six."""

from typing import NamedTuple

WAKEUPS = "fabula:nudges:"  # plus a worker id: a channel for the ids of episodes that it should check
REGISTRY_CHANGED = "fabula:roster-changed"
RESTARTING = "fabula:restarting"  # exists while a worker pool is restarting a worker
SET_ASIDE = "fabula:set-aside"
INBOX = "fabula:inbox:"  # plus a worker id: the stream of frames that other workers send it


class _Keys(NamedTuple):
    queue: str  # a lexicographically sorted set of entries: see enqueue.lua
    jobs: str  # a hash: each episode's entry, and the worker that owns it
    held: str  # a lexicographically sorted set of 'WORKER DEQUEUE_ID EPISODE'
    pulses: str  # a sorted set of workers, by lease expiry
    profiles: str  # a hash: each profile's requirements
    cards: str  # a hash: each worker's `WorkerInfo`


FLEET = _Keys(*(f"fabula:{{fleet}}:{name}" for name in _Keys._fields))
