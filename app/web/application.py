"""Serves the routes and static pages on a socket. Run as a module, it prints the OpenAPI document."""

import asyncio
import json
import socket
from collections.abc import AsyncIterator, Sequence
from contextlib import AbstractContextManager, asynccontextmanager, nullcontext
from pathlib import Path

import uvicorn
from starlette.applications import Starlette
from starlette.routing import Mount
from starlette.staticfiles import StaticFiles

from fabula.bus.errors import BadInput
from fabula.web import episodes, play, studies
from fabula.web.context import AppState
from fabula.web.endpoints import build_openapi
from fabula.web.guards import RateLimiter, SecurityMiddleware

ENDPOINTS = [*play.ENDPOINTS, *episodes.ENDPOINTS, *studies.ENDPOINTS]


class _Server(uvicorn.Server):
    def capture_signals(self) -> AbstractContextManager[None]:  # type: ignore[override]
        """Leave signal handling to the caller."""
        return nullcontext()


@asynccontextmanager
async def run_http_server(state: AppState, host: str, port: int, allow_hosts: Sequence[str]) -> AsyncIterator[str]:
    """Serve until the context exits, and yield the server's URL."""
    pages = Mount("/", StaticFiles(directory=Path(__file__).with_name("static"), html=True, follow_symlink=True))
    rate_limiter = RateLimiter()
    routes = [endpoint.build_route(state, rate_limiter) for endpoint in ENDPOINTS]
    app = SecurityMiddleware(Starlette(routes=[*routes, pages]), [host, *allow_hosts])
    config = uvicorn.Config(
        app, lifespan="off", access_log=False, log_config=None, ws="none", timeout_graceful_shutdown=2
    )
    with _bind_socket(host, port) as listener:
        server = _Server(config)
        server_task = asyncio.create_task(server.serve([listener]))
        try:
            yield f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            state.end_streams()
            await server_task
            await state.sessions.close_all()


def _bind_socket(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=2_048)
    except (OSError, OverflowError) as error:
        raise BadInput(f"cannot listen on {host}:{port} ({error}); give another `port=`") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


if __name__ == "__main__":
    print(json.dumps(build_openapi(ENDPOINTS), indent=1))
