"""Records when each module is imported, so that a later edit of its source file can be detected."""

import sys
import time

_STARTED_NS = time.time_ns()
_import_times_ns: dict[str, int] = {}


class _ImportTimer:
    """A meta path finder that finds nothing."""

    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> None:
        if target or name not in sys.modules:  # `target` is set by `importlib.reload`
            _import_times_ns[name] = time.time_ns()


def get_import_time_ns(module_name: str) -> int:
    """Return when `module_name` was last imported or reloaded, or when Fabula was if that is later."""
    return _import_times_ns.get(module_name, _STARTED_NS)


sys.meta_path.insert(0, _ImportTimer)
