import pytest

from support.web import Web


@pytest.fixture
def serve():
    servers = []

    def start_server(*options):
        servers.append(Web(*options))
        return servers[-1]

    yield start_server
    for server in servers:
        assert "Traceback" not in server.stop()
