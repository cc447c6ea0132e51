"""Episodes as JSON Lines: a header, the events in log order, then the paragraphs of their requests."""

import codecs
import io
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from fabula.bus.errors import BadInput
from fabula.bus.log.codec import Codec, check_format, encode
from fabula.bus.log.events import FORMAT, Event, Start
from fabula.bus.log.history import History
from fabula.bus.log.requests import collect_call_digests
from fabula.bus.storage.keys import ID_PATTERN
from fabula.bus.storage.store import Store
from fabula.bus.storage.streams import RECORD_CODEC

MAX_FILE_BYTES, MAX_LINES = 256_000_000, 2_000_000
_HINT = "give a file as `fabula export` wrote it"


class _Version(Struct):
    format: Annotated[int, Meta(ge=1)]


class _Header(_Version):
    episode: Annotated[str, Meta(pattern=ID_PATTERN)]
    events: Annotated[int, Meta(ge=1)]
    texts: Annotated[int, Meta(ge=0)]


class _Paragraph(Struct):
    digest: str
    text: str


class ExportedLog(Struct):
    """A self-contained episode. That of a fork has all that the fork inherits, and nothing else of its parent."""

    episode: str
    history: History
    paragraphs: dict[str, str]

    @classmethod
    async def load(cls, store: Store, episode: str, codec: Codec) -> ExportedLog:
        history = await store.read_history(episode, codec)
        return cls(episode, history, await store.read_paragraphs(episode, collect_call_digests(history.events)))

    def to_lines(self) -> Iterator[bytes]:
        yield encode(_Header(FORMAT, self.episode, len(self.history.events), len(self.paragraphs))) + b"\n"
        for event in self.history.events:
            yield encode(event) + b"\n"
        for key, text in sorted(self.paragraphs.items()):
            yield encode(_Paragraph(key, text)) + b"\n"


def read_logs(data: bytes, path: Path, get_codec: Callable[[str], Codec]) -> Iterator[ExportedLog]:
    """Yield each episode in `data`, decoded with `get_codec` for its cast. Exports may be concatenated."""
    if data.count(b"\n") > MAX_LINES:
        raise BadInput(f"{path} is over the limit of {MAX_LINES:,} lines; split it")
    if not data or data.isspace():
        raise BadInput(f"{path} is empty; {_HINT}")
    reader = _Reader(data, get_codec)
    try:
        yield from reader.read_logs()
    except BadInput as error:
        raise BadInput(f"{path}, line {reader.line_number}: {error}") from None
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise BadInput(f"{path}, line {reader.line_number}: {error}; {_HINT}, in UTF-8") from None


class _Reader:
    def __init__(self, data: bytes, get_codec: Callable[[str], Codec]) -> None:
        self.line_number = 0
        self._get_codec = get_codec
        self._lines = self._read_nonblank_lines(data)

    def _read_nonblank_lines(self, data: bytes) -> Iterator[bytes]:
        for self.line_number, line in enumerate(io.BytesIO(data), 1):
            if line.strip():
                yield line.removeprefix(codecs.BOM_UTF8)

    def read_logs(self) -> Iterator[ExportedLog]:
        for header_line in self._lines:
            check_format(msgspec.json.decode(header_line, type=_Version).format)
            header = msgspec.json.decode(header_line, type=_Header)
            events: dict[str, Event[Any]] = {}
            codec = RECORD_CODEC
            for line in self._take_lines(header.events, "events"):
                event = codec.decode(line)
                if isinstance(event.body, Start):
                    codec = self._get_codec(event.body.cast)
                if isinstance(event.body, Start) == bool(events):
                    raise BadInput(f"a log has one `start` event, which comes first; {_HINT}")
                if events.setdefault(event.id, event) is not event:
                    raise BadInput(f"the id {event.id!r} is used twice; {_HINT}")
            texts = [msgspec.json.decode(line, type=_Paragraph) for line in self._take_lines(header.texts, "texts")]
            paragraphs = {paragraph.digest: paragraph.text for paragraph in texts}
            log = ExportedLog(header.episode, History(list(events.values())), paragraphs)
            if missing := collect_call_digests(events.values()) - log.paragraphs.keys():
                raise BadInput(f"a call refers to the text {min(missing)!r}, which is missing; {_HINT}")
            yield log

    def _take_lines(self, count: int, label: str) -> Iterator[bytes]:
        for index in range(count):
            if (line := next(self._lines, None)) is None:
                raise BadInput(f"the file ends after {index} of {count} {label}; export the episode again")
            yield line
