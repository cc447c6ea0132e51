"""Keeps the episodes of users' tests out of their own store."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from unittest import mock

from fabula.engine.runtime import get_home, is_env_flag_set

KEEP_VARIABLE = "FABULA_KEEP_TEST_EPISODES"


@contextmanager
def use_temporary_store() -> Iterator[Path]:
    """Yield a temporary FABULA_HOME. On exit, remove it and restore the whole environment."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home, mock.patch.dict(os.environ):
        if (server_directory := get_home() / "redis-server" / "bin").is_dir():  # so that it is not downloaded again
            os.environ["PATH"] = os.pathsep.join([*os.get_exec_path(), str(server_directory)])
        for name in ("FABULA_REDIS_URL", "FABULA_ARCHIVE"):
            os.environ.pop(name, None)
        os.environ["FABULA_HOME"] = home
        yield Path(home)


def is_store_kept() -> bool:
    return is_env_flag_set(KEEP_VARIABLE)


def use_test_store() -> AbstractContextManager[object]:
    """Return `use_temporary_store()`, unless the user has asked to keep the episodes."""
    return nullcontext() if is_store_kept() else use_temporary_store()
