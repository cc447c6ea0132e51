"""A program's request in the form that is logged and compared, with its digests and its role."""

import hashlib
import re
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from itertools import filterfalse
from typing import NamedTuple

from fabula.agents.members import get_member_role
from fabula.agents.program.messages import PROGRAM
from fabula.agents.program.protocols.base import Body, WireProtocol
from fabula.agents.program.volatile import IdMap, TimeWindow, is_precise_time, is_random_id, split_tokens
from fabula.bus.log.events import Call
from fabula.bus.log.redaction import Redactor
from fabula.bus.log.requests import SEPARATOR, Request, compute_key

API, SINCE = "api", "since"  # the options of a call: its protocol, and when its run began
MODEL = "model"
ORIGINAL_PREFIX = "original "  # starts the name of a text as the program sent it, if an intervention changed it
_ROLE_INTRODUCTION = re.compile(r"you(?: are|'re) (?:an? |the )?([^.,;:!\n]+)")
_FILLER_WORDS = frozenset(["a", "an", "the", "you", "are", "is", "for", "of", "that", "who", "and", "to", "in", "at"])


class Digests[T](NamedTuple):
    """`pattern` ignores whatever may have been generated. `identity` ignores only what is known to be generated."""

    exact: T
    pattern: T
    identity: T


class ProgramRequest:
    """`texts` includes the model's name, and `redactor` has been applied to it."""

    def __init__(self, protocol: WireProtocol, path: str, body: Body, redactor: Redactor) -> None:
        self.protocol, self.path, self.body, self.redactor = protocol, path, body, redactor
        self.resource = re.sub(r"^.*?/(models(/.+)?|[^/]+)/?$", r"\1", path)  # the path without the base URL's
        deployment = re.search(r"/deployments/([^/]+)", path)  # Azure names the model in the path
        self.model = str(body.get("model") or (deployment[1] if deployment else "none"))[:200]
        texts = (
            protocol.split_request(body) | {MODEL: self.model} | ({} if protocol.is_chat else {"path": self.resource})
        )
        self.texts = {name: redactor.redact(text) for name, text in texts.items()}

    @cached_property
    def paragraphs(self) -> list[str]:
        paragraphs = list[str]()
        for name in sorted(self.texts):
            paragraphs += (f"[{name}]", *(self.messages if name == "messages" else self.texts[name].split(SEPARATOR)))
        return paragraphs

    @cached_property
    def messages(self) -> list[str]:
        """The JSON text of each message."""
        return self.texts.get("messages", "").split(SEPARATOR)

    @cached_property
    def tool_names(self) -> list[str]:
        return self.protocol.list_tool_names(self.body)

    @cached_property
    def system_text(self) -> str:
        return self.protocol.get_system_text(self.body)

    def inherit_agent(self, system_text: str, tool_names: list[str]) -> None:
        """Take what this request omits from the request whose provider-held conversation it continues."""
        self.system_text = self.system_text or system_text
        if "tools" not in self.body:
            self.tool_names = list(dict.fromkeys([*tool_names, *self.tool_names]))

    def with_body(self, body: Body) -> ProgramRequest:
        return self if body is self.body else ProgramRequest(self.protocol, self.path, body, self.redactor)

    def build_logged_request(self, original: ProgramRequest, target: str, since: float) -> Request:
        """Return this request for the log, with what differs in `original`, from which it was edited."""
        texts = {name: text for name, text in self.texts.items() if name != MODEL}
        sent = texts | {MODEL: target.partition("/")[2]}
        for name in sorted(sent.keys() | original.texts.keys()):
            if sent.get(name) != original.texts.get(name):
                texts[ORIGINAL_PREFIX + name] = original.texts.get(name, "")
        return Request(target, texts, {API: self.protocol.name, SINCE: int(since)})


def has_edited_messages(call: Call) -> bool:
    return f"{ORIGINAL_PREFIX}messages" in call.texts


def read_original_texts(call: Call, paragraphs: Mapping[str, str]) -> dict[str, str]:
    """Return the `ProgramRequest.texts` that the program sent for `call`, without the empty ones."""
    texts = Request.from_call(call, paragraphs).texts | {MODEL: call.target.partition("/")[2]}
    originals = {
        name.removeprefix(ORIGINAL_PREFIX): text for name, text in texts.items() if name.startswith(ORIGINAL_PREFIX)
    }
    return {name: text for name, text in (texts | originals).items() if text and not name.startswith(ORIGINAL_PREFIX)}


class RequestDigests:
    """Computes the digests of one run's requests. Each paragraph is scanned once, however often it is repeated."""

    def __init__(self, since: float, started_at: float, ids: IdMap) -> None:
        self._since, self._started_at, self._ids = since, started_at, ids
        self._cache: dict[str, Digests[bytes]] = {}
        self._role_names: dict[tuple[str, ...], tuple[str, str]] = {}

    def compute(self, paragraphs: Sequence[str]) -> Digests[str]:
        for paragraph in filterfalse(self._cache.__contains__, paragraphs):
            self._cache[paragraph] = self._compute_paragraph(paragraph)
        columns = zip(*map(self._cache.__getitem__, paragraphs), strict=True)
        return Digests(*(_hash_bytes(b"".join(column)).hex() for column in columns))

    def _compute_paragraph(self, paragraph: str) -> Digests[bytes]:
        exact = _hash_bytes(paragraph.encode())
        if len(parts := split_tokens(paragraph)) == 1:
            return Digests(exact, exact, exact)
        any_window, run_window = TimeWindow.until_now(self._since), TimeWindow.until_now(self._started_at)
        logged_ids = {new: old for old, new in self._ids.current_ids.items()}
        pattern, identity = parts.copy(), parts.copy()
        for index in range(1, len(parts), 2):
            token = parts[index]
            pattern[index] = "" if is_random_id(token) or any_window.contains(token) else token
            is_now = not pattern[index] and is_precise_time(token) and run_window.contains(token)
            identity[index] = re.sub(r"\d+", "0", token) if is_now else logged_ids.get(token, token)
        return Digests(exact, *(_hash_bytes("\0".join(masked).encode()) for masked in (pattern, identity)))

    def get_role(self, request: ProgramRequest, given_name: str) -> tuple[str, str]:
        """Return the role `given_name`, or else one for the request's system prompt and tools, and its family."""
        if given_name:
            return f"{role}_agent" if (role := get_member_role(given_name[:60])) == PROGRAM else role, ""
        if not request.protocol.is_chat:
            return get_member_role(request.resource.partition("/")[0]), ""
        key = (request.redactor.redact(request.system_text), *sorted(request.tool_names))
        if key not in self._role_names:
            self._role_names[key] = build_role_name(key[0], key[1:]), _compute_family(key[0], key[1:])
        return self._role_names[key]


def build_role_name(system_text: str, tool_names: Iterable[str]) -> str:
    """Return a name such as `triage_agent_3f2a`, which does not depend on the ids and times in `system_text`."""
    text, names = " ".join(split_tokens(system_text)[::2]).strip(), sorted(tool_names)
    if not (text or names):
        return "assistant"
    introduction = _ROLE_INTRODUCTION.search(opening := text[:300].lower())
    words = [
        word
        for word in re.findall(r"[a-z]+", introduction[1] if introduction else opening)
        if word not in _FILLER_WORDS
    ]
    return f"{'_'.join(words[:2])[:40] or 'assistant'}_{compute_key(text, names)[:4]}"


def _compute_family(system_text: str, tool_names: Sequence[str]) -> str:
    """Return the digests of the tools, of the first sentence and of the word after it, joined by hyphens."""
    text = " ".join(split_tokens(system_text[:1_000])[::2]).strip()
    first_sentence, rest = re.split(r"[.!?:\n]|$", text, maxsplit=1)
    return "-".join(compute_key(part)[:4] for part in (tool_names, first_sentence, re.findall(r"\w+", rest)[:1]))


def _hash_bytes(data: bytes) -> bytes:
    return hashlib.blake2b(data, digest_size=12).digest()
