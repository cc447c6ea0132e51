"""Classifies a provider's errors: retry, give up, or suspend until the user fixes something."""

import json
import math
import re
import time
from collections.abc import Mapping
from email.utils import parsedate_to_datetime
from typing import Any

from msgspec import Struct

from fabula.agents.models.choice import Endpoint
from fabula.agents.models.credentials import Credentials
from fabula.bus.log.events import Outcome
from fabula.bus.log.redaction import REDACTED

_MAX_REASON_CHARACTERS = 400
_MAX_SCANNED_CHARACTERS = 20_000
# The HTTP status that an error's `code` or `type` stands for, when the error arrives inside a 200.
_STATUS_BY_CODE = {
    r"rate_limit|too_many_requests|resource_exhausted": 429,
    r"authentication|invalid_api_key": 401,
    r"permission": 403,
    r"not_found": 404,
    r"invalid_request|invalid_prompt|context_length|_policy": 400,
}
_GENERATION_FAILED = r"json_validate_failed|tool_use_failed|output_parse_failed"
_FILTERED = r"content[ _]filter|content_policy|policy_violation|bio_policy|moderation|flagged"
_NO_FUNDS = (
    r"insufficient_quota|credit balance|insufficient (credits|balance)|billing_(error|hard_limit|not_active)"
    r"|api usage limit|spend(ing)?[ _](limit|cap)|key limit exceeded|budget[ _](has been )?exceeded"
)
_INVALID_KEY = r"invalid_api_key|api key not valid|incorrect api key"
_MODEL_NOT_FOUND = r"model_not_found|(invalid|not a valid|unknown) model|model not exist"
_MASKED_KEY = re.compile(r"\S*(\*{3}|\w\.{3}\w|\w…\w)\S*")


class ErrorInBody(Exception):
    """An error that arrived inside a 200 response. Like the SDKs' errors, it has a `body`."""

    def __init__(self, body: Any) -> None:
        super().__init__(body)
        self.body = body


class ProviderError(Struct, frozen=True):
    """`status` is None if no error response arrived. `codes` joins the body's code, type and parameter.

    `generation` is the invalid output that Groq quotes. It is the model's text, so no pattern is matched against it.
    """

    status: int | None
    message: str
    codes: str = ""
    generation: str = ""
    retry_after_s: float | None = None

    def matches(self, pattern: str) -> bool:
        return bool(re.search(pattern, f"{self.message} {self.codes}", re.IGNORECASE | re.DOTALL))

    @property
    def is_generation_failure(self) -> bool:
        """The request was valid and was billed, but the provider rejected the model's output."""
        return self.matches(_GENERATION_FAILED)


def parse_error(error: Exception) -> ProviderError:
    """Read an exception from the OpenAI, Anthropic or Ollama SDK, or an `ErrorInBody`."""
    body = getattr(error, "body", None) or getattr(error, "error", None)
    if isinstance(body, list):  # Gemini wraps its error in a list
        body = body[0]
    if isinstance(body, dict):
        body = body.get("error") or body
    fields = body if isinstance(body, dict) else {}
    message = "the response is not valid JSON" if isinstance(error, json.JSONDecodeError) else str(body or error)
    message = str(fields.get("message") or fields.get("detail") or message or type(error).__name__)
    if isinstance(metadata := fields.get("metadata"), dict) and metadata.get("raw"):
        message += f": {metadata['raw']}"  # OpenRouter puts the upstream provider's reason here
    codes = " ".join(str(fields[key]) for key in ("code", "type", "status", "param") if fields.get(key))
    status = getattr(error, "status_code", None)
    if not (isinstance(status, int) and status >= 400):
        status = _infer_status(codes) if body else None
    headers: Mapping[str, str] = getattr(getattr(error, "response", None), "headers", {})
    generation = str(fields.get("failed_generation") or "")
    wait_s = parse_retry_after(headers.get("retry-after"))
    return ProviderError(status, message[:_MAX_SCANNED_CHARACTERS], codes, generation, wait_s)


def classify_error(error: ProviderError, endpoint: Endpoint, credentials: Credentials) -> Outcome:
    """Return the outcome of `error`. Its detail holds the provider's reason, with keys redacted."""
    host, status, reason = credentials.host or endpoint.model, error.status, redact_reason(error, credentials)
    if status is None:
        return Outcome("error", detail=f"no usable response from {host}: {reason}")
    detail = f"HTTP {status} from {host}: {reason}"
    if error.is_generation_failure:
        is_truncated = error.generation.startswith("max completion tokens reached")
        return Outcome("truncated" if is_truncated else "error", detail=detail)
    if status in (400, 403) and error.matches(_FILTERED):
        return Outcome("filtered", detail=detail)
    if status == 402 and error.retry_after_s is not None:  # OpenRouter: the credit is reserved by calls in flight
        return Outcome("throttled", detail=detail, retry_after_s=error.retry_after_s)
    if status == 402 or error.matches(_NO_FUNDS):
        return Outcome("blocked", detail=f"{detail}; add credit or raise the account's spending limit")
    if status == 401 or error.matches(_INVALID_KEY):
        fix = f"check {credentials.key_env}" if credentials.key_env else "set api_key_env in fabula.toml"
        return Outcome("blocked", detail=f"{detail}; {fix}")
    if status == 403:
        return Outcome("blocked", detail=f"{detail}; check the account's access to {endpoint.name!r}")
    if status == 404 or error.matches(_MODEL_NOT_FOUND):
        is_ollama = endpoint.provider == "ollama"
        fix = f"run `ollama pull {endpoint.name}`" if is_ollama else f"check the URL and the name {endpoint.name!r}"
        return Outcome("blocked", detail=f"{detail}; {fix}")
    if 400 <= status < 500 and status not in (408, 409, 429):
        return Outcome("rejected", detail=detail)
    return Outcome("throttled" if status == 429 else "error", detail=detail, retry_after_s=error.retry_after_s)


def redact_reason(error: ProviderError, credentials: Credentials) -> str:
    """Return the error's message on one line, without any key, whole or partly masked."""
    words = credentials.secrets.redact(error.message).split()[:_MAX_REASON_CHARACTERS]
    keys = (credentials.key, *credentials.other_keys)
    fragments = [fragment for key in keys if len(key) >= 12 for fragment in (key[:8], key[-4:])]
    is_about_key = error.status in (401, 403) or error.matches(_INVALID_KEY)

    def quotes_key(word: str) -> bool:
        return is_about_key and bool(_MASKED_KEY.match(word) or any(fragment in word for fragment in fragments))

    return " ".join(REDACTED if quotes_key(word) else word for word in words)[:_MAX_REASON_CHARACTERS].rstrip(".")


def parse_retry_after(header: str | None) -> float | None:
    """Return the seconds to wait. The header gives either seconds or a date."""
    if header is None:
        return None
    try:
        seconds = float(header)
    except ValueError:
        try:
            seconds = parsedate_to_datetime(header).timestamp() - time.time()
        except ValueError:
            return None
    return max(0.0, seconds) if math.isfinite(seconds) else None


def _infer_status(codes: str) -> int:
    if number := re.search(r"\b[45]\d\d\b", codes):
        return int(number[0])
    return next((status for pattern, status in _STATUS_BY_CODE.items() if re.search(pattern, codes, re.I)), 500)
