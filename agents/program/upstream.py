"""Forwards a program's request to its provider, and streams the response back as it arrives."""

import re
from base64 import b64encode
from collections.abc import Mapping
from functools import cached_property, lru_cache
from urllib.parse import parse_qsl, urlsplit
from urllib.request import getproxies, proxy_bypass

lazy import aiohttp
lazy from yarl import URL

from fabula.agents.models.credentials import SECRET_NAME, Credentials, compute_endpoint_id
from fabula.agents.models.transport import uses_proxy_settings
from fabula.agents.program.endpoint import MAX_BODY_BYTES, BodyTooLarge, Exchange
from fabula.agents.program.interception import ROLE_HEADER
from fabula.agents.program.volatile import split_tokens
from fabula.bus.errors import Blocked
from fabula.bus.log.requests import compute_key

EVENT_STREAM = "text/event-stream"
_CONNECT_TIMEOUT_S = 10
_HOP_HEADERS = frozenset(
    ("connection", "keep-alive", "te", "trailer", "transfer-encoding", "upgrade", "expect", "proxy-authorization")
) | {"host", "content-length", "content-encoding", "accept-encoding", ROLE_HEADER}
_NON_ROUTING_NAME = re.compile(
    "^(accept|content-|user-agent|sec-|x-stainless|baggage|cookie|anthropic-version)|trace|span|request-id|session|"
    "idempotency|correlation|retry|time|date"
)
# A client may act on the answer as soon as it has read one of these.
_FINAL_EVENT = re.compile(
    rb'"finish_reason": ?"|data: ?\[DONE\]|"response\.(?:completed|incomplete|failed)"|"message_delta"'
)
_STREAM_ENDINGS = (b"\ndata: [DONE]\n\n", b'\ndata: {"type":"message_stop"}\n\n')


class Upstream:
    """A provider's base `url`. Only paths below it are forwarded."""

    def __init__(self, url: str) -> None:
        self.url, self._parts = url, urlsplit(Credentials(url).url_without_login)
        self._credentials: dict[tuple[str, ...], Credentials] = {}

    def contains(self, path: str) -> bool:
        return path.startswith(f"{self._parts.path.rstrip('/')}/")

    def get_credentials(self, exchange: Exchange) -> Credentials:
        """Return the secrets in the headers and query of `exchange`."""
        fields = (*exchange.headers.items(), *parse_qsl(exchange.query))
        keys = tuple(value.rpartition(" ")[2] for name, value in fields if _is_secret_name(name))
        if keys not in self._credentials:
            self._credentials[keys] = Credentials(self.url, key_env="the program's API key", other_keys=keys)
        return self._credentials[keys]

    def compute_scope(self, exchange: Exchange) -> str:
        """Return the id of the server that answers `exchange`. A gateway may select it by a header or the query."""
        fields = [*parse_qsl(exchange.query), *((name.lower(), value) for name, value in exchange.headers.items())]
        routing = sorted((name, split_tokens(value)[::2]) for name, value in fields if _may_route(name))
        return compute_endpoint_id(self.url) + (compute_key(routing)[:8] if routing else "")

    @cached_property
    def proxy(self) -> str | None:
        if not uses_proxy_settings(Credentials(self.url)) or proxy_bypass(self._parts.netloc):
            return None
        if (proxy := getproxies().get(self._parts.scheme) or getproxies().get("all")) and proxy.startswith("socks"):
            raise Blocked("the recorder cannot forward through a SOCKS proxy; set HTTPS_PROXY to an HTTP proxy")
        return proxy and (proxy if "://" in proxy else f"http://{proxy}")

    def build_url(self, exchange: Exchange) -> URL:
        query = "&".join(filter(None, (exchange.query, self._parts.query)))
        return URL(self._parts._replace(path=exchange.path, query=query, fragment="").geturl(), encoded=True)

    def build_headers(self, exchange: Exchange) -> list[tuple[str, str]]:
        headers = [item for item in exchange.headers.items() if item[0].lower() not in _HOP_HEADERS]
        if login := Credentials(self.url).login:
            headers = [item for item in headers if item[0].lower() != "authorization"]
            headers.append(("Authorization", f"Basic {b64encode(':'.join(login).encode()).decode()}"))
        return headers


class Relay:
    """A response in transit. The end of it is held back until `finish`, so that it can be logged first."""

    def __init__(self, exchange: Exchange, upstream: Upstream) -> None:
        self.status, self.headers, self.data = 0, dict[str, str](), bytearray()
        self.is_stream = self.is_complete = False
        self.exchange, self.upstream, self._sent_count = exchange, upstream, 0

    async def forward(self, session: aiohttp.ClientSession, body: bytes) -> None:
        """Raise aiohttp.ClientError if no whole response arrives, and BodyTooLarge if it exceeds the limit."""
        exchange, upstream = self.exchange, self.upstream
        url, headers = upstream.build_url(exchange), upstream.build_headers(exchange)
        response = await session.request(
            exchange.method, url, headers=headers, data=body or None, allow_redirects=False, proxy=upstream.proxy
        )
        self.status, self.is_stream = response.status, response.content_type == EVENT_STREAM and response.ok
        self.headers = _filter_response_headers(response.headers)
        try:
            await self._read_body(response)
        except BaseException:
            response.close()
            raise
        self.is_complete = True
        response.content.on_eof(response.release)  # a stream's connection can be reused only after its end

    async def _read_body(self, response: aiohttp.ClientResponse) -> None:
        is_passing = self.is_stream
        async for chunk in response.content.iter_any():
            self.data += chunk
            if len(self.data) > MAX_BODY_BYTES:
                raise BodyTooLarge("the provider's response")
            if is_passing:
                is_passing = not (match := _FINAL_EVENT.search(chunk))
                passed = chunk[: chunk.rfind(b"\n", 0, match.start()) + 1] if match else chunk
                self._sent_count += len(passed)
                await self.exchange.write(self.status, self.headers, passed)
            if self.is_stream and self.data.endswith(_STREAM_ENDINGS):
                return

    async def finish(self) -> None:
        await self.exchange.finish(self.status, self.headers, bytes(self.data[self._sent_count :]))


def open_session() -> aiohttp.ClientSession:
    """The role's timeout and concurrency limit apply instead of the session's."""
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),
        timeout=aiohttp.ClientTimeout(total=None, sock_connect=_CONNECT_TIMEOUT_S),
        cookie_jar=aiohttp.DummyCookieJar(),
    )


@lru_cache(maxsize=256)
def _is_secret_name(name: str) -> bool:
    return bool(SECRET_NAME.search(name)) and not re.search("idempotency|encoding", name, re.IGNORECASE)


@lru_cache(maxsize=256)
def _may_route(name: str) -> bool:
    return not (name in _HOP_HEADERS or _NON_ROUTING_NAME.search(name) or _is_secret_name(name))


def _filter_response_headers(headers: Mapping[str, str]) -> dict[str, str]:
    """A redirect would lead the program, and its key, away from the recorder."""
    return {name: value for name, value in headers.items() if name.lower() not in (*_HOP_HEADERS, "location")}
