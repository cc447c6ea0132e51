"""Connects a vendor's SDK to a provider, and reads what the SDK returns."""

import ipaddress
from collections.abc import Mapping
from types import ModuleType
from typing import Any, Protocol
from urllib.parse import parse_qsl, urlsplit
from urllib.request import getproxies

from fabula.agents.models.credentials import Credentials
from fabula.agents.models.errors import ErrorInBody

_SDK_TIMEOUT_S = 86_400  # the role's timeout applies instead
_CONNECT_TIMEOUT_S = 10


class ResponseReader(Protocol):
    def read_whole(self, body: Mapping[str, Any], /) -> None: ...

    def read_event(self, event: Mapping[str, Any], /) -> None: ...

    def finish(self) -> None:
        """Called after the last event of a stream."""


async def read_result(result: Any, reader: ResponseReader, *, stream: bool) -> None:
    """Feed `reader` the `result` of the `post` method of the `openai` or `anthropic` client."""
    if not stream:
        if not isinstance(result, dict):
            raise ValueError("the response is not JSON; check the model's base URL")
        reader.read_whole(result)
        return
    event_count = 0
    async with result:  # closes the connection on cancellation, so that generation and billing stop
        async for event in result:
            event_count += 1
            reader.read_event(event)
    if not event_count:  # handled like a rejection of `stream`
        raise ErrorInBody({"code": 400, "message": "the server did not stream its response"})
    reader.finish()


def build_sdk_options(sdk: ModuleType, credentials: Credentials, path: str) -> dict[str, Any]:
    """Return the constructor arguments of the `openai` or `anthropic` client for the base URL with this `path`."""
    url, trust_env = urlsplit(credentials.url_without_login), uses_proxy_settings(credentials)
    uses_socks = trust_env and any(proxy.startswith("socks") for proxy in getproxies().values())
    # The httpx client scans all its connections for each request. The aiohttp client does not, but lacks SOCKS.
    client_class = sdk.DefaultAsyncHttpxClient if uses_socks else sdk.DefaultAioHttpClient
    return {
        "base_url": url._replace(path=path, query="", fragment="").geturl(),
        "default_query": dict(parse_qsl(url.query)),
        "api_key": credentials.key or "none",
        "max_retries": 0,
        "timeout": sdk.Timeout(_SDK_TIMEOUT_S, connect=_CONNECT_TIMEOUT_S),
        "http_client": client_class(auth=credentials.login, trust_env=trust_env),
    }


def uses_proxy_settings(credentials: Credentials) -> bool:
    """Return False for plain HTTP to this machine, whose private text must not pass through a proxy."""
    if credentials.url.startswith("https:"):
        return True
    hostname = urlsplit(f"//{credentials.host}").hostname or "localhost"
    try:
        address = ipaddress.ip_address(hostname)
    except ValueError:
        return hostname != "localhost"
    return not (address.is_loopback or address.is_unspecified)
