"""Request checks (Host, Origin, rate and body size) and security headers."""

import time
from collections import Counter
from collections.abc import Collection
from urllib.parse import urlsplit

from starlette.datastructures import Headers, MutableHeaders
from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from fabula.web.context import Caller, HttpError

MAX_BODY_BYTES = 100_000
MAX_REQUESTS_PER_10_S = {"participant": 100, "owner": 20_000}
LOOPBACK_HOSTS = ("127.0.0.1", "localhost", "::1")
_PAGE_POLICY = "default-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
# A model's page is nested in this one and inherits its policy. With no `frame-src`, it cannot navigate either.
_FRAME_POLICY = (
    "sandbox allow-scripts; default-src 'none'; style-src 'unsafe-inline'; script-src 'unsafe-inline'; "
    "img-src data:; font-src data:; form-action 'none'; base-uri 'none'; frame-ancestors 'self'"
)
_SECURITY_HEADERS = {
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-store",
    "X-DNS-Prefetch-Control": "off",
}


class SecurityMiddleware:
    """Rejects cross-origin requests and, to prevent DNS rebinding, any Host that is not loopback or in `hosts`."""

    def __init__(self, app: ASGIApp, hosts: Collection[str]) -> None:
        self._app, self._hosts = app, {host.lower() for host in (*LOOPBACK_HOSTS, *hosts)}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                policy = _FRAME_POLICY if scope["path"] == "/frame.html" else _PAGE_POLICY
                MutableHeaders(scope=message).update(_SECURITY_HEADERS | {"Content-Security-Policy": policy})
            await send(message)

        error = self._check_headers(Headers(scope=scope)) if scope["type"] == "http" else ""
        await (JSONResponse({"error": error}, 403) if error else self._app)(scope, receive, send_with_headers)

    def _check_headers(self, headers: Headers) -> str:
        host = headers.get("host", "").lower()
        try:
            if urlsplit(f"//{host}").hostname not in self._hosts:
                return "the Host header is not allowed; allow it with `fabula serve --allow-host NAME`"
            is_same_origin = "origin" not in headers or urlsplit(headers["origin"].lower()).netloc == host
        except ValueError:
            is_same_origin = False
        return "" if is_same_origin else "requests from another site's pages are refused"


class RateLimiter:
    def __init__(self) -> None:
        self._window, self._counts = 0, Counter[str]()

    def count_request(self, caller: Caller) -> None:
        if (window := int(time.monotonic() / 10)) != self._window:
            self._window, self._counts = window, Counter()
        self._counts[caller.name] += 1
        if self._counts[caller.name] > MAX_REQUESTS_PER_10_S["participant" if caller.registry else "owner"]:
            raise HttpError(429, "too many requests; wait ten seconds")


async def read_body(request: Request) -> bytes:
    body = b""
    async for chunk in request.stream():
        if len(body := body + chunk) > MAX_BODY_BYTES:
            raise HttpError(413, f"the request is over the limit of {MAX_BODY_BYTES:,} bytes")
    return body
