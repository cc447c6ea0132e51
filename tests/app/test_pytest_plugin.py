import os
import subprocess
import sys
from pathlib import Path

import fabula

TESTS = """
import os, sys
import pytest

def test_unrelated():
    assert not {"fabula.testing", "msgspec", "redis"} & sys.modules.keys()

def test_has_a_key(fabula_replay):
    assert os.environ["ANTHROPIC_API_KEY"]

@pytest.mark.parametrize("task", ["Refund order 17", "Refund/order 17"])
async def test_refund(fabula_replay, task):
    from support.refund_program import TOOL_KINDS, handle_request

    assert "refund" in (await fabula_replay.aio.run_program(handle_request, task, tools=TOOL_KINDS)).output
"""


def run_pytest(*arguments, code):
    """Plugins are named, so that this does not depend on the installed entry points."""
    Path("test_bot.py").write_text(TESTS)
    plugins = [
        word for name in ("fabula.pytest_plugin", "pytest_asyncio.plugin", "xdist.plugin") for word in ("-p", name)
    ]
    command = [sys.executable, "-m", "pytest", "--disable-plugin-autoload", "--asyncio-mode=auto", *plugins, *arguments]
    search_path = os.pathsep.join([os.environ["PYTHONPATH"], str(Path(__file__).parents[1])])
    process = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"PYTHONPATH": search_path})
    assert process.returncode == code, process.stdout + process.stderr
    return process.stdout


def test_plugin_imports_nothing_heavy_and_records_only_on_request_outside_the_users_store(refund_provider, monkeypatch):
    monkeypatch.delenv("ANTHROPIC_API_KEY")
    output = run_pytest(code=1)
    assert "2 failed, 2 passed" in output and "--fabula-update" in output and not refund_provider.requests

    output = run_pytest("--fabula-update", "-n", "1", "-k", "refund", code=0)
    paths = list(Path("episodes/test_bot").glob("test_refund-Refund-order-17-*.jsonl"))
    assert len(paths) == 2 and all(f"fabula: recorded {path}" in output for path in paths)
    assert not Path(os.environ["FABULA_HOME"]).exists() and not fabula.ls()
