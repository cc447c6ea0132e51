"""The environment variables that point a command's SDKs at the recorder."""

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

from fabula.agents.models.choice import Endpoint
from fabula.agents.models.credentials import get_base_url
from fabula.agents.tools.recorder_link import LOOPBACK, RECORDER_VARIABLE, RecorderLink
from fabula.bus.errors import BadInput

# The SDK's own variable, then one that LangChain and LiteLLM prefer to it.
_URL_VARIABLES = {
    "openai": ("OPENAI_BASE_URL", "OPENAI_API_BASE"),
    "anthropic": ("ANTHROPIC_BASE_URL", "ANTHROPIC_API_URL"),
    "azure": ("AZURE_OPENAI_ENDPOINT",),
}
# A repeated run must not upload traces as if it had happened.
_TRACING_OFF = {"OPENAI_AGENTS_DISABLE_TRACING": "1", "LANGSMITH_TRACING": "false", "LANGCHAIN_TRACING_V2": "false"}
_PLACEHOLDER = "fabula-replay-needs-no-key"
PLACEHOLDER_KEYS = dict.fromkeys(("OPENAI_API_KEY", "ANTHROPIC_API_KEY"), _PLACEHOLDER)
# A replay must not reach a provider past the recorder.
_OTHER_VENDORS = ("AZURE_OPENAI", "OPENROUTER", "GEMINI", "GROQ", "MISTRAL", "COHERE", "DEEPSEEK", "TOGETHER", "XAI")


def get_provider_urls() -> dict[str, str]:
    """Return the base URL that this process's environment gives each provider. Raise BadInput if that is ambiguous."""
    urls = {}
    for provider, names in _URL_VARIABLES.items():
        values = {name: value.rstrip("/") for name in names if (value := os.environ.get(name, "").strip())}
        if len(set(values.values())) > 1:
            raise BadInput(f"{' and '.join(names)} differ, so the program's provider is ambiguous; unset one")
        if provider == "azure" and not values:
            continue
        urls[provider] = url = next(iter(values.values()), None) or get_base_url(Endpoint(f"{provider}/any"))
        if not re.match(r"https?://[^/?#]", url):
            raise BadInput(f"{next(iter(values))} is not a web address; give one that starts with http:// or https://")
    return urls


def check_dotenv_file() -> None:
    """Raise BadInput if .env names a provider that the recorder would hide, since its key would then go to another."""
    text = ""
    with suppress(OSError):
        text = Path(".env").read_text(errors="replace")
    for names in map(_URL_VARIABLES.__getitem__, ("openai", "anthropic")):  # only these are always set
        match = re.search(rf"^\s*(?:export\s+)?({'|'.join(names)})\s*=[ \t\"']*\w", text, re.MULTILINE)
        if match and not any(map(os.environ.get, names)):
            raise BadInput(
                f".env sets {match[1]}, and the recorder forwards only to the provider that its own environment "
                f"names; export {match[1]} first"
            )


def build_environment(
    link: RecorderLink, urls: Mapping[str, str], *, is_replay: bool, is_original: bool
) -> dict[str, str]:
    environment = {"PYTHONUNBUFFERED": "1", **os.environ, RECORDER_VARIABLE: link.format()}
    for provider, url in urls.items():
        name, *aliases = _URL_VARIABLES[provider]
        names = [name, *filter(os.environ.get, aliases)]
        environment |= dict.fromkeys(names, f"{link.url}/{provider}{urlsplit(url).path}")
    if is_replay:
        other_keys = filter(os.environ.get, (f"{vendor}_API_KEY" for vendor in _OTHER_VENDORS))
        environment |= PLACEHOLDER_KEYS | dict.fromkeys(other_keys, _PLACEHOLDER)
    hosts = environment.get("no_proxy") or environment.get("NO_PROXY") or ""
    environment["no_proxy"] = environment["NO_PROXY"] = hosts if hosts == "*" else f"{hosts},{LOOPBACK}".lstrip(",")
    return environment | ({} if is_original else _TRACING_OFF)
