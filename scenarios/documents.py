"""Parses user-written YAML, JSON and TOML files. Errors give the location of the mistake."""

import json
import re
import tomllib
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path
from typing import Any

import yaml

from fabula.scenarios.conversion import build_unique_dict, convert
from fabula.scenarios.errors import DocumentError
from fabula.scenarios.numbers import has_ambiguous_separator

MAX_BYTES = 1_000_000
MAX_VALUES = 20_000
MAX_DEPTH = 20
SUFFIXES = (".json", ".yaml", ".yml", ".toml")
_NOT_UTF8 = "it is not UTF-8 text; save it as UTF-8"
_QUOTE_HINT = "put quotes around the whole text"
_TOO_DEEP = f"it is nested over {MAX_DEPTH} deep; flatten it"
_TOO_BIG = f"it holds over {MAX_VALUES:,} values or {MAX_BYTES:,} characters, with what its aliases repeat; shorten it"
# After unquoted text, a `#` that may be part of it: in `Room #4` or `#metoo`, or after one space in prose.
_NUMBER_SIGN = re.compile(r"[ \t]#(?: ?\d|[^\s#\0])|(?:[ \t]*\r?\n)?[ \t]+#\d")
# The fields that hold free text, where even one word may be the start of a sentence.
_PROSE_FIELD = re.compile(
    r"(seed|background|need|style|patterns|boundaries|goals?|text|find|consent|says|question|hint)$", re.IGNORECASE
)
_LONG_DOTTED_KEY = re.compile(rf"""(?<![\w-])(?:(?:[\w-]++|"[^"\n]*+"|'[^'\n]*+')[ \t]*+\.[ \t]*+){{{MAX_DEPTH}}}""")


def load_document[T](path: Path, target_type: type[T]) -> T:
    """Return the file as `target_type`. The result is cached by content, so it may be shared."""
    document: T = _load_cached(_read_bytes(path), path, target_type)
    return document


def read_document(path: Path) -> Any:
    """Return the file as plain values. Its suffix selects the format, and YAML is the default."""
    return _parse_document(_read_bytes(path), path)


def _read_bytes(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(MAX_BYTES + 1)
    except OSError as error:
        raise DocumentError(f"{path}: {error.strerror}; check the path") from None


_load_cached: Callable[[bytes, Path, Any], Any] = lru_cache(maxsize=32)(
    lambda data, path, target_type: convert(_parse_document(data, path), target_type, str(path))
)


def _parse_document(data: bytes, path: Path) -> Any:
    try:
        if len(data) > MAX_BYTES:
            raise DocumentError(f"it is over the limit of {MAX_BYTES:,} bytes; shorten it")
        match path.suffix.lower():
            case ".toml":
                return _parse_toml(data.decode("utf-8-sig"))
            case ".json":
                return json.loads(data, object_pairs_hook=build_unique_dict)
        return _YamlLoader(data).parse_document()
    except DocumentError as error:
        problem = str(error)
    except UnicodeError:
        problem = _NOT_UTF8
    except yaml.reader.ReaderError as error:
        is_control = error.encoding == "unicode" and error.character
        problem = f"it holds the control character U+{error.character:04X}; remove it" if is_control else _NOT_UTF8
    except yaml.MarkedYAMLError as error:
        mark = error.context_mark if "simple key" in str(error.context) else error.problem_mark
        hint = "indent with spaces, end each name with `: `, and quote text that has a colon in it"
        problem = f"line {mark.line + 1 if mark else 1}: {error.problem}; {hint}"
    except ValueError as error:
        problem = f"{str(error).partition(';')[0]}; correct the syntax there"
    except RecursionError:
        problem = _TOO_DEEP
    raise DocumentError(f"{path}: {problem}")


def _parse_toml(text: str) -> Any:
    if _LONG_DOTTED_KEY.search(text):  # tomllib's time and memory are quadratic in the number of a key's parts
        raise DocumentError(_TOO_DEEP)
    return tomllib.loads(text, parse_float=lambda number: number if has_ambiguous_separator(number) else float(number))


def _check_plain_scalar(scalar: yaml.ScalarNode, field: str) -> None:
    """Raise DocumentError if YAML may have parsed part of unquoted text as a comment or a tag."""
    mark, text = scalar.end_mark, scalar.value
    if scalar.style or not mark.buffer:
        return
    if not scalar.tag.startswith("tag:yaml.org"):
        raise DocumentError(f"line {mark.line + 1}: YAML reads {scalar.tag[:40]!r} as a tag; {_QUOTE_HINT}")
    is_text, pointer = not text or any(map(str.isalpha, text)), mark.pointer or 0
    is_in_prose = (" " in text or _PROSE_FIELD.search(field)) and mark.buffer.startswith(" #", pointer)
    if is_text and (is_in_prose or _NUMBER_SIGN.match(mark.buffer, pointer)):
        raise DocumentError(
            f"line {mark.line + 1}: YAML reads all from ` #` on as a comment, leaving {text[-40:]!r}; "
            f"{_QUOTE_HINT}, or put two spaces before a real comment"
        )


class _YamlLoader(yaml.SafeLoader):
    """Keeps every scalar as a string, so that `no` or `3:30` stays text, and limits alias expansion."""

    _node_count = _value_count = _character_count = 0

    def parse_document(self) -> Any:
        """Return the only document in the stream. Empty documents, as after a trailing `---`, are ignored."""
        documents: list[Any] = []
        self._unused_anchors: dict[str, int] = {}  # the line number of each anchor on unquoted text
        while self.check_node():
            if (document := self._convert_node(self.get_node(), 0)) is not None:
                documents.append(document)
        for anchor, line in self._unused_anchors.items():
            raise DocumentError(f"line {line}: YAML reads `&{anchor[:40]}` as an anchor; {_QUOTE_HINT}")
        if len(documents) > 1:
            raise DocumentError("it holds several documents, with `---` between; keep one in each file")
        return documents[0] if documents else None

    def compose_node(self, parent: Any, index: Any) -> Any:
        self._node_count += 1
        if self._node_count > MAX_VALUES:
            raise DocumentError(_TOO_BIG)
        match self.peek_event():  # type: ignore[no-untyped-call]
            case yaml.AliasEvent(anchor=str(anchor)):
                self._unused_anchors.pop(anchor, None)
            case yaml.ScalarEvent(anchor=str(anchor), style=None, start_mark=yaml.Mark(line=line)):
                self._unused_anchors[anchor] = line + 1
        return super().compose_node(parent, index)

    def _convert_node(self, node: Any, depth: int, field: str = "") -> Any:
        self._value_count += 1
        self._character_count += len(node.value) if isinstance(node, yaml.ScalarNode) else 0
        if self._value_count > MAX_VALUES or self._character_count > MAX_BYTES or depth > MAX_DEPTH:
            raise DocumentError(_TOO_DEEP if depth > MAX_DEPTH else _TOO_BIG)
        if isinstance(node, yaml.SequenceNode):
            return [self._convert_node(item, depth + 1, field) for item in node.value]
        if not isinstance(node, yaml.MappingNode):
            _check_plain_scalar(node, field)
            return None if node.tag.endswith(":null") else node.value
        for key, item in node.value[1:] if node.flow_style else ():
            if item.value == "" and not item.style:
                raise DocumentError(
                    f"line {key.start_mark.line + 1}: {str(key.value)[:40]!r} has no value; "
                    "inside { } a comma ends a value, so put quotes around one that has a comma"
                )
        items = ((str(self._convert_node(key, depth + 1)), item) for key, item in node.value)
        return build_unique_dict((name, self._convert_node(item, depth + 1, name)) for name, item in items)
