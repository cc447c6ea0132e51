import asyncio
import gc
import os
import shutil
import signal
import sys
from pathlib import Path

import pytest
from hypothesis import settings

from fabula.bus.storage.connection import Connection
from fabula.bus.storage.embedded.executable import download_server
from fabula.bus.storage.store import Store
from support.fixes import FixableRefundModel
from support.provider import MockProvider
from support.servers import RedisServer

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")
# Otherwise these frameworks may contact their vendors' hosts.
TELEMETRY_OFF = {
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "LANGSMITH_TRACING": "false",
    "PYDANTIC_AI_NO_VERSION_CHECK": "1",
}
os.environ.update(TELEMETRY_OFF)
STARTUP_DIRECTORY = Path(__file__).parent / "support" / "startup"
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(STARTUP_DIRECTORY)]))


def pytest_addoption(parser):
    parser.addoption("--conda-redis", action="store_true", help="use conda-forge's redis-server even if PATH has one")


def pytest_configure(config):
    signal.signal(
        signal.SIGINT, signal.default_int_handler
    )  # a background job ignores SIGINT, and children inherit that
    gc.set_threshold(50_000)
    if config.getoption("--conda-redis") or not shutil.which("redis-server"):
        install_directory = Path(sys.prefix) / "redis-server"
        if not (install_directory / "bin" / "redis-server").exists():
            asyncio.run(download_server(install_directory, "7.0"))
        os.environ["PATH"] = f"{install_directory / 'bin'}{os.pathsep}{os.environ['PATH']}"


def pytest_collection_finish():
    gc.freeze()  # otherwise each full garbage collection traverses every imported module


@pytest.fixture(scope="session")
def shared_redis(tmp_path_factory):
    server = RedisServer(tmp_path_factory.mktemp("redis"))
    yield server
    server.kill()


@pytest.fixture(autouse=True)
def isolate_environment(monkeypatch, tmp_path, shared_redis):
    """Isolate each test from the developer's episodes, settings and API keys."""
    for name in os.environ.keys() - TELEMETRY_OFF.keys():
        if name.startswith(("FABULA_", "OPENAI_", "OPENROUTER_", "AZURE_OPENAI_", "ANTHROPIC_", "OLLAMA_")):
            monkeypatch.delenv(name)
    shared_redis.client.flushall()
    monkeypatch.setenv("FABULA_REDIS_URL", shared_redis.url)
    monkeypatch.setenv("FABULA_HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def embedded_home(monkeypatch, tmp_path):
    monkeypatch.delenv("FABULA_REDIS_URL")
    yield tmp_path / "home"
    shutil.rmtree(tmp_path / "home", ignore_errors=True)  # the embedded server exits when its directory is removed


@pytest.fixture
def own_redis(monkeypatch, tmp_path):
    """Yield a function that starts a dedicated Redis server with `flags`, and sets FABULA_REDIS_URL to it."""
    servers = []

    def start_server(*flags):
        servers.append(RedisServer(tmp_path / f"redis{len(servers)}", *flags))
        monkeypatch.setenv("FABULA_REDIS_URL", servers[-1].url)
        return servers[-1]

    yield start_server
    for server in servers:
        server.kill()


@pytest.fixture
async def store(shared_redis):
    redis_store = Store(Connection(shared_redis.url))
    yield redis_store
    await redis_store.close()


@pytest.fixture
def provider(monkeypatch):
    mock = MockProvider()
    for name, value in mock.get_environment().items():
        monkeypatch.setenv(name, value)
    yield mock
    mock.close()


@pytest.fixture
def refund_provider(provider, monkeypatch):
    """Return the mock provider, with the scripted model and the API keys that examples/programs needs."""
    monkeypatch.delenv("MODEL", raising=False)
    for name in ("OPENAI_API_KEY", "ANTHROPIC_API_KEY"):
        monkeypatch.setenv(name, "sk-mock-0123456789abcdef")
    provider.respond = FixableRefundModel().respond
    return provider
