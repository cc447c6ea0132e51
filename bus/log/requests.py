"""A call's request, its key, and the splitting of its texts into paragraphs that are each stored once."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import msgspec

from fabula.bus.errors import BadInput
from fabula.bus.log.events import Call, Event

SEPARATOR = "\n\n"


def hash_text(text: str) -> str:
    return hashlib.blake2b(text.encode(), digest_size=10).hexdigest()


def compute_key(*parts: object) -> str:
    return hashlib.blake2b(msgspec.json.encode(parts, order="sorted"), digest_size=16).hexdigest()


class Request(msgspec.Struct, frozen=True):
    """Everything that determines a call's outcome: the `target`, the `texts` by name, and the `options`."""

    target: str
    texts: dict[str, str] = {}
    options: dict[str, Any] = {}

    def split_paragraphs(self) -> tuple[dict[str, tuple[str, ...]], dict[str, str]]:
        """Return the digests of each text by name, and the paragraphs by digest."""
        digests: dict[str, tuple[str, ...]] = {}
        paragraphs: dict[str, str] = {}
        for name, text in self.texts.items():
            pairs = [(hash_text(paragraph), paragraph) for paragraph in text.split(SEPARATOR)]
            digests[name] = tuple(key for key, _ in pairs)
            paragraphs.update(pairs)
        return digests, paragraphs

    @classmethod
    def from_call(cls, call: Call, paragraphs: Mapping[str, str]) -> Request:
        try:
            chains = {name: [*_walk_chain(head, paragraphs)][::-1] for name, head in (call.heads or {}).items()}
            texts = {
                name: SEPARATOR.join(map(paragraphs.__getitem__, keys)) for name, keys in (call.texts | chains).items()
            }
        except KeyError as error:
            raise BadInput(f"the log lacks the text {error} of a call; export the episode again") from None
        return cls(call.target, texts, call.options)


class ChainIndex:
    """Splits the requests of one log so that it grows linearly, even if each repeats a long conversation.

    A text is a chain of links, each of which is stored like a paragraph: `PREVIOUS_LINK PARAGRAPH`, as two digests. A
    call lists only the digests that no call of an earlier turn lists, so every fork still lists all that it needs.
    """

    def __init__(self, events: Iterable[Event[Any]] = ()) -> None:
        self._links: dict[tuple[str, str], tuple[str, str]] = {}  # the digests of a link and of its paragraph
        self._first_turns: dict[str, int] = {}
        self._last_texts: dict[str, tuple[str, str, int]] = {}  # by name: the text, its head and its turn
        for event in events:
            if isinstance(event.body, Call) and event.body.heads:
                for key in collect_call_digests([event]):
                    self._first_turns[key] = min(event.turn, self._first_turns.get(key, event.turn))

    def split_request(
        self, request: Request, turn: int
    ) -> tuple[dict[str, tuple[str, ...]], dict[str, str], dict[str, str]]:
        """Return the `texts` and the `heads` of a call in `turn`, and the new paragraphs by digest."""
        digests, heads, paragraphs = {}, {}, dict[str, str]()
        for name, text in request.texts.items():
            (head, remaining), new = self._skip_known_prefix(name, text, turn), dict[str, str]()
            for paragraph in remaining:
                if not (keys := self._links.get((head, paragraph))):
                    key = hash_text(paragraph)
                    keys = self._links[head, paragraph] = hash_text(f"{head} {key}"), key
                if self._first_turns.get(keys[0], turn) >= turn:
                    new[keys[0]] = f"{head} {keys[1]}"
                    if self._first_turns.get(keys[1], turn) >= turn:
                        new[keys[1]] = paragraph
                head = keys[0]
            digests[name], heads[name] = tuple(new), head
            self._last_texts[name] = text, head, turn
            paragraphs |= new
        self._first_turns |= dict.fromkeys(paragraphs, turn)
        return digests, heads, paragraphs

    def _skip_known_prefix(self, name: str, text: str, turn: int) -> tuple[str, list[str]]:
        """Return the head of the last text of `name` if `text` extends it, and the paragraphs after that head."""
        prefix, head, prefix_turn = self._last_texts.get(name, ("", "", turn))
        # A line feed at the end of `prefix` would move the separator.
        if prefix_turn < turn and not prefix.endswith("\n") and text.startswith(prefix + SEPARATOR):
            return head, text[len(prefix) + len(SEPARATOR) :].split(SEPARATOR)
        return "", text.split(SEPARATOR)


def _walk_chain(link: str, paragraphs: Mapping[str, str]) -> Iterator[str]:
    """Yield the digests of the paragraphs of the chain that ends at `link`, from the last."""
    for _index in range(len(paragraphs) + 1):  # an edited log may have a cycle
        link, _, key = paragraphs[link].partition(" ")
        yield key
        if not link:
            return
    raise KeyError(link)


def collect_call_digests(events: Iterable[Event[Any]]) -> set[str]:
    calls = (event.body for event in events if isinstance(event.body, Call))
    return {key for call in calls for keys in call.texts.values() for key in keys}
