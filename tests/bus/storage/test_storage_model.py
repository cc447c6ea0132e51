"""Under random operations and crashes, acknowledged events stay readable and deleted text does not.

For a longer run: STORAGE_MODEL_SEEDS=40 STORAGE_MODEL_OPERATIONS=80 pytest tests/bus/storage/test_storage_model.py
"""

import os
import random
import secrets

import pytest

from support.storage_model import Simulation

SEED_COUNT = int(os.environ.get("STORAGE_MODEL_SEEDS", "2"))
OPERATION_COUNT = int(os.environ.get("STORAGE_MODEL_OPERATIONS", "30"))


@pytest.mark.parametrize("seed", range(1, SEED_COUNT + 1))
async def test_acknowledged_events_are_readable_and_deleted_text_is_not(seed, shared_redis, monkeypatch):
    id_generator = random.Random(seed)
    monkeypatch.setattr(secrets, "token_hex", lambda size: id_generator.randbytes(size).hex())
    simulation = Simulation(seed, shared_redis.client)

    await simulation.run(OPERATION_COUNT)

    assert simulation.crash_count
