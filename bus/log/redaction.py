"""Redacts API keys and passwords from everything that is logged or displayed."""

import os
import re
from collections.abc import Iterable
from urllib.parse import quote

import msgspec
from msgspec.structs import replace

from fabula.bus.log.events import Outcome

REDACTED = "[hidden]"
# A shorter value may be a placeholder or a plain word, and redacting it would corrupt ordinary text.
_MIN_SECRET_LENGTH, _MIN_ENVIRONMENT_SECRET_LENGTH = 8, 16
_SECRET_VARIABLE_NAME = re.compile(r"(KEY|TOKEN|SECRET|PASSWORD)$")
_MIN_PREFIX_LENGTH = 4


class Redactor:
    """Redacts `secrets`, and any secret in the environment, which user code may read."""

    def __init__(self, secrets: Iterable[str] = ()) -> None:
        candidates = (os.environ[name].strip() for name in os.environ if _SECRET_VARIABLE_NAME.search(name))
        values = [secret for secret in secrets if len(secret) >= _MIN_SECRET_LENGTH]
        values += (value for value in candidates if len(value) >= _MIN_ENVIRONMENT_SECRET_LENGTH)
        json_escaped = (value.replace("/", r"\/") for value in values)
        url_encoded = (quote(os.fsencode(value), safe="") for value in values)
        self._patterns = sorted({*values, *json_escaped, *url_encoded}, key=len, reverse=True)

    def redact(self, text: str) -> str:
        """Replace every secret in `text`, and every character that UTF-8 cannot encode."""
        for pattern in self._patterns:
            text = text.replace(pattern, REDACTED)
        return text if text.isascii() else text.encode(errors="replace").decode()

    def redact_draft(self, text: str) -> str:
        """Redact partial `text`, which may end in the middle of a secret."""
        text = self.redact(text)
        for pattern in self._patterns:
            index = text.rfind(pattern[:_MIN_PREFIX_LENGTH], -len(pattern))
            text = text[:index] if index >= 0 and pattern.startswith(text[index:]) else text
        return text

    def redact_outcome(self, outcome: Outcome) -> Outcome:
        more = outcome.more and msgspec.json.decode(self.redact(msgspec.json.encode(outcome.more).decode()))
        return replace(outcome, text=self.redact(outcome.text), detail=self.redact(outcome.detail), more=more)
