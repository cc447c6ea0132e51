"""Archives the embedded server's finished trees, and rewrites its append-only file. The daemon runs it periodically.

Usage: python -m fabula.bus.storage.embedded.maintenance HOME MIN_IDLE_S
"""

import asyncio
import os
import sys
from pathlib import Path

from fabula.bus.storage.archive.archiver import archive_finished_trees
from fabula.bus.storage.embedded.server import EmbeddedServer
from fabula.bus.storage.store import Store

_MAX_AOF_RATIO = 4


async def run_maintenance(home: Path, min_idle_s: float) -> None:
    server = EmbeddedServer(home)
    store = Store(server.create_connection(), archive=server.archive)
    try:
        markers = server.list_rewrite_markers()
        result = await archive_finished_trees(store, server.archive, min_idle_s)
        info = await store.connection.client.info()
        # A rewrite's cost grows with the data left in Redis, so a busy server waits until most of its file is obsolete.
        if markers or result.episodes > result.left or info["aof_current_size"] > _MAX_AOF_RATIO * info["used_memory"]:
            await server.rewrite_files(store.connection)
        for marker in markers:
            marker.unlink(missing_ok=True)
    finally:
        await store.close()


if __name__ == "__main__":
    os.nice(10)
    asyncio.run(run_maintenance(Path(sys.argv[1]), float(sys.argv[2])))
