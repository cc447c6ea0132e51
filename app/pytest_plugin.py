"""The pytest plugin: the fixture `fabula_replay`, and the options `--fabula-update` and `--fabula-keep`.

Every test run loads this. pytest reads all of a plugin's attributes, which resolves a lazy import, so Fabula's modules
are imported inside the functions.
"""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from fabula.testing import EpisodeReplayer

_RECORDED_PROPERTY = "fabula_recorded"
_MAX_STEM_LENGTH = 100


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("fabula")
    group.addoption(
        "--fabula-update", action="store_true", help="record each kept episode that is missing or differs; calls models"
    )
    group.addoption("--fabula-keep", action="store_true", help="store the tests' new episodes in your own Fabula store")


def pytest_configure(config: pytest.Config) -> None:
    if config.getoption("--fabula-keep"):
        from fabula.lab.regression.stores import KEEP_VARIABLE

        patch = pytest.MonkeyPatch()
        patch.setenv(KEEP_VARIABLE, "1")
        config.add_cleanup(patch.undo)


def pytest_terminal_summary(terminalreporter: pytest.TerminalReporter) -> None:
    """The paths travel in the reports, because under xdist another process runs the tests."""
    reports = (report for outcome in ("passed", "failed") for report in terminalreporter.stats.get(outcome, ()))
    properties = (item for report in reports for item in getattr(report, "user_properties", ()))
    for path in sorted({str(value) for name, value in properties if name == _RECORDED_PROPERTY}):
        terminalreporter.write_line(f"fabula: recorded {os.path.relpath(path)}")


@pytest.fixture
def fabula_replay(request: pytest.FixtureRequest) -> Iterator[EpisodeReplayer]:
    """Replay this test's kept episode against the current code, with `run_program`, `run_team` or `run_cast`."""
    from fabula.agents.program.environment import PLACEHOLDER_KEYS
    from fabula.lab.regression.stores import use_test_store
    from fabula.testing import EpisodeReplayer

    def report_recording(path: Path) -> None:
        request.node.user_properties.append((_RECORDED_PROPERTY, str(path)))

    may_record = request.config.getoption("--fabula-update")
    with use_test_store(), pytest.MonkeyPatch.context() as patch:
        for name, placeholder in PLACEHOLDER_KEYS.items():
            if not (may_record or os.environ.get(name)):  # an SDK's client cannot be built without one
                patch.setenv(name, placeholder)
        yield EpisodeReplayer(_get_episode_path(request.node), report_recording if may_record else None)


def _get_episode_path(item: pytest.Item) -> Path:
    """A name that had to be changed gets a digest, so that the cases of a parametrized test have different files."""
    from fabula.bus.log.requests import hash_text

    name = ".".join([*(node.name for node in item.listchain() if isinstance(node, pytest.Class)), item.name])
    stem = re.sub(r"[^\w.]+", "-", name, flags=re.ASCII)[:_MAX_STEM_LENGTH].rstrip("-")
    suffix = "" if stem == name else f"-{hash_text(ascii(name))[:8]}"
    return item.path.parent / "episodes" / item.path.stem / f"{stem}{suffix}.jsonl"
