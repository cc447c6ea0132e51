"""Resolves a provider's base URL and API key."""

import os
import re
from base64 import b64encode
from contextlib import suppress
from functools import cached_property
from typing import NamedTuple
from urllib.parse import parse_qsl, unquote, urlsplit

from msgspec import Struct

from fabula.agents.models.choice import Endpoint
from fabula.bus.errors import BadInput
from fabula.bus.log.redaction import Redactor
from fabula.bus.log.requests import compute_key

SECRET_NAME = re.compile(r"key|token|secret|auth|sig|code", re.IGNORECASE)  # matches a header or query parameter name
_VARIABLE_NAME = re.compile(r"(?!.*[A-Z0-9]{16})[A-Z_][A-Z0-9_]*")  # a run of 16 is probably the key itself


class _Defaults(NamedTuple):
    url: str
    url_env: str
    key_env: str


_DEFAULTS = {
    "openai": _Defaults("https://api.openai.com/v1", "OPENAI_BASE_URL", "OPENAI_API_KEY"),
    "azure": _Defaults("https://RESOURCE.openai.azure.com", "AZURE_OPENAI_ENDPOINT", "AZURE_OPENAI_API_KEY"),
    "openrouter": _Defaults("https://openrouter.ai/api/v1", "OPENROUTER_BASE_URL", "OPENROUTER_API_KEY"),
    "anthropic": _Defaults("https://api.anthropic.com", "ANTHROPIC_BASE_URL", "ANTHROPIC_API_KEY"),
    "ollama": _Defaults("http://127.0.0.1:11434", "OLLAMA_HOST", "OLLAMA_API_KEY"),
}


class Credentials(Struct, frozen=True, dict=True):
    url: str = ""
    key: str = ""
    key_env: str | None = None
    other_keys: tuple[str, ...] = ()

    def __repr__(self) -> str:
        return f"Credentials({self.host})"

    @property
    def host(self) -> str:
        return urlsplit(self.url if "://" in self.url else f"//{self.url}").netloc.rpartition("@")[2]

    @property
    def url_without_login(self) -> str:
        return urlsplit(self.url)._replace(netloc=self.host).geturl()

    @property
    def login(self) -> tuple[str, str] | None:
        parts = urlsplit(self.url)
        return (unquote(parts.username or ""), unquote(parts.password or "")) if "@" in parts.netloc else None

    @cached_property
    def secrets(self) -> Redactor:
        """Redacts the keys, and any secret in the URL: a password, a user name without one, or a query value."""
        parts, values = urlsplit(self.url), [self.key, *self.other_keys]
        if login := self.login:
            values += [parts.password or "", login[1] or login[0], b64encode(":".join(login).encode()).decode()]
        return Redactor(values + [value for name, value in parse_qsl(parts.query) if SECRET_NAME.search(name)])


def get_base_url(endpoint: Endpoint) -> str:
    """Return the configured base URL, else the environment's, else the provider's default."""
    defaults = _DEFAULTS.get(endpoint.provider)
    return endpoint.base_url or (os.environ.get(defaults.url_env, "").strip() or defaults.url if defaults else "")


def compute_endpoint_id(url: str) -> str:
    """Return a digest of the server at `url`, which a new key or password leaves unchanged. It is "" for no URL."""
    with suppress(ValueError):
        parts = urlsplit(url if "://" in url else f"//{url}")
        query = [item for item in parse_qsl(parts.query) if not SECRET_NAME.search(item[0])]
        return url and compute_key(parts.netloc.rpartition("@")[2].lower(), parts.path.rstrip("/"), query)[:8]
    return ""  # `load_credentials` reports the malformed URL


def load_credentials(endpoint: Endpoint) -> Credentials:
    if not (defaults := _DEFAULTS.get(endpoint.provider)):
        return Credentials()
    url = get_base_url(endpoint)
    if endpoint.provider == "azure" and url == defaults.url:
        raise BadInput(f"{endpoint.model} needs its resource's URL; set {defaults.url_env} to one such as {url}")
    if not _is_http_url(url, requires_scheme=endpoint.provider != "ollama"):
        source = f"base_url of {endpoint.model}" if endpoint.base_url else defaults.url_env
        raise BadInput(f"{source} is not a web address; give one such as {defaults.url}")
    # The provider's default key is sent to a configured `base_url` only if `api_key_env` names it.
    key_env = endpoint.api_key_env or (None if endpoint.base_url else defaults.key_env)
    if key_env and not _VARIABLE_NAME.fullmatch(key_env):
        raise BadInput(f"api_key_env of {endpoint.model} must be the NAME of a variable that holds the key")
    key = os.environ.get(key_env, "").strip() if key_env else ""
    is_vendor_url = endpoint.provider == "azure" or (url == defaults.url and not endpoint.is_self_hosted)
    if key_env and not key and (endpoint.api_key_env or is_vendor_url):
        raise BadInput(f"{endpoint.model} needs a key; set {key_env}")
    if not re.fullmatch(r"[!-~]*", key):
        raise BadInput(f"{key_env} has a space or a character that no key has; copy the key again")
    return Credentials(url, key, key_env)


def _is_http_url(url: str, *, requires_scheme: bool) -> bool:
    try:
        parts = urlsplit(url if requires_scheme or "://" in url else f"http://{url}")
        return parts.scheme in ("http", "https") and bool(parts.netloc) and parts.port != 0
    except ValueError:
        return False
